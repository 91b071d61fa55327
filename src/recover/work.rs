//! The loop behind an operation: observe, decide, act, and confirm.

use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use tokio::sync::Notify;

use super::operation::Replay;
use super::{Phase, Recovery, Request, Status};
use crate::host::{self, before, sleep_until};
use crate::safety::limits::PERMIT_LIFE;
use crate::safety::{
    Detach, DetachEvidence, FaultKind, InstanceId, Next, Note, Owner, Permit, Progress, Reason,
    Step, Verdict, VolumeId, decide_detach,
};

/// The cloud is read often just after a change, and less often as time passes.
const FASTEST_POLL: Duration = Duration::from_millis(200);
const SLOWEST_POLL: Duration = Duration::from_secs(5);

/// Lets the cancellation of the first Unpublish reach the driver before the second does.
const CANCEL_LEAD: Duration = Duration::from_millis(100);

pub struct Work {
    recovery: Arc<Recovery>,
    volume: VolumeId,
    owner: Owner,
    progress: Progress,
    stuck_since: Instant,
    changed_at: Instant,
    announced: Option<Step>,
    note: Option<Note>,
    /// The cloud accepted a detach that we have not yet seen finish.
    unconfirmed: bool,
    /// A request went unanswered, and may land until this time whatever the reads show.
    doubt: Option<Timestamp>,
    failures: u32,
    reported: Option<(Phase, &'static str)>,
}

/// What a turn of the loop has to say, and when the next one is due.
struct Turn {
    status: Status,
    due: Instant,
}

impl Work {
    pub fn new(recovery: Arc<Recovery>, request: &Request) -> Self {
        Self {
            recovery,
            volume: request.case.volume.clone(),
            owner: Owner(format!("{:016x}", fastrand::u64(..))),
            progress: Progress::default(),
            stuck_since: request.driver_asked_since.unwrap_or(request.asked_at),
            changed_at: host::instant(),
            announced: None,
            note: None,
            unconfirmed: false,
            doubt: None,
            failures: 0,
            reported: None,
        }
    }

    pub async fn run(mut self, joined: Arc<Notify>) {
        let recovery = Arc::clone(&self.recovery);
        while let Some((request, round)) = recovery.operations.current(&self.volume) {
            let evidence = (recovery.observe(
                &request,
                &mut self.progress,
                &self.owner,
                self.announced.take(),
            ))
            .await;
            let verdict = decide_detach(&evidence, &recovery.policy, recovery.host.now());
            let Turn { status, due } = self.obey(verdict, &evidence).await;
            let may_end = match status.phase {
                Phase::Done => true,
                // Seeing our own detach finish frees a held Publish before the note expires.
                Phase::Refused => !(self.unconfirmed && self.note_stands()),
                Phase::Acting | Phase::Waiting => false,
            };
            if let Some(replay) = recovery
                .operations
                .report(&self.volume, round, &status, may_end)
            {
                return self
                    .finish(replay.filter(|_| status.phase == Phase::Done))
                    .await;
            }
            before(Some(due), joined.notified()).await;
        }
    }

    async fn obey(&mut self, verdict: Verdict<Detach>, evidence: &DetachEvidence) -> Turn {
        let Verdict { next, reason } = verdict;
        match next {
            Next::Done => {
                self.unconfirmed = false;
                self.turn(Phase::Done, reason, evidence, Duration::ZERO)
            }
            Next::Refuse => self.turn(Phase::Refused, reason, evidence, self.poll_interval()),
            Next::Wait(until) => {
                self.keep_note(evidence).await;
                let pause = self
                    .poll_interval()
                    .min(until.saturating_duration_since(host::instant()));
                let pause = if reason == Reason::Confirming {
                    until - host::instant()
                } else {
                    pause
                };
                self.turn(Phase::Waiting, reason, evidence, pause)
            }
            Next::Prepare(detach) if self.recovery.policy.dry_run => {
                self.recovery.metrics.dry_run(detach.step.code());
                self.turn(
                    Phase::Refused,
                    Reason::DryRun(reason.into()),
                    evidence,
                    Duration::ZERO,
                )
            }
            Next::Prepare(detach) => {
                self.recovery.cloud.reserve_change().await;
                if let Err(reason) = self.announce(&detach.instance).await {
                    return self.back_off(reason, evidence);
                }
                self.announced = Some(detach.step);
                Turn {
                    status: Status::reading(),
                    due: host::instant(),
                }
            }
            Next::Act(permit) => self.act(permit, reason, evidence).await,
        }
    }

    async fn act(
        &mut self,
        permit: Permit<Detach>,
        reason: Reason,
        evidence: &DetachEvidence,
    ) -> Turn {
        let step = permit.action().step;
        self.reported = None;
        let Turn { status, .. } = self.turn(Phase::Acting, reason, evidence, Duration::ZERO);
        let result = self.recovery.cloud.detach(permit).await;
        self.changed_at = host::instant();
        self.progress.record(
            step,
            result.as_ref().err().map(|it| it.kind),
            self.changed_at,
        );
        self.recovery.metrics.action(step.code(), result.is_ok());
        let Err(fault) = result else {
            self.unconfirmed = true;
            return Turn {
                status,
                due: self.changed_at + FASTEST_POLL,
            };
        };
        if fault.kind == FaultKind::Unanswered {
            self.doubt_until_note_expires();
        }
        if fault.kind.is_lasting() {
            return self.turn(
                Phase::Refused,
                Reason::DetachFailed(fault),
                evidence,
                SLOWEST_POLL,
            );
        }
        self.back_off(Reason::DetachFailed(fault), evidence)
    }

    fn back_off(&mut self, reason: Reason, evidence: &DetachEvidence) -> Turn {
        const LONGEST_DOUBLING: u32 = 6;
        self.failures += 1;
        let pause = FASTEST_POLL * (1 << self.failures.min(LONGEST_DOUBLING));
        self.turn(Phase::Waiting, reason, evidence, pause)
    }

    /// Reports a verdict, unless it is the same as the last.
    fn turn(
        &mut self,
        phase: Phase,
        reason: Reason,
        evidence: &DetachEvidence,
        pause: Duration,
    ) -> Turn {
        let status = Status { phase, reason };
        let this = Some((phase, status.reason.code()));
        if std::mem::replace(&mut self.reported, this) != this {
            self.recovery.report(evidence, &status);
        }
        Turn {
            status,
            due: host::instant() + pause,
        }
    }

    fn poll_interval(&self) -> Duration {
        ((host::instant() - self.changed_at) / 4).clamp(FASTEST_POLL, SLOWEST_POLL)
    }

    async fn announce(&mut self, instance: &InstanceId) -> Result<(), Reason> {
        let announced = self
            .recovery
            .announce(&self.volume, instance, &self.owner)?;
        self.doubt = self.doubt.max(announced.inherited);
        self.note = Some(announced.note);
        Ok(())
    }

    /// Renews the note of a slow detach, unless a Publish is waiting for it to run out.
    async fn keep_note(&mut self, evidence: &DetachEvidence) {
        let Some(note) = self.note.clone() else {
            return;
        };
        if self.unconfirmed
            && !evidence.publish.supersedes
            && self.note_stands()
            && !self.note_covers_a_call()
        {
            // On failure the old note stands, and the next step announces itself anyway.
            let _ = self.announce(&note.instance).await;
        }
    }

    fn note_stands(&self) -> bool {
        self.note
            .as_ref()
            .is_some_and(|it| it.stands(self.recovery.host.now()))
    }

    fn note_covers_a_call(&self) -> bool {
        (self.note.as_ref()).is_some_and(|it| it.covers(&self.owner, self.recovery.host.now()))
    }

    fn doubt_until_note_expires(&mut self) {
        self.doubt = self.doubt.max(self.note.as_ref().map(|it| it.expires));
    }

    /// Runs after the followers have their answer, so nothing here delays it.
    async fn finish(mut self, replay: Option<Replay>) {
        if self.note.is_none() {
            return;
        }
        if self.progress.sent && self.reported.is_some_and(|(phase, _)| phase == Phase::Done) {
            self.recovery
                .metrics
                .recovered(host::instant() - self.stuck_since);
        }
        // The second Unpublish is a detach too, so it goes out only under our note.
        if let Some(replay) = replay.filter(|_| self.note_covers_a_call()) {
            let deadline = host::instant() + PERMIT_LIFE;
            tokio::time::sleep(CANCEL_LEAD).await;
            let ending = before(Some(deadline), replay(deadline)).await;
            tracing::debug!(volume = %self.volume, ?ending, "sent the Unpublish again");
            if ending.is_none_or(|it| it.may_still_land()) {
                self.doubt_until_note_expires();
            }
        }
        if self.unconfirmed {
            self.doubt_until_note_expires();
        }
        if let Some(doubt) = self.doubt {
            sleep_until(self.recovery.host.now().instant_of(doubt)).await;
        }
        self.recovery.withdraw(&self.volume, &self.owner);
    }
}
