//! Observe, decide, act and confirm for one volume's mounts. The watchdog and Publish share it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Instant;

use super::entry::{Origin, Target};
use super::mounter::Layer;
use super::{Steward, Turn};
use crate::safety::{
    Fault, Harm, Medium, Mending, Mount, Remedy, Trouble, decide_clearing, decide_staging,
    decide_target, decide_uncovering, printable,
};

/// More mounts than this on one path means that someone adds them as fast as we take them away.
const MOST_STEPS: usize = 64;

/// One try at a volume, which is reported as a whole.
pub(super) struct Repair<'a> {
    steward: &'a Steward,
    turn: &'a Turn,
    began: Instant,
    /// Whether any mount that was broken works now.
    changed: bool,
    /// Why the staging mount is still broken, if it is.
    staging: Option<Trouble>,
    trouble: Option<Trouble>,
}

impl<'a> Repair<'a> {
    pub fn begin(steward: &'a Steward, turn: &'a Turn) -> Self {
        Self {
            steward,
            turn,
            began: Instant::now(),
            changed: false,
            staging: None,
            trouble: None,
        }
    }

    pub async fn staging(&mut self, path: &Path) {
        self.staging = self.mend_staging(path).await.err();
        self.trouble = self.staging.clone().or(self.trouble.take());
    }

    /// Comes after [`Self::staging`], whose mount a target may be a bind of. Needs the target's turn.
    pub async fn target(&mut self, path: &Path) {
        let (steward, volume) = (self.steward, &self.turn.volume);
        let mut result = self.mend_view(path, path).await;
        if result.is_ok() {
            result = self.mend_sub_paths(path).await;
        }
        let since = steward.parts.runtime.now().wall;
        let harm = match result.clone() {
            Ok(()) => self
                .record(path)
                .and_then(|it| it.mending)
                .map(Harm::Mended),
            Err(trouble) => Some(Harm::Broken {
                trouble,
                since,
                is_bare: !steward.glance(path).is_ok_and(|it| it.top().is_some()),
            }),
        };
        steward.concerns.set(volume, path, harm);
        // A failure decides when we try again.
        self.trouble = match (self.trouble.take(), result.err()) {
            (_, Some(next)) if next.is_failure() => Some(next),
            (first, next) => first.or(next),
        };
    }

    pub fn end(self) -> Result<(), Trouble> {
        let (metrics, volume) = (&self.steward.parts.metrics, &self.turn.volume);
        if self.changed {
            metrics.repaired(self.began.elapsed());
            tracing::info!(%volume, reason = "repaired", "mounted the volume again");
        }
        if self.trouble.as_ref().is_some_and(Trouble::is_failure) {
            metrics.repair_failed();
        }
        self.trouble.map_or(Ok(()), Err)
    }

    async fn mend_staging(&mut self, path: &Path) -> Result<(), Trouble> {
        let (steward, turn) = (self.steward, self.turn);
        let entry = steward.journal.entry(&turn.volume);
        let stage = entry.stage_at(path);
        for _ in 0..MOST_STEPS {
            let (spot, known) = (
                steward.observe(path).await?,
                stage.and_then(|it| it.known()),
            );
            let request = stage.and_then(|it| it.request.as_ref());
            let is_remote = spot.top().is_some_and(|it| it.medium == Medium::Remote);
            match decide_staging(&spot, known, &steward.parts.policy)? {
                // An earlier try was cut short before the fresh mount had answered.
                Remedy::Unneeded if is_remote && steward.is_disturbed(turn, path) => {}
                Remedy::Unneeded => return Ok(()),
                Remedy::Unmount(permit) => {
                    steward.note_disturbed(turn, path, true);
                    steward.mounter.unmount(permit).await?;
                    continue;
                }
                Remedy::Mount(permit) => {
                    let request = request.ok_or(Trouble::NoEntry(Fault::Missing))?;
                    steward.note_disturbed(turn, path, true);
                    steward.restage(permit, path, request).await?;
                }
            }
            steward.confirm_staging(turn, path, request).await?;
            self.changed = true;
            return Ok(());
        }
        Err(too_many())
    }

    async fn mend_sub_paths(&mut self, target: &Path) -> Result<(), Trouble> {
        let (steward, table) = (self.steward, self.steward.table()?);
        let sub_paths = steward.parts.kubelet.sub_paths(target, &table);
        // Kubelet clears a deleted pod's subPaths before it calls us, one layer at each try.
        // If we laid ours again in between, the pod would never end.
        let covered = self.record(target).map(|it| it.covered).unwrap_or_default();
        let laid_bare = covered.iter().find_map(|it| match table.stack(it) {
            [floor] => Some(floor),
            _ => None,
        });
        let mut result = Ok(());
        for view in &sub_paths {
            result = result.and(match laid_bare {
                None => self.mend_view(target, view).await,
                Some(outer) => self.lift_from_within(outer, target, view).await,
            });
        }
        result
    }

    /// A layer on a subPath also appears inside the floor of any that holds its directory, and
    /// keeps kubelet from unmounting that one.
    async fn lift_from_within(
        &self,
        outer: &Mount,
        target: &Path,
        view: &Path,
    ) -> Result<(), Trouble> {
        let (steward, spot) = (self.steward, self.steward.glance(view)?);
        let root = spot.stack.first().and_then(|it| it.root.as_ref());
        let is_within = root
            .zip(outer.root.as_ref())
            .is_some_and(|(it, outer)| it.starts_with(outer));
        if is_within && let Some(permit) = decide_uncovering(&spot, &steward.parts.policy) {
            self.note_covered(target, |it| it.retain(|path| path != view));
            steward.mounter.unmount(permit).await?;
        }
        Ok(())
    }

    /// `view` is a path that a container is given: `target` itself, or a subPath of it.
    async fn mend_view(&mut self, target: &Path, view: &Path) -> Result<(), Trouble> {
        let (steward, record) = (self.steward, self.record(target));
        let (mut source, mut uncovered) = (None, false);
        for _ in 0..MOST_STEPS {
            let (spot, table) = (steward.observe(view).await?, steward.table()?);
            let mut peers = spot.top().into_iter().flat_map(|it| table.peers(it));
            let shared = peers.any(|it| steward.parts.kubelet.is_in_another_pod(&it.path, view));
            // Kubelet makes a subPath that is missing by itself.
            let record = record
                .as_ref()
                .filter(|_| view == target || spot.top().is_some());
            let known = record.map(Target::known);
            let (permit, record) = match (
                decide_target(&spot, known, shared, &steward.parts.policy)?,
                record,
            ) {
                (Remedy::Unmount(permit), _) => {
                    self.note_covered(target, |it| it.retain(|path| path != view));
                    steward.mounter.unmount(permit).await?;
                    uncovered = true;
                    continue;
                }
                (Remedy::Mount(permit), Some(record)) => (permit, record),
                (Remedy::Unneeded | Remedy::Mount(_), _) => {
                    // The floor has come back to life, but containers that began on the layer have not.
                    if uncovered {
                        self.note_mending(target, true);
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
                        floor.root.clone().ok_or(Trouble::LostDirectory)?
                    }
                    _ => root,
                },
                restrictions: floor
                    .as_ref()
                    .map_or(record.restrictions, |it| it.restrictions),
                source,
            };
            // Noted first: after a crash in between, nobody would tell the pod or lift the layer.
            self.note_mending(target, floor.is_some());
            steward.mounter.cover(permit, layer).await?;
            self.note_covered(target, |it| match view == target {
                true => it.clear(),
                false => it.extend([view.to_owned()]),
            });
            steward.usable(self.turn, view).await?;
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
    ) -> Result<(Mount, PathBuf), Trouble> {
        let (steward, no_entry) = (self.steward, Trouble::NoEntry(Fault::Missing));
        let (mount, root) = match (&record.origin, &self.staging) {
            _ if view != target => (steward.usable(self.turn, target).await?, None),
            (_, Some(trouble)) => return Err(trouble.clone()),
            (Origin::Staging { root }, None) => {
                let stage = steward.journal.entry(&self.turn.volume).stage;
                let path = stage.ok_or(no_entry)?.path;
                (steward.usable(self.turn, &path).await?, Some(root.clone()))
            }
            (Origin::Publish { request }, None) => {
                let request = request.as_ref().ok_or(no_entry)?;
                (
                    steward.publish_spare(self.turn, target, request).await?,
                    None,
                )
            }
        };
        let root = root.or_else(|| mount.root.clone());
        Ok((mount, root.ok_or(Trouble::LostDirectory)?))
    }

    fn record(&self, target: &Path) -> Option<Target> {
        let mut entry = self.steward.journal.entry(&self.turn.volume);
        entry.targets.remove(target)
    }

    fn note_covered(&self, target: &Path, change: impl FnOnce(&mut BTreeSet<PathBuf>)) {
        self.steward.journal.update(&self.turn.volume, |entry| {
            if let Some(record) = entry.targets.get_mut(target) {
                change(&mut record.covered);
            }
        });
    }

    fn note_mending(&self, target: &Path, over_floor: bool) {
        let at = self.steward.parts.runtime.now().wall;
        self.steward.journal.update(&self.turn.volume, |entry| {
            if let Some(record) = entry.targets.get_mut(target) {
                let earlier = record.mending.and_then(|it| it.first_covered);
                let first_covered = earlier.or(over_floor.then_some(at));
                record.mending = Some(Mending { at, first_covered });
            }
        });
    }
}

impl Steward {
    /// Unmounts what is dead at a path that no live pod sees, and says whether there was any.
    pub(super) async fn clear(&self, turn: &Turn, path: &Path) -> Result<bool, Trouble> {
        for cleared in 0..MOST_STEPS {
            let spot = self.observe(path).await?;
            let Some(permit) = decide_clearing(&spot, &self.parts.policy) else {
                return Ok(cleared > 0);
            };
            self.mounter.unmount(permit).await?;
            self.note_disturbed(turn, path, true);
            // A dead disk has nothing left to write.
            self.journal.update(&turn.volume, |entry| {
                if let Some(leaving) = entry.leaving.get_mut(path) {
                    leaving.is_disk = false;
                }
            });
            tracing::info!(volume = %turn.volume, reason = "cleared", path = printable(&path.to_string_lossy()), "unmounted a dead mount");
        }
        Err(too_many())
    }
}

fn too_many() -> Trouble {
    Trouble::Failed(format!("there are over {MOST_STEPS} mounts on one path"))
}
