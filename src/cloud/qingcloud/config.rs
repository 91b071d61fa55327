//! The driver's config.yaml, read as its Go SDK reads it: keys are case-sensitive, unknown ones are
//! ignored, the last of two counts, and an empty value does not bring the default back.

use std::collections::BTreeMap;
use std::env;
use std::num::NonZeroU16;
use std::path::{Path, PathBuf};

use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};
use url::{Host, Url};

use crate::cloud::Result;
use crate::cloud::rest::{bad_file, misconfigured, read_file};
use crate::cloud::yaml::first_document;

const DRIVERS_FILE: &str = "/etc/config/config.yaml";
const USERS_FILE: &str = "~/.qingcloud/config.yaml";

/// Not `Debug`: it holds the key.
pub struct Config {
    pub key_id: String,
    pub secret: String,
    pub zone: String,
    pub endpoint: Url,
}

impl Config {
    /// Later files override earlier ones. With none, the usual places are tried.
    pub fn load(files: &[PathBuf]) -> Result<Self> {
        let mut paths: Vec<_> = files.iter().map(|it| expand_home(it)).collect();
        if paths.is_empty() {
            let usual = [DRIVERS_FILE, USERS_FILE].map(|it| expand_home(Path::new(it)));
            paths.extend(usual.into_iter().find(|it| it.exists()));
        }
        let Some(last) = paths.last() else {
            return Err(misconfigured(format!(
                "there is no {DRIVERS_FILE} and no {USERS_FILE}; name the driver's file with \
                 --cloud-config"
            )));
        };
        let parse =
            |path: &PathBuf| Values::parse(&read_file(path)?).map_err(|it| bad_file(path, it));
        let files: Vec<_> = paths.iter().map(parse).collect::<Result<_, _>>()?;
        Self::resolve(&files).map_err(|cause| bad_file(last, cause))
    }

    pub fn resolve(files: &[Values]) -> Result<Self, String> {
        let get = |key: Key| files.iter().rev().find_map(|it| key(it).0.as_deref());
        let required = |key: Key, name: &str| match get(key) {
            None => Err(format!("`{name}` is missing (keys are in lower case)")),
            Some(text) if text.trim().is_empty() => Err(format!("`{name}` is empty")),
            Some(text) => Ok(text),
        };
        let key_id = required(|it| &it.qy_access_key_id, "qy_access_key_id")?;
        let secret = required(|it| &it.qy_secret_access_key, "qy_secret_access_key")?;
        // The driver trims the values that it sends. It only signs with the secret, and leaves that
        // whole.
        Ok(Self {
            key_id: key_id.trim().to_owned(),
            secret: secret.to_owned(),
            zone: required(|it| &it.zone, "zone")?.trim().to_owned(),
            endpoint: endpoint(
                get(|it| &it.protocol).unwrap_or("https"),
                get(|it| &it.host).unwrap_or("api.qingcloud.com"),
                get(|it| &it.port).unwrap_or("443"),
                get(|it| &it.uri).unwrap_or("/iaas"),
            )?,
        })
    }
}

fn expand_home(path: &Path) -> PathBuf {
    match (path.strip_prefix("~"), env::var_os("HOME")) {
        (Ok(rest), Some(home)) => Path::new(&home).join(rest),
        _ => path.to_owned(),
    }
}

type Key = fn(&Values) -> &Value;

/// What one file sets.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Values {
    qy_access_key_id: Value,
    qy_secret_access_key: Value,
    zone: Value,
    protocol: Value,
    host: Value,
    port: Value,
    uri: Value,
}

/// `None` if the key is absent, and empty if it has no value.
#[derive(Default)]
struct Value(Option<String>);

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = Option::<String>::deserialize(deserializer)?;
        Ok(Self(Some(text.unwrap_or_default())))
    }
}

impl Values {
    /// The parser's own messages can quote the file, so only the line is taken from them.
    pub fn parse(text: &str) -> Result<Self, String> {
        first_document::<Self>(text).map_err(|error| {
            let cause = if first_document::<Option<IgnoredAny>>(text).is_err() {
                "this is not valid YAML"
            } else if first_document::<BTreeMap<String, IgnoredAny>>(text).is_err() {
                "expected lines of the form `key: value`"
            } else {
                "expected a single value, not a list or a map"
            };
            match error.location() {
                Some(place) => format!("line {}: {cause}", place.line()),
                None => cause.to_owned(),
            }
        })
    }
}

fn endpoint(protocol: &str, host: &str, port: &str, uri: &str) -> Result<Url, &'static str> {
    const BAD_HOST: &str = "`host` must be a name or an address, with no scheme, port or path";
    if !matches!(&*protocol.to_ascii_lowercase(), "http" | "https") {
        return Err("`protocol` must be http or https");
    }
    let port: NonZeroU16 = (port.parse()).map_err(|_| "`port` must be a number from 1 to 65535")?;
    let host = Host::parse(host).map_err(|_| BAD_HOST)?;
    let mut url = Url::parse(&format!("{protocol}://{host}:{port}")).map_err(|_| BAD_HOST)?;

    let mut path = uri.to_owned();
    while path.contains("//") {
        path = path.replace("//", "/");
    }
    url.set_path(&path);
    // The path is signed, so it must reach the server as it is written.
    if url.path() != path || path.contains('%') {
        return Err("`uri` must be a plain path, such as /iaas");
    }
    Ok(url)
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEYS: &str = "qy_access_key_id: ID\nqy_secret_access_key: SECRET\nzone: pek3\n";

    fn resolve(more: &str) -> Result<Config, String> {
        Config::resolve(&[Values::parse(&format!("{KEYS}{more}"))?])
    }

    #[test]
    fn the_endpoint_is_put_together_as_the_driver_does_it() {
        for (lines, expected) in [
            ("", "https://api.qingcloud.com/iaas"),
            ("Host: ignored.example", "https://api.qingcloud.com/iaas"),
            ("protocol: HTTP", "http://api.qingcloud.com:443/iaas"),
            (
                "host: '[::1]'\nport: 7777\nuri: //iaas//",
                "https://[::1]:7777/iaas/",
            ),
            (
                "host: a.example\n---\nhost: b.example",
                "https://a.example/iaas",
            ),
        ] {
            assert_eq!(
                resolve(lines).unwrap().endpoint.as_str(),
                expected,
                "{lines}"
            );
        }
    }

    #[test]
    fn an_empty_host_does_not_become_the_public_cloud() {
        for line in ["host:", "host: ''", "host: null"] {
            assert!(
                resolve(line).is_err_and(|it| it.contains("`host`")),
                "{line}"
            );
        }
    }

    #[test]
    fn a_secret_that_looks_like_a_number_keeps_its_spelling() {
        for secret in ["0012345", "1e5", "0x1F", "true"] {
            let config = resolve(&format!("qy_secret_access_key: {secret}")).unwrap();
            assert_eq!(config.secret, secret);
        }
    }
}
