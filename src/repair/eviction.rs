//! The eviction workflow: restarts the pods that ran on a disk while it was detached, once it is back.
//! Their volume counts as stuck until they have gone, by our doing or by a person's.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::Semaphore;

use super::Repair;
use super::decision::{About, Decision, Deduplicator, Phase};
use crate::cluster::{Annotation, Outcome};
use crate::runtime::{self, lock};
use crate::safety::{
    AttachmentName, BrokenPods, EvictionEvidence, EvictionRecord, Pod, Reason, Uid,
    VolumeAttachment, VolumeId, decide_eviction,
};
use crate::telemetry::DeadMount;

const CACHE_POLL: Duration = Duration::from_millis(500);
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
    /// The records of broken pods that we may not write, as in a dry run.
    unstored: Mutex<BTreeMap<AttachmentName, BrokenPods>>,
}

/// What has been reported of one pod.
#[derive(Default)]
struct Seen {
    verdict: Deduplicator,
    needs_restart: Deduplicator,
}

impl<'a> Evictions<'a> {
    pub fn new(repair: &'a Repair) -> Self {
        Self {
            repair,
            history: Mutex::default(),
            tries: Semaphore::new(TRIES_AT_ONCE),
            unstored: Mutex::default(),
        }
    }

    /// Puts `record` in the place of the attachment's record of broken pods.
    pub(super) async fn record(
        &self,
        attachment: Arc<VolumeAttachment>,
        record: Option<BrokenPods>,
    ) -> Outcome<()> {
        let executor = &self.repair.executor;
        lock(&self.unstored).remove(&attachment.name);
        if executor.may_annotate() {
            return (executor.annotate(Annotation::BrokenPods(attachment, record))).await;
        }
        lock(&self.unstored).extend(record.map(|it| (attachment.name.clone(), it)));
        Ok(())
    }

    pub fn has_broken_pods(&self, attachment: &VolumeAttachment) -> bool {
        attachment.has_volume_source
            && !attachment.deleting
            && (attachment.broken_pods.is_some()
                || lock(&self.unstored).contains_key(&attachment.name))
    }

    /// Ends when the attachment has no broken pod left.
    pub async fn run(&self, name: &AttachmentName) {
        let (mut began, mut seen, mut stuck) = (runtime::instant(), BTreeMap::new(), None);
        loop {
            let was_established = self.is_established(name);
            match self.try_all(name, &mut seen, &mut stuck).await {
                Ok(true) => break,
                Ok(false) => {}
                Err(fault) => tracing::debug!(attachment = %name, %fault, "cannot evict yet"),
            }
            let now = runtime::instant();
            let due = now + ((now - began) / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
            while runtime::instant() < due {
                tokio::time::sleep(CACHE_POLL).await;
                // The disk is back, or the attachment has gone.
                if self.is_established(name) != was_established {
                    began = runtime::instant();
                    break;
                }
            }
        }
        drop(stuck);
        lock(&self.unstored).remove(name);
        // A record that we may not remove would have us start again at once.
        if !self.repair.executor.may_annotate() {
            tokio::time::sleep(LONGEST_PAUSE).await;
        }
    }

    fn is_established(&self, name: &AttachmentName) -> bool {
        (self.repair.observer)
            .cached(|it| it.attachment(name).is_some_and(|it| it.is_established()))
    }

    /// Says whether nothing is left to do.
    async fn try_all(
        &self,
        name: &AttachmentName,
        seen: &mut BTreeMap<Uid, Seen>,
        stuck: &mut Option<DeadMount>,
    ) -> Outcome<bool> {
        let (repair, _turn) = (self.repair, self.tries.acquire().await);
        let unstored = lock(&self.unstored).get(name).cloned();
        let Some((evidence, volume)) = repair.observer.eviction_evidence(name, unstored).await?
        else {
            return Ok(true);
        };
        let pods = evidence.broken_pods();
        *stuck = (!pods.is_empty()).then(|| repair.executor.metrics.stuck.dead_mount(&volume));
        for pod in &pods {
            let seen = seen.entry(pod.uid.clone()).or_default();
            self.try_one(pod, &evidence, &volume, seen).await;
        }
        if pods.is_empty() {
            self.record(evidence.attachment.clone().into(), None)
                .await?;
        }
        Ok(pods.is_empty())
    }

    async fn try_one(
        &self,
        pod: &Pod,
        evidence: &EvictionEvidence,
        volume: &VolumeId,
        seen: &mut Seen,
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
        let change = repair
            .executor
            .change(verdict, about.clone(), &mut seen.verdict);
        let (decision, outcome) = change.await;
        if outcome.is_err() {
            // A pod that a budget protects must not use up the turns of the others.
            lock(&self.history).retain(|it| it.pod != pod.uid);
            repair.executor.refuse(Reason::PodNeedsRestart, about);
        } else if decision.phase == Phase::Refused && decision.reason != Reason::PodNeedsRestart {
            // That refusal says why we do nothing, but not what a person must do.
            let decision = Decision::new(Phase::Refused, Reason::PodNeedsRestart, about);
            repair.executor.report(&decision, &mut seen.needs_restart);
        }
    }
}
