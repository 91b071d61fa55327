//! Whether a pod whose mount died needs a restart, and whether we may give it one.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Now, Permit, Pod, PodStage, Policy, Trouble};

/// How long kubelet may take to report that a container has started or crashed.
const STATUS_LAG: Duration = Duration::from_secs(5);

/// A pod that replaced an evicted one is left alone for this long, so that evictions cannot loop.
pub const EVICTION_PAUSE: Duration = Duration::from_secs(10 * 60);

/// When we changed what a target shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mending {
    pub at: Timestamp,
    /// When we first covered a dead mount there; `None` if the mount was only ever missing.
    pub first_covered: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Harm {
    Mended(Mending),
    Broken {
        trouble: Trouble,
        since: Timestamp,
        /// Nothing is mounted on the host, which says nothing of the mounts that containers keep.
        is_bare: bool,
    },
}

/// A running container that mounts the volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Container {
    pub started: Timestamp,
    /// Whether mounts made on the host appear in it.
    pub follows_host: bool,
    /// How long its liveness probe needs to restart it.
    pub liveness: Option<Duration>,
}

impl Container {
    /// A container keeps the mount that was on top when it started. Only the floor gets new layers.
    fn misses(self, mending: Mending) -> bool {
        // Kubernetes keeps whole seconds.
        let started_before = |then: Timestamp| self.started.as_second() < then.as_second();
        let follows_floor = self.follows_host && mending.first_covered.is_some_and(started_before);
        started_before(mending.at) && !follows_floor
    }
}

/// A pod, as a user of one volume.
#[derive(Clone, Debug)]
pub struct Tenant {
    pub pod: Pod,
    pub created: Option<Timestamp>,
    pub containers: Vec<Container>,
    /// Whether its claim asks us to keep our hands off.
    pub opted_out: bool,
    pub read_at: Now,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Evict(pub Pod);

#[derive(Debug)]
pub enum Restart {
    Unneeded,
    /// A repair or a liveness probe may yet spare the pod.
    NotYet,
    /// For a person to do.
    Needed,
    Evict(Permit<Evict>),
}

/// `evictions`: when we asked to evict other pods for the same volume.
pub fn decide_restart(
    tenant: &Tenant,
    harm: &Harm,
    evictions: &[Timestamp],
    policy: &Policy,
) -> Restart {
    let now = tenant.read_at;
    if !matches!(tenant.pod.stage, PodStage::Running | PodStage::Waiting) {
        return Restart::Unneeded;
    }
    let (since, patience, proven) = match harm {
        Harm::Broken { trouble, .. } if !trouble.needs_restart() => return Restart::NotYet,
        Harm::Broken { since, is_bare, .. } => (*since, Duration::ZERO, !is_bare),
        Harm::Mended(mending) => {
            let stale = tenant.containers.iter().filter(|it| it.misses(*mending));
            // One container that nothing will restart settles it for the pod.
            match stale.map(|it| it.liveness.unwrap_or_default()).min() {
                Some(patience) => (mending.at, patience, mending.first_covered.is_some()),
                None if now.age_of(mending.at) < STATUS_LAG => return Restart::NotYet,
                None => return Restart::Unneeded,
            }
        }
    };
    if now.age_of(since) < STATUS_LAG + patience {
        return Restart::NotYet;
    }
    let would_loop = evictions.iter().any(|&then| {
        let is_older = tenant
            .created
            .is_some_and(|it| it.as_second() < then.as_second());
        !is_older && now.age_of(then) < EVICTION_PAUSE
    });
    let allowed = policy.evict_pods && !policy.dry_run && !tenant.opted_out;
    if allowed && proven && tenant.pod.has_controller && !would_loop {
        Restart::Evict(Permit::new(Evict(tenant.pod.clone()), now))
    } else {
        Restart::Needed
    }
}
