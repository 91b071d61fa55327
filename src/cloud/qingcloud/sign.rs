//! A request's parameters, and their signature.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use hmac::{Hmac, KeyInit, Mac};
use jiff::Timestamp;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use sha2::Sha256;
use url::Url;

use super::config::Config;

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'~');

/// Sorted by name, as the signature needs them.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Query(BTreeMap<String, String>);

impl Query {
    pub fn with(mut self, name: &str, value: impl ToString) -> Self {
        self.0.insert(name.to_owned(), value.to_string());
        self
    }

    pub fn with_list(self, name: &str, values: &[&str]) -> Self {
        let numbered = values.iter().zip(1..);
        numbered.fold(self, |query, (value, n)| {
            query.with(&format!("{name}.{n}"), value)
        })
    }

    /// The URL to GET. Anyone who has it can repeat the request for a minute.
    pub fn sign(self, config: &Config, now: Timestamp) -> Url {
        let Self(parameters) = self
            .with("zone", &config.zone)
            .with("access_key_id", &config.key_id)
            .with("signature_method", "HmacSHA256")
            .with("signature_version", 1)
            .with("version", 1)
            .with("time_stamp", format!("{now:.0}"));
        let pairs: Vec<_> = parameters
            .iter()
            .map(|(name, value)| format!("{name}={}", utf8_percent_encode(value, RESERVED)))
            .collect();
        let query = pairs.join("&");

        #[expect(clippy::expect_used, reason = "it cannot fail")]
        let mut mac = Hmac::<Sha256>::new_from_slice(config.secret.as_bytes())
            .expect("HMAC takes a key of any length");
        mac.update(format!("GET\n{}\n{query}", config.endpoint.path()).as_bytes());
        let signature = BASE64_STANDARD.encode(mac.finalize().into_bytes());
        let signature = utf8_percent_encode(&signature, RESERVED);

        let mut url = config.endpoint.clone();
        url.set_query(Some(&format!("{query}&signature={signature}")));
        url
    }
}
