//! Kubernetes' objects in our terms.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::storage::v1 as storage;
use kube::ResourceExt;
use kube::core::ObjectMeta;

use super::annotations::{self, LateDetaches, Released, TAINT_KEY, TAINT_VALUE};
use super::in_tree;
use crate::cloud::Cloud;
use crate::cluster::LeaderLease;
use crate::safety::{
    Access, AttacherError, AttachmentName, BootId, ClaimName, DeathTaint, DeathTaintKind,
    MachineRef, Node, NodeName, PersistentVolume, Pod, PodStage, PvName, TaintEffect, Uid, Version,
    VolumeAttachment, VolumeId,
};

const SHUTDOWN_TAINT: &str = "node.cloudprovider.kubernetes.io/shutdown";
pub const NODE_ID: &str = "csi.alpha.kubernetes.io/node-id";
const CONTROL_PLANE: [&str; 4] = [
    "node-role.kubernetes.io/control-plane",
    "node-role.kubernetes.io/controlplane",
    "node-role.kubernetes.io/etcd",
    "node-role.kubernetes.io/master",
];

pub struct Translator {
    pub driver: String,
    pub cloud: Arc<Cloud>,
}

impl Translator {
    pub fn node(&self, node: &core::Node) -> Node {
        let (spec, status) = (node.spec.as_ref(), node.status.as_ref());
        locate(node, &*self.cloud);
        let taints = spec.iter().flat_map(|it| it.taints.iter().flatten());
        let released = annotations::decode::<Released>(&node.metadata, annotations::RELEASED);
        let may_be_ours = released.as_ref().is_none_or(|it| it.driver == self.driver);
        let (ours, foreign): (Vec<&core::Taint>, Vec<&core::Taint>) =
            (taints.clone().filter(|it| it.key == TAINT_KEY))
                .partition(|it| may_be_ours && is_our_taint(it));
        let in_use = status
            .iter()
            .flat_map(|it| it.volumes_in_use.iter().flatten());
        let attached = status
            .iter()
            .flat_map(|it| it.volumes_attached.iter().flatten())
            .map(|it| &it.name);
        let mut conditions = status.iter().flat_map(|it| it.conditions.iter().flatten());
        let boot = status
            .and_then(|it| it.node_info.as_ref())
            .map(|it| it.boot_id.as_str());
        let attached_of_ours =
            Vec::from_iter(attached.clone().filter_map(|it| self.listed_volume(it)));
        let out_of_service = (ours.iter().map(|it| death_taint(it, DeathTaintKind::Ours)))
            .chain((foreign.iter()).map(|it| death_taint(it, DeathTaintKind::OutOfService)));
        let shutdown = (taints.clone().filter(|it| it.key == SHUTDOWN_TAINT))
            .map(|it| death_taint(it, DeathTaintKind::Shutdown));
        Node {
            death_taints: out_of_service.chain(shutdown).collect(),
            taint_record: annotations::decode(&node.metadata, annotations::FOREIGN_TAINTS),
            name: NodeName::new(&node.name_any()),
            version: version(&node.metadata),
            created: node.metadata.creation_timestamp.as_ref().map(|it| it.0),
            deleting: node.metadata.deletion_timestamp.is_some(),
            provider: (spec.and_then(|it| it.provider_id.as_deref()))
                .filter(|it| !it.is_empty())
                .map_or(MachineRef::Absent, |it| self.cloud.machines.provider_id(it)),
            boot: boot.filter(|it| !it.is_empty()).map(BootId::new),
            ready: conditions.any(|it| it.type_ == "Ready" && it.status == "True"),
            control_plane: (node.labels().keys().chain(taints.map(|it| &it.key)))
                .any(|it| CONTROL_PLANE.contains(&it.as_str())),
            opted_out: annotations::is_set(&node.metadata, annotations::OPT_OUT),
            in_use: in_use.filter_map(|it| self.listed_volume(it)).collect(),
            has_other_volumes: attached_of_ours.len() < attached.count(),
            attached: attached_of_ours,
            tainted_by_us: !ours.is_empty(),
            foreign_taint: match foreign.as_slice() {
                [] => None,
                some if some.iter().any(|it| it.effect == "NoExecute") => {
                    Some(TaintEffect::NoExecute)
                }
                _ => Some(TaintEffect::Other),
            },
            release: released.filter(|_| may_be_ours).map(|it| it.release),
        }
    }

    pub fn registration(&self, node: &storage::CSINode) -> MachineRef {
        let ours = node.spec.drivers.iter().find(|it| it.name == self.driver);
        self.machine(ours.map(|it| it.node_id.as_str()))
    }

    pub fn volume(&self, pv: &core::PersistentVolume) -> Option<PersistentVolume> {
        let spec = pv.spec.as_ref()?;
        let handle = in_tree::source(pv)
            .filter(|it| it.driver == self.driver)?
            .handle;
        let modes = spec.access_modes.as_deref().unwrap_or_default();
        Some(PersistentVolume {
            name: PvName::new(&pv.name_any()),
            version: version(&pv.metadata),
            volume: self.cloud.volumes.volume_id(&handle)?,
            handle,
            access: match modes {
                [] => Access::Unknown,
                _ if modes.iter().all(|it| it.starts_with("ReadWriteOnce")) => Access::SingleNode,
                _ => Access::MultiNode,
            },
            claim: spec.claim_ref.as_ref().and_then(|it| {
                let name = ClaimName {
                    namespace: it.namespace.clone()?,
                    name: it.name.clone()?,
                };
                Some((name, Uid::new(it.uid.as_deref().unwrap_or_default())))
            }),
            storage_class: spec.storage_class_name.clone(),
            intent: annotations::decode(&pv.metadata, annotations::DETACHING),
            late_detaches: annotations::decode::<LateDetaches>(
                &pv.metadata,
                annotations::LATE_DETACHES,
            )
            .unwrap_or_default()
            .detaches,
        })
    }

    pub fn attachment(&self, attachment: &storage::VolumeAttachment) -> Option<VolumeAttachment> {
        let (meta, status) = (&attachment.metadata, attachment.status.as_ref());
        (attachment.spec.attacher == self.driver).then(|| VolumeAttachment {
            name: AttachmentName::new(&attachment.name_any()),
            uid: uid(meta),
            version: version(meta),
            node: NodeName::new(&attachment.spec.node_name),
            pv: pv_of(attachment),
            published_to: self.machine(annotations::text(meta, NODE_ID)),
            attached: status.is_some_and(|it| it.attached),
            deleting: meta.deletion_timestamp.is_some(),
            created: meta.creation_timestamp.as_ref().map(|it| it.0),
            deleted_at: meta.deletion_timestamp.as_ref().map(|it| it.0),
            has_finalizer: attachment.finalizers().contains(&self.finalizer()),
            attach_error: status
                .and_then(|it| it.attach_error.as_ref())
                .map(attacher_error),
            detach_error: status
                .and_then(|it| it.detach_error.as_ref())
                .map(attacher_error),
            record: annotations::decode(meta, annotations::ATTACHED),
            waits: annotations::decode(meta, annotations::WAITS),
        })
    }

    /// The attacher's finalizer, named as the attacher names it.
    pub fn finalizer(&self) -> String {
        let name = self
            .driver
            .replace(|it: char| !it.is_ascii_alphanumeric(), "-");
        let filler = if name.ends_with('-') { "X" } else { "" };
        format!("external-attacher/{name}{filler}")
    }

    fn machine(&self, id: Option<&str>) -> MachineRef {
        match id {
            None | Some("") => MachineRef::Absent,
            Some(id) => self
                .cloud
                .volumes
                .instance_id(id)
                .map_or(MachineRef::Foreign, MachineRef::Id),
        }
    }

    fn listed_volume(&self, entry: &str) -> Option<VolumeId> {
        let (_, handle) = listed_handle(entry).filter(|(driver, _)| *driver == self.driver)?;
        self.cloud.volumes.volume_id(handle)
    }
}

/// Lets the cloud learn its region and the machine's zone from a Node.
pub fn locate(node: &core::Node, cloud: &Cloud) {
    let provider_id = node.spec.as_ref().and_then(|it| it.provider_id.as_deref());
    cloud.locate_node(provider_id, node.labels());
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

/// Whether the pod can write, through this volume, to storage that no claim of its own names and
/// that a pod on another node could write to as well.
fn is_inline_storage(volume: &core::Volume) -> bool {
    let read_only = [
        volume.csi.as_ref().map(|it| it.read_only),
        volume.nfs.as_ref().map(|it| it.read_only),
    ];
    // Every other kind counts, those of later Kubernetes releases too.
    let is_local_or_claimed = volume.persistent_volume_claim.is_some()
        || volume.ephemeral.is_some()
        || volume.config_map.is_some()
        || volume.secret.is_some()
        || volume.projected.is_some()
        || volume.downward_api.is_some()
        || volume.empty_dir.is_some()
        || volume.host_path.is_some()
        || volume.git_repo.is_some()
        || volume.image.is_some();
    !is_local_or_claimed && !read_only.contains(&Some(Some(true)))
}

/// The text only tells us where to look, or to hold back. It is never evidence for acting.
fn attacher_error(error: &storage::VolumeError) -> AttacherError {
    match error.message.as_deref().unwrap_or_default() {
        text if text.contains("rpc error: code = Aborted") => AttacherError::Aborted,
        text if text.contains("rpc error: code = ") => AttacherError::Failed,
        _ => AttacherError::CouldNotCall,
    }
}

pub fn claim_name(pod: &str, volume: &core::Volume) -> Option<String> {
    let generated = volume
        .ephemeral
        .as_ref()
        .map(|_| format!("{pod}-{}", volume.name));
    let claim = volume.persistent_volume_claim.as_ref();
    let name = claim.map(|it| it.claim_name.clone()).or(generated);
    // Kubernetes does not check it, and it goes into URLs. No claim can have any other name.
    let is_plain =
        |it: char| it.is_ascii_lowercase() || it.is_ascii_digit() || matches!(it, '-' | '.');
    name.filter(|it| it.chars().all(is_plain) && !it.starts_with('.'))
}

pub fn pod(pod: &core::Pod) -> Pod {
    let (meta, spec, status) = (&pod.metadata, pod.spec.as_ref(), pod.status.as_ref());
    let name = pod.name_any();
    let claims = spec
        .iter()
        .flat_map(|it| it.volumes.iter().flatten())
        .filter_map(|volume| claim_name(&name, volume));
    let mut tolerations = spec.iter().flat_map(|it| it.tolerations.iter().flatten());
    let mut containers = (status.iter())
        .flat_map(|it| {
            it.container_statuses
                .iter()
                .chain(&it.init_container_statuses)
        })
        .flatten();
    // No scheduler has seen it, so its template names the node, and its replacement would too.
    let pinned = status.is_none_or(|it| it.conditions.as_ref().is_none_or(Vec::is_empty));
    let finished = matches!(
        status.and_then(|it| it.phase.as_deref()),
        Some("Succeeded" | "Failed")
    );
    Pod {
        namespace: pod.namespace().unwrap_or_default(),
        uid: uid(meta),
        claims: claims.collect(),
        has_inline_storage: (spec.iter().flat_map(|it| it.volumes.iter().flatten()))
            .any(is_inline_storage),
        name,
        has_controller: pod
            .owner_references()
            .iter()
            .any(|it| it.controller == Some(true)),
        is_daemon: (pod.owner_references().iter()).any(|it| it.kind == "DaemonSet"),
        // Whatever its value or effect, such a toleration says that the pod means to stay.
        means_to_stay: pinned
            || tolerations.any(|it| matches!(it.key.as_deref(), None | Some("" | TAINT_KEY))),
        stage: match (&meta.deletion_timestamp, meta.deletion_grace_period_seconds) {
            _ if finished => PodStage::Finished,
            (Some(_), Some(0)) => PodStage::ForceDeleted,
            (Some(_), _) => PodStage::Terminating,
            _ if containers.any(|it| it.state.as_ref().is_some_and(|it| it.running.is_some())) => {
                PodStage::Running
            }
            _ => PodStage::Waiting,
        },
    }
}

pub fn renewed(lease: &Lease) -> Option<Timestamp> {
    Some(lease.spec.as_ref()?.renew_time.as_ref()?.0)
}

pub fn lease(lease: &Lease) -> LeaderLease {
    let meta = &lease.metadata;
    LeaderLease {
        version: version(meta),
        holder: lease
            .spec
            .as_ref()
            .and_then(|it| it.holder_identity.clone())
            .filter(|it| !it.is_empty()),
        renewed: renewed(lease),
        standalone: annotations::text(meta, annotations::MODE) == Some(annotations::STANDALONE),
        paused: annotations::is_set(meta, annotations::PAUSED),
        last_fence: annotations::decode(meta, annotations::FENCED),
    }
}

fn version(meta: &ObjectMeta) -> Version {
    Version::new(meta.resource_version.as_deref().unwrap_or_default())
}

fn uid(meta: &ObjectMeta) -> Uid {
    Uid::new(meta.uid.as_deref().unwrap_or_default())
}
