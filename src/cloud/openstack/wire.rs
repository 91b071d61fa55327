//! What Nova and Cinder have in common: errors, times and paged lists.

use std::collections::BTreeMap;

use http::StatusCode;
use jiff::{Timestamp, civil::DateTime, tz::TimeZone};
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};

use super::ids;
use super::keystone::Service;
use super::session::{Call, Session};
use crate::cloud::Result;
use crate::cloud::rest::Reply;
use crate::safety::{CloudFault, FaultKind};

/// Half of what a site allows by default, since a full page of details is slow.
const PAGE: &str = "500";
const MOST_PAGES: usize = 50;

/// An ID from an answer, which may go into the next request.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Uuid(String);

impl Uuid {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl<'de> Deserialize<'de> for Uuid {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let id = ids::uuid(&String::deserialize(deserializer)?);
        id.map(Self).ok_or_else(|| D::Error::custom("not a UUID"))
    }
}

/// Times are in UTC, and most do not say so.
pub fn time(text: Option<&str>) -> Option<Timestamp> {
    let text = text?;
    text.parse().ok().or_else(|| {
        let civil: DateTime = text.parse().ok()?;
        TimeZone::UTC.to_timestamp(civil).ok()
    })
}

#[derive(Deserialize)]
struct ServiceError {
    code: u16,
    message: String,
}

/// The message of an error in the services' own form. It may be matched, and never shown.
pub fn error_message(reply: &Reply) -> Option<String> {
    let named: BTreeMap<String, ServiceError> = reply.json().ok()?;
    let (name, error) = named.into_iter().next()?;
    let is_own = error.code == reply.status.as_u16()
        && (reply.status == StatusCode::NOT_FOUND) == (name == "itemNotFound");
    is_own.then_some(error.message)
}

/// Whether the service itself says that `id` does not exist. A proxy or a wrong path gives a 404
/// too, but not one that names it.
pub fn is_missing(reply: &Reply, id: &str) -> bool {
    reply.status == StatusCode::NOT_FOUND && error_message(reply).is_some_and(|it| it.contains(id))
}

pub fn fault(reply: &Reply) -> CloudFault {
    let mut fault = reply.fault();
    match reply.status {
        // The older status for a rate limit.
        StatusCode::PAYLOAD_TOO_LARGE => fault.kind = FaultKind::Throttled,
        StatusCode::NOT_ACCEPTABLE => fault.detail += "; the service is too old",
        _ => {}
    }
    fault
}

/// The outcome of a change. `advise` turns a failure's message into our own words.
pub fn outcome(reply: &Reply, advise: impl FnOnce(&str) -> Option<&'static str>) -> Result<()> {
    if reply.status.is_success() {
        return Ok(());
    }
    let mut fault = fault(reply);
    if let Some(advice) = error_message(reply).and_then(|it| advise(&it)) {
        fault.detail = format!("{}; {advice}", fault.detail);
    }
    Err(fault)
}

pub fn body<T: DeserializeOwned>(reply: &Reply) -> Result<T> {
    match reply.status {
        StatusCode::OK => reply.json(),
        _ => Err(fault(reply)),
    }
}

pub trait Page: DeserializeOwned {
    type Item;
    const SERVICE: Service;
    const ACTION: &'static str;

    fn id(item: &Self::Item) -> &Uuid;

    /// The items, and whether more may follow.
    fn open(self) -> (Vec<Self::Item>, bool);
}

#[derive(Deserialize)]
pub struct PageLink {
    rel: String,
}

pub fn has_next(links: &[PageLink]) -> bool {
    links.iter().any(|it| it.rel == "next")
}

/// The whole of the list at `path`. We page by marker and follow no link, since a link would take
/// the token to whatever host it names.
pub async fn list<P: Page>(
    session: &Session,
    path: &str,
    filter: Option<(&'static str, &str)>,
) -> Result<Vec<P::Item>> {
    let mut all = Vec::new();
    for _ in 0..MOST_PAGES {
        let marker = all.last().map(|it| ("marker", P::id(it).as_str()));
        let query = url::form_urlencoded::Serializer::new(String::new())
            .extend_pairs(
                [filter, Some(("limit", PAGE)), marker]
                    .into_iter()
                    .flatten(),
            )
            .finish();
        let call = Call::new(P::SERVICE, P::ACTION, format!("{path}?{query}"));
        let reply = session.send(&call).await?;
        let page = body::<P>(&reply).map_err(|mut fault| {
            // The item that we used as a marker has been deleted since, so a retry may succeed.
            if fault.kind == FaultKind::Rejected && !all.is_empty() {
                fault.kind = FaultKind::Unanswered;
            }
            fault
        })?;
        let (items, has_more) = page.open();
        all.extend(items);
        if !has_more {
            return Ok(all);
        }
    }
    let detail = format!("the list is longer than {MOST_PAGES} pages");
    Err(CloudFault::new(P::ACTION, FaultKind::Rejected, detail))
}
