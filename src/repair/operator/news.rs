//! What a command tells the person while it works.

use crate::repair::Decision;
use crate::safety::limits::READ_LAG;
use crate::safety::{InstanceId, NodeName, Span};

pub enum News<'a> {
    Decided(&'a Decision),
    /// A wait begins that no decision explains.
    Waiting(Awaited),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Awaited {
    #[error(
        "one read shows that the disk is not on {0}; a second must agree {lag} later, since reads can lag behind an attach",
        lag = Span(READ_LAG)
    )]
    SecondRead(NodeName),
    #[error("the driver has yet to attach the disk to {0}")]
    Attach(NodeName),
    #[error(
        "the driver's attach to {0} fails, and the attacher keeps trying; the pod's Events have the error"
    )]
    FailingAttach(NodeName),
    #[error("the cloud has yet to show the disk on {0}")]
    DiskShown(NodeName),
    #[error(
        "the pod {0} is evicted in its turn, so that a workload does not lose all its pods at once"
    )]
    EvictionTurn(String),
    #[error("the eviction of the pod {pod} is refused, and is tried again: {cause}")]
    EvictionAllowed { pod: String, cause: String },
    #[error(
        "the machine has only just stopped, and its pods may be deleted once its kubelet has missed a heartbeat"
    )]
    MissedHeartbeat,
    #[error("the cloud has yet to show that {0} is stopping")]
    StopShown(InstanceId),
    #[error("the other nodes go first, since the cloud limits how fast disks are detached")]
    ReleaseTurn,
    #[error("the attacher has yet to confirm each detach, and let its VolumeAttachment go")]
    Removal,
}
