//! Which cloud is asked about each volume: its driver's, or else that of the machine that it is on.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use super::cloud_client::CloudClient;
use super::volume_info::Source;
use crate::cloud::{Cloud, CloudFlags, Provider};
use crate::cluster::{Coverage, Listing, NamedTarget, Role, Snapshot};
use crate::runtime::{Runtime, lock};
use crate::safety::{NodeName, VolumeId};

/// Opens each platform once, so that a command which looks again and again logs in only once.
pub struct Clouds<'a> {
    pub flags: &'a CloudFlags,
    pub runtime: Runtime,
    opened: Mutex<BTreeMap<&'static str, Arc<Cloud>>>,
}

impl<'a> Clouds<'a> {
    pub fn new(flags: &'a CloudFlags) -> Self {
        Self {
            flags,
            runtime: Runtime::system(),
            opened: Mutex::default(),
        }
    }

    pub fn of(&self, platform: &'static Provider) -> Arc<Cloud> {
        let open = || self.flags.open(platform, &self.runtime);
        Arc::clone(lock(&self.opened).entry(platform.name).or_insert_with(open))
    }
}

pub struct Clients {
    pub all: BTreeMap<Source, CloudClient>,
    /// Empty if every volume has a volume source.
    pub platforms: BTreeMap<NodeName, &'static str>,
}

impl Clients {
    pub fn new(listing: &Listing, snapshot: &Snapshot, clouds: &Clouds) -> Self {
        let flags = clouds.flags;
        let client = |platform, coverage| {
            let cloud = clouds.of(platform);
            let cluster = listing.cluster(
                coverage,
                Arc::clone(&cloud),
                Role::person(NamedTarget::Node),
            );
            CloudClient::new(
                (cluster, listing.read_at()),
                Some(platform),
                cloud,
                &clouds.runtime,
            )
        };
        let movable = snapshot
            .volumes
            .values()
            .filter(|it| !it.is_local || it.driver.is_some());
        let mut drivers = BTreeSet::from_iter(movable.map(|it| it.driver.as_ref()));
        drivers.extend(snapshot.attachments.iter().map(|it| Some(&it.driver)));
        let mut all = BTreeMap::new();
        for &driver in drivers.iter().flatten() {
            let Some(platform) = flags.volume_source_of(driver) else {
                continue;
            };
            if snapshot.is_driver_of(driver, platform, &clouds.of(platform)) {
                let coverage = Coverage {
                    only: None,
                    ..Coverage::one(driver, Some(platform))
                };
                all.insert(Source::Driver(driver.clone()), client(platform, coverage));
            }
        }
        let mut platforms = BTreeMap::new();
        if all.len() < drivers.len() {
            let attached = snapshot.attachments.iter().map(|it| &it.node);
            let nodes = BTreeSet::from_iter(snapshot.nodes.keys().chain(attached));
            for node in nodes {
                if let Some(platform) = snapshot.platform_of(node, flags) {
                    platforms.insert(node.clone(), platform.name);
                    let open = || client(platform, Coverage::all(platform));
                    all.entry(Source::Platform(platform.name))
                        .or_insert_with(open);
                }
            }
        }
        Self { all, platforms }
    }

    /// It works even if the cloud does not answer.
    pub fn volume_id(&self, driver: Option<&String>, handle: &str) -> Option<VolumeId> {
        let client = self.all.get(&Source::Driver(driver?.clone()))?;
        client.cloud.volumes.volume_id(handle)
    }

    pub fn platform_of(&self, source: Option<&Source>) -> Option<&'static str> {
        Some(self.all.get(source?)?.platform?.name)
    }

    /// `nodes`: those that the volume is on, the likeliest to be down first.
    pub fn source_of<'a>(
        &self,
        driver: Option<&String>,
        mut nodes: impl Iterator<Item = &'a NodeName>,
    ) -> Option<Source> {
        let own = driver.cloned().map(Source::Driver);
        own.filter(|it| self.all.contains_key(it)).or_else(|| {
            Some(Source::Platform(
                nodes.find_map(|it| self.platforms.get(it))?,
            ))
        })
    }
}
