//! Mounts volumes, starts and stops pods, and reports on them.

use std::collections::BTreeSet;

use jiff::Timestamp;
use k8s_openapi::{
    api::core::v1::{Node, Pod},
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::{
    ResourceExt,
    api::{DeleteParams, Patch, Preconditions},
};
use serde_json::json;

use super::{Kubelet, Mount};
use crate::{
    cluster::objects::{
        handle_of, ignore_missing, is_attached, is_deleting, is_pod_ready, node_of,
    },
    ec2::{AttachmentState, VolumeId},
};

impl Kubelet {
    /// Returns the volumes in use: those that are mounted, and those that a pod is waiting for.
    pub(super) async fn sync_pods(&self, node: &Node) -> kube::Result<BTreeSet<String>> {
        let mut pods = self.scope.pods.all();
        pods.retain(|pod| node_of(pod) == Some(&self.machine.name));
        let (ending, wanted): (Vec<_>, Vec<_>) = pods.iter().partition(|it| is_deleting(&***it));
        let is_wanted = |uid: &String| wanted.iter().any(|it| it.uid().as_ref() == Some(uid));
        self.machine.guest().pods.retain(|uid, _| is_wanted(uid));
        for pod in ending {
            self.finish_deletion(pod).await?;
        }

        let mut in_use = BTreeSet::new();
        for pod in wanted {
            let (volumes, blocks) = (self.volumes_of(pod), self.block_volumes_of(pod));
            let are_attached = blocks.iter().all(|it| is_listed_as_attached(node, it));
            let is_running = self.start(pod, volumes.as_deref().filter(|_| are_attached), node);
            in_use.extend(volumes.into_iter().flatten().map(|it| self.unique_name(it)));
            in_use.extend(blocks);
            self.report_pod(pod, is_running).await?;
        }
        in_use.extend(
            self.machine
                .mounts()
                .iter()
                .map(|it| self.unique_name(it.volume)),
        );
        let never_unmounted = self.machine.guest().never_unmounted.clone();
        in_use.extend(never_unmounted.into_iter().map(|it| self.unique_name(it)));
        Ok(in_use)
    }

    /// Those of the scenario's driver. `None` while a claim or its PersistentVolume is missing.
    fn volumes_of(&self, pod: &Pod) -> Option<Vec<VolumeId>> {
        let mut disks = Vec::new();
        let volumes = pod.spec.iter().flat_map(|spec| &spec.volumes).flatten();
        for source in volumes.filter_map(|volume| volume.persistent_volume_claim.as_ref()) {
            let claim = self.scope.claims.get(&source.claim_name)?;
            let name = claim.spec.as_ref()?.volume_name.as_ref()?;
            let volume = self.scope.volumes.get(name)?;
            let csi = volume.spec.as_ref()?.csi.as_ref();
            if csi.is_some_and(|it| it.driver == self.scope.driver_name) {
                disks.push(self.front.volume(handle_of(&volume)?)?);
            }
        }
        Some(disks)
    }

    /// Those of the second driver, as a Node's status names them.
    fn block_volumes_of(&self, pod: &Pod) -> Vec<String> {
        let volumes = pod.spec.iter().flat_map(|spec| &spec.volumes).flatten();
        let names = volumes.filter_map(|it| {
            let claim = self
                .scope
                .claims
                .get(&it.persistent_volume_claim.as_ref()?.claim_name)?;
            let volume = self
                .scope
                .volumes
                .get(claim.spec.as_ref()?.volume_name.as_ref()?)?;
            let csi = volume.spec.as_ref()?.csi.as_ref()?;
            (csi.driver == self.scope.block_driver)
                .then(|| format!("kubernetes.io/csi/{}^{}", csi.driver, csi.volume_handle))
        });
        names.collect()
    }

    /// Starts the pod if all its volumes can be mounted. Returns whether it runs.
    fn start(&self, pod: &Pod, volumes: Option<&[VolumeId]>, node: &Node) -> bool {
        let uid = pod.uid().expect("a stored pod");
        let mut guest = self.machine.guest();
        if guest.is_awake && !guest.pods.contains_key(&uid) {
            let mount_all = |all: &[_]| all.iter().map(|&it| self.mount(pod, it, node)).collect();
            if let Some(mounts) = volumes.and_then(mount_all) {
                guest.pods.insert(uid.clone(), mounts);
            }
        }
        guest.pods.contains_key(&uid)
    }

    fn mount(&self, pod: &Pod, volume: VolumeId, node: &Node) -> Option<Mount> {
        let (status, name) = (node.status.as_ref()?, self.unique_name(volume));
        let disk = self.machine.ec2.attachment(volume, self.machine.instance)?;
        let may_mount = status.volumes_in_use.as_ref()?.contains(&name)
            && is_listed_as_attached(node, &name)
            && self.has_attachment(volume)
            && disk.state == AttachmentState::Attached;
        may_mount.then_some(Mount {
            pod: pod.name_any(),
            pod_uid: pod.uid()?,
            volume,
            attached_at: disk.attached_at,
        })
    }

    /// The real kubelet reads the VolumeAttachment before it mounts, and refuses one in deletion.
    fn has_attachment(&self, volume: VolumeId) -> bool {
        let handle = self.front.handle(volume);
        self.scope.attachments.all().iter().any(|it| {
            let name = it.spec.source.persistent_volume_name.as_ref();
            let source = name.and_then(|name| self.scope.volumes.get(name));
            it.spec.node_name == self.machine.name
                && source.is_some_and(|it| handle_of(&it) == Some(&handle))
                && is_attached(it)
                && !is_deleting(&**it)
        })
    }

    /// Writes the pod's status if it differs from what `pod` shows.
    async fn report_pod(&self, pod: &Pod, is_running: bool) -> kube::Result<()> {
        let statuses = pod.status.iter().flat_map(|it| &it.container_statuses);
        let reported = statuses.flatten().next().map(|container| container.ready);
        if reported == Some(is_running) && is_pod_ready(pod) == is_running {
            return Ok(());
        }
        let now = Time(Timestamp::now());
        let (phase, ready, state) = if is_running {
            let running = json!({"running": {"startedAt": now}});
            ("Running", "True", running)
        } else {
            let waiting = json!({"waiting": {"reason": "ContainerCreating"}});
            ("Pending", "False", waiting)
        };
        let containers = pod.spec.iter().flat_map(|spec| &spec.containers);
        let containers: Vec<_> = containers
            .map(|container| {
                json!({
                    "name": container.name,
                    "image": container.image,
                    "imageID": "",
                    "ready": is_running,
                    "restartCount": 0,
                    "state": state,
                })
            })
            .collect();
        // The UID keeps the patch off a replacement with the same name.
        let patch = Patch::Merge(json!({
            "metadata": {"uid": pod.uid()},
            "status": {
                "phase": phase,
                "conditions": [
                    {"type": "PodScheduled", "status": "True"},
                    {"type": "Ready", "status": ready, "lastTransitionTime": now},
                ],
                "containerStatuses": containers,
            },
        }));
        let (pods, name) = (self.scope.local::<Pod>(), pod.name_any());
        ignore_missing(pods.patch_status(&name, &Default::default(), &patch).await)
    }

    async fn finish_deletion(&self, pod: &Pod) -> kube::Result<()> {
        let this_pod = Preconditions {
            uid: pod.uid(),
            resource_version: None,
        };
        let params = DeleteParams::default()
            .grace_period(0)
            .preconditions(this_pod);
        let pods = self.scope.local::<Pod>();
        ignore_missing(pods.delete(&pod.name_any(), &params).await)
    }
}

fn is_listed_as_attached(node: &Node, name: &str) -> bool {
    let attached = node.status.iter().flat_map(|it| &it.volumes_attached);
    attached.flatten().any(|it| it.name == name)
}
