//! The real API server, through kube-rs.

mod access;
pub mod annotations;
mod details;
pub mod events;
pub mod fault;
pub mod in_tree;
mod lean;
pub mod lease_name;
pub mod list;
mod listing;
mod pod_client;
#[cfg(any(test, fuzzing))]
pub mod properties;
pub mod review;
pub mod translate;
mod watch;
pub mod write;

use std::sync::Arc;

use async_trait::async_trait;
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::storage::v1 as storage;
use kube::api::ListParams;
use sha2::{Digest, Sha256};
use tokio::sync::Notify;

use super::{Cluster, Entry, Event, Feature, LeaderLease, Outcome, View};
use crate::cloud::Cloud;
use crate::runtime::Runtime;
use crate::safety::{
    AttachmentName, Change, ClaimName, ClusterFault, MachineRef, Node, NodeName, Permit,
    PersistentVolume, Pod, PvName, VolumeAttachment,
};
pub use access::{Access, AccessError};
use fault::call;
pub use lease_name::LeaseName;
pub use listing::Listing;
pub use pod_client::{NodePods, PodClient};
use translate::Translator;

pub const NODE_LEASES: &str = "kube-node-lease";

pub struct Kube {
    access: Access,
    runtime: Runtime,
    translator: Translator,
    lease: LeaseName,
    events: events::Recorder,
    /// A read was refused, so our rights may have changed.
    forbidden: Notify,
}

impl Kube {
    /// Starts the watches that feed `view`, and the check of our rights.
    pub fn start(
        access: &Access,
        runtime: &Runtime,
        names: (&str, &str),
        cloud: Arc<Cloud>,
        view: &Arc<View>,
    ) -> Arc<Self> {
        let this = Self::new(access, runtime, names, cloud, view);
        runtime.spawn(Arc::clone(&this).watch(Arc::clone(view)));
        this
    }

    fn new(
        access: &Access,
        runtime: &Runtime,
        (driver, lease_namespace): (&str, &str),
        cloud: Arc<Cloud>,
        view: &Arc<View>,
    ) -> Arc<Self> {
        let rights = Arc::clone(view);
        let may_record = move || rights.read().lacks(&[Feature::Events]).is_none();
        Arc::new(Self {
            access: access.clone(),
            runtime: runtime.clone(),
            translator: Translator {
                driver: driver.to_owned(),
                cloud,
            },
            lease: LeaseName::new(lease_namespace, driver),
            events: events::Recorder::start(access.clone(), runtime, may_record),
            forbidden: Notify::new(),
        })
    }
}

#[async_trait]
impl Cluster for Kube {
    async fn node(&self, name: &NodeName) -> Outcome<Option<Node>> {
        let node = call(self.access.all::<core::Node>().get_opt(name.as_str())).await?;
        Ok(node.map(|it| self.translator.node(&it)))
    }

    async fn registration(&self, node: &NodeName) -> Outcome<MachineRef> {
        let found = call(self.access.all::<storage::CSINode>().get_opt(node.as_str())).await?;
        Ok(found
            .map(|it| self.translator.registration(&it))
            .unwrap_or_default())
    }

    async fn heartbeat(&self, node: &NodeName) -> Outcome<Option<Timestamp>> {
        let lease = call(
            self.access
                .within::<Lease>(NODE_LEASES)
                .get_opt(node.as_str()),
        )
        .await?;
        Ok(lease.as_ref().and_then(translate::renewed))
    }

    async fn volume(&self, name: &PvName) -> Outcome<Option<PersistentVolume>> {
        let volumes = self.access.all::<core::PersistentVolume>();
        let found = call(volumes.get_opt(name.as_str())).await;
        // Attaches wait for this read until we know that the right is gone.
        if let Err(ClusterFault::Denied(_)) = found {
            self.forbidden.notify_waiters();
        }
        Ok(found?.and_then(|it| self.translator.volume(&it)))
    }

    async fn attachment(&self, name: &AttachmentName) -> Outcome<Option<VolumeAttachment>> {
        let found = call(
            self.access
                .all::<storage::VolumeAttachment>()
                .get_opt(name.as_str()),
        )
        .await?;
        Ok(found.and_then(|it| self.translator.attachment(&it)))
    }

    fn attachment_name(&self, pv: &PersistentVolume, node: &NodeName) -> AttachmentName {
        attachment_name(&pv.handle, &self.translator.driver, node)
    }

    async fn is_opted_out(&self, claim: &ClaimName) -> Outcome<bool> {
        let claims = self
            .access
            .within::<core::PersistentVolumeClaim>(&claim.namespace);
        let found = call(claims.get_metadata_opt(&claim.name)).await?;
        Ok(found.is_some_and(|it| annotations::is_set(&it.metadata, annotations::OPT_OUT)))
    }

    async fn pods(&self, node: &NodeName) -> Outcome<Vec<Pod>> {
        let pods = pods_on(&self.access, node).await?;
        Ok(pods.iter().map(translate::pod).collect())
    }

    async fn lease(&self) -> Outcome<Option<LeaderLease>> {
        lease(&self.access, &self.lease).await
    }

    async fn keep(&self, entry: Entry) -> Outcome<()> {
        self.write_entry(entry).await
    }

    async fn change(&self, permit: Permit<Change>) -> Outcome<()> {
        self.write_change(&permit).await
    }

    fn event(&self, event: Event) {
        self.events.record(event);
    }
}

async fn lease(access: &Access, lease: &LeaseName) -> Outcome<Option<LeaderLease>> {
    let found = call(
        access
            .within::<Lease>(&lease.namespace)
            .get_opt(&lease.name),
    )
    .await?;
    Ok(found.as_ref().map(translate::lease))
}

pub fn attachment_name(handle: &str, driver: &str, node: &NodeName) -> AttachmentName {
    AttachmentName::new(&format!("csi-{}", digest(&[handle, driver, node.as_str()])))
}

fn on_node(node: &NodeName) -> ListParams {
    ListParams::default().fields(&format!("spec.nodeName={}", node.as_str()))
}

pub async fn pods_on(access: &Access, node: &NodeName) -> Outcome<Vec<core::Pod>> {
    Ok(call(access.all().list(&on_node(node))).await?.items)
}

/// The SHA-256 of `parts` joined without separators, in hex.
fn digest(parts: &[&str]) -> String {
    hex::encode(Sha256::digest(parts.concat()))
}
