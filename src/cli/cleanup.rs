//! `csi-unstick cleanup`: takes what we wrote out of the cluster, after an uninstall.

use serde::Serialize;

use super::Failure;
use super::person::{KubeFlags, OutputFlag, Tone, consents};
use super::record::on_record;
use crate::admin::cleanup::{Cleaned, Cleanup, CleanupError};
use crate::cluster::driver_name;

const EXAMPLES: &str = "\
Examples:
  csi-unstick cleanup --dry-run
  csi-unstick cleanup --yes
  csi-unstick cleanup --driver-name ebs.csi.aws.com    # another driver's controller stays";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Only what this driver's controllers wrote. Default: every driver's
    #[arg(long, value_name = "NAME", value_parser = driver_name)]
    driver_name: Option<String>,

    /// Show the plan, and change nothing
    #[arg(long)]
    dry_run: bool,

    /// Do not ask
    #[arg(long, short)]
    yes: bool,

    #[command(flatten)]
    output: OutputFlag,

    #[command(flatten)]
    kube: KubeFlags,
}

#[derive(Serialize)]
struct Report {
    dry_run: bool,
    #[serde(flatten)]
    cleaned: Cleaned,
    /// Why the exit code is not 0.
    error: Option<String>,
}

pub async fn run(args: Args) -> Result<(), Failure> {
    let cleanup = Cleanup {
        access: &args.kube.connect().await?,
        driver: args.driver_name.as_deref(),
        progress: &args.output,
    };
    let mut cleaned = Cleaned::default();
    let result = on_record(cleanup.access, clean(&args, &cleanup, &mut cleaned)).await;
    args.output.json(&Report {
        dry_run: args.dry_run,
        cleaned,
        error: result.as_ref().err().map(Failure::to_string),
    })?;
    result
}

async fn clean(args: &Args, cleanup: &Cleanup<'_>, cleaned: &mut Cleaned) -> Result<(), Failure> {
    let plan = cleanup.plan().await?;
    if plan.is_empty() {
        args.output.say("Nothing of ours is left.");
        return Ok(());
    }
    args.output.say(Tone::Heading.paint("Plan"));
    plan.lines().for_each(|it| args.output.say(it));
    if args.dry_run || !plan.removes_anything() {
        *cleaned = plan.dry_run();
    } else if consents(args.yes)? {
        cleanup.execute(&plan, cleaned).await?;
    } else {
        return Err(Failure::Failed("cancelled; nothing was changed".to_owned()));
    }
    Ok(cleaned.require_nothing_kept()?)
}

impl From<CleanupError> for Failure {
    fn from(error: CleanupError) -> Self {
        use CleanupError::*;
        let text = error.to_string();
        match error {
            Cluster(_) | NotWritten(_) => Self::Failed(text),
            ControllerRunning(..) | LeasesChanged | StillDetaching(_) => Self::Refused(text),
        }
    }
}
