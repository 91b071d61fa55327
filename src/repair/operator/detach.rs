//! Carries out a person's detach. In a cluster, Kubernetes is told first, so that it does not undo it.

use std::time::{Duration, Instant};

use futures::future::try_join_all;
use tokio::time::sleep;

use super::detach_plan::{DetachPlan, Proposal, observe};
use super::news::{Awaited, News};
use super::{CommandEnd, POLL, TRIES, in_time};
use crate::cluster::Read;
use crate::repair::decision::{About, Decision, Deduplicator, Phase};
use crate::repair::observe::{Attempt, Request};
use crate::runtime::{self, sleep_until};
use crate::safety::{
    Cause, ClusterContext, DetachEvidence, Next, Pod, Reason, Verdict, decide_delete_attachment,
    decide_detach,
};

const DYING_POLL: Duration = Duration::from_secs(2);

impl DetachPlan {
    /// Carries out what the person has agreed to, and shows each decision that is news.
    pub async fn run(&self, deadline: Instant, show: impl FnMut(News)) -> CommandEnd {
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

struct Run<'a, F> {
    plan: &'a DetachPlan,
    show: F,
    deadline: Instant,
    /// What we are waiting for, in case the time runs out.
    last: Reason,
}

impl<F: FnMut(News)> Run<'_, F> {
    async fn all(&mut self) -> Result<CommandEnd, CommandEnd> {
        match &self.plan.proposal {
            Proposal::Refuse | Proposal::Drifted(_) => {
                Err(CommandEnd::Stopped(self.plan.reason.clone()))
            }
            Proposal::Confirm => self.confirm().await.map(CommandEnd::NothingToDo),
            Proposal::Detach(_) => self.detach().await.map(CommandEnd::Done),
            Proposal::Withdraw(..) => {
                self.withdraw().await?;
                self.see_through().await.map(CommandEnd::Done)
            }
            Proposal::Remove(correction) => {
                (correction.apply(&self.plan.repair, self.deadline, &mut self.show)).await?;
                self.see_through().await.map(CommandEnd::Done)
            }
        }
    }

    /// Returns the reason, once the decision says that the volume is off.
    fn progress(&mut self, decision: Decision) -> Result<Option<Reason>, CommandEnd> {
        match decision.phase {
            Phase::Done => return Ok(Some(decision.reason)),
            Phase::Refused => return Err(CommandEnd::Stopped(decision.reason)),
            Phase::Waiting(_) if decision.is_pending() || decision.reason == self.last => {}
            Phase::Waiting(_) | Phase::Acting => {
                (self.show)(News::Decided(&decision));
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

    /// Once the VolumeAttachment is being deleted: until the disk is off, and the object is gone.
    async fn see_through(&mut self) -> Result<Reason, CommandEnd> {
        let (repair, context) = (&self.plan.repair, self.plan.evidence.context.clone()?);
        let attachments = context.attachments.iter();
        try_join_all(attachments.clone().map(|it| repair.refresh(&it.name))).await?;
        let reason = self.detach().await?;
        let mut decisions = repair
            .executor
            .listen(vec![self.plan.evidence.case.volume.clone()]);
        (self.show)(News::Waiting(Awaited::Removal));
        let removals = attachments.map(|it| repair.await_removal(it, runtime::instant(), None));
        let gone = in_time(
            self.deadline,
            &Reason::DropFinalizer,
            try_join_all(removals),
        )
        .await;
        // The disk is off already, so only an action is news.
        let mut decisions = std::iter::from_fn(|| decisions.try_recv().ok());
        if let Some(action) = decisions.find(|it| it.phase == Phase::Acting) {
            (self.show)(News::Decided(&action));
        }
        gone??;
        Ok(reason)
    }

    /// Deletes the VolumeAttachment, and only those pods that the person was shown.
    async fn withdraw(&mut self) -> Result<(), CommandEnd> {
        let context = self.plan.evidence.context.clone()?;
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
                (self.show)(News::Decided(&decision));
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
