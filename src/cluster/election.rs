//! Our Lease. It elects the replica that runs the loop, keeps a sidecar and a standalone
//! controller from both acting, and carries the pause switch.

use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::{ClusterClient, Entry, Feature, Outcome};
use crate::runtime::{self, before, lock, sleep_until};
use crate::safety::{Stamp, Version};

/// Shorter than a node's silence needs to be, so that a successor is in place by the time a
/// leader's own node is found dead.
pub const LEASE_LIFE: Duration = Duration::from_secs(10);

/// A leader that cannot renew stops this long after its last renewal began.
const TERM: Duration = Duration::from_secs(7);

const TICK: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LeaderLease {
    pub version: Version,
    pub holder: Option<String>,
    pub renewed: Option<Timestamp>,
    pub standalone: bool,
    pub paused: bool,
    pub last_fence: Option<Stamp>,
}

#[derive(Clone, Debug)]
pub struct Role {
    /// Unique to this process.
    pub identity: String,
    pub standalone: bool,
    /// Runs the loop without the Lease, since it changes nothing.
    pub dry_run: bool,
    /// Set for a command that a person runs. It needs no Lease, and no pause stops it.
    pub named_target: Option<NamedTarget>,
}

/// What a person has named.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NamedTarget {
    /// Its volumes may be other people's, so opt-outs hold.
    Node,
    /// A volume is opted out so that a person can handle it.
    Volume,
}

impl Role {
    /// Judges as the controller does, and changes nothing.
    pub fn onlooker() -> Self {
        Self {
            identity: String::new(),
            standalone: false,
            dry_run: true,
            named_target: None,
        }
    }

    pub fn person(named_target: NamedTarget) -> Self {
        Self {
            dry_run: false,
            named_target: Some(named_target),
            ..Self::onlooker()
        }
    }

    /// Whether it must hold the Lease to act.
    pub(super) fn contends(&self) -> bool {
        !self.dry_run && self.named_target.is_none()
    }
}

#[derive(Default)]
pub(super) struct LeaderState {
    pub lease: Option<LeaderLease>,
    /// When the Lease runs out, by our own clock, unless we see it renewed.
    held_until: Option<Instant>,
    leading_until: Option<Instant>,
}

impl LeaderState {
    fn saw(&mut self, lease: Option<LeaderLease>) {
        let term = |it: &Option<LeaderLease>| it.as_ref().map(|it| (it.holder.clone(), it.renewed));
        if term(&lease) != term(&self.lease) {
            let holder = lease.as_ref().and_then(|it| it.holder.as_ref());
            self.held_until = holder.map(|_| runtime::instant() + LEASE_LIFE);
        }
        self.lease = lease;
    }

    pub fn rival(&self, identity: &str) -> Option<&LeaderLease> {
        let held = self.held_until.is_some_and(|it| runtime::instant() < it);
        self.lease
            .as_ref()
            .filter(|it| held && it.holder.as_deref() != Some(identity))
    }
}

impl ClusterClient {
    pub fn leads(&self) -> bool {
        !self.role.contends()
            || lock(&self.leader_state)
                .leading_until
                .is_some_and(|it| runtime::instant() < it)
    }

    /// Runs `work` whenever we lead, and drops it the moment that we do not. `on_tick` is told
    /// whether we lead and whether we are paused.
    pub async fn while_leading<F: Future<Output = ()>>(
        &self,
        on_tick: impl Fn(bool, bool),
        work: impl Fn() -> F,
    ) {
        let lead = async {
            loop {
                if !self.leads() {
                    self.leader_state_changed.notified().await;
                    continue;
                }
                tracing::info!(dry_run = self.role.dry_run, "leading");
                tokio::select! {
                    biased;
                    () = self.deposed() => tracing::warn!("no longer leading"),
                    () = work() => return,
                }
            }
        };
        tokio::select! {
            biased;
            () = self.campaign(on_tick) => {}
            () = lead => {}
        }
    }

    async fn deposed(&self) {
        while self.leads() {
            let until = lock(&self.leader_state).leading_until;
            before(until, self.leader_state_changed.notified()).await;
        }
    }

    async fn campaign(&self, on_tick: impl Fn(bool, bool)) {
        let mut failing = false;
        loop {
            let began = runtime::instant();
            let result = self.contend(began).await;
            match &result {
                Err(fault) if !failing => tracing::warn!(%fault, "cannot read or write our Lease"),
                _ => {}
            }
            failing = result.is_err();
            on_tick(self.leads(), self.last_lease().is_some_and(|it| it.paused));
            self.leader_state_changed.notify_one();
            let vacant_at = lock(&self.leader_state)
                .held_until
                .filter(|it| *it > runtime::instant());
            sleep_until(vacant_at.map_or(began + TICK, |it| it.min(began + TICK))).await;
        }
    }

    async fn contend(&self, began: Instant) -> Outcome<()> {
        let lease = self.lease().await?;
        if lock(&self.leader_state)
            .rival(&self.role.identity)
            .is_some()
        {
            lock(&self.leader_state).leading_until = None;
            return Ok(());
        }
        // A replica that can do nothing must not keep the Lease from one that can.
        let able = {
            let cache = self.view.read();
            cache.ready().is_ok() && cache.lacks(&[Feature::Lead]).is_none()
        };
        if able && !self.role.dry_run {
            self.hold(lease, Some(self.role.identity.clone())).await?;
            lock(&self.leader_state).leading_until = Some(began + TERM);
        }
        Ok(())
    }

    /// Lets a successor start at once. Call it only after the loop has stopped.
    pub async fn resign(&self) -> Outcome<()> {
        if lock(&self.leader_state).leading_until.take().is_none() {
            return Ok(());
        }
        match self.lease().await? {
            Some(lease) if lease.holder.as_ref() == Some(&self.role.identity) => {
                self.hold(Some(lease), None).await
            }
            _ => Ok(()),
        }
    }

    /// Reads the Lease past the cache.
    pub async fn lease(&self) -> Outcome<Option<LeaderLease>> {
        let lease = self.api.lease().await?;
        lock(&self.leader_state).saw(lease.clone());
        Ok(lease)
    }

    async fn hold(&self, lease: Option<LeaderLease>, holder: Option<String>) -> Outcome<()> {
        let version = lease.map(|it| it.version);
        self.api
            .keep(Entry::Lead {
                version,
                holder,
                standalone: self.role.standalone,
            })
            .await
    }
}
