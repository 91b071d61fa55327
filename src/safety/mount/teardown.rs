//! When the driver's failure of a NodeUnpublish or a NodeUnstage may become OK.

use std::time::Duration;

use super::Medium;
use crate::safety::{Now, Policy};

/// The driver must fail twice, this far apart, at a path that is clear before we answer OK for it.
pub const TEARDOWN_RETRY_PAUSE: Duration = Duration::from_secs(1);

/// How long a driver that has unmounted a path, and then failed, is left to finish by itself.
const CLEAN_UP_TIME: Duration = Duration::from_secs(5 * 60);

/// What is left at a path for which the driver has failed.
#[derive(Clone, Copy, Debug)]
pub struct TeardownEvidence {
    /// Whether anything is mounted on the path or beneath it.
    pub has_mounts: bool,
    /// Whether it is an empty directory, or does not exist.
    pub is_empty: bool,
    /// Whether the host's mounts there reach our mount table.
    pub sees_host_mounts: bool,
    pub last_use: LastUse,
    pub last_teardown: Option<LastTeardown>,
    pub read_at: Now,
}

/// What the journal says was at the path.
#[derive(Clone, Copy, Debug)]
pub enum LastUse {
    /// `is_disk`: it had a disk mounted, and the volume has no staging mount.
    Target { is_disk: bool },
    Staging {
        /// `None` if the driver mounts nothing there.
        medium: Option<Medium>,
        /// Whether nothing is mounted because we took a dead mount away.
        under_repair: bool,
    },
    /// The journal knows nothing of the path.
    Unknown { before_this_boot: bool },
}

/// An earlier teardown that left the path unmounted.
#[derive(Clone, Copy, Debug)]
pub struct LastTeardown {
    pub at: Now,
    /// True if we answered OK; kubelet asks again if it missed that answer. False if the driver
    /// unmounted the path and failed all the same, so that it may still be cleaning up.
    pub is_finished: bool,
}

impl LastTeardown {
    pub fn is_recent(&self, now: Now) -> bool {
        !now.reached(self.at + CLEAN_UP_TIME)
    }
}

/// Whether the driver's failure may become OK.
pub fn is_torn_down(evidence: &TeardownEvidence, policy: &Policy) -> bool {
    let recent = evidence
        .last_teardown
        .filter(|it| it.is_recent(evidence.read_at));
    // A disk may still be mounted in another namespace, or held by device-mapper, and only its
    // driver can tell. After an OK, kubelet has it detached.
    let may_hold_a_disk = match evidence.last_use {
        LastUse::Target { is_disk } => is_disk,
        LastUse::Staging {
            medium,
            under_repair,
        } => medium != Some(Medium::Remote) && !under_repair,
        LastUse::Unknown { before_this_boot } => !before_this_boot && recent.is_none(),
    };
    let is_cleaning_up = recent.is_some_and(|it| !it.is_finished);
    let is_clear = evidence.sees_host_mounts && !evidence.has_mounts && evidence.is_empty;
    is_clear && !may_hold_a_disk && !is_cleaning_up && !policy.dry_run
}
