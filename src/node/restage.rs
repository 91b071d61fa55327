//! The NodeStage that kubelet leaves out when a new pod arrives before the old one has gone.

use std::path::Path;

use prost::Message;

use super::disks;
use super::entry::{SavedRequest, Stage};
use super::volume::LockedVolume;
use crate::csi;
use crate::safety::{DiskFault, Medium, RepairError, RepairResult, decide_disk_restage};

impl LockedVolume<'_> {
    /// Refuses a NodeStage for a device that is another volume's, or that cannot be read.
    pub async fn check_disk(&self, stage: &[u8]) -> RepairResult<()> {
        let Some(evidence) = disks::evidence(&self.manager.journal.driver, &self.id).await else {
            return Ok(());
        };
        let named = csi::device_path(stage).and_then(|it| disks::named_by(Path::new(&it)));
        Ok(evidence.check_stage(named.as_deref())?)
    }

    /// For the NodePublish `publish` of a pod that has no mount at `target` yet. A broken FUSE or
    /// network mount only gets the request that its repair needs. A disk is staged again here.
    pub async fn prepare_staging(
        &self,
        staging: &Path,
        target: &Path,
        publish: &[u8],
    ) -> RepairResult<()> {
        let stage = self.entry().stage.filter(|it| it.path == staging);
        let mount = self.table()?.at_or_beneath(staging).cloned();
        let medium = mount.as_ref().map(|it| it.medium);
        // With no medium on record, the driver mounts its disk beneath the path.
        let Some(medium) = medium.or_else(|| {
            let stage = stage.as_ref()?;
            stage.medium.or(stage.under_repair.then_some(Medium::Local))
        }) else {
            return Ok(());
        };
        let mut request = stage.as_ref().and_then(|it| it.request.clone());
        if medium == Medium::Remote && request.is_some() {
            return Ok(());
        }
        let state = self
            .observe(mount.as_ref().map_or(staging, |it| &it.path))
            .await?;
        let is_broken = state.top().is_none() || state.dead_top().is_some();
        if is_broken && request.is_none() {
            request = self.derive_stage(staging, target, publish).await?;
        }
        if medium == Medium::Remote {
            return Ok(());
        }
        let (table, entry) = (self.table()?, self.entry());
        let mut binds = table.all().filter(|it| !it.path.starts_with(staging));
        let is_bound = binds.any(|it| state.top().is_some_and(|top| top.device == it.device));
        let is_in_use = is_bound || !entry.targets.is_empty() || !entry.unpublishing.is_empty();
        let permit =
            decide_disk_restage(&state, is_in_use, request.is_some(), &self.context.policy)?;
        let Some(SavedRequest(saved)) = request else {
            return Ok(());
        };
        // The disk has been attached again since that request, perhaps under another name.
        let request = SavedRequest(csi::with_publish_context(&saved, publish).into());
        if permit.is_some() {
            self.check_disk(&request.0).await?;
            self.set_under_repair(staging, true);
            self.unmount_dead(&state.path).await?;
            self.unstage_disk(staging, &request).await?;
            self.send_stage(staging, &request).await?;
        }
        match self.is_under_repair(staging) && !self.context.policy.dry_run {
            true => self.confirm_disk(staging, &request).await,
            false => Ok(()),
        }
    }

    /// The driver also closes whatever it has put between the disk and the mount.
    async fn unstage_disk(&self, staging: &Path, request: &SavedRequest) -> RepairResult<()> {
        match self.undo_stage(request).await {
            // Some drivers fail when they find nothing to unmount.
            Err(RepairError::Failed(_)) if self.table()?.at_or_beneath(staging).is_none() => Ok(()),
            result => result,
        }
    }

    /// No pod gets the disk until it is seen to hold the file system that it held before.
    async fn confirm_disk(&self, staging: &Path, request: &SavedRequest) -> RepairResult<()> {
        let failed = |why: &str| Err(RepairError::Failed(why.to_owned()));
        let Some(mount) = self.table()?.at_or_beneath(staging).cloned() else {
            return failed("the driver mounted nothing");
        };
        if self.observe(&mount.path).await?.dead_top().is_some() {
            return failed("the fresh mount is dead too");
        }
        let had = self.entry().stage.and_then(|it| it.file_system);
        if had.is_some() && had != disks::file_system_id(&mount.path).await {
            self.undo_stage(request).await?;
            return Err(DiskFault::OtherFileSystem.into());
        }
        self.set_under_repair(staging, false);
        tracing::info!(volume = %self.id, reason = "restaged", "staged the disk again for a new pod");
        Ok(())
    }

    /// For a volume that was staged before we were there.
    async fn derive_stage(
        &self,
        staging: &Path,
        target: &Path,
        publish: &[u8],
    ) -> RepairResult<Option<SavedRequest>> {
        let volume = self.context.kubelet.pod_volume(target);
        let Some((client, volume)) = self.context.pod_client.as_ref().zip(volume) else {
            return Ok(None);
        };
        // Without its secret, the request could mount something else.
        if client.has_stage_secret(&volume.name).await != Ok(false) {
            return Ok(None);
        }
        let request = csi::stage_for(publish).map(|it| SavedRequest(it.encode_to_vec().into()));
        let medium = self.top(staging)?.map(|it| it.medium);
        self.update(|entry| {
            entry.stage.take_if(|it| it.path != staging);
            let stage = (entry.stage).get_or_insert_with(|| Stage::found(staging, medium));
            stage.request.clone_from(&request);
        });
        Ok(request)
    }
}
