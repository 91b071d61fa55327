//! A mount that we asked for is given to a pod only once it has answered.
//!
//! Some drivers say OK as soon as `/dev/fuse` is mounted, and leave the serving to a client that
//! may never come. Laid over a dead mount, that would turn a pod's errors into hangs.

use std::path::Path;

use super::{MountManager, VolumeGuard};
use crate::safety::{Mount, PathState, RepairError, decide_unmount_silent, require_usable};

impl MountManager {
    /// The mount at `path`, if it is fit to be given to a pod.
    pub(super) async fn usable(
        &self,
        guard: &VolumeGuard,
        path: &Path,
    ) -> Result<Mount, RepairError> {
        let mut state = self.mounts_at(path)?;
        if let Some(top) = state.top() {
            let has_waiters = || self.locks.has_waiters(&guard.volume);
            state.health = Some(self.prober.check_until_hung(top, has_waiters).await);
        }
        require_usable(&state).cloned()
    }

    /// Takes away the mount that a replay made at `path`, if it is silent and no pod has it. Says
    /// whether it did.
    pub(super) async fn abandon_if_silent(&self, path: &Path) -> Result<bool, RepairError> {
        let (state, table) = (self.observe(path).await?, self.table()?);
        let Some(top) = state.top() else {
            return Ok(false);
        };
        let pods = self.context.kubelet.pods();
        let mut in_pods = table.beneath(&pods);
        let is_shown = in_pods.any(|it| it.device == top.device && it.path != path);
        let is_gone = self.unmount_silent(&state, is_shown).await?;
        if is_gone {
            self.prober.abandon(top);
        }
        Ok(is_gone)
    }

    /// Comes before the driver is told, since one that looks at a silent mount hangs with it.
    pub(super) async fn unmount_silent(
        &self,
        state: &PathState,
        is_shown: bool,
    ) -> Result<bool, RepairError> {
        match decide_unmount_silent(state, is_shown, &self.context.policy) {
            Some(permit) => self.mounter.unmount(permit).await.map(|()| true),
            None => Ok(false),
        }
    }

    /// A silent mount keeps the thread that probed it until its client answers or ends. Another
    /// replay before then would most likely cost another thread, and so on for ever.
    pub(super) fn may_replay_at(&self, path: &Path) -> Result<(), RepairError> {
        match self.prober.has_abandoned(path) {
            true => Err(RepairError::Unanswered),
            false => Ok(()),
        }
    }

    /// For kubelet's own Stage or Unstage, which must not meet a silent mount of our making.
    pub(super) async fn abandon_silent_replay(
        &self,
        guard: &VolumeGuard,
        path: &Path,
    ) -> Result<(), RepairError> {
        if self.is_under_repair(guard, path) {
            self.abandon_if_silent(path).await?;
        }
        Ok(())
    }

    pub(super) fn is_under_repair(&self, guard: &VolumeGuard, path: &Path) -> bool {
        let entry = self.journal.entry(&guard.volume);
        entry.stage_at(path).is_some_and(|it| it.under_repair)
    }

    /// Does nothing unless `path` is the volume's staging path.
    pub(super) fn set_under_repair(&self, guard: &VolumeGuard, path: &Path, under_repair: bool) {
        self.journal.update(&guard.volume, |entry| {
            if let Some(stage) = entry.stage.as_mut().filter(|it| it.path == path) {
                stage.under_repair = under_repair;
            }
        });
    }
}
