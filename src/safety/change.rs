//! The changes to a cluster that need a permit.

use std::sync::Arc;

use super::{Node, Pod, Release, VolumeAttachment};

/// Each names the very object that was read, so it fails on one that was replaced or has changed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    Taint(Arc<Node>, Release),
    Untaint(Arc<Node>),
    DeletePod(Pod),
    EvictPod(Pod),
    DeleteAttachment(Arc<VolumeAttachment>),
    /// Also removes our record, whose boot ID would make the next attach look older than it is.
    MarkDetached(Arc<VolumeAttachment>),
    DropFinalizer(Arc<VolumeAttachment>),
}

impl Change {
    pub fn code(&self) -> &'static str {
        match self {
            Self::Taint(..) => "taint",
            Self::Untaint(_) => "untaint",
            Self::DeletePod(_) => "delete_pod",
            Self::EvictPod(_) => "evict_pod",
            Self::DeleteAttachment(_) => "delete_attachment",
            Self::MarkDetached(_) => "mark_detached",
            Self::DropFinalizer(_) => "drop_finalizer",
        }
    }

    pub fn pod(&self) -> Option<&Pod> {
        match self {
            Self::DeletePod(pod) | Self::EvictPod(pod) => Some(pod),
            _ => None,
        }
    }
}
