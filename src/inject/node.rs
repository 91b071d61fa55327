//! The sidecar between kubelet and the driver.

use std::path::{Path, PathBuf};

use serde_json::json;

use super::options::NodeOptions;
use super::pod::{Container, Pod, sidecar_socket, text};
use super::refusal::{BadInput, InContainer};
use super::sidecar::{Addition, node_name_variable, socket_mount};
use super::unique_name;

pub const REGISTRATION_PATH: &str = "kubelet-registration-path";
const SOCKET_DIR: &str = "/csi";
const STATE_DIR: &str = "/run/csi-unstick";
const KUBELET_VOLUME: &str = "csi-unstick-kubelet";
const STATE_VOLUME: &str = "csi-unstick-state";
const DEVICE_VOLUME: &str = "csi-unstick-dev";

pub const ROLL_WARNING: &str =
    "rolling it kills the FUSE clients that run in it, so drain each node first";

pub fn is_registrar(container: Container) -> bool {
    container.mentions(REGISTRATION_PATH)
}

pub fn addition<'a>(
    pod: Pod<'a>,
    image: &str,
    options: &NodeOptions,
) -> Result<Addition<'a>, BadInput> {
    let registrar = pod.only("the registrar", is_registrar)?;
    let registrar = registrar.ok_or(BadInput::Missing("the registrar"))?;
    let flag = registrar.flag(REGISTRATION_PATH)?;
    let flag = flag.ok_or(registrar.error(InContainer::NoValue(REGISTRATION_PATH)))?;
    let (registered, socket) = (registrar.path(flag.value)?, registrar.socket()?);
    let is_on_host = pod
        .volume(socket.mount)
        .map(|it| it["hostPath"].is_object());
    // Only the ends of the paths are compared, since a symlink on the host may join the directories.
    if is_on_host != Some(true) || !registered.ends_with(&socket.relative) {
        let socket = socket.path;
        return Err(BadInput::OtherSocket { registered, socket });
    }
    let given = options.kubelet_dir.clone();
    let Some(kubelet) = given.or_else(|| kubelet_dir(pod, &registered)) else {
        return Err(BadInput::NoKubeletDir(registered));
    };
    let kubelet_text = kubelet.display().to_string();

    let mut mounts = vec![
        json!({"name": KUBELET_VOLUME, "mountPath": kubelet_text, "mountPropagation": "Bidirectional"}),
        json!({"name": STATE_VOLUME, "mountPath": STATE_DIR}),
    ];
    // If the socket's volume is a wider directory, a second mount of it would keep the volumes below
    // it mounted. We then reach the socket through kubelet's directory.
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
    let mut container = options.flags.container(pod, image, "32Mi", &args)?;
    container["env"] = json!([node_name_variable("NODE_NAME")]);
    container["securityContext"] = json!({"privileged": true, "runAsUser": 0, "runAsNonRoot": false, "readOnlyRootFilesystem": true});

    // The journal's directory is named for the socket, which no two drivers share and which stays
    // the same if the DaemonSet is renamed.
    let plugin = registered.iter().nth_back(1).unwrap_or_default();
    let state = unique_name(&plugin.to_string_lossy(), &registered.to_string_lossy());
    let mut volumes = vec![
        json!({"name": KUBELET_VOLUME, "hostPath": {"path": kubelet_text, "type": "Directory"}}),
        json!({"name": STATE_VOLUME, "hostPath": {"path": format!("{STATE_DIR}/{state}"), "type": "DirectoryOrCreate"}}),
    ];
    // A container's own `/dev` lacks the disks that are attached after it has started.
    if pod
        .volumes()
        .iter()
        .any(|it| Path::new(text(&it["hostPath"]["path"])) == Path::new("/dev"))
    {
        mounts.push(json!({"name": DEVICE_VOLUME, "mountPath": "/dev"}));
        volumes.push(
            json!({"name": DEVICE_VOLUME, "hostPath": {"path": "/dev", "type": "Directory"}}),
        );
    }
    container["volumeMounts"] = mounts.into();
    Ok(Addition {
        notes: Vec::new(),
        container,
        volumes,
        client: registrar,
        flag: Some(flag),
        address: sidecar_socket(&registered)?,
    })
}

/// Guesses kubelet's directory, as the parent of one that kubelet keeps under a fixed name.
fn kubelet_dir(pod: Pod, registered: &Path) -> Option<PathBuf> {
    let volumes = || pod.volumes().iter();
    let host_paths = || volumes().map(|it| Path::new(text(&it["hostPath"]["path"])));
    let known = host_paths()
        .find(|it| it.ends_with("pods") && !it.ends_with("log/pods"))
        .or_else(|| registered.ancestors().find(|it| it.ends_with("plugins")))
        .or_else(|| host_paths().find(|it| it.ends_with("plugins_registry")))?;
    let parent = known.parent()?;
    (parent.is_absolute() && parent.parent().is_some()).then(|| parent.to_owned())
}
