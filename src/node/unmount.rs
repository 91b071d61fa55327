//! Removes the mounts that no running pod has: dead ones, and silent ones that a replay made.

use std::path::Path;

use super::volume::LockedVolume;
use crate::safety::{
    RepairError, RepairResult, decide_unmount_dead, decide_unmount_silent, printable,
};

/// More mounts than this on one path means that someone adds them as fast as we take them away.
pub const MAX_STACK: usize = 64;

pub fn too_many_mounts() -> RepairError {
    RepairError::Failed(format!("there are over {MAX_STACK} mounts on one path"))
}

impl LockedVolume<'_> {
    /// Unmounts what is dead at a path that no running pod sees, and says whether there was any.
    pub async fn unmount_dead(&self, path: &Path) -> RepairResult<bool> {
        for removed in 0..MAX_STACK {
            let state = self.observe(path).await?;
            let Some(permit) = decide_unmount_dead(&state, &self.context.policy) else {
                return Ok(removed > 0);
            };
            self.manager.mounter.unmount(permit).await?;
            self.set_under_repair(path, true);
            // A dead disk has nothing left to write, so it need not hold up its teardown.
            self.update(|entry| {
                entry
                    .unpublishing
                    .get_mut(path)
                    .map(|it| it.is_disk = false)
            });
            tracing::info!(volume = %self.id, reason = "cleared", path = printable(&path.to_string_lossy()), "unmounted a dead mount");
        }
        Err(too_many_mounts())
    }

    /// Unmounts the mount at `path` if it does not answer. This must come before the driver is told
    /// to undo it, since a driver that looks at a silent mount hangs with it.
    pub async fn unmount_silent(&self, path: &Path) -> RepairResult<()> {
        match decide_unmount_silent(&self.observe(path).await?, false, &self.context.policy) {
            Some(permit) => self.manager.mounter.unmount(permit).await,
            None => Ok(()),
        }
    }

    /// Unmounts what a replay made at `path`, if it is silent and no pod has it, and says whether it
    /// did. There is then no other replay at `path` until the probe has returned.
    pub async fn abandon_if_silent(&self, path: &Path) -> RepairResult<bool> {
        let (state, table) = (self.observe(path).await?, self.table()?);
        let Some(top) = state.top() else {
            return Ok(false);
        };
        let pods = self.context.kubelet.pods();
        let mut in_pods = table.beneath(&pods);
        let is_shown = in_pods.any(|it| it.device == top.device && it.path != path);
        let Some(permit) = decide_unmount_silent(&state, is_shown, &self.context.policy) else {
            return Ok(false);
        };
        self.manager.mounter.unmount(permit).await?;
        self.manager.prober.abandon(top);
        Ok(true)
    }

    /// Kubelet's own Stage or Unstage would hang on a silent mount that a replay of ours has left.
    pub async fn abandon_silent_replay(&self, staging: &Path) -> RepairResult<()> {
        if self.is_under_repair(staging) {
            self.abandon_if_silent(staging).await?;
        }
        Ok(())
    }
}
