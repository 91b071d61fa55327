//! Gathers the evidence that Kubernetes is wrong to believe a volume attached.

use std::sync::Arc;

use futures::future::{OptionFuture, join_all};

use super::Observer;
use crate::cluster::{Feature, Outcome, Read};
use crate::safety::{
    AttachmentName, Drift, DriftEvidence, EvictionEvidence, Lookup, Now, Scope, SuspectedDrift,
    Volume, VolumeAttachment, VolumeId,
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

    /// `None` if the attachment is gone, or has no broken pods on record.
    pub async fn eviction_evidence(
        &self,
        name: &AttachmentName,
    ) -> Outcome<Option<(EvictionEvidence, VolumeId)>> {
        let (cluster, read_at) = (self.cluster()?, self.now());
        let attachment = cluster.attachment(name).await?;
        let attachment = attachment.filter(|it| it.broken_pods.is_some());
        let pv = self.cached(|cache| cache.volume(attachment.as_ref()?.pv.as_ref()?).cloned());
        let Some((attachment, pv)) = attachment.zip(pv) else {
            return Ok(None);
        };
        let (node, volume) = (&attachment.node, pv.volume.clone());
        let (pods, node_info) =
            futures::try_join!(cluster.api.pods(node), cluster.node_info(node, Read::Fresh))?;
        let needs = [Feature::Lead, Feature::Evict];
        let restraints = (cluster.volume_restraints(&needs, node_info.as_ref(), Some(pv))).await?;
        let evidence = EvictionEvidence {
            read_at,
            attachment: Arc::unwrap_or_clone(attachment),
            node_info,
            pods,
            disk: self.cloud.volume(&volume).await,
            restraints,
        };
        Ok(Some((evidence, volume)))
    }

    /// The second read.
    pub async fn drift_evidence(&self, first: SuspectedDrift) -> Outcome<DriftEvidence> {
        let (cluster, read_at, node) = (self.cluster()?, self.now(), &first.attachment.node);
        let curable = matches!(first.drift, Drift::Detached | Drift::LeftBehind(_));
        let pods = OptionFuture::from(curable.then(|| cluster.pods(node)));
        let (attachment, node_info, pods) = futures::try_join!(
            cluster.attachment(&first.attachment.name),
            cluster.node_info(node, Read::Fresh),
            async { pods.await.unwrap_or(Ok(Vec::new())) },
        )?;
        let needs = [Feature::Lead, Feature::Annotate, Feature::Reattach];
        let pv = Some(Arc::clone(&first.pv));
        let restraints = (cluster.volume_restraints(&needs, node_info.as_ref(), pv)).await?;

        let current = node_info.as_ref().and_then(|it| it.instance());
        let mut wanted = Vec::from_iter(current.filter(|_| curable).map(|it| (it, None)));
        if let Drift::LeftBehind(old) = &first.drift {
            wanted.push((old, first.attachment.current_record().map(|it| it.at)));
        }
        let machines = join_all(wanted.iter().map(|(id, at)| self.machine(id, *at)));
        let (disk, machines) = futures::join!(self.cloud.volume(&first.pv.volume), machines);
        let capabilities = self.cloud.capabilities();
        let not_found_counts = Scope::of([&disk], &machines, capabilities) == Scope::Proven;
        let node_machine = machines.iter().find(|it| Some(&it.id) == current);
        Ok(DriftEvidence {
            created: node_machine.and_then(|it| Some(it.lookup.found()?.incarnation?.created)),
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
            pods,
            may_evict: cluster.can(Feature::Evict),
            restraints,
        })
    }
}
