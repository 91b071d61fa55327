//! Logging in, and finding Nova and Cinder in the catalog.

use std::collections::BTreeSet;
use std::time::Duration;

use http::{HeaderValue, Method, StatusCode};
use jiff::Timestamp;
use serde::Deserialize;
use url::Url;

use super::config::Profile;
use crate::cloud::Result;
use crate::cloud::rest::{Rest, misconfigured};
use crate::safety::{CloudFault, printable};

const LOG_IN: &str = "the login to Keystone";

#[derive(Clone, Copy)]
pub enum Service {
    Nova,
    Cinder,
}

impl Service {
    /// Nova detaches from a shelved server since 2.20, and reads this header since 2.27. Cinder
    /// has `/attachments` since 3.27.
    pub fn microversion(self) -> &'static str {
        match self {
            Self::Nova => "compute 2.27",
            Self::Cinder => "volume 3.27",
        }
    }

    /// Its types in the catalog, the best first.
    fn types(self) -> &'static [&'static str] {
        match self {
            Self::Nova => &["compute"],
            Self::Cinder => &["volumev3", "block-storage", "block-store", "volume"],
        }
    }

    /// The root of the API that we speak, unless `url` is that of another version.
    fn root(self, url: &str) -> Option<String> {
        let versions: &[_] = match self {
            Self::Nova => &["v2.1", "v2"],
            Self::Cinder => &["v3"],
        };
        let is_version = |segment: &&str| {
            (segment.strip_prefix('v')).is_some_and(|it| it.parse::<f32>().is_ok())
        };
        let url = Url::parse(url).ok()?;
        let root = url.as_str().trim_end_matches('/');
        match url.path_segments()?.rfind(is_version) {
            Some(version) => versions.contains(&version).then(|| root.to_owned()),
            None => Some(format!("{root}/{}", versions[0])),
        }
    }
}

pub struct Token {
    pub secret: HeaderValue,
    /// How long it lasts, by Keystone's own timestamps, so that it is right even if our clock is
    /// not.
    pub life: Duration,
    nova: String,
    cinder: String,
}

impl Token {
    pub fn url(&self, service: Service, path: &str) -> String {
        match service {
            Service::Nova => format!("{}/{path}", self.nova),
            Service::Cinder => format!("{}/{path}", self.cinder),
        }
    }
}

#[derive(Deserialize)]
struct TokenResponse {
    token: TokenBody,
}

#[derive(Deserialize)]
struct TokenBody {
    issued_at: Timestamp,
    expires_at: Timestamp,
    #[serde(default)]
    catalog: Vec<CatalogEntry>,
}

#[derive(Deserialize)]
struct CatalogEntry {
    r#type: String,
    endpoints: Vec<Endpoint>,
}

#[derive(Deserialize)]
struct Endpoint {
    interface: String,
    region: Option<String>,
    region_id: Option<String>,
    url: String,
}

pub async fn log_in(rest: &Rest, profile: &Profile) -> Result<Token> {
    let request = rest.request(Method::POST, &profile.tokens_url);
    let mut reply = (rest.send(LOG_IN, request.json(&profile.login), None)).await?;
    let TokenResponse { token: grant } = reply.success(|reply| {
        let mut fault = reply.fault();
        if reply.status == StatusCode::UNAUTHORIZED {
            fault.detail += "; check the credentials, their domain and their project";
        }
        fault
    })?;
    let malformed = || CloudFault::malformed(LOG_IN);
    let mut secret = (reply.headers.remove("x-subject-token")).ok_or_else(malformed)?;
    secret.set_sensitive(true);
    let life = grant.expires_at.duration_since(grant.issued_at);
    Ok(Token {
        secret,
        life: life.try_into().map_err(|_| malformed())?,
        nova: find(&grant.catalog, Service::Nova, profile)?,
        cinder: find(&grant.catalog, Service::Cinder, profile)?,
    })
}

fn find(catalog: &[CatalogEntry], service: Service, profile: &Profile) -> Result<String> {
    if catalog.is_empty() {
        return Err(misconfigured("the token has no catalog: set a project"));
    }
    let (region, interface) = (&profile.region, &profile.interface);
    for name in service.types() {
        let endpoints: Vec<_> = (catalog.iter().filter(|it| it.r#type == *name))
            .flat_map(|it| &it.endpoints)
            .filter(|it| it.interface == *interface)
            .filter(|it| region.is_none() || it.region == *region || it.region_id == *region)
            .collect();
        // We must not guess, since in the wrong region every machine would seem to be gone.
        let regions: BTreeSet<_> = endpoints.iter().map(|it| &it.region_id).collect();
        if regions.len() > 1 {
            return Err(misconfigured("the catalog has several regions: set one"));
        }
        if let Some(root) = endpoints.iter().find_map(|it| service.root(&it.url)) {
            return Ok(root);
        }
    }
    Err(misconfigured(format!(
        "the catalog has no {interface} {} endpoint in {}",
        service.types()[0],
        printable(region.as_deref().unwrap_or("any region"))
    )))
}

#[cfg(test)]
mod tests {
    use super::Service::{Cinder, Nova};

    #[test]
    fn an_endpoint_is_used_only_for_the_version_that_we_speak() {
        for (service, listed, root) in [
            (Nova, "https://h/v2.1/", Some("https://h/v2.1")),
            (Nova, "https://h/v2/abc", Some("https://h/v2/abc")),
            (Nova, "https://h:8774", Some("https://h:8774/v2.1")),
            (Cinder, "https://h/volume", Some("https://h/volume/v3")),
            (Cinder, "https://h/v3/abc", Some("https://h/v3/abc")),
            (Cinder, "https://h/v2/abc", None),
            (Cinder, "no URL", None),
        ] {
            assert_eq!(service.root(listed).as_deref(), root, "{listed}");
        }
    }
}
