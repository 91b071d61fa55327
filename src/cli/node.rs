//! `csi-unstick node`: the sidecar between kubelet and a driver.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::ArgAction;

use super::flags::{LEASE_NAMESPACE, duration};
use super::serving::{ServingFlags, require_two_sockets};
use super::{Failure, panics};
use crate::cluster::{Access, PodClient, object_name};
use crate::node::{Context, KubeletDir, MountInfo, Sidecar, StateDir};
use crate::proxy::{self, Address};
use crate::runtime::Runtime;
use crate::safety::{NodeName, Policy};
use crate::telemetry::MountMetrics;

const EXAMPLES: &str = "\
Examples:
  csi-unstick node --listen /csi/unstick.sock --driver /csi/csi.sock
  csi-unstick node --listen /csi/unstick.sock --driver /csi/csi.sock --evict-pods=false";

const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Our socket, which the registrar points kubelet at: a path, unix:/path or unix:///path
    #[arg(long, value_name = "ADDR")]
    listen: Address,

    /// The driver's socket
    #[arg(long, value_name = "ADDR")]
    driver: Address,

    /// Kubelet's root directory, at the same path as on the host. Nothing outside it is touched
    #[arg(long, value_name = "DIR", default_value = "/var/lib/kubelet")]
    kubelet_dir: PathBuf,

    /// Where the journal is kept: a directory on a tmpfs of the host
    #[arg(long, value_name = "DIR", default_value = "/run/csi-unstick")]
    state_dir: PathBuf,

    /// How often each mount is probed
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = interval)]
    probe_interval: Duration,

    /// How long a probe may go unanswered before its mount is reported as hung
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = duration)]
    hung_after: Duration,

    /// Decide and report, but change nothing
    #[arg(long)]
    dry_run: bool,

    #[command(flatten)]
    serving: ServingFlags,

    /// Default: $KUBECONFIG, then the pod's service account, then no cluster
    #[arg(long, value_name = "FILE", help_heading = "Cluster")]
    kubeconfig: Option<PathBuf>,

    /// Evict a pod that only a restart can cure, if it has a controller; --evict-pods=false turns it off
    #[arg(long, action = ArgAction::Set, default_value = "true", help_heading = "Cluster")]
    evict_pods: bool,

    /// Where the pause and the record of evictions are; the driver's controller must use the same
    #[arg(long, value_name = "NAMESPACE", default_value = LEASE_NAMESPACE, value_parser = object_name, help_heading = "Cluster")]
    lease_namespace: String,

    /// The node that we run on. Default: the one that kubelet has written beside the mounts
    #[arg(long, value_name = "NAME", value_parser = object_name, help_heading = "Cluster")]
    node_name: Option<String>,
}

pub async fn run(args: Args) -> Result<(), Failure> {
    require_two_sockets(&args.listen, &args.driver)?;
    let unusable = |flag, path: &PathBuf, error| {
        Failure::Usage(format!("cannot use {flag} {}: {error}", path.display()))
    };
    let kubelet = KubeletDir::new(&args.kubelet_dir)
        .map_err(|error| unusable("--kubelet-dir", &args.kubelet_dir, error))?;
    let state_dir = StateDir::open(&args.state_dir, args.dry_run)
        .map_err(|error| unusable("--state-dir", &args.state_dir, error))?;
    let unreadable = |error| Failure::Failed(format!("cannot read the mount table: {error}"));
    let mounts = MountInfo::open().map_err(unreadable)?;
    let table = mounts.read().map_err(unreadable)?;
    let access = Access::find(args.kubeconfig.as_deref()).await?;

    let stop = args.serving.start()?;
    let (runtime, metrics) = (Runtime::system(), MountMetrics::default());
    let opened = args
        .serving
        .open_sidecar((&args.listen, &args.driver), metrics.registry());
    let (listener, driver) = opened.await?;
    if !table.is_shared(kubelet.path()) {
        tracing::warn!(
            "--kubelet-dir is not a shared mount, so no repair leaves this mount namespace; use Bidirectional propagation"
        );
    }
    if !state_dir.is_tmpfs && !args.dry_run {
        tracing::warn!(
            "--state-dir is not a tmpfs, so requests that may hold secrets are forgotten when we restart"
        );
    }
    if access.is_none() {
        tracing::info!("no kubeconfig and no service account, so Events and evictions are off");
    }
    let sidecar = Sidecar::start(Context {
        pod_client: access.map(|it| PodClient::new(&it, &runtime)),
        runtime: runtime.clone(),
        driver,
        kubelet,
        state_dir: Arc::new(state_dir),
        mounts: Arc::new(mounts),
        metrics,
        policy: Policy {
            dry_run: args.dry_run,
            evict_pods: args.evict_pods,
            ..Policy::default()
        },
        probe_interval: args.probe_interval,
        hung_after: args.hung_after,
        node: args.node_name.as_deref().map(NodeName::new),
        lease_namespace: args.lease_namespace,
    });
    tracing::info!(version = env!("CARGO_PKG_VERSION"), listen = %args.listen, driver = %args.driver, dry_run = args.dry_run, "started");
    let service = tower::service_fn(move |request| Arc::clone(&sidecar).handle(request));
    // The driver is stopping too, and its mounts will die with it. We leave those to our successor.
    let stop = async {
        stop.await;
        runtime.stop();
    };
    panics::end_only_their_task();
    proxy::serve(listener, service, stop).await;
    Ok(())
}

fn interval(text: &str) -> Result<Duration, String> {
    let interval = Some(duration(text)?).filter(|it| *it >= SHORTEST_INTERVAL);
    interval.ok_or_else(|| "it must be at least 100ms".to_owned())
}
