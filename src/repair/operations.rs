//! The detaches under way: one operation for each volume. It outlives the call that began it, and
//! retries join it.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures::future::BoxFuture;
use tokio::sync::{Notify, mpsc};

use super::decision::Decision;
use super::observe::Request;
use crate::runtime::{self, lock};
use crate::safety::{CallResult, DetachCase, InstanceId, VolumeId};

/// An operation that nobody has asked about for this long is given up. Attachers retry sooner.
const FORGOTTEN: Duration = Duration::from_secs(10 * 60);

/// Sends the caller's Unpublish once more, with this deadline.
pub type ResendUnpublish = Box<dyn FnOnce(Instant) -> BoxFuture<'static, CallResult> + Send>;

#[derive(Default)]
pub struct Operations(Mutex<BTreeMap<VolumeId, Operation>>);

struct Operation {
    request: Request,
    resend: Option<ResendUnpublish>,
    /// Counts joins. A decision goes only to those who joined before its reads began.
    round: u64,
    followers: Vec<(u64, mpsc::UnboundedSender<Decision>)>,
    /// Whether the cloud has accepted a detach of ours.
    is_detaching: bool,
    joined: Arc<Notify>,
    ended: Arc<Notify>,
}

impl Operations {
    pub fn holder(&self, volume: &VolumeId) -> Option<InstanceId> {
        lock(&self.0).get(volume)?.request.case.holder.clone()
    }

    fn with<T>(&self, case: &DetachCase, look: impl FnOnce(&mut Operation) -> T) -> Option<T> {
        let mut operations = lock(&self.0);
        let operation = operations.get_mut(&case.volume);
        operation
            .filter(|it| it.request.case.holder == case.holder)
            .map(look)
    }

    /// Whether the cloud has accepted a detach of ours for this case, and we are still following it.
    pub fn is_detaching(&self, case: &DetachCase) -> bool {
        self.with(case, |it| it.is_detaching) == Some(true)
    }

    pub(super) fn detach_accepted(&self, case: &DetachCase) {
        self.with(case, |it| it.is_detaching = true);
    }

    /// The driver has finished this detach itself, so it needs no second Unpublish to learn of it.
    pub fn forget_resend(&self, case: &DetachCase) {
        self.with(case, |it| it.resend = None);
    }

    /// The request as it stands, and the round to report under.
    pub(super) fn current(&self, volume: &VolumeId) -> Option<(Request, u64)> {
        (lock(&self.0).get(volume)).map(|it| (it.request.clone(), it.round))
    }

    /// Joins the operation for `request`, and returns its decisions as they come. If there is none,
    /// `start` must start one, and is given the signal that someone else has joined. If the volume
    /// is being detached from another machine, this waits until that has ended.
    pub(super) async fn join(
        &self,
        request: Request,
        resend: Option<ResendUnpublish>,
        start: impl Fn(&Request, Arc<Notify>),
    ) -> mpsc::UnboundedReceiver<Decision> {
        loop {
            let ended = {
                let mut operations = lock(&self.0);
                let entry = operations.entry(request.case.volume.clone());
                let operation = entry.or_insert_with(|| Operation::new(&request));
                if operation.round == 0 {
                    start(&request, Arc::clone(&operation.joined));
                }
                if operation.request.case.holder == request.case.holder {
                    return operation.join(request, resend);
                }
                Arc::clone(&operation.ended).notified_owned()
            };
            ended.await;
        }
    }

    /// Tells the followers, and ends the operation if it may end and nobody is still owed a decision.
    pub(super) fn conclude_round(
        &self,
        (volume, round): (&VolumeId, u64),
        decision: &Decision,
        may_end: bool,
    ) -> ControlFlow<Option<ResendUnpublish>> {
        let mut operations = lock(&self.0);
        let Some(operation) = operations.get_mut(volume) else {
            return ControlFlow::Break(None);
        };
        (operation.followers)
            .retain(|(joined, it)| *joined > round || it.send(decision.clone()).is_ok());
        let forgotten = operation.followers.is_empty()
            && runtime::instant() - operation.request.asked_at > FORGOTTEN;
        if !(forgotten || may_end && operation.round == round) {
            return ControlFlow::Continue(());
        }
        operation.ended.notify_waiters();
        ControlFlow::Break(operations.remove(volume).and_then(|it| it.resend))
    }
}

impl Operation {
    fn new(request: &Request) -> Self {
        Self {
            request: request.clone(),
            resend: None,
            round: 0,
            followers: Vec::new(),
            is_detaching: false,
            joined: Arc::default(),
            ended: Arc::default(),
        }
    }

    fn join(
        &mut self,
        request: Request,
        resend: Option<ResendUnpublish>,
    ) -> mpsc::UnboundedReceiver<Decision> {
        if request.case.cause.directness() >= self.request.case.cause.directness() {
            self.request = request;
        }
        self.resend = resend.or(self.resend.take());
        if self.round > 0 {
            self.joined.notify_one();
        }
        self.round += 1;
        // An operation can queue for minutes without a verdict, while its callers come and go.
        self.followers.retain(|(_, it)| !it.is_closed());
        let (follower, decisions) = mpsc::unbounded_channel();
        self.followers.push((self.round, follower));
        decisions
    }
}
