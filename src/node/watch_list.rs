//! Which mounts are this driver's: those in the journal, and those that kubelet's files name.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use super::MountManager;
use super::journal::Entries;
use super::kubelet::{spare_of, volume_data};
use super::table::MountTable;
use crate::safety::{Mount, RepairResult, VolumeId};

type Volumes = BTreeMap<VolumeId, Watched>;

#[derive(Clone, Default)]
pub struct Watched {
    pub staging: BTreeSet<PathBuf>,
    pub targets: BTreeSet<PathBuf>,
    /// The top mount of each path that has one.
    pub mounts: Vec<Mount>,
    /// Whether the table alone shows something amiss: a mount is missing, a subPath is of
    /// another file system than its target, or a repair has left its spare path behind.
    pub looks_broken: bool,
}

/// The list, with the mount table and the journal that it was made from.
#[derive(Default)]
pub struct WatchList {
    table: Arc<MountTable>,
    entries: Arc<Entries>,
    volumes: Volumes,
}

impl WatchList {
    /// Makes the list again only if the mount table or the journal has changed.
    pub(super) fn refresh(&mut self, manager: &MountManager) -> RepairResult<&Volumes> {
        let (table, entries) = (manager.context.mounts.current()?, manager.journal.entries());
        if !Arc::ptr_eq(&self.table, &table) || !Arc::ptr_eq(&self.entries, &entries) {
            manager.prober.forget_unmounted(&table);
            self.volumes = list(manager, &table, &entries);
            (self.table, self.entries) = (table, entries);
        }
        Ok(&self.volumes)
    }
}

fn list(manager: &MountManager, table: &MountTable, entries: &Entries) -> Volumes {
    let kubelet = &manager.context.kubelet;
    let (mut volumes, mut recorded) = (Volumes::new(), BTreeSet::new());
    for (volume, entry) in entries {
        let watched = volumes.entry(volume.clone()).or_default();
        // Kubelet may finish a teardown without us, and then a repair must drop its record.
        watched.looks_broken =
            (entry.unpublishing.keys().chain(&entry.spares)).any(|it| table.top(it).is_none());
        watched.staging = entry.stage.iter().map(|it| it.path.clone()).collect();
        watched.targets = entry.targets.keys().cloned().collect();
        recorded.extend(
            entry
                .paths()
                .filter(|it| !entry.unpublishing.contains_key(*it)),
        );
    }
    for Mount { path, .. } in table.beneath(kubelet.path()) {
        let is_staging = kubelet.is_staging(path);
        if (is_staging || kubelet.pod_volume(path).is_some())
            && !recorded.contains(path)
            && let Some(data) = volume_data(path)
            && data.driver_name == manager.journal.driver
        {
            let watched = volumes.entry(data.volume_handle).or_default();
            match is_staging {
                true => watched.staging.insert(path.clone()),
                false => watched.targets.insert(path.clone()),
            };
        }
    }
    for (volume, watched) in &mut volumes {
        let stage = entries.get(volume).and_then(|it| it.stage.as_ref());
        let never_mounted = stage.filter(|it| it.medium.is_none()).map(|it| &it.path);
        for path in watched.staging.iter().chain(&watched.targets) {
            let Some(top) = table.top(path) else {
                // With no target left, no change of the table would tell us that kubelet has
                // unstaged a never-mounted path without us, so a repair must check for that.
                watched.looks_broken |= Some(path) != never_mounted || watched.targets.is_empty();
                continue;
            };
            let is_stale = |it: &PathBuf| table.top(it).is_some_and(|it| it.device != top.device);
            watched.looks_broken |= kubelet.sub_paths(path, table).iter().any(is_stale);
            watched.looks_broken |= table
                .top(&spare_of(path))
                .is_some_and(|it| it.device == top.device);
            watched.mounts.push(top.clone());
        }
    }
    volumes
}
