//! Observe, decide, act and confirm for one volume's mounts. The watchdog and Publish share it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Instant;

use super::entry::{Origin, Target};
use super::mounter::Layer;
use super::{MountManager, VolumeGuard};
use crate::safety::{
    Medium, Mount, MountFault, RepairError, RepairStep, RepairTimes, TargetStatus,
    decide_remove_layer, decide_staging, decide_target, decide_unmount_dead, printable,
};

/// More mounts than this on one path means that someone adds them as fast as we take them away.
const MOST_STEPS: usize = 64;

/// One try at a volume, which is reported as a whole.
pub(super) struct Repair<'a> {
    manager: &'a MountManager,
    guard: &'a VolumeGuard,
    began: Instant,
    /// Whether any mount that was broken works now.
    changed: bool,
    /// Why the staging mount is still broken, if it is.
    staging: Option<RepairError>,
    error: Option<RepairError>,
}

impl<'a> Repair<'a> {
    pub fn begin(manager: &'a MountManager, guard: &'a VolumeGuard) -> Self {
        Self {
            manager,
            guard,
            began: Instant::now(),
            changed: false,
            staging: None,
            error: None,
        }
    }

    pub async fn staging(&mut self, path: &Path) {
        self.staging = self.repair_staging(path).await.err();
        self.error = self.staging.clone().or(self.error.take());
    }

    /// Comes after [`Self::staging`], whose mount a target may be a bind of. Needs the target's turn.
    pub async fn target(&mut self, path: &Path) {
        let (manager, volume) = (self.manager, &self.guard.volume);
        let mut result = self.repair_path(path, path).await;
        if result.is_ok() {
            result = self.repair_sub_paths(path).await;
        }
        let since = manager.context.runtime.now().wall;
        let status = match result.clone() {
            Ok(()) => self
                .record(path)
                .and_then(|it| it.repaired)
                .map(TargetStatus::Repaired),
            Err(error) => Some(TargetStatus::Broken {
                error,
                since,
                is_bare: !manager.mounts_at(path).is_ok_and(|it| it.top().is_some()),
            }),
        };
        manager.affected.set(volume, path, status);
        // A failure decides when we try again.
        self.error = match (self.error.take(), result.err()) {
            (_, Some(next)) if next.is_failure() => Some(next),
            (first, next) => first.or(next),
        };
    }

    pub fn end(self) -> Result<(), RepairError> {
        let (metrics, volume) = (&self.manager.context.metrics, &self.guard.volume);
        if self.changed {
            metrics.repaired(self.began.elapsed());
            tracing::info!(%volume, reason = "repaired", "mounted the volume again");
        }
        if self.error.as_ref().is_some_and(RepairError::is_failure) {
            metrics.repair_failed();
        }
        self.error.map_or(Ok(()), Err)
    }

    async fn repair_staging(&mut self, path: &Path) -> Result<(), RepairError> {
        let (manager, guard) = (self.manager, self.guard);
        let entry = manager.journal.entry(&guard.volume);
        let stage = entry.stage_at(path);
        for _ in 0..MOST_STEPS {
            let (state, recorded) = (
                manager.observe(path).await?,
                stage.and_then(|it| it.recorded()),
            );
            let request = stage.and_then(|it| it.request.as_ref());
            let is_remote = state.top().is_some_and(|it| it.medium == Medium::Remote);
            match decide_staging(&state, recorded, &manager.context.policy)? {
                // An earlier try was cut short before the fresh mount had answered.
                RepairStep::Unneeded if is_remote && manager.is_under_repair(guard, path) => {}
                RepairStep::Unneeded => return Ok(()),
                RepairStep::Unmount(permit) => {
                    manager.set_under_repair(guard, path, true);
                    manager.mounter.unmount(permit).await?;
                    continue;
                }
                RepairStep::Mount(permit) => {
                    let request = request.ok_or(RepairError::NoEntry(MountFault::Missing))?;
                    manager.set_under_repair(guard, path, true);
                    manager.restage(permit, path, request).await?;
                }
            }
            manager.confirm_staging(guard, path, request).await?;
            self.changed = true;
            return Ok(());
        }
        Err(too_many())
    }

    async fn repair_sub_paths(&mut self, target: &Path) -> Result<(), RepairError> {
        let (manager, table) = (self.manager, self.manager.table()?);
        let sub_paths = manager.context.kubelet.sub_paths(target, &table);
        // Kubelet clears a deleted pod's subPaths before it calls us, one layer at each try.
        // If we laid ours again in between, the pod would never end.
        let layered_sub_paths = self
            .record(target)
            .map(|it| it.layered_sub_paths)
            .unwrap_or_default();
        let laid_bare = layered_sub_paths
            .iter()
            .find_map(|it| match table.stack(it) {
                [floor] => Some(floor),
                _ => None,
            });
        let mut result = Ok(());
        for view in &sub_paths {
            result = result.and(match laid_bare {
                None => self.repair_path(target, view).await,
                Some(outer) => self.remove_inner_layer(outer, target, view).await,
            });
        }
        result
    }

    /// A layer on a subPath also appears inside the floor of any that holds its directory, and
    /// keeps kubelet from unmounting that one.
    async fn remove_inner_layer(
        &self,
        outer: &Mount,
        target: &Path,
        view: &Path,
    ) -> Result<(), RepairError> {
        let (manager, state) = (self.manager, self.manager.mounts_at(view)?);
        let root = state.stack.first().and_then(|it| it.root.as_ref());
        let is_within = root
            .zip(outer.root.as_ref())
            .is_some_and(|(it, outer)| it.starts_with(outer));
        if is_within && let Some(permit) = decide_remove_layer(&state, &manager.context.policy) {
            self.update_layered(target, |it| it.retain(|path| path != view));
            manager.mounter.unmount(permit).await?;
        }
        Ok(())
    }

    /// `view` is a path that a container is given: `target` itself, or a subPath of it.
    async fn repair_path(&mut self, target: &Path, view: &Path) -> Result<(), RepairError> {
        let (manager, record) = (self.manager, self.record(target));
        let (mut source, mut uncovered) = (None, false);
        for _ in 0..MOST_STEPS {
            let (state, table) = (manager.observe(view).await?, manager.table()?);
            let mut peers = state.top().into_iter().flat_map(|it| table.peers(it));
            let shared = peers.any(|it| manager.context.kubelet.is_in_another_pod(&it.path, view));
            // Kubelet makes a subPath that is missing by itself.
            let record = record
                .as_ref()
                .filter(|_| view == target || state.top().is_some());
            let recorded = record.map(Target::recorded);
            let (permit, record) = match (
                decide_target(&state, recorded, shared, &manager.context.policy)?,
                record,
            ) {
                (RepairStep::Unmount(permit), _) => {
                    self.update_layered(target, |it| it.retain(|path| path != view));
                    manager.mounter.unmount(permit).await?;
                    uncovered = true;
                    continue;
                }
                (RepairStep::Mount(permit), Some(record)) => (permit, record),
                (RepairStep::Unneeded | RepairStep::Mount(_), _) => {
                    // The floor has come back to life, but containers that began on the layer have not.
                    if uncovered {
                        self.record_repair(target, true);
                        self.changed = true;
                    }
                    return Ok(());
                }
            };
            // The driver may take longer than a permit lasts, so we look again afterwards.
            let Some((source, root)) = source.take() else {
                source = Some(self.source(target, view, record).await?);
                continue;
            };
            let floor = permit.action().floor.clone();
            let layer = Layer {
                root: match &floor {
                    Some(floor) if view != target => {
                        floor.root.clone().ok_or(RepairError::LostDirectory)?
                    }
                    _ => root,
                },
                restrictions: floor
                    .as_ref()
                    .map_or(record.restrictions, |it| it.restrictions),
                source,
            };
            // Noted first: after a crash in between, nobody would tell the pod or lift the layer.
            self.record_repair(target, floor.is_some());
            manager.mounter.add_layer(permit, layer).await?;
            self.update_layered(target, |it| match view == target {
                true => it.clear(),
                false => it.extend([view.to_owned()]),
            });
            manager.usable(self.guard, view).await?;
            self.changed = true;
            return Ok(());
        }
        Err(too_many())
    }

    /// A sound mount to cover `view` from, and the directory of it that the target shows.
    async fn source(
        &self,
        target: &Path,
        view: &Path,
        record: &Target,
    ) -> Result<(Mount, PathBuf), RepairError> {
        let (manager, no_entry) = (self.manager, RepairError::NoEntry(MountFault::Missing));
        let (mount, root) = match (&record.origin, &self.staging) {
            _ if view != target => (manager.usable(self.guard, target).await?, None),
            (_, Some(error)) => return Err(error.clone()),
            (Origin::Staging { root }, None) => {
                let stage = manager.journal.entry(&self.guard.volume).stage;
                let path = stage.ok_or(no_entry)?.path;
                (manager.usable(self.guard, &path).await?, Some(root.clone()))
            }
            (Origin::Publish { request }, None) => {
                let request = request.as_ref().ok_or(no_entry)?;
                (
                    manager.publish_spare(self.guard, target, request).await?,
                    None,
                )
            }
        };
        let root = root.or_else(|| mount.root.clone());
        Ok((mount, root.ok_or(RepairError::LostDirectory)?))
    }

    fn record(&self, target: &Path) -> Option<Target> {
        let mut entry = self.manager.journal.entry(&self.guard.volume);
        entry.targets.remove(target)
    }

    fn update_layered(&self, target: &Path, change: impl FnOnce(&mut BTreeSet<PathBuf>)) {
        self.manager.journal.update(&self.guard.volume, |entry| {
            if let Some(record) = entry.targets.get_mut(target) {
                change(&mut record.layered_sub_paths);
            }
        });
    }

    fn record_repair(&self, target: &Path, over_floor: bool) {
        let at = self.manager.context.runtime.now().wall;
        self.manager.journal.update(&self.guard.volume, |entry| {
            if let Some(record) = entry.targets.get_mut(target) {
                let earlier = record.repaired.and_then(|it| it.first_layer_at);
                let first_layer_at = earlier.or(over_floor.then_some(at));
                record.repaired = Some(RepairTimes { at, first_layer_at });
            }
        });
    }
}

impl MountManager {
    /// Unmounts what is dead at a path that no live pod sees, and says whether there was any.
    pub(super) async fn clear(
        &self,
        guard: &VolumeGuard,
        path: &Path,
    ) -> Result<bool, RepairError> {
        for cleared in 0..MOST_STEPS {
            let state = self.observe(path).await?;
            let Some(permit) = decide_unmount_dead(&state, &self.context.policy) else {
                return Ok(cleared > 0);
            };
            self.mounter.unmount(permit).await?;
            self.set_under_repair(guard, path, true);
            // A dead disk has nothing left to write.
            self.journal.update(&guard.volume, |entry| {
                if let Some(unpublishing) = entry.unpublishing.get_mut(path) {
                    unpublishing.is_disk = false;
                }
            });
            tracing::info!(volume = %guard.volume, reason = "cleared", path = printable(&path.to_string_lossy()), "unmounted a dead mount");
        }
        Err(too_many())
    }
}

fn too_many() -> RepairError {
    RepairError::Failed(format!("there are over {MOST_STEPS} mounts on one path"))
}
