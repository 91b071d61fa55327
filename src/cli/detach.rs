//! `csi-unstick detach`: the sidecar's detach, asked for by a person.

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use super::flags::{PolicyFlags, duration};
use super::old_subject::{NamespaceFlag, Subject, subject};
use super::person::{KubeFlags, OutputFlag, warn};
use super::record::on_record;
use super::transcript::{CommandResult, Conclusion, Transcript};
use super::volume::{AttachmentReport, NamedVolume, not_an_id, volume_id};
use super::{Failure, program};
use crate::cloud::{CloudFlags, Provider, Settings};
use crate::cluster::Listing;
use crate::repair::{CommandEnd, Decision, DetachPlan, News, NoPlan, Proposal, Repair};
use crate::runtime::{Runtime, before};
use crate::safety::limits::PLAIN_GRACE;
use crate::safety::{Machine, Policy, Reason, Span, VolumeId};

const EXAMPLES: &str = "\
Examples:
  csi-unstick detach pvc/data -n db
  csi-unstick detach vol-0123456789abcdef0 --dry-run
  csi-unstick detach aws://eu-west-1a/vol-0123456789abcdef0 --yes -o json
  csi-unstick detach projects/shop/zones/us-east1-b/disks/data
  csi-unstick detach vol-abcd1234 --cloud qingcloud --cloud-config config.yaml";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// pvc/NAME or pv/NAME; or, with no cluster, the volume's handle, such as vol-…
    #[arg(value_parser = subject)]
    volume: Subject,

    /// The machine to detach it from; needed only if several hold it
    #[arg(long, value_name = "ID")]
    instance: Option<String>,

    #[command(flatten)]
    cloud: CloudFlags,

    /// Do not ask before acting; required when there is no terminal
    #[arg(long, short)]
    yes: bool,

    /// Detach even from a machine that is running, which can lose what it has not yet flushed
    #[arg(long)]
    force: bool,

    #[command(flatten)]
    policy: PolicyFlags,

    /// Give up after this long, not counting the time that you take to answer
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = duration)]
    timeout: Duration,

    #[command(flatten)]
    output: OutputFlag,

    #[command(flatten)]
    kube: KubeFlags,

    #[command(flatten)]
    namespace: NamespaceFlag,
}

/// What `detach` adds to the JSON. Fields may be added, but never renamed or removed.
#[derive(Serialize)]
struct Details {
    volume: VolumeId,
    /// As they were before we acted.
    attachments: Vec<AttachmentReport>,
    instance: Option<Machine>,
}

pub async fn run(args: Args) -> Result<(), Failure> {
    let (runtime, policy) = (Runtime::system(), args.policy.policy());
    if let Subject::Handle(handle) = &args.volume {
        let provider = (args.cloud.cloud.provider(|| Provider::of_handle(handle)))
            .filter(|it| it.has_volume_source)
            .ok_or_else(|| {
                Failure::Usage("detach needs a cloud whose disks we know; see --cloud".to_owned())
            })?;
        let settings = Settings {
            handle: Some(handle.clone()),
            ..args.cloud.settings(provider)
        };
        let cloud = provider.open(&runtime, &settings);
        let repair = Repair::new(&runtime, cloud, None, policy, Arc::default());
        crate::telemetry::log_actions(None);
        return detach(&args, &repair, handle, provider).await;
    }
    let access = args.kube.connect().await?;
    let listing = Listing::take(&access, &runtime, &args.kube.lease_namespace).await?;
    let named = (&args.volume, &args.namespace);
    let named = NamedVolume::find(named, &args.cloud, &access, &listing).await?;
    let expected = "expected pvc/NAME, pv/NAME or a volume's ID";
    let named = named.ok_or_else(|| Failure::Usage(expected.to_owned()))?;
    let repair = named.repair(&runtime, &listing, &args.cloud, policy);
    on_record(
        &access,
        detach(&args, &repair, &named.handle, named.provider),
    )
    .await
}

async fn detach(
    args: &Args,
    repair: &Arc<Repair>,
    handle: &str,
    provider: &Provider,
) -> Result<(), Failure> {
    let volume = volume_id(repair, handle, provider)?;
    let parse = |text| {
        (repair.observer.machine_named(text, None))
            .ok_or_else(|| not_an_id("an instance", text, provider))
    };
    let named = args.instance.as_deref().map(parse).transpose()?;
    let transcript = Transcript::new(args.output, args.timeout);
    let track = transcript.track(None);
    let mut details = Details {
        volume: volume.clone(),
        attachments: Vec::new(),
        instance: None,
    };
    let plan = DetachPlan::new(repair, &volume, named, args.force);
    let conclusion = match before(Some(transcript.deadline()), plan).await {
        None => {
            let message = "timed out reading the cloud, so nothing was changed";
            Conclusion::new(CommandResult::TimedOut, Reason::Reading.code(), message)
        }
        Some(Err(NoPlan::Stopped(why))) => conclusion(CommandEnd::Stopped(why)),
        Some(Err(NoPlan::VolumeNotFound | NoPlan::NodeDown(_))) => {
            let message =
                format!("{volume} was not found: check the ID, the account and the region");
            Conclusion::new(CommandResult::Failed, "volume_not_found", message)
        }
        Some(Err(NoPlan::SeveralHolders(disk))) => {
            return Err(Failure::Usage(format!(
                "{disk}: choose one with --instance"
            )));
        }
        Some(Ok(plan)) => {
            show_evidence(
                &transcript,
                &plan,
                &mut details,
                plan.evidence.holder(repair.now()),
            );
            match propose(args, &transcript, &plan, &repair.policy)? {
                Some(conclusion) => conclusion,
                None => {
                    let show = |it: &Decision| track.show_changes(News::Decided(it));
                    conclusion(plan.run(transcript.deadline(), show).await)
                }
            }
        }
    };
    let report = track.report(details, conclusion);
    let result = transcript.conclude(&report, &report.conclusion);
    repair.wind_down().await;
    result
}

fn show_evidence(
    transcript: &Transcript,
    plan: &DetachPlan,
    details: &mut Details,
    holder: Option<Machine>,
) {
    if let Some(disk) = plan.evidence.volume.found() {
        transcript.line("Volume", disk);
    }
    details.attachments = AttachmentReport::all(&plan.evidence.volume);
    details.instance = holder.inspect(|it| transcript.line("Machine", it));
}

/// Shows a plan that would change something, and asks. `None` means go ahead.
fn propose(
    args: &Args,
    transcript: &Transcript,
    plan: &DetachPlan,
    policy: &Policy,
) -> Result<Option<Conclusion>, Failure> {
    let (Proposal::Detach(machine) | Proposal::Withdraw(machine, _)) = &plan.proposal else {
        return Ok(None);
    };
    let (mut steps, grace) = (Vec::new(), Span(policy.grace()));
    if let Proposal::Withdraw(_, is_dying) = plan.proposal {
        steps.extend((plan.deleted_pods.iter()).map(|it| format!("delete the pod {it}")));
        steps.extend(is_dying.then(|| format!("wait until it is off, for at most {grace}")));
        steps.push("delete the VolumeAttachment".to_owned());
    }
    if plan.evidence.is_attached() {
        let first = match plan.evidence.progress.plain_since {
            Some(_) => "wait for the detach under way",
            None => "detach",
        };
        steps.push(format!("{first} from {}", machine.id));
        let grace = if machine.state.cannot_write() {
            Span(PLAIN_GRACE)
        } else {
            grace
        };
        steps.push(match plan.evidence.capabilities.detaching.has_force() {
            true => format!("force it if it has not finished after {grace}"),
            false => "this cloud has no force".to_owned(),
        });
    }
    transcript.line("Plan", steps.join("; "));
    if plan.overrides_live {
        warn(
            "this machine may be writing to the volume. Detaching it is like cutting its \
             power: what it has not flushed is lost, and the file system will need a check. \
             Stopping the machine first is safer.",
        );
    }
    for pod in &plan.kept_pods {
        warn(format!(
            "the pod {pod} stays, and Kubernetes attaches the volume there again unless you delete it; see `{} release`",
            program()
        ));
    }
    match policy.dry_run {
        true => Ok(Some(Conclusion::dry_run(plan.reason.code()))),
        false => transcript.ask(args.yes),
    }
}

fn conclusion(end: CommandEnd) -> Conclusion {
    use CommandResult::{Detached, NothingToDo, TimedOut};
    let because =
        |result, text, why: Reason| Conclusion::new(result, why.code(), format!("{text}: {why}"));
    match end {
        CommandEnd::Done(why) => because(Detached, "detached", why),
        CommandEnd::NothingToDo(why) => because(NothingToDo, "nothing to do", why),
        CommandEnd::TimedOut(why) => because(
            TimedOut,
            "timed out, though the detach may still finish",
            why,
        ),
        CommandEnd::Stopped(why @ Reason::HolderMayWrite(_)) => {
            Conclusion::stopped(&why, format!("{why}; stop it first, or see --force"))
        }
        CommandEnd::Stopped(why) => Conclusion::stopped(&why, &why),
    }
}
