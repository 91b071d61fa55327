//! The targets whose pods may need a word or a restart.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use tokio::sync::Notify;

use crate::runtime::lock;
use crate::safety::{TargetStatus, VolumeId};

#[derive(Clone)]
pub struct AffectedTarget {
    pub volume: VolumeId,
    pub status: TargetStatus,
    /// Whether the pod has been found to need nothing more.
    settled: bool,
}

#[derive(Default)]
pub struct AffectedTargets {
    targets: Mutex<BTreeMap<PathBuf, AffectedTarget>>,
    pub changed: Notify,
}

impl AffectedTargets {
    pub fn set(&self, volume: &VolumeId, target: &Path, status: Option<TargetStatus>) {
        let mut targets = lock(&self.targets);
        let Some(status) = status else {
            targets.remove(target);
            return;
        };
        let is_old = targets
            .get(target)
            .is_some_and(|it| match (&it.status, &status) {
                (
                    TargetStatus::Broken {
                        error: old,
                        is_bare: was_bare,
                        ..
                    },
                    TargetStatus::Broken { error, is_bare, .. },
                ) => (old, was_bare) == (error, is_bare),
                (old, new) => old == new,
            });
        if !is_old {
            let affected = AffectedTarget {
                volume: volume.clone(),
                status,
                settled: false,
            };
            targets.insert(target.to_owned(), affected);
            self.changed.notify_one();
        }
    }

    pub fn keep_only(&self, volume: &VolumeId, targets: &BTreeSet<PathBuf>) {
        lock(&self.targets).retain(|path, it| it.volume != *volume || targets.contains(path));
    }

    pub fn has_broken(&self, volume: &VolumeId) -> bool {
        let is_broken = |it: &AffectedTarget| matches!(it.status, TargetStatus::Broken { .. });
        lock(&self.targets)
            .values()
            .any(|it| it.volume == *volume && is_broken(it))
    }

    pub fn open(&self) -> Vec<(PathBuf, AffectedTarget)> {
        let targets = lock(&self.targets);
        let open = targets.iter().filter(|(_, it)| !it.settled);
        open.map(|(path, it)| (path.clone(), it.clone())).collect()
    }

    /// Whether nothing has happened to `target` since `status` was read.
    pub fn is_current(&self, target: &Path, status: &TargetStatus) -> bool {
        lock(&self.targets)
            .get(target)
            .is_some_and(|it| it.status == *status)
    }

    pub fn settle(&self, target: &Path, status: &TargetStatus) {
        if let Some(affected) = lock(&self.targets).get_mut(target) {
            affected.settled |= affected.status == *status;
        }
    }
}
