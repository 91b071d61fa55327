//! Gathers the evidence of whether a new pod would get a working mount on this node.

use super::affected::AffectedTarget;
use super::table::MountTable;
use super::{MountManager, disks};
use crate::cluster::{NodePods, Outcome, PodClient};
use crate::safety::{
    Device, DiskState, Health, Medium, Mount, NewMountEvidence, NodeName, StagingEvidence,
    TargetStatus, VolumeId,
};
use crate::{csi, driver};

impl MountManager {
    pub(super) async fn new_mount_evidence(
        &self,
        target: &AffectedTarget,
        table: &MountTable,
        (client, pods, node): (&PodClient, &NodePods, &NodeName),
    ) -> Outcome<NewMountEvidence> {
        let (volume, driver, kubelet) =
            (&target.volume, &self.journal.driver, &self.context.kubelet);
        let stage = self.journal.entry(volume).stage;
        let staging =
            (stage.as_ref()).map_or_else(|| kubelet.staging(driver, volume), |it| it.path.clone());
        let (staged, own) = (table.at_or_beneath(&staging), table.top(&target.path));
        let is_staged = staged.is_some() || stage.as_ref().is_some_and(|it| it.medium.is_some());
        // A driver that mends its own staging mounts does so for a new pod too.
        let is_staged = is_staged && self.self_repair.is_none_or(|it| it.trusts_staging);
        let is_broken = matches!(target.status, TargetStatus::Broken { .. });
        let has_working_mount = self
            .works(if is_staged && is_broken { staged } else { own })
            .await;

        let request = stage.and_then(|it| it.request);
        let mut disk = None;
        if let Some(mount) = own.filter(|it| it.medium == Medium::Local) {
            let names_no_slot =
                (request.as_ref()).is_some_and(|it| csi::publish_context(&it.0).is_empty());
            disk = Some(
                self.disk_state(volume, Some(mount.device))
                    .await
                    .trusting(names_no_slot),
            );
        }
        let mut staging = None;
        if let Some(owner) = kubelet
            .pod_volume(&target.path)
            .filter(|_| is_staged && !has_working_mount)
        {
            let all = Vec::from_iter(
                table
                    .beneath(&kubelet.pods())
                    .filter_map(|it| kubelet.pod_volume(&it.path)),
            );
            let mut other_pods = Vec::new();
            for other in all
                .iter()
                .filter(|it| it.name == owner.name && it.pod != owner.pod)
            {
                other_pods.extend(client.of(pods, &other.pod, &other.name).await?);
            }
            let has_request = self.self_repair.is_none()
                && (request.is_some() || !client.has_stage_secret(&owner.name).await?);
            staging = Some(StagingEvidence {
                has_request,
                other_pods,
            });
        }
        Ok(NewMountEvidence {
            driver: driver.clone(),
            node: node.clone(),
            driver_answers: driver::readiness(&self.context.driver).await.is_ok(),
            has_working_mount,
            disk,
            staging,
        })
    }

    /// `device`: the one that the volume's dead mount is of. The disk may have returned as another.
    pub(super) async fn disk_state(&self, volume: &VolumeId, device: Option<Device>) -> DiskState {
        let by_serial = disks::evidence(&self.journal.driver, volume)
            .await
            .map(|it| it.state());
        if let Some(state) = by_serial.filter(|it| *it != DiskState::Unknown) {
            return state;
        }
        if let Some(device) = device.filter(|it| !disks::is_gone(*it)) {
            return disks::state_of(device).await;
        }
        let uuid = self
            .journal
            .entry(volume)
            .stage
            .and_then(|it| it.file_system);
        match uuid.zip(self.context.mounts.read().ok()) {
            Some((uuid, table)) if disks::has_unmounted(&uuid, &table).await => DiskState::Readable,
            _ => DiskState::Unknown,
        }
    }

    async fn works(&self, mount: Option<&Mount>) -> bool {
        let health = match mount {
            Some(it) if it.medium == Medium::Remote => {
                Some(self.prober.check_until_hung(it, || false).await)
            }
            // We hold no lock, and a probe of a disk could make the driver's unmount fail.
            disk => disk.and_then(|it| self.prober.health(it)),
        };
        matches!(health, Some(Health::Healthy | Health::Forbidden))
    }
}
