//! What may be done to the mounts at a path. A mount is unmounted only when it is dead or ours,
//! and a live pod's path is never left bare.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Now, Permit, Policy};

/// How long a driver that has unmounted a path, and then failed, is left to finish by itself.
pub const CLEAN_UP_TIME: Duration = Duration::from_secs(5 * 60);

/// A mount, in our mount namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct MountId(pub u64);

/// A mounted file system. Every bind of it has the same number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Device {
    pub major: u32,
    pub minor: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Medium {
    /// FUSE or a network file system: mounting it again cannot reach other data.
    Remote,
    /// Anything else. A block device's old path may now be another disk.
    Local,
}

/// What a mount forbids. A layer over it must forbid the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Restrictions {
    pub read_only: bool,
    pub no_suid: bool,
    pub no_dev: bool,
    pub no_exec: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    pub id: MountId,
    pub path: PathBuf,
    pub device: Device,
    /// The directory of the file system that the mount shows; `None` if it has been unlinked.
    pub root: Option<PathBuf>,
    pub medium: Medium,
    pub restrictions: Restrictions,
    /// What is mounted on one mount of a group appears on all of them.
    pub peer_group: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    Healthy,
    Slow,
    /// It answers, but not to us.
    Forbidden,
    Hung,
    Dead(DeadCause),
}

impl Health {
    pub fn code(self) -> &'static str {
        match self {
            Self::Healthy => "healthy",
            Self::Slow => "slow",
            Self::Forbidden => "forbidden",
            Self::Hung => "hung",
            Self::Dead(_) => "dead",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeadCause {
    Disconnected,
    Stale,
    InputOutput,
    DeviceGone,
}

impl fmt::Display for DeadCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Disconnected => "transport endpoint is not connected",
            Self::Stale => "stale file handle",
            Self::InputOutput => "input/output error",
            Self::DeviceGone => "the device is gone",
        })
    }
}

/// What is mounted at one path.
#[derive(Clone, Debug)]
pub struct PathState {
    pub path: PathBuf,
    /// Lowest first.
    pub stack: Vec<Mount>,
    /// Of the top mount. Dead only if two probes, apart in time, agreed.
    pub health: Option<Health>,
    pub read_at: Now,
}

impl PathState {
    pub fn top(&self) -> Option<&Mount> {
        self.stack.last()
    }

    pub fn dead_top(&self) -> Option<(&Mount, DeadCause)> {
        match (self.top()?, self.health?) {
            (top, Health::Dead(cause)) => Some((top, cause)),
            _ => None,
        }
    }

    /// Whether taking the top mount away would show the volume, dead or alive, and not the host.
    fn has_floor(&self) -> bool {
        matches!(self.stack.as_slice(), [.., below, _] if below.medium == Medium::Remote)
    }

    fn permit<A>(&self, action: A) -> Permit<A> {
        Permit::new(action, self.read_at)
    }
}

/// What the journal knows of a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recorded {
    /// What the driver mounted there.
    pub medium: Medium,
    /// Whether we have what it takes to mount it again.
    pub replayable: bool,
}

/// Takes this mount away, if it is still the top one.
#[derive(Debug, PartialEq, Eq)]
pub struct Unmount(pub Mount);

/// Sends the journal's NodeStage again.
#[derive(Debug, PartialEq, Eq)]
pub struct Restage;

/// Lays a fresh mount on `path`, if its top mount is still `floor`.
#[derive(Debug, PartialEq, Eq)]
pub struct AddLayer {
    pub path: PathBuf,
    pub floor: Option<Mount>,
}

/// Swaps a bind that nobody uses yet for the same bind, in a peer group of its own.
#[derive(Debug, PartialEq, Eq)]
pub struct Rebind(pub Mount);

#[derive(Debug)]
pub enum RepairStep<A> {
    Unneeded,
    /// Then look again.
    Unmount(Permit<Unmount>),
    Mount(Permit<A>),
}

/// Why a broken mount stays broken.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RepairError {
    #[error("the mount is {0}, and the journal has no request to mount it again with")]
    NoEntry(MountFault),
    #[error("the mount is {0}, and only FUSE and network volumes are safe to mount again")]
    DeadDevice(MountFault),
    #[error("the mount is dead, and a layer over it would appear in another pod too")]
    SharedFloor,
    #[error("the mount is dead, and the directory that it showed is no longer there")]
    LostDirectory,
    #[error("the mount is {0}; a dry run does not repair it")]
    DryRun(MountFault),
    #[error("the repair failed: {0}")]
    Failed(String),
    /// The old request will not do, as when its token has run out. Kubelet's next one may.
    #[error("the repair was turned down: {0}")]
    Rejected(String),
    #[error("the fresh mount does not answer, so no pod is given it")]
    Unanswered,
    #[error("the repair waits for the driver, which is not reachable")]
    DriverDown,
}

impl RepairError {
    pub fn code(&self) -> &'static str {
        match self {
            Self::NoEntry(_) => "no_entry",
            Self::DeadDevice(_) => "dead_device",
            Self::SharedFloor => "shared_floor",
            Self::LostDirectory => "lost_directory",
            Self::DryRun(_) => "would_repair",
            Self::Failed(_) => "repair_failed",
            Self::Rejected(_) => "repair_rejected",
            Self::Unanswered => "repair_unanswered",
            Self::DriverDown => "driver_down",
        }
    }

    /// Whether we tried to repair it, and so must pause before the next try.
    pub fn is_failure(&self) -> bool {
        matches!(self, Self::Failed(_) | Self::Rejected(_) | Self::Unanswered)
    }

    /// Whether a new pod is a likelier cure than another try of ours.
    pub fn needs_restart(&self) -> bool {
        !matches!(self, Self::DryRun(_) | Self::Failed(_) | Self::DriverDown)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MountFault {
    Dead(DeadCause),
    Missing,
}

impl fmt::Display for MountFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dead(cause) => write!(f, "dead ({cause})"),
            Self::Missing => f.write_str("missing"),
        }
    }
}

/// What is wrong at `state`, if it is something that we may repair.
fn repairable_fault(
    state: &PathState,
    recorded: Option<Recorded>,
    policy: &Policy,
) -> Result<Option<MountFault>, RepairError> {
    let (fault, medium) = match (state.dead_top(), recorded) {
        (Some((top, cause)), _) => (MountFault::Dead(cause), top.medium),
        (None, Some(recorded)) if state.stack.is_empty() => (MountFault::Missing, recorded.medium),
        (None, _) => return Ok(None),
    };
    if medium == Medium::Local || recorded.is_some_and(|it| it.medium == Medium::Local) {
        Err(RepairError::DeadDevice(fault))
    } else if !recorded.is_some_and(|it| it.replayable) {
        Err(RepairError::NoEntry(fault))
    } else if policy.dry_run {
        Err(RepairError::DryRun(fault))
    } else {
        Ok(Some(fault))
    }
}

/// For a staging path. No pod sees it, so it may be bare while every Publish is refused.
pub fn decide_staging(
    state: &PathState,
    recorded: Option<Recorded>,
    policy: &Policy,
) -> Result<RepairStep<Restage>, RepairError> {
    Ok(
        match (repairable_fault(state, recorded, policy)?, state.top()) {
            (None, _) => RepairStep::Unneeded,
            (Some(_), Some(top)) => RepairStep::Unmount(state.permit(Unmount(top.clone()))),
            (Some(_), None) => RepairStep::Mount(state.permit(Restage)),
        },
    )
}

/// For a path that a live pod sees. `shared`: the top mount has a peer in another pod.
pub fn decide_target(
    state: &PathState,
    recorded: Option<Recorded>,
    shared: bool,
    policy: &Policy,
) -> Result<RepairStep<AddLayer>, RepairError> {
    // A disk that someone unmounted here is still sound in the containers that have it.
    let recorded = recorded.filter(|it| it.medium == Medium::Remote || !state.stack.is_empty());
    if repairable_fault(state, recorded, policy)?.is_none() {
        return Ok(RepairStep::Unneeded);
    }
    match state.top() {
        Some(_) if shared => Err(RepairError::SharedFloor),
        Some(top) if state.has_floor() => {
            Ok(RepairStep::Unmount(state.permit(Unmount(top.clone()))))
        }
        Some(top) if top.root.is_none() => Err(RepairError::LostDirectory),
        floor => Ok(RepairStep::Mount(state.permit(AddLayer {
            path: state.path.clone(),
            floor: floor.cloned(),
        }))),
    }
}

/// For a path that no live pod sees: kubelet is about to stage it or to tear it down.
pub fn decide_unmount_dead(state: &PathState, policy: &Policy) -> Option<Permit<Unmount>> {
    let (top, _) = state.dead_top().filter(|_| !policy.dry_run)?;
    Some(state.permit(Unmount(top.clone())))
}

/// For a target or subPath that we have covered and that kubelet is tearing down.
pub fn decide_remove_layer(state: &PathState, policy: &Policy) -> Option<Permit<Unmount>> {
    let top = state
        .top()
        .filter(|_| state.has_floor() && !policy.dry_run)?;
    Some(state.permit(Unmount(top.clone())))
}

/// For a target that the driver has just mounted, and that kubelet has not been told of yet.
///
/// Binds of one mount are peers. A layer over one pod's would appear over all, writable over those
/// that are read-only, and would leave all when one pod does.
pub fn decide_rebind(state: &PathState, has_peer: bool, policy: &Policy) -> Option<Permit<Rebind>> {
    match state.stack.as_slice() {
        [only] if only.medium == Medium::Remote && has_peer && !policy.dry_run => {
            Some(state.permit(Rebind(only.clone())))
        }
        _ => None,
    }
}

/// For a mount that a pod is about to be given. `Slow` means that it has not answered yet.
pub fn require_usable(state: &PathState) -> Result<&Mount, RepairError> {
    let failed = |why: &str| Err(RepairError::Failed(why.to_owned()));
    match (state.top(), state.health) {
        (None, _) => failed("the driver mounted nothing"),
        (_, Some(Health::Dead(cause))) => failed(&format!("the fresh mount is dead too ({cause})")),
        (_, Some(Health::Hung)) => Err(RepairError::Unanswered),
        (_, Some(Health::Slow) | None) => failed("the fresh mount has not answered yet"),
        // Such as a bind of a directory whose own mount has gone: the pod would write to the host.
        (Some(top), _) if top.medium == Medium::Local => Err(RepairError::Rejected(
            "the driver mounted something of the host's".to_owned(),
        )),
        (Some(top), Some(Health::Healthy | Health::Forbidden)) => Ok(top),
    }
}

/// For a mount that a replay of ours made, at a path that no pod sees. `is_shown`: a pod that
/// stays has the same file system, and could lose it if the driver stopped its client.
pub fn decide_unmount_silent(
    state: &PathState,
    is_shown: bool,
    policy: &Policy,
) -> Option<Permit<Unmount>> {
    let is_silent = matches!(state.health, Some(Health::Slow | Health::Hung));
    let top = state.top().filter(|it| it.medium == Medium::Remote)?;
    (is_silent && !is_shown && !policy.dry_run).then(|| state.permit(Unmount(top.clone())))
}

/// What becomes of a Publish although a mount of its volume is broken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PublishDecision {
    Forward,
    /// Forward it, and undo it unless [`require_usable`] then accepts the target.
    Try,
    Refuse,
}

/// `is_hosts`: what is mounted at the target is of the file system that kubelet's directories are on.
pub fn decide_publish(target: &PathState, is_hosts: bool, error: &RepairError) -> PublishDecision {
    match (target.top(), error) {
        // A driver would unmount a dead target, and could leave the host's directory in its place.
        (Some(_), _) if is_hosts || target.dead_top().is_some() => PublishDecision::Refuse,
        (Some(_), _) => PublishDecision::Forward,
        // Some drivers stage again by themselves, with the secrets of this very call.
        (None, RepairError::NoEntry(_) | RepairError::Rejected(_)) => PublishDecision::Try,
        (None, _) => PublishDecision::Refuse,
    }
}

/// What is left at a path for which the driver has failed an Unpublish or an Unstage.
#[derive(Clone, Copy, Debug)]
pub struct TeardownEvidence {
    /// On the path or beneath it.
    pub has_mounts: bool,
    /// Whether it is an empty directory, or does not exist.
    pub is_empty: bool,
    /// Whether the host's mounts there reach our mount table.
    pub sees_host_mounts: bool,
    pub last_use: LastUse,
    /// When the driver unmounted the path and failed all the same.
    pub unfinished_since: Option<Now>,
    pub read_at: Now,
}

/// What is known to have been at a path that is being torn down.
#[derive(Clone, Copy, Debug)]
pub enum LastUse {
    /// `is_disk`: it had a disk mounted, and the volume has no staging mount.
    Target {
        is_disk: bool,
    },
    Staging(Staged),
    /// The journal knows nothing of the path.
    Unknown {
        before_this_boot: bool,
        /// When we last answered OK for it. Kubelet asks again if it missed that answer.
        torn_down_at: Option<Now>,
    },
}

/// What the journal knows of a staging path.
#[derive(Clone, Copy, Debug)]
pub struct Staged {
    /// `None` if the driver mounts nothing there.
    pub medium: Option<Medium>,
    /// Whether it is bare because we took its dead mount away.
    pub under_repair: bool,
}

/// Whether the driver's failure may become OK.
pub fn is_torn_down(evidence: &TeardownEvidence, policy: &Policy) -> bool {
    let is_recent = |at: Now| !evidence.read_at.reached(at + CLEAN_UP_TIME);
    // A disk may still be mounted in another namespace, or held by device-mapper, and only its
    // driver can tell. Kubelet takes OK as leave to detach it.
    let may_hold_a_disk = match evidence.last_use {
        LastUse::Target { is_disk } => is_disk,
        LastUse::Staging(it) => it.medium != Some(Medium::Remote) && !it.under_repair,
        LastUse::Unknown {
            before_this_boot,
            torn_down_at,
        } => !before_this_boot && !torn_down_at.is_some_and(is_recent),
    };
    let is_cleaning_up = evidence.unfinished_since.is_some_and(is_recent);
    let is_clear = evidence.sees_host_mounts && !evidence.has_mounts && evidence.is_empty;
    is_clear && !may_hold_a_disk && !is_cleaning_up && !policy.dry_run
}
