//! Why an input is not rewritten.

use super::manifest::Location;
use super::record::ANNOTATION;
use super::yaml::Unreadable;
use super::{CONTAINER, MOST_WORKLOADS, SOCKET};

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("{0}: {1}")]
    At(Location, Cause),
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

#[derive(Debug, thiserror::Error)]
pub enum Cause {
    #[error(transparent)]
    Unreadable(#[from] Unreadable),
    #[error("it is not a Kubernetes object")]
    NotAnObject,
    #[error("{0} is not {1}")]
    Malformed(String, &'static str),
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
    #[error(
        "container {0} was changed after the injection and still uses {SOCKET}; point it at the driver's socket first"
    )]
    StillWired(String),
    #[error(
        "container {0} has --kubeconfig, so it may serve another cluster than the sidecar would; run the controller standalone"
    )]
    OtherCluster(String),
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
    #[error("container {container} has --{flag} inside a script, which cannot be rewritten safely")]
    InScript {
        container: String,
        flag: &'static str,
    },
    #[error("container {container} has --{flag} with no value")]
    NoValue {
        container: String,
        flag: &'static str,
    },
    #[error("container {container} uses $({variable}), which has no literal value in its env")]
    UnknownVariable { container: String, variable: String },
    #[error(
        "container {container} has the socket {address:?}, which is not an absolute path to a Unix socket"
    )]
    NotASocket { container: String, address: String },
    #[error(
        "container {container} has its socket {path} on no volume that the sidecar could share"
    )]
    NotShared { container: String, path: String },
    #[error(
        "no container in it looks like the driver: none but the usual sidecars mounts volume {0}"
    )]
    NoDriverContainer(String),
    #[error(
        "container {container} reads {path}, which is on no volume that the sidecar could share; mount it from a Secret"
    )]
    FileNotShared { container: String, path: String },
    #[error(
        "container {container} reads {path}, whose volume is mounted where the sidecar needs the socket's; mount it elsewhere"
    )]
    FileUnderSocket { container: String, path: String },
    #[error(
        "container {container} names its configuration with $({variable}), which has no literal value, so its volume cannot be told; pass --controller-arg=--cloud-config=FILE"
    )]
    FileInVariable { container: String, variable: String },
    #[error(
        "the sidecar must run as the attacher's user, whom the volume's mode keeps from reading {0}; give the pod an fsGroup"
    )]
    FilePrivate(String),
    #[error("the path {0} is too long for a Unix socket")]
    TooLong(String),
    #[error(
        "kubelet is sent to {registered}, which is not the registrar's own socket {socket} on a hostPath volume"
    )]
    OtherSocket { registered: String, socket: String },
    #[error("kubelet's directory cannot be told from {0}; pass --node-arg=--kubelet-dir=DIR")]
    NoKubeletDir(String),
    #[error("container {container} already uses port {port}; choose another --http-endpoint")]
    PortTaken { container: String, port: u16 },
}
