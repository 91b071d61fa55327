//! Whether a pod whose mount died needs a restart, and whether we may give it one.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Now, Permit, Pod, PodStage, Policy, RepairError};

/// How long kubelet may take to report that a container has started or crashed.
const STATUS_LAG: Duration = Duration::from_secs(5);

/// A pod that replaced an evicted one is left alone for this long, so that evictions cannot loop.
pub const EVICTION_PAUSE: Duration = Duration::from_secs(10 * 60);

/// When we repaired a target. The journal stores this.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RepairTimes {
    /// The latest repair.
    pub at: Timestamp,
    /// When we first put a layer on a dead mount there; `None` if the mount was only ever missing.
    #[serde(rename = "first_covered")]
    pub first_layer_at: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TargetStatus {
    Repaired(RepairTimes),
    Broken {
        error: RepairError,
        since: Timestamp,
        /// Whether nothing is mounted on the host. The containers' own mounts may then still work.
        is_bare: bool,
    },
}

/// A running container that mounts the volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RunningContainer {
    pub started: Timestamp,
    /// Whether mounts made on the host appear in it.
    pub follows_host: bool,
    /// How long its liveness probe needs to restart it.
    pub liveness: Option<Duration>,
}

impl RunningContainer {
    /// A container keeps the mount that was on top when it started. It sees a later layer only if
    /// it follows the host and started on the floor, since that is where layers are added.
    fn has_stale_mount(self, repaired: RepairTimes) -> bool {
        // Kubernetes keeps whole seconds.
        let started_before = |then: Timestamp| self.started.as_second() < then.as_second();
        let follows_floor =
            self.follows_host && repaired.first_layer_at.is_some_and(started_before);
        started_before(repaired.at) && !follows_floor
    }
}

/// A pod, as a user of one volume.
#[derive(Clone, Debug)]
pub struct VolumeConsumer {
    pub pod: Pod,
    pub created: Option<Timestamp>,
    pub containers: Vec<RunningContainer>,
    /// Whether its claim has the opt-out annotation.
    pub opted_out: bool,
    pub read_at: Now,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Evict(pub Pod);

#[derive(Debug)]
pub enum RestartDecision {
    Unneeded,
    /// A repair or a liveness probe may yet spare the pod.
    NotYet,
    /// The pod needs a restart, but we may not evict it.
    Needed,
    Evict(Permit<Evict>),
}

/// `evictions`: when we asked to evict other pods for the same volume.
pub fn decide_restart(
    consumer: &VolumeConsumer,
    status: &TargetStatus,
    evictions: &[Timestamp],
    policy: &Policy,
) -> RestartDecision {
    let now = consumer.read_at;
    if !matches!(consumer.pod.stage, PodStage::Running | PodStage::Waiting) {
        return RestartDecision::Unneeded;
    }
    let (since, patience, proven) = match status {
        TargetStatus::Broken { error, .. } if !error.needs_restart() => {
            return RestartDecision::NotYet;
        }
        TargetStatus::Broken { since, is_bare, .. } => (*since, Duration::ZERO, !is_bare),
        TargetStatus::Repaired(repaired) => {
            let stale = consumer
                .containers
                .iter()
                .filter(|it| it.has_stale_mount(*repaired));
            // A container with no liveness probe will never restart by itself, so we do not wait.
            match stale.map(|it| it.liveness.unwrap_or_default()).min() {
                Some(patience) => (repaired.at, patience, repaired.first_layer_at.is_some()),
                None if now.age_of(repaired.at) < STATUS_LAG => return RestartDecision::NotYet,
                None => return RestartDecision::Unneeded,
            }
        }
    };
    if now.age_of(since) < STATUS_LAG + patience {
        return RestartDecision::NotYet;
    }
    let would_loop = evictions.iter().any(|&then| {
        let is_older = consumer
            .created
            .is_some_and(|it| it.as_second() < then.as_second());
        !is_older && now.age_of(then) < EVICTION_PAUSE
    });
    let allowed = policy.evict_pods && !policy.dry_run && !consumer.opted_out;
    if allowed && proven && consumer.pod.has_controller && !would_loop {
        RestartDecision::Evict(Permit::new(Evict(consumer.pod.clone()), now))
    } else {
        RestartDecision::Needed
    }
}
