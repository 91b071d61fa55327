//! Reads the cloud at intervals while all seems well, to find drift and wrong provider IDs.

use std::time::Duration;

use futures::future::join_all;

use super::Reconciler;
use crate::repair::{DriftCheck, ProviderIdChecks};
use crate::runtime::{self, sleep_until};

/// Keeps a sweep under 2 requests a second, a tenth of what EC2 allows an account. With 200
/// volumes in each, 5,000 fit in one period.
const BATCH_GAP: Duration = Duration::from_millis(600);

/// How often we look for a node whose provider ID is due to be checked.
const PROVIDER_ID_POLL: Duration = Duration::from_secs(5);

impl Reconciler<'_> {
    pub(super) async fn check_provider_ids(&self) {
        let limits = self.repair.observer.cloud.limits();
        let mut checks = ProviderIdChecks::new(self.repair);
        loop {
            let pause = match checks.check_some(limits.batch).await {
                true => limits.lasting_poll(),
                false => PROVIDER_ID_POLL,
            };
            tokio::time::sleep(pause).await;
        }
    }

    pub(super) async fn sweep(&self) {
        let (drift, limits) = (
            DriftCheck::new(self.repair, &self.evictions),
            self.repair.observer.cloud.limits(),
        );
        loop {
            while self.cluster.view.read().ready().is_err() {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
            let (began, volumes) = (runtime::instant(), drift.volumes());
            let batches = volumes.chunks(limits.sweep_batch).zip(0..);
            join_all(batches.map(async |(batch, number)| {
                sleep_until(began + BATCH_GAP.max(limits.reads.every * 2) * number).await;
                drift.check(batch).await;
            }))
            .await;
            sleep_until(began + limits.sweep_period.max(PROVIDER_ID_POLL)).await;
        }
    }
}
