//! The driver's `cloud.conf`, and the address of the API. Nothing here uses the network.

use std::env;
use std::path::{Path, PathBuf};

use url::Url;

use super::ids;
use crate::cloud::Result;
use crate::cloud::gcfg;
use crate::cloud::rest::{bad_file, http_url, misconfigured, read_file};

const ENDPOINT_VARIABLE: &str = "CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE";
const DEFAULT_ENDPOINT: &str = "https://compute.googleapis.com";

/// Not `Debug`: the token's body may be secret.
#[derive(Default)]
pub struct Config {
    pub project: Option<String>,
    pub region: Option<String>,
    /// Where the machine's own token is exchanged for the one that Compute gets.
    pub token_url: Option<Url>,
    pub token_body: String,
}

impl Config {
    pub fn read(paths: &[PathBuf]) -> Result<Self> {
        let mut config = Self::default();
        for path in paths {
            config.overlay(path, &read_file(path)?)?;
        }
        Ok(config)
    }

    /// As in the driver, an empty value is as good as none, and unknown names are passed over.
    pub fn overlay(&mut self, path: &Path, text: &str) -> Result<()> {
        let file = gcfg::Config::parse(text).map_err(|it| bad_file(path, it))?;
        let Some((_, global)) = file.sections("global").find(|(sub, _)| sub.is_empty()) else {
            return Ok(());
        };
        let value = |name| match global.text(name) {
            Ok(text) => Ok(text.filter(|it| !it.is_empty())),
            Err(error) => Err(bad_file(path, error)),
        };
        if let Some(project) = value("project-id")? {
            if !ids::is_project(project) {
                return Err(bad_file(path, "project-id is not a project's ID or number"));
            }
            self.project = Some(project.to_owned());
        }
        if let Some(zone) = value("zone")? {
            let region = ids::region_of(zone)
                .ok_or_else(|| bad_file(path, "zone is not a zone's name, such as us-east1-b"))?;
            self.region = Some(region.to_owned());
        }
        match value("token-url")? {
            None => {}
            Some("nil") => self.token_url = None,
            Some(url) => {
                let bad = || bad_file(path, "token-url is not an HTTP or HTTPS URL");
                self.token_url = Some(http_url(url).ok_or_else(bad)?);
            }
        }
        if let Some(body) = value("token-body")? {
            body.clone_into(&mut self.token_body);
        }
        Ok(())
    }
}

/// What comes before `/projects/`.
pub fn endpoint() -> Result<String> {
    let given = env::var_os(ENDPOINT_VARIABLE).filter(|it| !it.is_empty());
    let given = given.unwrap_or_else(|| DEFAULT_ENDPOINT.into());
    (given.to_str().and_then(base_url))
        .ok_or_else(|| misconfigured(format!("{ENDPOINT_VARIABLE} is not an HTTP or HTTPS URL")))
}

/// gcloud's form has the API's path in it, and that of the driver's `--compute-endpoint` has none.
fn base_url(text: &str) -> Option<String> {
    let mut url = http_url(text).filter(|it| it.query().is_none() && it.fragment().is_none())?;
    if url.path() == "/" {
        url.set_path("compute/v1");
    }
    Some(url.as_str().trim_end_matches('/').to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_endpoint_may_come_with_or_without_its_path() {
        for (given, expected) in [
            ("https://c.example", Some("https://c.example/compute/v1")),
            ("https://c.example/", Some("https://c.example/compute/v1")),
            ("http://c:8/compute/beta/", Some("http://c:8/compute/beta")),
            ("c.example:443", None),
            ("https://c.example/?key=1", None),
        ] {
            assert_eq!(base_url(given).as_deref(), expected);
        }
    }
}
