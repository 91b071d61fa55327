//! Signed calls and paged lists.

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
use crate::cloud::rest::{Rest, Tls};
use crate::runtime::Runtime;
use crate::safety::{CloudFault, Now};

/// The most records in one answer.
pub const PAGE: usize = 100;

#[derive(Clone, Copy, Debug)]
pub enum Action {
    DescribeInstances,
    DescribeJobs,
    DescribeVolumes,
    DetachVolumes,
    StopInstances,
}

impl Action {
    /// As an IAM policy names it.
    pub fn right(self) -> &'static str {
        match self {
            Self::DescribeInstances => "ecm:DescribeInstances",
            Self::DescribeJobs => "DescribeJobs",
            Self::DescribeVolumes => "ecm:DescribeVolumes",
            Self::DetachVolumes => "ecm:DetachVolumes",
            Self::StopInstances => "ecm:StopInstances",
        }
    }

    fn name(self) -> &'static str {
        self.right().trim_start_matches("ecm:")
    }

    pub fn is_change(self) -> bool {
        matches!(self, Self::DetachVolumes | Self::StopInstances)
    }
}

/// Something that can be listed by ID.
pub trait Record: DeserializeOwned {
    const LISTED_BY: Action;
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
    pub fn config(&self) -> Result<Config, CloudFault> {
        Config::load(&self.files)
    }

    /// Every one of `ids` that exists, by ID. An answer that may be only a part is a fault.
    pub async fn list<R: Record>(
        &self,
        ids: &[&str],
        query: Query,
    ) -> Result<BTreeMap<String, R>, CloudFault> {
        let mut found = BTreeMap::new();
        // With no ID the whole account would be listed.
        if ids.is_empty() {
            return Ok(found);
        }
        let malformed = || CloudFault::malformed(R::LISTED_BY.right());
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
            if found.len() >= total {
                return (found.len() == total)
                    .then_some(found)
                    .ok_or_else(malformed);
            }
        }
    }

    pub async fn call<T: DeserializeOwned>(
        &self,
        action: Action,
        query: Query,
        expires: Option<Now>,
    ) -> Result<T, CloudFault> {
        let config = self.config()?;
        if self.quota.is_spent() {
            return Err(fault::of(action, QUOTA_SPENT));
        }
        let connect = async || Rest::new(&self.runtime, &Tls::default());
        let rest = self.rest.get_or_try_init(connect).await?;
        let url = (query.with("action", action.name())).sign(&config, self.runtime.now().wall);
        let request = rest.request(Method::GET, url);
        let reply = rest.send_before(expires, action.right(), request).await?;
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
        Err(fault::of(action, code))
    }
}
