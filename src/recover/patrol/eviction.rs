//! Goes on trying to evict a pod whose mount is dead. A disruption budget may refuse at first.

use std::sync::Arc;

use super::Patrol;
use crate::cluster::{Affected, Feature, Outcome, Read, Subject};
use crate::host::lock;
use crate::recover::report::Topic;
use crate::recover::{Phase, Status};
use crate::safety::{Pod, Reason, Suspicion, decide_eviction};

impl Patrol {
    pub(super) fn owe_eviction(&self, pod: &Pod, drift: &Suspicion) {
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

    async fn evict_again(&self, pod: &Pod, drift: &Suspicion) -> Outcome<Phase> {
        let (link, node) = (&self.link, &drift.attachment.node);
        let read_at = self.recovery.host.now();
        let (pods, site) = futures::try_join!(link.api.pods(node), link.site(node, Read::Fresh))?;
        let affected = Affected {
            site: site.as_ref(),
            volumes: vec![Some(Arc::clone(&drift.pv))],
            pods: &[],
        };
        let restraints = link
            .restraints(&[Feature::Lead, Feature::Evict], affected, Read::Fresh)
            .await?;
        let (status, granted) = self.weigh(decide_eviction(
            (&pod.uid, &drift.attachment),
            (&pods, site.as_ref()),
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
