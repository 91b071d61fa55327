//! Whether calls reach a sidecar, and whether the node's has the mounts that it needs.

use std::fmt::{self, Display};
use std::path::{Path, PathBuf};

use super::findings::Finding;
use super::install::{Component, Install};
use crate::inject::{BadInput, Pod, REGISTRATION_PATH, Socket, is_attacher, is_registrar, text};
use crate::safety::printable;

const WIRED: &str = "wired";
const KUBELET_DIR: &str = "kubelet_dir";
const STATE_DIR: &str = "state_dir";
const REINJECT: &str = "take our container out, and let csi-unstick inject add it";

pub fn check(install: Install) -> Vec<Finding> {
    let unreadable =
        |test, cause: BadInput| Finding::failed(test, printable(&cause.to_string()), REINJECT);
    let mut findings = vec![sockets(install).unwrap_or_else(|it| unreadable(WIRED, it))];
    if install.component == Component::Node {
        findings.extend([
            kubelet_dir(install).unwrap_or_else(|it| unreadable(KUBELET_DIR, it)),
            state_dir(install).unwrap_or_else(|it| unreadable(STATE_DIR, it)),
        ]);
    }
    findings
}

fn sockets(install: Install) -> Result<Finding, BadInput> {
    let ours = install.container;
    let socket = |flag| -> Result<_, BadInput> {
        let address = install.setting(flag)?;
        address.map(|it| ours.locate(ours.path(&it)?)).transpose()
    };
    let is_standalone = install.component == Component::Controller;
    match (socket("listen")?, socket("driver")?) {
        (Some(listen), Some(_)) if install.component == Component::Node => {
            registrar(install.pod, &listen)
        }
        (Some(listen), Some(_)) => attacher(install.pod, &listen),
        (None, None) if is_standalone => {
            Ok(Finding::ok(WIRED, "standalone, so it needs no socket"))
        }
        _ => miswired("our container lacks --listen or --driver", REINJECT),
    }
}

fn miswired(message: impl Display, remedy: impl Display) -> Result<Finding, BadInput> {
    Ok(Finding::failed(WIRED, message, remedy))
}

fn attacher(pod: Pod, listen: &Socket) -> Result<Finding, BadInput> {
    let Some(attacher) = pod.only("the attacher", is_attacher)? else {
        let remedy = "put our container in the driver's controller pod, or run it standalone";
        return miswired("the pod has no csi-attacher", remedy);
    };
    let (name, calls) = (attacher.name(), Location::of(pod, &attacher.socket()?));
    let listen = Location::of(pod, listen);
    if calls == listen {
        let message = format!("{name} calls our socket, {listen}");
        return Ok(Finding::ok(WIRED, message));
    }
    miswired(
        format!("{name} calls {calls}, but we listen on {listen}"),
        format!("point the last --csi-address of {name} at our socket, as {name} mounts it"),
    )
}

fn registrar(pod: Pod, listen: &Socket) -> Result<Finding, BadInput> {
    let registrar = pod.only("the registrar", is_registrar)?;
    let flag = registrar.map(|it| it.flag(REGISTRATION_PATH)).transpose()?;
    let Some((registrar, flag)) = registrar.zip(flag.flatten()) else {
        let remedy = "put our container in the driver's node pod";
        return miswired("the pod has no node-driver-registrar", remedy);
    };
    let (registered, listen) = (registrar.path(flag.value)?, Location::of(pod, listen));
    let Location::Host(on_host) = &listen else {
        let message = format!("we listen on {listen}, which kubelet cannot reach");
        return miswired(message, "put --listen on a hostPath volume");
    };
    if *on_host == registered {
        let message = format!("kubelet is sent to our socket, {listen}");
        return Ok(Finding::ok(WIRED, message));
    }
    // Some distributions reach kubelet's directory through a symlink, which a manifest does not
    // show. If the paths end in the same directory and file, we only warn.
    let [ours, theirs] = [on_host, &registered].map(|it| it.iter().rev().take(2));
    let (name, registered, on_host) = (registrar.name(), shown(&registered), shown(on_host));
    let message = format!("kubelet is sent to {registered}, but we listen on {listen}");
    let remedy = format!("give {name} --{REGISTRATION_PATH}={on_host}");
    if ours.eq(theirs) {
        let remedy = format!("{remedy}, unless a symlink joins the two");
        return Ok(Finding::warning(WIRED, message, remedy));
    }
    miswired(message, remedy)
}

fn kubelet_dir(install: Install) -> Result<Finding, BadInput> {
    let dir = directory(install, "kubelet-dir", "/var/lib/kubelet")?;
    let (pods, dir) = (dir.join("pods"), shown(&dir));
    let is_shared = install.container.locate(pods.clone()).is_ok_and(|it| {
        it.mount["mountPropagation"] == "Bidirectional"
            && Location::of(install.pod, &it) == Location::Host(pods)
    });
    if is_shared {
        let message = format!("{dir} is the host's, with Bidirectional propagation");
        return Ok(Finding::ok(KUBELET_DIR, message));
    }
    Ok(Finding::failed(
        KUBELET_DIR,
        format!(
            "{dir} is not the host's with Bidirectional propagation, so no mount can be repaired"
        ),
        format!("mount the hostPath {dir} at that same path, with mountPropagation: Bidirectional"),
    ))
}

fn state_dir(install: Install) -> Result<Finding, BadInput> {
    let dir = directory(install, "state-dir", "/run/csi-unstick")?;
    let (journal, dir) = (install.container.locate(dir.join("journal")), shown(&dir));
    Ok(match journal.map(|it| Location::of(install.pod, &it)) {
        Ok(Location::Host(_)) => Finding::ok(STATE_DIR, format!("{dir} is on the host")),
        _ => Finding::failed(
            STATE_DIR,
            format!("{dir} is not on the host, so the journal is lost with the pod"),
            format!("mount a hostPath of this driver's own, below /run, at {dir}"),
        ),
    })
}

fn directory(install: Install, flag: &'static str, default: &str) -> Result<PathBuf, BadInput> {
    Ok(install.setting(flag)?.as_deref().unwrap_or(default).into())
}

/// Where a file really is. Two containers may mount one volume at different paths.
#[derive(PartialEq)]
enum Location {
    Host(PathBuf),
    Volume(String, PathBuf),
}

impl Location {
    fn of(pod: Pod, file: &Socket) -> Self {
        let below = Path::new(text(&file.mount["subPath"])).join(&file.relative);
        let volume = pod.volume(file.mount);
        match volume.and_then(|it| it["hostPath"]["path"].as_str()) {
            Some(root) => Self::Host(Path::new(root).join(below)),
            None => Self::Volume(text(&file.mount["name"]).to_owned(), below),
        }
    }
}

impl Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host(path) => write!(f, "{} on the host", shown(path)),
            Self::Volume(name, path) => write!(f, "{} in volume {name}", shown(path)),
        }
    }
}

fn shown(path: &Path) -> String {
    printable(&path.to_string_lossy())
}
