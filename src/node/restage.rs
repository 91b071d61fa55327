//! The NodeStage that kubelet leaves out when a new pod arrives before the old one has gone.

use std::path::Path;

use prost::Message;

use super::disks;
use super::entry::{SavedRequest, Stage};
use super::volume::LockedVolume;
use crate::csi;
use crate::safety::{
    DiskFault, DiskRestageEvidence, Medium, PathState, RepairError, RepairResult,
    decide_disk_restage,
};

impl LockedVolume<'_> {
    /// Refuses a NodeStage for a device that is another volume's, or that cannot be read.
    pub async fn check_disk(&self, stage: &[u8]) -> RepairResult<()> {
        let Some(evidence) = disks::evidence(&self.manager.journal.driver, &self.id).await else {
            return Ok(());
        };
        let named = csi::device_path(stage).and_then(|it| disks::named_by(Path::new(&it)));
        Ok(evidence.check_stage(named.as_deref())?)
    }

    /// Notes which file system is staged, if it is a disk's, so that we know it when it returns.
    pub async fn record_file_system(&self, staging: &Path) -> RepairResult<()> {
        let mount = self.table()?.at_or_beneath(staging).cloned();
        if let Some(disk) = mount.filter(|it| it.medium == Medium::Local)
            && let Some(uuid) = disks::file_system_on(disk.device).await
        {
            self.update_stage(|it| it.file_system = Some(uuid));
        }
        Ok(())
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
        let stage = stage.unwrap_or_else(|| Stage::found(staging, None));
        let mount = self.table()?.at_or_beneath(staging).cloned();
        let medium = mount.as_ref().map(|it| it.medium).or(stage.medium);
        let is_disk = medium == Some(Medium::Local) || stage.restaging;
        let lacks_request = medium.is_some() && stage.request.is_none();
        if !(is_disk || lacks_request) || self.context.policy.dry_run {
            return Ok(());
        }
        let state = self
            .observe(mount.as_ref().map_or(staging, |it| &it.path))
            .await?;
        let is_broken = state.top().is_none() || state.dead_top().is_some();
        if is_broken && stage.request.is_none() {
            self.derive_stage(staging, target, publish).await?;
        }
        if is_broken && is_disk {
            self.restage_disk(staging, &state, publish).await?;
        }
        self.confirm_disk().await
    }

    /// `state` is of the disk's mount, which a driver may have put beneath `staging`.
    async fn restage_disk(
        &self,
        staging: &Path,
        state: &PathState,
        publish: &[u8],
    ) -> RepairResult<()> {
        let (table, entry) = (self.table()?, self.entry());
        let stage = entry.stage_at(staging);
        let (saved, device) = (
            stage.and_then(|it| it.request.as_ref()),
            state.top().map(|it| it.device),
        );
        let mut binds = table.all().filter(|it| !it.path.starts_with(staging));
        let context = csi::publish_context(publish);
        let evidence = DiskRestageEvidence {
            is_in_use: binds.any(|it| Some(it.device) == device)
                || !entry.targets.is_empty()
                || !entry.unpublishing.is_empty(),
            has_request: saved.is_some(),
            disk: self.manager.disk_state(&self.id, device).await,
            may_name_old_slot: !context.is_empty()
                && saved.is_none_or(|it| csi::publish_context(&it.0) == context),
            is_under_way: stage.is_some_and(|it| it.restaging),
        };
        let permit = decide_disk_restage(state, &evidence)?;
        let (Some(permit), Some(SavedRequest(saved))) = (permit, saved) else {
            return Ok(());
        };
        // If the disk has been attached again since that request, it may be under another name.
        let request = SavedRequest(csi::with_publish_context(saved, publish).into());
        self.check_disk(&request.0).await?;
        self.manager
            .mounter
            .may_restage(permit, &state.path, state.top())?;
        if !evidence.is_under_way || state.top().is_some() {
            self.unstage_disk(&state.path, &request).await?;
        }
        self.update_stage(|it| (it.restaging, it.under_repair) = (true, false));
        self.send_stage(staging, &request).await
    }

    /// The driver must succeed, since it also closes whatever it has put between the disk and the
    /// mount. It may need the dead mount to find that, or it may fail because it cannot look at it.
    async fn unstage_disk(&self, mount_point: &Path, request: &SavedRequest) -> RepairResult<()> {
        let first = self.undo_stage(request).await;
        match self.unmount_dead(mount_point).await? {
            true => self.undo_stage(request).await.or(first),
            false => first,
        }
    }

    /// No pod gets a disk that we have staged until it is seen to hold the file system that it held before.
    async fn confirm_disk(&self) -> RepairResult<()> {
        let failed = |why: &str| Err(RepairError::Failed(why.to_owned()));
        let Some(stage) = self.entry().stage.filter(|it| it.restaging) else {
            return Ok(());
        };
        let Some(mount) = self.table()?.at_or_beneath(&stage.path).cloned() else {
            return failed("the driver mounted nothing");
        };
        if self.observe(&mount.path).await?.dead_top().is_some() {
            return failed("the fresh mount is dead too");
        }
        if let Some((had, request)) = stage.file_system.zip(stage.request) {
            match disks::file_system_on(mount.device).await {
                Some(has) if has == had => {}
                Some(_) => {
                    self.undo_stage(&request).await?;
                    return Err(DiskFault::OtherFileSystem.into());
                }
                None => return failed("the staged disk does not show which file system it holds"),
            }
        }
        self.update_stage(|it| it.restaging = false);
        tracing::info!(volume = %self.id, reason = "restaged", "staged the disk again for a new pod");
        Ok(())
    }

    /// Puts a request in the journal for a volume that was staged before we were there, if it can.
    async fn derive_stage(
        &self,
        staging: &Path,
        target: &Path,
        publish: &[u8],
    ) -> RepairResult<()> {
        let volume = self.context.kubelet.pod_volume(target);
        // Without its secret, the request could mount something else.
        if let Some((client, volume)) = self.context.pod_client.as_ref().zip(volume)
            && client.has_stage_secret(&volume.name).await == Ok(false)
            && let Some(request) = csi::stage_for(publish)
        {
            let medium = self.top(staging)?.map(|it| it.medium);
            self.update(|entry| {
                entry.stage.take_if(|it| it.path != staging);
                let stage = (entry.stage).get_or_insert_with(|| Stage::found(staging, medium));
                stage.request = Some(SavedRequest(request.encode_to_vec().into()));
            });
        }
        Ok(())
    }
}
