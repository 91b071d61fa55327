//! Kubernetes' objects in the terms of a census.

use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::storage::v1 as storage;
use kube::ResourceExt;

use super::in_tree;
use super::{annotations, translate};
use crate::cluster::{
    AttachmentDetails, AttachmentStage, NodeDetails, PodDetails, Registration, Requirement,
    RestartEvent, VolumeDetails,
};
use crate::safety::{AttachRecord, AttachmentName, ClaimName, NodeName, Uid};

pub fn node(
    node: &core::Node,
    registration: Option<&storage::CSINode>,
    heartbeat: Option<Timestamp>,
) -> NodeDetails {
    let status = node.status.as_ref();
    let mut conditions = status.iter().flat_map(|it| it.conditions.iter().flatten());
    let ready = conditions
        .find(|it| it.type_ == "Ready")
        .filter(|it| it.status != "Unknown");
    let attached = status
        .iter()
        .flat_map(|it| it.volumes_attached.iter().flatten());
    let drivers = registration
        .iter()
        .flat_map(|it| &it.spec.drivers)
        .map(|it| {
            let slots = it
                .allocatable
                .as_ref()
                .and_then(|it| it.count?.try_into().ok());
            (
                it.name.clone(),
                Registration {
                    node_id: it.node_id.clone(),
                    slots,
                },
            )
        });
    NodeDetails {
        ready: ready.map(|it| it.status == "True"),
        heartbeat,
        provider_id: node.spec.as_ref().and_then(|it| it.provider_id.clone()),
        labels: node.labels().clone(),
        attached: attached.map(|it| it.name.clone()).collect(),
        in_use: status
            .iter()
            .flat_map(|it| it.volumes_in_use.iter().flatten())
            .cloned()
            .collect(),
        drivers: drivers.collect(),
    }
}

pub fn volume(pv: &core::PersistentVolume) -> VolumeDetails {
    let Some(spec) = &pv.spec else {
        return VolumeDetails::default();
    };
    let source = in_tree::source(pv);
    let terms = spec
        .node_affinity
        .iter()
        .flat_map(|it| &it.required)
        .flat_map(|it| &it.node_selector_terms);
    let requirements = |term: &core::NodeSelectorTerm| {
        // Leaving other operators out can only make a node seem to fit.
        let listed = term
            .match_expressions
            .iter()
            .flatten()
            .filter(|it| it.operator == "In");
        let requirement = |it: &core::NodeSelectorRequirement| Requirement {
            key: it.key.clone(),
            values: it.values.clone().unwrap_or_default(),
        };
        listed.map(requirement).collect()
    };
    let phase = pv.status.as_ref().and_then(|it| it.phase.as_deref());
    let mut modes = spec.access_modes.iter().flatten();
    VolumeDetails {
        listed_as: source.as_ref().map(translate::listed_as),
        driver: source.as_ref().map(|it| it.driver.to_owned()),
        in_tree: source
            .as_ref()
            .map_or(Some(unserved_kind(spec)), |it| it.field),
        handle: source.map(|it| it.handle).unwrap_or_default(),
        claim: spec
            .claim_ref
            .as_ref()
            .filter(|_| !matches!(phase, Some("Released" | "Failed")))
            .and_then(|it| {
                Some(ClaimName {
                    namespace: it.namespace.clone()?,
                    name: it.name.clone()?,
                })
            }),
        single_node: modes.all(|it| it.starts_with("ReadWriteOnce")),
        affinity: terms.map(requirements).collect(),
    }
}

/// What to call a PV that no CSI driver serves.
fn unserved_kind(spec: &core::PersistentVolumeSpec) -> &'static str {
    let kinds = [
        ("hostPath", spec.host_path.is_some()),
        ("local", spec.local.is_some()),
        ("nfs", spec.nfs.is_some()),
        ("iscsi", spec.iscsi.is_some()),
    ];
    kinds.iter().find(|it| it.1).map_or("not csi", |it| it.0)
}

pub fn attachment(attachment: &storage::VolumeAttachment) -> AttachmentDetails {
    let (meta, status) = (&attachment.metadata, attachment.status.as_ref());
    let (stage, error) = match (&meta.deletion_timestamp, status) {
        (Some(_), _) => (
            AttachmentStage::Detaching,
            status.and_then(|it| it.detach_error.as_ref()),
        ),
        (None, Some(status)) if status.attached => (AttachmentStage::Attached, None),
        (None, _) => (
            AttachmentStage::Attaching,
            status.and_then(|it| it.attach_error.as_ref()),
        ),
    };
    AttachmentDetails {
        name: AttachmentName::new(&attachment.name_any()),
        driver: attachment.spec.attacher.clone(),
        node: NodeName::new(&attachment.spec.node_name),
        pv: translate::pv_of(attachment),
        node_id: annotations::text(meta, translate::NODE_ID).map(str::to_owned),
        recorded: annotations::decode::<AttachRecord>(meta, annotations::ATTACHED)
            .map(|it| it.volume),
        stage,
        since: meta
            .deletion_timestamp
            .as_ref()
            .or(meta.creation_timestamp.as_ref())
            .map(|it| it.0),
        error: error.and_then(|it| it.message.clone()),
    }
}

pub fn pod(pod: &core::Pod) -> PodDetails {
    let status = pod.status.as_ref();
    let mut conditions = status.iter().flat_map(|it| it.conditions.iter().flatten());
    let unplaced = conditions.find(|it| it.type_ == "PodScheduled" && it.status == "False");
    let containers = status
        .iter()
        .flat_map(|it| it.container_statuses.iter().flatten());
    let starts =
        containers.filter_map(|it| it.state.as_ref()?.running.as_ref()?.started_at.as_ref());
    PodDetails {
        pod: translate::pod(pod),
        node: pod
            .spec
            .as_ref()
            .and_then(|it| it.node_name.as_deref())
            .map(NodeName::new),
        pending: status
            .and_then(|it| it.phase.as_deref())
            .is_none_or(|it| it == "Pending"),
        created: pod.metadata.creation_timestamp.as_ref().map(|it| it.0),
        running_since: starts.map(|it| it.0).min(),
        unschedulable: unplaced.and_then(|it| it.message.clone()),
    }
}

pub fn restart_event(event: &core::Event) -> Option<RestartEvent> {
    Some(RestartEvent {
        pod: Uid::new(event.involved_object.uid.as_deref()?),
        namespace: event.involved_object.namespace.clone()?,
        volume: annotations::text(&event.metadata, annotations::VOLUME)?.to_owned(),
        message: event.message.clone()?,
        first: event.first_timestamp.as_ref()?.0,
        last: event.last_timestamp.as_ref()?.0,
    })
}
