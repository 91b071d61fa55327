//! Gathers dossiers from a census and the clouds.

mod judge;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use tokio::sync::OnceCell;

use super::dossier::{Bond, Dossier, Place};
use super::findings::findings;
use crate::cloud::{Cloud, Gateway};
use crate::cluster::{
    AttachmentSheet, AttachmentStage, Census, Complaint, Listing, Outcome, PodScope, PodSheet,
};
use crate::host::Host;
use crate::recover::ByHand;
use crate::safety::{
    AttachmentName, ClaimName, CloudFault, InstanceId, Lookup, Machine, MachineEvidence, NodeName,
    Now, PodStage, Policy, PvName, Uid, Volume, VolumeId,
};

/// With more lists than this to make, one of every pod is quicker.
const MOST_POD_LISTS: usize = 50;

/// What a dossier is about.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Volume(PvName),
    /// An attachment of an inline volume, which has no PV.
    Inline(AttachmentName),
}

/// What we have for one driver whose cloud we know.
struct Desk {
    cloud: Arc<dyn Cloud>,
    gateway: Gateway,
    /// Why the cloud has no say.
    fault: Option<String>,
    rules: OnceLock<Option<ByHand>>,
    attended: OnceCell<bool>,
}

pub struct Inquiry {
    pub listing: Listing,
    pub census: Census,
    host: Host,
    policy: Policy,
    desks: BTreeMap<String, Desk>,
    bonds: BTreeMap<Key, Vec<Arc<AttachmentSheet>>>,
    slots_used: BTreeMap<(NodeName, String), usize>,
    pods: BTreeMap<ClaimName, BTreeMap<Uid, Arc<PodSheet>>>,
    pub complaints: Vec<Complaint>,
    disks: BTreeMap<VolumeId, Lookup<Volume>>,
    machines: BTreeMap<InstanceId, Machine>,
}

impl Inquiry {
    pub fn new(
        listing: Listing,
        host: &Host,
        policy: Policy,
        cloud_of: impl Fn(&str) -> Option<Arc<dyn Cloud>>,
    ) -> Self {
        let census = listing.census();
        let (mut bonds, mut slots_used) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
        for it in &census.attachments {
            let key = it
                .pv
                .clone()
                .map_or_else(|| Key::Inline(it.name.clone()), Key::Volume);
            bonds.entry(key).or_default().push(Arc::clone(it));
            *slots_used
                .entry((it.node.clone(), it.driver.clone()))
                .or_default() += usize::from(it.stage != AttachmentStage::Attaching);
        }
        let drivers = census.volumes.values().filter_map(|it| it.driver.as_ref());
        let drivers: BTreeSet<_> = drivers
            .chain(census.attachments.iter().map(|it| &it.driver))
            .collect();
        let desk = |driver: &String| {
            let cloud = cloud_of(driver)?;
            let desk = Desk {
                gateway: Gateway::for_one_look(Arc::clone(&cloud), host),
                cloud,
                fault: None,
                rules: OnceLock::new(),
                attended: OnceCell::new(),
            };
            Some((driver.clone(), desk))
        };
        Self {
            desks: drivers.into_iter().filter_map(desk).collect(),
            listing,
            census,
            host: host.clone(),
            policy,
            bonds,
            slots_used,
            pods: BTreeMap::new(),
            complaints: Vec::new(),
            disks: BTreeMap::new(),
            machines: BTreeMap::new(),
        }
    }

    pub fn now(&self) -> Now {
        self.listing.read_at()
    }

    pub fn keys(&self) -> BTreeSet<Key> {
        let volumes = self.census.volumes.keys().cloned().map(Key::Volume);
        volumes.chain(self.bonds.keys().cloned()).collect()
    }

    /// Why clouds have had no say.
    pub fn cloud_faults(&self) -> BTreeSet<&String> {
        self.desks
            .values()
            .filter_map(|it| it.fault.as_ref())
            .collect()
    }

    /// Why, for each disk that a cloud which answered for others did not.
    pub fn unread_disks(&self) -> Vec<&CloudFault> {
        let faults = self.disks.values().filter_map(|it| match it {
            Lookup::Failed(fault) => Some(fault),
            Lookup::Found(_) | Lookup::NotFound => None,
        });
        faults.collect()
    }

    pub async fn read_pods(
        &mut self,
        mut scopes: BTreeSet<PodScope>,
    ) -> Outcome<Vec<Arc<PodSheet>>> {
        if scopes.len() > MOST_POD_LISTS {
            scopes = [PodScope::All].into();
        }
        let lists = try_join_all(scopes.iter().map(|it| self.listing.pods(it))).await?;
        let pods: Vec<_> = lists.into_iter().flatten().map(Arc::new).collect();
        for sheet in &pods {
            for name in sheet.pod.claims.iter().cloned() {
                let claim = ClaimName {
                    namespace: sheet.pod.namespace.clone(),
                    name,
                };
                self.pods
                    .entry(claim)
                    .or_default()
                    .insert(sheet.pod.uid.clone(), Arc::clone(sheet));
            }
        }
        Ok(pods)
    }

    /// Adds the cloud's word to those of `dossiers` that are `wanted`.
    pub async fn read_disks(
        &mut self,
        dossiers: &mut [Dossier],
        wanted: impl Fn(&Dossier) -> bool,
    ) {
        for (driver, desk) in &mut self.desks {
            let ours = dossiers
                .iter()
                .filter(|it| it.driver.as_ref() == Some(driver) && wanted(it));
            let ids: Vec<_> = ours.filter_map(|it| it.id.clone()).collect();
            let size = desk.gateway.limits().sweep_batch;
            let mut batches = ids.chunks(size);
            let Some(first) = batches.next() else {
                continue;
            };
            // Alone, so that missing credentials cost one failure.
            let mut answers = vec![desk.gateway.survey(first).await];
            if answers.iter().all(Result::is_ok) {
                answers.extend(join_all(batches.map(|it| desk.gateway.survey(it))).await);
            }
            let answers = match answers.into_iter().collect::<Result<Vec<_>, _>>() {
                Ok(answers) => answers,
                Err(fault) => {
                    desk.fault = Some(fault.to_string());
                    continue;
                }
            };
            let nodes = self
                .census
                .nodes
                .values()
                .filter_map(|it| it.drivers.get(driver));
            let witnesses = nodes
                .filter_map(|it| desk.cloud.instance_id(&it.node_id))
                .take(desk.gateway.limits().batch);
            let sees_a_node = async || {
                let lookups =
                    join_all(witnesses.map(async |it| desk.gateway.instance(&it).await)).await;
                lookups.iter().any(|it| it.found().is_some())
            };
            let found_none = answers.iter().all(|it| it.found().next().is_none());
            if found_none && !sees_a_node().await {
                desk.fault = Some("it shows none of this cluster's disks or machines, so the account, project or region may be wrong".to_owned());
                continue;
            }
            for (batch, answers) in ids.chunks(size).zip(answers) {
                self.disks
                    .extend(batch.iter().map(|it| (it.clone(), answers.of(it))));
            }
        }
        dossiers.iter_mut().for_each(|it| self.fill(it));
    }

    pub async fn read_machines(&mut self, dossiers: &mut [Dossier]) {
        let mut wanted = BTreeMap::new();
        for dossier in &*dossiers {
            let Some(desk) = self.desk(dossier) else {
                continue;
            };
            let since = dossier.bonds.iter().filter_map(|it| it.sheet.since).min();
            for id in dossier.instances() {
                let (_, existed) = wanted.entry(id).or_insert((desk, since));
                *existed = since.into_iter().chain(*existed).min();
            }
        }
        let read = wanted.into_iter().map(async |(id, (desk, existed))| {
            let lookup = desk.gateway.instance(id).await;
            let evidence = MachineEvidence {
                id: id.clone(),
                lookup,
                sighting: None,
                existed,
                absence: desk.cloud.conduct().absence,
            };
            (id.clone(), evidence.judge(true, self.host.now()))
        });
        let machines = join_all(read).await;
        self.machines.extend(machines);
        dossiers.iter_mut().for_each(|it| self.fill(it));
    }

    /// Adds what the cloud has said so far.
    fn fill(&self, dossier: &mut Dossier) {
        dossier.disk = dossier
            .id
            .as_ref()
            .and_then(|it| self.disks.get(it))
            .cloned();
        let known = dossier.instances().filter_map(|it| self.machines.get(it));
        dossier.machines = known.map(|it| (it.id.clone(), it.clone())).collect();
    }

    pub fn dossiers<'a>(&self, keys: impl IntoIterator<Item = &'a Key>) -> Vec<Dossier> {
        keys.into_iter().map(|it| self.dossier(it)).collect()
    }

    /// `None` if the dossier's cloud has no say.
    fn desk(&self, dossier: &Dossier) -> Option<&Desk> {
        self.desks
            .get(dossier.driver.as_ref()?)
            .filter(|it| it.fault.is_none())
    }

    /// From what has been read so far.
    pub fn dossier(&self, key: &Key) -> Dossier {
        let name = match key {
            Key::Volume(name) => Some(name),
            Key::Inline(_) => None,
        };
        let volume = name.and_then(|it| self.census.volumes.get(it));
        let sheets = self.bonds.get(key).map_or(&[][..], Vec::as_slice);
        let driver = volume
            .and_then(|it| it.driver.as_ref())
            .or(sheets.first().map(|it| &it.driver));
        let cloud = driver.and_then(|it| self.desks.get(it)).map(|it| &it.cloud);
        let instance = |id: Option<&String>| cloud?.instance_id(id?);
        let handle = volume.map(|it| it.handle.as_str()).or_else(|| {
            sheets
                .iter()
                .find_map(|it| Some(it.recorded.as_ref()?.as_str()))
        });
        let id = cloud
            .zip(handle)
            .and_then(|(cloud, handle)| cloud.volume_id(handle));
        let pods = volume.and_then(|it| self.pods.get(it.claim.as_ref()?));
        let pods: Vec<_> = pods
            .into_iter()
            .flat_map(BTreeMap::values)
            .filter(|it| it.pod.stage != PodStage::Finished)
            .cloned()
            .collect();
        let place = |name: &NodeName| {
            let node = self.census.nodes.get(name);
            let used = driver.and_then(|it| self.slots_used.get(&(name.clone(), it.clone())));
            let place = Place {
                node: node.cloned(),
                registered: instance(
                    node.and_then(|it| it.drivers.get(driver?))
                        .map(|it| &it.node_id),
                ),
                provider: (cloud.zip(node.and_then(|it| it.provider_id.as_deref())))
                    .and_then(|(cloud, id)| cloud.provider_id(id).id().cloned()),
                slots_used: used.copied().unwrap_or_default(),
            };
            (name.clone(), place)
        };
        let nodes = sheets
            .iter()
            .map(|it| &it.node)
            .chain(pods.iter().filter_map(|it| it.node.as_ref()));
        let names = [handle, id.as_ref().map(VolumeId::as_str)];
        let names_it = |it: &&Complaint| names.iter().flatten().any(|name| it.is_about(name));
        let mut dossier = Dossier {
            name: name.cloned(),
            volume: volume.cloned(),
            driver: driver.cloned(),
            needs_attach: driver
                .zip(self.census.attachless.as_ref())
                .is_some_and(|(it, attachless)| !attachless.contains(it)),
            bonds: sheets
                .iter()
                .map(|it| Bond {
                    sheet: Arc::clone(it),
                    instance: instance(it.node_id.as_ref()),
                })
                .collect(),
            places: nodes.map(place).collect(),
            complaints: self.complaints.iter().filter(names_it).cloned().collect(),
            disk: None,
            pods,
            id,
            machines: BTreeMap::new(),
        };
        self.fill(&mut dossier);
        dossier
    }

    /// Whether `handle` is the dossier's volume, in any of the ways that its cloud writes it.
    pub fn is_named(&self, dossier: &Dossier, handle: &str) -> bool {
        let desk = dossier.driver.as_ref().and_then(|it| self.desks.get(it));
        let id = desk.and_then(|it| it.cloud.volume_id(handle));
        (id.is_some() && id == dossier.id)
            || dossier
                .volume
                .as_ref()
                .is_some_and(|it| !handle.is_empty() && it.handle == handle)
    }

    /// Whether the dossier is worth its pods and machines being read.
    pub fn is_suspect(&self, dossier: &Dossier, patience: Duration) -> bool {
        !dossier.complaints.is_empty()
            || dossier
                .bonds
                .iter()
                .any(|it| dossier.is_quiet(&it.sheet.node, self.now()))
            || (dossier.bonds.len() == 1 && dossier.places.len() > 1)
            || dossier.pods.iter().any(|it| it.unschedulable.is_some())
            || findings(dossier, patience, self.now())
                .iter()
                .any(|it| !it.is_note)
    }
}
