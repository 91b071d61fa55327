//! The ways in which a volume gets stuck.

use std::fmt;

use jiff::Timestamp;

use crate::safety::{InstanceId, NodeName, Uid};

/// Causes come before their symptoms. Each variant's name, in snake case, is a code that users depend on.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Problem {
    #[error("the cloud has no such volume")]
    VolumeMissing,
    #[error("the volume is for one {scope}, and two live pods want it: {pods}")]
    TwoPods { scope: &'static str, pods: String },
    #[error("the volume is in another zone: it needs {0}")]
    WrongZone(String),
    #[error("the driver {0} is not registered on the node")]
    DriverUnregistered(String),
    #[error("no attachment slot is free{0}")]
    NoFreeSlot(String),
    #[error("the driver takes the node for {registered}, but its providerID names {provider}")]
    NodeIdMismatch {
        registered: InstanceId,
        provider: InstanceId,
    },
    #[error("the node is {0}, and Kubernetes still has the volume on it")]
    NodeDown(&'static str),
    #[error("the pod {0} is still bound to the node, which is deleted")]
    OrphanedPod(String),
    #[error("the detach has not finished{0}")]
    DetachStuck(String),
    #[error("the attach cannot work, since {0} holds the disk")]
    HeldElsewhere(Holder),
    #[error("Kubernetes says attached, but {0}")]
    Drift(String),
    #[error("the disk is attached, but missing from the Node's status.volumesAttached")]
    NotInNodeStatus,
    #[error("the volume is wanted elsewhere, but this node has not let go of it: {0}")]
    StillHeld(&'static str),
    #[error("the attach has not finished{0}")]
    AttachStuck(String),
    #[error("{0}")]
    DeadMount(String),
    #[error("the kubelet has not mounted the volume: {0}")]
    MountStuck(String),
    #[error("the pod {0} has ended, and the kubelet has not finished unmounting its volumes")]
    UnmountStuck(String),
    #[error("no pod on the node uses the volume, but {state}; {waiter}")]
    Unwanted { state: &'static str, waiter: Waiter },
    #[error("{holder} holds the disk, with no VolumeAttachment; {waiter}")]
    NoVolumeAttachment { holder: Holder, waiter: Waiter },
    #[error("it is an in-tree volume ({0})")]
    InTree(&'static str),
}

impl Problem {
    /// A stable name, for JSON.
    pub fn code(&self) -> &'static str {
        self.into()
    }
}

/// A machine that the cloud has the disk on.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Holder {
    pub instance: InstanceId,
    pub node: Option<NodeName>,
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.node {
            Some(node) => write!(f, "{} (node {node})", self.instance),
            None => write!(f, "{} (no node of this cluster)", self.instance),
        }
    }
}

/// What shows that a volume which no pod uses should have left its node by now.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Waiter {
    #[error("a pod on another node is waiting for it")]
    Pod,
    #[error("its Node is being deleted, and may be waiting for it to go")]
    NodeDeletion,
    #[error("the deletion of its PV is waiting for it to go")]
    VolumeDeletion,
    #[error(
        "its claim is deleted, and its disk can be neither deleted nor used again until it goes"
    )]
    ClaimGone,
    #[error("its PV is deleted")]
    VolumeGone,
    #[error("nothing is known to be waiting for it")]
    Nothing,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Finding {
    /// Whether it is worth knowing, but keeps no pod waiting by itself.
    pub is_note: bool,
    pub problem: Problem,
    pub node: Option<NodeName>,
    /// Set if it is about one of the volume's pods.
    pub pod: Option<Uid>,
    pub since: Option<Timestamp>,
}

impl Finding {
    /// Whether `status` mentions it. A cluster may have thousands of sound in-tree volumes.
    pub fn is_news(&self) -> bool {
        !matches!(self.problem, Problem::InTree(_))
    }
}
