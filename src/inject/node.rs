//! The sidecar between kubelet and the driver.

use std::path::{Path, PathBuf};

use serde_json::json;

use super::pod::{Container, Pod, list, sidecar_socket, text};
use super::refusal::Cause;
use super::sidecar::{Addition, Flags, socket_mount};
use super::unique_name;

pub const REGISTRATION_PATH: &str = "kubelet-registration-path";
const SOCKET_DIR: &str = "/csi";
const STATE_DIR: &str = "/run/csi-unstick";
const KUBELET_VOLUME: &str = "csi-unstick-kubelet";
const STATE_VOLUME: &str = "csi-unstick-state";

pub const ROLL_WARNING: &str =
    "rolling it kills the FUSE clients that run in it, so drain each node first";

pub struct NodeOptions {
    pub flags: Flags,
    /// If it is among the flags.
    pub kubelet_dir: Option<PathBuf>,
    pub evict_pods: bool,
}

pub fn is_registrar(container: Container) -> bool {
    container.mentions(REGISTRATION_PATH)
}

pub fn addition<'a>(
    pod: Pod<'a>,
    image: &str,
    options: &NodeOptions,
) -> Result<Addition<'a>, Cause> {
    let registrar = pod
        .only("the registrar", is_registrar)?
        .ok_or(Cause::Missing("the registrar"))?;
    let no_value = || Cause::NoValue {
        container: registrar.name(),
        flag: REGISTRATION_PATH,
    };
    let flag = registrar.flag(REGISTRATION_PATH)?.ok_or_else(no_value)?;
    let (registered, socket) = (registrar.path(flag.value)?, registrar.socket()?);
    let is_on_host = pod
        .volume(socket.mount)
        .is_some_and(|it| it["hostPath"].is_object());
    // The directories may differ by a symlink on the host.
    if !is_on_host || !registered.ends_with(&socket.relative) {
        return Err(Cause::OtherSocket {
            registered: registered.display().to_string(),
            socket: socket.path.display().to_string(),
        });
    }
    let kubelet = options
        .kubelet_dir
        .clone()
        .or_else(|| kubelet_dir(pod, &registered));
    let kubelet = kubelet.ok_or_else(|| Cause::NoKubeletDir(registered.display().to_string()))?;
    let kubelet_text = kubelet.display().to_string();

    let mut mounts = vec![
        json!({"name": KUBELET_VOLUME, "mountPath": kubelet_text, "mountPropagation": "Bidirectional"}),
        json!({"name": STATE_VOLUME, "mountPath": STATE_DIR}),
    ];
    // A second mount of a wider directory would hold on to the volumes that are mounted below it.
    let driver = if socket.relative.components().count() > 1 && registered.starts_with(&kubelet) {
        registered.clone()
    } else {
        mounts.insert(0, socket_mount(&socket, Path::new(SOCKET_DIR))?);
        Path::new(SOCKET_DIR).join(&socket.relative)
    };
    let mut args = vec![
        "node".to_owned(),
        format!("--listen={}", sidecar_socket(&driver)?),
        format!("--driver={}", driver.display()),
        format!("--state-dir={STATE_DIR}"),
        "--node-name=$(NODE_NAME)".to_owned(),
    ];
    if options.kubelet_dir.is_none() {
        args.push(format!("--kubelet-dir={kubelet_text}"));
    }
    let mut container = options.flags.container(pod, image, "32Mi", args)?;
    container["env"] =
        json!([{"name": "NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}]);
    container["securityContext"] = json!({"privileged": true, "runAsUser": 0, "runAsNonRoot": false, "readOnlyRootFilesystem": true});
    container["volumeMounts"] = mounts.into();

    // No two drivers share a socket, and its path outlasts a renamed DaemonSet.
    let plugin = registered
        .parent()
        .and_then(Path::file_name)
        .unwrap_or_default();
    let state = unique_name(&plugin.to_string_lossy(), &registered.to_string_lossy());
    let volumes = vec![
        json!({"name": KUBELET_VOLUME, "hostPath": {"path": kubelet_text, "type": "Directory"}}),
        json!({"name": STATE_VOLUME, "hostPath": {"path": format!("{STATE_DIR}/{state}"), "type": "DirectoryOrCreate"}}),
    ];
    Ok(Addition {
        notes: Vec::new(),
        container,
        volumes,
        client: registrar,
        flag: Some(flag),
        address: sidecar_socket(&registered)?,
    })
}

/// The parent of a directory that kubelet keeps under a fixed name.
fn kubelet_dir(pod: Pod, registered: &Path) -> Option<PathBuf> {
    let host_paths = || {
        list(&pod.0["volumes"])
            .iter()
            .map(|it| Path::new(text(&it["hostPath"]["path"])))
    };
    let known = host_paths()
        .find(|it| it.ends_with("pods") && !it.ends_with("log/pods"))
        .or_else(|| registered.ancestors().find(|it| it.ends_with("plugins")))
        .or_else(|| host_paths().find(|it| it.ends_with("plugins_registry")))?;
    known
        .parent()
        .filter(|it| it.is_absolute() && it.parent().is_some())
        .map(Path::to_owned)
}
