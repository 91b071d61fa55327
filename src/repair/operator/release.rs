//! A person's release of a node, who may also have its machine stopped first.

use std::collections::BTreeSet;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::{OptionFuture, try_join_all};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::sleep;

use super::news::{Awaited, News};
use super::{CommandEnd, Releases, in_time};
use crate::cluster::{Outcome, none_if_transient};
use crate::repair::decision::{About, Decision, Deduplicator, Phase};
use crate::repair::release::NodeRelease;
use crate::repair::{HangAdvice, Repair};
use crate::runtime;
use crate::safety::limits::PLAIN_GRACE;
use crate::safety::{
    Change, CloudFault, FaultKind, HeldBack, InstanceId, Next, NodeEvidence, NodeName, Reason,
    ReleasePlan, StopOrder, VolumeAttachment, decide_release, decide_stop, is_alive_after_all,
    plan_release,
};

const POLL: Duration = Duration::from_secs(1);

pub struct ReleaseCommand<'a, F> {
    shared: &'a Releases,
    repair: &'a Arc<Repair>,
    name: &'a NodeName,
    /// Whether even a machine with local disks may be stopped.
    may_wipe: bool,
    ignores_brake: bool,
    show: F,
    deadline: Instant,
    /// The reason last shown.
    last: Reason,
    /// The codes of the decisions about single volumes that have been shown.
    shown: BTreeSet<&'static str>,
}

impl<'a, F: FnMut(News)> ReleaseCommand<'a, F> {
    pub fn new(shared: &'a Releases, name: &'a NodeName, may_wipe: bool, show: F) -> Self {
        Self {
            shared,
            repair: &shared.repair,
            name,
            may_wipe,
            ignores_brake: false,
            show,
            deadline: runtime::instant(),
            last: Reason::Reading,
            shown: BTreeSet::new(),
        }
    }

    /// Watches the node until it is clear what to propose. `stop`: whether the person has asked us
    /// to stop a machine that runs.
    pub async fn plan(
        &mut self,
        stop: bool,
        deadline: Instant,
    ) -> Result<(NodeEvidence, ReleasePlan), CommandEnd> {
        self.deadline = deadline;
        let (repair, mut first_heartbeat) = (self.repair, None);
        loop {
            let evidence = self.observe().await?;
            let renewed = evidence.heartbeat().and_then(|it| it.renewed);
            let first = *first_heartbeat.get_or_insert(renewed);
            let order = self.order(&evidence, stop, None).await;
            let verdict = plan_release(
                &evidence,
                (&order, stop),
                first,
                &repair.policy,
                repair.now(),
            );
            match verdict.next {
                Next::Prepare(plan) => return Ok((evidence, plan)),
                Next::Done(_) => return Err(CommandEnd::NothingToDo(verdict.reason)),
                Next::Wait(..) => self.progress(&Decision::of(&verdict, About::default())),
                _ => return Err(CommandEnd::Stopped(verdict.reason)),
            }
            self.pause().await?;
        }
    }

    /// The person has chosen to stop the machine even while the brake is on.
    pub fn ignore_brake(&mut self) {
        self.ignores_brake = true;
    }

    /// Carries out what the person has agreed to. `planned`: the evidence that they were shown.
    pub async fn run(
        &mut self,
        planned: &NodeEvidence,
        plan: &ReleasePlan,
        deadline: Instant,
    ) -> CommandEnd {
        (self.last, self.deadline) = (Reason::Reading, deadline);
        let steps = async {
            match plan {
                ReleasePlan::Untaint => return self.untaint().await.map(|()| Reason::Untaint),
                ReleasePlan::Stop(machine) => self.stop(machine).await?,
                ReleasePlan::AwaitShutdown | ReleasePlan::Release => {}
            }
            self.await_turn(planned).await?;
            (self.evacuate(planned, matches!(plan, ReleasePlan::Stop(_)))).await?;
            Ok(Reason::Released)
        };
        steps.await.map_or_else(|end| end, CommandEnd::Done)
    }

    async fn pause(&mut self) -> Result<(), CommandEnd> {
        in_time(self.deadline, &self.last, sleep(POLL)).await
    }

    fn observe(&self) -> impl Future<Output = Outcome<NodeEvidence>> + use<'a, F> {
        self.shared.observe(self.name)
    }

    async fn await_turn(&mut self, planned: &NodeEvidence) -> Result<(), CommandEnd> {
        let mut turn = pin!(self.shared.await_turn(planned.held.len()));
        if (runtime::before(Some(runtime::instant() + POLL), &mut turn).await).is_none() {
            (self.show)(News::Waiting(Awaited::ReleaseTurn));
            in_time(self.deadline, &self.last, turn).await?;
        }
        Ok(())
    }

    async fn order(
        &mut self,
        evidence: &NodeEvidence,
        stop: bool,
        agreed: Option<InstanceId>,
    ) -> StopOrder {
        let local_disks = stop.then(|| self.repair.observer.has_local_disks(evidence));
        StopOrder {
            watched_since: self.repair.started,
            local_disks: OptionFuture::from(local_disks).await.flatten(),
            is_braked: false,
            may_wipe: self.may_wipe,
            agreed,
        }
    }

    fn progress(&mut self, decision: &Decision) {
        let is_silent = matches!(decision.reason, Reason::Reading | Reason::Released);
        if !is_silent && decision.reason.code() != self.last.code() {
            (self.show)(News::Decided(decision));
            self.last = decision.reason.clone();
        }
    }

    /// Each kind once, since every look at every volume brings the same again.
    fn volume_progress(&mut self, decision: &Decision) {
        // A multi-node volume may be leaving other nodes too.
        let is_ours = decision.about.node.iter().all(|it| it == self.name);
        if is_ours && decision.phase != Phase::Done && self.shown.insert(decision.reason.code()) {
            self.progress(decision);
        }
    }

    /// Nothing else was agreed to, whatever has happened to the node since.
    async fn untaint(&mut self) -> Result<(), CommandEnd> {
        let mut release = NodeRelease::new(self.repair, self.name, None);
        loop {
            let evidence = self.observe().await?;
            if (evidence.node_info.as_ref()).is_some_and(|it| !it.is_released()) {
                return Ok(());
            }
            let verdict = decide_release(&evidence, &self.repair.policy, self.repair.now());
            if !matches!(
                verdict.action().map(Vec::as_slice),
                Some([Change::Untaint(_)])
            ) {
                return Err(CommandEnd::Stopped(verdict.reason));
            }
            let decision = release.execute(verdict, &evidence).await;
            match decision.phase {
                Phase::Refused => return Err(CommandEnd::Stopped(decision.reason)),
                Phase::Waiting(_) => self.pause().await?,
                Phase::Acting | Phase::Done => {
                    self.progress(&decision);
                    return Ok(());
                }
            }
        }
    }

    async fn stop(&mut self, agreed: &InstanceId) -> Result<(), CommandEnd> {
        let room = self.repair.observer.cloud.reserve_change();
        in_time(self.deadline, &self.last, room).await?;
        let is_braked = !self.ignores_brake && self.shared.brake().await?.is_some();
        let (repair, evidence) = (self.repair, self.observe().await?);
        let order = self.order(&evidence, true, Some(agreed.clone())).await;
        let order = StopOrder { is_braked, ..order };
        let verdict = decide_stop(&evidence, &order, &repair.policy, repair.now());
        match verdict.next {
            Next::Act(_) | Next::Done(_) => {}
            // The Lease was renewed during the reads.
            Next::Prepare(_) => return Err(CommandEnd::Stopped(Reason::NodeAlive)),
            _ => return Err(CommandEnd::Stopped(verdict.reason)),
        }
        if verdict.action().is_some() {
            let seen = &mut Deduplicator::default();
            let node = (self.name, &evidence);
            let about = About::node(&repair.observer, node, &verdict.reason, &repair.policy);
            let advice = |fault: &CloudFault| {
                let is_rejected = fault.kind == FaultKind::Rejected;
                HangAdvice::new(&repair.observer, node, None, Some(fault)).filter(|_| is_rejected)
            };
            let (decision, _) = repair.executor.stop(verdict, (about, advice), seen).await;
            if decision.phase != Phase::Acting {
                return Err(CommandEnd::Stopped(decision.reason));
            }
            self.progress(&decision);
        }
        // The cloud takes a moment to show a stop, and a machine that it shows Live would lose our taint.
        let is_live = |it: NodeEvidence| it.live_machine(repair.now()).is_some();
        let mut awaited = Some(Awaited::StopShown(agreed.clone()));
        while none_if_transient(self.observe().await)?.is_none_or(is_live) {
            if let Some(awaited) = awaited.take() {
                (self.show)(News::Waiting(awaited));
            }
            self.pause().await?;
        }
        Ok(())
    }

    /// Until none of the planned volumes is left on the node, apart from those that must stay.
    async fn evacuate(
        &mut self,
        planned: &NodeEvidence,
        was_stopped: bool,
    ) -> Result<(), CommandEnd> {
        let repair = self.repair;
        let mut release = NodeRelease::new(repair, self.name, None);
        let mut decisions = repair.executor.listen(planned.volumes().cloned().collect());
        let held_back = HeldBack::of(planned, &repair.policy, repair.now());
        loop {
            let evidence = self.observe().await;
            let is_alive = (evidence.iter()).any(|it| is_alive_after_all(it, repair.now()));
            let has_pods_to_move = |now: &NodeEvidence| {
                (now.pods.iter()).any(|it| now.moves_for_unattached(it) && !held_back.has_pod(it))
            };
            let have_pods_moved = evidence.as_ref().is_ok_and(|it| !has_pods_to_move(it));
            let is_rest_gone = have_pods_moved
                && (evidence.as_ref()).is_ok_and(|now| held_back.others(now).next().is_none());
            let decision = release.step(evidence).await;
            while let Ok(decision) = decisions.try_recv() {
                self.volume_progress(&decision);
            }
            let is_left_to_kubernetes = matches!(decision.reason, Reason::Leaving(_));
            match decision.phase {
                // These reads may be from before our stop.
                _ if is_alive && was_stopped => {}
                // Only that volume is left, and the others may have gone too quickly to be seen going.
                Phase::Refused
                    if held_back.cause.as_ref() == Some(&decision.reason) && is_rest_gone => {}
                Phase::Refused if !decision.reason.is_transient() => {
                    return Err(CommandEnd::Stopped(decision.reason));
                }
                _ if is_alive => return Err(CommandEnd::Stopped(Reason::NodeAlive)),
                _ => self.progress(&decision),
            }
            let names = held_back.others(planned).map(|it| &it.attachment.name);
            let held = none_if_transient(try_join_all(names.map(|it| repair.refresh(it))).await)?;
            // Kubernetes may never delete another driver's attachment that no pod uses.
            let is_awaited = |it: &VolumeAttachment| {
                it.deleting || it.has_volume_source || !is_left_to_kubernetes
            };
            let held = held.map(|it| Vec::from_iter(it.into_iter().flatten().filter(is_awaited)));
            if let Some(held) = held
                && held.iter().all(|it| it.deleting)
                && have_pods_moved
            {
                self.await_removals(&held, decisions).await?;
                (held_back.others(planned)).for_each(|it| release.has_left(&it.attachment));
                return Ok(());
            }
            self.pause().await?;
        }
    }

    async fn await_removals(
        &mut self,
        leaving: &[VolumeAttachment],
        mut decisions: UnboundedReceiver<Decision>,
    ) -> Result<(), CommandEnd> {
        // The attacher goes first, and a controller may be at work too.
        let (repair, step_in) = (self.repair, runtime::instant() + PLAIN_GRACE);
        let polls = Some(&self.shared.polls);
        let removals = (leaving.iter()).map(|it| repair.await_removal(it, step_in, polls));
        if !leaving.is_empty() {
            (self.show)(News::Waiting(Awaited::Removal));
        }
        let mut gone = pin!(runtime::before(Some(self.deadline), try_join_all(removals)));
        loop {
            tokio::select! {
                biased;
                Some(decision) = decisions.recv() => self.volume_progress(&decision),
                gone = &mut gone => {
                    let gone = gone.ok_or_else(|| CommandEnd::TimedOut(self.last.clone()))?;
                    return Ok(gone.map(drop)?);
                }
            }
        }
    }
}
