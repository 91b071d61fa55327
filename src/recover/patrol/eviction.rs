//! Goes on trying to evict a pod whose mount is dead. A disruption budget may refuse at first.

use std::sync::Arc;

use super::Reconciler;
use crate::cluster::{Affected, Feature, Outcome, Read, Subject};
use crate::recover::report::Topic;
use crate::recover::{Phase, Status};
use crate::runtime::lock;
use crate::safety::{Pod, Reason, SuspectedDrift, decide_eviction};

impl Reconciler {
    pub(super) fn owe_eviction(&self, pod: &Pod, drift: &SuspectedDrift) {
        lock(&self.evictions).insert(pod.uid.clone(), (pod.clone(), drift.clone()));
    }

    pub(super) async fn retry_evictions(&self) {
        let owed: Vec<_> = lock(&self.evictions).values().cloned().collect();
        for (pod, drift) in owed {
            if self.evict_again(&pod, &drift).await == Ok(Phase::Done) {
                lock(&self.evictions).remove(&pod.uid);
            }
        }
    }

    async fn evict_again(&self, pod: &Pod, drift: &SuspectedDrift) -> Outcome<Phase> {
        let (cluster, node) = (&self.cluster, &drift.attachment.node);
        let read_at = self.recovery.runtime.now();
        let (pods, node_info) =
            futures::try_join!(cluster.api.pods(node), cluster.node_info(node, Read::Fresh))?;
        let affected = Affected {
            node_info: node_info.as_ref(),
            volumes: vec![Some(Arc::clone(&drift.pv))],
            pods: &[],
        };
        let restraints = cluster
            .restraints(&[Feature::Lead, Feature::Evict], affected, Read::Fresh)
            .await?;
        let (status, granted) = self.weigh(decide_eviction(
            (&pod.uid, &drift.attachment),
            (&pods, node_info.as_ref()),
            &restraints,
            &self.recovery.policy,
            read_at,
        ));
        let topic = || Topic {
            cause: "drift",
            node: Some(node),
            volume: Some(&drift.pv.volume),
            subjects: vec![Subject::from(pod)],
            ..Topic::default()
        };
        let evicted = granted.is_some() && self.apply(granted, topic).await.is_ok();
        if evicted {
            self.tell(topic(), &status);
        } else if status.phase != Phase::Done {
            self.tell(
                topic(),
                &Status::new(Phase::Refused, Reason::PodNeedsRestart),
            );
        }
        Ok(status.phase)
    }
}
