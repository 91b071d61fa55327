//! Sets or clears the annotation on our Leases that keeps the controllers and node sidecars from repairing anything.

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::ObjectReference;
use kube::Resource;

use super::leases::OurLease;
use crate::cluster::kube::annotations::{self, PAUSED, PAUSED_BY};
use crate::cluster::{Access, LeaseName, Outcome, PauseRecord};
use crate::safety::{ClusterFault, printable};

/// What had to be done to one Lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PauseChange {
    Unchanged,
    Changed,
    Created,
}

pub struct PauseResult {
    pub change: PauseChange,
    /// The record of the pause that we found. A second `pause` leaves it, so that it names who began.
    pub earlier: Option<PauseRecord>,
}

/// Pauses `driver`'s controllers, or with `None` those of every driver. With no `pause`, it resumes
/// them. The result is empty if there is no Lease to write.
pub async fn set_paused(
    access: &Access,
    namespace: &str,
    driver: Option<&str>,
    pause: Option<&PauseRecord>,
) -> Outcome<Vec<(LeaseName, Outcome<PauseResult>)>> {
    let leases = match driver.map(|it| LeaseName::new(namespace, it)) {
        None => OurLease::list(access, Some(namespace)).await?,
        Some(name) => match (OurLease::get(access, &name).await?, pause) {
            (None, Some(pause)) => {
                return Ok(vec![(
                    name.clone(),
                    create_paused(access, &name, pause).await,
                )]);
            }
            (found, _) => Vec::from_iter(found),
        },
    };
    let mut results = Vec::new();
    for lease in leases {
        results.push((lease.name.clone(), update(access, &lease, pause).await));
    }
    Ok(results)
}

async fn update(
    access: &Access,
    lease: &OurLease,
    pause: Option<&PauseRecord>,
) -> Outcome<PauseResult> {
    let earlier = lease.state.paused_by.clone().filter(|_| lease.state.paused);
    let mut change = PauseChange::Unchanged;
    if lease.state.paused != pause.is_some() {
        let mut patch = annotations::store(None, PAUSED_BY, pause);
        patch["metadata"]["annotations"][PAUSED] = pause.map(|_| "true").into();
        let LeaseName { namespace, name } = &lease.name;
        access.within::<Lease>(namespace).patch(name, patch).await?;
        record(access, &lease.reference, pause).await;
        change = PauseChange::Changed;
    }
    Ok(PauseResult { change, earlier })
}

/// A controller that starts later takes this Lease over, and stays paused.
async fn create_paused(
    access: &Access,
    name: &LeaseName,
    pause: &PauseRecord,
) -> Outcome<PauseResult> {
    const NO_ROOM: &str = "its namespace does not exist, or another program has its name";
    let mut lease = Lease::default();
    lease.metadata.name = Some(name.name.clone());
    let marks = lease
        .metadata
        .annotations
        .insert([(PAUSED.to_owned(), "true".to_owned())].into());
    marks.extend(annotations::encode(pause).map(|it| (PAUSED_BY.to_owned(), it)));
    match access.within(&name.namespace).create(&lease).await {
        Err(ClusterFault::Conflict) => match OurLease::get(access, name).await? {
            Some(lease) => update(access, &lease, Some(pause)).await,
            None => Err(ClusterFault::Failed(NO_ROOM.to_owned())),
        },
        created => {
            record(access, &created?.object_ref(&()), Some(pause)).await;
            let (change, earlier) = (PauseChange::Created, None);
            Ok(PauseResult { change, earlier })
        }
    }
}

async fn record(access: &Access, lease: &ObjectReference, pause: Option<&PauseRecord>) {
    let Some(pause) = pause else {
        return super::record(access, lease, "resume", "let csi-unstick repair again").await;
    };
    let reason = pause
        .reason
        .iter()
        .map(|it| format!(" ({})", printable(it)));
    let message = format!(
        "paused csi-unstick, so that it repairs nothing{}",
        String::from_iter(reason)
    );
    super::record(access, lease, "pause", &message).await;
}
