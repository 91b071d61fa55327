//! Our Lease, and this process's relation to it. The Lease names the replica that reconciles, keeps
//! a sidecar and a standalone controller from both acting, and carries the pause switch.

use std::fmt;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::runtime;
use crate::safety::{Stamp, Version, printable};

/// Shorter than a node's silence needs to be, so that a successor is in place by the time a
/// leader's own node is found dead.
pub const LEASE_LIFE: Duration = Duration::from_secs(10);

/// How often a controller in a dry run says that it is still there.
pub const DRY_RUN_NOTICE_PERIOD: Duration = Duration::from_secs(20);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LeaderLease {
    pub version: Version,
    pub holder: Option<String>,
    pub renewed: Option<Timestamp>,
    pub standalone: bool,
    pub paused: bool,
    /// It may be left over from an earlier pause.
    pub paused_by: Option<PauseRecord>,
    pub last_fence: Option<Stamp>,
}

/// Who ran `pause`, when and why. The field names are a stored format.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PauseRecord {
    pub user: String,
    pub at: Timestamp,
    pub reason: Option<String>,
}

impl fmt::Display for PauseRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "by {} since {:.0}", printable(&self.user), self.at)?;
        (self.reason.iter()).try_for_each(|it| write!(f, " ({})", printable(it)))
    }
}

#[derive(Clone, Debug)]
pub struct Role {
    /// Unique to this process.
    pub identity: String,
    pub standalone: bool,
    /// Reconciles without the Lease, since it changes nothing.
    pub dry_run: bool,
    /// Set for a command that a person runs. It needs no Lease, and no pause stops it.
    pub named_target: Option<NamedTarget>,
}

/// What a person has named.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NamedTarget {
    /// Its volumes may be other people's, so opt-outs hold.
    Node,
    /// A volume is opted out so that a person can handle it.
    Volume,
}

impl Role {
    pub fn person(named_target: NamedTarget) -> Self {
        Self {
            identity: String::new(),
            standalone: false,
            dry_run: false,
            named_target: Some(named_target),
        }
    }

    /// Whether it must hold the Lease to act.
    pub(super) fn contends(&self) -> bool {
        !self.dry_run && self.named_target.is_none()
    }
}

#[derive(Default)]
pub(super) struct LeaderState {
    pub lease: Option<LeaderLease>,
    /// When the Lease runs out, by our own clock, unless we see it renewed.
    pub held_until: Option<Instant>,
    pub leading_until: Option<Instant>,
}

impl LeaderState {
    pub fn saw(&mut self, lease: Option<LeaderLease>) {
        let term = |it: &Option<LeaderLease>| it.as_ref().map(|it| (it.holder.clone(), it.renewed));
        if term(&lease) != term(&self.lease) {
            let holder = lease.as_ref().and_then(|it| it.holder.as_ref());
            self.held_until = holder.map(|_| runtime::instant() + LEASE_LIFE);
        }
        self.lease = lease;
    }

    pub fn rival(&self, identity: &str) -> Option<&LeaderLease> {
        let held = self.held_until.is_some_and(|it| runtime::instant() < it);
        self.lease
            .as_ref()
            .filter(|it| held && it.holder.as_deref() != Some(identity))
    }
}
