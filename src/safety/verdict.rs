//! The answer of a decision, and the permit that an action needs.

use std::time::Instant;

use super::limits::PERMIT_LIFE;
use super::{Now, Reason};

#[derive(Debug)]
pub struct Verdict<A> {
    pub next: Next<A>,
    pub reason: Reason,
}

#[derive(Debug)]
pub enum Next<A> {
    /// The goal is reached, as a fact.
    Done,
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
            next: Next::Done,
            reason,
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

    /// `read_at`: when the reads behind this verdict began.
    pub(super) fn act(action: A, read_at: Now, reason: Reason) -> Self {
        let expires = read_at + PERMIT_LIFE;
        Self {
            next: Next::Act(Permit { action, expires }),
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
}

impl<A> Permit<A> {
    pub fn action(&self) -> &A {
        &self.action
    }

    pub fn expires(&self) -> Now {
        self.expires
    }
}
