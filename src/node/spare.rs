//! The spare path beside a target, at which the driver publishes again for a running pod.

use std::path::Path;

use tonic::Code;

use super::entry::{Origin, SavedRequest};
use super::kubelet::spare_of;
use super::mounter::Layer;
use super::replay::{decode, failed, require_ok};
use super::syscalls::{make_directory, remove_directory};
use super::volume::LockedVolume;
use crate::csi::{self, NODE_UNPUBLISH};
use crate::safety::{
    Health, Mount, RepairError, RepairResult, decide_release_spare, decide_restore_spare,
    should_publish_spare,
};

impl LockedVolume<'_> {
    /// Has the driver publish at the spare path beside `target`. Asked to publish at the target
    /// itself, it would unmount the floor first.
    pub async fn publish_spare(
        &self,
        target: &Path,
        request: &SavedRequest,
    ) -> RepairResult<Mount> {
        let spare = spare_of(target);
        let named = decode::<csi::NodePublishVolumeRequest>(request)?.target_path;
        if should_publish_spare(&self.observe(&spare).await?)? {
            self.unpublish_spare(target, &named).await?;
            // If we die during the call, this record tells the pod's teardown to undo it.
            self.update(|entry| entry.spares.insert(target.to_owned()));
            make_directory(&spare).map_err(failed("make our own directory"))?;
            let moved = csi::with_target(&request.0, &spare_of(&named).to_string_lossy());
            if let Err(error) = self.call(csi::NODE_PUBLISH, &moved).await {
                // It fails if the driver has mounted there after all, and the next try sees to that.
                let _ = remove_spare_directory(&spare);
                return Err(error);
            }
        }
        let mount = self.usable(&spare).await;
        if mount == Err(RepairError::Unanswered) && self.abandon_if_silent(&spare).await? {
            self.unpublish_spare(target, &named).await?;
        }
        mount
    }

    /// `named` is `target` as kubelet, and so the driver, spells it.
    pub async fn unpublish_spare(&self, target: &Path, named: &str) -> RepairResult<()> {
        let spare = spare_of(target);
        let top = self.top(&spare)?;
        // With a mount on it, a look at the directory itself could hang.
        let exists = top.is_some() || spare.symlink_metadata().is_ok();
        if !exists && !self.entry().spares.contains(target) {
            return Ok(());
        }
        // A client that is only slow may be writing, and is left for its driver to end.
        if let Some(top) = top
            && self.manager.prober.check_until_hung(&top, || false).await == Health::Hung
        {
            self.unmount_silent(&spare).await?;
        }
        let undo = self.teardown_request(spare_of(named).to_string_lossy());
        let mut code = self.send(NODE_UNPUBLISH, &undo).await?;
        if self.unmount_dead(&spare).await? && code != Code::Ok {
            code = self.send(NODE_UNPUBLISH, &undo).await?;
        }
        // Some drivers fail for a path with nothing on it, and would hold up the pod for ever. One
        // that is still at work, though, may be about to mount there.
        let is_at_work = [Code::Aborted, Code::DeadlineExceeded, Code::Cancelled].contains(&code);
        if is_at_work || self.top(&spare)?.is_some() {
            require_ok(NODE_UNPUBLISH, code)?;
        }
        self.update(|entry| entry.spares.remove(target));
        remove_spare_directory(&spare)
    }

    /// Takes the spare path away once the pod's layer keeps its file system mounted. Without us,
    /// kubelet could not delete a pod that has one. The driver is told when the pod ends.
    pub async fn release_spare(&self, target: &Path) -> RepairResult<()> {
        let (spare, layer) = (self.mounts_at(&spare_of(target))?, self.top(target)?);
        if let Some(permit) = decide_release_spare(&spare, layer.as_ref(), &self.context.policy) {
            self.update(|entry| entry.spares.insert(target.to_owned()));
            self.manager.mounter.unmount(permit).await?;
            remove_spare_directory(&spare.path)?;
        }
        Ok(())
    }

    /// For a spare that the pod cannot be given.
    pub async fn discard_spare(&self, target: &Path) -> RepairResult<()> {
        match self.entry().targets.remove(target).map(|it| it.origin) {
            Some(Origin::Publish {
                request: Some(request),
            }) => {
                let named = decode::<csi::NodePublishVolumeRequest>(&request)?.target_path;
                self.unpublish_spare(target, &named).await
            }
            _ => Ok(()),
        }
    }

    /// Undoes [`Self::release_spare`], for a layer that is about to be removed.
    pub async fn restore_spare(&self, target: &Path) -> RepairResult<()> {
        let spare = self.mounts_at(&spare_of(target))?;
        if self.entry().spares.contains(target)
            && let Some(source) = self.top(target)?
            && let Some(root) = source.root.clone()
            && let Some(permit) = decide_restore_spare(&spare, &source)
        {
            make_directory(&spare.path).map_err(failed("make our own directory"))?;
            let restrictions = source.restrictions;
            let layer = Layer {
                source,
                root,
                restrictions,
            };
            self.manager.mounter.add_layer(permit, layer).await?;
        }
        Ok(())
    }
}

fn remove_spare_directory(spare: &Path) -> RepairResult<()> {
    remove_directory(spare).map_err(failed("remove our own directory"))
}
