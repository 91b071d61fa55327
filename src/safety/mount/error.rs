//! Why a repair was refused or failed. This is the one source of its log line, Event and gRPC message.

use super::{DeadCause, DiskFault};

pub type RepairResult<T> = Result<T, RepairError>;

/// Why a broken mount stays broken.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RepairError {
    #[error("the mount is {0}, and the journal has no request to mount it again with")]
    NoEntry(MountFault),
    #[error("the mount is {0}, and a disk is mounted again only once its pods have left")]
    DeadDevice(MountFault),
    #[error("the mount is dead, and a layer over it would appear in another pod too")]
    SharedFloor,
    #[error("the mount is dead, and the directory that it showed is no longer there")]
    LostDirectory,
    /// The NFS client has dropped the directory, which the server has replaced.
    #[error(
        "the volume mounts again, but the kernel lets nothing be mounted on the pod's stale directory"
    )]
    StaleFloor,
    #[error("the mount is {0}; a dry run does not repair it")]
    DryRun(MountFault),
    #[error("the mount is dead ({0}), and this driver's mounts are left to it")]
    LeftToDriver(DeadCause),
    #[error("the mount is broken, and is not repaired while csi-unstick is paused")]
    Paused,
    #[error(transparent)]
    Disk(#[from] DiskFault),
    #[error("the repair failed: {0}")]
    Failed(String),
    /// The driver refused the saved request, as when its token has expired. Kubelet's next may work.
    #[error("the repair was turned down: {0}")]
    Rejected(String),
    #[error("the fresh mount does not answer, so no pod is given it")]
    Unanswered,
    #[error("the repair waits for the driver, which is not reachable")]
    DriverDown,
}

impl RepairError {
    pub fn cannot(action: &str, cause: impl std::fmt::Display) -> Self {
        Self::Failed(format!("cannot {action}: {cause}"))
    }

    pub fn code(&self) -> &'static str {
        match self {
            Self::NoEntry(_) => "no_entry",
            Self::DeadDevice(_) => "dead_device",
            Self::SharedFloor => "shared_floor",
            Self::LostDirectory => "lost_directory",
            Self::StaleFloor => "stale_floor",
            Self::DryRun(_) => "would_repair",
            Self::LeftToDriver(_) => "left_to_driver",
            Self::Paused => "paused",
            Self::Disk(DiskFault::Unreadable(_) | DiskFault::NotBack) => "disk_unreadable",
            Self::Disk(_) => "wrong_disk",
            Self::Failed(_) => "repair_failed",
            Self::Rejected(_) => "repair_rejected",
            Self::Unanswered => "repair_unanswered",
            Self::DriverDown => "driver_down",
        }
    }

    /// Whether we tried to repair it, and so must pause before the next try.
    pub fn is_failure(&self) -> bool {
        matches!(
            self,
            Self::Failed(_) | Self::Rejected(_) | Self::Unanswered | Self::StaleFloor
        )
    }

    /// Whether a new pod is a likelier cure than another try of ours.
    pub fn needs_restart(&self) -> bool {
        !matches!(
            self,
            Self::DryRun(_) | Self::Paused | Self::Disk(_) | Self::Failed(_) | Self::DriverDown
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum MountFault {
    #[error("dead ({0})")]
    Dead(DeadCause),
    #[error("missing")]
    Missing,
}
