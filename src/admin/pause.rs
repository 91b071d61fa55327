//! Sets or clears the annotation on our Leases that keeps the controllers and node sidecars from repairing anything.

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::ObjectReference;
use kube::Resource;

use super::leases::OurLease;
use crate::cluster::kube::annotations::{self, PAUSED};
use crate::cluster::{Access, LeaseName, Outcome};
use crate::safety::ClusterFault;

/// What had to be done to one Lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PauseChange {
    Unchanged,
    Changed,
    Created,
}

/// Pauses or resumes `driver`'s controllers, or with `None` those of every driver. The result is
/// empty if there is no Lease to write.
pub async fn set_paused(
    access: &Access,
    namespace: &str,
    driver: Option<&str>,
    paused: bool,
) -> Outcome<Vec<(LeaseName, Outcome<PauseChange>)>> {
    let leases = match driver.map(|it| LeaseName::new(namespace, it)) {
        None => OurLease::list(access, Some(namespace)).await?,
        Some(name) => match OurLease::get(access, &name).await? {
            None if paused => return Ok(vec![(name.clone(), create_paused(access, &name).await)]),
            found => Vec::from_iter(found),
        },
    };
    let mut results = Vec::new();
    for lease in leases {
        results.push((lease.name.clone(), update(access, &lease, paused).await));
    }
    Ok(results)
}

async fn update(access: &Access, lease: &OurLease, paused: bool) -> Outcome<PauseChange> {
    if lease.state.paused == paused {
        return Ok(PauseChange::Unchanged);
    }
    let patch = annotations::set(None, PAUSED, paused.then_some("true"));
    let LeaseName { namespace, name } = &lease.name;
    access.within::<Lease>(namespace).patch(name, patch).await?;
    record(access, &lease.reference, paused).await;
    Ok(PauseChange::Changed)
}

/// A controller that starts later takes this Lease over, and stays paused.
async fn create_paused(access: &Access, name: &LeaseName) -> Outcome<PauseChange> {
    const NO_ROOM: &str = "its namespace does not exist, or another program has its name";
    let mut lease = Lease::default();
    lease.metadata.name = Some(name.name.clone());
    lease.metadata.annotations = Some([(PAUSED.to_owned(), "true".to_owned())].into());
    match access.within(&name.namespace).create(&lease).await {
        Err(ClusterFault::Conflict) => match OurLease::get(access, name).await? {
            Some(lease) => update(access, &lease, true).await,
            None => Err(ClusterFault::Failed(NO_ROOM.to_owned())),
        },
        created => {
            record(access, &created?.object_ref(&()), true).await;
            Ok(PauseChange::Created)
        }
    }
}

async fn record(access: &Access, lease: &ObjectReference, paused: bool) {
    const PAUSE: &str = "paused csi-unstick, so that it repairs nothing";
    const RESUME: &str = "let csi-unstick repair again";
    match paused {
        true => super::record(access, lease, "pause", PAUSE).await,
        false => super::record(access, lease, "resume", RESUME).await,
    }
}
