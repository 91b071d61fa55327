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
use super::volume::LockedVolume;
use super::watch_list::{WatchList, Watched};
use crate::safety::{Health, RepairError, RepairResult, VolumeId};

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// What the watchdog remembers of a volume that is broken or hung.
#[derive(Default)]
struct RepairState {
    is_running: bool,
    /// After a failure: when to try again, and how long that pause was.
    retry: Option<(Instant, Duration)>,
    /// The reason last logged, so that a lasting fault is one line.
    logged: Option<&'static str>,
}

impl RepairState {
    fn should_log(&mut self, reason: &'static str) -> bool {
        self.logged.replace(reason) != Some(reason)
    }
}

struct Watchdog {
    manager: Arc<MountManager>,
    states: BTreeMap<VolumeId, RepairState>,
    repairs: JoinSet<(VolumeId, RepairResult<()>)>,
}

pub(super) async fn run(manager: Arc<MountManager>) {
    let mut rounds = tokio::time::interval(manager.context.probe_interval);
    rounds.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut watch_list = WatchList::default();
    let mut watchdog = Watchdog {
        manager,
        states: BTreeMap::new(),
        repairs: JoinSet::new(),
    };
    loop {
        tokio::select! {
            Some(ended) = watchdog.repairs.join_next() => match ended {
                Ok((volume, Ok(()))) => drop(watchdog.states.remove(&volume)),
                Ok((volume, Err(error))) => watchdog.record_error(&volume, &error),
                Err(error) => tracing::error!(%error, "a repair broke off"),
            },
            _ = rounds.tick() => match watch_list.refresh(&watchdog.manager) {
                Ok(volumes) => watchdog.round(volumes).await,
                Err(error) => tracing::error!(detail = %error, "cannot look for dead mounts"),
            },
        }
    }
}

impl Watchdog {
    /// Probes every volume, and starts the repairs that are due.
    async fn round(&mut self, volumes: &BTreeMap<VolumeId, Watched>) {
        let manager = Arc::clone(&self.manager);
        self.states
            .retain(|id, it| it.is_running || volumes.contains_key(id));
        // A probe of a disk would keep its mount busy just as the driver unmounts it.
        let idle = || volumes.iter().filter(|(id, _)| !manager.locks.is_busy(id));
        let mounts = idle().flat_map(|(_, it)| &it.mounts);
        manager.prober.probe_all(mounts).await;

        let all = volumes.values().flat_map(|it| &it.mounts);
        let healths: Vec<_> = all.filter_map(|it| manager.prober.health(it)).collect();
        manager.context.metrics.set_mounts(&healths);
        for (id, watched) in idle() {
            if self.is_due(id, watched) {
                let (manager, id, watched) = (Arc::clone(&manager), id.clone(), watched.clone());
                self.repairs.spawn(async move {
                    let result = repair(&manager.lock(&id, None).await, &watched).await;
                    (id, result)
                });
            }
        }
    }

    fn is_due(&mut self, volume: &VolumeId, watched: &Watched) -> bool {
        let (manager, states) = (&self.manager, &mut self.states);
        let healths = || watched.mounts.iter().map(|it| manager.prober.health(it));
        let is_dead = healths().any(|it| matches!(it, Some(Health::Dead(_))));
        // A mount can come back by itself. A repair finds that out, and spares its pods an eviction.
        if is_dead || watched.looks_broken || manager.affected.has_broken(volume) {
            let state = states.entry(volume.clone()).or_default();
            let is_due =
                !state.is_running && state.retry.is_none_or(|(at, _)| Instant::now() >= at);
            state.is_running |= is_due;
            return is_due;
        }
        if !healths().any(|it| it == Some(Health::Hung)) {
            states.remove(volume);
        } else if states.entry(volume.clone()).or_default().should_log("hung") {
            tracing::warn!(%volume, reason = "hung", "a mount does not answer, and is left alone");
            manager.context.metrics.actions.refused("hung");
        }
        false
    }

    fn record_error(&mut self, volume: &VolumeId, error: &RepairError) {
        let state = self.states.entry(volume.clone()).or_default();
        let doubled = state.retry.map(|(_, last)| LONGEST_PAUSE.min(last * 2));
        let pause = doubled.unwrap_or(FIRST_PAUSE);
        state.is_running = false;
        state.retry = error.is_failure().then(|| (Instant::now() + pause, pause));
        if state.should_log(error.code()) || error.is_failure() {
            tracing::warn!(%volume, reason = error.code(), detail = %error, "a mount is broken");
            let actions = &self.manager.context.metrics.actions;
            match error {
                RepairError::DryRun(_) => actions.dry_run("repair_mount"),
                _ if error.needs_restart() => actions.refused(error.code()),
                _ => {}
            }
        }
    }
}

async fn repair(volume: &LockedVolume<'_>, watched: &Watched) -> RepairResult<()> {
    let (manager, id) = (volume.manager, &volume.id);
    forget_abandoned(volume);
    let mut repair = Repair::for_watchdog(volume);
    for path in &watched.staging {
        repair.staging(path).await;
    }
    for path in &watched.targets {
        // A target that someone else has locked is being torn down.
        if let Ok(_guard) = manager.locks.get(id, Some(path)).try_lock_owned() {
            repair.target(path).await;
        }
    }
    // A driver that repairs its own mounts leaves a target with none for a while.
    if manager.self_repair.is_none() {
        manager.affected.keep_only(id, &watched.targets);
    }
    repair.end()
}

/// Drops the records of paths that kubelet tore down while its calls did not pass through us.
fn forget_abandoned(volume: &LockedVolume) {
    let Ok(table) = volume.table() else { return };
    let is_over = |path: &Path| {
        let is_anothers = || volume_data(path).is_some_and(|it| it.volume_handle != volume.id);
        table.top(path).is_none() && (is_abandoned(path) || is_anothers())
    };
    volume.update(|entry| {
        entry.targets.retain(|path, _| !is_over(path));
        entry.unpublishing.retain(|path, _| !is_over(path));
        entry.spares.retain(|path| !is_over(path));
        // Kubelet also cleans up after a Stage that failed, though running pods still need it.
        let is_unused = entry.targets.is_empty();
        entry.stage.take_if(|it| is_unused && is_over(&it.path));
    });
}
