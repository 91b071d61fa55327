//! Gathers the evidence for a decision to detach.

use std::collections::BTreeSet;

use futures::future::{OptionFuture, join_all};
use jiff::Timestamp;

use super::{Recovery, Request};
use crate::cluster::{Affected, ClusterClient, Feature, Outcome, Read};
use crate::safety::{
    Cause, CloudFault, ClusterContext, Detach, DetachCase, DetachEvidence, FaultKind, Instance,
    InstanceId, Lookup, MachineEvidence, NodeInfo, Owner, Progress, StateSource, Step, Verdict,
    VolumeAttachment, VolumeId, decide_detach, machine_by_taints,
};

/// How many of the cluster's machines we ask about, to learn whether our credentials can see any.
const CLUSTER_WITNESSES: usize = 16;

/// The observer's own part in the evidence.
pub(super) struct Viewpoint<'a> {
    pub progress: &'a mut Progress,
    pub owner: &'a Owner,
    pub announced: Option<Step>,
    pub read: Read,
}

impl Recovery {
    /// What we would do first about `request`, without doing it.
    pub async fn examine(&self, request: &Request) -> (DetachEvidence, Verdict<Detach>) {
        let viewpoint = Viewpoint {
            progress: &mut Progress::default(),
            owner: &Owner(String::new()),
            announced: None,
            read: Read::Fresh,
        };
        let evidence = self.observe(request, viewpoint).await;
        let verdict = decide_detach(&evidence, &self.policy, self.runtime.now());
        (evidence, verdict)
    }

    pub(super) async fn observe(
        &self,
        request: &Request,
        viewpoint: Viewpoint<'_>,
    ) -> DetachEvidence {
        let Viewpoint {
            progress,
            owner,
            announced,
            read,
        } = viewpoint;
        let case = &request.case;
        let read_at = self.runtime.now();
        let machine = OptionFuture::from(case.holder.as_ref().map(|it| self.machine(it, None)));
        let context = OptionFuture::from(self.cluster.as_ref().map(|it| context(it, case, read)));
        let (volume, mut machine, context) =
            futures::join!(self.cloud.volume(&case.volume), machine, context);
        let context = context.unwrap_or_else(|| Ok(ClusterContext::default()));
        if let Some(machine) = &mut machine {
            let attached = volume
                .found()
                .and_then(|it| it.attachment_to(&machine.id)?.since);
            machine.existed = context
                .iter()
                .flat_map(|it| it.existed(&machine.id))
                .chain(attached)
                .chain(machine.existed)
                .min();
            if let Ok(ClusterContext {
                attachments,
                node_info,
                ..
            }) = &context
            {
                machine.resume(attachments, node_info.as_ref(), self.runtime.now());
            }
        }
        let in_scope = volume.found().is_some()
            || machine
                .as_ref()
                .is_some_and(|it| it.lookup.found().is_some())
            || self.vouches_for(machine.as_slice()).await;
        // Our own state is read last, so that it includes whatever happened during the reads.
        let intent = match context.as_ref().ok().and_then(ClusterContext::pv) {
            Some(pv) => self.intent_on(pv),
            None => self.own_intent(&case.volume),
        };
        let mut evidence = DetachEvidence {
            case: case.clone(),
            capabilities: self.cloud.capabilities(),
            read_at,
            volume,
            machine,
            in_scope,
            context,
            publish: self
                .traffic
                .activity(&case.volume, case.holder.as_ref(), request.asked_at),
            asked_since: request.driver_asked_since.unwrap_or(request.asked_at),
            quiet_since: read_at.instant,
            progress: progress.clone(),
            owner: owner.clone(),
            intent,
            announced,
        };
        let now = self.runtime.now().instant;
        // Only a call that went through us is known to have reached the driver.
        let driver_asked = request
            .driver_asked_since
            .filter(|_| case.cause == Cause::Unpublish);
        match evidence.attachment() {
            Ok(Some(attachment)) => progress.saw_attached(attachment, driver_asked, now),
            Ok(None) => progress.saw_absent(now),
            Err(_) => progress.saw_doubt(),
        }
        let attachments = evidence.context.iter().flat_map(|it| &it.attachments);
        let over = |it: &VolumeAttachment| it.deleting && !evidence.publish_in_flight();
        let quiet = attachments.map(|it| {
            if over(it) {
                let stored = it.current_waits().and_then(|it| it.publishing_over);
                let stored = stored.map_or(now, |it| self.runtime.now().start_of_wait(it));
                self.memory.quiet_since(&it.uid, now).min(stored)
            } else {
                now
            }
        });
        evidence.quiet_since = quiet.max().unwrap_or(now);
        evidence.progress = progress.clone();
        evidence
    }

    pub(super) async fn machine(
        &self,
        id: &InstanceId,
        existed: Option<Timestamp>,
    ) -> MachineEvidence {
        let existed = existed
            .into_iter()
            .chain([self.memory.heard_of(id, self.runtime.now())])
            .min();
        let capabilities = self.cloud.capabilities();
        let lookup = match capabilities.state_source {
            StateSource::Cloud => self.cloud.instance(id).await,
            StateSource::Driver {
                trusts_shutdown_taint,
            } => self.by_taints(id, trusts_shutdown_taint).await,
        };
        let sighting = self.memory.sight(id, &lookup, self.runtime.now());
        MachineEvidence {
            id: id.clone(),
            sighting,
            lookup,
            existed,
            absence: capabilities.absence,
        }
    }

    /// The cache may say that a machine can write, but not that it cannot.
    async fn by_taints(&self, id: &InstanceId, trusts_shutdown_taint: bool) -> Lookup<Instance> {
        let judge = |node_info: Option<NodeInfo>| {
            machine_by_taints(
                id,
                node_info.as_ref(),
                trusts_shutdown_taint,
                self.runtime.now(),
            )
        };
        let node = |cluster: &ClusterClient| cluster.view.read().node_of(id).cloned();
        let Some((cluster, name)) = (self.cluster.as_deref()).and_then(|it| Some((it, node(it)?)))
        else {
            return Lookup::Found(judge(None));
        };
        let cached = judge(cluster.view.read().node_info(&name));
        if !cached.state.cannot_write() {
            return Lookup::Found(cached);
        }
        match cluster.node_info(&name, Read::Fresh).await {
            Ok(node_info) => Lookup::Found(judge(node_info)),
            Err(fault) => Lookup::Failed(CloudFault::new(
                "the read of its Node",
                FaultKind::Unanswered,
                fault.to_string(),
            )),
        }
    }

    /// Whether the rest of the cluster shows that we are looking in the right place for `missing`.
    pub(super) async fn vouches_for(&self, missing: &[MachineEvidence]) -> bool {
        let were_seen = !missing.is_empty() && missing.iter().all(|it| it.sighting.is_some());
        (were_seen || !self.cloud.capabilities().sees_in_part) && self.sees_this_cluster().await
    }

    /// Whether our credentials can see anything of this cluster's. If not, "not found" may only
    /// mean the wrong account or region.
    pub(super) async fn sees_this_cluster(&self) -> bool {
        let (volumes, mut instances) = self.memory.witnesses();
        if let Some(cluster) = &self.cluster {
            let (cache, now) = (cluster.view.read(), self.runtime.now());
            let well = cache
                .node_infos()
                .filter(|it| it.heartbeat.is_none_or(|it| !it.is_overdue(now)));
            instances.extend(
                well.filter_map(|it| it.registered.id().cloned())
                    .take(CLUSTER_WITNESSES),
            );
        }
        self.sees_any(&volumes, &instances).await
    }

    pub(super) async fn sees_any(&self, volumes: &[VolumeId], instances: &[InstanceId]) -> bool {
        let (volumes, instances) = futures::join!(
            join_all(volumes.iter().map(|it| self.cloud.volume(it))),
            join_all(instances.iter().map(|it| self.cloud.instance(it))),
        );
        volumes.iter().any(|it| it.found().is_some())
            || instances.iter().any(|it| it.found().is_some())
    }
}

async fn context(
    cluster: &ClusterClient,
    case: &DetachCase,
    read: Read,
) -> Outcome<ClusterContext> {
    let volumes = cluster.volumes(&case.volume, read).await?;
    let (node, mut names): (_, BTreeSet<_>) = {
        let cache = cluster.view.read();
        let node = case
            .holder
            .as_ref()
            .and_then(|it| cache.node_of(it))
            .cloned();
        // With no PV to go by, any attachment to the holder whose volume we cannot tell may be this one's.
        let on_holder = node
            .iter()
            .filter(|_| volumes.is_empty())
            .flat_map(|it| cache.attachments_on(it));
        let untold = on_holder.filter(|it| {
            it.record.is_none() && it.pv.as_ref().is_none_or(|it| cache.volume(it).is_none())
        });
        let related = untold.cloned().chain(cache.attachments_of(&case.volume));
        let names = related.map(|it| it.name.clone()).collect();
        (node, names)
    };
    // By name too, since the cache may not have a new attachment yet.
    names.extend(node.iter().flat_map(|node| {
        volumes
            .iter()
            .map(|pv| cluster.api.attachment_name(pv, node))
    }));
    let node_info = async {
        OptionFuture::from(node.as_ref().map(|it| cluster.node_info(it, read)))
            .await
            .unwrap_or(Ok(None))
    };
    let (mut attachments, node_info) =
        futures::try_join!(cluster.attachments(&names, read), node_info)?;
    attachments.retain(|it| concerns(it, case.holder.as_ref(), node_info.as_ref()));

    let for_the_loop =
        cluster.role.standalone || matches!(case.cause, Cause::Unfinished | Cause::Release);
    let needs: &[Feature] = if for_the_loop {
        &[Feature::Detach, Feature::Lead]
    } else {
        &[Feature::Detach]
    };
    let volumes = if volumes.is_empty() {
        vec![None]
    } else {
        volumes.into_iter().map(Some).collect()
    };
    let restraints = cluster
        .restraints(
            needs,
            Affected {
                node_info: node_info.as_ref(),
                volumes,
                pods: &[],
            },
            read,
        )
        .await?;
    Ok(ClusterContext {
        restraints,
        attachments,
        node_info,
    })
}

/// Whether the attachment has put the volume on `holder`, or is about to.
fn concerns(
    attachment: &VolumeAttachment,
    holder: Option<&InstanceId>,
    node_info: Option<&NodeInfo>,
) -> bool {
    let on_its_node =
        node_info.is_some_and(|it| it.node.name == attachment.node && it.instance() == holder);
    holder.is_none() || attachment.instance() == holder || on_its_node
}
