//! Follows one suspect node until it is well again or its volumes have left.

mod observe;
mod report;

use std::collections::BTreeSet;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::OptionFuture;

use super::Reconciler;
use crate::cluster::{Outcome, Read};
use crate::recover::report::{Deduplicator, Topic};
use crate::recover::{Phase, Request, Status};
use crate::runtime::{self, before, sleep_until};
use crate::safety::{
    Cause, DetachCase, Machine, NodeEvidence, NodeName, Reason, State, Uid, VolumeId,
    decide_release,
};

const FASTEST_POLL: Duration = Duration::from_secs(1);
const SLOWEST_POLL: Duration = Duration::from_secs(16);

/// A machine that is going down will be Off soon, and every second after that is outage.
const DYING_POLL: Duration = Duration::from_secs(2);

/// A record is worth this many polls of delay to a release, and no more.
const RECORD_TRIES: u32 = 10;

/// What one job remembers between its looks.
#[derive(Default)]
pub(super) struct NodeState {
    deduplicator: Deduplicator,
    volumes: BTreeSet<VolumeId>,
    woken: BTreeSet<(Uid, bool)>,
    failed_records: u32,
    had_turn: bool,
    /// Since when the node had been silent, if we have begun to release it.
    releasing: Option<Instant>,
}

impl Reconciler {
    pub(super) async fn watch_node(&self, name: &NodeName) {
        let (since, mut node_state, mut read) =
            (runtime::instant(), NodeState::default(), Read::Cached);
        loop {
            let seen = self.fingerprint(name);
            // Boxed, since a stalled control plane has us follow every node, mostly asleep.
            let (status, applied) =
                Box::pin(self.look_at_node(name, read, &mut node_state, since)).await;
            if status.phase == Phase::Done {
                return;
            }
            let recheck = read == Read::Cached && status.reason == Reason::Reading;
            read = if applied == Some(Ok(())) || recheck {
                Read::Fresh
            } else {
                Read::Cached
            };
            if read == Read::Cached {
                let slowest = if matches!(status.reason, Reason::StillDying { .. }) {
                    DYING_POLL
                } else {
                    SLOWEST_POLL
                };
                let usual = ((runtime::instant() - since) / 8).clamp(FASTEST_POLL, slowest);
                let due = self.next_poll(usual * self.recovery.cloud.limits().poll_multiplier);
                loop {
                    sleep_until(self.next_poll(FASTEST_POLL)).await;
                    if runtime::instant() >= due || self.fingerprint(name) != seen {
                        break;
                    }
                }
            }
        }
    }

    /// Observes, decides and acts once. Also says how any changes went.
    pub(super) async fn look_at_node(
        &self,
        name: &NodeName,
        read: Read,
        node_state: &mut NodeState,
        since: Instant,
    ) -> (Status, Option<Outcome<()>>) {
        match self.observe_node(name, read).await {
            Ok(evidence) => Box::pin(self.act_on_node(name, evidence, node_state, since)).await,
            Err(fault) => {
                let status = Status::new(Phase::Refused, Reason::ClusterUnreadable(fault));
                if node_state.deduplicator.is_news(&status) {
                    self.tell(
                        Topic {
                            cause: "node",
                            node: Some(name),
                            ..Topic::default()
                        },
                        &status,
                    );
                }
                (status, None)
            }
        }
    }

    async fn act_on_node(
        &self,
        name: &NodeName,
        evidence: NodeEvidence,
        node_state: &mut NodeState,
        since: Instant,
    ) -> (Status, Option<Outcome<()>>) {
        let recovery = &self.recovery;
        if let Err(fault) = self.record_stop(&evidence).await {
            tracing::debug!(node = %name, %fault, "cannot record the boot before a stop");
            node_state.failed_records += 1;
            if node_state.failed_records <= RECORD_TRIES && !fault.is_lasting() {
                return (Status::reading(), None);
            }
        }
        let (mut status, granted) = self.weigh(decide_release(
            &evidence,
            &recovery.policy,
            recovery.runtime.now(),
        ));
        if status.reason == Reason::Reading && !evidence.fresh {
            self.await_turn(name, &evidence, node_state).await;
        }
        let mut stop = None;
        if matches!(status.reason, Reason::NodeSilent(_)) && recovery.policy.fencing.is_some() {
            (status, stop) = Box::pin(self.consider_fence(name, &evidence)).await;
        }
        self.account(node_state, &evidence, &status, since);
        let topic = || self.node_topic(name, &evidence, &status);
        if node_state.deduplicator.is_news(&status) {
            self.tell(topic(), &status);
        }
        if let Some(fence) = stop {
            self.fence(fence, topic()).await;
        }
        match &status.reason {
            Reason::StuckDying(machine) => self.detach_from(machine, &evidence),
            Reason::Leaving(machine)
            | Reason::StillDying { machine, .. }
            | Reason::PodsLeft { machine, .. } => {
                self.wake_once(node_state, &evidence, machine).await;
            }
            Reason::Untaint => Box::pin(self.record_mount_boots(&evidence)).await,
            _ => {}
        }
        // A change of ours needs the attachments to stay as they were read.
        if granted.is_none() {
            let waits = evidence.waits_to_store(recovery.runtime.now());
            Box::pin(recovery.store_waits(waits)).await;
        }
        let applied = OptionFuture::from(granted.map(|it| self.apply(Some(it), topic)));
        let result = applied.await;
        (status, result)
    }

    /// Releasing faster than the cloud detaches frees nothing sooner. It gets the driver throttled,
    /// and fills the attacher's workers while healthy attaches queue. The wait comes before the
    /// reads that permit the release, so that no evidence ages in it.
    async fn await_turn(
        &self,
        name: &NodeName,
        evidence: &NodeEvidence,
        node_state: &mut NodeState,
    ) {
        let is_first_step = evidence.needs_cloud(self.recovery.runtime.now())
            && (evidence.node_info.as_ref()).is_none_or(|it| !it.node.tainted_by_us)
            && evidence.restraints.check(&self.recovery.policy).is_ok();
        let Some(releases) =
            (self.releases.as_ref()).filter(|_| is_first_step && !node_state.had_turn)
        else {
            return;
        };
        node_state.had_turn = true;
        let volumes = u32::try_from(evidence.held.len()).unwrap_or(u32::MAX);
        let mut turn = pin!(releases.spend_on(volumes));
        if before(Some(runtime::instant() + FASTEST_POLL), &mut turn)
            .await
            .is_none()
        {
            tracing::info!(node = %name, volumes, "a dead node waits its turn; see --release-rate");
            turn.await;
        }
    }

    /// Each detach is decided on its own evidence; the next look shows how far they have got.
    fn detach_from(&self, machine: &Machine, evidence: &NodeEvidence) {
        for volume in evidence.volumes() {
            let case = DetachCase {
                volume: volume.clone(),
                holder: Some(machine.id.clone()),
                cause: Cause::Release,
            };
            self.recovery
                .pursue_unless_occupied(Request::new(case), None);
        }
    }

    /// The sidecar may have refused this volume's call while the machine was still Live.
    async fn wake_once(
        &self,
        node_state: &mut NodeState,
        evidence: &NodeEvidence,
        machine: &Machine,
    ) {
        for held in evidence
            .held
            .iter()
            .filter(|it| it.attachment.deleting && it.attachment.is_failing())
        {
            let occasion = (held.attachment.uid.clone(), machine.state == State::Dying);
            if let Some(volume) = held
                .volume()
                .filter(|_| !evidence.restraints.paused && node_state.woken.insert(occasion))
            {
                self.recovery.wake_attacher(volume).await;
            }
        }
    }

    /// Whatever in the cache could change the verdict.
    fn fingerprint(&self, name: &NodeName) -> impl PartialEq + use<> {
        let cache = self.cluster.view.read();
        let attachments: Vec<_> = cache.attachments_on(name).map(Arc::clone).collect();
        (
            cache.node_info(name),
            attachments,
            self.cluster.last_lease().map(|it| it.paused),
        )
    }

    /// Polls fall on a common grid of doubling steps, so that many nodes share each request.
    fn next_poll(&self, about: Duration) -> Instant {
        let step = 1 << about.as_secs().max(1).ilog2();
        let elapsed = (runtime::instant() - self.began).as_secs();
        self.began + Duration::from_secs((elapsed / step + 1) * step)
    }
}
