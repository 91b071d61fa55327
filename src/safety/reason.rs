//! Why we act, wait or refuse: the one source of every log line and message.

use jiff::Timestamp;

use super::{Attachment, CloudFault, InstanceId, Machine, Span, Step, VolumeId};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Reason {
    #[error("two reads show that the volume is not attached there")]
    NotAttached,
    #[error("two reads show that the volume no longer exists")]
    VolumeDeleted,

    #[error("{step}, because {machine}")]
    Permitted { step: Step, machine: Machine },

    #[error("one read shows no attachment; waiting for a second")]
    Confirming,
    #[error("the plain detach has not finished, and {machine}; it is forced after {grace}")]
    PlainPending { machine: Machine, grace: Span },
    #[error("the forced detach has not finished, and {0}")]
    ForcePending(Machine),
    #[error("an attach to that machine may still be in flight")]
    PublishInFlight,
    #[error("a detach from {instance} may still land; it is noted until {expires:.0}")]
    DetachInFlight {
        instance: InstanceId,
        expires: Timestamp,
    },
    #[error("another operation on the volume is under way")]
    Occupied,
    #[error("still reading the cloud")]
    Reading,

    #[error("no evidence from the cloud: {0}")]
    CloudUnreadable(CloudFault),
    #[error("the detach did not go through: {0}")]
    DetachFailed(CloudFault),
    #[error(
        "{0} was not found, and neither was anything else of this cluster: \
         the account or region may be wrong"
    )]
    ScopeUnproven(VolumeId),
    #[error("the volume's record shows no attachment to {0}, but the machine's record does")]
    Contradiction(InstanceId),
    #[error("the cloud calls the volume in use, but lists no attachment")]
    InUseByNobody,
    #[error("no machine was named, and the volume is held by {0}")]
    HolderUnnamed(Attachment),
    #[error("the volume is held by {0}, which cannot be detached from outside")]
    ManagedHolder(Attachment),
    #[error("the volume is the root disk of {0}")]
    RootDisk(InstanceId),
    #[error("the holder {0} and may still write")]
    HolderMayWrite(Machine),
    #[error("the holder {0}")]
    HolderUnknown(Machine),
    #[error("the attachment to {0} is in a state that we do not know")]
    AttachmentUnknown(InstanceId),
    #[error("the holder {0}, but the volume is not known to be for a single node")]
    SharedVolume(Machine),
    #[error("the volume is wanted on {0} again")]
    WantedAgain(InstanceId),
    #[error("dry run, so nothing is changed: {0}")]
    DryRun(Box<Reason>),
}

impl Reason {
    /// A stable name, for metric labels and JSON.
    pub fn code(&self) -> &'static str {
        match self {
            Self::NotAttached => "not_attached",
            Self::VolumeDeleted => "volume_deleted",
            Self::Permitted { step, .. } => step.code(),
            Self::Confirming => "confirming",
            Self::PlainPending { .. } => "plain_pending",
            Self::ForcePending(_) => "force_pending",
            Self::PublishInFlight => "publish_in_flight",
            Self::DetachInFlight { .. } => "detach_in_flight",
            Self::Occupied => "occupied",
            Self::Reading => "reading",
            Self::CloudUnreadable(_) => "cloud_unreadable",
            Self::DetachFailed(_) => "detach_failed",
            Self::ScopeUnproven(_) => "scope_unproven",
            Self::Contradiction(_) | Self::InUseByNobody => "contradiction",
            Self::HolderUnnamed(_) => "holder_unnamed",
            Self::ManagedHolder(_) => "managed_holder",
            Self::RootDisk(_) => "root_disk",
            Self::HolderMayWrite(_) => "holder_may_write",
            Self::HolderUnknown(_) => "holder_unknown",
            Self::AttachmentUnknown(_) => "attachment_unknown",
            Self::SharedVolume(_) => "shared_volume",
            Self::WantedAgain(_) => "wanted_again",
            Self::DryRun(_) => "dry_run",
        }
    }
}
