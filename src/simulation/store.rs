//! The objects in the simulated API server. Every write gets a new version and goes to the watches.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use jiff::Timestamp;
use tokio::sync::Notify;

use super::unsourced::SharePod;
use super::world::World;
use crate::cluster::{Kind, LeaderLease, Update, View};
use crate::runtime;
use crate::safety::{
    AttachmentName, BootId, InstanceId, MachineRef, Node, NodeName, PersistentVolume, Pod, Uid,
    Version, VolumeAttachment,
};

pub const KINDS: [Kind; 5] = [
    Kind::Node,
    Kind::Registration,
    Kind::Heartbeat,
    Kind::Volume,
    Kind::Attachment,
];

#[derive(Default)]
pub struct Store {
    serial: u64,
    pub nodes: BTreeMap<NodeName, Node>,
    pub registrations: BTreeMap<NodeName, InstanceId>,
    /// The CSINodes do not show the machines in `registrations`.
    pub opaque_node_ids: bool,
    pub leases: BTreeMap<NodeName, Timestamp>,
    /// By disk, as are the pods.
    pub volumes: Vec<PersistentVolume>,
    pub pods: Vec<Option<(NodeName, Pod)>>,
    /// Since when each disk has had its present pod.
    pub placed_at: BTreeMap<usize, Instant>,
    /// The disks whose workload is deleted, and since when. Their kubelet keeps them listed as in use.
    pub abandoned: BTreeMap<usize, Instant>,
    /// The PVs of the file share and the local volume, which never change.
    pub unattached_volumes: Vec<PersistentVolume>,
    pub share_pods: Vec<SharePod>,
    /// The scheduler chooses this node whenever it can.
    pub emptiest_node: Option<NodeName>,
    pub attachments: BTreeMap<AttachmentName, VolumeAttachment>,
    /// Wakes the attacher's worker for the attachment of that name.
    pub workers: BTreeMap<AttachmentName, Arc<Notify>>,
    pub lease: Option<LeaderLease>,
    /// When each attachment last became complete.
    pub completed: BTreeMap<Uid, Instant>,
    /// The attachments that a taint of ours named, that were complete before the reads behind that
    /// taint, and that were not made again since.
    pub released: Vec<Uid>,
    /// The attachments whose deletion we were free to watch, with their machine's boot just after it.
    pub watched: BTreeMap<Uid, u32>,
    /// Each volume with the machines that Kubernetes has had it on, or has asked to take it off.
    pub visited: BTreeSet<(usize, InstanceId)>,
    /// When an attachment to each node was last deleted.
    pub last_deletion: BTreeMap<NodeName, Instant>,
    /// The boot that each attachment's Node showed as it was deleted.
    pub boots_at_deletion: BTreeMap<Uid, BootId>,
    /// When the fence that our Lease shows was written.
    pub fence_noted: Option<Instant>,
    /// Since when the first volume's claim has been opted out, and the product paused.
    pub opted_out: Option<Instant>,
    pub paused: Option<Instant>,
    pub down: bool,
}

pub fn attachment_name(pv: &PersistentVolume, node: &NodeName) -> AttachmentName {
    AttachmentName::new(&[&pv.handle, "@", node.as_str()].concat())
}

impl Store {
    pub fn serial(&mut self) -> String {
        self.serial += 1;
        self.serial.to_string()
    }

    pub fn version(&mut self) -> Version {
        Version::new(&self.serial())
    }

    /// What a CSINode shows of the machine that the driver has registered from.
    pub fn node_id(&self, instance: &InstanceId) -> MachineRef {
        match self.opaque_node_ids {
            true => MachineRef::Opaque,
            false => MachineRef::Id(instance.clone()),
        }
    }

    /// Every pod, with its node.
    pub fn all_pods(&self) -> impl Iterator<Item = &(NodeName, Pod)> {
        let share_pods = self.share_pods.iter().map(|it| &it.placed);
        self.pods.iter().chain(share_pods).flatten()
    }

    pub fn node_of_pod(&self, pod: &Pod) -> Option<&NodeName> {
        let found = self.all_pods().find(|(_, it)| it.uid == pod.uid);
        found.map(|(on, _)| on)
    }

    pub fn disk_of(&self, attachment: &VolumeAttachment) -> usize {
        self.volumes
            .iter()
            .position(|it| Some(&it.name) == attachment.pv.as_ref())
            .expect("every attachment has a PV")
    }

    pub fn attachments_of(&self, disk: usize) -> impl Iterator<Item = &VolumeAttachment> {
        self.attachments
            .values()
            .filter(move |it| self.disk_of(it) == disk)
    }

    pub fn attachment_for(&self, disk: usize, instance: &InstanceId) -> Option<&VolumeAttachment> {
        self.attachments_of(disk)
            .find(|it| it.published_to.id() == Some(instance))
    }

    pub fn list_into(&self, view: &View) {
        KINDS
            .into_iter()
            .for_each(|kind| view.listed(kind, &BTreeSet::new()));
        view.set_missing(BTreeMap::new());
        let nodes = self
            .nodes
            .iter()
            .map(|(name, it)| Update::Node(name.clone(), Some(it.clone())));
        let registrations = (self.registrations.iter())
            .map(|(name, it)| Update::Registration(name.clone(), self.node_id(it)));
        let leases = self
            .leases
            .iter()
            .map(|(name, it)| Update::Heartbeat(name.clone(), Some(*it)));
        let volumes = self
            .volumes
            .iter()
            .chain(&self.unattached_volumes)
            .map(|it| Update::Volume(it.name.clone(), Some(it.clone())));
        let attachments = self
            .attachments
            .iter()
            .map(|(name, it)| Update::Attachment(name.clone(), Some(it.clone())));
        nodes
            .chain(registrations)
            .chain(leases)
            .chain(volumes)
            .chain(attachments)
            .for_each(|it| view.apply(it));
    }
}

impl World {
    pub fn edit_node(&mut self, name: &NodeName, edit: impl FnOnce(&mut Node)) {
        let version = self.store.version();
        let Some(node) = self.store.nodes.get_mut(name) else {
            return;
        };
        edit(node);
        node.version = version;
        node.has_other_volumes =
            self.settings.all_drivers.unsourced_driver && !node.attached.is_empty();
        let update = Update::Node(name.clone(), Some(node.clone()));
        self.broadcast(Kind::Node, update);
        self.reconcile_soon();
    }

    /// Its CSINode and Lease go with it.
    pub fn delete_node(&mut self, name: &NodeName) {
        self.store.nodes.remove(name);
        self.store.registrations.remove(name);
        self.store.leases.remove(name);
        self.broadcast(Kind::Node, Update::Node(name.clone(), None));
        self.broadcast(
            Kind::Registration,
            Update::Registration(name.clone(), MachineRef::Absent),
        );
        self.broadcast(Kind::Heartbeat, Update::Heartbeat(name.clone(), None));
        self.reconcile_soon();
    }

    pub fn edit_volume(&mut self, disk: usize, edit: impl FnOnce(&mut PersistentVolume)) {
        self.store.volumes[disk].version = self.store.version();
        edit(&mut self.store.volumes[disk]);
        let pv = self.store.volumes[disk].clone();
        self.broadcast(Kind::Volume, Update::Volume(pv.name.clone(), Some(pv)));
    }

    /// The attacher's own writes do not end its back-off.
    pub fn edit_attachment_quietly(
        &mut self,
        name: &AttachmentName,
        edit: impl FnOnce(&mut VolumeAttachment),
    ) {
        let (version, now) = (self.store.version(), self.wall());
        let Some(attachment) = self.store.attachments.get_mut(name) else {
            return;
        };
        let was_attached = attachment.attached;
        edit(attachment);
        attachment.version = version;
        if attachment.attached && !was_attached {
            (self.store.completed).insert(attachment.uid.clone(), runtime::instant());
        }
        let is_deleted_now = attachment.deleting && attachment.deleted_at.is_none();
        if is_deleted_now {
            attachment.deleted_at = Some(now);
            self.store
                .last_deletion
                .insert(attachment.node.clone(), runtime::instant());
        }
        let attachment = attachment.clone();
        let node = self
            .store
            .nodes
            .get(&attachment.node)
            .filter(|_| is_deleted_now);
        if let Some(boot) = node.and_then(|it| it.boot.clone()) {
            self.store
                .boots_at_deletion
                .insert(attachment.uid.clone(), boot);
        }
        if let Some(instance) = attachment.published_to.id() {
            if attachment.attached || attachment.deleting {
                let visit = (self.store.disk_of(&attachment), instance.clone());
                self.store.visited.insert(visit);
            }
            if is_deleted_now {
                self.note_whether_watched(attachment.uid.clone(), self.machine_of(instance));
            }
        }
        let kept = Some(attachment).filter(|it| it.has_finalizer || !it.deleting);
        if kept.is_none() {
            self.store.attachments.remove(name);
        }
        self.broadcast(Kind::Attachment, Update::Attachment(name.clone(), kept));
        self.reconcile_soon();
    }

    pub fn edit_attachment(
        &mut self,
        name: &AttachmentName,
        edit: impl FnOnce(&mut VolumeAttachment),
    ) {
        self.edit_attachment_quietly(name, edit);
        self.wake_worker(name);
    }

    pub fn edit_lease(&mut self, edit: impl FnOnce(&mut LeaderLease)) {
        let version = self.store.version();
        let blank = || LeaderLease {
            version: version.clone(),
            holder: None,
            renewed: None,
            standalone: false,
            paused: false,
            paused_by: None,
            last_fence: None,
        };
        let lease = self.store.lease.get_or_insert_with(blank);
        edit(lease);
        lease.version = version;
    }
}
