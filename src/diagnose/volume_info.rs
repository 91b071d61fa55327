//! Everything that the cluster and the cloud say of one volume.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::problem::{Finding, Holder, Problem};
use crate::cluster::{
    AttachmentDetails, MountFailure, NodeDetails, PodDetails, Registration, RestartEvent,
    VolumeDetails,
};
use crate::safety::limits::LONG_SILENCE;
use crate::safety::{
    Heartbeat, InstanceId, Lookup, Machine, NodeName, Now, PodStage, PvName, State, Volume,
    VolumeId,
};

/// Whose cloud is asked about a volume.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    /// The driver's, which knows its disks as well as the machines.
    Driver(String),
    /// The named platform, which is asked only about the machines.
    Platform(&'static str),
}

#[derive(Clone, Debug, Default)]
pub struct VolumeInfo {
    pub name: Option<PvName>,
    /// `None` if an attachment has outlived its PV.
    pub volume: Option<Arc<VolumeDetails>>,
    pub driver: Option<String>,
    pub source: Option<Source>,
    /// As its driver names it.
    pub handle: Option<String>,
    /// `None` if it has no volume source.
    pub id: Option<VolumeId>,
    /// Its name in a Node's status, where we can tell.
    pub listed_as: Option<String>,
    pub needs_attach: bool,
    /// A pod's own spec describes it, so no claim leads to its pods.
    pub is_inline: bool,
    pub attachments: Vec<NodeAttachment>,
    pub pods: Vec<Arc<PodDetails>>,
    /// Whether another PV names the same disk, and has an attachment.
    pub is_attached_as_another: bool,
    /// The nodes on which a pod uses the disk through another PV.
    pub used_as_another_on: BTreeSet<NodeName>,
    pub restart_events: Vec<RestartEvent>,
    pub mount_failures: Vec<MountFailure>,
    /// The nodes of its attachments, its pods and its disk, and those that list it as in use.
    pub nodes: BTreeMap<NodeName, NodeSummary>,
    /// `None` if the cloud was not asked.
    pub disk: Option<Lookup<Volume>>,
    /// Whether the times in `disk` are those of the attaches.
    pub dates_attaches: bool,
    pub machines: BTreeMap<InstanceId, Machine>,
}

#[derive(Clone, Debug)]
pub struct NodeAttachment {
    pub details: Arc<AttachmentDetails>,
    /// The machine that it was published to.
    pub instance: Option<InstanceId>,
}

#[derive(Clone, Debug, Default)]
pub struct NodeSummary {
    /// `None` if the Node is deleted.
    pub node: Option<Arc<NodeDetails>>,
    pub registered: Option<InstanceId>,
    pub provider: Option<InstanceId>,
    /// How many of this driver's volumes are attached to it.
    pub slots_used: usize,
}

impl NodeSummary {
    pub fn instance(&self) -> Option<&InstanceId> {
        self.registered.as_ref().or(self.provider.as_ref())
    }
}

impl VolumeInfo {
    /// `None` if the Node is deleted.
    pub fn node(&self, name: &NodeName) -> Option<&NodeDetails> {
        self.nodes.get(name)?.node.as_deref()
    }

    pub fn registration(&self, node: &NodeName) -> Option<&Registration> {
        self.node(node)?.drivers.get(self.driver.as_ref()?)
    }

    pub fn pods_on(&self, node: &NodeName) -> impl Iterator<Item = &PodDetails> {
        let pods = self.pods.iter().map(Arc::as_ref);
        pods.filter(move |it| it.node.as_ref() == Some(node))
    }

    pub fn attachment_on(&self, node: &NodeName) -> Option<&NodeAttachment> {
        self.attachments.iter().find(|it| it.details.node == *node)
    }

    /// The machine that `node` is, or was when the volume was published to it.
    pub fn instance_of(&self, node: &NodeName) -> Option<&InstanceId> {
        let published = || self.attachment_on(node)?.instance.as_ref();
        self.nodes.get(node)?.instance().or_else(published)
    }

    pub fn machine_of(&self, node: &NodeName) -> Option<&Machine> {
        self.machines.get(self.instance_of(node)?)
    }

    /// The machine that has the volume, or is to have it.
    pub fn machine_behind(&self, finding: &Finding) -> Option<&Machine> {
        let attachment = finding.node.as_ref().and_then(|it| self.attachment_on(it));
        match (
            &finding.problem,
            attachment.and_then(|it| it.instance.as_ref()),
        ) {
            (Problem::HeldElsewhere(holder) | Problem::NoVolumeAttachment { holder, .. }, _) => {
                self.machines.get(&holder.instance)
            }
            (Problem::DetachStuck(_), Some(published_to)) => self.machines.get(published_to),
            _ => self.machine_of(finding.node.as_ref()?),
        }
    }

    pub fn holder(&self, instance: &InstanceId) -> Holder {
        let mut nodes = self.nodes.keys();
        Holder {
            node: nodes
                .find(|it| self.instance_of(it) == Some(instance))
                .cloned(),
            instance: instance.clone(),
        }
    }

    /// Whether the cloud shows that the disk is not on the node's machine.
    pub fn is_off(&self, node: &NodeName) -> bool {
        match (&self.disk, self.instance_of(node)) {
            (Some(Lookup::Found(disk)), Some(instance)) => {
                !disk.in_use_by_nobody && disk.attachment_to(instance).is_none()
            }
            (disk, _) => *disk == Some(Lookup::NotFound),
        }
    }

    /// When the cloud attached the disk to the node's machine, if it tells.
    pub fn attached_at(&self, node: &NodeName) -> Option<Timestamp> {
        let disk = self
            .disk
            .as_ref()?
            .found()
            .filter(|_| self.dates_attaches)?;
        disk.attachment_to(self.instance_of(node)?)?.since
    }

    pub fn is_in_use_on(&self, node: &NodeName) -> bool {
        (self.listed_as.as_ref().zip(self.node(node)))
            .is_some_and(|(name, it)| it.in_use.contains(name))
    }

    pub fn is_unwanted_on(&self, node: &NodeName) -> bool {
        !self.is_inline
            && !self.used_as_another_on.contains(node)
            && self.pods_on(node).next().is_none()
    }

    pub fn holders(&self) -> impl Iterator<Item = &InstanceId> {
        let disk = self.disk.iter().filter_map(Lookup::found);
        disk.flat_map(|it| &it.attachments)
            .filter_map(|it| it.instance.as_ref())
    }

    /// Every machine that the volume has to do with.
    pub fn instances(&self) -> impl Iterator<Item = &InstanceId> {
        let of_nodes = self.nodes.keys().filter_map(|it| self.instance_of(it));
        let published = self
            .attachments
            .iter()
            .filter_map(|it| it.instance.as_ref());
        of_nodes.chain(published).chain(self.holders())
    }

    pub fn is_single_node(&self) -> bool {
        self.volume.as_ref().is_some_and(|it| it.single_node)
    }

    /// Whether its kubelet is known to be sending heartbeats.
    pub fn is_heard(&self, node: &NodeName, now: Now) -> bool {
        let has_lease = self.node(node).is_some_and(|it| it.heartbeat.is_some());
        has_lease && !self.is_overdue(node, now) && !self.is_down(node, now)
    }

    /// Whether the cloud is worth asking about the node.
    pub fn is_overdue(&self, node: &NodeName, now: Now) -> bool {
        let renewed = self.node(node).and_then(|it| it.heartbeat);
        renewed.is_some() && Heartbeat::dated(renewed, now).is_overdue(now)
    }

    pub fn has_been_silent_for(&self, node: &NodeName, time: Duration, now: Now) -> bool {
        let renewed = self.node(node).and_then(|it| it.heartbeat);
        self.is_overdue(node, now) && renewed.is_some_and(|it| now.age_of(it) >= time)
    }

    pub fn is_down(&self, node: &NodeName, now: Now) -> bool {
        let Some(details) = self.node(node) else {
            return true;
        };
        let is_stopped = |it: &Machine| !matches!(it.state, State::Live | State::Unknown);
        self.machine_of(node).is_some_and(is_stopped)
            || details.ready.is_none()
            || (details.heartbeat).is_some_and(|it| now.age_of(it) >= LONG_SILENCE)
    }
}

pub fn is_waiting(pod: &PodDetails) -> bool {
    pod.pending && pod.pod.stage == PodStage::Waiting
}

pub fn is_live(pod: &PodDetails) -> bool {
    matches!(pod.pod.stage, PodStage::Running | PodStage::Waiting)
}
