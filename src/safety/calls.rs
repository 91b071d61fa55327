//! What the driver's Publish and Unpublish calls show: whether an attach or a detach may still land.

use std::time::{Duration, Instant};

use tonic::Code;

use super::limits::{LATE_LANDING, READ_LAG, TOO_QUICK_TO_DETACH};
use super::{AttacherError, Now, PublishActivity, VolumeAttachment};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallResult {
    Answered(Code),
    /// The driver never got the call.
    NotSent,
    /// The driver may have got the call, but we got no status.
    Lost,
}

impl CallResult {
    pub const OK: Self = Self::Answered(Code::Ok);
    pub const ABORTED: Self = Self::Answered(Code::Aborted);

    /// Whether a cloud request made for this call may still take effect. Drivers report their own
    /// timeouts as INTERNAL.
    pub fn may_still_land(self) -> bool {
        use Code::{Aborted, Cancelled, DeadlineExceeded, Internal, Unavailable, Unknown};
        let is_unsure = |code| {
            [
                Aborted,
                Cancelled,
                DeadlineExceeded,
                Internal,
                Unavailable,
                Unknown,
            ]
            .contains(&code)
        };
        self == Self::Lost || matches!(self, Self::Answered(code) if is_unsure(code))
    }

    /// Whether the driver tried and failed. ABORTED means that it is busy with another call.
    pub fn is_failure(self) -> bool {
        matches!(self, Self::Answered(code) if !matches!(code, Code::Ok | Code::Aborted))
    }
}

/// The recent calls for one volume and one machine.
#[derive(Default)]
pub struct CallHistory {
    publishes_in_flight: u32,
    publish_arrived: Option<Instant>,
    /// Until when an ended Publish may still land, or be missing from reads.
    publish_settles: Option<Instant>,
    /// The start of an unbroken run of Publish calls that the driver failed.
    publish_failing_since: Option<Instant>,
    /// Since when Publish calls have been unable to read the PV's detach intents.
    unread_since: Option<Instant>,
    unpublishes: Option<UnpublishRun>,
    /// Until when a detach that the driver sent for an Unpublish may still land.
    detach_lands_by: Option<Instant>,
    /// The last run of Unpublish calls was one call, to which the driver said OK.
    pub left_cleanly: bool,
}

/// An unbroken run of Unpublish calls that have not succeeded.
#[derive(Clone, Copy)]
struct UnpublishRun {
    since: Instant,
    /// How many calls may have had the driver send a detach, including one that we did not see.
    attempts: u32,
    /// Whether one of those ended with no sure result.
    had_unsure_call: bool,
    is_first_call: bool,
    /// Whether we have looked in the cluster for signs of a call from before this run.
    is_checked: bool,
}

impl CallHistory {
    pub fn has_publish_in_flight(&self) -> bool {
        self.publishes_in_flight > 0
    }

    pub fn publish_arrived(&mut self, now: Instant) {
        self.publishes_in_flight += 1;
        (self.publish_arrived, self.unpublishes) = (Some(now), None);
    }

    pub fn publish_ended(&mut self, result: CallResult, now: Instant) {
        self.publishes_in_flight -= 1;
        if result == CallResult::OK {
            (self.publish_failing_since, self.unread_since) = (None, None);
            self.left_cleanly = false;
        }
        let settles = match result {
            CallResult::NotSent => None,
            _ if result.may_still_land() => Some(now + LATE_LANDING + READ_LAG),
            _ => Some(now + READ_LAG),
        };
        self.publish_settles = self.publish_settles.max(settles);
    }

    /// Returns for how long the driver has been failing this Publish.
    pub fn publish_failed(&mut self, now: Instant) -> Duration {
        now - *self.publish_failing_since.get_or_insert(now)
    }

    /// Records whether a Publish has read the PV's detach intents. Returns for how long none has.
    pub fn tried_to_read_intents(&mut self, has_read: bool, now: Instant) -> Duration {
        self.unread_since = self.unread_since.or(Some(now)).filter(|_| !has_read);
        now - self.unread_since.unwrap_or(now)
    }

    /// Adds these calls to `sum`. `asked`: when the detach in question was last asked for.
    pub fn add_activity(&self, sum: PublishActivity, asked: Instant) -> PublishActivity {
        PublishActivity {
            in_flight: sum.in_flight || self.has_publish_in_flight(),
            settles: sum.settles.max(self.publish_settles),
            supersedes: sum.supersedes || self.publish_arrived > Some(asked),
        }
    }

    /// Returns since when the driver has been asked for this detach.
    pub fn unpublish_arrived(&mut self, now: Instant) -> Instant {
        (self.unread_since, self.publish_failing_since) = (None, None);
        self.left_cleanly = false;
        let is_first_call = self.unpublishes.is_none();
        let run = self.unpublishes.get_or_insert(UnpublishRun {
            since: now,
            attempts: 0,
            had_unsure_call: false,
            is_first_call,
            is_checked: false,
        });
        run.is_first_call = is_first_call;
        run.since
    }

    /// Records, once for each run, whether it began with a call through another process.
    pub fn record_unseen_call(&mut self, there_was_one: bool) {
        let Some(run) = self.unpublishes.as_mut().filter(|it| !it.is_checked) else {
            return;
        };
        run.is_checked = true;
        if there_was_one {
            (run.attempts, run.is_first_call) = (run.attempts + 1, false);
            run.had_unsure_call = true;
            self.detach_lands_by = self.detach_lands_by.max(Some(run.since + LATE_LANDING));
        }
    }

    pub fn unpublish_ended(&mut self, result: CallResult, now: Instant) {
        let may_land = match result {
            // This call did nothing, but the driver may still be busy with the one before.
            CallResult::ABORTED => self.unpublishes.is_some_and(|it| it.had_unsure_call),
            _ => result.may_still_land(),
        };
        if may_land {
            self.detach_lands_by = Some(now + LATE_LANDING);
        }
        if let Some(run) = &mut self.unpublishes {
            run.attempts += u32::from(result == CallResult::Lost || result.is_failure());
            run.had_unsure_call |= may_land;
        }
    }

    /// From a driver whose detaches are slow, a quick OK shows that an earlier call's detach has landed,
    /// and that this call sent none. If there was only one such call, none can still be on its way.
    pub fn driver_detached(&mut self, is_slow_driver: bool, took: Duration) {
        let found_it_done = is_slow_driver && took < TOO_QUICK_TO_DETACH;
        if let Some(run) = self.unpublishes {
            self.left_cleanly = run.is_first_call && run.is_checked;
            (self.detach_lands_by).take_if(|_| found_it_done && run.attempts == 1);
        }
    }

    /// `unchecked_since`: when this process started, if it could not look for an unseen call. One
    /// that died with the last process cannot then be ruled out, so we act as if there was one.
    pub fn unpublish_succeeded(&mut self, unchecked_since: Option<Instant>) {
        self.unpublishes = None;
        let lands_by = unchecked_since.map(|it| it + LATE_LANDING);
        self.detach_lands_by = self.detach_lands_by.max(lands_by);
    }

    /// Until when a detach of the driver's may still land, if that lies ahead.
    pub fn detach_lands_by(&self, now: Instant) -> Option<Instant> {
        self.detach_lands_by.filter(|it| now < *it)
    }
}

/// Since when the attacher's calls have been coming through this process, and when the last came.
#[derive(Clone, Copy)]
pub struct CallStream {
    since: Instant,
    last: Instant,
}

impl CallStream {
    /// After a long gap it starts anew, since calls may have gone through another replica meanwhile.
    pub fn after(previous: Option<Self>, now: Instant) -> Self {
        let unbroken = previous.filter(|it| now - it.last < LATE_LANDING);
        let since = unbroken.map_or(now, |it| it.since);
        Self { since, last: now }
    }

    /// Whether the attacher has sent this attachment's Unpublish through another process. The signs
    /// are a failed call on the VolumeAttachment, or a deletion from before this stream began.
    pub fn has_missed(self, attachment: &VolumeAttachment, now: Now) -> bool {
        (attachment.detach_error).is_some_and(|it| it != AttacherError::CouldNotCall)
            || (attachment.deleted_at).is_some_and(|at| now.start_of_wait(at) < self.since)
    }
}
