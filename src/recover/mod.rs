//! Observe, act and confirm for attachments. The proxy, the cluster loop and the CLI share all of it.

mod call;
mod hold;
mod intents;
mod memory;
mod observe;
mod operation;
mod patrol;
mod publish;
mod report;
mod sidecar;
mod traffic;
mod unpublish;
mod work;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::mpsc::UnboundedSender;

use crate::cloud::{Cloud, Gateway};
use crate::cluster::ClusterClient;
use crate::runtime::Runtime;
use crate::safety::Policy;
use crate::safety::limits::PLAIN_GRACE;
use crate::telemetry::Metrics;

#[cfg(test)]
pub use call::{Answer, Call, Ending};
pub use operation::{Phase, Request, Status};
pub use patrol::{ByHand, Withdrawal};
pub use sidecar::Sidecar;

pub struct Recovery {
    runtime: Runtime,
    started: Instant,
    cloud: Gateway,
    cluster: Option<Arc<ClusterClient>>,
    policy: Policy,
    metrics: Arc<Metrics>,
    memory: memory::Memory,
    traffic: traffic::Traffic,
    intents: intents::Intents,
    operations: operation::Operations,
    listener: Mutex<Option<UnboundedSender<Status>>>,
}

impl Recovery {
    pub fn new(
        runtime: Runtime,
        cloud: Arc<Cloud>,
        cluster: Option<Arc<ClusterClient>>,
        policy: Policy,
        metrics: Arc<Metrics>,
    ) -> Arc<Self> {
        Arc::new(Self {
            cloud: Gateway::new(cloud, &runtime, Arc::clone(&metrics)),
            started: runtime.now().instant,
            runtime,
            cluster,
            policy,
            metrics,
            memory: memory::Memory::default(),
            traffic: traffic::Traffic::default(),
            intents: intents::Intents::default(),
            operations: operation::Operations::default(),
            listener: Mutex::default(),
        })
    }

    pub fn cloud(&self) -> &Gateway {
        &self.cloud
    }

    /// How long the driver gets for a detach before we look at the cloud.
    fn driver_patience(&self) -> Duration {
        self.cloud.behaviour().slow_detach.unwrap_or(PLAIN_GRACE)
    }
}
