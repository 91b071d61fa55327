//! What the node sidecars share through the cluster: the pause, and their record of evictions.

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1 as core;
use kube::api::PostParams;

use super::annotations::{self, EVICTIONS, Evictions, OPT_OUT, PAUSED};
use super::lease_name::EVICTION_LEASE;
use super::objects::Objects;
use super::{Access, LeaseName, fields, write};
use crate::cluster::Outcome;
use crate::runtime::Runtime;
use crate::safety::{Evict, EvictionControls, EvictionRecord, NodeName, Permit, Uid, Version};

pub struct NodeControls {
    pub(super) access: Access,
    pub(super) runtime: Runtime,
    /// The Lease of the driver's controller, which `pause` writes to.
    pub(super) lease: LeaseName,
}

/// The version of the record of evictions that was read; `None` if there was no record yet.
pub struct HistoryVersion(Option<Version>);

impl NodeControls {
    fn leases(&self) -> Objects<Lease> {
        self.access.within(&self.lease.namespace)
    }

    /// `pause` finds drivers by their Leases, and a driver with no controller has none.
    pub async fn create_lease_if_missing(&self) -> Outcome<()> {
        if self
            .leases()
            .get_metadata(&self.lease.name)
            .await?
            .is_some()
        {
            return Ok(());
        }
        self.leases()
            .create(&named(&self.lease.name))
            .await
            .map(drop)
    }

    pub async fn is_paused(&self) -> Outcome<bool> {
        let lease = self.leases().get_metadata(&self.lease.name).await?;
        Ok(lease.is_some_and(|it| annotations::is_set(&it, PAUSED)))
    }

    pub async fn read(&self, node: &NodeName) -> Outcome<(EvictionControls, HistoryVersion)> {
        let node = self
            .access
            .all::<core::Node>()
            .get_metadata(node.as_str())
            .await?;
        let (history, version) = self.history().await?;
        let controls = EvictionControls {
            paused: self.is_paused().await?,
            node_opted_out: node.is_some_and(|it| annotations::is_set(&it, OPT_OUT)),
            history,
        };
        Ok((controls, version))
    }

    /// Fails as the eviction itself would, for want of a right or because of a disruption budget.
    pub async fn try_eviction(&self, permit: &Permit<Evict>) -> Outcome<()> {
        let dry_run = PostParams {
            dry_run: true,
            ..PostParams::default()
        };
        write::evict(&self.access, &permit.action().pod, dry_run).await
    }

    /// Fails if another sidecar has recorded an eviction since `read`.
    pub async fn record(&self, permit: &Permit<Evict>, read: HistoryVersion) -> Outcome<()> {
        write::unexpired(&self.runtime, permit)?;
        self.store(permit.action().history.clone(), read).await
    }

    pub async fn evict(&self, permit: Permit<Evict>) -> Outcome<()> {
        write::unexpired(&self.runtime, &permit)?;
        write::evict(&self.access, &permit.action().pod, PostParams::default()).await
    }

    /// Records that the replacement of `pod` runs, which lets the next trial begin.
    pub async fn end_trial(&self, pod: &Uid) -> Outcome<()> {
        let (mut history, read) = self.history().await?;
        for record in history.iter_mut().filter(|it| it.pod == *pod) {
            record.trial = None;
        }
        self.store(history, read).await
    }

    async fn history(&self) -> Outcome<(Vec<EvictionRecord>, HistoryVersion)> {
        let lease = self.leases().get_metadata(EVICTION_LEASE).await?;
        let stored =
            (lease.as_ref()).and_then(|it| annotations::decode::<Evictions>(it, EVICTIONS));
        let version = HistoryVersion(lease.as_ref().map(fields::version));
        Ok((stored.unwrap_or_default().evictions, version))
    }

    async fn store(&self, evictions: Vec<EvictionRecord>, read: HistoryVersion) -> Outcome<()> {
        let leases = self.leases();
        let version = match read.0 {
            Some(version) => version,
            None => fields::version(&leases.create(&named(EVICTION_LEASE)).await?.metadata),
        };
        let patch = annotations::store(Some(&version), EVICTIONS, Some(Evictions { evictions }));
        leases.patch(EVICTION_LEASE, patch).await.map(drop)
    }
}

fn named(name: &str) -> Lease {
    let mut lease = Lease::default();
    lease.metadata.name = Some(name.to_owned());
    lease
}
