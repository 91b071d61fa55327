//! The flags of `release`.

use std::time::Duration;

use crate::cli::flags::{PolicyFlags, duration};
use crate::cli::person::{KubeFlags, OutputFlag};
use crate::cloud::CloudFlags;

const EXAMPLES: &str = "\
Examples:
  csi-unstick release node/worker-3 --dry-run
  csi-unstick release worker-3 worker-4
  csi-unstick release -l topology.kubernetes.io/zone=eu-west-1a
  kubectl unstick release node/worker-3 --stop";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// node/NAME, the name alone, or its machine's ID; several may be given
    #[arg(value_name = "NODE", required_unless_present = "selector")]
    pub nodes: Vec<String>,

    /// Release every dead node that has these labels, written as for kubectl
    #[arg(long, short = 'l', value_name = "LABELS", value_parser = selector, conflicts_with = "nodes")]
    pub selector: Option<String>,

    /// Cut the machine's power first, if it runs while its kubelet is silent
    #[arg(long)]
    pub stop: bool,

    /// Stop even a machine with local disks, which a stop wipes
    #[arg(long)]
    pub fence_local_disks: bool,

    /// Stop it even while so many nodes are silent that fencing is halted; --yes does not cover that
    #[arg(long)]
    pub ignore_brake: bool,

    #[command(flatten)]
    pub cloud: CloudFlags,

    /// Do not ask before acting; required when there is no terminal
    #[arg(long, short)]
    pub yes: bool,

    #[command(flatten)]
    pub policy: PolicyFlags,

    /// Give up after this long, not counting the time that you take to answer
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = duration)]
    pub timeout: Duration,

    #[command(flatten)]
    pub output: OutputFlag,

    #[command(flatten)]
    pub kube: KubeFlags,
}

/// The API server takes an empty selector for every node, and an unset shell variable makes one.
fn selector(text: &str) -> Result<String, &'static str> {
    match text.trim().is_empty() {
        true => Err("an empty selector would match every node"),
        false => Ok(text.to_owned()),
    }
}
