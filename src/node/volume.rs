//! A volume whose lock we hold, and the reads that all work on it shares.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::entry::{JournalEntry, Stage, Target};
use super::locks::Guard;
use super::table::MountTable;
use super::{CallRefusal, Context, MountManager};
use crate::proxy::{Failure, Reply, UnaryCall};
use crate::runtime::{before, instant};
use crate::safety::{Mount, PathState, RepairResult, VolumeId};

/// An answer that is sent this long before the caller's deadline still reaches it.
const TIME_TO_ANSWER: Duration = Duration::from_millis(500);

pub struct LockedVolume<'a> {
    pub id: VolumeId,
    pub(super) manager: &'a MountManager,
    pub context: &'a Context,
    _guard: Guard,
}

impl MountManager {
    /// Takes the lock of the whole volume, or with `target` only that target's.
    pub(super) async fn lock(&self, id: &VolumeId, target: Option<&Path>) -> LockedVolume<'_> {
        LockedVolume {
            _guard: self.locks.get(id, target).lock_owned().await,
            id: id.clone(),
            manager: self,
            context: &self.context,
        }
    }

    /// As [`Self::lock`], but gives up just before the caller would, to say what it waited for.
    pub(super) async fn lock_for(
        &self,
        call: &UnaryCall,
        id: &VolumeId,
        target: Option<&Path>,
    ) -> Result<LockedVolume<'_>, CallRefusal> {
        let margin = |left: Duration| TIME_TO_ANSWER.min(left / 4);
        let limit =
            (call.deadline()).map(|at| at - margin(at.saturating_duration_since(instant())));
        let limit = limit.filter(|_| !self.context.policy.dry_run);
        before(limit, self.lock(id, target)).await.ok_or_else(|| {
            let cause = self.unanswered.describe_awaited(id);
            CallRefusal::Queued(cause.unwrap_or_else(|| "a probe or repair of its mounts".into()))
        })
    }

    pub(super) async fn forward(&self, call: &UnaryCall) -> Result<Reply, Failure> {
        let driver = &self.context.driver;
        self.unanswered.send(driver, call, call.deadline()).await
    }
}

impl LockedVolume<'_> {
    pub fn entry(&self) -> JournalEntry {
        self.manager.journal.entry(&self.id)
    }

    pub fn update<T>(&self, change: impl FnOnce(&mut JournalEntry) -> T) -> T {
        self.manager.journal.update(&self.id, change)
    }

    /// Does nothing if the journal does not have `target`.
    pub fn update_target<T>(&self, target: &Path, change: impl FnOnce(&mut Target) -> T) {
        self.update(|entry| entry.targets.get_mut(target).map(change));
    }

    /// Does nothing if the journal has no staging path.
    pub fn update_stage<T>(&self, change: impl FnOnce(&mut Stage) -> T) {
        self.update(|entry| entry.stage.as_mut().map(change));
    }

    pub fn is_under_repair(&self, staging: &Path) -> bool {
        let entry = self.entry();
        entry.stage_at(staging).is_some_and(|it| it.under_repair)
    }

    /// Does nothing unless `path` is the volume's staging path.
    pub fn set_under_repair(&self, path: &Path, under_repair: bool) {
        self.update(|entry| {
            if let Some(stage) = entry.stage.as_mut().filter(|it| it.path == path) {
                stage.under_repair = under_repair;
            }
        });
    }

    pub fn table(&self) -> RepairResult<Arc<MountTable>> {
        self.context.mounts.current()
    }

    pub fn top(&self, path: &Path) -> RepairResult<Option<Mount>> {
        Ok(self.table()?.top(path).cloned())
    }

    /// What is mounted at `path`, without a probe.
    pub fn mounts_at(&self, path: &Path) -> RepairResult<PathState> {
        Ok(PathState {
            read_at: self.context.runtime.now(),
            path: path.to_owned(),
            stack: self.table()?.stack(path).to_vec(),
            health: None,
            has_stuck_probe: self.manager.prober.has_abandoned(path),
        })
    }

    /// What is mounted at `path`, with the health of the top mount.
    pub async fn observe(&self, path: &Path) -> RepairResult<PathState> {
        let mut state = self.mounts_at(path)?;
        if let Some(top) = state.top() {
            state.health = Some(self.manager.prober.check(top).await);
        }
        Ok(state)
    }

    pub async fn forward(&self, call: &UnaryCall) -> Result<Reply, Failure> {
        self.manager.forward(call).await
    }
}
