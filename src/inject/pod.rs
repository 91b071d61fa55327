//! Reading a pod's spec: its containers, their flags, and the sockets that those name.

use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::SOCKET;
use super::refusal::Cause;
use crate::proxy::Address;

/// What the Kubernetes sidecars use when they have no `--csi-address`.
const DEFAULT_ADDRESS: &str = "/run/csi/socket";
pub const CSI_ADDRESS: &str = "csi-address";
/// More than any socket's path, so variables that double each other end early.
const MAX_EXPANSION: usize = 4096;

/// Parts of the names and images of containers that use a driver's socket but do not serve it.
const USUAL_SIDECARS: [&str; 10] = [
    "attacher",
    "csi-provisioner",
    "external-provisioner",
    "resizer",
    "snapshotter",
    "snapshot-metadata",
    "liveness",
    "registrar",
    "health-monitor",
    "csi-addons",
];

/// Anything but a list counts as empty.
pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Anything but a string counts as empty.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

#[derive(Clone, Copy)]
pub struct Pod<'a>(pub &'a Value);

#[derive(Clone, Copy)]
pub struct Container<'a>(pub &'a Value);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Field {
    Command,
    Args,
}

impl Field {
    pub fn key(self) -> &'static str {
        match self {
            Self::Command => "command",
            Self::Args => "args",
        }
    }
}

/// The word of a command line that holds a flag's value.
pub struct Flag<'a> {
    pub field: Field,
    pub index: usize,
    /// `--flag=`, or nothing if the flag is the word before.
    pub prefix: &'a str,
    pub value: &'a str,
}

/// A socket, as one container sees it.
pub struct Socket<'a> {
    pub path: PathBuf,
    pub mount: &'a Value,
    /// Its path below the mount.
    pub relative: PathBuf,
}

impl<'a> Pod<'a> {
    /// Init containers too, since those can be sidecars.
    pub fn all_containers(self) -> impl Iterator<Item = Container<'a>> {
        list(&self.0["containers"])
            .iter()
            .chain(list(&self.0["initContainers"]))
            .map(Container)
    }

    pub fn containers(self) -> impl Iterator<Item = Container<'a>> {
        let sidecars = list(&self.0["initContainers"])
            .iter()
            .filter(|it| it["restartPolicy"] == "Always");
        list(&self.0["containers"])
            .iter()
            .chain(sidecars)
            .map(Container)
    }

    pub fn only(
        self,
        what: &'static str,
        matches: impl Fn(Container) -> bool,
    ) -> Result<Option<Container<'a>>, Cause> {
        let mut found = self.containers().filter(|it| matches(*it));
        match (found.next(), found.next()) {
            (Some(one), Some(other)) => Err(Cause::Ambiguous(one.name(), other.name(), what)),
            (one, _) => Ok(one),
        }
    }

    /// The container that serves `socket`.
    pub fn driver(self, socket: &Socket) -> Result<Container<'a>, Cause> {
        let volume = &socket.mount["name"];
        let is_candidate = |it: Container| {
            it.mounts().iter().any(|it| it["name"] == *volume)
                && !USUAL_SIDECARS
                    .iter()
                    .any(|part| it.name().contains(part) || it.image().contains(part))
        };
        let has_endpoint = |it: Container| {
            let mut names = it
                .words()
                .map(|it| it.2)
                .chain(list(&it.0["env"]).iter().map(|it| text(&it["name"])));
            names.any(|it| {
                it == "CSI_ENDPOINT" || it.trim_start_matches('-').starts_with("endpoint")
            })
        };
        let driver = match self.only("the driver", |it| is_candidate(it) && has_endpoint(it))? {
            None => self.only("the driver", is_candidate)?,
            found => found,
        };
        driver.ok_or_else(|| Cause::NoDriverContainer(text(volume).to_owned()))
    }

    pub fn volume(self, mount: &Value) -> Option<&'a Value> {
        list(&self.0["volumes"])
            .iter()
            .find(|it| it["name"] == mount["name"])
    }

    /// A field of a container's `securityContext`, or else of the pod's.
    pub fn security(self, container: Container<'a>, field: &str) -> &'a Value {
        match &container.0["securityContext"][field] {
            Value::Null => &self.0["securityContext"][field],
            own => own,
        }
    }

    pub fn service_account(self) -> Option<&'a str> {
        ["serviceAccountName", "serviceAccount"]
            .map(|it| text(&self.0[it]))
            .into_iter()
            .find(|it| !it.is_empty())
    }

    pub fn is_windows(self) -> bool {
        const LABELS: [&str; 2] = ["kubernetes.io/os", "beta.kubernetes.io/os"];
        let selects_windows = |term: &Value| {
            list(&term["matchExpressions"]).iter().any(|it| {
                LABELS.contains(&text(&it["key"]))
                    && it["operator"] == "In"
                    && *list(&it["values"]) == ["windows"]
            })
        };
        let required =
            &self.0["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
        let terms = list(&required["nodeSelectorTerms"]);
        self.0["os"]["name"] == "windows"
            || LABELS
                .iter()
                .any(|it| self.0["nodeSelector"][it] == "windows")
            || self.0["securityContext"]["windowsOptions"]["hostProcess"] == true
            || (!terms.is_empty() && terms.iter().all(selects_windows))
    }
}

impl<'a> Container<'a> {
    pub fn name(self) -> String {
        text(&self.0["name"]).to_owned()
    }

    /// Without its registry and path.
    pub fn image(self) -> &'a str {
        text(&self.0["image"])
            .rsplit('/')
            .next()
            .unwrap_or_default()
    }

    pub fn mounts(self) -> &'a [Value] {
        list(&self.0["volumeMounts"])
    }

    /// Whether its command line or its variables hold `part` anywhere.
    pub fn mentions(self, part: &str) -> bool {
        let values = list(&self.0["env"]).iter().map(|it| text(&it["value"]));
        self.words()
            .map(|it| it.2)
            .chain(values)
            .any(|it| it.contains(part))
    }

    fn words(self) -> impl Iterator<Item = (Field, usize, &'a str)> {
        [Field::Command, Field::Args]
            .into_iter()
            .flat_map(move |field| {
                let words = list(&self.0[field.key()]).iter().enumerate();
                words.map(move |(index, word)| (field, index, text(word)))
            })
    }

    /// The last use of a flag, which is the one that counts.
    pub fn flag(self, flag: &'static str) -> Result<Option<Flag<'a>>, Cause> {
        Ok(self.flags(flag)?.pop())
    }

    /// Every use of a flag, as Go reads them: one dash or two, and `=` or the next word.
    pub fn flags(self, flag: &'static str) -> Result<Vec<Flag<'a>>, Cause> {
        let container = self.name();
        let (mut found, mut words) = (Vec::new(), self.words());
        while let Some((field, index, word)) = words.next() {
            let name = word.strip_prefix("--").or_else(|| word.strip_prefix('-'));
            match name.and_then(|it| it.strip_prefix(flag)) {
                Some("") => {
                    let Some((field, index, value)) = words.next() else {
                        return Err(Cause::NoValue { container, flag });
                    };
                    found.push(Flag {
                        field,
                        index,
                        prefix: "",
                        value,
                    });
                }
                Some(rest) if rest.starts_with('=') => {
                    let (prefix, value) = word.split_at(word.len() - rest.len() + 1);
                    found.push(Flag {
                        field,
                        index,
                        prefix,
                        value,
                    });
                }
                None if word.contains(char::is_whitespace)
                    && word.contains(&format!("-{flag}")) =>
                {
                    return Err(Cause::InScript { container, flag });
                }
                _ => {}
            }
        }
        Ok(found)
    }

    /// `word` with the values of its variables filled in.
    pub fn expand(self, word: &str) -> Result<String, Cause> {
        let container = self.name();
        let mut known = HashMap::<_, Option<String>>::new();
        for variable in list(&self.0["env"]) {
            let literal = variable["valueFrom"]
                .is_null()
                .then(|| text(&variable["value"]));
            let value = literal.and_then(|it| expand(it, |name| known.get(name).cloned()?).ok());
            known.insert(text(&variable["name"]), value);
        }
        expand(word, |name| known.get(name).cloned()?).map_err(|variable| Cause::UnknownVariable {
            container,
            variable,
        })
    }

    /// The path that an address such as `unix://$(DIR)/csi.sock` comes to.
    pub fn path(self, address: &str) -> Result<PathBuf, Cause> {
        let (container, address) = (self.name(), self.expand(address)?);
        let is_plain = |path: &Path| {
            path.is_absolute()
                && path.file_name().is_some()
                && !path.components().any(|it| it == Component::ParentDir)
        };
        match address.parse::<Address>() {
            Ok(it) if is_plain(it.path()) => Ok(it.path().components().collect()),
            _ => Err(Cause::NotASocket { container, address }),
        }
    }

    /// The socket that its `--csi-address` names.
    pub fn socket(self) -> Result<Socket<'a>, Cause> {
        let path = self.path(
            self.flag(CSI_ADDRESS)?
                .map_or(DEFAULT_ADDRESS, |it| it.value),
        )?;
        self.locate(path)
    }

    /// The innermost mount that holds `path`, and the path below it.
    pub fn holder(self, path: &Path) -> Option<(&'a Value, PathBuf)> {
        let holders = self.mounts().iter().filter_map(|mount| {
            let relative = path.strip_prefix(mount["mountPath"].as_str()?).ok()?;
            Some((mount, relative.to_owned()))
        });
        holders.min_by_key(|(_, relative)| relative.components().count())
    }

    pub fn locate(self, path: PathBuf) -> Result<Socket<'a>, Cause> {
        match self.holder(&path) {
            // A mount of the socket alone has no room for ours beside it.
            Some((mount, relative)) if relative.file_name().is_some() => Ok(Socket {
                path,
                mount,
                relative,
            }),
            _ => Err(Cause::NotShared {
                container: self.name(),
                path: path.display().to_string(),
            }),
        }
    }
}

/// Our socket, beside the driver's.
pub fn sidecar_socket(driver: &Path) -> Result<String, Cause> {
    if driver.ends_with(SOCKET) {
        return Err(Cause::AddedByHand);
    }
    let ours = driver.with_file_name(SOCKET).display().to_string();
    match ours.parse::<Address>() {
        Ok(_) => Ok(ours),
        Err(_) => Err(Cause::TooLong(ours)),
    }
}

/// Replaces each `$(NAME)`, or returns the first name that has no known value.
pub fn expand(mut text: &str, value_of: impl Fn(&str) -> Option<String>) -> Result<String, String> {
    let mut expanded = String::new();
    while let Some((before, rest)) = text.split_once("$(")
        && let Some((name, after)) = rest.split_once(')')
    {
        expanded += before;
        expanded += &value_of(name)
            .filter(|it| expanded.len() + it.len() <= MAX_EXPANSION)
            .ok_or(name)?;
        text = after;
    }
    Ok(expanded + text)
}
