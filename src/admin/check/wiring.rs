//! Whether calls reach a sidecar, and whether the node's has the mounts that it needs.

use std::path::{Path, PathBuf};

use super::findings::Finding;
use super::install::{Component, Install};
use crate::inject::{Cause, Pod, REGISTRATION_PATH, Socket, is_attacher, is_registrar, text};
use crate::safety::printable;

const WIRED: &str = "wired";
const REINJECT: &str = "take our container out, and let csi-unstick inject add it";

pub fn check(install: Install) -> Vec<Finding> {
    let unreadable =
        |test, cause: Cause| Finding::failed(test, printable(&cause.to_string()), REINJECT);
    let mut findings = vec![sockets(install).unwrap_or_else(|it| unreadable(WIRED, it))];
    if install.component == Component::Node {
        findings.extend([
            kubelet_dir(install).unwrap_or_else(|it| unreadable("kubelet_dir", it)),
            state_dir(install).unwrap_or_else(|it| unreadable("state_dir", it)),
        ]);
    }
    findings
}

fn sockets(install: Install) -> Result<Finding, Cause> {
    let ours = install.container;
    let socket = |flag| -> Result<_, Cause> {
        let address = install.setting(flag)?;
        address.map(|it| ours.locate(ours.path(&it)?)).transpose()
    };
    let is_standalone = install.component == Component::Controller && install.driver().is_some();
    match (socket("listen")?, socket("driver")?) {
        (Some(listen), Some(_)) if install.component == Component::Node => {
            registrar(install.pod, &listen)
        }
        (Some(listen), Some(_)) => attacher(install.pod, &listen),
        (None, None) if is_standalone => {
            Ok(Finding::ok(WIRED, "standalone, so it needs no socket"))
        }
        _ => Ok(Finding::failed(
            WIRED,
            "our container lacks --listen or --driver",
            REINJECT,
        )),
    }
}

fn attacher(pod: Pod, listen: &Socket) -> Result<Finding, Cause> {
    let Some(attacher) = pod.only("the attacher", is_attacher)? else {
        let remedy = "put our container in the driver's controller pod, or run it standalone";
        return Ok(Finding::failed(
            WIRED,
            "the pod has no csi-attacher",
            remedy,
        ));
    };
    let (name, calls) = (attacher.name(), Location::of(pod, &attacher.socket()?));
    let listen = Location::of(pod, listen);
    Ok(if calls == listen {
        Finding::ok(WIRED, format!("{name} calls our socket, {listen}"))
    } else {
        Finding::failed(
            WIRED,
            format!("{name} calls {calls}, but we listen on {listen}"),
            format!("point the last --csi-address of {name} at our socket, as {name} mounts it"),
        )
    })
}

fn registrar(pod: Pod, listen: &Socket) -> Result<Finding, Cause> {
    let registrar = pod.only("the registrar", is_registrar)?;
    let flag = registrar.map(|it| it.flag(REGISTRATION_PATH)).transpose()?;
    let Some((registrar, flag)) = registrar.zip(flag.flatten()) else {
        let remedy = "put our container in the driver's node pod";
        return Ok(Finding::failed(
            WIRED,
            "the pod has no node-driver-registrar",
            remedy,
        ));
    };
    let (registered, listen) = (registrar.path(flag.value)?, Location::of(pod, listen));
    let Location::Host(on_host) = &listen else {
        let message = format!("we listen on {listen}, which kubelet cannot reach");
        return Ok(Finding::failed(
            WIRED,
            message,
            "put --listen on a hostPath volume",
        ));
    };
    if *on_host == registered {
        return Ok(Finding::ok(
            WIRED,
            format!("kubelet is sent to our socket, {listen}"),
        ));
    }
    // Some distributions reach kubelet's directory through a symlink.
    let may_be_linked = on_host
        .iter()
        .rev()
        .take(2)
        .eq(registered.iter().rev().take(2));
    let unless = if may_be_linked {
        ", unless a symlink joins the two"
    } else {
        ""
    };
    let finding = Finding::failed(
        WIRED,
        format!(
            "kubelet is sent to {}, but we listen on {listen}",
            shown(&registered)
        ),
        format!(
            "give {} --{REGISTRATION_PATH}={}{unless}",
            registrar.name(),
            shown(on_host)
        ),
    );
    Ok(finding.failing_if(!may_be_linked))
}

fn kubelet_dir(install: Install) -> Result<Finding, Cause> {
    const TEST: &str = "kubelet_dir";
    let dir = directory(install, "kubelet-dir", "/var/lib/kubelet")?;
    let pods = dir.join("pods");
    let is_shared = install.container.locate(pods.clone()).is_ok_and(|it| {
        it.mount["mountPropagation"] == "Bidirectional"
            && Location::of(install.pod, &it) == Location::Host(pods)
    });
    let dir = shown(&dir);
    Ok(if is_shared {
        Finding::ok(
            TEST,
            format!("{dir} is the host's, with Bidirectional propagation"),
        )
    } else {
        Finding::failed(
            TEST,
            format!(
                "{dir} is not the host's with Bidirectional propagation, so no mount can be repaired"
            ),
            format!(
                "mount the hostPath {dir} at that same path, with mountPropagation: Bidirectional"
            ),
        )
    })
}

fn state_dir(install: Install) -> Result<Finding, Cause> {
    const TEST: &str = "state_dir";
    let dir = directory(install, "state-dir", "/run/csi-unstick")?;
    let entry = install.container.locate(dir.join("journal"));
    let dir = shown(&dir);
    Ok(match entry.map(|it| Location::of(install.pod, &it)) {
        Ok(Location::Host(_)) => Finding::ok(TEST, format!("{dir} is on the host")),
        _ => Finding::failed(
            TEST,
            format!("{dir} is not on the host, so the journal is lost with the pod"),
            format!("mount a hostPath of this driver's own, below /run, at {dir}"),
        ),
    })
}

fn directory(install: Install, flag: &'static str, default: &str) -> Result<PathBuf, Cause> {
    Ok(install.setting(flag)?.as_deref().unwrap_or(default).into())
}

/// Where a file is, whichever container looks at it.
#[derive(PartialEq)]
enum Location {
    Host(PathBuf),
    Volume(String, PathBuf),
}

impl Location {
    fn of(pod: Pod, file: &Socket) -> Self {
        let below = Path::new(text(&file.mount["subPath"])).join(&file.relative);
        match pod
            .volume(file.mount)
            .and_then(|it| it["hostPath"]["path"].as_str())
        {
            Some(root) => Self::Host(Path::new(root).join(below)),
            None => Self::Volume(text(&file.mount["name"]).to_owned(), below),
        }
    }
}

impl std::fmt::Display for Location {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Host(path) => write!(f, "{} on the host", shown(path)),
            Self::Volume(name, path) => write!(f, "{} in volume {name}", shown(path)),
        }
    }
}

fn shown(path: &Path) -> String {
    printable(&path.to_string_lossy())
}
