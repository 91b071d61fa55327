//! A node as the cluster shows it: the Node, its machine, and its kubelet's heartbeat.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::limits::{HEARTBEAT_AGE, OVERDUE};
use super::{InstanceId, MachineRef, Node, Now, VolumeAttachment, VolumeId};

/// A node's Lease. Silence is measured on our own clock, since the node's may be wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heartbeat {
    pub renewed: Option<Timestamp>,
    /// When we last saw it change, or first saw it at all.
    pub changed_at: Instant,
    witnessed: bool,
}

impl Heartbeat {
    pub fn first_seen(renewed: Option<Timestamp>, now: Instant) -> Self {
        Self {
            renewed,
            changed_at: now,
            witnessed: false,
        }
    }

    /// For a command with no time to watch: the silence is by the node's clock against ours.
    pub fn dated(renewed: Option<Timestamp>, now: Now) -> Self {
        let silence = renewed.map_or(OVERDUE, |it| now.age_of(it));
        Self {
            renewed,
            changed_at: now.instant.checked_sub(silence).unwrap_or(now.instant),
            witnessed: true,
        }
    }

    /// A Lease that has been deleted is no heartbeat.
    pub fn updated(self, renewed: Option<Timestamp>, now: Instant) -> Self {
        if renewed.is_none() || renewed == self.renewed {
            return self;
        }
        Self {
            renewed,
            changed_at: now,
            witnessed: true,
        }
    }

    pub fn silence(self, now: Now) -> Duration {
        now.instant.saturating_duration_since(self.changed_at)
    }

    /// When it was sent: by our clock if we saw that, and otherwise by the node's.
    pub(super) fn last_sent(self, now: Now) -> Instant {
        let dated = self.renewed.filter(|_| !self.witnessed);
        dated.map_or(self.changed_at, |it| {
            now.past_instant(it).min(self.changed_at)
        })
    }

    pub fn is_overdue(self, now: Now) -> bool {
        self.silence(now) >= OVERDUE
    }

    /// When it will be overdue, unless it is renewed first.
    pub fn overdue_at(self) -> Instant {
        Self::next_due_by(self.changed_at)
    }

    /// By when a kubelet that is alive at `then` renews its Lease again.
    pub fn next_due_by(then: Instant) -> Instant {
        then + OVERDUE
    }

    /// Whether we saw it change later than `then`.
    pub fn heard_after(self, then: Instant) -> bool {
        self.witnessed && self.changed_at > then
    }

    /// Whether we saw it change, and it is not overdue.
    pub fn is_heard(self, now: Now) -> bool {
        self.witnessed && !self.is_overdue(now)
    }

    /// Stronger than "not overdue": we saw it change, and the change is not an old one that a
    /// stalled watch has only just delivered.
    pub fn is_alive(self, now: Now) -> bool {
        self.is_heard(now)
            && self
                .renewed
                .is_some_and(|it| now.age_of(it) < HEARTBEAT_AGE)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeInfo {
    pub node: Arc<Node>,
    /// The machine that the driver registered from, in the CSINode.
    pub registered: MachineRef,
    /// `None` if we may not read Leases.
    pub heartbeat: Option<Heartbeat>,
    pub tainted: TaintSightings,
}

/// For each of a Node's out-of-service and shutdown taints, by its text.
pub type TaintSightings = BTreeMap<String, TaintSighting>;

/// Since when we have seen a taint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TaintSighting {
    pub since: Instant,
    /// Whether we saw it being set, and did not just find it there.
    pub witnessed: bool,
}

impl NodeInfo {
    pub fn is_alive(&self, now: Now) -> bool {
        self.heartbeat.is_some_and(|it| it.is_alive(now))
    }

    /// Whether it carries our taint, or the record that goes with it.
    pub fn is_released(&self) -> bool {
        self.node.tainted_by_us || self.node.release.is_some()
    }

    /// Whether the cloud is worth asking about it.
    pub fn is_suspect(&self, now: Now) -> bool {
        !self.node.notices.is_empty() || self.heartbeat.is_some_and(|it| it.is_overdue(now))
    }

    /// The machine that is this node now. A Node keeps its first provider ID for good.
    pub fn instance(&self) -> Option<&InstanceId> {
        let provider = self.node.provider.id();
        let named = match &self.registered {
            MachineRef::Absent | MachineRef::Opaque => provider,
            registered => registered.id(),
        };
        named.filter(|_| !self.node.has_wrong_provider || named != provider)
    }

    /// The same, but only for a node that one of our drivers is on.
    pub fn covered_machine(&self) -> Option<&InstanceId> {
        (self.instance()).filter(|_| self.registered != MachineRef::Absent)
    }

    /// Whether the Node or the platform's own driver names a machine of our platform.
    pub fn is_on_platform(&self) -> bool {
        self.node.provider.id().or(self.registered.id()).is_some()
    }

    /// Whether every account of the node names `instance`, so that its status comes from that machine.
    pub fn is_machine(&self, instance: &InstanceId) -> bool {
        self.registered.id() == Some(instance)
            && self.node.provider.id().is_none_or(|it| it == instance)
    }

    /// Whether a live kubelet on `instance` says that it has no use for `volume`.
    pub fn reports_unused(&self, volume: &VolumeId, instance: &InstanceId, now: Now) -> bool {
        self.is_machine(instance) && self.is_alive(now) && !self.node.in_use.contains(volume)
    }
}

impl VolumeAttachment {
    /// The machine that a publish goes to. `node_info` is looked up only if the node ID does not say.
    pub fn target(&self, node_info: impl FnOnce() -> Option<NodeInfo>) -> Option<InstanceId> {
        match &self.published_to {
            MachineRef::Opaque => node_info()?.instance().cloned(),
            named => named.id().cloned(),
        }
    }
}
