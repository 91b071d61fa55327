//! Authorised requests to Compute.

use http::{Method, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::auth::Auth;
use super::config::{self, Config};
use super::fault;
use super::ids::Resource;
use crate::cloud::Result;
use crate::cloud::rest::{Reply, Rest, Tls};
use crate::runtime::Runtime;
use crate::safety::{CloudFault, Now};

/// A filtered list fits one page, but Compute is free to cut pages short.
const MOST_PAGES: usize = 8;

pub type Query<'a> = [(&'a str, &'a str)];

/// A kind of resource that can be listed.
pub trait Listed: DeserializeOwned {
    /// The IAM permission that a list needs.
    const LIST: &str;
    const LIST_KIND: &str;
    /// All that we ask for. A machine's other fields are large, and its metadata can hold secrets.
    const FIELDS: &str;
}

/// A disk or a machine.
pub trait Record: Listed {
    /// The IAM permission that a get needs.
    const GET: &str;

    fn self_link(&self) -> &str;
}

pub struct Listing<T> {
    pub items: Vec<T>,
    pub is_complete: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Page<T> {
    kind: String,
    #[serde(default = "Vec::new")]
    items: Vec<T>,
    next_page_token: Option<String>,
}

pub struct Api {
    pub rest: Rest,
    pub auth: Auth,
    endpoint: String,
}

impl Api {
    pub fn new(runtime: &Runtime, config: &Config) -> Result<Self> {
        Ok(Self {
            rest: Rest::new(runtime, &Tls::default())?,
            auth: Auth::new(runtime, config),
            endpoint: config::endpoint()?,
        })
    }

    /// `None` if Compute says that it does not exist.
    pub async fn get<T: Record>(&self, resource: &Resource) -> Result<Option<T>> {
        let path = resource.to_string();
        let reply = self.read(T::GET, &path, &[("fields", T::FIELDS)]).await?;
        if fault::is_absence(&reply, resource) {
            return Ok(None);
        }
        let record: T = reply.success(fault::of)?;
        match Resource::of_link(record.self_link()) {
            Some(link) if resource.is(&link) => Ok(Some(record)),
            _ => Err(CloudFault::malformed(T::GET)),
        }
    }

    pub async fn list<T: Listed>(&self, path: &str, filter: &str) -> Result<Listing<T>> {
        let fields = format!("kind,nextPageToken,items({})", T::FIELDS);
        let (mut items, mut token) = (Vec::new(), None::<String>);
        for _ in 0..MOST_PAGES {
            let mut query = vec![("filter", filter), ("fields", &fields)];
            query.extend(token.as_deref().map(|it| ("pageToken", it)));
            let page: Page<T> = self.read(T::LIST, path, &query).await?.success(fault::of)?;
            if page.kind != T::LIST_KIND {
                return Err(CloudFault::malformed(T::LIST));
            }
            items.extend(page.items);
            token = page.next_page_token.filter(|it| !it.is_empty());
            if token.is_none() {
                break;
            }
        }
        Ok(Listing {
            items,
            is_complete: token.is_none(),
        })
    }

    /// Asks once more, with a new token, if the first is refused.
    pub async fn read(&self, action: &'static str, path: &str, query: &Query<'_>) -> Result<Reply> {
        match self.send(action, path, query, None).await? {
            refused if refused.status == StatusCode::UNAUTHORIZED => {
                self.send(action, path, query, None).await
            }
            reply => Ok(reply),
        }
    }

    /// With `change_before` it is a POST, which is sent once and not after that time.
    pub async fn send(
        &self,
        action: &'static str,
        path: &str,
        query: &Query<'_>,
        change_before: Option<Now>,
    ) -> Result<Reply> {
        let authorization =
            (self.auth.authorize(&self.rest).await).map_err(|fault| match change_before {
                Some(_) => fault.before(action),
                None => fault,
            })?;
        let request = |method| {
            let url = format!("{}/{path}", self.endpoint);
            let request = self.rest.request(method, url);
            request.query(query).headers(authorization.headers.clone())
        };
        let request = match change_before {
            None => request(Method::GET),
            // Google's front end answers 411 to a POST that does not state its length.
            Some(_) => request(Method::POST).header(http::header::CONTENT_LENGTH, 0),
        };
        let reply = self.rest.send(action, request, change_before).await?;
        if reply.status == StatusCode::UNAUTHORIZED {
            self.auth.discard(&authorization.source);
        }
        Ok(reply)
    }
}
