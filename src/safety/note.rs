//! The note that announces a detach which may still land.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::limits::{CLOCK_SKEW, LATE_LANDING, NOTE_COURTESY, NOTE_LIFE, PERMIT_LIFE};
use super::{InstanceId, Now, Reason};

/// A random name for one operation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Owner(pub String);

/// While it stands, no Publish of the volume to `instance` goes to the driver: a detach that
/// landed after that Publish would pull the disk from a live writer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Note {
    pub instance: InstanceId,
    pub expires: Timestamp,
    pub owner: Owner,
}

impl Note {
    pub fn new(instance: InstanceId, owner: Owner, now: Now) -> Self {
        Self {
            instance,
            expires: (now + NOTE_LIFE).wall,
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
            self.expires.checked_sub(NOTE_LIFE - NOTE_COURTESY).ok()?
        } else {
            self.expires
        };
        (now.wall < until).then_some(until)
    }
}
