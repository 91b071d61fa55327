//! The detach workflow: takes one volume off one machine, and confirms that it is off.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use jiff::Timestamp;
use tokio::sync::Notify;
use tokio::sync::mpsc::UnboundedReceiver;

use super::Repair;
use super::decision::{About, Decision, Deduplicator, Phase};
use super::observe::{Attempt, Request};
use super::operations::ResendUnpublish;
use crate::cluster::Read;
use crate::runtime::{self, before, sleep_until};
use crate::safety::limits::{PERMIT_LIFE, READ_LAG, RENEW_AHEAD};
use crate::safety::{
    CloudFault, Detach, DetachEvidence, DetachIntent, InstanceId, Next, Owner, Reason, State, Step,
    VolumeId, WaitFor, decide_detach, detach_fault_began, may_land_unseen,
};

/// The cloud is read often just after a change, and less often as time passes.
const FASTEST_POLL: Duration = Duration::from_millis(200);
const SLOWEST_POLL: Duration = Duration::from_secs(5);

/// Lets the cancellation of the first Unpublish reach the driver before the second does.
const CANCEL_LEAD: Duration = Duration::from_millis(100);

/// Until when a driver's error waits for our first reads. The longer the driver has been failing,
/// the less a retry is likely to help, so a slow cloud gets its time in the end.
pub(super) fn first_verdict_by(failing_for: Duration) -> Instant {
    const SHORTEST: Duration = Duration::from_secs(2);
    runtime::instant() + failing_for.max(SHORTEST)
}

impl Repair {
    /// Starts or joins the detach, and returns its decisions as they come.
    pub(super) async fn detach(
        self: &Arc<Self>,
        request: Request,
        resend: Option<ResendUnpublish>,
    ) -> UnboundedReceiver<Decision> {
        let start = |request: &Request, joined| {
            let workflow = DetachWorkflow::new(Arc::clone(self), request);
            self.observer.runtime.spawn(workflow.run(joined));
        };
        self.operations.join(request, resend, start).await
    }

    /// Starts or joins the detach without following it, unless the volume is busy with another machine.
    pub fn start_detach(self: &Arc<Self>, request: Request, resend: Option<ResendUnpublish>) {
        self.detach(request, resend).now_or_never();
    }

    /// Follows the detach until a decision is final or `enough`, and returns the latest. It gives up
    /// at `first_by` if there is no decision by then, and at `last_by` in any case.
    pub async fn follow_detach(
        self: &Arc<Self>,
        request: Request,
        resend: Option<ResendUnpublish>,
        (mut first_by, last_by): (Option<Instant>, Option<Instant>),
        enough: fn(&Decision) -> bool,
    ) -> Decision {
        let mut latest = Decision::pending();
        latest.reason = Reason::Occupied;
        let follow = async {
            let mut decisions = before(first_by, self.detach(request, resend)).await?;
            latest = Decision::pending();
            while !latest.is_final() && !enough(&latest) {
                latest = before(first_by.take(), decisions.recv()).await??;
            }
            Some(())
        };
        before(last_by, follow).await;
        latest
    }

    /// Follows the detach for a call that the driver has been failing for `failing_for`. While we hold
    /// its error the attacher cannot retry, so we return early from a long wait that depends on something else.
    pub async fn detach_for_failed_call(
        self: &Arc<Self>,
        request: Request,
        resend: Option<ResendUnpublish>,
        failing_for: Duration,
        answer_by: Option<Instant>,
    ) -> Decision {
        let is_long_wait = |it: &Decision| {
            use WaitFor::{Attach, Others, Retry};
            matches!(it.phase, Phase::Waiting(Attach | Others | Retry))
                && it.until > Some(runtime::instant() + READ_LAG)
        };
        let limits = (Some(first_verdict_by(failing_for)), answer_by);
        (self.follow_detach(request, resend, limits, is_long_wait)).await
    }
}

struct DetachWorkflow {
    repair: Arc<Repair>,
    volume: VolumeId,
    attempt: Attempt,
    seen: Deduplicator,
    /// When the fault began; `None` if a node's release accounts for it.
    stuck_since: Option<Instant>,
    changed_at: Instant,
    intent: Option<DetachIntent>,
    /// The cloud accepted a detach that we have not yet seen finish.
    unconfirmed: bool,
    /// A request went unanswered, and may land until this time whatever the reads show.
    may_land_until: Option<Timestamp>,
    failures: u32,
    /// A wait for an attach to settle can outlast the call, and leave the attacher in back-off.
    waited_for_attach: bool,
}

impl DetachWorkflow {
    fn new(repair: Arc<Repair>, request: &Request) -> Self {
        let owner = Owner(format!("{:016x}", fastrand::u64(..)));
        Self {
            repair,
            volume: request.case.volume.clone(),
            attempt: Attempt {
                owner,
                ..Attempt::default()
            },
            seen: Deduplicator::default(),
            stuck_since: Some(request.asked_since()),
            changed_at: runtime::instant(),
            intent: None,
            unconfirmed: false,
            may_land_until: None,
            failures: 0,
            waited_for_attach: false,
        }
    }

    async fn run(mut self, joined: Arc<Notify>) {
        let repair = Arc::clone(&self.repair);
        let (observer, operations) = (&repair.observer, &repair.operations);
        let mut waited_in = None;
        while let Some((request, round)) = operations.current(&self.volume) {
            // The cache serves only to go on waiting. No OK and no action rests on it.
            let attempt = &mut self.attempt;
            let is_decisive =
                attempt.announced.is_some() || attempt.progress.absent_since.is_some();
            let read = match is_decisive || waited_in != Some(round) {
                true => Read::Fresh,
                false => Read::Cached,
            };
            let evidence = observer.detach_evidence(&request, attempt, read).await;
            let (decision, pause) = self.step(&evidence).await;
            waited_in = Some(round).filter(|_| decision.phase != Phase::Refused);
            // We go on looking after a refusal, since to see our own detach finish frees a held
            // Publish before the intent expires.
            let may_end = decision.is_final() && !(self.unconfirmed && self.intent_stands());
            let flow = operations.conclude_round((&self.volume, round), &decision, may_end);
            if let ControlFlow::Break(resend) = flow {
                return self.finish(decision.phase == Phase::Done, resend).await;
            }
            before(Some(runtime::instant() + pause), joined.notified()).await;
        }
    }

    /// Decides and executes once. Also says how long to wait before the next reads.
    async fn step(&mut self, evidence: &DetachEvidence) -> (Decision, Duration) {
        let repair = Arc::clone(&self.repair);
        let verdict = decide_detach(evidence, &repair.policy, repair.now());
        let about = About::detach(&repair.observer, evidence, &verdict.reason);
        if let Err(reason) = self.prepare(&verdict.next, evidence).await {
            let decision = Decision::new(Phase::Waiting(WaitFor::after(&reason)), reason, about);
            repair.executor.report(&decision, &mut self.seen);
            return (decision, self.back_off());
        }
        let step = verdict.action().map(|it| it.step);
        let (decision, fault) = repair.executor.detach(verdict, about, &mut self.seen).await;
        if let Some(step) = step {
            self.sent(step, fault.as_ref(), evidence);
        }
        let left = (decision.until).map(|it| it.saturating_duration_since(runtime::instant()));
        let pause = match (decision.phase, left) {
            (Phase::Refused, _) if fault.is_some() => SLOWEST_POLL,
            _ if fault.is_some() => self.back_off(),
            _ if decision.is_pending() => Duration::ZERO,
            (Phase::Waiting(WaitFor::SecondRead), Some(left)) => left,
            (_, Some(left)) => self.poll_interval(evidence, left),
            (_, None) => self.poll_interval(evidence, SLOWEST_POLL),
        };
        (decision, pause)
    }

    /// Writes down whatever must be on record before the verdict is executed.
    async fn prepare(
        &mut self,
        next: &Next<Detach>,
        evidence: &DetachEvidence,
    ) -> Result<(), Reason> {
        match next {
            Next::Done(_) | Next::Superseded => self.unconfirmed = false,
            Next::Wait(_, wait_for) => {
                self.waited_for_attach |= *wait_for == WaitFor::Attach;
                self.renew_intent(evidence).await;
                let waits = evidence.waits_to_store(*wait_for, self.repair.now());
                self.repair.store_waits(waits).await;
            }
            Next::Prepare(detach) if !self.repair.policy.dry_run => {
                self.repair.observer.cloud.reserve_change().await;
                self.announce(&detach.instance).await?;
                self.attempt.announced = Some(detach.step);
            }
            Next::Act(permit) if permit.action().step == Step::Force => {
                let recorded = self.repair.record_force(permit.action()).await;
                recorded.map_err(|fault| Reason::ChangeFailed(fault.to_string()))?;
            }
            _ => {}
        }
        Ok(())
    }

    fn sent(&mut self, step: Step, fault: Option<&CloudFault>, evidence: &DetachEvidence) {
        self.changed_at = runtime::instant();
        let attachments = (self.repair.observer).cached(|it| it.attachments_of(&self.volume));
        let began = detach_fault_began(
            evidence,
            attachments.iter().map(Arc::as_ref),
            self.repair.now(),
        );
        self.stuck_since = self.stuck_since.zip(began).map(|(old, new)| old.min(new));
        let detaching = evidence.capabilities.detaching;
        (self.attempt.progress).record(step, fault, detaching, self.changed_at);
        if may_land_unseen(step, fault, self.unconfirmed) {
            self.keep_intent_to_its_end();
        }
        if fault.is_none() {
            self.unconfirmed = true;
            self.repair.operations.detach_accepted(&evidence.case);
        }
    }

    fn back_off(&mut self) -> Duration {
        const LONGEST_DOUBLING: u32 = 6;
        self.failures += 1;
        FASTEST_POLL * (1 << self.failures.min(LONGEST_DOUBLING))
    }

    fn poll_interval(&self, evidence: &DetachEvidence, at_most: Duration) -> Duration {
        let limits = self.repair.observer.cloud.limits();
        let slowest = match evidence.holder(self.repair.now()).map(|it| it.state) {
            // It will be Off soon, and its detach may then end or be forced.
            Some(State::Dying) => limits.lasting_poll().min(SLOWEST_POLL),
            _ => SLOWEST_POLL,
        };
        let usual = ((runtime::instant() - self.changed_at) / 8).clamp(FASTEST_POLL, slowest);
        usual.min(at_most) * limits.poll_multiplier
    }

    async fn announce(&mut self, instance: &InstanceId) -> Result<(), Reason> {
        let owner = &self.attempt.owner;
        let (intent, inherited) = self.repair.announce(&self.volume, instance, owner).await?;
        self.may_land_until = self.may_land_until.max(inherited);
        self.intent = Some(intent);
        Ok(())
    }

    /// Renews the intent of a slow detach, unless a Publish is waiting for it to expire.
    async fn renew_intent(&mut self, evidence: &DetachEvidence) {
        if let Some(intent) = self.intent.clone()
            && self.unconfirmed
            && !evidence.is_wanted()
            && self.intent_stands()
            && !self.intent_covers_a_call(RENEW_AHEAD)
        {
            // On failure the old intent stands, and the next step announces itself anyway.
            let _ = self.announce(&intent.instance).await;
        }
    }

    fn intent_stands(&self) -> bool {
        self.intent.iter().any(|it| it.stands(self.repair.now()))
    }

    fn intent_covers_a_call(&self, from_now: Duration) -> bool {
        let sent_at = self.repair.now() + from_now;
        (self.intent.iter()).any(|it| it.covers(&self.attempt.owner, sent_at))
    }

    fn keep_intent_to_its_end(&mut self) {
        let expires = self.intent.as_ref().map(|it| it.expires);
        self.may_land_until = self.may_land_until.max(expires);
    }

    /// Runs after the followers have their answer, so nothing here delays it.
    async fn finish(mut self, done: bool, resend: Option<ResendUnpublish>) {
        let (repair, sent) = (Arc::clone(&self.repair), self.attempt.progress.sent);
        if let Some(since) = self.stuck_since.filter(|_| done && sent) {
            (repair.executor.metrics).recovered(runtime::instant() - since);
        }
        if done && (sent || self.waited_for_attach) {
            repair.wake_attacher(&self.volume).await;
        }
        if self.intent.is_none() {
            return;
        }
        let resend = resend.filter(|_| repair.observer.cloud.behaviour().remembers_attachments);
        // The second Unpublish is a detach too, so it goes out only while our intent covers it.
        if let Some(resend) = resend.filter(|_| done && self.intent_covers_a_call(Duration::ZERO)) {
            let deadline = runtime::instant() + PERMIT_LIFE;
            tokio::time::sleep(CANCEL_LEAD).await;
            let result = before(Some(deadline), resend(deadline)).await;
            tracing::debug!(volume = %self.volume, ?result, "sent the Unpublish again");
            self.unconfirmed |= result.is_none_or(|it| it.may_still_land());
        }
        if self.unconfirmed {
            self.keep_intent_to_its_end();
        }
        if let Some(until) = self.may_land_until {
            sleep_until(repair.now().instant_of(until)).await;
        }
        repair
            .remove_intent(&self.volume, &self.attempt.owner)
            .await;
    }
}
