//! Turns Kubernetes' objects into the types that `safety` judges.

use std::sync::Arc;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::storage::v1 as storage;
use kube::ResourceExt;
use kube::core::ObjectMeta;

use super::annotations::{self, LateDetaches, Released, TAINT_KEY, TAINT_VALUE};
use super::{fields, in_tree, notices};
use crate::cloud::Cloud;
use crate::cluster::{LeaderLease, Update};
use crate::safety::{
    AccessMode, AttacherError, AttachmentName, BootId, DeathTaint, DeathTaintKind, MachineRef,
    Node, NodeName, PersistentVolume, Pod, PodStage, PvName, TaintEffect, Uid, VolumeAttachment,
    VolumeId,
};

const SHUTDOWN_TAINT: &str = "node.cloudprovider.kubernetes.io/shutdown";
const NOT_READY_TAINTS: [&str; 2] = [
    "node.kubernetes.io/not-ready",
    "node.kubernetes.io/unreachable",
];
pub const NODE_ID: &str = "csi.alpha.kubernetes.io/node-id";
const CONTROL_PLANE: [&str; 4] = [
    "node-role.kubernetes.io/control-plane",
    "node-role.kubernetes.io/controlplane",
    "node-role.kubernetes.io/etcd",
    "node-role.kubernetes.io/master",
];

/// Translates for one driver. The volumes and attachments of any other come out as `None`.
pub struct Translator {
    pub driver: String,
    pub cloud: Arc<Cloud>,
}

impl Translator {
    pub fn node(&self, node: &core::Node) -> Node {
        locate(node, &self.cloud);
        let meta = &node.metadata;
        let released = annotations::decode::<Released>(meta, annotations::RELEASED);
        let may_be_ours = released.as_ref().is_none_or(|it| it.driver == self.driver);
        let with_key = |key| fields::taints(node).filter(move |it| it.key == key);
        let (ours, foreign): (Vec<_>, Vec<_>) =
            with_key(TAINT_KEY).partition(|it| may_be_ours && is_our_taint(it));
        let death_taints = (ours.iter().map(|it| death_taint(it, DeathTaintKind::Ours)))
            .chain((foreign.iter()).map(|it| death_taint(it, DeathTaintKind::OutOfService)))
            .chain(with_key(SHUTDOWN_TAINT).map(|it| death_taint(it, DeathTaintKind::Shutdown)));
        let our_volume = |entry: &String| self.listed_volume(entry);
        let attached = Vec::from_iter(fields::volumes_attached(node).filter_map(our_volume));
        let info = node.status.as_ref().and_then(|it| it.node_info.as_ref());
        let boot = info.map(|it| it.boot_id.as_str());
        let mut roles = (node.labels().keys()).chain(fields::taints(node).map(|it| &it.key));
        Node {
            death_taints: death_taints.collect(),
            taint_record: annotations::decode(meta, annotations::FOREIGN_TAINTS),
            name: NodeName::new(&node.name_any()),
            version: fields::version(meta),
            created: fields::created(meta),
            notices: notices::of(node),
            provider: match fields::provider_id(node) {
                None | Some("") => MachineRef::Absent,
                Some(it) => self.cloud.machines.provider_id(it),
            },
            boot: boot.filter(|it| !it.is_empty()).map(BootId::new),
            ready: fields::is_ready(node) == Some(true),
            control_plane: roles.any(|it| CONTROL_PLANE.contains(&it.as_str())),
            opted_out: annotations::is_set(meta, annotations::OPT_OUT),
            in_use: Vec::from_iter(fields::volumes_in_use(node).filter_map(our_volume)),
            has_other_volumes: attached.len() < fields::volumes_attached(node).count(),
            attached,
            tainted_by_us: !ours.is_empty(),
            foreign_taint: match foreign.iter().any(|it| it.effect == "NoExecute") {
                true => Some(TaintEffect::NoExecute),
                false => foreign.first().map(|_| TaintEffect::Other),
            },
            release: released.filter(|_| may_be_ours).map(|it| it.release),
        }
    }

    /// The machine that the driver is registered from on this node.
    pub fn registration(&self, node: Option<&storage::CSINode>) -> MachineRef {
        let mut drivers = node.iter().flat_map(|it| &it.spec.drivers);
        let ours = drivers.find(|it| it.name == self.driver);
        self.machine(ours.map(|it| it.node_id.as_str()))
    }

    pub fn volume(&self, pv: &core::PersistentVolume) -> Option<PersistentVolume> {
        let spec = pv.spec.as_ref()?;
        let source = in_tree::source(pv).filter(|it| it.driver == self.driver);
        let (meta, handle) = (&pv.metadata, source?.handle);
        let claim_uid = spec.claim_ref.as_ref().and_then(|it| it.uid.as_deref());
        let late = || annotations::decode::<LateDetaches>(meta, annotations::LATE_DETACHES);
        let modes = spec.access_modes.as_deref().unwrap_or_default();
        Some(PersistentVolume {
            name: PvName::new(&pv.name_any()),
            version: fields::version(meta),
            volume: self.cloud.volumes.volume_id(&handle)?,
            handle,
            access: match modes {
                [] => AccessMode::Unknown,
                _ if modes.iter().all(|it| it.starts_with("ReadWriteOnce")) => {
                    AccessMode::SingleNode
                }
                _ => AccessMode::MultiNode,
            },
            claim: fields::claim(spec).map(|it| (it, Uid::new(claim_uid.unwrap_or_default()))),
            storage_class: spec.storage_class_name.clone(),
            intent: annotations::decode(meta, annotations::DETACHING),
            late_detaches: late().unwrap_or_default().detaches,
        })
    }

    pub fn attachment(&self, attachment: &storage::VolumeAttachment) -> Option<VolumeAttachment> {
        let (meta, status) = (&attachment.metadata, attachment.status.as_ref());
        (attachment.spec.attacher == self.driver).then(|| VolumeAttachment {
            name: AttachmentName::new(&attachment.name_any()),
            uid: uid(meta),
            version: fields::version(meta),
            node: NodeName::new(&attachment.spec.node_name),
            pv: pv_of(attachment),
            published_to: self.machine(annotations::text(meta, NODE_ID)),
            attached: status.is_some_and(|it| it.attached),
            deleting: meta.deletion_timestamp.is_some(),
            created: fields::created(meta),
            deleted_at: fields::deleted(meta),
            has_finalizer: attachment.finalizers().contains(&self.finalizer()),
            attach_error: fields::attach_error(attachment).map(attacher_error),
            detach_error: fields::detach_error(attachment).map(attacher_error),
            record: annotations::decode(meta, annotations::ATTACHED),
            waits: annotations::decode(meta, annotations::WAITS),
            broken_pods: annotations::decode(meta, annotations::BROKEN_PODS),
        })
    }

    /// The attacher's finalizer, named as the attacher names it.
    pub fn finalizer(&self) -> String {
        let is_special = |it: char| !it.is_ascii_alphanumeric();
        let name = self.driver.replace(is_special, "-");
        let filler = if name.ends_with('-') { "X" } else { "" };
        format!("external-attacher/{name}{filler}")
    }

    fn machine(&self, id: Option<&str>) -> MachineRef {
        let Some(id) = id.filter(|it| !it.is_empty()) else {
            return MachineRef::Absent;
        };
        (self.cloud.volumes.instance_id(id)).map_or(MachineRef::Foreign, MachineRef::Id)
    }

    pub(super) fn listed_volume(&self, entry: &str) -> Option<VolumeId> {
        let (_, handle) = listed_handle(entry).filter(|(driver, _)| *driver == self.driver)?;
        self.cloud.volumes.volume_id(handle)
    }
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

/// Sorts the attacher's error by its text. The result only makes us look closer or hold back, and is
/// never evidence for acting.
fn attacher_error(error: &storage::VolumeError) -> AttacherError {
    match error.message.as_deref().unwrap_or_default() {
        text if text.contains("rpc error: code = Aborted") => AttacherError::Aborted,
        text if text.contains("rpc error: code = ") => AttacherError::Failed,
        _ => AttacherError::CouldNotCall,
    }
}

/// The claim behind one of a pod's volumes. That of an ephemeral volume is named after the pod.
pub fn claim_name(pod: &str, volume: &core::Volume) -> Option<String> {
    let name = match (&volume.persistent_volume_claim, &volume.ephemeral) {
        (Some(claim), _) => claim.claim_name.clone(),
        (None, Some(_)) => format!("{pod}-{}", volume.name),
        (None, None) => return None,
    };
    // Kubernetes does not check the name in a pod's spec, and we put it in URLs. No claim can exist
    // under a name that fails this test.
    let is_plain = |it| matches!(it, 'a'..='z' | '0'..='9' | '-' | '.');
    (name.chars().all(is_plain) && !name.starts_with('.')).then_some(name)
}

pub fn pod(pod: &core::Pod) -> Pod {
    let (meta, name, owners) = (&pod.metadata, pod.name_any(), pod.owner_references());
    let claims = fields::volumes(pod).filter_map(|it| claim_name(&name, it));
    let tolerations = || pod.spec.iter().flat_map(|it| &it.tolerations).flatten();
    // Whatever its value or effect, such a toleration says that the pod means to stay.
    let tolerates =
        tolerations().any(|it| matches!(it.key.as_deref(), None | Some("" | TAINT_KEY)));
    // Every pod gets these with the effect NoExecute, which does not get it past the scheduler.
    let tolerates_not_ready = tolerations().any(|it| {
        NOT_READY_TAINTS.contains(&it.key.as_deref().unwrap_or_default())
            && it.effect.as_deref() != Some("NoExecute")
    });
    // With no conditions, no scheduler has seen the pod. Its template then names the node, and its
    // replacement would come back there.
    let is_pinned = fields::conditions(pod).next().is_none();
    let mut states = fields::container_statuses(pod).flat_map(|it| &it.state);
    Pod {
        namespace: pod.namespace().unwrap_or_default(),
        uid: uid(meta),
        claims: claims.collect(),
        has_inline_storage: fields::volumes(pod).any(is_inline_storage),
        name,
        owner: fields::controller(pod).map(|it| Uid::new(&it.uid)),
        running_since: fields::container_statuses(pod)
            .filter_map(fields::running_since)
            .min(),
        is_crashing: fields::container_statuses(pod).any(is_crashing),
        is_daemon: owners.iter().any(|it| it.kind == "DaemonSet"),
        means_to_stay: is_pinned || tolerates,
        tolerates_not_ready,
        stage: match (&meta.deletion_timestamp, meta.deletion_grace_period_seconds) {
            _ if matches!(fields::phase(pod), Some("Succeeded" | "Failed")) => PodStage::Finished,
            (Some(_), Some(0)) => PodStage::ForceDeleted,
            (Some(_), _) => PodStage::Terminating,
            _ if states.any(|it| it.running.is_some()) => PodStage::Running,
            _ => PodStage::Waiting,
        },
    }
}

/// After a reboot, kubelet gives a container that it has not yet started the reason `Unknown`.
fn is_crashing(container: &core::ContainerStatus) -> bool {
    let reason = container.state.as_ref().and_then(|it| {
        let waiting = it.waiting.as_ref().and_then(|it| it.reason.as_deref());
        waiting.or_else(|| it.terminated.as_ref()?.reason.as_deref())
    });
    matches!(
        reason,
        Some(
            "CrashLoopBackOff"
                | "CreateContainerError"
                | "RunContainerError"
                | "Error"
                | "StartError"
        )
    )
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
        last_fence: annotations::decode(meta, annotations::FENCED),
    }
}

fn uid(meta: &ObjectMeta) -> Uid {
    Uid::new(meta.uid.as_deref().unwrap_or_default())
}
