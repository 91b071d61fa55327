//! The loop behind an operation: observe, decide, act, and confirm.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use tokio::sync::Notify;

use super::observe::Viewpoint;
use super::operation::Replay;
use super::report::Deduplicator;
use super::{Phase, Recovery, Request, Status};
use crate::cluster::Read;
use crate::runtime::{self, before, sleep_until};
use crate::safety::limits::PERMIT_LIFE;
use crate::safety::{
    Detach, DetachEvidence, DetachIntent, FaultKind, InstanceId, Next, Owner, Permit, Progress,
    Reason, State, Step, Verdict, VolumeId, decide_detach,
};

/// The cloud is read often just after a change, and less often as time passes.
const FASTEST_POLL: Duration = Duration::from_millis(200);
const SLOWEST_POLL: Duration = Duration::from_secs(5);

/// A note is renewed while it still has this much to spare for the second Unpublish.
const RENEW_AHEAD: Duration = Duration::from_secs(20);

/// Lets the cancellation of the first Unpublish reach the driver before the second does.
const CANCEL_LEAD: Duration = Duration::from_millis(100);

pub struct Work {
    recovery: Arc<Recovery>,
    volume: VolumeId,
    owner: Owner,
    progress: Progress,
    deduplicator: Deduplicator,
    stuck_since: Instant,
    changed_at: Instant,
    announced: Option<Step>,
    intent: Option<DetachIntent>,
    /// The cloud accepted a detach that we have not yet seen finish.
    unconfirmed: bool,
    /// A request went unanswered, and may land until this time whatever the reads show.
    doubt: Option<Timestamp>,
    failures: u32,
    /// The wait for a Publish to settle can outlast the call, and leave the attacher in back-off.
    outwaited_publish: bool,
}

/// What a turn of the loop has to say, and how long to wait for the next.
type Turn = (Status, Duration);

impl Work {
    pub fn new(recovery: Arc<Recovery>, request: &Request) -> Self {
        Self {
            recovery,
            volume: request.case.volume.clone(),
            owner: Owner(format!("{:016x}", fastrand::u64(..))),
            progress: Progress::default(),
            deduplicator: Deduplicator::default(),
            stuck_since: request.driver_asked_since.unwrap_or(request.asked_at),
            changed_at: runtime::instant(),
            announced: None,
            intent: None,
            unconfirmed: false,
            doubt: None,
            failures: 0,
            outwaited_publish: false,
        }
    }

    pub async fn run(mut self, joined: Arc<Notify>) {
        let recovery = Arc::clone(&self.recovery);
        let mut waited_in = None;
        while let Some((request, round)) = recovery.operations.current(&self.volume) {
            // The cache serves only to go on waiting; no OK and no action rests on it.
            let decisive = self.announced.is_some() || self.progress.absent_since.is_some();
            let viewpoint = Viewpoint {
                read: if decisive || waited_in != Some(round) {
                    Read::Fresh
                } else {
                    Read::Cached
                },
                announced: self.announced.take(),
                progress: &mut self.progress,
                owner: &self.owner,
            };
            let evidence = recovery.observe(&request, viewpoint).await;
            let verdict = decide_detach(&evidence, &recovery.policy, recovery.runtime.now());
            let (status, pause) = self.obey(verdict, &evidence).await;
            if status.phase != Phase::Acting {
                recovery.report(&mut self.deduplicator, &evidence, &status);
            }
            waited_in = Some(round).filter(|_| status.phase != Phase::Refused);
            let may_end = match status.phase {
                Phase::Done => true,
                // Seeing our own detach finish frees a held Publish before the note expires.
                Phase::Refused => !(self.unconfirmed && self.intent_stands()),
                Phase::Acting | Phase::Waiting => false,
            };
            if let ControlFlow::Break(replay) =
                recovery
                    .operations
                    .conclude_round(&self.volume, round, &status, may_end)
            {
                return self.finish(status.phase == Phase::Done, replay).await;
            }
            before(Some(runtime::instant() + pause), joined.notified()).await;
        }
    }

    async fn obey(
        &mut self,
        Verdict { next, reason }: Verdict<Detach>,
        evidence: &DetachEvidence,
    ) -> Turn {
        match next {
            Next::Done(proof) => {
                self.unconfirmed = false;
                let phase = if matches!(reason, Reason::WantedAgain(_)) {
                    Phase::Refused
                } else {
                    Phase::Done
                };
                let holder = evidence.holder(self.recovery.runtime.now());
                (
                    Status {
                        proof,
                        was_healthy: !self.progress.sent
                            && holder.is_some_and(|it| it.state == State::Live),
                        ..Status::new(phase, reason)
                    },
                    Duration::ZERO,
                )
            }
            Next::Refuse => (Status::new(Phase::Refused, reason), self.poll_interval()),
            Next::Recheck => (Status::reading(), self.poll_interval()),
            Next::Wait(until) => {
                self.outwaited_publish |= reason == Reason::PublishInFlight;
                self.keep_intent(evidence).await;
                let waits = evidence.waits_to_store(&reason, self.recovery.runtime.now());
                self.recovery.store_waits(waits).await;
                let left = until.saturating_duration_since(runtime::instant());
                let pause = if reason == Reason::Confirming {
                    left
                } else {
                    (left * self.recovery.cloud.limits().poll_multiplier).min(self.poll_interval())
                };
                let until = Some(until);
                (
                    Status {
                        until,
                        ..Status::new(Phase::Waiting, reason)
                    },
                    pause,
                )
            }
            Next::Prepare(detach) if self.recovery.policy.dry_run => {
                self.recovery.metrics.actions.dry_run(detach.step.code());
                (
                    Status::new(Phase::Refused, Reason::DryRun(reason.into())),
                    Duration::ZERO,
                )
            }
            Next::Prepare(detach) => {
                self.recovery.cloud.reserve_change().await;
                if let Err(reason) = self.announce(&detach.instance).await {
                    return self.back_off(reason);
                }
                self.announced = Some(detach.step);
                (Status::reading(), Duration::ZERO)
            }
            Next::Act(permit) => {
                self.act(permit, Status::new(Phase::Acting, reason), evidence)
                    .await
            }
        }
    }

    async fn act(
        &mut self,
        permit: Permit<Detach>,
        status: Status,
        evidence: &DetachEvidence,
    ) -> Turn {
        let step = permit.action().step;
        if step == Step::Force
            && let Err(fault) = self.recovery.record_force(permit.action()).await
        {
            return self.back_off(Reason::ChangeFailed(fault.to_string()));
        }
        self.recovery
            .report(&mut self.deduplicator, evidence, &status);
        let result = self.recovery.cloud.detach(permit).await;
        self.changed_at = runtime::instant();
        self.progress.record(
            step,
            result.as_ref().err(),
            evidence.capabilities.detaching,
            self.changed_at,
        );
        self.recovery
            .metrics
            .actions
            .taken(step.code(), result.is_ok());
        let Err(fault) = result else {
            // Seeing one of two plain detaches finish does not show that the other cannot land.
            if self.unconfirmed && step == Step::Plain {
                self.doubt_until_intent_expires();
            }
            self.unconfirmed = true;
            self.recovery.operations.detach_accepted(&self.volume);
            return (status, self.poll_interval());
        };
        if fault.kind == FaultKind::Unanswered {
            self.doubt_until_intent_expires();
        }
        if fault.kind.is_lasting() {
            return (
                Status::new(Phase::Refused, Reason::DetachFailed(fault)),
                SLOWEST_POLL,
            );
        }
        self.back_off(Reason::DetachFailed(fault))
    }

    fn back_off(&mut self, reason: Reason) -> Turn {
        const LONGEST_DOUBLING: u32 = 6;
        self.failures += 1;
        (
            Status::new(Phase::Waiting, reason),
            FASTEST_POLL * (1 << self.failures.min(LONGEST_DOUBLING)),
        )
    }

    fn poll_interval(&self) -> Duration {
        let usual = ((runtime::instant() - self.changed_at) / 4).clamp(FASTEST_POLL, SLOWEST_POLL);
        usual * self.recovery.cloud.limits().poll_multiplier
    }

    async fn announce(&mut self, instance: &InstanceId) -> Result<(), Reason> {
        let announced = self
            .recovery
            .announce(&self.volume, instance, &self.owner)
            .await?;
        self.doubt = self.doubt.max(announced.inherited);
        self.intent = Some(announced.intent);
        Ok(())
    }

    /// Renews the note of a slow detach, unless a Publish is waiting for it to run out.
    async fn keep_intent(&mut self, evidence: &DetachEvidence) {
        let Some(intent) = self.intent.clone() else {
            return;
        };
        if self.unconfirmed
            && !evidence.is_wanted()
            && self.intent_stands()
            && !self.intent_covers_a_call(RENEW_AHEAD)
        {
            // On failure the old note stands, and the next step announces itself anyway.
            let _ = self.announce(&intent.instance).await;
        }
    }

    fn intent_stands(&self) -> bool {
        self.intent
            .as_ref()
            .is_some_and(|it| it.stands(self.recovery.runtime.now()))
    }

    fn intent_covers_a_call(&self, from_now: Duration) -> bool {
        self.intent
            .as_ref()
            .is_some_and(|it| it.covers(&self.owner, self.recovery.runtime.now() + from_now))
    }

    fn doubt_until_intent_expires(&mut self) {
        self.doubt = self.doubt.max(self.intent.as_ref().map(|it| it.expires));
    }

    /// Runs after the followers have their answer, so nothing here delays it.
    async fn finish(mut self, done: bool, replay: Option<Replay>) {
        let recovery = Arc::clone(&self.recovery);
        if done && self.progress.sent {
            recovery
                .metrics
                .recovered(runtime::instant() - self.stuck_since);
        }
        if done && (self.progress.sent || self.outwaited_publish) {
            recovery.wake_attacher(&self.volume).await;
        }
        if self.intent.is_none() {
            return;
        }
        let replay = replay.filter(|_| recovery.cloud.behaviour().remembers_attachments);
        // The second Unpublish is a detach too, so it goes out only under our note.
        if let Some(replay) = replay.filter(|_| done && self.intent_covers_a_call(Duration::ZERO)) {
            let deadline = runtime::instant() + PERMIT_LIFE;
            tokio::time::sleep(CANCEL_LEAD).await;
            let ending = before(Some(deadline), replay(deadline)).await;
            tracing::debug!(volume = %self.volume, ?ending, "sent the Unpublish again");
            if ending.is_none_or(|it| it.may_still_land()) {
                self.doubt_until_intent_expires();
            }
        }
        if self.unconfirmed {
            self.doubt_until_intent_expires();
        }
        if let Some(doubt) = self.doubt {
            sleep_until(recovery.runtime.now().instant_of(doubt)).await;
        }
        recovery.remove_intent(&self.volume, &self.owner).await;
    }
}
