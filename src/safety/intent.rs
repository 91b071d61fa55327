//! When a detach that may still land holds an attach, and who may announce a detach.

use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::limits::{
    CLOCK_SKEW, INTENT_COURTESY, INTENT_LIFE, INTENTS_EXPIRED, LATE_LANDING, PERMIT_LIFE,
    STALE_INTENT,
};
use super::{CloudFault, DetachIntent, InstanceId, LateDetach, Now, Owner, Reason, Step};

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

    /// Until when it keeps `owner` from announcing a detach from `instance`, if it does.
    ///
    /// An intent for the same instance can be taken over once its owner has had time to act, since
    /// the new intent holds the same Publish for longer. One for another instance must run out.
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

impl LateDetach {
    pub fn new(instance: InstanceId, lands_by: Instant, now: Now) -> Self {
        let expires = now.wall_at(lands_by + CLOCK_SKEW);
        Self { instance, expires }
    }
}

/// Whether a detach that we have just sent may land even after reads have shown the volume off, so
/// that its intent must stay until it expires. `follows_another`: an earlier one is still unconfirmed.
pub fn may_land_unseen(step: Step, fault: Option<&CloudFault>, follows_another: bool) -> bool {
    match fault {
        Some(fault) => fault.kind.may_still_land(),
        // To see one of two plain detaches finish does not show that the other cannot land.
        None => follows_another && step == Step::Plain,
    }
}

/// The detaches of one volume that have been announced, on its PV or in this process.
#[derive(Clone, Debug, Default)]
pub struct Announcements {
    pub intents: Vec<DetachIntent>,
    pub late_detaches: Vec<LateDetach>,
}

impl Announcements {
    /// Why an attach to `target` must wait, if it must.
    pub fn hold(&self, target: &InstanceId, now: Now) -> Option<Reason> {
        if let Some(intent) = self.intents.iter().find(|it| it.holds(target, now)) {
            return Some(intent.reason());
        }
        let may_land = |it: &&LateDetach| it.instance == *target && now.wall < it.expires;
        let LateDetach { instance, expires } = self.late_detaches.iter().find(may_land)?.clone();
        Some(Reason::DetachInFlight { instance, expires })
    }

    /// Whether `owner` may announce a detach from `instance`. If that takes over another's intent,
    /// gives the time until which the other's detach may still land.
    pub fn allow(
        &self,
        owner: &Owner,
        instance: &InstanceId,
        now: Now,
    ) -> Result<Option<Timestamp>, Reason> {
        let others = || (self.intents.iter()).filter(|it| it.owner != *owner && it.stands(now));
        match others().find(|it| it.bars(owner, instance, now).is_some()) {
            Some(intent) => Err(intent.reason()),
            None => Ok(others().map(|it| it.expires).max()),
        }
    }

    /// Whether every replica's clock is past an announcement's expiry, so that it may be removed.
    pub fn is_stale(expires: Timestamp, now: Now) -> bool {
        now.age_of(expires) > STALE_INTENT
    }
}

/// What is known of a volume and a machine when the intents on the PV cannot be read.
#[derive(Clone, Copy, Debug)]
pub struct UnreadIntents {
    /// For how long this process has run without a first listing of the cluster, if it has none.
    pub unlisted_for: Option<Duration>,
    /// Whether our watches last showed the volume on that machine, or saw it leave within
    /// [`INTENTS_EXPIRED`].
    pub was_there: bool,
    /// Whether the driver took it off that machine at the first call, and through us.
    pub left_cleanly: bool,
    /// For how long attaches to that machine have been unable to read the intents.
    pub unread_for: Duration,
}

impl UnreadIntents {
    /// Whether there can be an intent that our watches have not shown. One from before the Publish
    /// expires, and the VolumeAttachment behind the Publish keeps anyone from writing a later one.
    pub fn may_hold(self) -> bool {
        match self.unlisted_for {
            Some(age) => age < INTENTS_EXPIRED,
            None => self.was_there && !self.left_cleanly && self.unread_for < INTENTS_EXPIRED,
        }
    }
}
