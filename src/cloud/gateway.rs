//! The one way to a cloud: batched, within our budget, and counted.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use futures::FutureExt;

use super::batch::Batcher;
use super::budget::Budget;
use super::{Answers, Cloud, DriverBehaviour, Limits, Zone};
use crate::runtime::{Runtime, lock};
use crate::safety::{
    Capabilities, CloudFault, Detach, Instance, InstanceId, Lookup, Permit, Stop, Volume, VolumeId,
};
use crate::telemetry::Metrics;

pub struct Gateway {
    cloud: Arc<dyn Cloud>,
    volumes: Arc<Batcher<VolumeId, Volume>>,
    instances: Arc<Batcher<InstanceId, Instance>>,
    instances_by_zone: Mutex<BTreeMap<Zone, Arc<Batcher<InstanceId, Instance>>>>,
    reads: Arc<Budget>,
    changes: Budget,
    metrics: Arc<Metrics>,
}

impl Gateway {
    pub fn new(cloud: Arc<dyn Cloud>, runtime: &Runtime, metrics: Arc<Metrics>) -> Self {
        let limits = cloud.limits();
        Self::within(limits, cloud, runtime, metrics)
    }

    /// For a command that reads once and exits, and so can take twice the burst.
    pub fn for_one_look(cloud: Arc<dyn Cloud>, runtime: &Runtime) -> Self {
        let mut limits = cloud.limits();
        limits.reads.burst *= 2;
        Self::within(limits, cloud, runtime, Arc::default())
    }

    fn within(
        limits: Limits,
        cloud: Arc<dyn Cloud>,
        runtime: &Runtime,
        metrics: Arc<Metrics>,
    ) -> Self {
        let reads = Arc::new(Budget::new(limits.reads));
        let shared = (Arc::clone(&cloud), Arc::clone(&metrics));
        let volumes = Batcher::new(
            runtime.clone(),
            Arc::clone(&reads),
            limits.batch,
            move |ids| {
                let (cloud, metrics) = shared.clone();
                async move { metrics.cloud_request("read_volumes", cloud.volumes(&ids).await) }
                    .boxed()
            },
        );
        let shared = (Arc::clone(&cloud), Arc::clone(&metrics));
        let instances = Batcher::new(
            runtime.clone(),
            Arc::clone(&reads),
            limits.batch,
            move |ids| {
                let (cloud, metrics) = shared.clone();
                async move { metrics.cloud_request("read_instances", cloud.instances(&ids).await) }
                    .boxed()
            },
        );
        Self {
            cloud,
            volumes,
            instances,
            instances_by_zone: Mutex::default(),
            reads,
            changes: Budget::new(limits.changes),
            metrics,
        }
    }

    pub fn volume_id(&self, handle: &str) -> Option<VolumeId> {
        self.cloud.volume_id(handle)
    }

    pub fn instance_id(&self, node_id: &str) -> Option<InstanceId> {
        self.cloud.instance_id(node_id)
    }

    pub async fn volume(&self, id: &VolumeId) -> Lookup<Volume> {
        self.volumes.get(id).await
    }

    pub async fn instance(&self, id: &InstanceId) -> Lookup<Instance> {
        let batcher = match self.cloud.zone_in_outage(id) {
            None => Arc::clone(&self.instances),
            Some(zone) => (lock(&self.instances_by_zone).entry(zone))
                .or_insert_with(|| self.instances.for_one_zone())
                .clone(),
        };
        batcher.get(id).await
    }

    /// One request and no retry, so that a sweep which fails cannot crowd out urgent reads.
    pub async fn survey(&self, ids: &[VolumeId]) -> Result<Answers<VolumeId, Volume>, CloudFault> {
        self.reads.spend().await;
        let result = self.cloud.volumes(ids).await;
        self.reads.observe(&result);
        self.metrics.cloud_request("read_volumes", result)
    }

    pub async fn has_local_disks(&self, instance: &Instance) -> Result<bool, CloudFault> {
        if let Some(known) = instance.local_disks {
            return Ok(known);
        }
        self.reads.spend().await;
        let result = self.cloud.has_local_disks(instance).await;
        self.reads.observe(&result);
        self.metrics.cloud_request("read_machine_type", result)
    }

    pub fn limits(&self) -> Limits {
        self.cloud.limits()
    }

    pub fn capabilities(&self) -> Capabilities {
        self.cloud.capabilities()
    }

    pub fn behaviour(&self) -> DriverBehaviour {
        self.cloud.behaviour()
    }

    pub fn locate(&self, volume: &VolumeId, instance: Option<&InstanceId>, cloud: &str) {
        self.cloud.locate(volume, instance, cloud);
    }

    /// Waits for room to make one change. Call it before reading the evidence for that change,
    /// so that no permit ages in a queue.
    pub async fn reserve_change(&self) {
        self.changes.spend().await;
    }

    pub async fn detach(&self, permit: Permit<Detach>) -> Result<(), CloudFault> {
        let result = self.cloud.detach(permit).await;
        self.changes.observe(&result);
        self.metrics.cloud_request("detach", result)
    }

    pub async fn stop(&self, permit: Permit<Stop>) -> Result<(), CloudFault> {
        let result = self.cloud.stop(permit).await;
        self.changes.observe(&result);
        self.metrics.cloud_request("stop", result)
    }
}
