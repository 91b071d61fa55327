//! The answer of a decision, and the permit that an action needs.

use std::time::Instant;

use super::limits::PERMIT_LIFE;
use super::{DetachCase, Instance, InstanceId, Now, Reason, VolumeId};

#[derive(Debug)]
pub struct Verdict<A> {
    pub next: Next<A>,
    pub reason: Reason,
}

#[derive(Debug)]
pub enum Next<A> {
    /// Nothing is left to do. A detach that is done comes with its proof.
    Done(Option<Proof>),
    /// An action looks allowed, but only on cached evidence: read everything afresh.
    Recheck,
    /// The action is allowed, but must be announced and the evidence read again first.
    Prepare(A),
    Act(Permit<A>),
    /// The verdict changes at this time, or sooner if the evidence does.
    Wait(Instant),
    Refuse,
}

impl<A> Verdict<A> {
    pub(super) fn done(reason: Reason) -> Self {
        Self {
            next: Next::Done(None),
            reason,
        }
    }

    pub(super) fn detached(case: &DetachCase, read_at: Now, reason: Reason) -> Self {
        let proof = Proof {
            volume: case.volume.clone(),
            holder: case.holder.clone(),
            read_at,
        };
        Self {
            next: Next::Done(Some(proof)),
            reason,
        }
    }

    pub(super) fn recheck() -> Self {
        Self {
            next: Next::Recheck,
            reason: Reason::Reading,
        }
    }

    pub(super) fn wait(until: Instant, reason: Reason) -> Self {
        Self {
            next: Next::Wait(until),
            reason,
        }
    }

    pub fn refuse(reason: Reason) -> Self {
        Self {
            next: Next::Refuse,
            reason,
        }
    }

    pub(super) fn prepare(action: A, reason: Reason) -> Self {
        Self {
            next: Next::Prepare(action),
            reason,
        }
    }

    pub(super) fn act(action: A, read_at: Now, reason: Reason) -> Self {
        Self {
            next: Next::Act(Permit::new(action, read_at)),
            reason,
        }
    }

    /// For a change in the cloud. `machine`: the record that the decision rests on.
    pub(super) fn act_on(
        machine: Option<&Instance>,
        action: A,
        read_at: Now,
        reason: Reason,
    ) -> Self {
        let permit = Permit {
            machine: machine.cloned().map(Box::new),
            ..Permit::new(action, read_at)
        };
        Self {
            next: Next::Act(permit),
            reason,
        }
    }
}

/// Leave to do one thing, once, within seconds. Only a decision can make one, and it cannot be
/// cloned.
#[derive(Debug)]
pub struct Permit<A> {
    action: A,
    expires: Now,
    machine: Option<Box<Instance>>,
}

impl<A> Permit<A> {
    /// `read_at`: when the reads behind the decision began.
    pub(super) fn new(action: A, read_at: Now) -> Self {
        let expires = read_at + PERMIT_LIFE;
        Self {
            action,
            expires,
            machine: None,
        }
    }

    pub fn action(&self) -> &A {
        &self.action
    }

    pub fn expires(&self) -> Now {
        self.expires
    }

    /// The one machine that it is for, as the cloud showed it; `None` if that was not found.
    pub fn machine(&self) -> Option<&Instance> {
        self.machine.as_deref()
    }
}

impl<A> Permit<Vec<A>> {
    /// One permit for each action, in order.
    pub fn split(self) -> impl Iterator<Item = Permit<A>> {
        let expires = self.expires;
        self.action.into_iter().map(move |action| Permit {
            action,
            expires,
            machine: None,
        })
    }
}

/// That a volume was confirmed to be off a machine, or off every machine. Only a decision can
/// make one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Proof {
    volume: VolumeId,
    holder: Option<InstanceId>,
    read_at: Now,
}

impl Proof {
    pub(super) fn covers(&self, volume: &VolumeId, instance: Option<&InstanceId>) -> bool {
        self.volume == *volume && (self.holder.is_none() || self.holder.as_ref() == instance)
    }

    pub(super) fn read_at(&self) -> Now {
        self.read_at
    }
}
