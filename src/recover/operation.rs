//! One operation for each volume. It outlives the call that began it, and retries join it.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::sync::{Notify, mpsc};

use super::Recovery;
use super::call::{Ending, first_verdict_by};
use super::work::Work;
use crate::runtime::{self, before, lock};
use crate::safety::limits::READ_LAG;
use crate::safety::{Cause, DetachCase, InstanceId, Proof, Reason, VolumeId};

/// An operation that nobody has asked about for this long is given up. Attachers retry sooner.
const FORGOTTEN: Duration = Duration::from_secs(10 * 60);

#[derive(Clone, Debug)]
pub struct Request {
    pub case: DetachCase,
    pub asked_at: Instant,
    /// Since when the driver has been asked for this detach, if it has.
    pub driver_asked_since: Option<Instant>,
}

impl Request {
    pub fn new(case: DetachCase) -> Self {
        Self {
            case,
            asked_at: runtime::instant(),
            driver_asked_since: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Acting,
    Waiting,
    Refused,
    Done,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Status {
    pub phase: Phase,
    pub reason: Reason,
    /// Comes with a detach that is done.
    pub proof: Option<Proof>,
    /// Comes with a wait whose end is known.
    pub until: Option<Instant>,
    /// Whether a detach that is done was from a Live machine, and took no request of ours.
    pub was_healthy: bool,
}

/// Sends the caller's Unpublish once more, with this deadline.
pub type Replay = Box<dyn FnOnce(Instant) -> BoxFuture<'static, Ending> + Send>;

#[derive(Default)]
pub struct Operations(Mutex<BTreeMap<VolumeId, Operation>>);

struct Operation {
    request: Request,
    replay: Option<Replay>,
    /// Counts joins. A verdict speaks only to those who joined before its reads began.
    round: u64,
    followers: Vec<(u64, mpsc::UnboundedSender<Status>)>,
    /// Whether the cloud has accepted a detach of ours.
    is_detaching: bool,
    joined: Arc<Notify>,
    ended: Arc<Notify>,
}

impl Operations {
    pub fn holder(&self, volume: &VolumeId) -> Option<InstanceId> {
        lock(&self.0).get(volume)?.request.case.holder.clone()
    }

    /// Whether the cloud has accepted a detach of ours for this case, and we are still following it.
    pub fn is_detaching(&self, case: &DetachCase) -> bool {
        let operations = lock(&self.0);
        (operations.get(&case.volume))
            .is_some_and(|it| it.is_detaching && it.request.case.holder == case.holder)
    }

    pub fn detach_accepted(&self, volume: &VolumeId) {
        if let Some(operation) = lock(&self.0).get_mut(volume) {
            operation.is_detaching = true;
        }
    }

    /// The request as it stands, and the round to report under.
    pub fn current(&self, volume: &VolumeId) -> Option<(Request, u64)> {
        lock(&self.0)
            .get(volume)
            .map(|it| (it.request.clone(), it.round))
    }

    /// The driver has seen this detach through, so it has no stale state to drop.
    pub fn forget_replay(&self, case: &DetachCase) {
        let mut operations = lock(&self.0);
        if let Some(operation) = operations.get_mut(&case.volume)
            && operation.request.case.holder == case.holder
        {
            operation.replay = None;
        }
    }

    /// Tells the followers, and ends the operation if it may end and nobody is still owed a
    /// verdict.
    pub fn conclude_round(
        &self,
        volume: &VolumeId,
        round: u64,
        status: &Status,
        may_end: bool,
    ) -> ControlFlow<Option<Replay>> {
        let mut operations = lock(&self.0);
        let Some(operation) = operations.get_mut(volume) else {
            return ControlFlow::Break(None);
        };
        (operation.followers)
            .retain(|(joined, follower)| *joined > round || follower.send(status.clone()).is_ok());
        let forgotten = operation.followers.is_empty()
            && runtime::instant() - operation.request.asked_at > FORGOTTEN;
        if !(forgotten || may_end && operation.round == round) {
            return ControlFlow::Continue(());
        }
        operation.ended.notify_waiters();
        ControlFlow::Break(operations.remove(volume).and_then(|it| it.replay))
    }
}

impl Recovery {
    /// Starts or joins the operation for `request`, and returns its verdicts as they come. If the
    /// volume is busy with another machine, this waits its turn.
    pub async fn pursue(
        self: &Arc<Self>,
        request: Request,
        replay: Option<Replay>,
    ) -> mpsc::UnboundedReceiver<Status> {
        let (follower, statuses) = mpsc::unbounded_channel();
        loop {
            let ended = {
                let mut operations = lock(&self.operations.0);
                let operation = operations
                    .entry(request.case.volume.clone())
                    .or_insert_with(|| self.start(&request));
                if operation.request.case.holder == request.case.holder {
                    operation.join(request, replay, follower);
                    return statuses;
                }
                Arc::clone(&operation.ended).notified_owned()
            };
            ended.await;
        }
    }

    /// Starts or joins the operation, and does nothing if the volume is busy with another machine.
    pub(super) fn pursue_unless_occupied(
        self: &Arc<Self>,
        request: Request,
        replay: Option<Replay>,
    ) {
        self.pursue(request, replay).now_or_never();
    }

    /// Follows an operation until it is done or refused, keeping `latest` up to date.
    pub(super) async fn follow(
        self: &Arc<Self>,
        request: Request,
        replay: Option<Replay>,
        latest: &mut Status,
    ) {
        self.follow_until(request, replay, latest, None, |_| false)
            .await;
    }

    /// Also stops at a status that is `enough`, and at `verdict_by` if there is no verdict by then.
    pub(super) async fn follow_until(
        self: &Arc<Self>,
        request: Request,
        replay: Option<Replay>,
        latest: &mut Status,
        mut verdict_by: Option<Instant>,
        mut enough: impl FnMut(&Status) -> bool,
    ) {
        *latest = Status::new(Phase::Waiting, Reason::Occupied);
        let Some(mut statuses) = before(verdict_by, self.pursue(request, replay)).await else {
            return;
        };
        latest.reason = Reason::Reading;
        while let Some(Some(status)) = before(verdict_by.take(), statuses.recv()).await {
            *latest = status;
            if enough(latest) || matches!(latest.phase, Phase::Done | Phase::Refused) {
                return;
            }
        }
    }

    /// Follows an operation for a call that the driver has been failing for `failing_for`. While
    /// we hold its error the attacher cannot retry, and a retry may be all that it takes.
    pub(super) async fn follow_for_failed_call(
        self: &Arc<Self>,
        request: Request,
        replay: Option<Replay>,
        failing_for: Duration,
        answer_by: Option<Instant>,
    ) -> Status {
        let is_long_wait = |it: &Status| {
            matches!(
                it.reason,
                Reason::PublishInFlight
                    | Reason::DetachInFlight { .. }
                    | Reason::DetachRefused(_)
                    | Reason::StillMounted(_)
                    | Reason::PlainOnly(_)
            ) && it.until > Some(runtime::instant() + READ_LAG)
        };
        let (mut latest, verdict_by) = (Status::reading(), Some(first_verdict_by(failing_for)));
        let followed = self.follow_until(request, replay, &mut latest, verdict_by, is_long_wait);
        before(answer_by, followed).await;
        latest
    }

    fn start(self: &Arc<Self>, request: &Request) -> Operation {
        let joined = Arc::new(Notify::new());
        self.runtime
            .spawn(Work::new(Arc::clone(self), request).run(Arc::clone(&joined)));
        Operation {
            request: request.clone(),
            replay: None,
            round: 0,
            followers: Vec::new(),
            is_detaching: false,
            joined,
            ended: Arc::default(),
        }
    }
}

impl Operation {
    fn join(
        &mut self,
        request: Request,
        replay: Option<Replay>,
        follower: mpsc::UnboundedSender<Status>,
    ) {
        // The most direct request is the one to judge by; the others follow it.
        let rank = |cause| match cause {
            Cause::Publish(_) => 0,
            Cause::Release => 1,
            Cause::Unfinished => 2,
            Cause::Unpublish | Cause::Operator { .. } => 3,
        };
        if rank(request.case.cause) >= rank(self.request.case.cause) {
            self.request = request;
        }
        self.replay = replay.or(self.replay.take());
        if self.round > 0 {
            self.joined.notify_one();
        }
        self.round += 1;
        // An operation can queue for minutes without a verdict, while its callers come and go.
        self.followers.retain(|(_, it)| !it.is_closed());
        self.followers.push((self.round, follower));
    }
}

impl Status {
    pub(super) fn new(phase: Phase, reason: Reason) -> Self {
        Self {
            phase,
            reason,
            proof: None,
            until: None,
            was_healthy: false,
        }
    }

    pub(super) fn reading() -> Self {
        Self::new(Phase::Waiting, Reason::Reading)
    }
}
