//! An intercepted call as the recovery code sees it: something to send, and ways to answer.

use std::time::{Duration, Instant};

use tonic::Code;

use crate::runtime;
use crate::safety::Reason;

/// The caller's own request to the driver, which can be sent again.
pub trait Call: Send + Sync + 'static {
    type Reply: Send;

    /// Dropping the future cancels the call at the driver.
    fn send(&self, deadline: Option<Instant>)
    -> impl Future<Output = (Ending, Self::Reply)> + Send;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Answered(Code),
    /// The driver never got the call.
    NotSent,
    /// The driver may have got the call, but we got no status.
    Lost,
}

impl Ending {
    /// Whether a cloud request made for this call may still take effect. Drivers report their own
    /// timeouts as INTERNAL.
    pub fn may_still_land(self) -> bool {
        use Code::{Aborted, Cancelled, DeadlineExceeded, Internal, Unavailable, Unknown};
        matches!(
            self,
            Self::Lost
                | Self::Answered(
                    Aborted | Cancelled | DeadlineExceeded | Internal | Unavailable | Unknown
                )
        )
    }

    /// Whether the driver tried and failed. ABORTED means that it is busy with another call.
    pub fn is_failure(self) -> bool {
        matches!(self, Self::Answered(code) if !matches!(code, Code::Ok | Code::Aborted))
    }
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

/// Until when a driver's error waits for our first reads. The longer the driver has been failing,
/// the less a retry is likely to help, so a slow cloud gets its time in the end.
pub fn first_verdict_by(failing_for: Duration) -> Instant {
    const SHORTEST: Duration = Duration::from_secs(2);
    runtime::instant() + failing_for.max(SHORTEST)
}
