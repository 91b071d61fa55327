//! The notes that announce a detach which may still land.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::limits::{
    CLOCK_SKEW, INTENT_COURTESY, INTENT_LIFE, INTENTS_EXPIRED, LATE_LANDING, PERMIT_LIFE,
};
use super::{InstanceId, Now, Reason};

/// A random name for one operation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Owner(pub String);

/// While it stands, no Publish of the volume to `instance` goes to the driver: a detach that
/// landed after that Publish would pull the disk from a live writer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DetachIntent {
    pub instance: InstanceId,
    pub expires: Timestamp,
    pub owner: Owner,
}

impl DetachIntent {
    pub fn new(instance: InstanceId, owner: Owner, now: Now) -> Self {
        Self {
            instance,
            expires: (now + INTENT_LIFE).wall,
            owner,
        }
    }

    pub fn stands(&self, now: Now) -> bool {
        now.wall < self.expires
    }

    pub fn holds(&self, instance: &InstanceId, now: Now) -> bool {
        self.stands(now) && self.instance == *instance
    }

    /// Whether it is `owner`'s, and outlasts any detach permitted on reads begun at `read_at`.
    pub fn covers(&self, owner: &Owner, read_at: Now) -> bool {
        self.owner == *owner && self.stands(read_at + PERMIT_LIFE + LATE_LANDING + CLOCK_SKEW)
    }

    pub fn reason(&self) -> Reason {
        Reason::DetachInFlight {
            instance: self.instance.clone(),
            expires: self.expires,
        }
    }

    /// Until when it keeps `owner` from noting a detach from `instance`, if it does.
    ///
    /// A note for the same instance can be taken over once its owner has had time to act, since
    /// the new note holds the same Publish for longer. One for another instance must run out.
    pub fn bars(&self, owner: &Owner, instance: &InstanceId, now: Now) -> Option<Timestamp> {
        if self.owner == *owner {
            return None;
        }
        let until = if self.instance == *instance {
            self.expires
                .checked_sub(INTENT_LIFE - INTENT_COURTESY)
                .ok()?
        } else {
            self.expires
        };
        (now.wall < until).then_some(until)
    }
}

/// An Unpublish that ended with no sure result, so the driver's own detach may still land. It
/// holds a Publish as a [`DetachIntent`] does, but has no owner: nothing shows early that it has landed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LateDetach {
    pub instance: InstanceId,
    pub expires: Timestamp,
}

impl LateDetach {
    pub fn new(instance: InstanceId, lands_by: Instant, now: Now) -> Self {
        let expires = now.wall_at(lands_by + CLOCK_SKEW);
        Self { instance, expires }
    }

    pub fn holds(&self, instance: &InstanceId, now: Now) -> bool {
        now.wall < self.expires && self.instance == *instance
    }

    pub fn reason(&self) -> Reason {
        Reason::DetachInFlight {
            instance: self.instance.clone(),
            expires: self.expires,
        }
    }
}

/// What is known of a volume and a machine when the notes on the PV cannot be read.
#[derive(Clone, Copy, Debug)]
pub struct UnreadIntents {
    /// For how long this process has run without a first listing of the cluster, if it has none.
    pub unlisted_for: Option<Duration>,
    /// Whether our watches last showed the volume on that machine, or saw it leave within
    /// [`INTENTS_EXPIRED`].
    pub was_there: bool,
    /// Whether the driver took it off that machine at the first call, and through us.
    pub left_cleanly: bool,
    /// For how long attaches to that machine have been unable to read the notes.
    pub unread_for: Duration,
}

impl UnreadIntents {
    /// Whether there can be a note for them that our watches have not shown. A note from before
    /// the Publish runs out, and the VolumeAttachment behind the Publish stops any later detach.
    pub fn may_hold(self) -> bool {
        match self.unlisted_for {
            Some(age) => age < INTENTS_EXPIRED,
            None => self.was_there && !self.left_cleanly && self.unread_for < INTENTS_EXPIRED,
        }
    }
}
