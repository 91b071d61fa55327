//! Signed calls and paged lists.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::path::PathBuf;

use http::Method;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::OnceCell;

use super::config::Config;
use super::fault::{self, QUOTA_SPENT};
use super::quota::QuotaPause;
use super::sign::Query;
use crate::cloud::Result;
use crate::cloud::rest::{Rest, Tls};
use crate::runtime::Runtime;
use crate::safety::{CloudFault, Now};

/// The most records in one answer.
pub const PAGE: usize = 100;

/// Something that can be listed by ID.
pub trait Record: DeserializeOwned {
    /// The call that lists it, as an IAM policy names it.
    const LISTED_BY: &'static str;
    /// The parameter that takes the IDs.
    const FILTER: &'static str;
    /// The field of the answer that holds the records.
    const SET: &'static str;

    fn id(&self) -> &str;
}

#[derive(Deserialize)]
struct ReturnCode {
    ret_code: u32,
}

#[derive(Deserialize)]
struct Page {
    total_count: usize,
    #[serde(flatten)]
    fields: BTreeMap<String, Value>,
}

pub struct Client {
    runtime: Runtime,
    files: Vec<PathBuf>,
    rest: OnceCell<Rest>,
    quota: QuotaPause,
}

impl Client {
    pub fn new(runtime: &Runtime, files: Vec<PathBuf>) -> Self {
        Self {
            runtime: runtime.clone(),
            files,
            rest: OnceCell::new(),
            quota: QuotaPause::default(),
        }
    }

    /// Read for every call, so that a mended file or a new key counts at once. Calls are rare.
    pub fn config(&self) -> Result<Config> {
        Config::load(&self.files)
    }

    /// Every one of `ids` that exists, by ID. An answer that may be only a part is a fault.
    pub async fn list<R: Record>(&self, ids: &[&str], query: Query) -> Result<BTreeMap<String, R>> {
        let mut found = BTreeMap::new();
        // With no ID the whole account would be listed.
        if ids.is_empty() {
            return Ok(found);
        }
        let malformed = || CloudFault::malformed(R::LISTED_BY);
        let query = query.with_list(R::FILTER, ids).with("limit", PAGE);
        let mut first_total = None;
        loop {
            let query = query.clone().with("offset", found.len());
            let mut page: Page = self.call(R::LISTED_BY, query, None).await?;
            let records = (page.fields.remove(R::SET))
                .and_then(|it| Vec::<R>::deserialize(it).ok())
                .ok_or_else(malformed)?;
            let total = *first_total.get_or_insert(page.total_count);
            // If the list changes between pages, a record can slip past the offset.
            if page.total_count != total || (records.is_empty() && found.len() < total) {
                return Err(malformed());
            }
            for record in records {
                let id = record.id().to_owned();
                if !ids.contains(&id.as_str()) || found.insert(id, record).is_some() {
                    return Err(malformed());
                }
            }
            match found.len().cmp(&total) {
                Ordering::Less => {}
                Ordering::Equal => return Ok(found),
                Ordering::Greater => return Err(malformed()),
            }
        }
    }

    /// `action` is named as in an IAM policy. A call that `expires` is a change.
    pub async fn call<T: DeserializeOwned>(
        &self,
        action: &'static str,
        query: Query,
        expires: Option<Now>,
    ) -> Result<T> {
        let config = self.config()?;
        if self.quota.is_spent() {
            return Err(fault::of(action, expires.is_some(), QUOTA_SPENT));
        }
        let connect = async || Rest::new(&self.runtime, &Tls::default());
        let rest = self.rest.get_or_try_init(connect).await?;
        let query = query.with("action", action.trim_start_matches("ecm:"));
        let url = query.sign(&config, self.runtime.now().wall);
        let request = rest.request(Method::GET, url);
        let reply = rest.send(action, request, expires).await?;
        let code = match reply.json::<ReturnCode>() {
            Ok(ReturnCode { ret_code }) if ret_code != 0 => ret_code,
            _ if !reply.status.is_success() => return Err(reply.fault()),
            Err(malformed) => return Err(malformed),
            Ok(_) => {
                self.quota.served_a_call();
                return reply.json();
            }
        };
        if code == QUOTA_SPENT {
            self.quota.ran_out();
        }
        Err(fault::of(action, expires.is_some(), code))
    }
}
