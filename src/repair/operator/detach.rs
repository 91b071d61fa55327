//! A person's detach. In a cluster, Kubernetes is told first, so that it does not undo the detach.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::{OptionFuture, try_join_all};
use tokio::time::sleep;

use super::{CommandEnd, NoPlan, POLL, TRIES, in_time};
use crate::cluster::{Outcome, Read};
use crate::repair::Repair;
use crate::repair::decision::{About, Decision, Deduplicator, Phase};
use crate::repair::observe::{Attempt, Request};
use crate::runtime::{self, sleep_until};
use crate::safety::{
    Cause, Change, ClusterContext, DetachEvidence, InstanceId, Lookup, Machine, Next, NodeEvidence,
    Pod, PodStage, Reason, Verdict, VolumeId, decide_delete_attachment, decide_detach,
    force_applies, pods_may_soon_go,
};

const DYING_POLL: Duration = Duration::from_secs(2);

pub struct DetachPlan {
    repair: Arc<Repair>,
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
}

impl DetachPlan {
    pub async fn new(
        repair: &Arc<Repair>,
        volume: &VolumeId,
        named: Option<InstanceId>,
        force: bool,
    ) -> Result<Self, NoPlan> {
        let holder = find_holder(repair, volume, named).await?;
        let cause = Cause::Operator {
            overrides_live: force,
        };
        let request = Request::new(volume, holder.as_ref(), cause);
        let (evidence, node, withdrawal) = loop {
            let (evidence, node) = observe(repair, &request).await?;
            let now = repair.now();
            let verdict =
                decide_delete_attachment(&evidence, node.as_ref(), |_| true, &repair.policy, now);
            let is_early = pods_may_soon_go(&evidence, node.as_ref(), request.asked_at, now);
            if !is_early || verdict.action().is_none() {
                break (evidence, node, verdict);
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

    /// Carries out what the person has agreed to, and shows each decision that is news.
    pub async fn run(&self, deadline: Instant, show: impl FnMut(&Decision)) -> CommandEnd {
        let mut run = Run {
            plan: self,
            show,
            deadline,
            last: Reason::Reading,
        };
        run.all().await.unwrap_or_else(|end| end)
    }

    fn request(&self) -> Request {
        let (case, overrides_live) = (&self.evidence.case, self.overrides_live);
        let cause = Cause::Operator { overrides_live };
        Request::new(&case.volume, case.holder.as_ref(), cause)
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
async fn observe(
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

struct Run<'a, F> {
    plan: &'a DetachPlan,
    show: F,
    deadline: Instant,
    /// What we are waiting for, in case the time runs out.
    last: Reason,
}

impl<F: FnMut(&Decision)> Run<'_, F> {
    async fn all(&mut self) -> Result<CommandEnd, CommandEnd> {
        match self.plan.proposal {
            Proposal::Refuse => Err(CommandEnd::Stopped(self.plan.reason.clone())),
            Proposal::Confirm => self.confirm().await.map(CommandEnd::NothingToDo),
            Proposal::Detach(_) => self.detach().await.map(CommandEnd::Done),
            Proposal::Withdraw(..) => self.detach_in_cluster().await.map(CommandEnd::Done),
        }
    }

    /// Returns the reason, once the decision says that the volume is off.
    fn progress(&mut self, decision: Decision) -> Result<Option<Reason>, CommandEnd> {
        match decision.phase {
            Phase::Done => return Ok(Some(decision.reason)),
            Phase::Refused => return Err(CommandEnd::Stopped(decision.reason)),
            Phase::Waiting(_) if decision.is_pending() || decision.reason == self.last => {}
            Phase::Waiting(_) | Phase::Acting => {
                (self.show)(&decision);
                self.last = decision.reason;
            }
        }
        Ok(None)
    }

    /// Nobody has agreed to a detach, so this only reads.
    async fn confirm(&mut self) -> Result<Reason, CommandEnd> {
        let (repair, request, mut attempt) =
            (&self.plan.repair, self.plan.request(), Attempt::default());
        loop {
            let evidence = (repair.observer).detach_evidence(&request, &mut attempt, Read::Cached);
            // We give Kubernetes no OK, so an attach that it has pending is nothing to wait for.
            let context = Ok(ClusterContext::default());
            let evidence = in_time(self.deadline, &self.last, evidence).await?;
            let evidence = DetachEvidence {
                context,
                ..evidence
            };
            let mut verdict = decide_detach(&evidence, &repair.policy, repair.now());
            if let Next::Prepare(_) = verdict.next {
                verdict = Verdict::refuse(Reason::DryRun(verdict.reason.into()));
            }
            let decision = Decision::of(&verdict, About::default());
            let until = decision.until.unwrap_or_else(runtime::instant);
            if let Some(reason) = self.progress(decision)? {
                return Ok(reason);
            }
            sleep_until(until.min(self.deadline)).await;
        }
    }

    async fn detach(&mut self) -> Result<Reason, CommandEnd> {
        let mut decisions = self.plan.repair.detach(self.plan.request(), None).await;
        while let Some(decision) = in_time(self.deadline, &self.last, decisions.recv()).await? {
            if let Some(reason) = self.progress(decision)? {
                return Ok(reason);
            }
        }
        Err(CommandEnd::TimedOut(self.last.clone()))
    }

    async fn detach_in_cluster(&mut self) -> Result<Reason, CommandEnd> {
        let (repair, context) = (&self.plan.repair, self.plan.evidence.context.clone()?);
        self.withdraw(&context).await?;
        let attachments = context.attachments.iter();
        try_join_all(attachments.clone().map(|it| repair.refresh(&it.name))).await?;
        let reason = self.detach().await?;
        let mut decisions = repair.executor.listen();
        let removals = attachments.map(|it| repair.await_removal(it, runtime::instant()));
        let gone = in_time(
            self.deadline,
            &Reason::DropFinalizer,
            try_join_all(removals),
        )
        .await;
        // The disk is off already, so only an action is news.
        let mut decisions = std::iter::from_fn(|| decisions.try_recv().ok());
        if let Some(action) = decisions.find(|it| it.phase == Phase::Acting) {
            (self.show)(&action);
        }
        gone??;
        Ok(reason)
    }

    /// Deletes the VolumeAttachment, and only those pods that the person was shown.
    async fn withdraw(&mut self, context: &ClusterContext) -> Result<(), CommandEnd> {
        let (plan, repair, request) = (self.plan, &self.plan.repair, self.plan.request());
        let is_agreed = |pod: &Pod| plan.deleted_pods.iter().any(|it| it.uid == pod.uid);
        let node = context.attachments.first().map(|it| &it.node);
        let about = About::volume(&repair.observer, "operator", &request.case.volume, node);
        let (mut seen, mut tries) = (Deduplicator::default(), 0);
        loop {
            let (evidence, node) =
                in_time(self.deadline, &self.last, observe(repair, &request)).await??;
            let verdict = decide_delete_attachment(
                &evidence,
                node.as_ref(),
                is_agreed,
                &repair.policy,
                repair.now(),
            );
            match verdict.next {
                Next::Done(_) => return Ok(()),
                Next::Act(_) => {}
                _ => {
                    self.progress(Decision::of(&verdict, About::default()))?;
                    in_time(self.deadline, &self.last, sleep(DYING_POLL)).await?;
                    continue;
                }
            }
            let (decision, result) = repair
                .executor
                .change(verdict, about.clone(), &mut seen)
                .await;
            if !decision.changes.is_empty() {
                (self.show)(&decision);
            }
            tries += 1;
            match result {
                Ok(()) => return Ok(()),
                Err(_) if decision.is_pending() && tries < TRIES => sleep(POLL).await,
                Err(fault) => {
                    return Err(CommandEnd::Stopped(Reason::ChangeFailed(fault.to_string())));
                }
            }
        }
    }
}
