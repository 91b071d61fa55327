//! `csi-unstick release`: the controller's release of a node, asked for by a person, who may also stop it.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{IsTerminal, stdin};
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use super::flags::{PolicyFlags, duration};
use super::person::{KubeFlags, OutputFlag, warn};
use super::record::on_record;
use super::transcript::{CommandResult, Conclusion, Track, Transcript};
use super::{Failure, old_subject as subject, program};
use crate::cloud::{Cloud, CloudFlags};
use crate::cluster::{Access, Coverage, Listing, NamedTarget, Role};
use crate::repair::{CommandEnd, Decision, News, ReleaseCommand, Repair, follow_volumes};
use crate::runtime::{Runtime, before};
use crate::safety::{
    Brake, HeldBack, NodeEvidence, NodeName, PvName, Reason, ReleasePlan, Span, printable,
};

const EXAMPLES: &str = "\
Examples:
  csi-unstick release node/worker-3 --dry-run
  kubectl unstick release node/worker-3 --stop";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// node/NAME
    #[arg(value_parser = subject::node)]
    node: NodeName,

    /// Cut the machine's power first, if it runs while its kubelet is silent
    #[arg(long)]
    stop: bool,

    /// Stop even a machine with local disks, which a stop wipes
    #[arg(long)]
    fence_local_disks: bool,

    /// Stop it even while so many nodes are silent that fencing is halted; --yes does not cover that
    #[arg(long)]
    ignore_brake: bool,

    #[command(flatten)]
    cloud: CloudFlags,

    /// Do not ask before acting; required when there is no terminal
    #[arg(long, short)]
    yes: bool,

    #[command(flatten)]
    policy: PolicyFlags,

    /// Give up after this long, not counting the time that you take to answer
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = duration)]
    timeout: Duration,

    #[command(flatten)]
    output: OutputFlag,

    #[command(flatten)]
    kube: KubeFlags,
}

/// What `release` adds to the JSON. Fields may be added, but never renamed or removed.
#[derive(Serialize)]
struct Details {
    node: String,
    /// Each volume that was on the node, and the node that it is on now.
    volumes: BTreeMap<PvName, Option<NodeName>>,
}

pub async fn run(args: Args) -> Result<(), Failure> {
    let access = args.kube.connect().await?;
    on_record(&access, release(&args, &access)).await
}

async fn release(args: &Args, access: &Access) -> Result<(), Failure> {
    let runtime = Runtime::system();
    let listing = Listing::take(access, &runtime, &args.kube.lease_namespace).await?;
    let coverage = coverage_of_node(args, &listing, &runtime)?;
    let transcript = &Transcript::new(args.output, args.timeout);
    let mut command = Command {
        args,
        listing: &listing,
        transcript,
        track: &transcript.track(None),
        details: Details {
            node: args.node.to_string(),
            volumes: BTreeMap::new(),
        },
    };
    let Some((coverage, cloud)) = coverage else {
        let conclusion = command.conclusion(CommandEnd::NothingToDo(Reason::Released));
        let report = command.track.report(command.details, conclusion);
        return transcript.conclude(&report, &report.conclusion);
    };
    let cluster = listing.cluster(
        coverage,
        Arc::clone(&cloud),
        Role::person(NamedTarget::Node),
    );
    let policy = args.policy.policy();
    let repair = Repair::new(&runtime, cloud, Some(cluster), policy, Arc::default());
    let conclusion = command.release(&repair).await?;
    repair.wind_down().await;
    let report = command.track.report(command.details, conclusion);
    transcript.conclude(&report, &report.conclusion)
}

/// Every driver, on the node's platform. `None` if that is unknown, and the node has nothing to release.
fn coverage_of_node(
    args: &Args,
    listing: &Listing,
    runtime: &Runtime,
) -> Result<Option<(Coverage, Arc<Cloud>)>, Failure> {
    let (snapshot, name) = (listing.snapshot(), &args.node);
    let attached = snapshot.attachments.iter().filter(|it| it.node == *name);
    let mut drivers: BTreeSet<_> = attached.map(|it| &it.driver).collect();
    let (node, holds_nothing) = (snapshot.nodes.get(name), drivers.is_empty());
    if node.is_none() && holds_nothing {
        let missing = format!("there is no node {name}, and no volume is attached to one");
        return Err(Failure::Failed(missing));
    }
    let of_driver = || drivers.iter().find_map(|it| args.cloud.provider_of(it));
    let Some(platform) = snapshot.platform_of(name, &args.cloud).or_else(of_driver) else {
        let needed = "release needs a cloud, to prove that the machine is off; see --cloud";
        return match holds_nothing && !snapshot.has_unattached_volumes() {
            true => Ok(None),
            false => Err(Failure::Usage(needed.to_owned())),
        };
    };
    drivers.extend(node.into_iter().flat_map(|it| it.drivers.keys()));
    let cloud = args.cloud.open(platform, runtime);
    let is_own = |it: &&&String| {
        args.cloud.provider_of(it) == Some(platform) && snapshot.is_driver_of(it, platform, &cloud)
    };
    let coverage = Coverage {
        own_drivers: drivers
            .iter()
            .filter(is_own)
            .map(|&it| it.clone())
            .collect(),
        node_drivers: (!drivers.is_empty()).then(|| drivers.into_iter().cloned().collect()),
        ..Coverage::all(platform)
    };
    Ok(Some((coverage, cloud)))
}

struct Command<'a> {
    args: &'a Args,
    listing: &'a Listing,
    transcript: &'a Transcript,
    track: &'a Track<'a>,
    details: Details,
}

impl Command<'_> {
    async fn release(&mut self, repair: &Arc<Repair>) -> Result<Conclusion, Failure> {
        let (args, transcript, track) = (self.args, self.transcript, self.track);
        let show = |decision: &Decision| match &decision.reason {
            Reason::Watching => {
                transcript.line("Watching", "whether the kubelet still sends heartbeats")
            }
            _ => track.show(News::Decided(decision)),
        };
        let mut release = ReleaseCommand::new(repair, &args.node, args.fence_local_disks, show);
        let (evidence, plan) = match release.plan(args.stop, transcript.deadline()).await {
            Ok(planned) => planned,
            Err(end) => return Ok(self.conclusion(end)),
        };
        let summary = evidence.summary(repair.now());
        transcript.line("Node", format!("{}: {summary}", args.node));
        let held_back = HeldBack::of(&evidence, &repair.policy, repair.now());
        self.show_plan(&evidence, &plan, &held_back);
        let brake = match plan {
            ReleasePlan::Stop(_) => release.brake().await?,
            _ => None,
        };
        if let Some(Brake { silent, nodes }) = brake {
            warn(format!(
                "the brake on fencing is on: {silent} of {nodes} nodes are silent, so the control plane or the network is the likelier fault"
            ));
        }
        if args.policy.dry_run {
            return Ok(Conclusion::dry_run("dry_run"));
        }
        // A script that stops every silent node must not do so in an outage of the control plane.
        let must_ask = brake.is_some() && !args.ignore_brake;
        if must_ask && args.yes && !stdin().is_terminal() {
            return Ok(self.conclusion(CommandEnd::Stopped(Reason::FenceBrake)));
        }
        if let Some(declined) = transcript.ask(args.yes && !must_ask)? {
            return Ok(declined);
        }
        if brake.is_some() || args.ignore_brake {
            release.ignore_brake();
        }
        let end = match release.run(&evidence, &plan, transcript.deadline()).await {
            CommandEnd::Done(Reason::Released) => self.follow(&evidence, &held_back).await,
            end => end,
        };
        if let (CommandEnd::Done(Reason::Released), Some(cause)) = (&end, &held_back.cause) {
            let message = match held_back.others(&evidence).next() {
                Some(_) => format!("the other volumes are released, but {cause}"),
                None => cause.to_string(),
            };
            return Ok(Conclusion::stopped(cause, message));
        }
        Ok(self.conclusion(end))
    }

    fn show_plan(&mut self, evidence: &NodeEvidence, plan: &ReleasePlan, held_back: &HeldBack) {
        let transcript = self.transcript;
        if *plan == ReleasePlan::Untaint {
            return transcript.line("Plan", Reason::Untaint);
        }
        let attached = (evidence.held.iter())
            .filter_map(|it| Some((it.pv.as_ref()?, held_back.reason_for(&it.attachment.name))));
        let unattached = evidence.unattached.iter().flatten().map(|it| (it, None));
        for (pv, reason) in attached.chain(unattached) {
            let claim = pv.claim.as_ref().map(|it| printable(&it.0.to_string()));
            let claim = claim.map_or_else(String::new, |it| format!(", claim {it}"));
            let stays = reason.map_or_else(String::new, |it| format!(", stays: {it}"));
            transcript.line("Volume", format!("{}{claim}{stays}", pv.volume));
            let node = reason.map(|_| self.args.node.clone());
            self.details.volumes.insert(pv.name.clone(), node);
        }
        for pod in evidence.pods_with_our_volumes() {
            match pod.may_be_deleted() {
                _ if held_back.has_pod(pod) => transcript.line("Pod", format!("{pod} stays")),
                true => transcript.line("Pod", format!("{pod} will be deleted")),
                false => transcript.line("Pod", format!("{pod} is left for you to delete")),
            }
        }
        let (mut steps, grace) = (Vec::new(), Span(self.args.policy.policy().grace()));
        if let ReleasePlan::Stop(machine) = plan {
            steps.push(format!("stop {machine}"));
        }
        let can_detach_all = !evidence.may_have_unattached()
            && (evidence.held.iter()).all(|it| it.attachment.has_volume_source);
        if *plan != ReleasePlan::Release && !can_detach_all {
            steps.push("wait until it is off".to_owned());
        } else if *plan != ReleasePlan::Release {
            steps.push(format!("wait until it is off; if that takes over {grace}, detach its volumes, by force if the cloud has one"));
        }
        steps.push(match evidence.node_info {
            Some(_) if held_back.cause.is_some() => {
                "wait until the Node is not Ready, and delete the pods and their VolumeAttachments"
                    .to_owned()
            }
            Some(_) => "taint the node out of service, and delete the pods".to_owned(),
            None => "delete the pods and their VolumeAttachments".to_owned(),
        });
        let last = match evidence.sourced_volumes().next() {
            Some(_) => {
                "finish any detach that sticks, by force if the cloud has one, and follow the volumes"
            }
            None => "leave any detach to Kubernetes and the driver, and follow the volumes",
        };
        steps.push(last.to_owned());
        for (number, step) in steps.iter().enumerate() {
            transcript.line(if number == 0 { "Plan" } else { "" }, step);
        }
        if let ReleasePlan::Stop(_) = plan {
            warn(
                "stopping the machine cuts its power: every pod on it ends, and what it has not flushed is lost",
            );
        }
    }

    /// Shows where each volume that a pod used has gone.
    async fn follow(&mut self, planned: &NodeEvidence, held_back: &HeldBack) -> CommandEnd {
        let (transcript, done) = (self.transcript, Reason::Released);
        let mut awaited =
            Vec::from_iter(held_back.others(planned).filter_map(|it| it.pv.as_deref()));
        awaited.retain(|pv| planned.pods.iter().any(|it| it.uses(pv)));
        if awaited.is_empty() {
            return CommandEnd::Done(done);
        }
        self.track
            .timed(format!("{done}; waiting for them to be attached again"));
        let followed = follow_volumes(self.listing, &self.args.node, awaited, |pv, node| {
            match node {
                Some(node) => self.track.timed(format!("pv/{pv} is attached to {node}")),
                None => self.track.timed(format!("no pod wants pv/{pv} any more")),
            }
            self.details.volumes.insert(pv.clone(), node.cloned());
        });
        match before(Some(transcript.deadline()), followed).await {
            Some(Ok(())) => CommandEnd::Done(done),
            Some(Err(fault)) => fault.into(),
            None => CommandEnd::TimedOut(done),
        }
    }

    fn conclusion(&self, end: CommandEnd) -> Conclusion {
        use CommandResult::{NothingToDo, Released, TimedOut, Untainted};
        let (node, program) = (&self.args.node, program());
        match end {
            CommandEnd::Done(Reason::Untaint) => {
                Conclusion::new(Untainted, "untaint", "the taint is gone")
            }
            CommandEnd::Done(_) if self.track.has_done("taint") => {
                let message = format!(
                    "released. Once the node is back, a controller removes its taint, and so does `{program} release node/{node}`"
                );
                Conclusion::new(Released, "released", message)
            }
            CommandEnd::Done(_) => Conclusion::new(Released, "released", "done"),
            CommandEnd::NothingToDo(why) => {
                let message = format!("nothing to do: no volume is on {node}");
                Conclusion::new(NothingToDo, why.code(), message)
            }
            CommandEnd::TimedOut(why) => {
                let timeout = Span(self.args.timeout);
                let message = format!("timed out after {timeout} ({why}); see `{program} status`");
                Conclusion::new(TimedOut, why.code(), message)
            }
            CommandEnd::Stopped(ref why @ Reason::NodeSilent(ref machine)) => {
                let message = format!(
                    "the kubelet is silent, but {machine} and may still write; if it hangs, see --stop"
                );
                Conclusion::stopped(why, message)
            }
            CommandEnd::Stopped(why @ Reason::FenceBrake) => {
                let message = format!("{why}; if this machine does hang, pass --ignore-brake");
                Conclusion::stopped(&why, message)
            }
            CommandEnd::Stopped(why) => Conclusion::stopped(&why, &why),
        }
    }
}
