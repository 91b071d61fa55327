//! Whose turn it is to be evicted. These rules keep evictions from looping, and from taking down a
//! whole workload or a whole fleet at once.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{ClusterFault, NodeName, Now, Permit, Pod, PvName, Uid};

/// How long an eviction keeps a replacement, or another trial, from being evicted.
pub const EVICTION_PAUSE: Duration = Duration::from_secs(10 * 60);

/// At most [`BURST`] pods are evicted within this time.
const BURST_PERIOD: Duration = Duration::from_secs(30);
const BURST: usize = 10;

/// The least time between two evictions from one workload.
const WORKLOAD_GAP: Duration = Duration::from_secs(10);

/// An eviction that was asked for. The field names are a stored format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EvictionRecord {
    pub pod: Uid,
    pub owner: Uid,
    /// `None` for an inline volume.
    pub pv: Option<PvName>,
    pub at: Timestamp,
    /// Set until the replacement is seen to run, if nothing had shown that it would.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trial: Option<Trial>,
}

/// An eviction where only the new pod can show whether the volume mounts again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trial {
    pub driver: String,
    /// The node, if the volume is a disk.
    pub disk_on: Option<NodeName>,
}

impl EvictionRecord {
    /// A record from a node whose clock is far ahead must not hold up the others for ever.
    pub fn is_recent(&self, now: Now) -> bool {
        now.wall.duration_since(self.at).unsigned_abs() < EVICTION_PAUSE
    }

    /// A pod's creation is in whole seconds, and by the API server's clock.
    pub fn may_have_led_to(&self, created: Option<Timestamp>) -> bool {
        const CLOCK_SLACK_SECONDS: i64 = 3;
        created.is_none_or(|it| it.as_second() + CLOCK_SLACK_SECONDS >= self.at.as_second())
    }

    fn has_volume_of(&self, other: &Self) -> bool {
        self.pv.is_some() && self.pv == other.pv
    }

    /// Pods that share a disk on a node are one trial, since none of their replacements can start
    /// until all of them have left.
    fn is_other_trial(&self, next: &Self) -> bool {
        let both = self.trial.as_ref().zip(next.trial.as_ref());
        both.is_some_and(|(ours, its)| {
            let is_same_node = ours.disk_on.is_some() && ours.disk_on == its.disk_on;
            ours.driver == its.driver && !(is_same_node && self.has_volume_of(next))
        })
    }
}

/// Why a pod that needs a restart is not evicted now.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum EvictionHold {
    #[error("evictions are off")]
    Off,
    #[error("csi-unstick is paused")]
    Paused,
    #[error("its {0} has opted out")]
    OptedOut(&'static str),
    #[error("nothing would replace it")]
    NoController,
    #[error("its containers' own mounts may still work")]
    Unproven,
    #[error("a new pod would not get a working mount yet, since {0}")]
    NoWorkingMount(&'static str),
    #[error("it replaced a pod that was evicted less than 10 minutes ago")]
    WouldLoop,
    #[error(
        "another pod was evicted to see if a restart helps, and its replacement does not run yet"
    )]
    TrialRunning,
    #[error("other pods have just been evicted")]
    Paced,
    #[error(transparent)]
    Cluster(#[from] ClusterFault),
}

/// Whether so many pods, or one of the same workload, have just been evicted that `pod` must wait.
pub fn is_paced(pod: &Pod, history: &[EvictionRecord], now: Now) -> bool {
    let within = |time: Duration| {
        let others = history.iter().filter(|it| it.pod != pod.uid);
        others.filter(move |it| now.age_of(it.at) < time)
    };
    within(BURST_PERIOD).count() >= BURST
        || within(WORKLOAD_GAP).any(|it| Some(&it.owner) == pod.owner.as_ref())
}

/// A pod that the node's own evidence allows us to evict.
#[derive(Debug, PartialEq, Eq)]
pub struct EvictionCandidate {
    pub(super) pod: Pod,
    pub(super) created: Option<Timestamp>,
    pub(super) record: EvictionRecord,
    pub(super) read_at: Now,
}

/// What the rest of the cluster says about an eviction by a node sidecar.
#[derive(Clone, Debug, Default)]
pub struct EvictionControls {
    pub paused: bool,
    pub node_opted_out: bool,
    /// The evictions of all node sidecars.
    pub history: Vec<EvictionRecord>,
}

/// Stores `history`, whose last record is this eviction's, and only then evicts `pod`.
#[derive(Debug, PartialEq, Eq)]
pub struct Evict {
    pub pod: Pod,
    pub history: Vec<EvictionRecord>,
}

pub fn decide_turn(
    candidate: EvictionCandidate,
    controls: &EvictionControls,
) -> Result<Permit<Evict>, EvictionHold> {
    let (pod, next, now) = (candidate.pod, candidate.record, candidate.read_at);
    let mut history = controls.history.clone();
    history.retain(|it| it.is_recent(now) && it.pod != pod.uid);
    // A replacement for a pod with an inline or ephemeral volume has a volume of its own.
    let is_replaced = |it: &EvictionRecord| {
        (it.has_volume_of(&next) || it.owner == next.owner) && it.may_have_led_to(candidate.created)
    };
    if controls.paused {
        Err(EvictionHold::Paused)
    } else if controls.node_opted_out {
        Err(EvictionHold::OptedOut("Node"))
    } else if history.iter().any(is_replaced) {
        Err(EvictionHold::WouldLoop)
    } else if history.iter().any(|it| it.is_other_trial(&next)) {
        Err(EvictionHold::TrialRunning)
    } else if is_paced(&pod, &history, now) {
        Err(EvictionHold::Paced)
    } else {
        history.push(next);
        Ok(Permit::new(Evict { pod, history }, now))
    }
}
