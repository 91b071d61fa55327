//! Which mounts are this driver's: those in the journal, and those that kubelet's files name.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use super::MountManager;
use super::journal::Entries;
use super::kubelet::volume_data;
use super::table::MountTable;
use crate::safety::{Mount, VolumeId};

#[derive(Clone, Default)]
pub(super) struct Paths {
    pub staging: BTreeSet<PathBuf>,
    pub targets: BTreeSet<PathBuf>,
}

#[derive(Default)]
pub(super) struct Watched {
    pub paths: Paths,
    /// The top mount of each path that has one.
    pub mounts: Vec<Mount>,
    /// Whether the table alone shows something amiss: a mount is missing, or a subPath is of
    /// another file system than its target.
    pub looks_broken: bool,
}

/// Good for as long as neither the mount table nor the journal changes.
pub(super) struct WatchList {
    table: Arc<MountTable>,
    entries: Arc<Entries>,
    pub volumes: BTreeMap<VolumeId, Watched>,
}

impl WatchList {
    pub fn is_of(&self, table: &Arc<MountTable>, entries: &Arc<Entries>) -> bool {
        Arc::ptr_eq(&self.table, table) && Arc::ptr_eq(&self.entries, entries)
    }

    pub fn take(manager: &MountManager, table: Arc<MountTable>, entries: Arc<Entries>) -> Self {
        let kubelet = &manager.context.kubelet;
        let mut volumes: BTreeMap<VolumeId, Watched> = BTreeMap::new();
        for (volume, entry) in entries.iter() {
            let watched = volumes.entry(volume.clone()).or_default();
            // Kubelet may finish that teardown without us, and then its record must go.
            watched.looks_broken = entry.unpublishing.keys().any(|it| table.top(it).is_none());
            let paths = &mut watched.paths;
            paths
                .staging
                .extend(entry.stage.iter().map(|it| it.path.clone()));
            paths.targets.extend(entry.targets.keys().cloned());
        }
        let recorded: BTreeSet<_> = (entries.values())
            .flat_map(|it| {
                it.paths()
                    .filter(|path| !it.unpublishing.contains_key(*path))
            })
            .collect();
        for Mount { path, .. } in table.beneath(kubelet.path()) {
            let is_staging = kubelet.is_staging(path);
            if (is_staging || kubelet.pod_volume(path).is_some())
                && !recorded.contains(path)
                && let Some(data) =
                    volume_data(path).filter(|it| it.driver_name == manager.driver_name)
            {
                let paths = &mut volumes.entry(data.volume_handle).or_default().paths;
                let kind = if is_staging {
                    &mut paths.staging
                } else {
                    &mut paths.targets
                };
                kind.insert(path.clone());
            }
        }
        for (volume, watched) in &mut volumes {
            let Paths { staging, targets } = &watched.paths;
            let stage = entries.get(volume).and_then(|it| it.stage.as_ref());
            let always_bare = stage.filter(|it| it.medium.is_none()).map(|it| &it.path);
            for path in staging.iter().chain(targets) {
                let Some(top) = table.top(path) else {
                    watched.looks_broken |= Some(path) != always_bare;
                    continue;
                };
                let mut sub_paths = kubelet.sub_paths(path, &table).into_iter();
                watched.looks_broken |=
                    sub_paths.any(|it| table.top(&it).is_some_and(|it| it.device != top.device));
                watched.mounts.push(top.clone());
            }
        }
        Self {
            table,
            entries,
            volumes,
        }
    }
}
