//! Reading a pod's spec: its containers, their flags, and the sockets that those name.

use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::SOCKET;
use super::refusal::{BadInput, InContainer};
use crate::proxy::Address;

/// What the Kubernetes sidecars use when they have no `--csi-address`.
const DEFAULT_ADDRESS: &str = "/run/csi/socket";
pub const CSI_ADDRESS: &str = "csi-address";
/// Longer than any path. Without a limit, variables that each double the last would fill the memory.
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
    fn listed(self, field: &str) -> impl Iterator<Item = Container<'a>> + use<'a> {
        list(&self.0[field]).iter().map(Container)
    }

    pub fn all_containers(self) -> impl Iterator<Item = Container<'a>> {
        self.listed("containers")
            .chain(self.listed("initContainers"))
    }

    /// The containers that keep running, which includes init containers that are native sidecars.
    pub fn containers(self) -> impl Iterator<Item = Container<'a>> {
        let init = self.listed("initContainers");
        let sidecars = init.filter(|it| it.0["restartPolicy"] == "Always");
        self.listed("containers").chain(sidecars)
    }

    /// The one container that `matches`. `what` names it in the error if there are two.
    pub fn only(
        self,
        what: &'static str,
        matches: impl Fn(Container) -> bool,
    ) -> Result<Option<Container<'a>>, BadInput> {
        let mut found = self.containers().filter(|it| matches(*it));
        match (found.next(), found.next()) {
            (Some(one), Some(other)) => Err(BadInput::Ambiguous(one.name(), other.name(), what)),
            (one, _) => Ok(one),
        }
    }

    /// The container that serves `socket`.
    pub fn driver(self, socket: &Socket) -> Result<Container<'a>, BadInput> {
        let volume = &socket.mount["name"];
        let is_candidate = |it: Container| {
            let is_named = |part: &&str| it.name().contains(part) || it.image().contains(part);
            it.mounts().iter().any(|it| it["name"] == *volume)
                && !USUAL_SIDECARS.iter().any(is_named)
        };
        let is_endpoint =
            |it: &str| it == "CSI_ENDPOINT" || it.trim_start_matches('-').starts_with("endpoint");
        let has_endpoint = |it: Container| it.words_and_env("name").any(is_endpoint);
        let driver = match self.only("the driver", |it| is_candidate(it) && has_endpoint(it))? {
            None => self.only("the driver", is_candidate)?,
            found => found,
        };
        driver.ok_or_else(|| BadInput::NoDriverContainer(text(volume).to_owned()))
    }

    pub fn volume(self, mount: &Value) -> Option<&'a Value> {
        self.volumes().iter().find(|it| it["name"] == mount["name"])
    }

    pub fn volumes(self) -> &'a [Value] {
        list(&self.0["volumes"])
    }

    /// A field of a container's `securityContext`, or else of the pod's.
    pub fn security(self, container: Container<'a>, field: &str) -> &'a Value {
        match &container.0["securityContext"][field] {
            Value::Null => &self.0["securityContext"][field],
            own => own,
        }
    }

    pub fn service_account(self) -> Option<&'a str> {
        let names = ["serviceAccountName", "serviceAccount"].map(|it| text(&self.0[it]));
        names.into_iter().find(|it| !it.is_empty())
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
        let selector = &self.0["nodeSelector"];
        self.0["os"]["name"] == "windows"
            || LABELS.iter().any(|it| selector[it] == "windows")
            || self.0["securityContext"]["windowsOptions"]["hostProcess"] == true
            || (!terms.is_empty() && terms.iter().all(selects_windows))
    }
}

impl<'a> Container<'a> {
    pub fn name(self) -> String {
        text(&self.0["name"]).to_owned()
    }

    pub fn error(self, problem: InContainer) -> BadInput {
        BadInput::Container(self.name(), problem)
    }

    /// The image's name and tag, without its registry and path.
    pub fn image(self) -> &'a str {
        let image = text(&self.0["image"]);
        image.rsplit_once('/').map_or(image, |(_, name)| name)
    }

    pub fn mounts(self) -> &'a [Value] {
        list(&self.0["volumeMounts"])
    }

    /// Whether its command line or its variables hold `part` anywhere.
    pub fn mentions(self, part: &str) -> bool {
        self.words_and_env("value").any(|it| it.contains(part))
    }

    /// The words of its command line, and then `field` of each of its variables.
    fn words_and_env(self, field: &'a str) -> impl Iterator<Item = &'a str> {
        let env = list(&self.0["env"]).iter().map(move |it| text(&it[field]));
        self.words().map(|it| it.value).chain(env)
    }

    /// Each word of its command line, as if it were the value of the flag before it.
    fn words(self) -> impl Iterator<Item = Flag<'a>> {
        let words_of = move |field: Field| {
            let words = list(&self.0[field.key()]).iter().map(text).enumerate();
            words.map(move |(index, value)| Flag {
                field,
                index,
                prefix: "",
                value,
            })
        };
        words_of(Field::Command).chain(words_of(Field::Args))
    }

    /// The last use of a flag, which is the one that counts.
    pub fn flag(self, flag: &'static str) -> Result<Option<Flag<'a>>, BadInput> {
        Ok(self.flags(flag)?.pop())
    }

    /// Every use of a flag, as Go reads them: one dash or two, and `=` or the next word.
    pub fn flags(self, flag: &'static str) -> Result<Vec<Flag<'a>>, BadInput> {
        let (mut found, mut words) = (Vec::new(), self.words());
        while let Some(mut current) = words.next() {
            let word = current.value;
            let name = word.strip_prefix("--").or_else(|| word.strip_prefix('-'));
            match name.and_then(|it| it.strip_prefix(flag)) {
                Some("") => found.push(words.next().ok_or(self.error(InContainer::NoValue(flag)))?),
                Some(rest) if rest.starts_with('=') => {
                    (current.prefix, current.value) = word.split_at(word.len() - rest.len() + 1);
                    found.push(current);
                }
                None if word.contains(char::is_whitespace)
                    && word.contains(&format!("-{flag}")) =>
                {
                    return Err(self.error(InContainer::InScript(flag)));
                }
                _ => {}
            }
        }
        Ok(found)
    }

    /// `word` with the values of its variables filled in.
    pub fn expand(self, word: &str) -> Result<String, BadInput> {
        let container = self.name();
        let mut known = HashMap::<_, Option<String>>::new();
        for variable in list(&self.0["env"]) {
            let value = expand(text(&variable["value"]), |name| known.get(name).cloned()?).ok();
            let value = value.filter(|_| variable["valueFrom"].is_null());
            known.insert(text(&variable["name"]), value);
        }
        expand(word, |name| known.get(name).cloned()?).map_err(|variable| {
            BadInput::UnknownVariable {
                container,
                variable,
            }
        })
    }

    /// The path that an address such as `unix://$(DIR)/csi.sock` comes to.
    pub fn path(self, address: &str) -> Result<PathBuf, BadInput> {
        let address = self.expand(address)?;
        let is_plain = |path: &Path| {
            path.is_absolute()
                && path.file_name().is_some()
                && !path.components().any(|it| it == Component::ParentDir)
        };
        match address.parse::<Address>() {
            Ok(it) if is_plain(it.path()) => Ok(it.path().components().collect()),
            _ => Err(self.error(InContainer::NotASocket(address))),
        }
    }

    /// The socket that its `--csi-address` names.
    pub fn socket(self) -> Result<Socket<'a>, BadInput> {
        let flag = self.flag(CSI_ADDRESS)?;
        self.locate(self.path(flag.map_or(DEFAULT_ADDRESS, |it| it.value))?)
    }

    /// The innermost mount that holds `path`, and the path below it.
    pub fn holder(self, path: &Path) -> Option<(&'a Value, PathBuf)> {
        let holders = self.mounts().iter().filter_map(|mount| {
            let relative = path.strip_prefix(mount["mountPath"].as_str()?).ok()?;
            Some((mount, relative.to_owned()))
        });
        holders.min_by_key(|(_, relative)| relative.components().count())
    }

    pub fn locate(self, path: PathBuf) -> Result<Socket<'a>, BadInput> {
        match self.holder(&path) {
            // A mount of the socket alone has no room for ours beside it.
            Some((mount, relative)) if relative.file_name().is_some() => Ok(Socket {
                path,
                mount,
                relative,
            }),
            _ => Err(self.error(InContainer::NotShared(path))),
        }
    }
}

/// The path of our socket, which is beside the driver's.
pub fn sidecar_socket(driver: &Path) -> Result<String, BadInput> {
    if driver.ends_with(SOCKET) {
        return Err(BadInput::AddedByHand);
    }
    let ours = driver.with_file_name(SOCKET).display().to_string();
    match ours.parse::<Address>() {
        Ok(_) => Ok(ours),
        Err(_) => Err(BadInput::TooLong(ours)),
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
