//! The controller's writes, apart from Events.

use std::fmt::Debug;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::storage::v1 as storage;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::Api;
use kube::api::{DeleteParams, EvictParams, Patch, PatchParams, PostParams, Preconditions};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::annotations::{self, LateDetaches, Released, TAINT_KEY, TAINT_VALUE, encode};
use super::fault::call;
use super::translate::is_our_taint;
use super::{Access, Kube};
use crate::cluster::election::LEASE_LIFE;
use crate::cluster::{Entry, Outcome};
use crate::runtime::Runtime;
use crate::safety::{
    Change, ClusterFault, Node, Permit, Pod, Release, Uid, Version, VolumeAttachment,
};

impl Kube {
    pub(super) async fn write_entry(&self, entry: Entry) -> Outcome<()> {
        let volumes = self.access.all::<core::PersistentVolume>();
        let attachments = self.access.all::<storage::VolumeAttachment>();
        match entry {
            Entry::DetachIntent(pv, version, intent) => {
                let intent = intent.as_ref().and_then(encode);
                merge(
                    &volumes,
                    pv.as_str(),
                    annotate(Some(&version), annotations::DETACHING, intent),
                )
                .await
            }
            Entry::LateDetaches(pv, version, detaches) => {
                let value = (!detaches.is_empty()).then_some(LateDetaches { detaches });
                let value = value.as_ref().and_then(encode);
                let patch = annotate(Some(&version), annotations::LATE_DETACHES, value);
                merge(&volumes, pv.as_str(), patch).await
            }
            Entry::Waits(attachment, waits) => {
                let patch = annotate(
                    Some(&attachment.version),
                    annotations::WAITS,
                    encode(&waits),
                );
                merge(&attachments, attachment.name.as_str(), patch).await
            }
            Entry::Tainted(node, record) => {
                let patch = annotate(
                    None,
                    annotations::FOREIGN_TAINTS,
                    record.as_ref().and_then(encode),
                );
                merge(&self.access.all::<core::Node>(), node.as_str(), patch).await
            }
            Entry::Forced(pv, stamp) => {
                merge(
                    &volumes,
                    pv.as_str(),
                    annotate(None, annotations::FORCED, encode(&stamp)),
                )
                .await
            }
            Entry::Attached(attachment, record) => {
                let patch = annotate(
                    Some(&attachment.version),
                    annotations::ATTACHED,
                    encode(&record),
                );
                merge(&attachments, attachment.name.as_str(), patch).await
            }
            Entry::Nudge(name) => {
                let now = self.runtime.now().wall.to_string();
                merge(
                    &attachments,
                    name.as_str(),
                    annotate(None, annotations::NUDGED, Some(now)),
                )
                .await
            }
            Entry::Lead {
                version,
                holder,
                standalone,
            } => self.lead(version, holder, standalone).await,
            Entry::Fenced(version, stamp) => {
                let patch = annotate(
                    Some(&version),
                    annotations::FENCED,
                    stamp.as_ref().and_then(encode),
                );
                merge(
                    &self.access.within::<Lease>(&self.lease.namespace),
                    &self.lease.name,
                    patch,
                )
                .await
            }
        }
    }

    async fn lead(
        &self,
        version: Option<Version>,
        holder: Option<String>,
        standalone: bool,
    ) -> Outcome<()> {
        let mode = if standalone {
            annotations::STANDALONE
        } else {
            annotations::SIDECAR
        };
        let mut lease = annotate(version.as_ref(), annotations::MODE, Some(mode.to_owned()));
        lease["metadata"]["name"] = self.lease.name.as_str().into();
        lease["spec"] = json!({
            "holderIdentity": holder,
            "leaseDurationSeconds": LEASE_LIFE.as_secs(),
            "renewTime": MicroTime(self.runtime.now().wall),
        });
        let leases = self.access.within::<Lease>(&self.lease.namespace);
        if version.is_some() {
            return merge(&leases, &self.lease.name, lease).await;
        }
        let lease = serde_json::from_value(lease)
            .map_err(|error| ClusterFault::Failed(error.to_string()))?;
        call(leases.create(&PostParams::default(), &lease))
            .await
            .map(drop)
    }

    pub(super) async fn write_change(&self, permit: &Permit<Change>) -> Outcome<()> {
        unexpired(&self.runtime, permit)?;
        let attachments = self.access.all::<storage::VolumeAttachment>();
        match permit.action() {
            Change::Taint(node, release) => self.set_taint(node, Some(release), permit).await,
            Change::Untaint(node) => self.set_taint(node, None, permit).await,
            Change::DeletePod(pod) => {
                let pods = self.access.within::<core::Pod>(&pod.namespace);
                call(pods.delete(&pod.name, &only(&pod.uid, None).grace_period(0)))
                    .await
                    .map(drop)
            }
            Change::EvictPod(pod) => evict(&self.access, pod).await,
            Change::DeleteAttachment(it) => {
                call(attachments.delete(it.name.as_str(), &only(&it.uid, Some(&it.version))))
                    .await
                    .map(drop)
            }
            Change::MarkDetached(it) => self.mark_detached(it, permit).await,
            Change::DropFinalizer(it) => self.drop_finalizer(it, permit).await,
        }
    }

    /// A patch replaces the whole list of taints, so it holds only for the version that was judged.
    async fn set_taint(
        &self,
        node: &Node,
        release: Option<&Release>,
        permit: &Permit<Change>,
    ) -> Outcome<()> {
        let nodes = self.access.all::<core::Node>();
        let current = call(nodes.get(node.name.as_str())).await?;
        let mut taints = current.spec.and_then(|it| it.taints).unwrap_or_default();
        taints.retain(|it| !is_our_taint(it));
        // Not NoExecute: that evicts by name, and so can hit a StatefulSet's replacement pod.
        taints.extend(release.map(|_| core::Taint {
            key: TAINT_KEY.to_owned(),
            value: Some(TAINT_VALUE.to_owned()),
            effect: "NoSchedule".to_owned(),
            time_added: None,
        }));
        let released = release.cloned().map(|release| Released {
            driver: self.translator.driver.clone(),
            release,
        });
        let mut patch = annotate(
            Some(&node.version),
            annotations::RELEASED,
            released.as_ref().and_then(encode),
        );
        patch["spec"] = json!({ "taints": taints });
        unexpired(&self.runtime, permit)?;
        merge(&nodes, node.name.as_str(), patch).await
    }

    /// Two writes, since the status cannot be changed together with the annotations.
    async fn mark_detached(
        &self,
        attachment: &VolumeAttachment,
        permit: &Permit<Change>,
    ) -> Outcome<()> {
        let (attachments, name) = (
            self.access.all::<storage::VolumeAttachment>(),
            attachment.name.as_str(),
        );
        let (params, forget) = (
            as_us(),
            annotate(Some(&attachment.version), annotations::ATTACHED, None),
        );
        let version = call(attachments.patch(name, &params, &Patch::Merge(forget)))
            .await?
            .metadata
            .resource_version;
        let patch =
            json!({ "metadata": { "resourceVersion": version }, "status": { "attached": false } });
        unexpired(&self.runtime, permit)?;
        call(attachments.patch_status(name, &params, &Patch::Merge(patch)))
            .await
            .map(drop)
    }

    async fn drop_finalizer(
        &self,
        attachment: &VolumeAttachment,
        permit: &Permit<Change>,
    ) -> Outcome<()> {
        let attachments = self.access.all::<storage::VolumeAttachment>();
        let current = call(attachments.get_metadata(attachment.name.as_str())).await?;
        let mut finalizers = current.metadata.finalizers.unwrap_or_default();
        finalizers.retain(|it| *it != self.translator.finalizer());
        let patch = json!({ "metadata": { "resourceVersion": attachment.version, "finalizers": finalizers } });
        unexpired(&self.runtime, permit)?;
        merge(&attachments, attachment.name.as_str(), patch).await
    }
}

pub(super) fn unexpired<A>(runtime: &Runtime, permit: &Permit<A>) -> Outcome<()> {
    match runtime.now().reached(permit.expires()) {
        true => Err(ClusterFault::Failed(
            "its evidence had grown too old".to_owned(),
        )),
        false => Ok(()),
    }
}

/// A merge patch that sets one annotation, or with `None` removes it.
pub fn annotate(version: Option<&Version>, key: &str, value: Option<String>) -> Value {
    let mut patch = json!({ "metadata": { "annotations": { key: value } } });
    if let Some(version) = version {
        patch["metadata"]["resourceVersion"] = version.as_str().into();
    }
    patch
}

pub async fn merge<K: Clone + Debug + DeserializeOwned>(
    api: &Api<K>,
    name: &str,
    patch: Value,
) -> Outcome<()> {
    call(api.patch(name, &as_us(), &Patch::Merge(patch)))
        .await
        .map(drop)
}

fn as_us() -> PatchParams {
    PatchParams {
        field_manager: Some("csi-unstick".to_owned()),
        ..PatchParams::default()
    }
}

pub(super) async fn evict(access: &Access, pod: &Pod) -> Outcome<()> {
    let params = EvictParams {
        delete_options: Some(only(&pod.uid, None)),
        ..EvictParams::default()
    };
    let pods = access.within::<core::Pod>(&pod.namespace);
    call(pods.evict(&pod.name, &params)).await.map(drop)
}

fn only(uid: &Uid, version: Option<&Version>) -> DeleteParams {
    DeleteParams::default().preconditions(Preconditions {
        uid: Some(uid.as_str().to_owned()),
        resource_version: version.map(|it| it.as_str().to_owned()),
    })
}
