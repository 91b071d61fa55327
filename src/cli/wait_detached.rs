//! `csi-unstick wait-detached`: holds a reboot until the node's volumes have left it.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use super::Failure;
use super::flags::duration;
use super::person::{KubeFlags, OutputFlag, warn};
use crate::admin::wait_detached::{self, Options, host};
use crate::cluster::{Access, AccessError, object_name};
use crate::safety::{NodeName, printable};

const EXAMPLES: &str = "\
With no other kubeconfig, kubelet's is used: /etc/kubernetes/kubelet.conf, then
/var/lib/kubelet/kubeconfig.

Examples:
  kubectl drain node-1 --ignore-daemonsets && csi-unstick wait-detached node-1
  csi-unstick wait-detached node-1 --timeout 10m --on-timeout run -- systemctl reboot
  csi-unstick wait-detached node-1 --only-if-cordoned    # while shutting down";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The name of the Node
    #[arg(value_parser = node_name)]
    node: NodeName,

    /// How long to wait, and to retry if the API server fails
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = duration)]
    timeout: Duration,

    /// What to do if the volumes are not known to be detached by then
    #[arg(long, value_name = "ACTION", default_value = "fail")]
    on_timeout: OnTimeout,

    /// Do not wait unless the node is cordoned, as a drained one is
    #[arg(long)]
    only_if_cordoned: bool,

    /// Where the host's /sys and kubelet's kubeconfig are looked for
    #[arg(long, value_name = "DIR", default_value = "/")]
    host_root: PathBuf,

    /// What to run afterwards, in place of this process
    #[arg(last = true)]
    command: Vec<OsString>,

    #[command(flatten)]
    output: OutputFlag,

    #[command(flatten)]
    kube: KubeFlags,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum OnTimeout {
    /// Exit 1, and do not run the command
    Fail,
    /// Warn, and go on as if they were
    Run,
}

/// Puts it in lower case, as kubelet does to a host name, so that `$(hostname)` can be passed.
fn node_name(text: &str) -> Result<NodeName, String> {
    object_name(&text.to_ascii_lowercase()).map(|it| NodeName::new(&it))
}

pub async fn run(args: Args) -> Result<(), Failure> {
    let options = Options {
        access: &connect(&args).await?,
        node: &args.node,
        timeout: args.timeout,
        only_if_cordoned: args.only_if_cordoned,
        host_root: &args.host_root,
        progress: &args.output,
    };
    let report = wait_detached::run(&options).await;
    args.output.json(&report)?;
    match (report.error, args.on_timeout) {
        (None, _) => {}
        (Some(error), OnTimeout::Fail) => return Err(Failure::Failed(error)),
        (Some(error), OnTimeout::Run) => warn(format_args!("{error}; going on all the same")),
    }
    let Some((program, arguments)) = args.command.split_first() else {
        return Ok(());
    };
    let name = printable(&program.to_string_lossy());
    args.output.say(format_args!("Running {name}"));
    let error = Command::new(program).args(arguments).exec();
    Err(Failure::Failed(format!("cannot run {name}: {error}")))
}

async fn connect(args: &Args) -> Result<Access, Failure> {
    let context = args.kube.context.as_deref();
    let mut access = Access::for_a_person(args.kube.kubeconfig.as_deref(), context).await;
    if matches!(access, Err(AccessError::NoCluster))
        && let Some(path) = host::kubelet_kubeconfig(&args.host_root)
    {
        access = Access::for_a_person(Some(&path), context).await;
    }
    Ok(access?)
}
