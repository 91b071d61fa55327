//! The controller's writes, apart from Events.

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::storage::v1 as storage;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::{DeleteParams, EvictParams, PostParams, Preconditions};
use serde_json::{Value, json};

use super::annotations::{
    self, ATTACHED, BROKEN_PODS, DETACHING, FENCED, FORCED, FOREIGN_TAINTS, LATE_DETACHES,
    LateDetaches, MACHINE, MACHINE_WAITS, MODE, MachineRecord, NUDGED, RELEASED, Released,
    TAINT_KEY, TAINT_VALUE, WAITS, WRONG_PROVIDER_ID, set, store,
};
use super::fault::call;
use super::translate::{finalizer, is_our_taint};
use super::{Access, Kube, fields};
use crate::cluster::{Annotation, LEASE_LIFE, Outcome};
use crate::runtime::Runtime;
use crate::safety::{Change, ClusterFault, Node, Permit, Pod, Release, Uid, Version, VolumeId};

impl Kube {
    pub(super) async fn write_annotation(&self, entry: Annotation) -> Outcome<()> {
        let nodes = self.access.all::<core::Node>();
        let volumes = self.access.all::<core::PersistentVolume>();
        let attachments = self.access.all::<storage::VolumeAttachment>();
        let leases = self.access.within::<Lease>(&self.lease.namespace);
        let written = match entry {
            Annotation::DetachIntent(pv, version, intent) => {
                let patch = store(Some(&version), DETACHING, intent);
                volumes.patch(pv.as_str(), patch).await
            }
            Annotation::LateDetaches(pv, version, detaches) => {
                let value = (!detaches.is_empty()).then_some(LateDetaches { detaches });
                let patch = store(Some(&version), LATE_DETACHES, value);
                volumes.patch(pv.as_str(), patch).await
            }
            Annotation::Forced(pv, stamp) => {
                let patch = store(None, FORCED, Some(stamp));
                volumes.patch(pv.as_str(), patch).await
            }
            Annotation::Attached(attachment, record) => {
                let version = Some(&attachment.version);
                let platform = self.translator.coverage.platform_name().to_owned();
                let patch = match attachment.has_volume_source {
                    true => store(version, ATTACHED, Some(record)),
                    false => store(version, MACHINE, Some(MachineRecord { platform, record })),
                };
                attachments.patch(attachment.name.as_str(), patch).await
            }
            Annotation::Waits(attachment, waits) => {
                let key = match attachment.has_volume_source {
                    true => WAITS,
                    false => MACHINE_WAITS,
                };
                let patch = store(Some(&attachment.version), key, Some(waits));
                attachments.patch(attachment.name.as_str(), patch).await
            }
            Annotation::NoMachine(attachment) => {
                let patch = set(Some(&attachment.version), MACHINE, None);
                attachments.patch(attachment.name.as_str(), patch).await
            }
            Annotation::BrokenPods(attachment, record) => {
                let patch = store(Some(&attachment.version), BROKEN_PODS, record);
                attachments.patch(attachment.name.as_str(), patch).await
            }
            Annotation::Nudge(name) => {
                let patch = set(None, NUDGED, Some(&self.runtime.now().wall.to_string()));
                attachments.patch(name.as_str(), patch).await
            }
            Annotation::Tainted(node, record) => {
                let patch = store(None, FOREIGN_TAINTS, record);
                nodes.patch(node.as_str(), patch).await
            }
            Annotation::WrongProviderId(node, stamp) => {
                let patch = store(None, WRONG_PROVIDER_ID, Some(stamp));
                nodes.patch(node.as_str(), patch).await
            }
            Annotation::Fenced(version, stamp) => {
                let patch = store(Some(&version), FENCED, stamp);
                leases.patch(&self.lease.name, patch).await
            }
            Annotation::Lead {
                version,
                holder,
                standalone,
                forgets_pause,
            } => {
                let mode = match standalone {
                    true => annotations::STANDALONE,
                    false => annotations::SIDECAR,
                };
                let mut lease = set(version.as_ref(), MODE, Some(mode));
                if forgets_pause {
                    lease["metadata"]["annotations"][annotations::PAUSED_BY] = Value::Null;
                }
                lease["metadata"]["name"] = self.lease.name.as_str().into();
                lease["spec"] = json!({
                    "holderIdentity": holder,
                    "leaseDurationSeconds": LEASE_LIFE.as_secs(),
                    "renewTime": MicroTime(self.runtime.now().wall),
                });
                if version.is_none() {
                    let lease = serde_json::from_value(lease)
                        .map_err(|error| ClusterFault::Failed(error.to_string()))?;
                    return leases.create(&lease).await.map(drop);
                }
                leases.patch(&self.lease.name, lease).await
            }
        };
        written.map(drop)
    }

    /// A change that takes two requests checks its permit again before the second.
    pub(super) async fn write_change(&self, permit: &Permit<Change>) -> Outcome<()> {
        unexpired(&self.runtime, permit)?;
        let attachments = self.access.all::<storage::VolumeAttachment>();
        match permit.action() {
            Change::Taint(node, release) => self.set_taint(node, Some(release), permit).await,
            Change::Untaint(node) => self.set_taint(node, None, permit).await,
            Change::MarkUnmounted(node, volumes) => {
                self.mark_unmounted(node, volumes, permit).await
            }
            Change::DeletePod(pod) => {
                let pods = self.access.within::<core::Pod>(&pod.namespace);
                let at_once = only(&pod.uid, None).grace_period(0);
                pods.delete(&pod.name, at_once).await
            }
            Change::EvictPod(pod) => evict(&self.access, pod, PostParams::default()).await,
            Change::DeleteAttachment(it) => {
                let unchanged = only(&it.uid, Some(&it.version));
                attachments.delete(it.name.as_str(), unchanged).await
            }
            // Two writes, since the status cannot be changed together with the annotations.
            Change::MarkDetached(it, broken_pods) => {
                let mut records = set(Some(&it.version), ATTACHED, None);
                if let Some(text) = broken_pods.as_ref().and_then(annotations::encode) {
                    records["metadata"]["annotations"][BROKEN_PODS] = text.into();
                }
                let version = attachments.patch(it.name.as_str(), records).await?;
                let metadata = json!({ "resourceVersion": version });
                let patch = json!({ "metadata": metadata, "status": { "attached": false } });
                unexpired(&self.runtime, permit)?;
                attachments.patch_status(it.name.as_str(), patch).await
            }
            Change::DropFinalizer(it) => {
                let current = attachments.get_metadata(it.name.as_str()).await?;
                let current = current.ok_or(ClusterFault::Conflict)?;
                let mut finalizers = current.finalizers.unwrap_or_default();
                finalizers.retain(|name| *name != finalizer(it.driver.as_str()));
                let metadata = json!({ "resourceVersion": it.version, "finalizers": finalizers });
                let patch = json!({ "metadata": metadata });
                unexpired(&self.runtime, permit)?;
                attachments.patch(it.name.as_str(), patch).await.map(drop)
            }
        }
    }

    /// Our own taint has just changed the Node's version, so its boot tells whether it is as judged.
    async fn mark_unmounted(
        &self,
        node: &Node,
        volumes: &[VolumeId],
        permit: &Permit<Change>,
    ) -> Outcome<()> {
        let nodes = self.access.all::<core::Node>();
        let current = nodes.get(node.name.as_str()).await?;
        let is_same = |it: &core::Node| {
            let now = self.translator.node(it);
            (now.created, &now.boot) == (node.created, &node.boot)
        };
        let current = current.filter(is_same).ok_or(ClusterFault::Conflict)?;
        let stays = |entry: &&String| {
            (self.translator.listed_volume(entry)).is_none_or(|it| !volumes.contains(&it))
        };
        let patch = json!({
            "metadata": { "resourceVersion": current.metadata.resource_version },
            "status": { "volumesInUse": Vec::from_iter(fields::volumes_in_use(&current).filter(stays)) },
        });
        unexpired(&self.runtime, permit)?;
        nodes.patch_status(node.name.as_str(), patch).await
    }

    /// A driver's own controller removes only a taint that has its name, and `release` counts on it to.
    fn taint_owner(&self, release: &Release) -> String {
        let cache = self.view.read();
        let mut attachments = (release.attachments.iter()).filter_map(|it| cache.attachment(it));
        match attachments.find(|it| it.has_volume_source) {
            Some(it) => it.driver.as_str().to_owned(),
            None => self.translator.coverage.name(),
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
        let current = nodes.get(node.name.as_str()).await?;
        let current = current.ok_or(ClusterFault::Conflict)?;
        let mut taints = Vec::from_iter(fields::taints(&current).cloned());
        taints.retain(|it| !is_our_taint(it));
        // Not NoExecute: that evicts by name, and so can hit a StatefulSet's replacement pod.
        taints.extend(release.map(|_| core::Taint {
            key: TAINT_KEY.to_owned(),
            value: Some(TAINT_VALUE.to_owned()),
            effect: "NoSchedule".to_owned(),
            time_added: None,
        }));
        let released = release.cloned().map(|release| Released {
            driver: self.taint_owner(&release),
            release,
        });
        let mut patch = store(Some(&node.version), RELEASED, released);
        patch["spec"] = json!({ "taints": taints });
        unexpired(&self.runtime, permit)?;
        nodes.patch(node.name.as_str(), patch).await.map(drop)
    }
}

pub fn unexpired<A>(runtime: &Runtime, permit: &Permit<A>) -> Outcome<()> {
    let expired = || ClusterFault::Failed("its evidence had grown too old".to_owned());
    match runtime.now().reached(permit.expires()) {
        true => Err(expired()),
        false => Ok(()),
    }
}

pub async fn evict(access: &Access, pod: &Pod, post_options: PostParams) -> Outcome<()> {
    let params = EvictParams {
        delete_options: Some(only(&pod.uid, None)),
        post_options,
    };
    let pods = access.within::<core::Pod>(&pod.namespace);
    call(pods.0.evict(&pod.name, &params)).await.map(drop)
}

/// Keeps a deletion from hitting a later object of the same name.
fn only(uid: &Uid, version: Option<&Version>) -> DeleteParams {
    DeleteParams::default().preconditions(Preconditions {
        uid: Some(uid.as_str().to_owned()),
        resource_version: version.map(|it| it.as_str().to_owned()),
    })
}
