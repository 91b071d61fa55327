//! Leader election on our Lease.

use std::time::{Duration, Instant};

use super::{Annotation, ClusterClient, DRY_RUN_NOTICE_PERIOD, Feature, LeaderLease, Outcome};
use crate::runtime::{self, before, lock, sleep_until};

/// A leader that cannot renew stops this long after its last renewal began.
const TERM: Duration = Duration::from_secs(7);

const TICK: Duration = Duration::from_secs(2);

impl ClusterClient {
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
                    () = self.until_not_leading() => tracing::warn!("no longer leading"),
                    () = work() => return,
                }
            }
        };
        tokio::select! {
            biased;
            () = self.campaign(on_tick) => {}
            () = lead => {}
            () = self.announce_dry_run(), if self.role.dry_run => {}
        }
    }

    async fn announce_dry_run(&self) {
        loop {
            self.api.announce_dry_run().await;
            tokio::time::sleep(DRY_RUN_NOTICE_PERIOD).await;
        }
    }

    async fn until_not_leading(&self) {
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

    /// Lets a successor start at once. Call it only after the reconciler has stopped.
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

    async fn hold(&self, lease: Option<LeaderLease>, holder: Option<String>) -> Outcome<()> {
        let forgets_pause = lease.iter().any(|it| !it.paused && it.paused_by.is_some());
        let version = lease.map(|it| it.version);
        self.api
            .annotate(Annotation::Lead {
                version,
                holder,
                standalone: self.role.standalone,
                forgets_pause,
            })
            .await
    }
}
