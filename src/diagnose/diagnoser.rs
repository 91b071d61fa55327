//! Gathers what the cluster and the clouds say of each volume, and diagnoses it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use futures::{StreamExt, stream};

use super::advice::{Diagnosis, advice};
use super::clients::Clients;
use super::cloud_client::{CloudClient, Controllers};
use super::findings::findings;
use super::invocation::Invocation;
use super::problem::Problem;
use super::volume_info::{NodeAttachment, NodeSummary, Source, VolumeInfo};
use crate::cloud::{Cloud, CloudFlags};
use crate::cluster::{
    AttachmentDetails, AttachmentStage, Listing, Outcome, PodDetails, PodScope, RestartEvent,
    Snapshot,
};
use crate::repair::{Observer, Phase};
use crate::runtime::Runtime;
use crate::safety::{
    AttachmentName, ClaimName, CloudFault, Heartbeat, InstanceId, Lookup, MachineEvidence,
    NodeName, Now, PodStage, Policy, PvName, Scope, Uid, Volume, VolumeId,
};

/// With more lists than this to make, one of every pod is quicker.
const MOST_POD_LISTS: usize = 50;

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
    clients: Clients,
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
        flags: &CloudFlags,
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
        Ok(Self {
            clients: Clients::new(&listing, &snapshot, flags, runtime),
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
        self.clients.all.values().flat_map(|it| &it.fault).collect()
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
        for (source, client) in &mut self.clients.all {
            let is_ours = |it: &&VolumeInfo| it.source.as_ref() == Some(source) && wanted(it);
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
                let controllers = match self.client(info).filter(|_| decision.is_some()) {
                    Some(client) => client.controllers(info.driver.as_ref()).await,
                    None => Controllers::default(),
                };
                let next = advice(info, &finding, decision.as_ref(), &controllers, invocation);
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
        self.check_platforms(infos).await;
        infos.iter_mut().for_each(|it| self.fill(it));
    }

    /// With no disks to read, only the machines show whether a platform's answers can be used.
    async fn check_platforms(&mut self, infos: &[VolumeInfo]) {
        for (source, client) in &mut self.clients.all {
            let asked = infos.iter().filter(|it| it.source.as_ref() == Some(source));
            let machines = asked
                .flat_map(VolumeInfo::instances)
                .filter_map(|it| self.machines.get(it));
            let lookups = Vec::from_iter(machines.map(|it| &it.lookup));
            if matches!(source, Source::Driver(_)) || lookups.iter().any(|it| it.found().is_some())
            {
                continue;
            }
            client.fault = match lookups.first() {
                Some(Lookup::Failed(fault)) => Some(fault.to_string()),
                Some(_) => client.require_cluster_visible().await.err(),
                None => None,
            };
        }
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
        let client = self.clients.all.get(info.source.as_ref()?);
        client.filter(|it| it.fault.is_none())
    }

    /// For reading a volume's IDs, which works even if the cloud does not answer.
    fn cloud(&self, driver: Option<&String>) -> Option<&Cloud> {
        Some(
            &self
                .clients
                .all
                .get(&Source::Driver(driver?.clone()))?
                .cloud,
        )
    }

    fn is_silent(&self, node: &NodeName) -> bool {
        self.snapshot.nodes.get(node).is_none_or(|it| {
            let is_overdue = Heartbeat::dated(it.heartbeat, self.now()).is_overdue(self.now());
            it.ready.is_none() || it.heartbeat.is_some() && is_overdue
        })
    }

    /// Where the pods are that may be stuck with a volume which needs no attach.
    pub fn silent_nodes_pods(&self) -> Vec<PodScope> {
        let has_any = self.snapshot.has_unattached_volumes();
        let silent = (self.snapshot.nodes.keys()).filter(|it| has_any && self.is_silent(it));
        silent.cloned().map(PodScope::On).collect()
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
        let silent = nodes.clone().filter(|it| self.is_silent(it));
        let source = self.clients.source_of(driver, silent.chain(nodes.clone()));
        let observer = (source.as_ref()).and_then(|it| Some(&self.clients.all.get(it)?.observer));
        let attachment = |details: &Arc<AttachmentDetails>| NodeAttachment {
            details: Arc::clone(details),
            instance: observer
                .and_then(|it| it.cached(|it| it.attachment(&details.name)?.instance().cloned())),
        };
        let names = [handle, id.as_ref().map(VolumeId::as_str)];
        let names_it = |event: &&RestartEvent| match event.volume.as_deref() {
            None => pods.iter().any(|it| it.pod.uid == event.pod),
            volume => names.contains(&volume),
        };
        let mut info = VolumeInfo {
            name: name.cloned(),
            volume: volume.cloned(),
            driver: driver.cloned(),
            needs_attach: self.snapshot.needs_attach(driver),
            source,
            attachments: attachments.iter().map(attachment).collect(),
            nodes: (nodes.map(|it| (it.clone(), self.node(it, driver, observer)))).collect(),
            restart_events: Vec::from_iter(self.restart_events.iter().filter(names_it).cloned()),
            disk: None,
            pods,
            id,
            machines: BTreeMap::new(),
        };
        self.fill(&mut info);
        info
    }

    fn node(
        &self,
        name: &NodeName,
        driver: Option<&String>,
        observer: Option<&Observer>,
    ) -> NodeSummary {
        let known = observer.and_then(|it| it.cached(|it| it.node_info(name)));
        let trusted = (known.as_ref()).filter(|it| !it.node.has_wrong_provider);
        let used = driver.and_then(|it| self.slots_used.get(&(name.clone(), it.clone())));
        NodeSummary {
            node: self.snapshot.nodes.get(name).cloned(),
            registered: known.as_ref().and_then(|it| it.registered.id().cloned()),
            provider: trusted.and_then(|it| it.node.provider.id().cloned()),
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
            || info.nodes.keys().any(|it| info.is_overdue(it, self.now()))
            || (info.attachments.len() == 1 && info.nodes.len() > 1)
            || info.pods.iter().any(|it| it.unschedulable.is_some())
            || (findings(info, patience, self.now()).iter()).any(|it| !it.is_note)
    }
}
