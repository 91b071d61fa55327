//! Which of the driver's mounts the controller sidecar gets, and whether it can read them.

use std::path::{Component, Path, PathBuf};

use serde_json::Value;

use super::pod::{Container, Pod, Socket, list, text};
use super::refusal::{BadInput, InContainer};
use super::settings::{Config, Family, Settings};
use super::sidecar::socket_mount;
use crate::cloud::PROVIDERS;

/// Our image has this file too, so we do not need the driver's.
const PUBLIC_ROOTS: &str = "/etc/ssl/certs/ca-certificates.crt";

/// Volumes whose files kubelet writes, as root and with the modes in the manifest.
const WRITTEN_BY_KUBELET: [&str; 3] = ["secret", "configMap", "projected"];

pub struct SidecarMounts<'a> {
    pod: Pod<'a>,
    driver: Container<'a>,
    socket: &'a Socket<'a>,
    /// Those of the driver's that we get.
    copied: Vec<&'a Value>,
    /// The files that we know we will read, each with its mount.
    files: Vec<(PathBuf, &'a Value)>,
}

impl<'a> SidecarMounts<'a> {
    /// Drops from `settings` the files that we cannot get and may not need.
    pub fn choose(
        pod: Pod<'a>,
        driver: Container<'a>,
        socket: &'a Socket<'a>,
        settings: &mut Settings,
    ) -> Result<Self, BadInput> {
        let mut mounts = Self {
            pod,
            driver,
            socket,
            copied: Vec::new(),
            files: Vec::new(),
        };
        let (family, all) = (settings.family, driver.mounts().iter());
        mounts.copied = (all.filter(|it| mounts.may_hold_config(it, family))).collect();
        let is_kept = |outcome: Result<(), BadInput>| match outcome {
            Err(cause) if family.needs_files() => Err(cause),
            outcome => Ok(outcome.is_ok()),
        };
        for config in std::mem::take(&mut settings.configs) {
            let outcome = match &config {
                Config::File(path) => mounts.add(path),
                Config::Variable { variable, .. } => mounts.has_all(variable),
            };
            if is_kept(outcome)? {
                settings.configs.push(config);
            }
        }
        let value = |name| driver.expand(&format!("$({name})")).unwrap_or_default();
        let configs = PROVIDERS.iter().filter_map(|it| it.driver_config.as_ref());
        let variables = configs
            .flat_map(|it| it.file_variables)
            .chain(&["SSL_CERT_FILE"]);
        for path in variables.copied().map(value).filter(|it| !it.is_empty()) {
            let outcome = mounts.add(Path::new(&path));
            if path != PUBLIC_ROOTS {
                is_kept(outcome)?;
            }
        }
        for directory in value("SSL_CERT_DIR").split(':') {
            // It is a search path, so some of it may be in no container.
            let _ = mounts.add(Path::new(directory));
        }
        Ok(mounts)
    }

    /// Makes the driver's file at `path` ours too.
    pub fn add(&mut self, path: &Path) -> Result<(), BadInput> {
        let is_plain = !path.components().any(|it| it == Component::ParentDir);
        let Some((mount, _)) = self.driver.holder(path).filter(|_| is_plain) else {
            return Err(self.driver.error(InContainer::FileNotShared(path.into())));
        };
        let is_sockets_own = Path::new(text(&mount["mountPath"])) == self.socket_directory()
            && mount["name"] == self.socket.mount["name"]
            && mount["subPath"] == self.socket.mount["subPath"];
        if self.covers_socket(mount) && !is_sockets_own {
            return Err(self.driver.error(InContainer::FileUnderSocket(path.into())));
        }
        if !is_sockets_own && !self.copied.contains(&mount) {
            self.copied.push(mount);
        }
        self.files.push((path.to_owned(), mount));
        Ok(())
    }

    /// If a file's path is in a variable that we cannot read, we can be sure of having the file only
    /// if we have all of the driver's mounts.
    fn has_all(&self, name: &str) -> Result<(), BadInput> {
        let is_ours = |it| self.copied.contains(&it) || it["name"] == self.socket.mount["name"];
        match self.driver.mounts().iter().all(is_ours) {
            true => Ok(()),
            false => Err(self.driver.error(InContainer::FileInVariable(name.into()))),
        }
    }

    /// Refuses what the user of `context` surely cannot read, and notes what it may not.
    pub fn check_readable(&self, context: &Value, family: Family) -> Result<Vec<String>, BadInput> {
        let is_as_driver = |field| context[field] == *self.pod.security(self.driver, field);
        let user = &context["runAsUser"];
        if *user == 0 || ["runAsUser", "runAsGroup"].into_iter().all(is_as_driver) {
            return Ok(Vec::new());
        }
        let has_group = !self.pod.0["securityContext"]["fsGroup"].is_null();
        let mut notes = Vec::new();
        for (path, mount) in self.files.iter().filter(|_| family != Family::Other) {
            let (shown, volume) = (path.display(), self.pod.volume(mount));
            let source = WRITTEN_BY_KUBELET.iter().find_map(|it| volume?.get(it));
            let is_private = source.map(|it| !has_group && has_private_mode(it));
            match is_private {
                Some(false) => {}
                Some(true) if family.needs_files() => return Err(BadInput::FilePrivate(path.clone())),
                _ => notes.push(format!(
                    "the sidecar runs as the attacher's user, not the driver's; see that it may read {shown}"
                )),
            }
        }
        Ok(notes)
    }

    pub fn into_json(self) -> Result<Value, BadInput> {
        let mut mounts = vec![socket_mount(self.socket, self.socket_directory())?];
        for mount in self.copied {
            let mut mount = mount.clone();
            mount["readOnly"] = true.into();
            // Only a privileged container may have Bidirectional propagation.
            if mount["mountPropagation"] == "Bidirectional" {
                mount["mountPropagation"] = "HostToContainer".into();
            }
            mounts.push(mount);
        }
        Ok(mounts.into())
    }

    fn socket_directory(&self) -> &Path {
        Path::new(text(&self.socket.mount["mountPath"]))
    }

    fn covers_socket(&self, mount: &Value) -> bool {
        self.socket.path.starts_with(text(&mount["mountPath"]))
    }

    fn may_hold_config(&self, mount: &Value, family: Family) -> bool {
        // An emptyDir is where an init container or a token minter leaves credentials.
        const SOURCES: [&str; 3] = ["downwardAPI", "csi", "emptyDir"];
        const HOST_CONFIG: [&str; 4] =
            ["/etc", "/usr/share", "/usr/local/share", "/var/lib/waagent"];
        const HOST_RUNTIME: [&str; 6] = [
            "/dev",
            "/proc",
            "/sys",
            "/run",
            "/var/run",
            "/var/lib/kubelet",
        ];
        let Some(volume) = self.pod.volume(mount) else {
            return false;
        };
        let host_path = Path::new(text(&volume["hostPath"]["path"]));
        let is_below = |roots: &[&str]| roots.iter().any(|it| host_path.starts_with(it));
        let mut sources = WRITTEN_BY_KUBELET.iter().chain(&SOURCES);
        // cloud.conf, which we cannot see, may name a CA bundle or a clouds.yaml on any mount.
        let may_be_named = family.config().is_some_and(|it| it.names_other_files)
            && host_path != Path::new("/")
            && !is_below(&HOST_RUNTIME);
        (sources.any(|it| volume.get(it).is_some()) || is_below(&HOST_CONFIG) || may_be_named)
            && mount["name"] != self.socket.mount["name"]
            && mount["mountPropagation"] != "Bidirectional"
            && !self.covers_socket(mount)
    }
}

/// Whether a volume's source has a file that others may not read.
fn has_private_mode(source: &Value) -> bool {
    let projected = list(&source["sources"]).iter().filter_map(Value::as_object);
    let parts = projected.flat_map(|it| it.values()).chain([source]);
    let items = parts.flat_map(|it| list(&it["items"]));
    let mut modes = items.map(|it| &it["mode"]).chain([&source["defaultMode"]]);
    modes.any(|it| it.as_u64().is_some_and(|mode| mode & 0o004 == 0))
}
