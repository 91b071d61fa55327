//! What the operator allows.

use std::time::Duration;

use super::NodeName;
use super::limits::PLAIN_GRACE;

#[derive(Clone, Debug, Default)]
pub struct Policy {
    /// How long a machine that may still write gets to finish before a force.
    pub force_after: Duration,
    /// Decide and report, but change nothing.
    pub dry_run: bool,
    /// Allow a plain detach from a live node that Kubernetes has forgotten the volume on.
    pub reclaim_forgotten: bool,
    /// Evict pods that only a restart can give their volume back.
    pub evict_pods: bool,
    pub fencing: Option<Fencing>,
    /// How many volumes a second are released from dead nodes, if not the cloud's default.
    pub release_rate: Option<f64>,
    /// If not empty, only volumes claimed in these namespaces are ours to touch.
    pub namespaces: Vec<String>,
    /// If not empty, only volumes of these classes are ours to touch.
    pub storage_classes: Vec<String>,
}

impl Policy {
    /// `force_after`, but no machine gets less time than a stopped one.
    pub fn grace(&self) -> Duration {
        self.force_after.max(PLAIN_GRACE)
    }
}

#[derive(Clone, Debug)]
pub struct Fencing {
    pub after: Duration,
    /// Stop even a machine whose local disks would be wiped.
    pub local_disks: bool,
    pub own_node: OwnNode,
}

/// The node that this process runs on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum OwnNode {
    Named(NodeName),
    /// We run outside the cluster.
    Outside,
    /// It could be any, so none is fenced.
    Unknown,
}
