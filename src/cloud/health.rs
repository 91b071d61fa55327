//! Reads the platform's own checks of running machines. Nothing else may suffer if that fails.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures::FutureExt;

use super::batch::Batcher;
use super::budget::{Budget, Rate};
use super::source::MachineSource;
use crate::runtime::{self, Runtime, lock};
use crate::safety::{CloudFault, FaultKind, InstanceId, Lookup, MachineHealth};
use crate::telemetry::Metrics;

/// Short, so that a read which hangs leaves time to use the permit for a fence.
const TIMEOUT: Duration = Duration::from_secs(3);

/// A read that was denied is not tried again for this long. More often would fill the account's
/// audit log, and set off the alert on failing requests.
const DENIAL_LASTS: Duration = Duration::from_secs(10 * 60);

pub struct HealthReader {
    batcher: Arc<Batcher<InstanceId, MachineHealth>>,
    denial: Mutex<Option<(Instant, CloudFault)>>,
}

impl HealthReader {
    /// `None` if the platform has no such read.
    pub fn new(
        source: &Arc<dyn MachineSource>,
        runtime: &Runtime,
        metrics: &Arc<Metrics>,
    ) -> Option<Self> {
        let (size, reads) = (source.health_batch()?, source.limits().reads);
        // A budget of its own, so that these reads never hold up one that shows a machine dead.
        let budget = Arc::new(Budget::new(Rate::new(reads.burst, reads.every * 3)));
        let (source, counts) = (Arc::clone(source), Arc::clone(metrics));
        let batcher = Batcher::new(runtime.clone(), budget, size, move |ids| {
            let (source, counts) = (Arc::clone(&source), Arc::clone(&counts));
            async move { counts.cloud_request("read_health", source.health(&ids).await) }.boxed()
        });
        let denial = Mutex::default();
        Some(Self { batcher, denial })
    }

    pub async fn get(&self, id: &InstanceId) -> MachineHealth {
        if let Some(fault) = self.recent_denial() {
            return MachineHealth::Unread(fault);
        }
        let late = || CloudFault::new("the read", FaultKind::Unanswered, "no answer in time");
        let lookup = tokio::time::timeout(TIMEOUT, self.batcher.get(id)).await;
        match lookup.unwrap_or_else(|_| Lookup::Failed(late())) {
            Lookup::Found(health) => health,
            Lookup::NotFound => MachineHealth::Unreported("the cloud has no checks of the machine"),
            Lookup::Failed(fault) => {
                if fault.kind == FaultKind::Denied && self.recent_denial().is_none() {
                    tracing::warn!(%fault, "cannot tell a hung machine from a silent one");
                    *lock(&self.denial) = Some((runtime::instant(), fault.clone()));
                }
                MachineHealth::Unread(fault)
            }
        }
    }

    fn recent_denial(&self) -> Option<CloudFault> {
        let (at, fault) = lock(&self.denial).clone()?;
        (runtime::instant() < at + DENIAL_LASTS).then_some(fault)
    }
}
