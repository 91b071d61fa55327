//! The host errors among a zone's operations. They are all that Compute tells of a running
//! machine's health: it does not look inside the guest.

use std::collections::BTreeSet;

use futures::future::try_join_all;
use jiff::Timestamp;
use serde::Deserialize;

use super::api::{Api, Listed};
use super::ids::Resource;
use crate::cloud::{Answers, Result};
use crate::safety::{InstanceId, MachineHealth};

/// A request lists a whole zone's errors, so its size does not depend on the machines in question.
pub const BATCH: usize = 1000;

const FILTER: &str = r#"operationType eq "compute.instances.hostError""#;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct HostError {
    target_link: String,
    insert_time: Timestamp,
}

impl Listed for HostError {
    const LIST: &str = "compute.zoneOperations.list";
    const LIST_KIND: &str = "compute#operationList";
    const FIELDS: &str = "targetLink,insertTime";
}

/// Gives each machine's last error, however old. The rules tell whether it has worked since.
pub async fn read(api: &Api, ids: &[InstanceId]) -> Result<Answers<InstanceId, MachineHealth>> {
    let machine = |id: &InstanceId| Some((id.clone(), Resource::of_node_id(id.as_str())?));
    let machines = Vec::from_iter(ids.iter().filter_map(machine));
    let paths = BTreeSet::from_iter(machines.iter().map(|(_, it)| {
        let (project, zone) = (&it.collection.project, &it.collection.location);
        format!("projects/{project}/zones/{zone}/operations")
    }));
    let listings = try_join_all(paths.iter().map(|it| api.list::<HostError>(it, FILTER))).await?;
    let errors = listings.iter().flat_map(|it| &it.items);
    let errors =
        errors.filter_map(|it| Some((Resource::of_link(&it.target_link)?, it.insert_time)));
    let errors = Vec::from_iter(errors);
    let health = |(id, machine): (InstanceId, Resource)| {
        let own = errors.iter().filter(|(target, _)| machine.is(target));
        let last = own.map(|(_, at)| *at).max();
        let impaired = |at| MachineHealth::impaired("its host had an error", Some(at));
        (id, last.map_or(MachineHealth::NoFault, impaired))
    };
    Ok(Answers::complete(ids, machines.into_iter().map(health)))
}
