//! Shorthand for reading and writing Kubernetes objects.

use std::fmt::Debug;

use k8s_openapi::api::{
    core::v1::{Node, PersistentVolume, Pod, Taint},
    storage::v1::VolumeAttachment,
};
use kube::{
    Api, Resource,
    api::{DeleteParams, Patch, PatchParams, PostParams},
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

/// Writes given as JSON, which is shorter than the generated types.
#[async_trait::async_trait]
pub trait JsonApi<K> {
    async fn add(&self, object: Value) -> kube::Result<K>;
    async fn merge(&self, name: &str, patch: Value) -> kube::Result<K>;
    async fn merge_status(&self, name: &str, status: Value) -> kube::Result<K>;
    /// Deletes with no grace period, though finalizers still hold. A missing object is no error.
    async fn remove(&self, name: &str) -> kube::Result<()>;

    /// `None` removes the annotation.
    async fn annotate(&self, name: &str, key: &str, value: Option<&str>) -> kube::Result<K> {
        let patch = json!({"metadata": {"annotations": {key: value}}});
        self.merge(name, patch).await
    }

    /// Deletes the object whatever finalizers it has.
    async fn purge(&self, name: &str) -> kube::Result<()> {
        self.remove(name).await?;
        let no_finalizers = json!({"metadata": {"finalizers": null}});
        ignore_missing(self.merge(name, no_finalizers).await)
    }
}

#[async_trait::async_trait]
impl<K> JsonApi<K> for Api<K>
where
    K: Resource + Clone + Serialize + DeserializeOwned + Debug + Send + Sync,
{
    async fn add(&self, object: Value) -> kube::Result<K> {
        let object = serde_json::from_value(object).expect("a well-formed object");
        self.create(&PostParams::default(), &object).await
    }

    async fn merge(&self, name: &str, patch: Value) -> kube::Result<K> {
        self.patch(name, &PatchParams::default(), &Patch::Merge(patch))
            .await
    }

    async fn merge_status(&self, name: &str, status: Value) -> kube::Result<K> {
        let patch = Patch::Merge(json!({"status": status}));
        self.patch_status(name, &PatchParams::default(), &patch)
            .await
    }

    async fn remove(&self, name: &str) -> kube::Result<()> {
        let at_once = DeleteParams::default().grace_period(0);
        ignore_missing(self.delete(name, &at_once).await)
    }
}

pub(super) fn ignore_missing<T>(result: kube::Result<T>) -> kube::Result<()> {
    match result {
        Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
        other => other.map(drop),
    }
}

pub fn is_deleting(object: &impl Resource) -> bool {
    object.meta().deletion_timestamp.is_some()
}

pub fn node_of(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}

pub fn is_pod_ready(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|it| &it.conditions).flatten();
    conditions.any(|it| it.type_ == "Ready" && it.status == "True")
}

pub fn is_node_ready(node: &Node) -> bool {
    let mut conditions = node.status.iter().flat_map(|it| &it.conditions).flatten();
    conditions.any(|it| it.type_ == "Ready" && it.status == "True")
}

pub fn taints(node: &Node) -> impl Iterator<Item = &Taint> {
    node.spec.iter().flat_map(|spec| &spec.taints).flatten()
}

pub fn is_attached(attachment: &VolumeAttachment) -> bool {
    attachment.status.as_ref().is_some_and(|it| it.attached)
}

pub(super) fn handle_of(volume: &PersistentVolume) -> Option<&str> {
    Some(&volume.spec.as_ref()?.csi.as_ref()?.volume_handle)
}
