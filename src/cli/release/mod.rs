//! `csi-unstick release`: the loop's release of a node, asked for by a person, who may also stop it.

mod drivers;
mod output;

use std::collections::BTreeSet;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use clap::builder::BoolishValueParser;
use futures::future::try_join_all;
use tokio::sync::mpsc::UnboundedReceiver;

use super::flags::{CloudFlags, PolicyFlags, duration};
use super::person::{KubeFlags, OutputFlag, consents};
use super::record::on_record;
use super::{Failure, subject};
use crate::cluster::{Access, AttachmentStage, Listing, PodScope, unless_passing};
use crate::recover::{ByHand, Phase, Status};
use crate::runtime::{self, Runtime, before};
use crate::safety::limits::{OVERDUE, PLAIN_GRACE};
use crate::safety::{
    ClusterFault, InstanceId, Machine, Next, NodeEvidence, NodeName, Now, Reason, State, StopOrder,
    Verdict, VolumeAttachment,
};
use output::{Ending, Report};

const EXAMPLES: &str = "\
Examples:
  csi-unstick release node/worker-3 --dry-run
  kubectl unstick release node/worker-3 --stop";

const POLL: Duration = Duration::from_secs(1);

/// How long a controller gets to replace a pod, before its volume counts as unwanted.
const REPLACEMENT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// node/NAME
    #[arg(value_parser = subject::node)]
    node: NodeName,

    /// Cut the machine's power first, if it runs while its kubelet is silent
    #[arg(long, env = "CSI_UNSTICK_STOP", value_parser = BoolishValueParser::new())]
    stop: bool,

    /// Stop even a machine with local disks, which a stop wipes
    #[arg(long, env = "CSI_UNSTICK_FENCE_LOCAL_DISKS", value_parser = BoolishValueParser::new())]
    fence_local_disks: bool,

    #[command(flatten)]
    cloud: CloudFlags,

    /// Do not ask before acting; required when there is no terminal
    #[arg(long, short, env = "CSI_UNSTICK_YES", value_parser = BoolishValueParser::new())]
    yes: bool,

    #[command(flatten)]
    policy: PolicyFlags,

    /// Give up after this long, not counting the time that you take to answer
    #[arg(long, env = "CSI_UNSTICK_TIMEOUT", value_name = "DURATION", default_value = "10m", value_parser = duration)]
    timeout: Duration,

    #[command(flatten)]
    output: OutputFlag,

    #[command(flatten)]
    kube: KubeFlags,
}

pub async fn run(args: Args) -> Result<(), Failure> {
    let access = args.kube.connect().await?;
    on_record(&access, release(args, &access)).await
}

async fn release(args: Args, access: &Access) -> Result<(), Failure> {
    let runtime = Runtime::system();
    let listing = Listing::take(access, &runtime, &args.kube.lease_namespace).await?;
    let mut hands = drivers::hands(&args, &listing, &runtime)?;
    let mut command = Command {
        report: Report {
            node: args.node.to_string(),
            ..Report::default()
        },
        began: runtime::instant(),
        deadline: runtime::instant() + args.timeout,
        last: Reason::Reading,
        shown: BTreeSet::new(),
        args,
        runtime,
        listing,
    };
    let mut ending = Ending::NothingToDo;
    for hand in &mut hands {
        let result = command.release(hand).await;
        hand.recovery().wind_down().await;
        match result {
            Ok(()) => ending = Ending::Released,
            Err(Ending::NothingToDo) => {}
            Err(good @ (Ending::DryRun | Ending::Untainted)) => ending = good,
            Err(other) => return command.conclude(other),
        }
    }
    command.conclude(ending)
}

struct Command {
    args: Args,
    runtime: Runtime,
    listing: Listing,
    report: Report,
    began: Instant,
    deadline: Instant,
    /// The reason last shown.
    last: Reason,
    /// The codes of the decisions about single volumes that have been shown.
    shown: BTreeSet<&'static str>,
}

impl Command {
    async fn release(&mut self, hand: &mut ByHand) -> Result<(), Ending> {
        let (evidence, reason, stop) = self.examine(hand).await?;
        self.show_plan(&evidence, &reason, stop.as_ref());
        if self.args.policy.dry_run {
            return Err(Ending::DryRun);
        }
        let asked_at = runtime::instant();
        if !consents(self.args.yes).map_err(Ending::Misused)? {
            return Err(Ending::Declined);
        }
        let (watched_since, answered_at) = (self.began, runtime::instant());
        (self.began, self.deadline) = (answered_at, self.deadline + (answered_at - asked_at));
        self.last = Reason::Reading;
        if reason == Reason::Untaint {
            return self.untaint(hand).await;
        }
        if let Some(instance) = stop.clone() {
            let order = StopOrder {
                watched_since,
                ..self.order(Some(instance))
            };
            let status = hand.stop(&self.args.node, order).await?;
            if matches!(status.phase, Phase::Refused | Phase::Waiting) {
                return Err(Ending::Stopped(status.reason));
            }
            self.progress(&status);
            self.await_stop(hand).await?;
        }
        self.evacuate(hand, &evidence, stop.is_some()).await?;
        self.follow(&evidence).await
    }

    /// Nothing else was agreed to, whatever has happened to the node since.
    async fn untaint(&mut self, hand: &ByHand) -> Result<(), Ending> {
        loop {
            let (_, verdict) = hand.examine_node(&self.args.node).await?;
            match verdict.reason {
                Reason::Untaint => {}
                Reason::Watching => return Err(Ending::Untainted),
                reason => return Err(Ending::Stopped(reason)),
            }
            match hand
                .carry_out(
                    verdict,
                    (Some(&self.args.node), None),
                    |_| true,
                    |it| self.report.actions.push(it.code()),
                )
                .await
            {
                Ok(()) => return Err(Ending::Untainted),
                Err(ClusterFault::Conflict) => self.pause().await?,
                Err(fault) => return Err(Ending::Stopped(Reason::ChangeFailed(fault.to_string()))),
            }
        }
    }

    fn order(&self, agreed: Option<InstanceId>) -> StopOrder {
        StopOrder {
            watched_since: self.began,
            local_disks: None,
            may_wipe: self.args.fence_local_disks,
            agreed,
        }
    }

    /// The evidence, the first step, and the machine to stop before it.
    async fn examine(
        &mut self,
        hand: &ByHand,
    ) -> Result<(NodeEvidence, Reason, Option<InstanceId>), Ending> {
        let (name, mut first_heartbeat) = (&self.args.node.clone(), None);
        loop {
            let (evidence, Verdict { next, reason }) = hand.examine_node(name).await?;
            let (now, heartbeat) = (
                self.runtime.now(),
                evidence.node_info.as_ref().and_then(|it| it.heartbeat),
            );
            let renewed = heartbeat.and_then(|it| it.renewed);
            let has_spoken = *first_heartbeat.get_or_insert(renewed) != renewed;
            let live = live_machine(&evidence, now);
            match (next, reason, live) {
                (_, reason @ Reason::Untaint, live) if !(self.args.stop && live.is_some()) => {
                    return Ok((evidence, reason, None));
                }
                _ if evidence.held.is_empty() => return Err(Ending::NothingToDo),
                // Its next heartbeat, or the lack of one, is at most seconds away.
                _ if heartbeat.is_some_and(|it| !it.is_overdue(now)) => {
                    if has_spoken || now.instant > self.began + 2 * OVERDUE {
                        return Err(Ending::Stopped(Reason::NodeAlive));
                    }
                }
                (_, _, Some(_)) if self.args.stop => {
                    let Verdict { next, reason } =
                        hand.examine_stop(name, self.order(None)).await?;
                    match next {
                        Next::Prepare(stop) => return Ok((evidence, reason, Some(stop.0))),
                        Next::Refuse => return Err(Ending::Stopped(reason)),
                        _ => {}
                    }
                }
                (Next::Refuse, reason, _) => return Err(Ending::Stopped(reason)),
                (_, _, Some(machine)) => return Err(Ending::Stopped(Reason::NodeSilent(machine))),
                (_, reason, None) => return Ok((evidence, reason, None)),
            }
            if self.last != Reason::Watching {
                self.line("Watching", "whether the kubelet still sends heartbeats");
                self.last = Reason::Watching;
            }
            self.pause().await?;
        }
    }

    /// The cloud takes a moment to show a stop, and a machine that it shows Live would lose our taint.
    async fn await_stop(&self, hand: &ByHand) -> Result<(), Ending> {
        while unless_passing(hand.examine_node(&self.args.node).await)?
            .is_none_or(|(evidence, _)| live_machine(&evidence, self.runtime.now()).is_some())
        {
            self.pause().await?;
        }
        Ok(())
    }

    /// Until no volume is left on the node. Each step is decided afresh.
    async fn evacuate(
        &mut self,
        hand: &mut ByHand,
        planned: &NodeEvidence,
        stopped: bool,
    ) -> Result<(), Ending> {
        let mut decisions = hand.recovery().listen();
        loop {
            let status = hand.release(&self.args.node).await;
            while let Ok(decision) = decisions.try_recv() {
                self.volume_progress(&decision);
            }
            // A read can still be from before the stop.
            let is_stopping = stopped
                && matches!(
                    status.reason,
                    Reason::NodeSilent(_) | Reason::HolderMayWrite(_) | Reason::Watching
                );
            match (status.phase, &status.reason) {
                _ if is_stopping => {}
                (_, Reason::Watching) => return Err(Ending::Stopped(Reason::NodeAlive)),
                (Phase::Refused, reason) if !is_passing(reason) => {
                    return Err(Ending::Stopped(status.reason));
                }
                _ => self.progress(&status),
            }
            let held = try_join_all(
                planned
                    .held
                    .iter()
                    .map(|it| hand.refresh(&it.attachment.name)),
            );
            if let Some(held) = unless_passing(held.await)?
                && let held = Vec::from_iter(held.into_iter().flatten())
                && held.iter().all(|it| it.deleting)
            {
                return self.see_off(hand, &held, decisions).await;
            }
            self.pause().await?;
        }
    }

    async fn see_off(
        &mut self,
        hand: &ByHand,
        leaving: &[Arc<VolumeAttachment>],
        mut decisions: UnboundedReceiver<Status>,
    ) -> Result<(), Ending> {
        // The attacher goes first, and a controller may be at it too.
        let from = runtime::instant() + PLAIN_GRACE;
        let gone = try_join_all(leaving.iter().map(|it| hand.see_off(it, from)));
        let mut gone = pin!(before(Some(self.deadline), gone));
        loop {
            tokio::select! {
                biased;
                Some(decision) = decisions.recv() => self.volume_progress(&decision),
                gone = &mut gone => return Ok(gone.ok_or(Ending::TimedOut)?.map(drop)?),
            }
        }
    }

    /// Until each volume that a pod used is attached to another node, or no pod wants it any more.
    async fn follow(&mut self, planned: &NodeEvidence) -> Result<(), Ending> {
        let used = planned.held.iter().filter_map(|it| it.pv.as_ref());
        let mut awaited: Vec<_> = used
            .filter(|pv| planned.pods.iter().any(|it| it.uses(pv)))
            .collect();
        if !awaited.is_empty() {
            self.last = Reason::Released;
            self.timed(format!(
                "{}; waiting for them to be attached again",
                self.last
            ));
        }
        let replaced_by = runtime::instant() + REPLACEMENT;
        while !awaited.is_empty() {
            let attachments = unless_passing(self.listing.attachments().await)?.unwrap_or_default();
            let arrived = attachments
                .into_iter()
                .filter(|it| it.stage == AttachmentStage::Attached && it.node != self.args.node);
            for it in arrived {
                if let Some(pv) = awaited
                    .extract_if(.., |pv| it.pv.as_ref() == Some(&pv.name))
                    .next()
                {
                    self.timed(format!("pv/{} is attached to {}", pv.name, it.node));
                    self.report.volumes.insert(pv.name.clone(), Some(it.node));
                }
            }
            let claims = awaited.iter().filter_map(|it| it.claim.as_ref());
            let namespaces: BTreeSet<_> = claims
                .map(|it| PodScope::In(it.0.namespace.clone()))
                .collect();
            if runtime::instant() >= replaced_by
                && let Some(pods) = unless_passing(
                    try_join_all(namespaces.iter().map(|it| self.listing.pods(it))).await,
                )?
            {
                for pv in
                    awaited.extract_if(.., |pv| !pods.iter().flatten().any(|it| it.pod.uses(pv)))
                {
                    self.timed(format!("no pod wants pv/{} any more", pv.name));
                }
            }
            if !awaited.is_empty() {
                self.pause().await?;
            }
        }
        Ok(())
    }

    async fn pause(&self) -> Result<(), Ending> {
        before(Some(self.deadline), tokio::time::sleep(POLL))
            .await
            .ok_or(Ending::TimedOut)
    }
}

fn live_machine(evidence: &NodeEvidence, now: Now) -> Option<Machine> {
    let machines = evidence.machines.iter();
    machines
        .map(|it| it.judge(evidence.in_scope, now))
        .find(|it| it.state == State::Live)
}

/// Once we have begun, doubt that may pass is waited out.
fn is_passing(reason: &Reason) -> bool {
    match reason {
        Reason::CloudUnreadable(fault) => !fault.kind.is_lasting(),
        Reason::ClusterUnreadable(fault) => !fault.is_lasting(),
        _ => false,
    }
}
