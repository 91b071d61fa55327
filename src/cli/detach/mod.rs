//! `csi-unstick detach`: the sidecar's detach, asked for by a person.

mod cluster;
mod output;

use std::sync::Arc;
use std::time::{Duration, Instant};

use clap::builder::BoolishValueParser;

use super::Failure;
use super::flags::{CloudFlags, PolicyFlags, duration};
use super::person::{KubeFlags, OutputFlag, consents};
use super::record::on_record;
use super::subject::{NamespaceFlag, Subject, subject};
use crate::cloud::{Cloud, Provider, Settings};
use crate::cluster::ClusterClient;
use crate::recover::{ByHand, Phase, Recovery, Request, Status};
use crate::runtime::{self, Runtime, before};
use crate::safety::limits::PLAIN_GRACE;
use crate::safety::{
    Cause, DetachCase, DetachEvidence, Detaching, InstanceId, Lookup, Machine, Next, Policy,
    Reason, Span, State, VolumeId, printable,
};
use output::{Ending, Output};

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
    #[arg(long, env = "CSI_UNSTICK_INSTANCE", value_name = "ID")]
    instance: Option<String>,

    #[command(flatten)]
    cloud: CloudFlags,

    /// Do not ask before acting; required when there is no terminal
    #[arg(long, short, env = "CSI_UNSTICK_YES", value_parser = BoolishValueParser::new())]
    yes: bool,

    /// Detach even from a machine that is running, which can lose what it has not yet flushed
    #[arg(long, env = "CSI_UNSTICK_FORCE", value_parser = BoolishValueParser::new())]
    force: bool,

    #[command(flatten)]
    policy: PolicyFlags,

    /// Give up after this long, not counting the time that you take to answer
    #[arg(long, env = "CSI_UNSTICK_TIMEOUT", value_name = "DURATION", default_value = "5m", value_parser = duration)]
    timeout: Duration,

    #[command(flatten)]
    output: OutputFlag,

    #[command(flatten)]
    kube: KubeFlags,

    #[command(flatten)]
    namespace: NamespaceFlag,
}

/// Where the volume is.
struct Target {
    handle: String,
    provider: &'static Provider,
    cloud: Arc<Cloud>,
    cluster: Option<Arc<ClusterClient>>,
}

pub async fn run(args: Args) -> Result<(), Failure> {
    let runtime = Runtime::system();
    if let Subject::Handle(handle) = &args.volume {
        let target = outside_a_cluster(&args, handle, &runtime)?;
        crate::telemetry::log_actions();
        return detach(args, target, runtime).await;
    }
    let access = args.kube.connect().await?;
    let target = cluster::locate(&args, &access, &runtime).await?;
    on_record(&access, detach(args, target, runtime)).await
}

fn outside_a_cluster(args: &Args, handle: &str, runtime: &Runtime) -> Result<Target, Failure> {
    let provider = args.cloud.cloud.provider(|| Provider::of_handle(handle));
    let provider =
        provider.ok_or_else(|| Failure::Usage("detach needs a cloud; see --cloud".to_owned()))?;
    let settings = Settings {
        handle: Some(handle.to_owned()),
        ..args.cloud.settings()
    };
    Ok(Target {
        handle: handle.to_owned(),
        provider,
        cloud: provider.open(runtime, &settings),
        cluster: None,
    })
}

async fn detach(args: Args, target: Target, runtime: Runtime) -> Result<(), Failure> {
    let Target {
        handle,
        provider,
        cloud,
        cluster,
    } = target;
    let invalid = |what, text: &str| {
        Failure::Usage(format!(
            "'{}' is not {what} ID on {}; see --cloud",
            printable(text),
            provider.name
        ))
    };
    let volume = cloud
        .volumes
        .volume_id(&handle)
        .ok_or_else(|| invalid("a volume", &handle))?;
    let named = (args.instance.as_deref())
        .map(|text| {
            cloud
                .volumes
                .instance_id(text)
                .ok_or_else(|| invalid("an instance", text))
        })
        .transpose()?;
    let recovery = |dry_run, cluster| {
        let policy = Policy {
            dry_run,
            ..args.policy.policy()
        };
        Recovery::new(
            runtime.clone(),
            Arc::clone(&cloud),
            cluster,
            policy,
            Arc::default(),
        )
    };
    let mut command = Command {
        output: Output::new(args.output, volume.clone()),
        recovery: recovery(args.policy.dry_run, cluster),
        observer: recovery(true, None),
        deadline: runtime::instant() + args.timeout,
        runtime,
        args,
    };
    let ending = command.detach(volume, named).await?;
    let result = command.output.conclude(ending);
    command.recovery.wind_down().await;
    result
}

struct Command {
    args: Args,
    runtime: Runtime,
    recovery: Arc<Recovery>,
    /// The same, but unable to change anything.
    observer: Arc<Recovery>,
    output: Output,
    deadline: Instant,
}

impl Command {
    async fn detach(
        &mut self,
        volume: VolumeId,
        named: Option<InstanceId>,
    ) -> Result<Ending, Failure> {
        let Some(lookup) = self.in_time(self.recovery.cloud().volume(&volume)).await else {
            return Ok(Ending::NoEvidenceInTime);
        };
        let hand = ByHand::new(&self.recovery);
        let supposed = hand.as_ref().and_then(|it| it.supposed_holder(&volume));
        let attachments = match &lookup {
            Lookup::Found(found) => found.attachments.as_slice(),
            Lookup::NotFound if supposed.is_some() => &[],
            // A person more likely mistyped the ID, or the region, than deleted the volume.
            Lookup::NotFound => return Ok(Ending::NotFound),
            Lookup::Failed(fault) => {
                return Ok(Ending::stopped_by(Reason::CloudUnreadable(fault.clone())));
            }
        };
        let holder = match (named, attachments) {
            (Some(named), _) => Some(named),
            (None, []) => supposed,
            (None, [only]) if only.instance.is_none() => {
                return Ok(Ending::stopped_by(Reason::ManagedHolder(only.clone())));
            }
            (None, [only]) => only.instance.clone(),
            (None, _) => {
                let found = lookup.found().map(ToString::to_string).unwrap_or_default();
                return Err(Failure::Usage(format!(
                    "{found}: choose one with --instance"
                )));
            }
        };
        let cause = Cause::Operator {
            overrides_live: self.args.force,
        };
        let mut request = Request::new(DetachCase {
            volume,
            holder,
            cause,
        });
        if let Some(hand) = &hand
            && let Some(ending) = self.detach_in_cluster(hand, request.clone()).await?
        {
            return Ok(ending);
        }
        let Some((evidence, verdict)) = self.in_time(self.recovery.examine(&request)).await else {
            return Ok(Ending::NoEvidenceInTime);
        };
        let machine = evidence.holder(self.runtime.now());
        self.output
            .evidence(evidence.volume.found(), machine.as_ref());
        match (verdict.next, machine) {
            (Next::Refuse, _) => Ok(Ending::stopped_by(verdict.reason)),
            (_, Some(machine)) if matches!(evidence.attachment(), Ok(Some(_))) => {
                let plan = self.plan(&evidence, &machine);
                if let Some(ending) =
                    self.propose(&mut request, &machine, &plan, verdict.reason, || ())?
                {
                    return Ok(ending);
                }
                Ok(self
                    .follow(&Arc::clone(&self.recovery), request, Ending::Detached)
                    .await)
            }
            // Nobody has agreed to a detach, so the second read must not be able to start one.
            _ => Ok(self
                .follow(&Arc::clone(&self.observer), request, Ending::NothingToDo)
                .await),
        }
    }

    async fn in_time<T>(&self, future: impl Future<Output = T>) -> Option<T> {
        before(Some(self.deadline), future).await
    }

    fn plan(&self, evidence: &DetachEvidence, machine: &Machine) -> String {
        let grace = if machine.state.cannot_write() {
            PLAIN_GRACE
        } else {
            self.args.policy.policy().grace()
        };
        let first = match evidence.progress.plain_since {
            Some(_) => "wait for the detach under way",
            None => "detach",
        };
        if evidence.capabilities.detaching != Detaching::Forcible {
            return format!("{first} from {}; this cloud has no force", machine.id);
        }
        format!(
            "{first} from {}; force it if it has not finished after {}",
            machine.id,
            Span(grace)
        )
    }

    /// Shows the plan and any `warnings`, and asks. `None` means go ahead.
    fn propose(
        &mut self,
        request: &mut Request,
        machine: &Machine,
        plan: &str,
        reason: Reason,
        warnings: impl FnOnce(),
    ) -> Result<Option<Ending>, Failure> {
        // --force counts only after its warning, so not for a machine that starts later.
        let overrides_live = self.args.force && machine.state == State::Live;
        request.case.cause = Cause::Operator { overrides_live };
        self.output.plan(plan, overrides_live);
        warnings();
        if self.args.policy.dry_run {
            return Ok(Some(Ending::DryRun(reason)));
        }
        let asked_at = runtime::instant();
        let agreed = consents(self.args.yes)?;
        self.deadline += runtime::instant() - asked_at;
        Ok((!agreed).then_some(Ending::Declined))
    }

    /// Every step is decided afresh, so a machine that started while we asked is left alone.
    async fn follow(
        &mut self,
        recovery: &Arc<Recovery>,
        request: Request,
        done: fn(Reason) -> Ending,
    ) -> Ending {
        let mut statuses = recovery.pursue(Request::new(request.case), None).await;
        let mut last = Reason::Reading;
        while let Some(Status { phase, reason, .. }) = self.in_time(statuses.recv()).await.flatten()
        {
            match phase {
                Phase::Done => return done(reason),
                Phase::Refused => return Ending::stopped_by(reason),
                Phase::Waiting if reason == Reason::Reading || reason == last => {}
                Phase::Acting | Phase::Waiting => {
                    self.output.progress(&reason);
                    last = reason;
                }
            }
        }
        Ending::TimedOut(last)
    }
}
