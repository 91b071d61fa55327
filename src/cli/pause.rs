//! `csi-unstick pause` and `resume`.

use jiff::Timestamp;
use serde::Serialize;

use super::Failure;
use super::person::{KubeFlags, OutputFlag, warn};
use super::record::on_record;
use crate::admin::pause::{PauseChange, PauseResult, set_paused};
use crate::cluster::{Access, LeaseName, PauseRecord, driver_name};

pub const PAUSE_EXAMPLES: &str = "\
Examples:
  csi-unstick pause --reason \"moving the disks of db by hand\"
  csi-unstick pause --driver-name ebs.csi.aws.com    # works before the controller is installed";

pub const RESUME_EXAMPLES: &str = "\
Examples:
  csi-unstick resume
  csi-unstick resume --driver-name ebs.csi.aws.com";

#[derive(clap::Args)]
pub struct Args {
    /// Only this driver's controllers. Default: those of every driver
    #[arg(long, value_name = "NAME", value_parser = driver_name)]
    driver_name: Option<String>,

    #[command(flatten)]
    output: OutputFlag,

    #[command(flatten)]
    kube: KubeFlags,
}

#[derive(clap::Args)]
pub struct PauseArgs {
    /// Why, for whoever finds the pause
    #[arg(long, value_name = "TEXT", value_parser = reason)]
    reason: Option<String>,

    #[command(flatten)]
    common: Args,
}

fn reason(text: &str) -> Result<String, String> {
    const LONGEST: usize = 200;
    match text.trim().chars().count() {
        1..=LONGEST => Ok(text.trim().to_owned()),
        _ => Err(format!("expected 1 to {LONGEST} characters")),
    }
}

#[derive(Serialize)]
struct Report {
    paused: bool,
    leases: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    lease: String,
    driver: String,
    changed: bool,
    created: bool,
}

pub async fn pause(PauseArgs { reason, common }: PauseArgs) -> Result<(), Failure> {
    let access = common.kube.connect().await?;
    let pause = PauseRecord {
        user: access.user_name().await,
        at: Timestamp::now(),
        reason,
    };
    run(&common, &access, Some(&pause)).await
}

pub async fn resume(args: Args) -> Result<(), Failure> {
    run(&args, &args.kube.connect().await?, None).await
}

async fn run(args: &Args, access: &Access, pause: Option<&PauseRecord>) -> Result<(), Failure> {
    let paused = pause.is_some();
    let (namespace, driver) = (&args.kube.lease_namespace, args.driver_name.as_deref());
    let results = on_record(access, set_paused(access, namespace, driver, pause)).await?;
    if results.is_empty() {
        return Err(none_found(namespace, driver, paused));
    }
    let (mut leases, mut faults) = (Vec::new(), Vec::new());
    for (name, result) in results {
        match result {
            Ok(result) => leases.push(tell(args.output, &name, result, paused)),
            Err(fault) => faults.push(format!("cannot write the Lease {name}: {fault}")),
        }
    }
    args.output.json(&Report { paused, leases })?;
    if faults.is_empty() {
        return Ok(());
    }
    Err(Failure::Failed(faults.join("; ")))
}

fn tell(output: OutputFlag, name: &LeaseName, result: PauseResult, paused: bool) -> Row {
    let (driver, change) = (name.driver(), result.change);
    let what = match (change, paused) {
        (PauseChange::Unchanged, true) => "was already paused",
        (PauseChange::Unchanged, false) => "was not paused",
        (_, true) => "is now paused",
        (_, false) => "is now resumed",
    };
    let earlier = String::from_iter(result.earlier.map(|it| format!("; the pause was {it}")));
    output.say(format_args!("{driver} {what} (Lease {name}){earlier}"));
    if change == PauseChange::Created {
        warn(
            "that Lease is new, so the driver has no controller or node sidecar of its own. \
             A controller for every driver obeys it. If that is not what you run, check --driver-name and --lease-namespace",
        );
    }
    Row {
        lease: name.to_string(),
        driver: driver.to_owned(),
        changed: change != PauseChange::Unchanged,
        created: change == PauseChange::Created,
    }
}

fn none_found(namespace: &str, driver: Option<&str>, paused: bool) -> Failure {
    let what = driver.map_or_else(
        || format!("found no Lease of ours in {namespace}"),
        |it| format!("there is no Lease {}", LeaseName::new(namespace, it)),
    );
    let otherwise = if paused {
        ", or --driver-name to pause a controller that has not started yet"
    } else {
        "; with no Lease, nothing is paused"
    };
    Failure::Failed(format!(
        "{what}: pass --lease-namespace if the controller keeps it elsewhere{otherwise}"
    ))
}
