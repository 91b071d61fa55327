//! What `UNSPECIFIED` stands for, worked out as the driver does.

use std::env;

use futures::FutureExt;
use http::Method;
use serde::Deserialize;
use tokio::sync::OnceCell;

use super::api::{Api, Listed};
use super::config::Config;
use super::ids::{self, Resource, ResourceKind, UNSPECIFIED};
use super::search::Candidates;
use crate::cloud::Result;
use crate::cloud::rest::misconfigured;
use crate::safety::{CloudFault, VolumeId};

const METADATA_VARIABLE: &str = "GCE_METADATA_HOST";
const METADATA_HOST: &str = "metadata.google.internal";

/// Each comes from the configuration or else the metadata server, when a handle first needs it.
pub struct Defaults {
    project: OnceCell<String>,
    region: OnceCell<String>,
    zones: OnceCell<Vec<String>>,
}

#[derive(Deserialize)]
struct ZoneRecord {
    name: String,
}

impl Listed for ZoneRecord {
    const LIST: &str = "compute.zones.list";
    const LIST_KIND: &str = "compute#zoneList";
    const FIELDS: &str = "name";
}

impl Defaults {
    pub fn new(config: &Config) -> Self {
        Self {
            project: OnceCell::new_with(config.project.clone()),
            region: OnceCell::new_with(config.region.clone()),
            zones: OnceCell::new(),
        }
    }

    /// The disks that each handle may mean.
    pub async fn resolve(&self, api: &Api, handles: &[VolumeId]) -> Vec<Candidates> {
        // These futures are shared, so that a lookup which fails is not repeated for every handle.
        let project = self.project(api).boxed().shared();
        let region = self.region(api).boxed().shared();
        let zones = self.zones(api).boxed().shared();
        let mut resolved = Vec::new();
        for handle in handles {
            let candidates = async {
                let disk = Resource::of_handle(handle.as_str())
                    .ok_or_else(|| misconfigured("the handle is not a Persistent Disk's"))?;
                let project = match &*disk.collection.project {
                    UNSPECIFIED => project.clone().await?,
                    given => given,
                };
                Ok(match (&*disk.collection.location, disk.collection.kind) {
                    (UNSPECIFIED, ResourceKind::RegionalDisk) => {
                        vec![disk.moved(project, region.clone().await?)]
                    }
                    (UNSPECIFIED, _) => {
                        let zones = zones.clone().await?;
                        zones.iter().map(|it| disk.moved(project, it)).collect()
                    }
                    (given, _) => vec![disk.moved(project, given)],
                })
            };
            resolved.push(candidates.await);
        }
        resolved
    }

    async fn project(&self, api: &Api) -> Result<&str> {
        let parse: Parse = |it| ids::is_project(it).then_some(it);
        let ask = || metadata(api, "project/project-id", "project-id", parse);
        Ok(self.project.get_or_try_init(ask).await?)
    }

    async fn region(&self, api: &Api) -> Result<&str> {
        let parse: Parse = |it| ids::region_of(it.rsplit('/').next()?);
        let ask = || metadata(api, "instance/zone", "zone", parse);
        Ok(self.region.get_or_try_init(ask).await?)
    }

    async fn zones(&self, api: &Api) -> Result<&[String]> {
        let ask = || async {
            let path = format!("projects/{}/zones", self.project(api).await?);
            let filter = format!("region eq .*/{}", self.region(api).await?);
            let listing = api.list::<ZoneRecord>(&path, &filter).await?;
            let zones: Vec<_> = listing.items.into_iter().map(|it| it.name).collect();
            let is_sound = !zones.is_empty() && zones.iter().all(|it| ids::is_name(it));
            (listing.is_complete && is_sound)
                .then_some(zones)
                .ok_or_else(|| CloudFault::malformed(ZoneRecord::LIST))
        };
        Ok(self.zones.get_or_try_init(ask).await?)
    }
}

type Parse = fn(&str) -> Option<&str>;

/// Asks the metadata server. If that fails, the fault tells the user to configure `setting`
/// instead.
async fn metadata(api: &Api, path: &str, setting: &str, parse: Parse) -> Result<String> {
    let host = env::var(METADATA_VARIABLE).unwrap_or_else(|_| METADATA_HOST.to_owned());
    let url = format!("http://{host}/computeMetadata/v1/{path}");
    let request = (api.rest.request(Method::GET, url)).header("Metadata-Flavor", "Google");
    let reply = api
        .rest
        .send("the metadata server", request, None)
        .await
        .ok();
    let reply =
        reply.filter(|it| it.status.is_success() && it.headers.contains_key("metadata-flavor"));
    let value = reply.as_ref().and_then(|it| parse(it.text()?.trim()));
    value.map(str::to_owned).ok_or_else(|| {
        misconfigured(format!(
            "the handle says {UNSPECIFIED}, and the metadata server gave no {setting}: \
             set {setting} in --cloud-config"
        ))
    })
}
