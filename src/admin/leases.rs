//! Our Leases, seen from outside the controller.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::ObjectReference;
use kube::api::{DeleteParams, ListParams, PostParams, Preconditions};
use kube::core::ObjectMeta;
use kube::{Resource, ResourceExt};

use super::{Upkeep, gather};
use crate::cluster::LEASE_LIFE;
use crate::cluster::kube::annotations::{self, MODE, PAUSED};
use crate::cluster::kube::fault::call;
use crate::cluster::kube::lease_name::{LEASE_PREFIX, LeaseName};
use crate::cluster::kube::write::{annotate, merge};
use crate::cluster::kube::{NODE_LEASES, translate};
use crate::cluster::{LeaderLease, Outcome};
use crate::runtime;
use crate::safety::ClusterFault;

const LOOK_AGAIN: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, PartialEq)]
pub struct OurLease {
    pub name: LeaseName,
    pub state: LeaderLease,
    reference: ObjectReference,
}

/// What setting the pause switch took.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PauseChange {
    Already,
    Changed,
    Created,
}

impl Upkeep {
    /// Those in `namespace`, or with `None` in any.
    pub async fn leases(&self, namespace: Option<&str>) -> Outcome<Vec<OurLease>> {
        let params = ListParams::default().fields(&format!("metadata.namespace!={NODE_LEASES}"));
        gather(self.access.scoped(namespace), params, ours).await
    }

    pub async fn lease(&self, name: &LeaseName) -> Outcome<Option<OurLease>> {
        let found = call(self.access.within(&name.namespace).get_opt(&name.name)).await?;
        Ok(found.and_then(ours))
    }

    /// Watches for a renewal, since the holder's clock need not agree with ours.
    pub async fn is_renewed(&self, lease: &OurLease) -> Outcome<bool> {
        let lapses = runtime::instant() + LEASE_LIFE;
        while lease.state.holder.is_some() && runtime::instant() < lapses {
            tokio::time::sleep(LOOK_AGAIN).await;
            match self.lease(&lease.name).await?.map(|it| it.state) {
                Some(now) if now.holder.is_none() => break,
                Some(now) if now.renewed != lease.state.renewed => return Ok(true),
                Some(_) => {}
                None => break,
            }
        }
        Ok(false)
    }

    pub async fn set_paused(&self, lease: &OurLease, paused: bool) -> Outcome<PauseChange> {
        if lease.state.paused == paused {
            return Ok(PauseChange::Already);
        }
        let patch = annotate(None, PAUSED, paused.then(|| "true".to_owned()));
        let LeaseName { namespace, name } = &lease.name;
        merge(&self.access.within::<Lease>(namespace), name, patch).await?;
        self.record_switch(lease.reference.clone(), paused).await;
        Ok(PauseChange::Changed)
    }

    /// A controller that starts later takes this Lease over, and keeps its switch.
    pub async fn create_paused(&self, name: &LeaseName) -> Outcome<PauseChange> {
        let lease = Lease {
            metadata: ObjectMeta {
                name: Some(name.name.clone()),
                annotations: Some([(PAUSED.to_owned(), "true".to_owned())].into()),
                ..ObjectMeta::default()
            },
            spec: None,
        };
        let leases = self.access.within::<Lease>(&name.namespace);
        match call(leases.create(&PostParams::default(), &lease)).await {
            Err(ClusterFault::Conflict) => match self.lease(name).await? {
                Some(lease) => self.set_paused(&lease, true).await,
                None => Err(ClusterFault::Failed(
                    "its namespace does not exist, or another program has its name".to_owned(),
                )),
            },
            created => {
                self.record_switch(created?.object_ref(&()), true).await;
                Ok(PauseChange::Created)
            }
        }
    }

    async fn record_switch(&self, lease: ObjectReference, paused: bool) {
        let (code, message) = match paused {
            true => (
                "pause",
                "paused the controllers, so that they repair nothing",
            ),
            false => ("resume", "let the controllers repair again"),
        };
        self.record(lease, code, message).await;
    }

    /// Only if nobody has written to it since it was read.
    pub async fn delete_lease(&self, lease: &OurLease) -> Outcome<()> {
        let unchanged = DeleteParams::default().preconditions(Preconditions {
            resource_version: Some(lease.state.version.as_str().to_owned()),
            uid: None,
        });
        let leases = self.access.within::<Lease>(&lease.name.namespace);
        call(leases.delete(&lease.name.name, &unchanged)).await?;
        self.record(lease.reference.clone(), "cleanup", "deleted the Lease")
            .await;
        Ok(())
    }
}

/// A controller of ours writes its mode whenever it takes a Lease.
fn ours(lease: Lease) -> Option<OurLease> {
    let (name, state) = (lease.name_any(), translate::lease(&lease));
    let is_foreign = state.holder.is_some() && annotations::text(&lease.metadata, MODE).is_none();
    let namespace = lease.namespace()?;
    (name.starts_with(LEASE_PREFIX) && !is_foreign).then_some(OurLease {
        name: LeaseName { namespace, name },
        state,
        reference: lease.object_ref(&()),
    })
}
