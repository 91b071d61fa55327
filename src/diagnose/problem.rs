//! The ways in which a volume gets stuck.

use jiff::Timestamp;

use crate::safety::{InstanceId, NodeName};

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
    #[error("the detach has not finished{0}")]
    DetachStuck(String),
    #[error("the attach cannot work, since {0} holds the disk")]
    HeldElsewhere(InstanceId),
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
    #[error("it is an in-tree volume ({0})")]
    InTree(&'static str),
}

impl Problem {
    /// A stable name, for JSON.
    pub fn code(&self) -> &'static str {
        self.into()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Finding {
    /// Whether it is worth knowing, but keeps no pod waiting by itself.
    pub is_note: bool,
    pub problem: Problem,
    pub node: Option<NodeName>,
    pub since: Option<Timestamp>,
}
