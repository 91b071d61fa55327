//! Gathers the evidence that Kubernetes is wrong to believe a volume attached.

use std::sync::Arc;

use futures::future::{OptionFuture, join_all};

use super::Observer;
use crate::cluster::{Feature, Outcome, Read};
use crate::safety::{
    AttachmentName, BrokenPods, Drift, DriftEvidence, EvictionEvidence, Lookup, Now, Restraints,
    Scope, SuspectedDrift, Volume, VolumeAttachment, VolumeId,
};

impl Observer {
    /// `attachment` must have been read before `disk`, so that "attached" is the older claim.
    pub fn suspect_drift(
        &self,
        attachment: &Arc<VolumeAttachment>,
        disk: &Lookup<Volume>,
        now: Now,
    ) -> Option<SuspectedDrift> {
        self.cached(|cache| {
            let pv = cache.volume(attachment.pv.as_ref()?)?;
            let node_info = cache.node_info(&attachment.node)?;
            SuspectedDrift::of((attachment, pv), &node_info, disk, now)
        })
    }

    /// `None` if the attachment is gone or going, or has no broken pods on record. `unstored` takes
    /// the place of that record.
    pub async fn eviction_evidence(
        &self,
        name: &AttachmentName,
        unstored: Option<BrokenPods>,
    ) -> Outcome<Option<(EvictionEvidence, VolumeId)>> {
        let (cluster, read_at) = (self.cluster()?, self.now());
        let mut attachment = cluster.api.attachment(name).await?;
        if let Some((attachment, record)) = attachment.as_mut().zip(unstored) {
            attachment.broken_pods = Some(Box::new(record));
        }
        let attachment = attachment.filter(|it| it.broken_pods.is_some() && !it.deleting);
        let pv = self.cached(|cache| cache.volume(attachment.as_ref()?.pv.as_ref()?).cloned());
        let Some((attachment, pv)) = attachment.zip(pv) else {
            return Ok(None);
        };
        let (node, volume) = (&attachment.node, pv.volume.clone());
        let (pods, node_info) =
            futures::try_join!(cluster.api.pods(node), cluster.node_info(node, Read::Fresh))?;
        let needs = [Feature::Lead, Feature::Evict];
        let restraints = (cluster.volume_restraints(&needs, node_info.as_ref(), Some(pv))).await?;
        let mut evidence = EvictionEvidence {
            read_at,
            attachment,
            node_info,
            pods,
            disk: None,
            restraints,
        };
        if evidence.needs_cloud(&self.policy) {
            evidence.disk = Some(self.cloud.volume(&volume).await);
        }
        Ok(Some((evidence, volume)))
    }

    /// The second read.
    pub async fn drift_evidence(&self, first: SuspectedDrift) -> Outcome<DriftEvidence> {
        let (cluster, read_at, node) = (self.cluster()?, self.now(), &first.attachment.node);
        let pods = OptionFuture::from(cluster.can(Feature::Pods).then(|| cluster.api.pods(node)));
        let (attachment, node_info, pvs, pods) = futures::try_join!(
            cluster.attachment(&first.attachment.name),
            cluster.node_info(node, Read::Fresh),
            cluster.volumes(&first.pv.volume, Read::Fresh),
            async { pods.await.transpose() },
        )?;

        let current = node_info.as_ref().and_then(|it| it.instance());
        let mut wanted = Vec::from_iter(current.map(|it| (it, None)));
        if let Drift::LeftBehind(old) = &first.drift {
            wanted.push((old, first.attachment.current_record().map(|it| it.at)));
        }
        let machines = join_all(wanted.iter().map(|(id, at)| self.machine(id, *at)));
        let (disk, machines) = futures::join!(self.cloud.volume(&first.pv.volume), machines);
        let capabilities = self.cloud.capabilities();
        let not_found_counts = Scope::of([&disk], &machines, capabilities) == Scope::Proven;
        let node_machine = machines.iter().find(|it| Some(&it.id) == current);
        let node_machine = node_machine.and_then(|it| it.lookup.found());
        let mut evidence = DriftEvidence {
            created: node_machine.and_then(|it| Some(it.incarnation?.created)),
            machine_lists_disk: node_machine
                .is_some_and(|it| it.volumes.contains(&first.pv.volume)),
            machines: Vec::from_iter(
                machines
                    .iter()
                    .map(|it| it.judge(not_found_counts, self.now())),
            ),
            first,
            read_at,
            attachment,
            node_info,
            disk,
            state_source: capabilities.state_source,
            pvs,
            pods,
            may_evict: cluster.can(Feature::Evict),
            restraints: Restraints::default(),
        };
        let needs: &[_] = match evidence.is_unwanted() {
            true => &[Feature::Lead, Feature::DeleteAttachments],
            false => &[Feature::Lead, Feature::Annotate, Feature::Reattach],
        };
        let (node_info, pv) = (evidence.node_info.as_ref(), Arc::clone(&evidence.first.pv));
        evidence.restraints = (cluster.volume_restraints(needs, node_info, Some(pv))).await?;
        Ok(evidence)
    }
}
