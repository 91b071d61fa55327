//! Volumes that the cloud knows nothing of: those of a driver such as Ceph's, a file share, and a
//! local volume. No detach stops a machine from writing to one.

use std::collections::BTreeSet;
use std::time::Duration;

use super::settings::{FileShare, LocalVolume};
use super::world::{Sim, World, tell};
use crate::safety::{
    AccessMode, AttacherError, ClaimName, NodeName, PersistentVolume, Pod, PodStage, PvName, Uid,
    VolumeAttachment, VolumeId, VolumeKind,
};

/// The names of the claims, and of their PVs.
pub const SHARE: &str = "share";
pub const LOCAL: &str = "local";

/// A StatefulSet whose pod writes to the file share, and has nothing to attach.
pub struct SharePod {
    pub has_local_volume: bool,
    pub placed: Option<(NodeName, Pod)>,
}

/// The driver has nothing to do for either call, so only its own troubles delay its OK.
pub async fn call_driver(sim: &Sim, attachment: &VolumeAttachment) -> Result<(), AttacherError> {
    let (delay, fails) = {
        let world = &mut *sim.world();
        if !attachment.deleting && !world.store.registrations.contains_key(&attachment.node) {
            return Err(AttacherError::CouldNotCall);
        }
        if !attachment.has_finalizer {
            world.edit_attachment_quietly(&attachment.name, |it| it.has_finalizer = true);
        }
        match world.chance(world.odds.driver_trouble) {
            true => (world.seconds(0..20), world.rng.bool()),
            false => (Duration::ZERO, false),
        }
    };
    tokio::time::sleep(delay).await;
    match fails {
        true => Err(AttacherError::Failed),
        false => Ok(()),
    }
}

impl World {
    pub fn is_unsourced(&self, disk: usize) -> bool {
        self.settings.all_drivers.unsourced_driver && !self.disks[disk].root
    }

    /// The machine that has the disk attached, or that writes to it if the cloud attaches nothing.
    pub fn holder(&self, disk: usize) -> Option<usize> {
        match self.is_unsourced(disk) {
            true => (0..self.machines.len()).rfind(|it| self.writes(*it, disk)),
            false => self.disks[disk].hold.map(|it| it.machine),
        }
    }

    pub fn add_unattached_volumes(&mut self) {
        let all = self.settings.all_drivers;
        let pods = [
            all.share_pod.then_some(false),
            (all.local_volume == Some(LocalVolume::WithShare)).then_some(true),
        ];
        for has_local_volume in pods.into_iter().flatten() {
            self.store.share_pods.push(SharePod {
                has_local_volume,
                placed: None,
            });
        }
        let is_claimed = all.is_on && self.settings.file_share == Some(FileShare::Claimed);
        if is_claimed || !self.store.share_pods.is_empty() {
            self.add_unattached_volume(SHARE, VolumeKind::Unsourced, AccessMode::MultiNode);
        }
        if all.local_volume.is_some() {
            self.add_unattached_volume(LOCAL, VolumeKind::Local, AccessMode::SingleNode);
        }
    }

    fn add_unattached_volume(&mut self, name: &str, kind: VolumeKind, access: AccessMode) {
        let claim = ClaimName {
            namespace: String::new(),
            name: name.to_owned(),
        };
        let pv = PersistentVolume {
            name: PvName::new(name),
            version: self.store.version(),
            driver: None,
            kind,
            handle: String::new(),
            volume: VolumeId::new(name),
            access,
            claim: Some((claim, Uid::new(""))),
            is_released: false,
            storage_class: None,
            intent: None,
            late_detaches: Vec::new(),
        };
        self.store.unattached_volumes.push(pv);
    }

    /// One step of the kubelets and the scheduler.
    pub fn sync_share_pods(&mut self) {
        for machine in 0..self.machines.len() {
            let Some(node) = self.connected_node(machine) else {
                continue;
            };
            let mut running = BTreeSet::new();
            for it in &mut self.store.share_pods {
                (it.placed).take_if(|(on, pod)| *on == node && pod.stage == PodStage::Terminating);
                if let Some((_, pod)) = it.placed.as_mut().filter(|(on, _)| *on == node) {
                    pod.stage = PodStage::Running;
                    running.insert(pod.uid.clone());
                }
            }
            if self.machines[machine].share_pods != running {
                tell!(
                    self,
                    "kubelet   on i-{machine} runs the share's pods {running:?}"
                );
                self.machines[machine].share_pods = running;
            }
        }
        for index in 0..self.store.share_pods.len() {
            if self.store.share_pods[index].placed.is_none()
                && !self.store.down
                && let Some(node) = self.choose_node()
            {
                self.place_share_pod(index, node);
            }
        }
    }

    /// A pod with a local volume gets a new one wherever it is put.
    fn place_share_pod(&mut self, index: usize, node: NodeName) {
        let local = (self.store.share_pods[index].has_local_volume).then_some(LOCAL);
        let pod = Pod {
            namespace: String::new(),
            name: local.unwrap_or(SHARE).to_owned(),
            uid: Uid::new(&self.store.serial()),
            claims: local.into_iter().chain([SHARE]).map(String::from).collect(),
            has_inline_storage: false,
            owner: Some(Uid::new("owner")),
            running_since: None,
            is_crashing: false,
            is_daemon: false,
            means_to_stay: false,
            tolerates_not_ready: false,
            stage: PodStage::Waiting,
        };
        tell!(
            self,
            "k8s       the pod {pod} ({}) is put on {node}",
            pod.uid
        );
        self.store.share_pods[index].placed = Some((node, pod));
        self.reconcile_soon();
    }

    pub fn move_share_pods(&mut self) {
        let movable = (self.store.share_pods.iter_mut()).filter(|it| !it.has_local_volume);
        for (_, pod) in movable.flat_map(|it| &mut it.placed) {
            pod.stage = PodStage::Terminating;
        }
    }

    pub fn remove_share_pods(&mut self, is_meant: impl Fn(&NodeName, &Pod) -> bool) {
        for index in 0..self.store.share_pods.len() {
            let placed = &mut self.store.share_pods[index].placed;
            if let Some((_, pod)) = placed.take_if(|(on, pod)| is_meant(on, pod)) {
                tell!(self, "k8s       the pod {pod} is gone");
                self.reconcile_soon();
            }
        }
    }

    /// Whether the pod runs on the machine, and has a volume there that no detach takes from it.
    pub fn writes_unsourced(&self, machine: usize, pod: &Pod) -> bool {
        let it = &self.machines[machine];
        let has_share = pod.claims.iter().any(|it| it == SHARE);
        it.share_pods.contains(&pod.uid)
            || it.mounts.iter().any(|(disk, mount)| {
                mount.pod.as_ref() == Some(&pod.uid) && (has_share || self.is_unsourced(*disk))
            })
    }

    /// Kubernetes deletes the pods of a Node that is gone, and with no attachment we never see them.
    pub fn collect_orphaned_share_pods(&mut self) {
        let nodes = BTreeSet::from_iter(self.store.nodes.keys().cloned());
        self.remove_share_pods(|on, _| !nodes.contains(on));
    }
}
