//! What the operator allows, and the fixed times that the rules rest on.

use std::time::Duration;

use super::NodeName;

#[derive(Clone, Debug, Default)]
pub struct Policy {
    /// How long a machine that may still write gets to finish before a force.
    pub force_after: Duration,
    /// Decide and report, but change nothing.
    pub dry_run: bool,
    /// Allow a plain detach from a live node that Kubernetes has forgotten the volume on.
    pub reclaim_forgotten: bool,
    /// Evict pods whose disk was pulled from under them.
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
        self.force_after.max(limits::PLAIN_GRACE)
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

pub mod limits {
    use std::time::Duration;

    /// How long a plain detach gets before anything is forced.
    pub const PLAIN_GRACE: Duration = Duration::from_secs(10);

    /// A forced detach or stop that has not worked is repeated this rarely.
    pub const FORCE_REPEAT: Duration = Duration::from_secs(30);

    /// Where there is no force, a plain detach is repeated at least this often.
    pub const LONGEST_REPEAT: Duration = Duration::from_secs(5 * 60);

    /// Where there is no force, a detach that the cloud shows as running gets this long before it is
    /// repeated. Such clouds refuse a second request while the first runs.
    pub const RUNNING_DETACH: Duration = Duration::from_secs(60);

    /// The least gap between two reads that count as separate witnesses.
    pub const READS_APART: Duration = Duration::from_secs(1);

    /// How far a cloud's reads may lag behind an attach that the driver has confirmed.
    pub const READ_LAG: Duration = Duration::from_secs(5);

    /// How late a request whose answer never came may still take effect.
    pub const LATE_LANDING: Duration = Duration::from_secs(60);

    /// A permit's life, counted from the start of the reads behind it. No machine boots and
    /// mounts a disk this fast.
    pub const PERMIT_LIFE: Duration = Duration::from_secs(10);

    /// How far the wall clocks of two replicas may differ.
    pub const CLOCK_SKEW: Duration = Duration::from_secs(10);

    /// A note's life: a permit, a late landing, clock skew, and room for slow reads.
    pub const INTENT_LIFE: Duration = Duration::from_secs(120);

    /// Every note that was written before a moment has expired this long after it, on any clock.
    pub const INTENTS_EXPIRED: Duration = INTENT_LIFE.saturating_add(CLOCK_SKEW);

    /// How long our taint waits, on a node that is back, for a detach that it caused.
    pub const TAINT_GRACE: Duration = Duration::from_secs(60);

    /// A stop that the cloud has refused is asked for again this rarely.
    pub const REFUSED_STOP_REPEAT: Duration = Duration::from_secs(2 * 60);

    /// How long we leave a volume to whoever else has just noted a detach of it.
    pub const INTENT_COURTESY: Duration = Duration::from_secs(15);

    /// A machine younger than this may be missing from reads although it runs.
    pub const NEW_MACHINE: Duration = Duration::from_secs(5 * 60);

    /// Sightings further apart than this may hide a stop and a start between them.
    pub const SIGHTING_GAP: Duration = Duration::from_secs(60);

    /// A kubelet renews its Lease every 10 s.
    pub const OVERDUE: Duration = Duration::from_secs(12);

    /// A heartbeat older than this, by the node's own clock, proves no life.
    pub const HEARTBEAT_AGE: Duration = Duration::from_secs(60);

    /// A shorter silence from a running machine is not worth a person's attention.
    pub const SILENCE_REPORTED: Duration = Duration::from_secs(30);

    /// At most one machine is fenced in this time.
    pub const FENCE_INTERVAL: Duration = Duration::from_secs(10 * 60);
}
