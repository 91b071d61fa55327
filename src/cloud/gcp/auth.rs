//! Access tokens. The library's errors can quote keys and tokens, so none is ever shown.

use std::env;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use google_cloud_auth::credentials::{self, CacheableResource, Credentials, mds};
use http::header::AUTHORIZATION;
use http::{Extensions, HeaderMap, HeaderValue, Method};
use jiff::Timestamp;
use serde::Deserialize;
use url::Url;

use super::config::Config;
use crate::cloud::Result;
use crate::cloud::rest::{Reply, Rest, bad_file, misconfigured, read_file};
use crate::runtime::{Runtime, lock};
use crate::safety::{CloudFault, FaultKind, printable};

const KEY_FILE_VARIABLE: &str = "GOOGLE_APPLICATION_CREDENTIALS";
const GCLOUD_FILE: &str = ".config/gcloud/application_default_credentials.json";
const SCOPE: &str = "https://www.googleapis.com/auth/cloud-platform";

/// The library sets no limit of its own.
const TOKEN_TIMEOUT: Duration = Duration::from_secs(5);
/// An exchanged token is renewed this long before it expires.
const RENEWAL_MARGIN: Duration = Duration::from_secs(60);

pub struct Auth {
    runtime: Runtime,
    exchange: Option<(Url, String)>,
    source: Mutex<Option<Arc<TokenSource>>>,
    has_worked: AtomicBool,
}

/// Loaded credentials. The library keeps their token fresh, but also keeps a failure for ever, and
/// cannot be told that a token was refused. So after either, we drop them and load them again.
pub struct TokenSource {
    credentials: Credentials,
    /// Where they come from, for messages.
    origin: String,
    exchanged: tokio::sync::Mutex<Option<Exchanged>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Exchanged {
    access_token: String,
    expire_time: Timestamp,
}

/// The headers that authorise a request.
pub struct Authorization {
    pub headers: HeaderMap,
    pub source: Arc<TokenSource>,
}

impl Auth {
    pub fn new(runtime: &Runtime, config: &Config) -> Self {
        Self {
            runtime: runtime.clone(),
            exchange: (config.token_url.clone()).map(|url| (url, config.token_body.clone())),
            source: Mutex::new(None),
            has_worked: AtomicBool::new(false),
        }
    }

    /// The file that Application Default Credentials will read, if any. It is looked at here
    /// because loading it starts a request for a token, and gives errors that we cannot show.
    pub fn checked_file(&self) -> Result<Option<PathBuf>> {
        #[derive(Deserialize)]
        struct File {
            r#type: Option<String>,
        }

        let named = env::var_os(KEY_FILE_VARIABLE).map(PathBuf::from);
        let gcloud = env::var_os("HOME").map(|home| PathBuf::from(home).join(GCLOUD_FILE));
        let path = named.or(gcloud.filter(|it| it.exists()));
        let Some(path) = path.filter(|_| self.exchange.is_none()) else {
            return Ok(None);
        };
        if path.as_os_str().is_empty() {
            let cause = format!("{KEY_FILE_VARIABLE} is empty: name a file, or unset it");
            return Err(misconfigured(cause));
        }
        let file: File = serde_json::from_str(&read_file(&path)?).map_err(|error| {
            let line = error.line();
            bad_file(&path, format!("line {line}: it is not credentials in JSON"))
        })?;
        match file.r#type {
            Some(_) => Ok(Some(path)),
            None => Err(bad_file(&path, "it has no \"type\"")),
        }
    }

    /// `rest` must exist first, since it installs the TLS provider that the library uses.
    pub async fn authorize(&self, rest: &Rest) -> Result<Authorization> {
        let source = self.source()?;
        let headers = tokio::time::timeout(TOKEN_TIMEOUT, self.headers(&source, rest)).await;
        match headers.unwrap_or_else(|_| Err(self.outage(&source, "no answer in time"))) {
            Ok(headers) => {
                self.has_worked.store(true, Ordering::Relaxed);
                Ok(Authorization { headers, source })
            }
            Err(fault) => {
                self.discard(&source);
                Err(fault)
            }
        }
    }

    /// Once a token has been had, a failure counts as throttling, so that the read is retried.
    /// Before that it counts as bad configuration, since there may be no metadata server at all.
    fn outage(&self, source: &TokenSource, cause: &str) -> CloudFault {
        let mut fault = source.failure(cause);
        if self.has_worked.load(Ordering::Relaxed) {
            fault.kind = FaultKind::Throttled;
        }
        fault
    }

    /// The next request will load the credentials afresh, unless another has done so already.
    pub fn discard(&self, source: &Arc<TokenSource>) {
        lock(&self.source).take_if(|it| Arc::ptr_eq(it, source));
    }

    fn source(&self) -> Result<Arc<TokenSource>> {
        let mut current = lock(&self.source);
        let source = match current.take() {
            Some(source) => source,
            None => Arc::new(self.load()?),
        };
        Ok(Arc::clone(current.insert(source)))
    }

    fn load(&self) -> Result<TokenSource> {
        let (built, origin) = match self.checked_file()? {
            Some(path) => (
                credentials::Builder::default().with_scopes([SCOPE]).build(),
                printable(&path.to_string_lossy()),
            ),
            // With no scopes asked for, the token has those that the machine was given.
            None if self.exchange.is_some() => (
                mds::Builder::default().build(),
                "the metadata server and token-url".to_owned(),
            ),
            None => (
                mds::Builder::default().build(),
                format!("the metadata server ({KEY_FILE_VARIABLE} is not set)"),
            ),
        };
        let credentials = built.map_err(|error| {
            misconfigured(if error.is_unknown_type() || error.is_not_supported() {
                format!("{origin}: credentials of its \"type\" are not supported")
            } else {
                format!("{origin}: a field that its \"type\" needs is missing or malformed")
            })
        })?;
        Ok(TokenSource {
            credentials,
            origin,
            exchanged: tokio::sync::Mutex::default(),
        })
    }

    async fn headers(&self, source: &TokenSource, rest: &Rest) -> Result<HeaderMap> {
        let mut headers = match source.credentials.headers(Extensions::new()).await {
            Ok(CacheableResource::New { data, .. }) => data,
            Err(error) if error.is_transient() => {
                return Err(self.outage(source, "the service is unreachable or failing"));
            }
            _ => return Err(source.failure("the credentials were refused, or are unusable")),
        };
        let Some((url, body)) = &self.exchange else {
            return Ok(headers);
        };
        let mut cached = source.exchanged.lock().await;
        let soon = self.runtime.now().wall + RENEWAL_MARGIN;
        let token = match cached.take().filter(|it| it.expire_time > soon) {
            Some(token) => token,
            None => {
                let request = rest.request(Method::POST, url.clone());
                let request = request.headers(headers.clone()).body(body.clone());
                let reply = rest.send("the exchange", request, None).await;
                let token = reply.and_then(|it| it.success(Reply::fault));
                token.map_err(|fault| match fault.kind {
                    FaultKind::Unanswered | FaultKind::Throttled => {
                        self.outage(source, &fault.to_string())
                    }
                    _ => source.failure(&fault.to_string()),
                })?
            }
        };
        let bearer = format!("Bearer {}", cached.insert(token).access_token);
        let mut bearer = HeaderValue::try_from(bearer)
            .map_err(|_| source.failure("the token is not plain text"))?;
        bearer.set_sensitive(true);
        headers.insert(AUTHORIZATION, bearer);
        Ok(headers)
    }
}

impl TokenSource {
    fn failure(&self, cause: &str) -> CloudFault {
        misconfigured(format!("no access token from {}: {cause}", self.origin))
    }
}
