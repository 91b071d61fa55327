//! The eviction workflow: restarts the pods that ran on a disk while it was detached, once it is back.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use tokio::sync::Semaphore;

use super::Repair;
use super::decision::{About, Deduplicator};
use crate::cluster::{Annotation, Outcome};
use crate::runtime::{self, lock};
use crate::safety::{
    AttachmentName, EvictionEvidence, EvictionRecord, Pod, Reason, Uid, VolumeId, decide_eviction,
};

const SHORTEST_PAUSE: Duration = Duration::from_secs(2);

/// A disruption budget may refuse for days, so we ask ever more seldom.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// Each try reads the cloud and lists a node's pods, and a whole fleet may be waiting.
const TRIES_AT_ONCE: usize = 2;

/// What one term of leadership knows of its evictions.
pub struct Evictions<'a> {
    repair: &'a Repair,
    history: Mutex<Vec<EvictionRecord>>,
    tries: Semaphore,
}

impl<'a> Evictions<'a> {
    pub fn new(repair: &'a Repair) -> Self {
        Self {
            repair,
            history: Mutex::default(),
            tries: Semaphore::new(TRIES_AT_ONCE),
        }
    }

    /// Ends when the attachment has no broken pod left.
    pub async fn run(&self, name: &AttachmentName) {
        let (began, mut seen) = (runtime::instant(), BTreeMap::new());
        loop {
            match self.try_all(name, &mut seen).await {
                Ok(true) => return,
                Ok(false) => {}
                Err(fault) => tracing::debug!(attachment = %name, %fault, "cannot evict yet"),
            }
            let pause = (runtime::instant() - began) / 4;
            tokio::time::sleep(pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
        }
    }

    /// Says whether nothing is left to do.
    async fn try_all(
        &self,
        name: &AttachmentName,
        seen: &mut BTreeMap<Uid, Deduplicator>,
    ) -> Outcome<bool> {
        let _turn = self.tries.acquire().await;
        let Some((evidence, volume)) = self.repair.observer.eviction_evidence(name).await? else {
            return Ok(true);
        };
        let pods = evidence.broken_pods();
        for pod in &pods {
            let seen = seen.entry(pod.uid.clone()).or_default();
            self.try_one(pod, &evidence, &volume, seen).await;
        }
        if pods.is_empty() {
            let forget = Annotation::NoBrokenPods(evidence.attachment.clone().into());
            self.repair.executor.annotate(forget).await?;
        }
        Ok(pods.is_empty())
    }

    async fn try_one(
        &self,
        pod: &Pod,
        evidence: &EvictionEvidence,
        volume: &VolumeId,
        seen: &mut Deduplicator,
    ) {
        let (repair, now) = (self.repair, evidence.read_at);
        let verdict =
            {
                // One lock for both, or two pods could take the same turn.
                let mut history = lock(&self.history);
                history.retain(|it| it.is_recent(now));
                let verdict = decide_eviction(pod, evidence, &history, &repair.policy);
                history.extend(verdict.action().and(pod.owner.clone()).map(|owner| {
                    EvictionRecord {
                        pod: pod.uid.clone(),
                        owner,
                        pv: evidence.attachment.pv.clone(),
                        at: now.wall,
                        trial: None,
                    }
                }));
                verdict
            };
        let about = About {
            node: Some(evidence.attachment.node.clone()),
            ..About::volume(&repair.observer, "drift", volume, None)
        };
        let about = about.pod(pod);
        let (_, outcome) = repair.executor.change(verdict, about.clone(), seen).await;
        if outcome.is_err() {
            // A pod that a budget protects must not use up the turns of the others.
            lock(&self.history).retain(|it| it.pod != pod.uid);
            repair.executor.refuse(Reason::PodNeedsRestart, about);
        }
    }
}
