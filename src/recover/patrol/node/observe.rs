//! Gathers the evidence about one node.

use std::collections::BTreeSet;

use futures::future::{OptionFuture, join_all};

use crate::cluster::{Affected, Feature, Outcome, Read};
use crate::recover::patrol::Reconciler;
use crate::safety::{AttachmentName, HeldVolume, Lookup, NodeEvidence, NodeName, Restraints};

impl Reconciler {
    pub(in crate::recover::patrol) async fn observe_node(
        &self,
        name: &NodeName,
        read: Read,
    ) -> Outcome<NodeEvidence> {
        // Boxed, since thousands of nodes may wait here for the cloud at once.
        let mut evidence = Box::pin(self.ask_cluster(name, read)).await?;
        if evidence.needs_cloud(self.recovery.runtime.now()) {
            self.ask_cloud(&mut evidence).await;
            evidence.fresh = evidence.fresh && !self.has_spoken_since(name, &evidence).await?;
        }
        Ok(evidence)
    }

    /// A new machine may have taken the node's name while the cloud was slow to answer.
    async fn has_spoken_since(&self, name: &NodeName, evidence: &NodeEvidence) -> Outcome<bool> {
        let Some(node_info) = &evidence.node_info else {
            return Ok(self.cluster.api.node(name).await?.is_some());
        };
        let latest = self
            .cluster
            .view
            .read()
            .heartbeat(name)
            .and_then(|it| it.renewed);
        Ok(latest > node_info.heartbeat.and_then(|it| it.renewed))
    }

    async fn ask_cluster(&self, name: &NodeName, read: Read) -> Outcome<NodeEvidence> {
        let (recovery, cluster) = (&self.recovery, &self.cluster);
        let _turn = OptionFuture::from((read == Read::Fresh).then(|| self.reading.acquire())).await;
        let read_at = recovery.runtime.now();
        let names: BTreeSet<AttachmentName> = {
            let cache = cluster.view.read();
            let released = cache
                .node_info(name)
                .and_then(|it| it.node.release.clone())
                .map(|it| it.attachments);
            cache
                .attachments_on(name)
                .map(|it| it.name.clone())
                .chain(released.unwrap_or_default())
                .collect()
        };
        let wants_pods = read == Read::Fresh && cluster.can(Feature::Pods);
        let pods = async {
            if wants_pods {
                cluster.api.pods(name).await
            } else {
                Ok(Vec::new())
            }
        };
        let (node_info, attachments, pods) = futures::try_join!(
            cluster.node_info(name, read),
            cluster.attachments(&names, read),
            pods
        )?;
        let held = attachments.into_iter().map(|attachment| {
            let pv = attachment
                .pv
                .as_ref()
                .and_then(|it| cluster.view.read().volume(it).cloned());
            HeldVolume {
                attachment,
                pv,
                disk: None,
            }
        });
        let mut evidence = NodeEvidence {
            read_at,
            fresh: read == Read::Fresh,
            node_info,
            held: held.collect(),
            machines: Vec::new(),
            in_scope: false,
            pods,
            restraints: Restraints::default(),
        };
        let removal = if evidence.node_info.is_some() {
            Feature::Taint
        } else {
            Feature::DeleteAttachments
        };
        let needs = [Feature::Lead, Feature::Pods, Feature::DeletePods, removal];
        let volumes = evidence.held.iter().map(|it| it.pv.clone()).collect();
        evidence.restraints = cluster
            .restraints(
                &needs,
                Affected {
                    node_info: evidence.node_info.as_ref(),
                    volumes,
                    pods: &evidence.pods,
                },
                read,
            )
            .await?;
        Ok(evidence)
    }

    /// The machines are read after the disks, so that theirs is the fresher evidence.
    async fn ask_cloud(&self, evidence: &mut NodeEvidence) {
        let recovery = &self.recovery;
        if evidence.fresh {
            let read = |held: &HeldVolume| {
                OptionFuture::from(
                    held.volume()
                        .cloned()
                        .map(async |it| recovery.cloud.volume(&it).await),
                )
            };
            let disks = join_all(evidence.held.iter().map(read)).await;
            evidence
                .held
                .iter_mut()
                .zip(disks)
                .for_each(|(held, disk)| held.disk = disk);
        }
        let identities = evidence.identities().unwrap_or_default();
        evidence.machines = join_all(
            identities
                .iter()
                .map(|(id, existed)| recovery.machine(id, *existed)),
        )
        .await;
        for machine in &mut evidence.machines {
            let attachments = evidence.held.iter().map(|it| &it.attachment);
            machine.resume(
                attachments,
                evidence.node_info.as_ref(),
                recovery.runtime.now(),
            );
        }
        let mut machines = evidence.machines.iter().map(|it| &it.lookup);
        let is_missing = machines.clone().any(|it| *it == Lookup::NotFound);
        evidence.in_scope = machines.any(|it| it.found().is_some())
            || (is_missing && Box::pin(self.looks_in_the_right_place(evidence)).await);
    }

    async fn looks_in_the_right_place(&self, evidence: &NodeEvidence) -> bool {
        let volumes: Vec<_> = evidence.volumes().cloned().collect();
        (evidence.held.iter()).any(|it| matches!(it.disk, Some(Lookup::Found(_))))
            || self.recovery.sees_any(&volumes, &[]).await
            || self.recovery.vouches_for(&evidence.machines).await
    }
}
