//! Fields of Kubernetes' objects that lie under several optional parents.

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{
    ContainerStatus, Node, NodeCondition, PersistentVolumeClaim, PersistentVolumeSpec, Pod,
    PodCondition, Taint, Volume,
};
use k8s_openapi::api::storage::v1::{VolumeAttachment, VolumeError};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::core::ObjectMeta;

use crate::safety::{BootId, ClaimName, Version};

pub fn version(meta: &ObjectMeta) -> Version {
    Version::new(meta.resource_version.as_deref().unwrap_or_default())
}

pub fn created(meta: &ObjectMeta) -> Option<Timestamp> {
    Some(meta.creation_timestamp.as_ref()?.0)
}

pub fn deleted(meta: &ObjectMeta) -> Option<Timestamp> {
    Some(meta.deletion_timestamp.as_ref()?.0)
}

pub fn renewed(lease: &Lease) -> Option<Timestamp> {
    Some(lease.spec.as_ref()?.renew_time.as_ref()?.0)
}

pub fn provider_id(node: &Node) -> Option<&str> {
    node.spec.as_ref()?.provider_id.as_deref()
}

pub fn system_uuid(node: &Node) -> Option<&str> {
    let info = node.status.as_ref()?.node_info.as_ref()?;
    Some(info.system_uuid.as_str()).filter(|it| !it.is_empty())
}

pub fn boot(node: &Node) -> Option<BootId> {
    let info = node.status.as_ref()?.node_info.as_ref()?;
    (!info.boot_id.is_empty()).then(|| BootId::new(&info.boot_id))
}

pub fn ready_condition(node: &Node) -> Option<&NodeCondition> {
    let conditions = node.status.as_ref()?.conditions.as_ref()?;
    conditions.iter().find(|it| it.type_ == "Ready")
}

/// `None` if the kubelet has not said, or Kubernetes has set the condition to Unknown.
pub fn is_ready(node: &Node) -> Option<bool> {
    let ready = ready_condition(node)?;
    (ready.status != "Unknown").then(|| ready.status == "True")
}

pub fn taints(node: &Node) -> impl Iterator<Item = &Taint> {
    node.spec.iter().flat_map(|it| &it.taints).flatten()
}

pub fn volumes_attached(node: &Node) -> impl Iterator<Item = &String> {
    let attached = node.status.iter().flat_map(|it| &it.volumes_attached);
    attached.flatten().map(|it| &it.name)
}

pub fn volumes_in_use(node: &Node) -> impl Iterator<Item = &String> {
    let in_use = node.status.iter().flat_map(|it| &it.volumes_in_use);
    in_use.flatten()
}

pub fn claim(spec: &PersistentVolumeSpec) -> Option<ClaimName> {
    let claim = spec.claim_ref.as_ref()?;
    let (namespace, name) = claim.namespace.clone().zip(claim.name.clone())?;
    Some(ClaimName { namespace, name })
}

pub fn bound_volume(claim: &PersistentVolumeClaim) -> Option<&str> {
    let name = claim.spec.as_ref()?.volume_name.as_deref();
    name.filter(|it| !it.is_empty())
}

pub fn attach_error(attachment: &VolumeAttachment) -> Option<&VolumeError> {
    attachment.status.as_ref()?.attach_error.as_ref()
}

pub fn detach_error(attachment: &VolumeAttachment) -> Option<&VolumeError> {
    attachment.status.as_ref()?.detach_error.as_ref()
}

pub fn volumes(pod: &Pod) -> impl Iterator<Item = &Volume> {
    pod.spec.iter().flat_map(|it| &it.volumes).flatten()
}

pub fn controller(pod: &Pod) -> Option<&OwnerReference> {
    let mut owners = pod.metadata.owner_references.iter().flatten();
    owners.find(|it| it.controller == Some(true))
}

pub fn phase(pod: &Pod) -> Option<&str> {
    pod.status.as_ref()?.phase.as_deref()
}

pub fn conditions(pod: &Pod) -> impl Iterator<Item = &PodCondition> {
    pod.status.iter().flat_map(|it| &it.conditions).flatten()
}

/// Those of the init containers too, since a sidecar is one.
pub fn container_statuses(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    let lists = pod.status.iter();
    let lists = lists.flat_map(|it| [&it.container_statuses, &it.init_container_statuses]);
    lists.flatten().flatten()
}

pub fn running_since(container: &ContainerStatus) -> Option<Timestamp> {
    let running = container.state.as_ref()?.running.as_ref()?;
    Some(running.started_at.as_ref()?.0)
}
