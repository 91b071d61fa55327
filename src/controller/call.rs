//! An intercepted call, apart from gRPC: something to send, and ways to answer.

use std::time::{Duration, Instant};

use crate::repair::{Pair, Repair};
use crate::runtime;
use crate::safety::{CallHistory, CallResult, Reason};

/// How often a call that we are holding is looked at again.
pub const HOLD_POLL: Duration = Duration::from_millis(500);

/// The caller's own request to the driver, which can be sent again.
pub trait Call: Send + Sync + 'static {
    type Reply: Send;

    /// Dropping the future cancels the call at the driver.
    fn send(
        &self,
        deadline: Option<Instant>,
    ) -> impl Future<Output = (CallResult, Self::Reply)> + Send;
}

#[derive(Debug)]
pub enum Answer<R> {
    /// The driver's reply, untouched.
    Driver(R),
    /// The driver's error, with our reason after its message.
    Explained(R, Reason),
    /// OK, in place of a failed Unpublish.
    Detached,
    /// ABORTED: work is under way, and a retry will join it.
    Busy(Reason),
}

/// The last moment at which an answer still reaches a caller with this deadline.
pub fn answer_by(deadline: Option<Instant>) -> Option<Instant> {
    const MARGIN: Duration = Duration::from_millis(500);
    let now = runtime::instant();
    let left = deadline?.saturating_duration_since(now);
    Some(now + left - MARGIN.min(left / 10))
}

/// Records how a call ended when it is dropped, so that one whose caller hangs up is recorded too.
pub struct InFlight<'a> {
    repair: &'a Repair,
    pair: &'a Pair,
    on_end: fn(&mut CallHistory, CallResult, Instant),
    result: CallResult,
}

impl<'a> InFlight<'a> {
    pub fn new(
        repair: &'a Repair,
        pair: &'a Pair,
        on_end: fn(&mut CallHistory, CallResult, Instant),
    ) -> Self {
        let result = CallResult::NotSent;
        Self {
            repair,
            pair,
            on_end,
            result,
        }
    }

    pub async fn send<C: Call>(
        mut self,
        call: &C,
        deadline: Option<Instant>,
    ) -> (CallResult, C::Reply) {
        self.result = CallResult::Lost;
        let sent = call.send(deadline).await;
        self.result = sent.0;
        sent
    }
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        let memory = &self.repair.observer.memory;
        memory.calls(self.pair, |it, now| (self.on_end)(it, self.result, now));
    }
}
