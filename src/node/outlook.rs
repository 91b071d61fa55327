//! Gathers the evidence of whether a new pod would get a working mount on this node.

use super::affected::AffectedTarget;
use super::{MountManager, disks};
use crate::cluster::{NodePods, Outcome, PodClient};
use crate::driver;
use crate::safety::{
    Health, Medium, Mount, NewMountEvidence, NodeName, StagingEvidence, TargetStatus, Trial,
};

impl MountManager {
    /// `None` if the mount table cannot be read.
    pub(super) async fn new_mount_evidence(
        &self,
        target: &AffectedTarget,
        (client, pods, node): (&PodClient, &NodePods, &NodeName),
    ) -> Outcome<Option<NewMountEvidence>> {
        let (volume, driver, kubelet) =
            (&target.volume, &self.journal.driver, &self.context.kubelet);
        let Ok(table) = self.context.mounts.read() else {
            return Ok(None);
        };
        let stage = self.journal.entry(volume).stage;
        let staging =
            (stage.as_ref()).map_or_else(|| kubelet.staging(driver, volume), |it| it.path.clone());
        let (staged, own) = (table.at_or_beneath(&staging), table.top(&target.path));
        let is_staged = staged.is_some() || stage.as_ref().is_some_and(|it| it.medium.is_some());
        // A driver that mends its own staging mounts does so for a new pod too.
        let is_staged = is_staged && self.self_repair.is_none_or(|it| it.trusts_staging);
        let is_repaired = !matches!(target.status, TargetStatus::Broken { .. });
        let has_working_mount = match if is_staged && !is_repaired {
            staged
        } else {
            own
        } {
            Some(mount) => self.works(mount).await,
            None => false,
        };
        let disk = match own.filter(|it| it.medium == Medium::Local) {
            Some(mount) => Some(disks::state(driver, volume, mount.device).await),
            None => None,
        };
        let mut staging = None;
        if let Some(owner) = kubelet
            .pod_volume(&target.path)
            .filter(|_| is_staged && !has_working_mount)
        {
            let mut other_pods = Vec::new();
            let all = table
                .beneath(&kubelet.pods())
                .filter_map(|it| kubelet.pod_volume(&it.path))
                .collect::<Vec<_>>();
            for other in all
                .iter()
                .filter(|it| it.name == owner.name && it.pod != owner.pod)
            {
                other_pods.extend(client.of(pods, &other.pod, &other.name).await?);
            }
            let is_saved = stage.is_some_and(|it| it.request.is_some());
            let has_request = self.self_repair.is_none()
                && (is_saved || !client.has_stage_secret(&owner.name).await?);
            staging = Some(StagingEvidence {
                has_request,
                other_pods,
            });
        }
        Ok(Some(NewMountEvidence {
            driver_answers: driver::readiness(&self.context.driver).await.is_ok(),
            has_working_mount,
            disk,
            staging,
            trial: Trial {
                driver: driver.clone(),
                node: node.clone(),
            },
        }))
    }

    async fn works(&self, mount: &Mount) -> bool {
        let health = match mount.medium {
            Medium::Remote => Some(self.prober.check_until_hung(mount, || false).await),
            // We hold no lock, and a probe of a disk could make the driver's unmount fail.
            Medium::Local => self.prober.health(mount),
        };
        matches!(health, Some(Health::Healthy | Health::Forbidden))
    }
}
