//! Turns Kubernetes' objects into the types that `safety` judges.

use std::sync::Arc;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::storage::v1 as storage;
use kube::ResourceExt;
use kube::core::ObjectMeta;

use super::annotations::{self, LateDetaches, MachineRecord, Released, TAINT_KEY, TAINT_VALUE};
use super::{fields, in_tree, local, notices};
use crate::cloud::{Cloud, Provider};
use crate::cluster::{Coverage, LeaderLease, Update, View};
use crate::safety::{
    AccessMode, AttachRecord, AttacherError, AttachmentName, DeathTaint, DeathTaintKind,
    DriverName, MachineRef, Node, NodeName, PersistentVolume, PvName, Stamp, TaintEffect, Uid,
    VolumeAttachment, VolumeId, VolumeKind,
};

const SHUTDOWN_TAINT: &str = "node.cloudprovider.kubernetes.io/shutdown";
pub const NODE_ID: &str = "csi.alpha.kubernetes.io/node-id";
const CONTROL_PLANE: [&str; 4] = [
    "node-role.kubernetes.io/control-plane",
    "node-role.kubernetes.io/controlplane",
    "node-role.kubernetes.io/etcd",
    "node-role.kubernetes.io/master",
];

/// Translates for the drivers that we cover. The volumes and attachments of any other come out as `None`.
pub struct Translator {
    pub coverage: Coverage,
    pub cloud: Arc<Cloud>,
    /// It tells which drivers are left to controllers of their own.
    pub view: Arc<View>,
}

impl Translator {
    pub fn node(&self, node: &core::Node) -> Node {
        locate(node, &self.cloud);
        let meta = &node.metadata;
        let released = annotations::decode::<Released>(meta, annotations::RELEASED);
        let may_be_ours = released.as_ref().is_none_or(|it| {
            self.coverage.owns_taint_of(&it.driver)
                && !self.view.read().is_ceded(&DriverName::new(&it.driver))
        });
        let with_key = |key| fields::taints(node).filter(move |it| it.key == key);
        let (ours, foreign): (Vec<_>, Vec<_>) =
            with_key(TAINT_KEY).partition(|it| may_be_ours && is_our_taint(it));
        let death_taints = (ours.iter().map(|it| death_taint(it, DeathTaintKind::Ours)))
            .chain((foreign.iter()).map(|it| death_taint(it, DeathTaintKind::OutOfService)))
            .chain(with_key(SHUTDOWN_TAINT).map(|it| death_taint(it, DeathTaintKind::Shutdown)));
        let our_volume = |entry: &String| self.listed_volume(entry);
        let is_detachable = |entry: &String| {
            listed_handle(entry).is_some_and(|(driver, _)| self.coverage.has_volume_source(driver))
                && our_volume(entry).is_some()
        };
        let provider = self.provider(node);
        let wrong = annotations::decode::<Stamp>(meta, annotations::WRONG_PROVIDER_ID);
        let mut roles = (node.labels().keys()).chain(fields::taints(node).map(|it| &it.key));
        Node {
            death_taints: death_taints.collect(),
            taint_record: annotations::decode(meta, annotations::FOREIGN_TAINTS),
            name: NodeName::new(&node.name_any()),
            version: fields::version(meta),
            created: fields::created(meta),
            notices: notices::of(node),
            has_wrong_provider: wrong.is_some_and(|it| Some(&it.instance) == provider.id()),
            provider,
            boot: fields::boot(node),
            ready: fields::is_ready(node) == Some(true),
            control_plane: roles.any(|it| CONTROL_PLANE.contains(&it.as_str())),
            opted_out: annotations::is_set(meta, annotations::OPT_OUT),
            in_use: Vec::from_iter(fields::volumes_in_use(node).filter_map(our_volume)),
            attached: Vec::from_iter(fields::volumes_attached(node).filter_map(our_volume)),
            has_other_volumes: !fields::volumes_attached(node).all(is_detachable),
            tainted_by_us: !ours.is_empty(),
            foreign_taint: match foreign.iter().any(|it| it.effect == "NoExecute") {
                true => Some(TaintEffect::NoExecute),
                false => foreign.first().map(|_| TaintEffect::Other),
            },
            release: released.filter(|_| may_be_ours).map(|it| it.release),
        }
    }

    fn provider(&self, node: &core::Node) -> MachineRef {
        let provider_id = fields::provider_id(node).filter(|it| !it.is_empty());
        // Redfish would go by the UUID of any Node, even one that a cloud runs.
        let platform = provider_id.and_then(Provider::of_provider_id);
        if self.coverage.is_all() && platform.is_some() && platform != self.coverage.platform {
            return MachineRef::Foreign;
        }
        (self.cloud.machines).machine_of_node(provider_id, fields::system_uuid(node))
    }

    /// The machine that the platform's own driver is registered from on this node.
    pub fn registration(&self, node: Option<&storage::CSINode>) -> MachineRef {
        let Some(drivers) = node.map(|it| &it.spec.drivers) else {
            return MachineRef::Absent;
        };
        let is_registered = |name: &String| drivers.iter().any(|it| it.name == *name);
        let counts =
            (self.coverage.node_drivers.as_ref()).is_none_or(|it| it.iter().any(is_registered));
        // Redfish would go by the UUID of a Node that has another platform's driver, too.
        let is_foreign = self.coverage.is_all()
            && (self.coverage.platform).is_some_and(|it| it.provider_id_prefix.is_none())
            && (drivers.iter()).any(|it| Provider::of_driver(&it.name).is_some());
        match drivers.iter().find(|it| self.coverage.is_own(&it.name)) {
            Some(own) => self.machine(&own.name, Some(&own.node_id)),
            None if is_foreign => MachineRef::Foreign,
            None if counts => MachineRef::Opaque,
            None => MachineRef::Absent,
        }
    }

    pub fn volume(&self, pv: &core::PersistentVolume) -> Option<PersistentVolume> {
        let (meta, spec) = (&pv.metadata, pv.spec.as_ref()?);
        let (driver, handle, volume) = match in_tree::source(pv) {
            Some(it) => {
                let volume = self.volume_id(it.driver, &it.handle)?;
                (Some(it.driver), it.handle, volume)
            }
            None if self.coverage.is_all() => {
                let volume = VolumeId::new(&format!("pv/{}", pv.name_any()));
                (None, String::new(), volume)
            }
            None => return None,
        };
        let kind = match driver.is_some_and(|it| self.coverage.has_volume_source(it)) {
            true => VolumeKind::Sourced,
            false if local::is_local(spec) => VolumeKind::Local,
            false => VolumeKind::Unsourced,
        };
        let claim_uid = spec.claim_ref.as_ref().and_then(|it| it.uid.as_deref());
        let late = || annotations::decode::<LateDetaches>(meta, annotations::LATE_DETACHES);
        // A released volume whose reclaim has failed shows as Failed.
        let phase = pv.status.as_ref().and_then(|it| it.phase.as_deref());
        let modes = spec.access_modes.as_deref().unwrap_or_default();
        Some(PersistentVolume {
            name: PvName::new(&pv.name_any()),
            version: fields::version(meta),
            driver: driver.map(DriverName::new),
            kind,
            volume,
            handle,
            access: match modes {
                [] => AccessMode::Unknown,
                _ if modes.iter().all(|it| it.starts_with("ReadWriteOnce")) => {
                    AccessMode::SingleNode
                }
                _ => AccessMode::MultiNode,
            },
            claim: fields::claim(spec).map(|it| (it, Uid::new(claim_uid.unwrap_or_default()))),
            is_released: matches!(phase, Some("Released" | "Failed")),
            storage_class: spec.storage_class_name.clone(),
            intent: annotations::decode(meta, annotations::DETACHING),
            late_detaches: late().unwrap_or_default().detaches,
        })
    }

    pub fn attachment(&self, attachment: &storage::VolumeAttachment) -> Option<VolumeAttachment> {
        let (meta, status) = (&attachment.metadata, attachment.status.as_ref());
        let driver = &attachment.spec.attacher;
        if !self.coverage.covers(driver) {
            return None;
        }
        let has_volume_source = self.coverage.has_volume_source(driver);
        let (record, waits_key) = match has_volume_source {
            true => (
                annotations::decode(meta, annotations::ATTACHED),
                annotations::WAITS,
            ),
            false => (self.machine_record(meta), annotations::MACHINE_WAITS),
        };
        Some(VolumeAttachment {
            name: AttachmentName::new(&attachment.name_any()),
            uid: uid(meta),
            version: fields::version(meta),
            driver: DriverName::new(driver),
            has_volume_source,
            node: NodeName::new(&attachment.spec.node_name),
            pv: pv_of(attachment),
            published_to: self.machine(driver, annotations::text(meta, NODE_ID)),
            attached: status.is_some_and(|it| it.attached),
            deleting: meta.deletion_timestamp.is_some(),
            created: fields::created(meta),
            deleted_at: fields::deleted(meta),
            has_finalizer: attachment.finalizers().contains(&finalizer(driver)),
            attach_error: fields::attach_error(attachment).map(attacher_error),
            detach_error: fields::detach_error(attachment).map(attacher_error),
            record,
            waits: annotations::decode(meta, waits_key),
            broken_pods: annotations::decode(meta, annotations::BROKEN_PODS),
        })
    }

    fn machine_record(&self, meta: &ObjectMeta) -> Option<AttachRecord> {
        let stored = annotations::decode::<MachineRecord>(meta, annotations::MACHINE)?;
        (stored.platform == self.coverage.platform_name()).then_some(stored.record)
    }

    /// The machine that `driver` means by a node ID.
    fn machine(&self, driver: &str, id: Option<&str>) -> MachineRef {
        if !self.coverage.is_own(driver) {
            return MachineRef::Opaque;
        }
        let Some(id) = id.filter(|it| !it.is_empty()) else {
            return MachineRef::Absent;
        };
        let volumes = &self.cloud.volumes;
        // Drivers with no volume source, such as vSphere's, can be set to use the Node's name.
        let may_be_name =
            volumes.node_ids_are_node_names() || !self.coverage.has_volume_source(driver);
        match volumes.instance_id(id) {
            Some(id) => MachineRef::Id(id),
            None if may_be_name => MachineRef::Opaque,
            None => MachineRef::Foreign,
        }
    }

    /// With no volume source, the handle goes with its driver's name, since two drivers may use one.
    fn volume_id(&self, driver: &str, handle: &str) -> Option<VolumeId> {
        match self.coverage.has_volume_source(driver) {
            true => self.cloud.volumes.volume_id(handle),
            false => {
                (self.coverage.covers(driver)).then(|| VolumeId::new(&format!("{driver}^{handle}")))
            }
        }
    }

    pub(super) fn listed_volume(&self, entry: &str) -> Option<VolumeId> {
        let (driver, handle) = listed_handle(entry)?;
        self.volume_id(driver, handle)
    }
}

/// The attacher's finalizer, named as the attacher names it.
pub fn finalizer(driver: &str) -> String {
    let name = driver.replace(|it: char| !it.is_ascii_alphanumeric(), "-");
    let filler = if name.ends_with('-') { "X" } else { "" };
    format!("external-attacher/{name}{filler}")
}

/// Each gives what the view is to be told of an object, which is `None` once it has been deleted.
impl Translator {
    pub fn node_update(&self, name: &str, it: Option<&core::Node>) -> Update {
        Update::Node(NodeName::new(name), it.map(|it| self.node(it)))
    }

    pub fn csi_node_update(&self, name: &str, it: Option<&storage::CSINode>) -> Update {
        Update::Registration(NodeName::new(name), self.registration(it))
    }

    pub fn heartbeat_update(&self, name: &str, it: Option<&Lease>) -> Update {
        Update::Heartbeat(NodeName::new(name), it.and_then(fields::renewed))
    }

    pub fn volume_update(&self, name: &str, it: Option<&core::PersistentVolume>) -> Update {
        Update::Volume(PvName::new(name), it.and_then(|it| self.volume(it)))
    }

    pub fn attachment_update(&self, name: &str, it: Option<&storage::VolumeAttachment>) -> Update {
        let attachment = it.and_then(|it| self.attachment(it));
        Update::Attachment(AttachmentName::new(name), attachment)
    }
}

/// Lets the cloud learn its region and the machine's zone from a Node.
pub fn locate(node: &core::Node, cloud: &Cloud) {
    cloud.locate_node(fields::provider_id(node), node.labels());
}

/// How a Node's status names a volume.
pub fn listed_as(source: &in_tree::Source) -> String {
    format!("kubernetes.io/csi/{}^{}", source.driver, source.handle)
}

/// The driver and handle in an entry of a Node's status.
pub fn listed_handle(entry: &str) -> Option<(&str, &str)> {
    entry.strip_prefix("kubernetes.io/csi/")?.split_once('^')
}

pub fn pv_of(attachment: &storage::VolumeAttachment) -> Option<PvName> {
    let name = &attachment.spec.source.persistent_volume_name;
    name.as_deref().map(PvName::new)
}

pub fn is_our_taint(taint: &core::Taint) -> bool {
    taint.key == TAINT_KEY && taint.value.as_deref() == Some(TAINT_VALUE)
}

fn death_taint(taint: &core::Taint, kind: DeathTaintKind) -> DeathTaint {
    let added = taint.time_added.as_ref().map(|it| it.0);
    let value = taint.value.as_deref().unwrap_or_default();
    let time = added.map(|it| format!("@{it}")).unwrap_or_default();
    DeathTaint {
        text: format!("{}={value}:{}{time}", taint.key, taint.effect),
        kind,
        added,
    }
}

/// Sorts the attacher's error by its text. The result only makes us look closer or hold back, and is
/// never evidence for acting.
fn attacher_error(error: &storage::VolumeError) -> AttacherError {
    match error.message.as_deref().unwrap_or_default() {
        text if text.contains("rpc error: code = Aborted") => AttacherError::Aborted,
        text if text.contains("rpc error: code = ") => AttacherError::Failed,
        _ => AttacherError::CouldNotCall,
    }
}

pub fn lease(lease: &Lease) -> LeaderLease {
    let (meta, spec) = (&lease.metadata, lease.spec.as_ref());
    let holder = spec.and_then(|it| it.holder_identity.clone());
    LeaderLease {
        version: fields::version(meta),
        holder: holder.filter(|it| !it.is_empty()),
        renewed: fields::renewed(lease),
        standalone: annotations::text(meta, annotations::MODE) == Some(annotations::STANDALONE),
        paused: annotations::is_set(meta, annotations::PAUSED),
        paused_by: annotations::decode(meta, annotations::PAUSED_BY),
        last_fence: annotations::decode(meta, annotations::FENCED),
    }
}

pub(super) fn uid(meta: &ObjectMeta) -> Uid {
    Uid::new(meta.uid.as_deref().unwrap_or_default())
}
