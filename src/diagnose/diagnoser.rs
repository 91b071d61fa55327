//! Gathers what the cluster and the clouds say of each volume, and diagnoses it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use futures::{StreamExt, stream};

use super::advice::{Diagnosis, Invocation, advice};
use super::cloud_client::CloudClient;
use super::findings::findings;
use super::problem::Problem;
use super::volume_info::{NodeAttachment, NodeSummary, VolumeInfo};
use crate::cloud::Cloud;
use crate::cluster::{
    AttachmentDetails, AttachmentStage, Listing, Outcome, PodDetails, PodScope, RestartEvent,
    Snapshot,
};
use crate::repair::Phase;
use crate::runtime::Runtime;
use crate::safety::{
    AttachmentName, ClaimName, CloudFault, InstanceId, Lookup, MachineEvidence, NodeName, Now,
    PodStage, Policy, PvName, Scope, Uid, Volume, VolumeId,
};

/// With more lists than this to make, one of every pod is quicker.
const MOST_POD_LISTS: usize = 50;

/// A controller renews its Lease every 2 s. The rest is room for this computer's clock.
const LEASE_RENEWED_WITHIN: Duration = Duration::from_secs(30);

/// Each makes several requests, and dozens of new connections at once can time out.
const DIAGNOSES_AT_ONCE: usize = 4;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum VolumeKey {
    Volume(PvName),
    /// An attachment of an inline volume, which has no PV.
    Inline(AttachmentName),
}

pub struct Diagnoser {
    pub listing: Listing,
    pub snapshot: Snapshot,
    policy: Policy,
    /// For each driver whose cloud we know.
    clients: BTreeMap<String, CloudClient>,
    attachments: BTreeMap<VolumeKey, Vec<Arc<AttachmentDetails>>>,
    slots_used: BTreeMap<(NodeName, String), usize>,
    pods: BTreeMap<ClaimName, BTreeMap<Uid, Arc<PodDetails>>>,
    pub restart_events: Vec<RestartEvent>,
    disks: BTreeMap<VolumeId, Lookup<Volume>>,
    machines: BTreeMap<InstanceId, MachineEvidence>,
}

impl Diagnoser {
    pub async fn new(
        listing: Listing,
        runtime: &Runtime,
        policy: Policy,
        cloud_of: impl Fn(&str) -> Option<Arc<Cloud>>,
    ) -> Outcome<Self> {
        let snapshot = listing.snapshot();
        let (mut attachments, mut slots_used) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
        for it in &snapshot.attachments {
            let inline = || VolumeKey::Inline(it.name.clone());
            let key = it.pv.clone().map_or_else(inline, VolumeKey::Volume);
            attachments.entry(key).or_default().push(Arc::clone(it));
            let slots = slots_used.entry((it.node.clone(), it.driver.clone()));
            *slots.or_default() += usize::from(it.stage != AttachmentStage::Attaching);
        }
        let mut drivers = BTreeSet::from_iter(snapshot.attachments.iter().map(|it| &it.driver));
        drivers.extend((snapshot.volumes.values()).filter_map(|it| it.driver.as_ref()));
        let client = |driver: &String| {
            let client = CloudClient::new(&listing, driver, cloud_of(driver)?, runtime);
            Some((driver.clone(), client))
        };
        Ok(Self {
            clients: drivers.into_iter().filter_map(client).collect(),
            restart_events: listing.restart_events().await?,
            listing,
            snapshot,
            policy,
            attachments,
            slots_used,
            pods: BTreeMap::new(),
            disks: BTreeMap::new(),
            machines: BTreeMap::new(),
        })
    }

    pub fn now(&self) -> Now {
        self.listing.read_at()
    }

    pub fn keys(&self) -> BTreeSet<VolumeKey> {
        let volumes = self.snapshot.volumes.keys().cloned().map(VolumeKey::Volume);
        volumes.chain(self.attachments.keys().cloned()).collect()
    }

    /// Why some clouds could not be used at all.
    pub fn cloud_faults(&self) -> BTreeSet<&String> {
        self.clients.values().flat_map(|it| &it.fault).collect()
    }

    /// One fault for each disk that a cloud did not answer for, though it answered for others.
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
            for claim in details.pod.claim_names() {
                let users = self.pods.entry(claim).or_default();
                users.insert(details.pod.uid.clone(), Arc::clone(details));
            }
        }
        Ok(pods)
    }

    /// Adds the cloud's record of the disk to each of `infos` that is `wanted`.
    pub async fn read_disks(&mut self, infos: &mut [VolumeInfo], wanted: fn(&VolumeInfo) -> bool) {
        for (driver, client) in &mut self.clients {
            let is_ours = |it: &&VolumeInfo| it.driver.as_ref() == Some(driver) && wanted(it);
            let ids = Vec::from_iter(infos.iter().filter(is_ours).filter_map(|it| it.id.clone()));
            match client.read_disks(&ids).await {
                Ok(disks) => self.disks.extend(ids.into_iter().zip(disks)),
                Err(fault) => client.fault = Some(fault),
            }
        }
        infos.iter_mut().for_each(|it| self.fill(it));
    }

    /// Reads the machines of `infos`, and gives the diagnoses of each, in order.
    pub async fn diagnose(
        &mut self,
        infos: &mut [VolumeInfo],
        patience: Duration,
        invocation: &Invocation,
    ) -> Vec<Vec<Diagnosis>> {
        self.read_machines(infos).await;
        let each = async |info: &VolumeInfo| {
            let mut diagnoses = Vec::new();
            for finding in findings(info, patience, self.now()) {
                let decision = match self.client(info) {
                    Some(client) => client.decide(info, &finding, &self.policy).await,
                    None => None,
                };
                // The cloud was read after the cluster, and the volume has moved on in between.
                let is_over = decision.as_ref().is_some_and(|it| it.phase == Phase::Done);
                if is_over && matches!(finding.problem, Problem::Drift(_)) {
                    continue;
                }
                let has_controller = decision.is_some() && self.has_controller(info).await;
                let next = advice(
                    info,
                    &finding,
                    decision.as_ref(),
                    has_controller,
                    invocation,
                );
                diagnoses.push(Diagnosis {
                    finding,
                    decision,
                    next,
                });
            }
            diagnoses
        };
        let diagnoses = stream::iter(&*infos).map(each);
        diagnoses.buffered(DIAGNOSES_AT_ONCE).collect().await
    }

    async fn has_controller(&self, info: &VolumeInfo) -> bool {
        let Some(client) = self.client(info) else {
            return false;
        };
        let read = async || {
            let lease = client.observer.cluster().ok()?.lease().await.ok()??;
            let renewed = lease.holder.and(lease.renewed)?;
            Some(client.observer.now().age_of(renewed) < LEASE_RENEWED_WITHIN)
        };
        *(client.has_controller)
            .get_or_init(async || read().await == Some(true))
            .await
    }

    async fn read_machines(&mut self, infos: &mut [VolumeInfo]) {
        let mut wanted = BTreeMap::new();
        for (info, client) in infos.iter().filter_map(|it| Some((it, self.client(it)?))) {
            let attached = info.attachments.iter().filter_map(|it| it.details.since);
            for id in info.instances() {
                let (_, existed) = wanted.entry(id).or_insert((client, None));
                *existed = attached.clone().chain(*existed).min();
            }
        }
        let reads =
            (wanted.into_iter()).map(|(id, (it, existed))| it.observer.machine(id, existed));
        let machines = join_all(reads).await;
        (self.machines).extend(machines.into_iter().map(|it| (it.id.clone(), it)));
        infos.iter_mut().for_each(|it| self.fill(it));
    }

    /// Adds what the cloud has said so far.
    fn fill(&self, info: &mut VolumeInfo) {
        info.disk = info.id.as_ref().and_then(|it| self.disks.get(it)).cloned();
        let Some(observer) = self.client(info).map(|it| &it.observer) else {
            return;
        };
        let known = info.instances().filter_map(|it| self.machines.get(it));
        let machines: Vec<_> = known.cloned().collect();
        // A cloud that shows nothing of this cluster has a fault, and is not used.
        let scope = Scope::of(&info.disk, &machines, observer.cloud.capabilities());
        let judge = |it: &MachineEvidence| it.judge(scope != Scope::Unproven, observer.now());
        info.machines = (machines.iter().map(|it| (it.id.clone(), judge(it)))).collect();
    }

    pub fn infos<'a>(&self, keys: impl IntoIterator<Item = &'a VolumeKey>) -> Vec<VolumeInfo> {
        keys.into_iter().map(|it| self.info(it)).collect()
    }

    /// `None` if we cannot use the volume's cloud.
    fn client(&self, info: &VolumeInfo) -> Option<&CloudClient> {
        let client = self.clients.get(info.driver.as_ref()?);
        client.filter(|it| it.fault.is_none())
    }

    /// For reading IDs, which works even if the cloud does not answer.
    fn cloud(&self, driver: Option<&String>) -> Option<&Cloud> {
        Some(&self.clients.get(driver?)?.cloud)
    }

    /// From what has been read so far.
    pub fn info(&self, key: &VolumeKey) -> VolumeInfo {
        let name = match key {
            VolumeKey::Volume(name) => Some(name),
            VolumeKey::Inline(_) => None,
        };
        let volume = name.and_then(|it| self.snapshot.volumes.get(it));
        let attachments = self.attachments.get(key).map_or(&[][..], Vec::as_slice);
        let driver = volume.and_then(|it| it.driver.as_ref());
        let driver = driver.or(attachments.first().map(|it| &it.driver));
        let cloud = self.cloud(driver);
        let recorded = attachments.iter().find_map(|it| it.recorded.as_ref());
        let handle = (volume.map(|it| it.handle.as_str())).or(recorded.map(|it| it.as_str()));
        let id = handle.and_then(|it| cloud?.volumes.volume_id(it));
        let users = volume.and_then(|it| self.pods.get(it.claim.as_ref()?));
        let mut pods = Vec::from_iter(users.into_iter().flat_map(BTreeMap::values).cloned());
        pods.retain(|it| it.pod.stage != PodStage::Finished);
        let pod_nodes = pods.iter().flat_map(|it| &it.node);
        let nodes = attachments.iter().map(|it| &it.node).chain(pod_nodes);
        let attachment = |it: &Arc<AttachmentDetails>| NodeAttachment {
            details: Arc::clone(it),
            instance: (it.node_id.as_ref()).and_then(|it| cloud?.volumes.instance_id(it)),
        };
        let names = [handle, id.as_ref().map(VolumeId::as_str)];
        let names_it = |event: &&RestartEvent| match event.volume.as_deref() {
            None => pods.iter().any(|it| it.pod.uid == event.pod),
            volume => names.contains(&volume),
        };
        let attachless = self.snapshot.attachless.as_ref();
        let mut info = VolumeInfo {
            name: name.cloned(),
            volume: volume.cloned(),
            driver: driver.cloned(),
            needs_attach: (driver.zip(attachless)).is_some_and(|(it, all)| !all.contains(it)),
            attachments: attachments.iter().map(attachment).collect(),
            nodes: (nodes.map(|it| (it.clone(), self.node(it, driver)))).collect(),
            restart_events: Vec::from_iter(self.restart_events.iter().filter(names_it).cloned()),
            disk: None,
            pods,
            id,
            machines: BTreeMap::new(),
        };
        self.fill(&mut info);
        info
    }

    fn node(&self, name: &NodeName, driver: Option<&String>) -> NodeSummary {
        let (node, cloud) = (self.snapshot.nodes.get(name), self.cloud(driver));
        let registration = node.and_then(|it| it.drivers.get(driver?));
        let provider_id = node.and_then(|it| it.provider_id.as_deref());
        let used = driver.and_then(|it| self.slots_used.get(&(name.clone(), it.clone())));
        NodeSummary {
            node: node.cloned(),
            registered: registration.and_then(|it| cloud?.volumes.instance_id(&it.node_id)),
            provider: provider_id.and_then(|it| cloud?.machines.provider_id(it).id().cloned()),
            slots_used: used.copied().unwrap_or_default(),
        }
    }

    /// Whether `handle` is this volume, in any of the ways that its cloud writes it.
    pub fn is_named(&self, info: &VolumeInfo, handle: &str) -> bool {
        let id = (self.cloud(info.driver.as_ref())).and_then(|it| it.volumes.volume_id(handle));
        let is_its_handle = info.volume.as_ref().is_some_and(|it| it.handle == handle);
        id.is_some() && id == info.id || is_its_handle && !handle.is_empty()
    }

    /// Whether the volume may be stuck, so that its pods and machines are worth reading.
    pub fn is_suspect(&self, info: &VolumeInfo, patience: Duration) -> bool {
        !info.restart_events.is_empty()
            || (info.attachments.iter()).any(|it| info.is_overdue(&it.details.node, self.now()))
            || (info.attachments.len() == 1 && info.nodes.len() > 1)
            || info.pods.iter().any(|it| it.unschedulable.is_some())
            || (findings(info, patience, self.now()).iter()).any(|it| !it.is_note)
    }
}
