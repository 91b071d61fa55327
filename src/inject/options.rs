//! What the person who runs `inject` has asked for.

use std::path::PathBuf;

pub struct Options {
    pub image: String,
    /// For workloads that name none.
    pub namespace: Option<String>,
    pub controller: ControllerOptions,
    /// `None` leaves the node's workloads as they are.
    pub node: Option<NodeOptions>,
}

/// The flags that were given for a sidecar. The other options repeat those that shape its manifest.
#[derive(Default)]
pub struct Flags {
    pub words: Vec<String>,
    pub http_endpoint: Option<(String, u16)>,
}

pub struct ControllerOptions {
    pub flags: Flags,
    pub driver_name: Option<String>,
    /// The value of `--cloud`, unless it is `auto`.
    pub cloud: Option<String>,
    pub cloud_config: Vec<PathBuf>,
    pub lease_namespace: String,
    pub fence: bool,
}

pub struct NodeOptions {
    pub flags: Flags,
    /// `None` unless it is among the flags.
    pub kubelet_dir: Option<PathBuf>,
    pub evict_pods: bool,
    pub lease_namespace: String,
}
