//! Gathers the evidence about one node.

use std::collections::BTreeSet;
use std::pin::pin;

use futures::future::{Either, FutureExt, OptionFuture, join, join_all, select};

use super::Observer;
use crate::cluster::{Affected, Cache, Feature, Outcome, Read};
use crate::safety::{
    HeldVolume, InstanceId, Lookup, MachineEvidence, NodeEvidence, NodeInfo, NodeName, Now,
    find_unattached,
};

impl Observer {
    pub async fn node_evidence(&self, name: &NodeName, read: Read) -> Outcome<NodeEvidence> {
        // Boxed, since thousands of nodes may wait here for the cloud at once.
        let mut evidence = Box::pin(self.ask_cluster(name, read)).await?;
        if evidence.needs_cloud(self.now()) {
            self.ask_cloud(&mut evidence).await;
            evidence.fresh = evidence.fresh && !self.has_returned(name, &evidence).await?;
        }
        Ok(evidence)
    }

    /// Whether a silent node may have pods that must move for a volume which needs no attach.
    pub fn may_have_unattached(&self, cache: &Cache, node_info: &NodeInfo, now: Now) -> bool {
        cache.has_unsourced_volumes()
            && node_info.heartbeat.is_some_and(|it| it.is_overdue(now))
            && node_info.covered_machine().is_some()
            && !self.memory.has_no_unattached(node_info)
    }

    /// A new machine may have taken the node's name while the cloud was slow to answer.
    async fn has_returned(&self, name: &NodeName, evidence: &NodeEvidence) -> Outcome<bool> {
        if evidence.node_info.is_none() {
            return Ok(self.cluster()?.api.node(name).await?.is_some());
        }
        let latest = self.cached(|it| it.heartbeat(name)?.renewed);
        Ok(latest > evidence.heartbeat().and_then(|it| it.renewed))
    }

    async fn ask_cluster(&self, name: &NodeName, read: Read) -> Outcome<NodeEvidence> {
        let (cluster, fresh) = (self.cluster()?, read == Read::Fresh);
        let _turn = OptionFuture::from(fresh.then(|| self.node_reads.acquire())).await;
        let read_at = self.now();
        let names: BTreeSet<_> = self.cached(|cache| {
            let release = cache.node_info(name).and_then(|it| it.node.release.clone());
            let released = release.into_iter().flat_map(|it| it.attachments);
            let present = cache.attachments_on(name).map(|it| it.name.clone());
            present.chain(released).collect()
        });
        let pods = OptionFuture::from(fresh.then(|| cluster.pods(name)));
        let (node_info, attachments, mut pods) = futures::try_join!(
            cluster.node_info(name, read),
            cluster.attachments(&names, read),
            async { pods.await.unwrap_or(Ok(Vec::new())) },
        )?;
        let drivers = BTreeSet::from_iter(attachments.iter().map(|it| it.driver.clone()));
        let (mut held, mut ceded) = (Vec::new(), Vec::new());
        self.cached(|cache| {
            for attachment in attachments {
                let list = match cache.covers(&attachment) {
                    true => &mut held,
                    false if cache.is_ceded(&attachment.driver) => &mut ceded,
                    false => continue,
                };
                list.push(HeldVolume {
                    pv: (attachment.pv.as_ref()).and_then(|it| cache.volume(it).cloned()),
                    attachment,
                    disk: None,
                });
            }
        });
        let claimed = self.cached(|it| match pods.is_empty() {
            true => Vec::new(),
            false => it.unsourced_volumes_of(&pods),
        });
        for pv in held.iter().flat_map(|it| &it.pv).chain(&claimed) {
            self.memory.saw_users(pv, &pods, read_at.instant);
        }
        let mut unattached = Some(find_unattached(&mut pods, claimed, &held, &self.policy));
        match &node_info {
            // Kubernetes itself soon deletes the pods of a Node that is gone.
            None => unattached = Some(Vec::new()),
            Some(it) if fresh => {
                let any = unattached.iter().flatten().next().is_some();
                self.memory.saw_unattached(it, any, read_at.instant);
            }
            Some(it) if self.cached(|cache| self.may_have_unattached(cache, it, read_at)) => {
                unattached = None;
            }
            Some(_) => {}
        }
        let removal = match node_info {
            Some(_) => Feature::Taint,
            None => Feature::DeleteAttachments,
        };
        let needs = [Feature::Lead, Feature::Pods, Feature::DeletePods, removal];
        let affected = Affected {
            node_info: node_info.as_ref(),
            volumes: (held.iter().map(|it| it.pv.clone()))
                .chain(unattached.iter().flatten().cloned().map(Some))
                .collect(),
            pods: &pods,
        };
        let mut restraints = cluster.restraints(&needs, affected, read).await?;
        // Our taint would also free the volumes that we leave to a driver's own controller.
        restraints.paused |= !cluster.paused_drivers().is_disjoint(&drivers);
        Ok(NodeEvidence {
            restraints,
            read_at,
            fresh,
            node_info,
            held,
            ceded,
            unattached,
            machines: Vec::new(),
            not_found_counts: false,
            health: None,
            pods,
            may_mark_unmounted: cluster.can(Feature::MarkUnmounted),
        })
    }

    /// Reads side by side whatever it can, since each round trip to the cloud is outage.
    async fn ask_cloud(&self, evidence: &mut NodeEvidence) {
        let disks = evidence.held.iter().map(|held| {
            let volume = held.sourced_volume().filter(|_| evidence.fresh);
            OptionFuture::from(volume.map(|it| self.cloud.volume(it)))
        });
        let node_info = evidence.node_info.as_ref();
        let silent = node_info.and_then(|it| it.instance().cloned());
        let is_known_to_hold = !evidence.held.is_empty() || evidence.unattached.is_some();
        let silent = silent.filter(|_| evidence.is_long_silent() && is_known_to_hold);
        // One machine that no longer exists would fail a whole batch of health reads.
        let running = silent.as_ref().filter(|it| self.memory.was_live(it));
        let health = OptionFuture::from(running.map(|it| self.cloud.health(it))).shared();
        let (disks, mut machines) = {
            let reads = pin!(join(
                join_all(disks),
                self.machines_of(evidence, Vec::new())
            ));
            // We wait for the health only if the machine turns out to run.
            match select(reads, health.clone()).await {
                Either::Left((answers, _)) => answers,
                Either::Right((_, reads)) => reads.await,
            }
        };
        (evidence.held.iter_mut().zip(disks)).for_each(|(held, disk)| held.disk = disk);
        machines = self.machines_of(evidence, machines).await;
        for machine in &mut machines {
            let attachments = evidence.held.iter().map(|it| &it.attachment);
            machine.resume(attachments, evidence.node_info.as_ref(), self.now());
        }
        evidence.machines = machines;
        if let Some(machine) = silent.as_ref().and(evidence.running_machine()) {
            evidence.health = match machine.health.clone().or(health.await.flatten()) {
                None => Box::pin(self.cloud.health(&machine.id)).await,
                known => known,
            };
        }
        if (evidence.machines.iter()).any(|it| it.lookup == Lookup::NotFound) {
            evidence.not_found_counts = Box::pin(self.not_found_counts_for_node(evidence)).await;
        }
    }

    /// Every machine that the evidence names so far. Those in `known` are not read again.
    async fn machines_of(
        &self,
        evidence: &NodeEvidence,
        known: Vec<MachineEvidence>,
    ) -> Vec<MachineEvidence> {
        let identities = evidence.identities().unwrap_or_default();
        join_all(identities.iter().map(async |(id, existed)| {
            let Some(mut machine) = known.iter().find(|it| it.id == *id).cloned() else {
                return self.machine(id, *existed).await;
            };
            machine.existed = machine.existed.into_iter().chain(*existed).min();
            machine
        }))
        .await
    }

    /// The machines of silent nodes that the cloud shows as Off or Gone. They do not count toward
    /// the brake, and nothing else asks the cloud about a silent node that holds no volume.
    pub async fn silent_machines_that_are_off(&self) -> BTreeSet<InstanceId> {
        let now = self.now();
        let silent: Vec<InstanceId> = self.cached(|cache| {
            (cache.node_infos())
                .filter(|it| it.heartbeat.is_some_and(|it| it.is_overdue(now)))
                .filter_map(|it| it.covered_machine().cloned())
                .collect()
        });
        let machines = join_all(silent.iter().map(|it| self.cloud.instance(it))).await;
        let found = machines.iter().filter_map(Lookup::found);
        let off = found.filter(|it| it.state.cannot_write());
        off.map(|it| it.id.clone()).collect()
    }

    async fn not_found_counts_for_node(&self, evidence: &NodeEvidence) -> bool {
        let disks = match evidence.fresh {
            true => evidence
                .held
                .iter()
                .filter_map(|it| it.disk.clone())
                .collect(),
            false => join_all(evidence.sourced_volumes().map(|it| self.cloud.volume(it))).await,
        };
        self.not_found_counts(&disks, &evidence.machines).await
    }
}
