//! Finds dead mounts with no call arriving, and repairs each volume at its own pace.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use tokio::time::MissedTickBehavior;

use super::MountManager;
use super::kubelet::{is_abandoned, volume_data};
use super::repair::Repair;
use super::watch_list::{Paths, WatchList, Watched};
use crate::safety::{Health, RepairError, VolumeId};

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// What the watchdog remembers of a volume that is not well.
#[derive(Default)]
struct RepairState {
    under_repair: bool,
    /// After a failure: when to try again, and how long that pause was.
    retry: Option<(Instant, Duration)>,
    /// The reason last logged, so that a lasting fault is one line.
    told: Option<&'static str>,
}

impl RepairState {
    fn is_news(&mut self, reason: &'static str) -> bool {
        self.told.replace(reason) != Some(reason)
    }
}

impl MountManager {
    pub(super) async fn watch(self: Arc<Self>) {
        let mut rounds = tokio::time::interval(self.context.probe_interval);
        rounds.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut watch_list, mut states) = (None, BTreeMap::<VolumeId, RepairState>::new());
        let mut repairs = JoinSet::new();
        loop {
            tokio::select! {
                Some(ended) = repairs.join_next() => match ended {
                    Ok((volume, result)) => self.close(&mut states, volume, result),
                    Err(error) => tracing::error!(%error, "a repair broke off"),
                },
                _ = rounds.tick() => {
                    for (volume, paths) in self.round(&mut watch_list, &mut states).await {
                        repairs.spawn(Arc::clone(&self).repair_volume(volume, paths));
                    }
                }
            }
        }
    }

    /// Probes every volume, and gives those that are due for a repair.
    async fn round(
        &self,
        watch_list: &mut Option<WatchList>,
        states: &mut BTreeMap<VolumeId, RepairState>,
    ) -> Vec<(VolumeId, Paths)> {
        let (table, entries) = match self.table() {
            Ok(table) => (table, self.journal.entries()),
            Err(error) => {
                tracing::error!(detail = %error, "cannot look for dead mounts");
                return Vec::new();
            }
        };
        watch_list.take_if(|it| !it.is_of(&table, &entries));
        let volumes = &watch_list
            .get_or_insert_with(|| {
                self.prober.forget_unmounted(&table);
                WatchList::take(self, table, entries)
            })
            .volumes;
        states.retain(|volume, it| it.under_repair || volumes.contains_key(volume));
        // A probe of a disk would keep its mount busy just as the driver unmounts it.
        let idle = || {
            volumes
                .iter()
                .filter(|(volume, _)| !self.locks.is_busy(volume))
        };
        self.prober
            .probe_all(idle().flat_map(|(_, it)| &it.mounts))
            .await;

        let all = volumes.values().flat_map(|it| &it.mounts);
        let healths: Vec<_> = all.filter_map(|it| self.prober.health(it)).collect();
        self.context.metrics.set_mounts(&healths);
        idle()
            .filter(|(volume, watched)| self.is_due(states, volume, watched))
            .map(|(volume, watched)| (volume.clone(), watched.paths.clone()))
            .collect()
    }

    fn is_due(
        &self,
        states: &mut BTreeMap<VolumeId, RepairState>,
        volume: &VolumeId,
        watched: &Watched,
    ) -> bool {
        let healths = || {
            watched
                .mounts
                .iter()
                .filter_map(|it| self.prober.health(it))
        };
        let is_broken = watched.looks_broken || healths().any(|it| matches!(it, Health::Dead(_)));
        // A mount can come back by itself, and then its pods must not be evicted.
        if is_broken || self.affected.has_broken(volume) {
            let state = states.entry(volume.clone()).or_default();
            let is_due =
                !state.under_repair && state.retry.is_none_or(|(at, _)| Instant::now() >= at);
            state.under_repair |= is_due;
            return is_due;
        }
        if !healths().any(|it| it == Health::Hung) {
            states.remove(volume);
        } else if states.entry(volume.clone()).or_default().is_news("hung") {
            tracing::warn!(%volume, reason = "hung", "a mount does not answer, and is left alone");
            self.context.metrics.actions.refused("hung");
        }
        false
    }

    async fn repair_volume(
        self: Arc<Self>,
        volume: VolumeId,
        paths: Paths,
    ) -> (VolumeId, Result<(), RepairError>) {
        let guard = self.locks.lock_volume(&volume).await;
        self.retire_abandoned(&volume);
        let mut repair = Repair::begin(&self, &guard);
        for path in &paths.staging {
            repair.staging(path).await;
        }
        for path in &paths.targets {
            // One that is taken is being torn down.
            if let Some(_guard) = self.locks.try_lock_target(&volume, path) {
                repair.target(path).await;
            }
        }
        self.affected.keep_only(&volume, &paths.targets);
        (volume, repair.end())
    }

    /// Kubelet may have torn the volume down while its calls did not pass through us.
    fn retire_abandoned(&self, volume: &VolumeId) {
        let Ok(table) = self.table() else { return };
        let is_anothers = |path| volume_data(path).is_some_and(|it| it.volume_handle != *volume);
        let entry = self.journal.entry(volume);
        let over: Vec<&Path> = (entry.paths().map(AsRef::as_ref))
            .filter(|it| table.top(it).is_none() && (is_abandoned(it) || is_anothers(*it)))
            .collect();
        self.journal.update(volume, |entry| {
            entry.targets.retain(|path, _| !over.contains(&&**path));
            entry
                .unpublishing
                .retain(|path, _| !over.contains(&&**path));
            // Kubelet also cleans up after a Stage that failed under running pods.
            let is_unused = entry.targets.is_empty();
            entry
                .stage
                .take_if(|it| is_unused && over.contains(&&*it.path));
        });
    }

    fn close(
        &self,
        states: &mut BTreeMap<VolumeId, RepairState>,
        volume: VolumeId,
        result: Result<(), RepairError>,
    ) {
        let Err(error) = result else {
            states.remove(&volume);
            return;
        };
        let state = states.entry(volume.clone()).or_default();
        let failed = error.is_failure();
        let pause = state
            .retry
            .map_or(FIRST_PAUSE, |(_, last)| LONGEST_PAUSE.min(last * 2));
        state.under_repair = false;
        state.retry = failed.then(|| (Instant::now() + pause, pause));
        if state.is_news(error.code()) || failed {
            tracing::warn!(%volume, reason = error.code(), detail = %error, "a mount is broken");
            match error {
                RepairError::DryRun(_) => self.context.metrics.actions.dry_run("repair_mount"),
                _ if error.needs_restart() => self.context.metrics.actions.refused(error.code()),
                _ => {}
            }
        }
    }
}
