//! The release workflow: moves the pods and volumes off a dead node, and removes our taint from a
//! node that is back.

use std::collections::BTreeSet;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Repair;
use super::decision::{About, Decision, Deduplicator, Phase};
use super::fence::Fencer;
use super::observe::Request;
use crate::cloud::{Budget, Rate};
use crate::cluster::Outcome;
use crate::runtime::{self, before};
use crate::safety::limits::RECORD_TRIES;
use crate::safety::{
    Cause, Change, FollowUp, Next, NodeEvidence, NodeName, State, Uid, Verdict, VolumeId,
    decide_release,
};

/// Releases may run this far ahead of their rate. A volume that moves costs the attacher four
/// writes, and a burst of more than its 100 leaves a queue that healthy attaches must join.
const RELEASE_BURST: Duration = Duration::from_secs(4);

/// What the releases of one term of leadership share. A person's release has none of it.
pub struct Leader {
    pub fencer: Option<Fencer>,
    /// Limits how many volumes a second are released.
    pace: Option<Budget>,
}

impl Leader {
    pub fn new(repair: &Arc<Repair>) -> Self {
        let rate = (repair.policy.release_rate).or(repair.observer.cloud.limits().detach_rate);
        Self {
            fencer: repair.policy.fencing.as_ref().map(|_| Fencer::new(repair)),
            pace: rate.map(|it| Budget::new(Rate::per_second(it, RELEASE_BURST))),
        }
    }
}

/// The release of one node. Each step is decided on new evidence.
pub struct NodeRelease<'a> {
    repair: &'a Arc<Repair>,
    name: &'a NodeName,
    leader: Option<&'a Leader>,
    began: Instant,
    seen: Deduplicator,
    /// The volumes that were on the node at the last look.
    volumes: BTreeSet<VolumeId>,
    /// The attachments whose attacher we have woken, and whether the machine was Dying then.
    woken: BTreeSet<(Uid, bool)>,
    failed_records: u32,
    had_turn: bool,
    /// Since when the node had been silent, once we have begun to release it.
    silent_since: Option<Instant>,
}

impl<'a> NodeRelease<'a> {
    pub fn new(repair: &'a Arc<Repair>, name: &'a NodeName, leader: Option<&'a Leader>) -> Self {
        Self {
            repair,
            name,
            leader,
            began: runtime::instant(),
            seen: Deduplicator::default(),
            volumes: BTreeSet::new(),
            woken: BTreeSet::new(),
            failed_records: 0,
            had_turn: false,
            silent_since: None,
        }
    }

    /// Decides and executes once.
    pub async fn step(&mut self, evidence: Outcome<NodeEvidence>) -> Decision {
        let repair = self.repair;
        let evidence = match evidence {
            Ok(evidence) => evidence,
            Err(fault) => {
                let about = About::unread_node(self.name);
                let decision = Decision::new(Phase::Refused, fault.into(), about);
                repair.executor.report(&decision, &mut self.seen);
                return decision;
            }
        };
        if let Err(fault) = repair.record_stop(&evidence).await {
            tracing::debug!(node = %self.name, %fault, "cannot record the boot before a stop");
            self.failed_records += 1;
            if self.failed_records <= RECORD_TRIES && !fault.is_lasting() {
                return Decision::pending();
            }
        }
        let verdict = decide_release(&evidence, &repair.policy, repair.now());
        self.execute(verdict, &evidence).await
    }

    pub(super) async fn execute(
        &mut self,
        verdict: Verdict<Vec<Change>>,
        evidence: &NodeEvidence,
    ) -> Decision {
        let (repair, node) = (self.repair, (self.name, evidence));
        if matches!(verdict.next, Next::Recheck) {
            self.await_turn(evidence).await;
        }
        match &verdict.follow_up {
            Some(FollowUp::DetachFrom(machine)) => evidence.sourced_volumes().for_each(|volume| {
                repair.start_detach(Request::new(volume, Some(machine), Cause::Release), None);
            }),
            Some(FollowUp::WakeAttacher(state)) => self.wake_once(evidence, *state).await,
            Some(FollowUp::RecordMountBoots) => Box::pin(repair.record_mount_boots(evidence)).await,
            Some(FollowUp::ConsiderFence | FollowUp::StoreSilence | FollowUp::RecordBrokenPods)
            | None => {}
        }
        let acts = verdict.action().is_some();
        let decision = match self.leader.and_then(|it| it.fencer.as_ref()) {
            Some(fencer) if verdict.follow_up == Some(FollowUp::ConsiderFence) => {
                Box::pin(fencer.step(node, &mut self.seen)).await
            }
            _ => {
                let about = About::node(&repair.observer, node, &verdict.reason, &repair.policy);
                Box::pin(repair.executor.change(verdict, about, &mut self.seen))
                    .await
                    .0
            }
        };
        // After an action, the attachments are no longer as they were read.
        if !acts {
            Box::pin(repair.store_waits(evidence.waits_to_store(repair.now()))).await;
        }
        self.count_freed_volumes(evidence, &decision);
        decision
    }

    /// Releasing faster than the cloud detaches frees nothing sooner. It gets the driver throttled,
    /// and fills the attacher's workers while healthy attaches queue. The wait comes before the
    /// reads that permit the release, so that no evidence ages in it.
    async fn await_turn(&mut self, evidence: &NodeEvidence) {
        let is_first_step = evidence.needs_cloud(self.repair.now())
            && (evidence.node_info.as_ref()).is_none_or(|it| !it.node.tainted_by_us)
            && evidence.restraints.check_node().is_ok();
        let pace = self.leader.and_then(|it| it.pace.as_ref());
        let Some(pace) = pace.filter(|_| is_first_step && !self.had_turn) else {
            return;
        };
        self.had_turn = true;
        let volumes = u32::try_from(evidence.held.len()).unwrap_or(u32::MAX);
        let mut turn = pin!(pace.spend_on(volumes));
        let noticeable = runtime::instant() + Duration::from_secs(1);
        if before(Some(noticeable), &mut turn).await.is_none() {
            tracing::info!(node = %self.name, volumes, "a dead node waits its turn; see --release-rate");
            turn.await;
        }
    }

    /// Once while the machine is Dying, and once more when it is off.
    async fn wake_once(&mut self, evidence: &NodeEvidence, state: State) {
        for held in evidence.held.iter().filter(|_| !evidence.restraints.paused) {
            let attachment = &held.attachment;
            if let Some(volume) = held.volume()
                && attachment.deleting
                && attachment.is_failing()
                && (self.woken).insert((attachment.uid.clone(), state == State::Dying))
            {
                self.repair.wake_attacher(volume).await;
            }
        }
    }

    fn count_freed_volumes(&mut self, evidence: &NodeEvidence, decision: &Decision) {
        if (decision.changes.iter()).any(|it| !matches!(it, Change::Untaint(_))) {
            let heard_at = evidence.heartbeat().map_or(self.began, |it| it.changed_at);
            self.silent_since.get_or_insert(heard_at);
        }
        let held: BTreeSet<VolumeId> = evidence.volumes().cloned().collect();
        let metrics = &self.repair.executor.metrics;
        for freed in self.volumes.difference(&held) {
            metrics.stuck.clear(freed);
            (self.silent_since).inspect(|it| metrics.recovered(runtime::instant() - *it));
        }
        self.volumes = held;
    }
}
