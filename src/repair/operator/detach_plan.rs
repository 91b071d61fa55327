//! What a person's detach would do.

use std::sync::Arc;

use futures::future::OptionFuture;
use tokio::time::sleep;

use super::drift::Correction;
use super::news::{Awaited, News};
use super::{NoPlan, POLL};
use crate::cluster::{Outcome, Read};
use crate::repair::Repair;
use crate::repair::observe::Request;
use crate::safety::{
    Cause, Change, DetachEvidence, InstanceId, Lookup, Machine, Next, NodeEvidence, NodeName, Pod,
    PodStage, Reason, VolumeId, decide_delete_attachment, decide_detach, force_applies,
    pods_may_soon_go,
};

pub struct DetachPlan {
    pub(super) repair: Arc<Repair>,
    pub evidence: DetachEvidence,
    pub proposal: Proposal,
    pub reason: Reason,
    /// Whether the machine is Live, and the person has passed `--force`.
    pub overrides_live: bool,
    /// The pods that use the volume there: those that we delete, and those that we may not.
    pub deleted_pods: Vec<Pod>,
    pub kept_pods: Vec<Pod>,
}

pub enum Proposal {
    Refuse,
    /// The volume seems to be off already. A second read confirms that, and nothing is changed.
    Confirm,
    Detach(Machine),
    /// Delete the VolumeAttachment, and then detach. The flag is set if the machine is Dying, and
    /// first gets its grace.
    Withdraw(Machine, bool),
    /// The disk is not on the machine, and nothing wants it there: only the VolumeAttachment goes.
    Remove(Box<Correction>),
    /// The disk is not on this node, but is wanted there. That is for `reattach`.
    Drifted(NodeName),
}

impl DetachPlan {
    pub async fn new(
        repair: &Arc<Repair>,
        volume: &VolumeId,
        named: Option<InstanceId>,
        force: bool,
        mut show: impl FnMut(News),
    ) -> Result<Self, NoPlan> {
        let holder = find_holder(repair, volume, named.clone()).await?;
        let mut plan = Self::for_holder(repair, (volume, holder), force, &mut show).await?;
        if plan.evidence.is_attached()
            || !matches!(
                (&plan.proposal, &plan.reason),
                (Proposal::Confirm, _) | (Proposal::Refuse, Reason::HolderMayWrite(_))
            )
        {
            return Ok(plan);
        }
        // With no disk to detach, a VolumeAttachment may still be wrong to say that there is one.
        let disk = plan.evidence.volume.clone();
        for attachment in repair.observer.cached(|it| it.attachments_of(volume)) {
            let machine = attachment.instance();
            let is_held =
                (disk.found().zip(machine)).is_some_and(|(it, id)| it.attachment_to(id).is_some());
            if is_held || named.is_some() && machine != named.as_ref() {
                continue;
            }
            match Correction::find(repair, (&attachment.name, volume), &mut show).await {
                Ok(Some(it)) if it.deletes() => {
                    let holder = (volume, machine.cloned());
                    let plan = Self::for_holder(repair, holder, false, &mut show).await?;
                    return Ok(Self {
                        reason: it.reason.clone(),
                        proposal: Proposal::Remove(Box::new(it)),
                        kept_pods: Vec::new(),
                        deleted_pods: Vec::new(),
                        ..plan
                    });
                }
                Ok(Some(_)) => plan.proposal = Proposal::Drifted(attachment.node.clone()),
                Ok(None) => {}
                Err(NoPlan::Stopped(why)) => (plan.proposal, plan.reason) = (Proposal::Refuse, why),
                Err(why) => return Err(why),
            }
        }
        Ok(plan)
    }

    async fn for_holder(
        repair: &Arc<Repair>,
        (volume, holder): (&VolumeId, Option<InstanceId>),
        force: bool,
        show: &mut impl FnMut(News),
    ) -> Result<Self, NoPlan> {
        let cause = Cause::Operator {
            overrides_live: force,
        };
        let request = Request::new(volume, holder.as_ref(), cause);
        let mut awaited = Some(Awaited::MissedHeartbeat);
        let (evidence, node, withdrawal) = loop {
            let (evidence, node) = observe(repair, &request).await?;
            let now = repair.now();
            let verdict =
                decide_delete_attachment(&evidence, node.as_ref(), |_| true, &repair.policy, now);
            let is_early = pods_may_soon_go(&evidence, node.as_ref(), request.asked_at, now);
            if !is_early || verdict.action().is_none() {
                break (evidence, node, verdict);
            }
            if let Some(awaited) = awaited.take() {
                show(News::Waiting(awaited));
            }
            sleep(POLL).await;
        };
        let context = evidence.context.clone()?;
        let machine = evidence.holder(repair.now());
        let overrides_live = force_applies(force, machine.as_ref());
        let changes = withdrawal.action().into_iter().flatten();
        let deleted_pods: Vec<Pod> = changes.filter_map(Change::pod).cloned().collect();
        let mut kept_pods = node.map(|it| it.pods).unwrap_or_default();
        kept_pods.retain(|pod| {
            let uses_it = context.pv().is_some_and(|it| pod.uses(it));
            uses_it && pod.stage != PodStage::ForceDeleted && !deleted_pods.contains(pod)
        });
        let detach = decide_detach(&evidence, &repair.policy, repair.now());
        let (proposal, reason) = match (machine, withdrawal.next, detach.next) {
            (Some(machine), next, _) if !context.attachments.is_empty() => match next {
                Next::Refuse => (Proposal::Refuse, withdrawal.reason),
                _ => (
                    Proposal::Withdraw(machine, matches!(next, Next::Wait(..))),
                    withdrawal.reason,
                ),
            },
            (.., Next::Refuse) => (Proposal::Refuse, detach.reason),
            (Some(machine), ..) if evidence.is_attached() => {
                (Proposal::Detach(machine), detach.reason)
            }
            _ => (Proposal::Confirm, detach.reason),
        };
        Ok(Self {
            repair: Arc::clone(repair),
            evidence,
            proposal,
            reason,
            overrides_live,
            deleted_pods,
            kept_pods,
        })
    }
}

/// The machine that was named, or that holds the disk, or that Kubernetes has the volume on.
async fn find_holder(
    repair: &Repair,
    volume: &VolumeId,
    named: Option<InstanceId>,
) -> Result<Option<InstanceId>, NoPlan> {
    let mut attachments = repair.observer.cached(|it| it.attachments_of(volume));
    attachments.retain(|it| it.attached || it.deleting);
    let supposed = match attachments.as_slice() {
        [only] => only.instance().cloned(),
        _ => None,
    };
    let disk = match repair.observer.cloud.volume(volume).await {
        Lookup::Found(disk) => disk,
        Lookup::NotFound if supposed.is_some() => return Ok(named.or(supposed)),
        // A person more likely mistyped the ID, or the region, than deleted the volume.
        Lookup::NotFound => return Err(NoPlan::VolumeNotFound),
        Lookup::Failed(fault) => return Err(NoPlan::Stopped(Reason::CloudUnreadable(fault))),
    };
    match disk.attachments.as_slice() {
        _ if named.is_some() => Ok(named),
        [] => Ok(supposed),
        [only] if only.instance.is_some() => Ok(only.instance.clone()),
        [only] => Err(NoPlan::Stopped(Reason::ManagedHolder(only.clone()))),
        _ => Err(NoPlan::SeveralHolders(disk)),
    }
}

/// The evidence for the detach, and for the node that Kubernetes has the volume on.
pub(super) async fn observe(
    repair: &Repair,
    request: &Request,
) -> Outcome<(DetachEvidence, Option<NodeEvidence>)> {
    let (observer, case) = (&repair.observer, &request.case);
    let attachments = observer.cached(|it| it.attachments_of(&case.volume));
    let on_holder = (attachments.iter()).find(|it| it.instance() == case.holder.as_ref());
    let node = on_holder.map(|it| observer.node_evidence(&it.node, Read::Fresh));
    let node = OptionFuture::from(node).await.transpose()?;
    Ok((observer.first_detach_evidence(request).await, node))
}
