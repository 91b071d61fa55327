//! Gathers the evidence about one node.

use std::collections::BTreeSet;

use futures::future::{OptionFuture, join_all};

use super::Observer;
use crate::cluster::{Affected, Feature, Outcome, Read};
use crate::safety::{HeldVolume, Lookup, NodeEvidence, NodeName};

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
        let (node_info, attachments, pods) = futures::try_join!(
            cluster.node_info(name, read),
            cluster.attachments(&names, read),
            async { pods.await.unwrap_or(Ok(Vec::new())) },
        )?;
        let held = Vec::from_iter(attachments.into_iter().map(|attachment| HeldVolume {
            pv: self.cached(|it| it.volume(attachment.pv.as_ref()?).cloned()),
            attachment,
            disk: None,
        }));
        let removal = match node_info {
            Some(_) => Feature::Taint,
            None => Feature::DeleteAttachments,
        };
        let needs = [Feature::Lead, Feature::Pods, Feature::DeletePods, removal];
        let affected = Affected {
            node_info: node_info.as_ref(),
            volumes: held.iter().map(|it| it.pv.clone()).collect(),
            pods: &pods,
        };
        Ok(NodeEvidence {
            restraints: cluster.restraints(&needs, affected, read).await?,
            read_at,
            fresh,
            node_info,
            held,
            machines: Vec::new(),
            not_found_counts: false,
            pods,
        })
    }

    /// The machines are read after the disks, so that theirs is the fresher evidence.
    async fn ask_cloud(&self, evidence: &mut NodeEvidence) {
        if evidence.fresh {
            join_all(evidence.held.iter_mut().map(|held| async {
                held.disk = OptionFuture::from(held.volume().map(|it| self.cloud.volume(it))).await;
            }))
            .await;
        }
        let identities = evidence.identities().unwrap_or_default();
        evidence.machines = join_all(identities.iter().map(|(id, at)| self.machine(id, *at))).await;
        for machine in &mut evidence.machines {
            let attachments = evidence.held.iter().map(|it| &it.attachment);
            machine.resume(attachments, evidence.node_info.as_ref(), self.now());
        }
        if (evidence.machines.iter()).any(|it| it.lookup == Lookup::NotFound) {
            evidence.not_found_counts = Box::pin(self.not_found_counts_for_node(evidence)).await;
        }
    }

    async fn not_found_counts_for_node(&self, evidence: &NodeEvidence) -> bool {
        let disks = match evidence.fresh {
            true => evidence
                .held
                .iter()
                .filter_map(|it| it.disk.clone())
                .collect(),
            false => join_all(evidence.volumes().map(|it| self.cloud.volume(it))).await,
        };
        self.not_found_counts(&disks, &evidence.machines).await
    }
}
