//! `clouds.yaml` and `secure.yaml`, found as OpenStack's own clients find them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::options::Options;
use crate::cloud::rest::{bad_file, misconfigured, read_file};
use crate::cloud::{Result, variable};
use crate::safety::printable;

#[derive(Deserialize)]
struct File {
    #[serde(default)]
    clouds: BTreeMap<String, Options>,
}

/// The entry for `cloud`, or else for `OS_CLOUD`, or else the only one.
pub fn entry(path: Option<&Path>, cloud: Option<&str>) -> Result<Options> {
    let path = (path.map(Path::to_owned)).or_else(|| find("OS_CLIENT_CONFIG_FILE", "clouds"));
    let nowhere = "there is no clouds.yaml here, in ~/.config/openstack or in /etc/openstack";
    let path = path.ok_or_else(|| misconfigured(nowhere))?;
    let mut clouds = read(&path)?;
    let name = match cloud.map(str::to_owned).or_else(|| variable("OS_CLOUD")) {
        Some(name) => name,
        None if clouds.len() > 1 => {
            return Err(bad_file(&path, "it has several clouds: set OS_CLOUD"));
        }
        None => (clouds.keys().next().cloned())
            .ok_or_else(|| bad_file(&path, "it has nothing under clouds:"))?,
    };
    let missing = || bad_file(&path, format!("it has no cloud {}", printable(&name)));
    let entry = clouds.remove(&name).ok_or_else(missing)?;
    let secrets = match find("OS_CLIENT_SECURE_FILE", "secure") {
        Some(path) => read(&path)?.remove(&name),
        None => None,
    };
    Ok(secrets.unwrap_or_default().or(entry))
}

fn find(by_variable: &str, stem: &str) -> Option<PathBuf> {
    variable(by_variable).map(PathBuf::from).or_else(|| {
        let personal = (variable("XDG_CONFIG_HOME").map(PathBuf::from))
            .or_else(|| Some(Path::new(&variable("HOME")?).join(".config")))
            .map(|it| it.join("openstack"));
        [Some(".".into()), personal, Some("/etc/openstack".into())]
            .into_iter()
            .flatten()
            .flat_map(|directory| ["yaml", "yml"].map(|it| directory.join(format!("{stem}.{it}"))))
            .find(|it| it.is_file())
    })
}

fn read(path: &Path) -> Result<BTreeMap<String, Options>> {
    parse(path, &read_file(path)?)
}

pub fn parse(path: &Path, text: &str) -> Result<BTreeMap<String, Options>> {
    // The parser's own message quotes the file.
    let file: File = serde_saphyr::from_str(text).map_err(|error| {
        let line = error.location().map(|it| format!("line {}: ", it.line()));
        let cause = "it is not valid YAML, or not laid out as a clouds.yaml";
        bad_file(path, line.unwrap_or_default() + cause)
    })?;
    Ok(file.clouds)
}
