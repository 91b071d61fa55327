//! The controller's flags.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::BoolishValueParser;

use crate::cli::flags::{CloudChoice, PolicyFlags, duration};
use crate::proxy::Address;
use crate::safety::{Fencing, NodeName, OwnNode, Policy};
use crate::telemetry::{LogFormat, LogLevel};

const EXAMPLES: &str = "\
Examples:
  csi-unstick controller --listen /csi/unstick.sock --driver /csi/csi.sock
  csi-unstick controller --driver-name ebs.csi.aws.com";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Our socket, for csi-attacher's --csi-address: a path, unix:/path or unix:///path
    #[arg(
        long,
        env = "CSI_UNSTICK_LISTEN",
        value_name = "ADDR",
        requires = "driver",
        required_unless_present = "driver_name"
    )]
    pub listen: Option<Address>,

    /// The driver's socket
    #[arg(
        long,
        env = "CSI_UNSTICK_DRIVER",
        value_name = "ADDR",
        requires = "listen",
        required_unless_present = "driver_name"
    )]
    pub driver: Option<Address>,

    /// The driver's name. With no sockets, run standalone; a sidecar asks the driver if this is not given
    #[arg(long, env = "CSI_UNSTICK_DRIVER_NAME", value_name = "NAME", value_parser = driver_name)]
    pub driver_name: Option<String>,

    /// The cloud that the driver's volumes are in
    #[arg(long, env = "CSI_UNSTICK_CLOUD", default_value = "auto")]
    pub cloud: CloudChoice,

    #[command(flatten)]
    pub policy: PolicyFlags,

    /// Serve /metrics, /healthz and /readyz here; ":PORT" means every IPv4 address
    #[arg(long, env = "CSI_UNSTICK_HTTP_ENDPOINT", value_name = "HOST:PORT", value_parser = http_endpoint)]
    pub http_endpoint: Option<(String, u16)>,

    /// The least severe lines to log
    #[arg(
        long,
        env = "CSI_UNSTICK_LOG_LEVEL",
        value_name = "LEVEL",
        default_value = "info"
    )]
    pub log_level: LogLevel,

    /// How to write each line
    #[arg(
        long,
        env = "CSI_UNSTICK_LOG_FORMAT",
        value_name = "FORMAT",
        default_value = "text"
    )]
    pub log_format: LogFormat,

    #[command(flatten)]
    pub cluster: ClusterFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct ClusterFlags {
    /// Default: $KUBECONFIG, then the pod's service account, then no cluster
    #[arg(long, env = "CSI_UNSTICK_KUBECONFIG", value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,

    /// Where our Lease is; every controller of one driver must use the same
    #[arg(long, env = "CSI_UNSTICK_LEASE_NAMESPACE", value_name = "NAMESPACE", default_value = "kube-system", value_parser = object_name)]
    pub lease_namespace: String,

    /// Touch only volumes that are claimed in these namespaces
    #[arg(long, env = "CSI_UNSTICK_NAMESPACES", value_name = "A,B", value_delimiter = ',', value_parser = object_name)]
    namespaces: Vec<String>,

    /// Touch only volumes of these storage classes
    #[arg(long, env = "CSI_UNSTICK_STORAGE_CLASSES", value_name = "A,B", value_delimiter = ',', value_parser = object_name)]
    storage_classes: Vec<String>,

    /// Evict a pod whose disk was detached from under it, if it has a controller
    #[arg(long, env = "CSI_UNSTICK_EVICT_PODS", value_parser = BoolishValueParser::new())]
    evict_pods: bool,

    /// Detach, never by force, from a live node that Kubernetes has no record of the volume on
    #[arg(long, env = "CSI_UNSTICK_RECLAIM_FORGOTTEN", value_parser = BoolishValueParser::new())]
    reclaim_forgotten: bool,

    /// Stop a running machine that holds volumes while its kubelet is silent
    #[arg(long, env = "CSI_UNSTICK_FENCE", value_parser = BoolishValueParser::new())]
    pub fence: bool,

    /// How long the kubelet must have been silent
    #[arg(long, env = "CSI_UNSTICK_FENCE_AFTER", value_name = "DURATION", default_value = "5m", value_parser = duration)]
    fence_after: Duration,

    /// Fence even a machine with local disks, which a stop wipes
    #[arg(long, env = "CSI_UNSTICK_FENCE_LOCAL_DISKS", value_parser = BoolishValueParser::new())]
    fence_local_disks: bool,

    /// The node that we run on, which is never fenced. Default: the one in the pod's token
    #[arg(long, env = "CSI_UNSTICK_NODE_NAME", value_name = "NAME", value_parser = object_name)]
    node_name: Option<String>,
}

impl ClusterFlags {
    pub fn named_node(&self) -> Option<OwnNode> {
        self.node_name
            .as_deref()
            .map(|it| OwnNode::Named(NodeName::new(it)))
    }

    /// Whether volumes are limited by something that only a cluster can tell.
    pub fn is_limited(&self) -> bool {
        !self.namespaces.is_empty() || !self.storage_classes.is_empty()
    }
}

impl Args {
    pub fn policy(&self, own_node: OwnNode) -> Policy {
        let flags = &self.cluster;
        Policy {
            reclaim_forgotten: flags.reclaim_forgotten,
            evict_pods: flags.evict_pods,
            fencing: flags.fence.then_some(Fencing {
                after: flags.fence_after,
                local_disks: flags.fence_local_disks,
                own_node,
            }),
            namespaces: flags.namespaces.clone(),
            storage_classes: flags.storage_classes.clone(),
            ..self.policy.policy()
        }
    }
}

fn http_endpoint(text: &str) -> Result<(String, u16), String> {
    let parts = text
        .rsplit_once(':')
        .filter(|(host, _)| !host.contains('/'));
    let (host, port) = parts.ok_or("expected HOST:PORT, such as 127.0.0.1:9810 or :9810")?;
    let port = port
        .parse()
        .map_err(|_| "the port must be a number up to 65535")?;
    let host = if host.is_empty() {
        "0.0.0.0"
    } else {
        host.trim_matches(['[', ']'])
    };
    Ok((host.to_owned(), port))
}

/// It becomes part of our Lease's name, and so of a URL.
pub fn driver_name(text: &str) -> Result<String, String> {
    let valid = text.len() <= 63
        && object_name(&text.to_ascii_lowercase()).is_ok_and(|it| it.len() == text.len());
    valid
        .then(|| text.to_owned())
        .ok_or_else(|| "expected a CSI driver's name, such as ebs.csi.aws.com".to_owned())
}

fn object_name(text: &str) -> Result<String, String> {
    let name = text.trim();
    let plain = |it: char| it.is_ascii_lowercase() || it.is_ascii_digit();
    let valid = name.len() <= 253
        && name.starts_with(plain)
        && name.ends_with(plain)
        && name.chars().all(|it| plain(it) || matches!(it, '-' | '.'));
    valid
        .then(|| name.to_owned())
        .ok_or_else(|| "expected a Kubernetes name: a-z, 0-9, '-' and '.'".to_owned())
}
