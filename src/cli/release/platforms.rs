//! Which platform each node is on. The nodes of one platform share its client and its rate limits.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::args::Args;
use crate::cloud::{CloudFlags, Provider};
use crate::cluster::{Coverage, Listing, NamedTarget, Role, Snapshot};
use crate::repair::{Releases, Repair};
use crate::runtime::Runtime;
use crate::safety::NodeName;

/// Why a node has no platform to be released on.
#[derive(Clone, Copy)]
pub enum NoPlatform {
    NoSuchNode,
    NoCloud,
    /// It has nothing to release, so it needs none.
    Empty,
}

pub struct Platforms {
    of_node: BTreeMap<NodeName, Result<&'static str, NoPlatform>>,
    pub all: BTreeMap<&'static str, Releases>,
}

impl Platforms {
    pub fn open(args: &Args, nodes: &[NodeName], listing: &Listing, runtime: &Runtime) -> Self {
        let snapshot = listing.snapshot();
        let (mut of_node, mut groups) = (BTreeMap::new(), BTreeMap::new());
        for name in nodes {
            let platform = platform_of(name, &snapshot, &args.cloud);
            of_node.insert(name.clone(), platform.map(|it| it.name));
            if let Ok(it) = platform {
                let (_, drivers) = groups.entry(it.name).or_insert((it, Vec::new()));
                drivers.push(drivers_of(name, &snapshot));
            }
        }
        let open = |platform: &'static Provider, by_node: Vec<BTreeSet<&String>>| {
            let cloud = args.cloud.open(platform, runtime);
            let is_own = |it: &&String| {
                args.cloud.provider_of(it) == Some(platform)
                    && snapshot.is_driver_of(it, platform, &cloud)
            };
            let drivers = BTreeSet::from_iter(by_node.iter().flatten().copied());
            let all_have_one = by_node.iter().all(|it| !it.is_empty());
            let coverage = Coverage {
                own_drivers: drivers.iter().copied().filter(is_own).cloned().collect(),
                node_drivers: all_have_one.then(|| drivers.into_iter().cloned().collect()),
                ..Coverage::all(platform)
            };
            let role = Role::person(NamedTarget::Node);
            let cluster = listing.cluster(coverage, Arc::clone(&cloud), role);
            let policy = args.policy.policy();
            Releases::new(Repair::new(
                runtime,
                cloud,
                Some(cluster),
                policy,
                Arc::default(),
            ))
        };
        let all = (groups.into_iter()).map(|(name, (it, drivers))| (name, open(it, drivers)));
        Self {
            all: all.collect(),
            of_node,
        }
    }

    pub fn of(&self, node: &NodeName) -> Result<&Releases, NoPlatform> {
        let name = *self.of_node.get(node).ok_or(NoPlatform::NoSuchNode)?;
        self.all.get(name?).ok_or(NoPlatform::NoCloud)
    }
}

fn attached_drivers<'a>(name: &NodeName, snapshot: &'a Snapshot) -> BTreeSet<&'a String> {
    let attached = snapshot.attachments.iter().filter(|it| it.node == *name);
    attached.map(|it| &it.driver).collect()
}

fn drivers_of<'a>(name: &NodeName, snapshot: &'a Snapshot) -> BTreeSet<&'a String> {
    let mut drivers = attached_drivers(name, snapshot);
    drivers.extend((snapshot.nodes.get(name).into_iter()).flat_map(|it| it.drivers.keys()));
    drivers
}

fn platform_of(
    name: &NodeName,
    snapshot: &Snapshot,
    flags: &CloudFlags,
) -> Result<&'static Provider, NoPlatform> {
    let drivers = attached_drivers(name, snapshot);
    if drivers.is_empty() && !snapshot.nodes.contains_key(name) {
        return Err(NoPlatform::NoSuchNode);
    }
    let of_driver = || drivers.iter().find_map(|it| flags.provider_of(it));
    let platform = snapshot.platform_of(name, flags).or_else(of_driver);
    platform.ok_or_else(
        || match drivers.is_empty() && !snapshot.has_unattached_volumes() {
            true => NoPlatform::Empty,
            false => NoPlatform::NoCloud,
        },
    )
}
