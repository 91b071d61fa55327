//! Adds what the clouds say to what the cluster says of each volume, and diagnoses it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::future::join_all;
use futures::{StreamExt, stream};

use super::advice::Advisor;
use super::clients::Clients;
use super::cloud_client::CloudClient;
use super::controllers::{ControllerState, Controllers, Task};
use super::findings::findings;
use super::inventory::{Inventory, VolumeKey};
use super::invocation::Invocation;
use super::problem::{Finding, Problem};
use super::volume_info::{Source, VolumeInfo};
use crate::cloud::Provider;
use crate::repair::{Decision, Phase};
use crate::safety::{
    InstanceId, Lookup, MachineEvidence, NodeName, Policy, Reason, Scope, Volume, VolumeId,
};

/// Each makes several requests, and dozens of new connections at once can time out.
const DIAGNOSES_AT_ONCE: usize = 4;

pub struct Diagnosis {
    pub finding: Finding,
    /// What the controller would decide. `None` for what it does not cure, and if the cloud is unread.
    pub decision: Option<Decision>,
    pub controller: ControllerState,
    pub next: String,
}

pub struct Diagnoser {
    pub inventory: Inventory,
    pub controllers: Controllers,
    pub clients: Clients,
    pub invocation: Invocation,
    policy: Policy,
    /// How long a step that reports no error may take.
    patience: Duration,
    disks: BTreeMap<VolumeId, Lookup<Volume>>,
    machines: BTreeMap<InstanceId, MachineEvidence>,
}

impl Diagnoser {
    pub fn new(
        mut inventory: Inventory,
        controllers: Controllers,
        clients: Clients,
        invocation: Invocation,
        (force_after, patience): (Duration, Duration),
    ) -> Self {
        inventory.find_shared_disks(&clients);
        Self {
            inventory,
            controllers,
            clients,
            invocation,
            policy: Policy {
                force_after,
                dry_run: true,
                ..Policy::default()
            },
            patience,
            disks: BTreeMap::new(),
            machines: BTreeMap::new(),
        }
    }

    /// Diagnoses each of `keys`, in order.
    pub async fn all(&mut self, keys: &[VolumeKey]) -> Vec<(VolumeInfo, Vec<Diagnosis>)> {
        let infos = self.read_disks(keys).await;
        self.diagnose(infos).await
    }

    /// Diagnoses those of `keys` of which something is to be said. Most machines are well, and are never read.
    pub async fn suspects(&mut self, keys: &[VolumeKey]) -> Vec<(VolumeInfo, Vec<Diagnosis>)> {
        let (mut infos, now) = (self.read_disks(keys).await, self.inventory.now);
        infos.retain(|info| {
            let mut found = findings(info, self.patience, now).into_iter();
            info.nodes.keys().any(|it| info.is_overdue(it, now))
                || (info.attachments.len() == 1 && info.nodes.len() > 1)
                || found.any(|it| it.is_news())
        });
        // A file share may be on every node, and the machines of those that are heard tell nothing.
        for info in infos
            .iter_mut()
            .filter(|it| it.attachments.is_empty() && !it.is_single_node())
        {
            let found = findings(info, self.patience, now);
            let is_well = |node: &&NodeName| {
                info.is_heard(node, now) && found.iter().all(|it| it.node.as_ref() != Some(node))
            };
            for node in Vec::from_iter(info.nodes.keys().filter(is_well).cloned()) {
                info.nodes
                    .entry(node)
                    .and_modify(|it| (it.registered, it.provider) = (None, None));
            }
        }
        self.diagnose(infos).await
    }

    /// What a cloud did not tell us, and why.
    pub fn cloud_faults(&self) -> Vec<String> {
        let whole = BTreeSet::from_iter(self.clients.all.values().flat_map(|it| &it.fault));
        let whole = (whole.into_iter()).map(|it| {
            format!("no word from the cloud, so this is what the cluster alone tells: {it}")
        });
        let machines = self.machines.values().map(|it| &it.lookup);
        let has_whole = whole.len() > 0;
        let machines = unread(machines, "machines").filter(|_| !has_whole);
        whole
            .chain(unread(self.disks.values(), "disks"))
            .chain(machines)
            .collect()
    }

    /// The volumes that have this handle, in any of the ways that their cloud writes it.
    pub fn volumes_with_id(&self, handle: &str) -> Vec<VolumeKey> {
        let is_it = |key: &VolumeKey| {
            let info = self.inventory.info(key, &self.clients);
            let id = self.clients.volume_id(info.driver.as_ref(), handle);
            id.is_some() && id == info.id || info.handle.as_deref() == Some(handle)
        };
        self.inventory.keys().into_iter().filter(is_it).collect()
    }

    /// For a machine that is no node, of which only the cloud knows.
    pub async fn volumes_held_by(&mut self, machine: &str) -> Vec<VolumeKey> {
        let ids = self
            .clients
            .all
            .values()
            .filter_map(|it| it.cloud.volumes.instance_id(machine));
        let ids = BTreeSet::from_iter(ids);
        let keys = Vec::from_iter(
            self.inventory
                .keys()
                .into_iter()
                .filter(|_| !ids.is_empty()),
        );
        let infos = self.read_disks(&keys).await;
        let held =
            (keys.into_iter().zip(infos)).filter(|(_, it)| it.holders().any(|it| ids.contains(it)));
        held.map(|(key, _)| key).collect()
    }

    /// Gives the volumes with the cloud's record of each disk.
    async fn read_disks(&mut self, keys: &[VolumeKey]) -> Vec<VolumeInfo> {
        let mut infos =
            Vec::from_iter(keys.iter().map(|it| self.inventory.info(it, &self.clients)));
        for (source, client) in &mut self.clients.all {
            let its_own = infos.iter().filter(|it| it.source.as_ref() == Some(source));
            let ids = BTreeSet::from_iter(its_own.filter_map(|it| it.id.clone()));
            let ids = Vec::from_iter(ids.into_iter().filter(|it| !self.disks.contains_key(it)));
            match client.read_disks(&ids).await {
                Ok(disks) => self.disks.extend(ids.into_iter().zip(disks)),
                Err(fault) => client.fault = Some(fault),
            }
        }
        infos.iter_mut().for_each(|it| self.fill(it));
        infos
    }

    async fn diagnose(&mut self, mut infos: Vec<VolumeInfo>) -> Vec<(VolumeInfo, Vec<Diagnosis>)> {
        self.read_machines(&mut infos).await;
        let this = &*self;
        let diagnoses = infos.into_iter().map(|info| async move {
            let mut diagnoses = Vec::new();
            for finding in findings(&info, this.patience, this.inventory.now) {
                diagnoses.extend(this.judge(&info, finding).await);
            }
            (info, diagnoses)
        });
        stream::iter(diagnoses)
            .buffered(DIAGNOSES_AT_ONCE)
            .collect()
            .await
    }

    /// `None` if the volume has moved on between the reads of the cluster and those of the cloud.
    async fn judge(&self, info: &VolumeInfo, finding: Finding) -> Option<Diagnosis> {
        let mut decision = match self.client(info) {
            Some(client) => client.decide(info, &finding, &self.policy).await,
            None => None,
        };
        let is_over = decision.as_ref().is_some_and(|it| it.phase == Phase::Done);
        if is_over
            && matches!(
                finding.problem,
                Problem::Drift(_) | Problem::Unwanted { .. }
            )
        {
            return None;
        }
        let controller = self.controller_for(info, &finding);
        let advisor = Advisor {
            info,
            finding: &finding,
            decision: decision.as_ref(),
            controller: &controller,
            invocation: &self.invocation,
            now: self.inventory.now,
        };
        let next = advisor.next();
        if let (Some(it), ControllerState::Paused(_)) = (&mut decision, &controller)
            && it.phase == Phase::Acting
        {
            (it.phase, it.reason) = (Phase::Refused, Reason::Paused);
        }
        Some(Diagnosis {
            finding,
            decision,
            controller,
            next,
        })
    }

    fn controller_for(&self, info: &VolumeInfo, finding: &Finding) -> ControllerState {
        let is_release = matches!(finding.problem, Problem::NodeDown(_));
        let node = finding.node.as_ref().filter(|_| is_release);
        let drivers = node
            .map(|it| self.inventory.drivers_on(it))
            .unwrap_or_default();
        let task = self.task(info.driver.as_ref());
        self.controllers.for_task(Task {
            platform: self.clients.platform_of(info.source.as_ref()),
            needs_platform: task.needs_platform && is_release,
            other_drivers: &drivers,
            ..task
        })
    }

    /// Who releases a dead node's volumes, for each driver of `keys`. `None` stands for any driver.
    pub fn controllers_of(&self, keys: &[VolumeKey]) -> Vec<(Option<String>, ControllerState)> {
        let drivers = BTreeSet::from_iter(keys.iter().filter_map(|it| self.inventory.driver(it)));
        let drivers = match drivers.is_empty() {
            true => vec![None],
            false => drivers.into_iter().map(Some).collect(),
        };
        let state = |it: Option<String>| {
            (
                it.clone(),
                self.controllers.for_task(self.task(it.as_ref())),
            )
        };
        drivers.into_iter().map(state).collect()
    }

    fn task<'a>(&self, driver: Option<&'a String>) -> Task<'a> {
        let has_volume_source = |it: &String| {
            self.clients.all.contains_key(&Source::Driver(it.clone()))
                || Provider::of_driver(it).is_some_and(|it| it.has_volume_source)
        };
        Task {
            driver: driver.map(String::as_str),
            needs_platform: !driver.is_some_and(has_volume_source),
            ..Task::default()
        }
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
        let node_of = |id| observer.cached(|it| it.node_of(id).cloned());
        for node in Vec::from_iter(info.holders().filter_map(node_of)) {
            let summary = || {
                self.inventory
                    .node(&node, info.driver.as_ref(), Some(observer))
            };
            info.nodes.entry(node.clone()).or_insert_with(summary);
        }
        let known = info.instances().filter_map(|it| self.machines.get(it));
        let machines: Vec<_> = known.cloned().collect();
        // A cloud that shows nothing of this cluster has a fault, and is not used.
        let scope = Scope::of(&info.disk, &machines, observer.cloud.capabilities());
        let judge = |it: &MachineEvidence| it.judge(scope != Scope::Unproven, observer.now());
        info.machines = (machines.iter().map(|it| (it.id.clone(), judge(it)))).collect();
    }

    /// `None` if we cannot use the volume's cloud.
    fn client(&self, info: &VolumeInfo) -> Option<&CloudClient> {
        let client = self.clients.all.get(info.source.as_ref()?);
        client.filter(|it| it.fault.is_none())
    }
}

fn unread<'a, T: 'a>(lookups: impl Iterator<Item = &'a Lookup<T>>, what: &str) -> Option<String> {
    let mut faults = lookups.filter_map(|it| match it {
        Lookup::Failed(fault) => Some(fault),
        Lookup::Found(_) | Lookup::NotFound => None,
    });
    let (first, count) = (faults.next()?, 1 + faults.count());
    Some(format!(
        "no word from the cloud on {count} of the {what}: {first}"
    ))
}
