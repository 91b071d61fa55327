//! Gathers dossiers from a census and the clouds.

mod judge;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use tokio::sync::OnceCell;

use super::findings::findings;
use super::volume_info::{NodeAttachment, NodeSummary, VolumeInfo};
use crate::cloud::{Cloud, Gateway};
use crate::cluster::{
    AttachmentDetails, AttachmentStage, Listing, Outcome, PodDetails, PodScope, RestartEvent,
    Snapshot,
};
use crate::recover::ByHand;
use crate::runtime::Runtime;
use crate::safety::{
    AttachmentName, ClaimName, CloudFault, InstanceId, Lookup, Machine, MachineEvidence, NodeName,
    Now, PodStage, Policy, PvName, Uid, Volume, VolumeId,
};

/// With more lists than this to make, one of every pod is quicker.
const MOST_POD_LISTS: usize = 50;

/// What a dossier is about.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum VolumeKey {
    Volume(PvName),
    /// An attachment of an inline volume, which has no PV.
    Inline(AttachmentName),
}

/// What we have for one driver whose cloud we know.
struct CloudClient {
    cloud: Arc<Cloud>,
    gateway: Gateway,
    /// Why the cloud has no say.
    fault: Option<String>,
    rules: OnceLock<Option<ByHand>>,
    has_controller: OnceCell<bool>,
}

pub struct Diagnoser {
    pub listing: Listing,
    pub snapshot: Snapshot,
    runtime: Runtime,
    policy: Policy,
    cloud_clients: BTreeMap<String, CloudClient>,
    attachments: BTreeMap<VolumeKey, Vec<Arc<AttachmentDetails>>>,
    slots_used: BTreeMap<(NodeName, String), usize>,
    pods: BTreeMap<ClaimName, BTreeMap<Uid, Arc<PodDetails>>>,
    pub restart_events: Vec<RestartEvent>,
    disks: BTreeMap<VolumeId, Lookup<Volume>>,
    machines: BTreeMap<InstanceId, Machine>,
}

impl Diagnoser {
    pub fn new(
        listing: Listing,
        runtime: &Runtime,
        policy: Policy,
        cloud_of: impl Fn(&str) -> Option<Arc<Cloud>>,
    ) -> Self {
        let snapshot = listing.snapshot();
        let (mut attachments, mut slots_used) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
        for it in &snapshot.attachments {
            let key = it
                .pv
                .clone()
                .map_or_else(|| VolumeKey::Inline(it.name.clone()), VolumeKey::Volume);
            attachments.entry(key).or_default().push(Arc::clone(it));
            *slots_used
                .entry((it.node.clone(), it.driver.clone()))
                .or_default() += usize::from(it.stage != AttachmentStage::Attaching);
        }
        let drivers = snapshot
            .volumes
            .values()
            .filter_map(|it| it.driver.as_ref());
        let drivers: BTreeSet<_> = drivers
            .chain(snapshot.attachments.iter().map(|it| &it.driver))
            .collect();
        let cloud_client = |driver: &String| {
            let cloud = cloud_of(driver)?;
            let cloud_client = CloudClient {
                gateway: Gateway::for_one_look(Arc::clone(&cloud), runtime),
                cloud,
                fault: None,
                rules: OnceLock::new(),
                has_controller: OnceCell::new(),
            };
            Some((driver.clone(), cloud_client))
        };
        Self {
            cloud_clients: drivers.into_iter().filter_map(cloud_client).collect(),
            listing,
            snapshot,
            runtime: runtime.clone(),
            policy,
            attachments,
            slots_used,
            pods: BTreeMap::new(),
            restart_events: Vec::new(),
            disks: BTreeMap::new(),
            machines: BTreeMap::new(),
        }
    }

    pub fn now(&self) -> Now {
        self.listing.read_at()
    }

    pub fn keys(&self) -> BTreeSet<VolumeKey> {
        let volumes = self.snapshot.volumes.keys().cloned().map(VolumeKey::Volume);
        volumes.chain(self.attachments.keys().cloned()).collect()
    }

    /// Why clouds have had no say.
    pub fn cloud_faults(&self) -> BTreeSet<&String> {
        self.cloud_clients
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
    ) -> Outcome<Vec<Arc<PodDetails>>> {
        if scopes.len() > MOST_POD_LISTS {
            scopes = [PodScope::All].into();
        }
        let lists = try_join_all(scopes.iter().map(|it| self.listing.pods(it))).await?;
        let pods: Vec<_> = lists.into_iter().flatten().map(Arc::new).collect();
        for details in &pods {
            for name in details.pod.claims.iter().cloned() {
                let claim = ClaimName {
                    namespace: details.pod.namespace.clone(),
                    name,
                };
                self.pods
                    .entry(claim)
                    .or_default()
                    .insert(details.pod.uid.clone(), Arc::clone(details));
            }
        }
        Ok(pods)
    }

    /// Adds the cloud's word to those of `volume_infos` that are `wanted`.
    pub async fn read_disks(
        &mut self,
        volume_infos: &mut [VolumeInfo],
        wanted: impl Fn(&VolumeInfo) -> bool,
    ) {
        for (driver, cloud_client) in &mut self.cloud_clients {
            let ours = volume_infos
                .iter()
                .filter(|it| it.driver.as_ref() == Some(driver) && wanted(it));
            let ids: Vec<_> = ours.filter_map(|it| it.id.clone()).collect();
            let size = cloud_client.gateway.limits().sweep_batch;
            let mut batches = ids.chunks(size);
            let Some(first) = batches.next() else {
                continue;
            };
            // Alone, so that missing credentials cost one failure.
            let mut answers = vec![cloud_client.gateway.survey(first).await];
            if answers.iter().all(Result::is_ok) {
                answers.extend(join_all(batches.map(|it| cloud_client.gateway.survey(it))).await);
            }
            let answers = match answers.into_iter().collect::<Result<Vec<_>, _>>() {
                Ok(answers) => answers,
                Err(fault) => {
                    cloud_client.fault = Some(fault.to_string());
                    continue;
                }
            };
            let nodes = self
                .snapshot
                .nodes
                .values()
                .filter_map(|it| it.drivers.get(driver));
            let witnesses = nodes
                .filter_map(|it| cloud_client.cloud.volumes.instance_id(&it.node_id))
                .take(cloud_client.gateway.limits().batch);
            let sees_a_node = async || {
                let lookups =
                    join_all(witnesses.map(async |it| cloud_client.gateway.instance(&it).await))
                        .await;
                lookups.iter().any(|it| it.found().is_some())
            };
            let found_none = answers.iter().all(|it| it.found().next().is_none());
            if found_none && !sees_a_node().await {
                cloud_client.fault = Some("it shows none of this cluster's disks or machines, so the account, project or region may be wrong".to_owned());
                continue;
            }
            for (batch, answers) in ids.chunks(size).zip(answers) {
                self.disks
                    .extend(batch.iter().map(|it| (it.clone(), answers.of(it))));
            }
        }
        volume_infos.iter_mut().for_each(|it| self.fill(it));
    }

    pub async fn read_machines(&mut self, volume_infos: &mut [VolumeInfo]) {
        let mut wanted = BTreeMap::new();
        for info in &*volume_infos {
            let Some(cloud_client) = self.cloud_client(info) else {
                continue;
            };
            let since = info
                .attachments
                .iter()
                .filter_map(|it| it.details.since)
                .min();
            for id in info.instances() {
                let (_, existed) = wanted.entry(id).or_insert((cloud_client, since));
                *existed = since.into_iter().chain(*existed).min();
            }
        }
        let read = wanted
            .into_iter()
            .map(async |(id, (cloud_client, existed))| {
                let lookup = cloud_client.gateway.instance(id).await;
                let evidence = MachineEvidence {
                    id: id.clone(),
                    lookup,
                    sighting: None,
                    existed,
                    absence: cloud_client.cloud.capabilities().absence,
                };
                (id.clone(), evidence.judge(true, self.runtime.now()))
            });
        let machines = join_all(read).await;
        self.machines.extend(machines);
        volume_infos.iter_mut().for_each(|it| self.fill(it));
    }

    /// Adds what the cloud has said so far.
    fn fill(&self, info: &mut VolumeInfo) {
        info.disk = info.id.as_ref().and_then(|it| self.disks.get(it)).cloned();
        let known = info.instances().filter_map(|it| self.machines.get(it));
        info.machines = known.map(|it| (it.id.clone(), it.clone())).collect();
    }

    pub fn volume_infos<'a>(
        &self,
        keys: impl IntoIterator<Item = &'a VolumeKey>,
    ) -> Vec<VolumeInfo> {
        keys.into_iter().map(|it| self.info(it)).collect()
    }

    /// `None` if the dossier's cloud has no say.
    fn cloud_client(&self, info: &VolumeInfo) -> Option<&CloudClient> {
        self.cloud_clients
            .get(info.driver.as_ref()?)
            .filter(|it| it.fault.is_none())
    }

    /// From what has been read so far.
    pub fn info(&self, key: &VolumeKey) -> VolumeInfo {
        let name = match key {
            VolumeKey::Volume(name) => Some(name),
            VolumeKey::Inline(_) => None,
        };
        let volume = name.and_then(|it| self.snapshot.volumes.get(it));
        let all_details = self.attachments.get(key).map_or(&[][..], Vec::as_slice);
        let driver = volume
            .and_then(|it| it.driver.as_ref())
            .or(all_details.first().map(|it| &it.driver));
        let cloud = driver
            .and_then(|it| self.cloud_clients.get(it))
            .map(|it| &it.cloud);
        let instance = |id: Option<&String>| cloud?.volumes.instance_id(id?);
        let handle = volume.map(|it| it.handle.as_str()).or_else(|| {
            all_details
                .iter()
                .find_map(|it| Some(it.recorded.as_ref()?.as_str()))
        });
        let id = cloud
            .zip(handle)
            .and_then(|(cloud, handle)| cloud.volumes.volume_id(handle));
        let pods = volume.and_then(|it| self.pods.get(it.claim.as_ref()?));
        let pods: Vec<_> = pods
            .into_iter()
            .flat_map(BTreeMap::values)
            .filter(|it| it.pod.stage != PodStage::Finished)
            .cloned()
            .collect();
        let summary = |name: &NodeName| {
            let node = self.snapshot.nodes.get(name);
            let used = driver.and_then(|it| self.slots_used.get(&(name.clone(), it.clone())));
            let summary = NodeSummary {
                node: node.cloned(),
                registered: instance(
                    node.and_then(|it| it.drivers.get(driver?))
                        .map(|it| &it.node_id),
                ),
                provider: (cloud.zip(node.and_then(|it| it.provider_id.as_deref())))
                    .and_then(|(cloud, id)| cloud.machines.provider_id(id).id().cloned()),
                slots_used: used.copied().unwrap_or_default(),
            };
            (name.clone(), summary)
        };
        let nodes = all_details
            .iter()
            .map(|it| &it.node)
            .chain(pods.iter().filter_map(|it| it.node.as_ref()));
        let names = [handle, id.as_ref().map(VolumeId::as_str)];
        let names_it = |it: &&RestartEvent| names.contains(&Some(it.volume.as_str()));
        let mut info = VolumeInfo {
            name: name.cloned(),
            volume: volume.cloned(),
            driver: driver.cloned(),
            needs_attach: driver
                .zip(self.snapshot.attachless.as_ref())
                .is_some_and(|(it, attachless)| !attachless.contains(it)),
            attachments: all_details
                .iter()
                .map(|it| NodeAttachment {
                    details: Arc::clone(it),
                    instance: instance(it.node_id.as_ref()),
                })
                .collect(),
            nodes: nodes.map(summary).collect(),
            restart_events: self
                .restart_events
                .iter()
                .filter(names_it)
                .cloned()
                .collect(),
            disk: None,
            pods,
            id,
            machines: BTreeMap::new(),
        };
        self.fill(&mut info);
        info
    }

    /// Whether `handle` is the dossier's volume, in any of the ways that its cloud writes it.
    pub fn is_named(&self, info: &VolumeInfo, handle: &str) -> bool {
        let cloud_client = info
            .driver
            .as_ref()
            .and_then(|it| self.cloud_clients.get(it));
        let id = cloud_client.and_then(|it| it.cloud.volumes.volume_id(handle));
        (id.is_some() && id == info.id)
            || info
                .volume
                .as_ref()
                .is_some_and(|it| !handle.is_empty() && it.handle == handle)
    }

    /// Whether the dossier is worth its pods and machines being read.
    pub fn is_suspect(&self, info: &VolumeInfo, patience: Duration) -> bool {
        !info.restart_events.is_empty()
            || info
                .attachments
                .iter()
                .any(|it| info.is_overdue(&it.details.node, self.now()))
            || (info.attachments.len() == 1 && info.nodes.len() > 1)
            || info.pods.iter().any(|it| it.unschedulable.is_some())
            || findings(info, patience, self.now())
                .iter()
                .any(|it| !it.is_note)
    }
}
