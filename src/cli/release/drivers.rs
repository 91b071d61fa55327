//! Which of a node's drivers `release` acts for.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::Args;
use crate::cli::Failure;
use crate::cli::person::warn;
use crate::cloud::Cloud;
use crate::cluster::{Listing, NamedTarget, Role};
use crate::recover::{ByHand, Recovery};
use crate::runtime::Runtime;
use crate::safety::printable;

/// One for each driver whose cloud we can ask.
pub(super) fn hands(
    args: &Args,
    listing: &Listing,
    runtime: &Runtime,
) -> Result<Vec<ByHand>, Failure> {
    let (snapshot, name) = (listing.snapshot(), &args.node);
    let attached = snapshot.attachments.iter().filter(|it| it.node == *name);
    let holding: BTreeSet<_> = attached.clone().map(|it| &it.driver).collect();
    let node = snapshot.nodes.get(name);
    if node.is_none() && holding.is_empty() {
        return Err(Failure::Failed(format!(
            "there is no node {name}, and no volume is attached to one"
        )));
    }
    // A node with no volumes left may still have our taint.
    let registered = node.into_iter().flat_map(|it| &it.drivers);
    let node_ids: BTreeMap<_, _> = (attached.map(|it| (&it.driver, it.node_id.as_ref())))
        .chain(registered.map(|(driver, it)| (driver, Some(&it.node_id))))
        .collect();
    let mut clouds: BTreeMap<_, _> = (node_ids.keys())
        .filter_map(|&driver| Some((driver, args.cloud.open(driver, runtime)?)))
        .collect();
    // --cloud is given for every driver, but is only that of those whose node IDs it can read.
    let fits = |driver: &String, cloud: &Arc<Cloud>| {
        node_ids[driver].is_none_or(|it| cloud.volumes.instance_id(it).is_some())
    };
    if (clouds.iter()).any(|(driver, cloud)| holding.contains(driver) && fits(driver, cloud)) {
        clouds.retain(|driver, cloud| fits(driver, cloud));
    }
    let unknown = Vec::from_iter(holding.iter().filter(|it| !clouds.contains_key(*it)));
    for driver in &unknown {
        warn(format!(
            "we know no cloud for {}, so its pods are left where they are",
            printable(driver)
        ));
    }
    if !holding.is_empty() && unknown.len() == holding.len() {
        return Err(Failure::Usage(
            "release needs a cloud, to prove that the machine is off; see --cloud".to_owned(),
        ));
    }
    let hand = |(driver, cloud): (&String, Arc<Cloud>)| {
        let cluster = listing.cluster(driver, Arc::clone(&cloud), Role::person(NamedTarget::Node));
        let (runtime, policy) = (runtime.clone(), args.policy.policy());
        ByHand::new(&Recovery::new(
            runtime,
            cloud,
            Some(cluster),
            policy,
            Arc::default(),
        ))
    };
    Ok(clouds.into_iter().filter_map(hand).collect())
}
