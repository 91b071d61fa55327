//! `detach pvc/NAME`: the same detach, with Kubernetes told first, so that nothing undoes it.

use std::iter;
use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;

use super::output::Ending;
use super::{Args, Command, Target};
use crate::cli::person::warn;
use crate::cli::subject::{Subject, no_such_volume, volume_of};
use crate::cli::{Failure, program};
use crate::cluster::{self, Access, Listing, NamedTarget, Role};
use crate::recover::{ByHand, Request, Withdrawal};
use crate::runtime::{self, Runtime};
use crate::safety::limits::OVERDUE;
use crate::safety::{
    Change, ClaimName, ClusterFault, Next, Pod, PodStage, Reason, Verdict, VolumeAttachment,
    printable,
};

/// How often the changes are judged afresh if someone else gets in first.
const TRIES: usize = 5;

const POLL: Duration = Duration::from_millis(500);
const DYING_POLL: Duration = Duration::from_secs(2);

/// Finds the PV's volume, and the cluster as its controller sees it.
pub(super) async fn locate(
    args: &Args,
    access: &Access,
    runtime: &Runtime,
) -> Result<Target, Failure> {
    let listing = Listing::take(access, runtime, &args.kube.lease_namespace).await?;
    let name = match &args.volume {
        Subject::Volume(name) => name.clone(),
        Subject::Claim(name) => {
            let claim = ClaimName {
                namespace: args.namespace.resolve(access),
                name: name.clone(),
            };
            let unbound = || Failure::Failed(format!("the claim {claim} is not bound to a volume"));
            volume_of(&listing, &claim).await?.ok_or_else(unbound)?
        }
        _ => {
            return Err(Failure::Usage(
                "expected pvc/NAME, pv/NAME or a volume's ID".to_owned(),
            ));
        }
    };
    let details = listing
        .snapshot()
        .volumes
        .remove(&name)
        .ok_or_else(|| no_such_volume(&name))?;
    let driver = details.driver.as_deref().unwrap_or_default();
    let provider = args.cloud.provider_of(driver).ok_or_else(|| {
        let source = printable(details.in_tree.unwrap_or(driver));
        Failure::Usage(format!(
            "no cloud is known for pv/{name} ({source}); see --cloud"
        ))
    })?;
    let cloud = provider.open(runtime, &args.cloud.settings());
    Ok(Target {
        cluster: Some(listing.cluster(
            driver,
            Arc::clone(&cloud),
            Role::person(NamedTarget::Volume),
        )),
        handle: details.handle.clone(),
        provider,
        cloud,
    })
}

impl From<ClusterFault> for Ending {
    fn from(fault: ClusterFault) -> Self {
        Self::stopped_by(Reason::ClusterUnreadable(fault))
    }
}

impl Command {
    /// `None` if Kubernetes has no attachment of the volume to that machine.
    pub(super) async fn detach_in_cluster(
        &mut self,
        hand: &ByHand,
        mut request: Request,
    ) -> Result<Option<Ending>, Failure> {
        let Withdrawal {
            detach,
            node,
            verdict,
        } = match self.in_time(self.examine(hand, &request)).await {
            Some(Ok(withdrawal)) => withdrawal,
            Some(Err(fault)) => return Ok(Some(fault.into())),
            None => return Ok(Some(Ending::NoEvidenceInTime)),
        };
        let context = match &detach.context {
            Ok(context) => context,
            Err(fault) => return Ok(Some(fault.clone().into())),
        };
        let Some(machine) = detach
            .holder(self.runtime.now())
            .filter(|_| !context.attachments.is_empty())
        else {
            return Ok(None);
        };
        self.output.evidence(detach.volume.found(), Some(&machine));
        let doomed: Vec<Pod> = match &verdict.next {
            Next::Refuse => return Ok(Some(Ending::stopped_by(verdict.reason))),
            Next::Act(permit) => permit
                .action()
                .iter()
                .filter_map(Change::pod)
                .cloned()
                .collect(),
            _ => Vec::new(),
        };
        let mut steps = Vec::from_iter(doomed.iter().map(|it| format!("delete the pod {it}")));
        if let Reason::StillDying { grace, .. } = &verdict.reason {
            steps.push(format!("wait until it is off, for at most {grace}"));
        }
        steps.push("delete the VolumeAttachment".to_owned());
        steps.extend(
            matches!(detach.attachment(), Ok(Some(_))).then(|| self.plan(&detach, &machine)),
        );
        let warnings = || {
            let uses_it = |pod: &&Pod| {
                pod.stage != PodStage::ForceDeleted && context.pv().is_some_and(|it| pod.uses(it))
            };
            for pod in node
                .iter()
                .flat_map(|it| &it.pods)
                .filter(uses_it)
                .filter(|it| !doomed.contains(it))
            {
                warn(format!(
                    "the pod {pod} stays, and Kubernetes attaches the volume there again unless you delete it; see `{} release`",
                    program()
                ));
            }
        };
        if let Some(ending) = self.propose(
            &mut request,
            &machine,
            &steps.join("; "),
            verdict.reason,
            warnings,
        )? {
            return Ok(Some(ending));
        }
        let ending = self
            .see_through(hand, request, &doomed, &context.attachments)
            .await;
        Ok(Some(ending.unwrap_or_else(|stopped| stopped)))
    }

    /// A machine that has only just stopped keeps its pods until its Lease is overdue.
    async fn examine(&self, hand: &ByHand, request: &Request) -> cluster::Outcome<Withdrawal> {
        let overdue_by = runtime::instant() + OVERDUE;
        loop {
            let it = hand.examine_withdrawal(request).await?;
            let is_off = it
                .detach
                .holder(self.runtime.now())
                .is_some_and(|it| it.state.cannot_write());
            let is_early = is_off && it.node.as_ref().is_some_and(|it| it.machines.is_empty());
            if !is_early
                || !matches!(it.verdict.next, Next::Act(_))
                || runtime::instant() > overdue_by
            {
                return Ok(it);
            }
            tokio::time::sleep(POLL).await;
        }
    }

    /// Decided afresh, since the machine may have started while we asked. Only `doomed` pods go.
    async fn see_through(
        &mut self,
        hand: &ByHand,
        request: Request,
        doomed: &[Pod],
        attachments: &[Arc<VolumeAttachment>],
    ) -> Result<Ending, Ending> {
        let agreed = |change: &Change| {
            change
                .pod()
                .is_none_or(|pod| doomed.iter().any(|it| it.uid == pod.uid))
        };
        let about = (
            attachments.first().map(|it| &it.node),
            Some(&request.case.volume),
        );
        for tries_left in (0..TRIES).rev() {
            let verdict = self.final_verdict(hand, &request).await?;
            match hand
                .carry_out(verdict, about, agreed, |it| self.output.changed(it))
                .await
            {
                Ok(()) => break,
                Err(ClusterFault::Conflict) if tries_left > 0 => tokio::time::sleep(POLL).await,
                Err(fault) => {
                    return Err(Ending::stopped_by(Reason::ChangeFailed(fault.to_string())));
                }
            }
        }
        try_join_all(attachments.iter().map(|it| hand.refresh(&it.name))).await?;
        let ending = self
            .follow(hand.recovery(), request, Ending::Detached)
            .await;
        if matches!(ending, Ending::Detached(_)) {
            let mut decisions = hand.recovery().listen();
            let gone = try_join_all(
                attachments
                    .iter()
                    .map(|it| hand.see_off(it, runtime::instant())),
            );
            let gone = self.in_time(gone).await;
            // The disk is off already, so nothing else is news.
            if iter::from_fn(|| decisions.try_recv().ok())
                .any(|it| it.reason == Reason::DropFinalizer)
            {
                self.output.progress(&Reason::DropFinalizer);
            }
            gone.ok_or(Ending::TimedOut(Reason::DropFinalizer))??;
        }
        Ok(ending)
    }

    /// Waits out a Dying machine's grace.
    async fn final_verdict(
        &mut self,
        hand: &ByHand,
        request: &Request,
    ) -> Result<Verdict<Vec<Change>>, Ending> {
        let mut last = Reason::Reading;
        loop {
            let examined = self.in_time(hand.examine_withdrawal(request)).await;
            let verdict = examined
                .ok_or_else(|| Ending::TimedOut(last.clone()))??
                .verdict;
            match verdict.next {
                Next::Refuse => return Err(Ending::stopped_by(verdict.reason)),
                Next::Wait(_) if verdict.reason == last => {}
                Next::Wait(_) => {
                    self.output.progress(&verdict.reason);
                    last = verdict.reason;
                }
                _ => return Ok(verdict),
            }
            self.in_time(tokio::time::sleep(DYING_POLL)).await;
        }
    }
}
