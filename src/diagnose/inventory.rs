//! Every volume that the cluster knows of, with its objects: those that have a PV, an attachment,
//! or only an entry in a Node's status.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::clients::Clients;
use super::volume_info::{NodeAttachment, NodeSummary, VolumeInfo};
use crate::cluster::kube::translate::listed_handle;
use crate::cluster::{
    AttachmentDetails, AttachmentStage, MountFailure, PodDetails, PodEvents, RestartEvent,
    Snapshot, VolumeDetails,
};
use crate::repair::Observer;
use crate::safety::{
    AttachmentName, ClaimName, Heartbeat, NodeName, Now, PodStage, PvName, VolumeId,
};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum VolumeKey {
    Volume(PvName),
    /// An attachment of an inline volume, which has no PV.
    Inline(AttachmentName),
    /// An entry in a Node's `volumesInUse` that belongs to no PV and no attachment.
    Listed(String),
}

impl VolumeKey {
    pub fn of(attachment: &AttachmentDetails) -> Self {
        let inline = || Self::Inline(attachment.name.clone());
        attachment.pv.clone().map_or_else(inline, Self::Volume)
    }
}

pub struct Inventory {
    pub snapshot: Snapshot,
    /// The moment against which ages are measured.
    pub now: Now,
    restarts: Vec<RestartEvent>,
    mount_failures: BTreeMap<PvName, Vec<MountFailure>>,
    /// For each PV, the others that name its disk.
    same_disk: BTreeMap<PvName, Vec<PvName>>,
    attachments: BTreeMap<VolumeKey, Vec<Arc<AttachmentDetails>>>,
    /// For each entry of a `volumesInUse`, the nodes that have it.
    users: BTreeMap<String, Vec<NodeName>>,
    slots_used: BTreeMap<(NodeName, String), usize>,
    pods: BTreeMap<ClaimName, Vec<Arc<PodDetails>>>,
}

impl Inventory {
    pub fn new(snapshot: Snapshot, now: Now) -> Self {
        let (mut attachments, mut slots_used) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
        for it in &snapshot.attachments {
            attachments
                .entry(VolumeKey::of(it))
                .or_default()
                .push(Arc::clone(it));
            let slots = slots_used.entry((it.node.clone(), it.driver.clone()));
            *slots.or_default() += usize::from(it.stage != AttachmentStage::Attaching);
        }
        let mut users = BTreeMap::<_, Vec<_>>::new();
        for (name, node) in &snapshot.nodes {
            for entry in &node.in_use {
                users.entry(entry.clone()).or_default().push(name.clone());
            }
        }
        Self {
            snapshot,
            now,
            restarts: Vec::new(),
            mount_failures: BTreeMap::new(),
            same_disk: BTreeMap::new(),
            attachments,
            users,
            slots_used,
            pods: BTreeMap::new(),
        }
    }

    /// Several PVs can name one disk, as when a retained one is imported again. They share one attachment to a node.
    pub(super) fn find_shared_disks(&mut self, clients: &Clients) {
        let mut disks = BTreeMap::<_, Vec<_>>::new();
        for (name, it) in &self.snapshot.volumes {
            let id = clients.volume_id(it.driver.as_ref(), &it.handle);
            if id.is_some() || self.snapshot.needs_attach(it.driver.as_ref()) {
                let id = id.unwrap_or_else(|| VolumeId::new(&it.handle));
                disks
                    .entry((&it.driver, id))
                    .or_default()
                    .push(name.clone());
            }
        }
        for names in disks.values().filter(|it| it.len() > 1) {
            let others = |own| Vec::from_iter(names.iter().filter(|it| *it != own).cloned());
            (self.same_disk).extend(names.iter().map(|it| (it.clone(), others(it))));
        }
    }

    fn others_of(&self, key: &VolumeKey) -> Vec<VolumeKey> {
        let others = match key {
            VolumeKey::Volume(name) => self.same_disk.get(name),
            VolumeKey::Inline(_) | VolumeKey::Listed(_) => None,
        };
        others
            .into_iter()
            .flatten()
            .cloned()
            .map(VolumeKey::Volume)
            .collect()
    }

    fn pods_of(&self, key: &VolumeKey) -> &[Arc<PodDetails>] {
        let pods = self
            .volume(key)
            .and_then(|it| self.pods.get(it.claim.as_ref()?));
        pods.map_or(&[], Vec::as_slice)
    }

    pub fn add_events(&mut self, events: PodEvents) {
        self.restarts = events.restarts;
        for it in events.mount_failures {
            self.mount_failures
                .entry(it.volume.clone())
                .or_default()
                .push(it);
        }
    }

    /// A volume passes for unwanted until the pods of its claim's namespace have been added.
    pub fn add_pods(&mut self, pods: Vec<PodDetails>) {
        let has_mounts =
            |it: &PodDetails| it.pod.stage != PodStage::Finished || it.ended_at.is_some();
        for details in pods.into_iter().filter(has_mounts).map(Arc::new) {
            for claim in BTreeSet::from_iter(details.pod.claim_names()) {
                self.pods
                    .entry(claim)
                    .or_default()
                    .push(Arc::clone(&details));
            }
        }
    }

    pub fn keys(&self) -> BTreeSet<VolumeKey> {
        let volumes = &self.snapshot.volumes;
        let known = BTreeSet::from_iter(volumes.values().flat_map(|it| &it.listed_as));
        // We cannot tell which entry is that of an attachment with no PV.
        let has_no_pv = |it: &&Arc<AttachmentDetails>| {
            it.pv.as_ref().is_none_or(|it| !volumes.contains_key(it))
        };
        let unsure = self.snapshot.attachments.iter().filter(has_no_pv);
        let unsure = BTreeSet::from_iter(unsure.map(|it| (it.driver.as_str(), &it.node)));
        let strays = self.users.iter().filter(|(entry, nodes)| {
            let is_sure = |(driver, _)| nodes.iter().all(|it| !unsure.contains(&(driver, it)));
            !known.contains(entry) && listed_handle(entry).is_some_and(is_sure)
        });
        (volumes.keys().cloned().map(VolumeKey::Volume))
            .chain(self.attachments.keys().cloned())
            .chain(strays.map(|(entry, _)| VolumeKey::Listed(entry.clone())))
            .collect()
    }

    pub fn volume(&self, key: &VolumeKey) -> Option<&Arc<VolumeDetails>> {
        match key {
            VolumeKey::Volume(name) => self.snapshot.volumes.get(name),
            VolumeKey::Inline(_) | VolumeKey::Listed(_) => None,
        }
    }

    pub fn driver(&self, key: &VolumeKey) -> Option<String> {
        match key {
            VolumeKey::Listed(entry) => Some(listed_handle(entry)?.0.to_owned()),
            _ => (self.volume(key).and_then(|it| it.driver.clone()))
                .or_else(|| Some(self.attachments.get(key)?.first()?.driver.clone())),
        }
    }

    /// The drivers that have an attachment on the node.
    pub fn drivers_on(&self, node: &NodeName) -> Vec<&str> {
        let from_first = self.slots_used.range((node.clone(), String::new())..);
        let own = from_first.take_while(|((it, _), _)| it == node);
        own.map(|((_, driver), _)| driver.as_str()).collect()
    }

    /// Where the pods are that may use these volumes.
    pub fn namespaces(&self, keys: &[VolumeKey]) -> BTreeSet<&str> {
        let all = keys
            .iter()
            .flat_map(|it| self.others_of(it).into_iter().chain([it.clone()]));
        let claims = all.filter_map(|it| self.volume(&it)?.claim.as_ref());
        claims.map(|it| it.namespace.as_str()).collect()
    }

    fn is_silent(&self, node: &NodeName) -> bool {
        self.snapshot.nodes.get(node).is_none_or(|it| {
            let is_overdue = Heartbeat::dated(it.heartbeat, self.now).is_overdue(self.now);
            it.ready.is_none() || it.heartbeat.is_some() && is_overdue
        })
    }

    /// Without what the cloud says. `clients` only reads the IDs.
    pub fn info(&self, key: &VolumeKey, clients: &Clients) -> VolumeInfo {
        let volume = self.volume(key);
        let (name, listed_as) = match key {
            VolumeKey::Volume(name) => (Some(name), volume.and_then(|it| it.listed_as.as_ref())),
            VolumeKey::Inline(_) => (None, None),
            VolumeKey::Listed(entry) => (None, Some(entry)),
        };
        let listed = listed_as.and_then(|it| listed_handle(it));
        let attachments = self.attachments.get(key).map_or(&[][..], Vec::as_slice);
        let driver = self.driver(key);
        let recorded = attachments.iter().find_map(|it| it.recorded.as_ref());
        let handle = (volume.map(|it| it.handle.as_str()))
            .or(recorded.map(VolumeId::as_str))
            .or(listed.map(|it| it.1));
        let id = handle.and_then(|it| clients.volume_id(driver.as_ref(), it));
        let (pods, others) = (self.pods_of(key).to_vec(), self.others_of(key));
        let users = listed_as.and_then(|it| self.users.get(it));
        let nodes = (attachments.iter().map(|it| &it.node))
            .chain(pods.iter().flat_map(|it| &it.node))
            .chain(users.into_iter().flatten());
        let silent = nodes.clone().filter(|it| self.is_silent(it));
        let source = clients.source_of(driver.as_ref(), silent.chain(nodes.clone()));
        let client = source.as_ref().and_then(|it| clients.all.get(it));
        let observer = client.map(|it| &it.observer);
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
        let others_pods = others.iter().flat_map(|it| self.pods_of(it));
        VolumeInfo {
            name: name.cloned(),
            volume: volume.cloned(),
            handle: handle.filter(|it| !it.is_empty()).map(str::to_owned),
            listed_as: listed_as.cloned(),
            needs_attach: self.snapshot.needs_attach(driver.as_ref()),
            is_inline: matches!(key, VolumeKey::Inline(_)),
            attachments: attachments.iter().map(attachment).collect(),
            nodes: (nodes.map(|it| (it.clone(), self.node(it, driver.as_ref(), observer))))
                .collect(),
            restart_events: Vec::from_iter(self.restarts.iter().filter(names_it).cloned()),
            mount_failures: (name.and_then(|it| self.mount_failures.get(it)).cloned())
                .unwrap_or_default(),
            is_attached_as_another: others.iter().any(|it| self.attachments.contains_key(it)),
            used_as_another_on: others_pods.filter_map(|it| it.node.clone()).collect(),
            dates_attaches: client
                .and_then(|it| it.platform)
                .is_some_and(|it| it.dates_attaches),
            disk: None,
            machines: BTreeMap::new(),
            driver,
            source,
            pods,
            id,
        }
    }

    pub fn node(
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
}
