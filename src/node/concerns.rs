//! The targets whose pods may need a word or a restart.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use tokio::sync::Notify;

use crate::runtime::lock;
use crate::safety::{Harm, VolumeId};

#[derive(Clone)]
pub struct Concern {
    pub volume: VolumeId,
    pub harm: Harm,
    /// Whether the pod has been found to need nothing more.
    settled: bool,
}

#[derive(Default)]
pub struct Concerns {
    targets: Mutex<BTreeMap<PathBuf, Concern>>,
    pub changed: Notify,
}

impl Concerns {
    pub fn set(&self, volume: &VolumeId, target: &Path, harm: Option<Harm>) {
        let mut targets = lock(&self.targets);
        let Some(harm) = harm else {
            targets.remove(target);
            return;
        };
        let is_old = targets
            .get(target)
            .is_some_and(|it| match (&it.harm, &harm) {
                (
                    Harm::Broken {
                        trouble: old,
                        is_bare: was_bare,
                        ..
                    },
                    Harm::Broken {
                        trouble, is_bare, ..
                    },
                ) => (old, was_bare) == (trouble, is_bare),
                (old, new) => old == new,
            });
        if !is_old {
            let concern = Concern {
                volume: volume.clone(),
                harm,
                settled: false,
            };
            targets.insert(target.to_owned(), concern);
            self.changed.notify_one();
        }
    }

    pub fn keep_only(&self, volume: &VolumeId, targets: &BTreeSet<PathBuf>) {
        lock(&self.targets).retain(|path, it| it.volume != *volume || targets.contains(path));
    }

    pub fn has_broken(&self, volume: &VolumeId) -> bool {
        let is_broken = |it: &Concern| matches!(it.harm, Harm::Broken { .. });
        lock(&self.targets)
            .values()
            .any(|it| it.volume == *volume && is_broken(it))
    }

    pub fn open(&self) -> Vec<(PathBuf, Concern)> {
        let targets = lock(&self.targets);
        let open = targets.iter().filter(|(_, it)| !it.settled);
        open.map(|(path, it)| (path.clone(), it.clone())).collect()
    }

    /// Whether nothing has happened to `target` since `harm` was read.
    pub fn stands(&self, target: &Path, harm: &Harm) -> bool {
        lock(&self.targets)
            .get(target)
            .is_some_and(|it| it.harm == *harm)
    }

    pub fn settle(&self, target: &Path, harm: &Harm) {
        if let Some(concern) = lock(&self.targets).get_mut(target) {
            concern.settled |= concern.harm == *harm;
        }
    }
}
