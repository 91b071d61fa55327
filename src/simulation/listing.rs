//! The simulated cluster as `status` lists it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::world::World;
use crate::cluster::{
    AttachmentDetails, AttachmentStage, NodeDetails, PodDetails, Registration, ReleasedClaim,
    Snapshot, VolumeDetails,
};
use crate::runtime;
use crate::safety::{
    AccessMode, Node, NodeName, PersistentVolume, Pod, PodStage, VolumeAttachment, VolumeId,
    VolumeKind,
};

pub const DRIVER: &str = "disks";

fn listed_as(volume: &VolumeId) -> String {
    format!("kubernetes.io/csi/{DRIVER}^{volume}")
}

impl World {
    pub fn snapshot(&self) -> Snapshot {
        let store = &self.store;
        let nodes =
            (store.nodes.iter()).map(|(name, it)| (name.clone(), Arc::new(self.node_details(it))));
        let volumes = store.volumes.iter().chain(&store.unattached_volumes);
        Snapshot {
            nodes: nodes.collect(),
            volumes: BTreeMap::from_iter(
                volumes.map(|it| (it.name.clone(), Arc::new(self.volume_details(it)))),
            ),
            attachments: Vec::from_iter(store.attachments.values().map(attachment).map(Arc::new)),
            attachless: Some(BTreeSet::new()),
            unread: Vec::new(),
        }
    }

    fn node_details(&self, node: &Node) -> NodeDetails {
        let registration = self
            .store
            .registrations
            .get(&node.name)
            .map(|it| Registration {
                node_id: it.to_string(),
                slots: None,
            });
        let driver = DRIVER.to_owned();
        NodeDetails {
            ready: node.ready.then_some(true),
            heartbeat: self.store.leases.get(&node.name).copied(),
            boot: node.boot.clone(),
            has_our_taint: node.tainted_by_us,
            drivers: BTreeMap::from_iter(registration.map(|it| (driver.clone(), it))),
            released_after: node.release.as_ref().and_then(|it| it.heartbeat),
            released_for: Some(driver),
            attached: node.attached.iter().map(listed_as).collect(),
            in_use: node.in_use.iter().map(listed_as).collect(),
            ..NodeDetails::default()
        }
    }

    fn volume_details(&self, pv: &PersistentVolume) -> VolumeDetails {
        let claim = pv.claim.as_ref().map(|it| it.0.clone());
        let released = claim.clone().filter(|_| pv.is_released).map(|claim| {
            let abandoned = self.store.abandoned[&self.disk_of(&pv.volume)];
            let since = Some(self.wall() - (runtime::instant() - abandoned));
            ReleasedClaim { claim, since }
        });
        VolumeDetails {
            driver: pv.driver.as_ref().map(|it| it.as_str().to_owned()),
            handle: pv.handle.clone(),
            listed_as: pv.driver.as_ref().map(|_| listed_as(&pv.volume)),
            claim: claim.filter(|_| !pv.is_released),
            released,
            single_node: pv.access == AccessMode::SingleNode,
            is_local: pv.kind == VolumeKind::Local,
            ..VolumeDetails::default()
        }
    }

    pub fn pod_details(&self, (node, pod): &(NodeName, Pod)) -> PodDetails {
        let life = &self.on_call.pods[&pod.uid];
        let is_waiting = pod.stage == PodStage::Waiting;
        PodDetails {
            pod: pod.clone(),
            node: Some(node.clone()),
            pending: is_waiting && !life.has_run,
            awaits_mounts: is_waiting.then_some(life.created),
            since: Some(life.created),
            ended_at: None,
            workload: None,
            running_since: pod.running_since,
            unschedulable: None,
        }
    }
}

fn attachment(it: &VolumeAttachment) -> AttachmentDetails {
    let (stage, error) = match (it.deleting, it.attached) {
        (true, _) => (AttachmentStage::Detaching, it.detach_error),
        (false, true) => (AttachmentStage::Attached, None),
        (false, false) => (AttachmentStage::Attaching, it.attach_error),
    };
    AttachmentDetails {
        name: it.name.clone(),
        driver: DRIVER.to_owned(),
        node: it.node.clone(),
        pv: it.pv.clone(),
        node_id: it.published_to.id().map(ToString::to_string),
        recorded: it.record.as_ref().map(|it| it.volume.clone()),
        recorded_machine: it.record.as_ref().map(|it| it.instance.clone()),
        broken_pods: it.broken_pods.as_deref().cloned(),
        platform: None,
        stage,
        since: it.deleted_at.or(it.created),
        error: error.map(|it| format!("{it:?}")),
    }
}
