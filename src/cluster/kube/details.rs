//! Turns Kubernetes' objects into the parts of a `Snapshot`.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::storage::v1 as storage;
use kube::ResourceExt;

use super::{annotations, fields, in_tree, local, pods, translate};
use crate::cluster::{
    AttachmentDetails, AttachmentStage, MountFailure, NodeDetails, PodDetails, Registration,
    ReleasedClaim, Requirement, RestartEvent, VolumeDetails,
};
use crate::safety::{AttachRecord, AttachmentName, NodeName, PvName, Uid};

pub fn node(
    node: &core::Node,
    csi_node: Option<&storage::CSINode>,
    heartbeat: Option<Timestamp>,
) -> NodeDetails {
    let drivers = csi_node.iter().flat_map(|it| &it.spec.drivers).map(|it| {
        let slots = it.allocatable.as_ref().and_then(|it| it.count);
        let slots = slots.and_then(|it| it.try_into().ok());
        let node_id = it.node_id.clone();
        (it.name.clone(), Registration { node_id, slots })
    });
    let released =
        annotations::decode::<annotations::Released>(&node.metadata, annotations::RELEASED);
    NodeDetails {
        ready: fields::is_ready(node),
        heartbeat,
        boot: fields::boot(node),
        deleted_at: fields::deleted(&node.metadata),
        has_our_taint: fields::taints(node).any(translate::is_our_taint),
        released_after: released.as_ref().and_then(|it| it.release.heartbeat),
        released_for: released.map(|it| it.driver),
        system_uuid: fields::system_uuid(node).map(str::to_owned),
        provider_id: fields::provider_id(node).map(str::to_owned),
        labels: node.labels().clone(),
        attached: fields::volumes_attached(node).cloned().collect(),
        in_use: fields::volumes_in_use(node).cloned().collect(),
        drivers: drivers.collect(),
    }
}

pub fn volume(pv: &core::PersistentVolume) -> VolumeDetails {
    let Some(spec) = &pv.spec else {
        return VolumeDetails::default();
    };
    let source = in_tree::source(pv);
    let selectors = spec.node_affinity.iter().flat_map(|it| &it.required);
    let terms = selectors.flat_map(|it| &it.node_selector_terms);
    let released = (pv.status.as_ref())
        .filter(|it| matches!(it.phase.as_deref(), Some("Released" | "Failed")));
    let mut modes = spec.access_modes.iter().flatten();
    VolumeDetails {
        listed_as: source.as_ref().map(translate::listed_as),
        driver: source.as_ref().map(|it| it.driver.to_owned()),
        in_tree: source.as_ref().map_or(Some(kind_of(spec)), |it| it.field),
        handle: source.map(|it| it.handle).unwrap_or_default(),
        claim: fields::claim(spec).filter(|_| released.is_none()),
        released: released
            .zip(fields::claim(spec))
            .map(|(status, claim)| ReleasedClaim {
                claim,
                since: status.last_phase_transition_time.as_ref().map(|it| it.0),
            }),
        deleted_at: fields::deleted(&pv.metadata),
        single_node: modes.all(|it| it.starts_with("ReadWriteOnce")),
        is_local: local::is_local(spec),
        affinity: terms.map(requirements).collect(),
    }
}

/// Only those with the operator `In`. Without the others a node may seem to fit when it does not,
/// so we may miss a wrong zone but never report one falsely.
fn requirements(term: &core::NodeSelectorTerm) -> Vec<Requirement> {
    let requirement = |it: &core::NodeSelectorRequirement| Requirement {
        key: it.key.clone(),
        values: it.values.clone().unwrap_or_default(),
    };
    let expressions = term.match_expressions.iter().flatten();
    let expressions = expressions.filter(|it| it.operator == "In");
    expressions.map(requirement).collect()
}

/// What to call a PV that no CSI driver serves.
fn kind_of(spec: &core::PersistentVolumeSpec) -> &'static str {
    let kinds = [
        ("hostPath", spec.host_path.is_some()),
        ("local", spec.local.is_some()),
        ("nfs", spec.nfs.is_some()),
        ("iscsi", spec.iscsi.is_some()),
    ];
    kinds.iter().find(|it| it.1).map_or("not csi", |it| it.0)
}

pub fn attachment(attachment: &storage::VolumeAttachment) -> AttachmentDetails {
    let meta = &attachment.metadata;
    let (stage, error) = match (&meta.deletion_timestamp, &attachment.status) {
        (Some(_), _) => (AttachmentStage::Detaching, fields::detach_error(attachment)),
        (None, Some(status)) if status.attached => (AttachmentStage::Attached, None),
        (None, _) => (AttachmentStage::Attaching, fields::attach_error(attachment)),
    };
    let record = annotations::decode::<AttachRecord>(meta, annotations::ATTACHED);
    let machine = annotations::decode::<annotations::MachineRecord>(meta, annotations::MACHINE);
    let either = machine.as_ref().map(|it| &it.record).or(record.as_ref());
    AttachmentDetails {
        recorded_machine: either.map(|it| it.instance.clone()),
        broken_pods: annotations::decode(meta, annotations::BROKEN_PODS),
        name: AttachmentName::new(&attachment.name_any()),
        driver: attachment.spec.attacher.clone(),
        node: NodeName::new(&attachment.spec.node_name),
        pv: translate::pv_of(attachment),
        node_id: annotations::text(meta, translate::NODE_ID).map(str::to_owned),
        recorded: record.map(|it| it.volume),
        platform: machine.map(|it| it.platform),
        stage,
        since: fields::deleted(meta).or(fields::created(meta)),
        error: error.and_then(|it| it.message.clone()),
    }
}

pub fn pod(pod: &core::Pod) -> PodDetails {
    let node = pod.spec.as_ref().and_then(|it| it.node_name.as_deref());
    let unscheduled =
        fields::conditions(pod).find(|it| it.type_ == "PodScheduled" && it.status == "False");
    let containers = pod.status.iter().flat_map(|it| &it.container_statuses);
    let pending = fields::phase(pod).is_none_or(|it| it == "Pending");
    PodDetails {
        pod: pods::pod(pod),
        node: node.map(NodeName::new),
        pending,
        awaits_mounts: without_sandbox_since(pod, pending),
        ended_at: ended_at(pod),
        workload: workload(pod),
        since: placed_at(pod).or(fields::created(&pod.metadata)),
        running_since: containers.flatten().filter_map(fields::running_since).min(),
        unschedulable: unscheduled.and_then(|it| it.message.clone()),
    }
}

fn placed_at(pod: &core::Pod) -> Option<Timestamp> {
    let placed =
        fields::conditions(pod).find(|it| it.type_ == "PodScheduled" && it.status == "True");
    Some(placed?.last_transition_time.as_ref()?.0)
}

/// The kubelet gives a deleted pod its last phase, unmounts its volumes, and then ends its grace period.
fn ended_at(pod: &core::Pod) -> Option<Timestamp> {
    let grace = pod
        .metadata
        .deletion_grace_period_seconds
        .filter(|it| *it > 0)?;
    let deleted_at = fields::deleted(&pod.metadata)?.checked_sub(SignedDuration::from_secs(grace));
    let ends = fields::container_statuses(pod)
        .filter_map(|it| it.state.as_ref()?.terminated.as_ref()?.finished_at.as_ref());
    let has_ended = matches!(fields::phase(pod), Some("Succeeded" | "Failed"));
    ends.map(|it| it.0)
        .chain(deleted_at.ok())
        .max()
        .filter(|_| has_ended)
}

fn without_sandbox_since(pod: &core::Pod, pending: bool) -> Option<Timestamp> {
    match fields::conditions(pod).find(|it| it.type_ == "PodReadyToStartContainers") {
        Some(it) if it.status == "True" => None,
        Some(it) => Some(it.last_transition_time.as_ref()?.0),
        // Kubernetes sets that condition from 1.29.
        None if fields::container_statuses(pod).any(|it| it.container_id.is_some()) => None,
        None => placed_at(pod)
            .or(fields::created(&pod.metadata))
            .filter(|_| pending),
    }
}

/// A Deployment names each of its ReplicaSets after itself and the hash of the pods' template.
fn workload(pod: &core::Pod) -> Option<(String, String)> {
    let owner = fields::controller(pod)?;
    let hash = (pod.labels().get("pod-template-hash")).filter(|_| owner.kind == "ReplicaSet");
    let deployment = hash.and_then(|it| owner.name.strip_suffix(it)?.strip_suffix('-'));
    Some(match deployment {
        Some(name) => ("Deployment".to_owned(), name.to_owned()),
        None => (owner.kind.clone(), owner.name.clone()),
    })
}

/// The kubelet writes `MountVolume.MountDevice failed for volume "PV" : ERROR`, and the like for a raw block volume.
pub fn mount_failure(event: core::Event) -> Option<MountFailure> {
    let (_, rest) = event.message.as_ref()?.split_once(" for volume \"")?;
    let (volume, error) = rest.split_once('"')?;
    Some(MountFailure {
        pod: Uid::new(&event.involved_object.uid?),
        volume: PvName::new(volume),
        error: error.trim_start_matches([' ', ':']).to_owned(),
        last: event.last_timestamp?.0,
    })
}

pub fn restart_event(event: core::Event) -> Option<RestartEvent> {
    Some(RestartEvent {
        pod: Uid::new(&event.involved_object.uid?),
        volume: annotations::text(&event.metadata, annotations::VOLUME).map(str::to_owned),
        message: event.message?,
        first: event.first_timestamp?.0,
        last: event.last_timestamp?.0,
    })
}
