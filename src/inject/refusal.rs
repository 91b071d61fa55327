//! Why an input is not rewritten.

use std::fmt;
use std::path::PathBuf;

use super::yaml::Unreadable;
use super::{ANNOTATION, CONTAINER, MOST_WORKLOADS, SOCKET};

/// Where an object is in the input, as an error message gives it.
#[derive(Clone, Debug)]
pub struct Location {
    /// From 1, not counting empty documents.
    pub number: usize,
    pub item: Option<usize>,
    pub line: usize,
    pub title: Option<String>,
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "document {}", self.number)?;
        match self.item {
            Some(item) => write!(f, ", item {item}")?,
            None => write!(f, ", line {}", self.line)?,
        }
        self.title.iter().try_for_each(|it| write!(f, " ({it})"))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("{0}: {1}")]
    At(Location, BadInput),
    #[error("the input holds no documents")]
    Empty,
    #[error(
        "no Deployment, StatefulSet or DaemonSet has a csi-attacher container; for a driver that has no attacher, pass --node"
    )]
    NoAttacher,
    #[error(
        "no Deployment, StatefulSet or DaemonSet has a csi-attacher container or a node-driver-registrar"
    )]
    NoDriver,
}

/// What is wrong with one document or workload.
#[derive(Debug, thiserror::Error)]
pub enum BadInput {
    #[error(transparent)]
    Unreadable(#[from] Unreadable),
    #[error("it is not a Kubernetes object")]
    NotAnObject,
    #[error("{0} is not {1}")]
    Malformed(&'static str, &'static str),
    #[error(
        "it names no namespace, and its service account needs one to be given rights; pass --namespace"
    )]
    NoNamespace,
    #[error(
        "it already has {CONTAINER} in it, but no {ANNOTATION} annotation; take out what was added by hand first"
    )]
    AddedByHand,
    #[error("its {ANNOTATION} annotation cannot be read: {0}")]
    BadRecord(serde_json::Error),
    #[error("its {ANNOTATION} annotation has version {0}; use the csi-unstick that wrote it")]
    OtherVersion(u64),
    #[error("container {0} {1}")]
    Container(String, InContainer),
    #[error("it is one of over {MOST_WORKLOADS} workloads to inject; split the input")]
    TooManyWorkloads,
    #[error("no container in it looks like {0}")]
    Missing(&'static str),
    #[error("the socket's volume is mounted with subPathExpr, which the sidecar cannot follow")]
    SubPathExpr,
    #[error("containers {0} and {1} both look like {2}")]
    Ambiguous(String, String, &'static str),
    #[error(
        "it has both an attacher and a registrar, and a pod can hold only one sidecar; leave out --node"
    )]
    BothSides,
    #[error("container {container} uses $({variable}), which has no literal value in its env")]
    UnknownVariable { container: String, variable: String },
    #[error(
        "no container in it looks like the driver: none but the usual sidecars mounts volume {0}"
    )]
    NoDriverContainer(String),
    #[error(
        "the sidecar must run as the attacher's user, whom the volume's mode keeps from reading {0}; give the pod an fsGroup"
    )]
    FilePrivate(PathBuf),
    #[error("the path {0} is too long for a Unix socket")]
    TooLong(String),
    #[error(
        "kubelet is sent to {registered}, which is not the registrar's own socket {socket} on a hostPath volume"
    )]
    OtherSocket {
        registered: PathBuf,
        socket: PathBuf,
    },
    #[error("kubelet's directory cannot be told from {0}; pass --node-arg=--kubelet-dir=DIR")]
    NoKubeletDir(PathBuf),
}

/// What is wrong with one container. Each message follows the container's name.
#[derive(Debug, thiserror::Error)]
pub enum InContainer {
    #[error(
        "was changed after the injection and still uses {SOCKET}; point it at the driver's socket first"
    )]
    StillWired,
    #[error(
        "has --kubeconfig, so it may serve another cluster than the sidecar would; run the controller standalone"
    )]
    OtherCluster,
    #[error("has --{0} inside a script, which cannot be rewritten safely")]
    InScript(&'static str),
    #[error("has --{0} with no value")]
    NoValue(&'static str),
    #[error("has the socket {0:?}, which is not an absolute path to a Unix socket")]
    NotASocket(String),
    #[error("has its socket {0} on no volume that the sidecar could share")]
    NotShared(PathBuf),
    #[error(
        "reads {0}, which is on no volume that the sidecar could share; mount it from a Secret"
    )]
    FileNotShared(PathBuf),
    #[error(
        "reads {0}, whose volume is mounted where the sidecar needs the socket's; mount it elsewhere"
    )]
    FileUnderSocket(PathBuf),
    #[error(
        "names its configuration with $({0}), which has no literal value, so its volume cannot be told; pass --controller-arg=--cloud-config=FILE"
    )]
    FileInVariable(String),
    #[error("already uses port {0}; choose another --http-endpoint")]
    PortTaken(u16),
}
