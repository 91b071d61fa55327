//! Reads every volume from the cloud at intervals, to find drift.

use std::time::Duration;

use futures::future::join_all;

use super::Reconciler;
use crate::repair::DriftCheck;
use crate::runtime::{self, sleep_until};

/// Keeps a sweep under 2 requests a second, a tenth of what EC2 allows an account. With 200
/// volumes in each, 5,000 fit in one period.
const BATCH_GAP: Duration = Duration::from_millis(600);

impl Reconciler<'_> {
    pub(super) async fn sweep(&self) {
        let (drift, limits) = (
            DriftCheck::new(self.repair),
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
            sleep_until(began + limits.sweep_period).await;
        }
    }
}
