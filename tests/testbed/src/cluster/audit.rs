//! What the API server saw an account ask for. Unlike the product's own log, it cannot be wrong.

use std::{fs, path::Path};

use jiff::Timestamp;
use serde_json::Value;

/// Logs each request of a service account once: a watch as it starts, any other as it ends.
pub(super) const POLICY: &str = "\
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules:
  - {level: Metadata, userGroups: ['system:serviceaccounts'], verbs: [watch], omitStages: [ResponseComplete]}
  - {level: Metadata, userGroups: ['system:serviceaccounts']}
";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ApiRequest {
    pub at: Timestamp,
    pub verb: String,
    /// As RBAC writes it: `pods`, `pods/eviction`.
    pub resource: String,
    pub name: String,
    pub uri: String,
    pub status: u64,
}

impl ApiRequest {
    /// Whether it asks to change what the cluster stores, even if it fails.
    pub fn is_write(&self) -> bool {
        !matches!(&*self.verb, "get" | "list" | "watch") && !self.resource.ends_with("reviews")
    }

    pub fn is(&self, verb: &str, resource: &str) -> bool {
        self.verb == verb && self.resource == resource
    }

    fn parse(line: &str) -> Option<Self> {
        // The last line may be half written.
        let entry: Value = serde_json::from_str(line).ok()?;
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let object = &entry["objectRef"];
        let resource = text(&object["resource"]);
        Some(Self {
            at: text(&entry["requestReceivedTimestamp"]).parse().ok()?,
            verb: text(&entry["verb"]),
            resource: match object["subresource"].as_str() {
                Some(part) => format!("{resource}/{part}"),
                None => resource,
            },
            name: text(&object["name"]),
            uri: text(&entry["requestURI"]),
            status: entry["responseStatus"]["code"].as_u64()?,
        })
    }
}

pub(super) fn requests_of(log: &Path, user: &str) -> Vec<ApiRequest> {
    let log = fs::read_to_string(log).expect("the audit log exists");
    let signature = format!(r#""username":"{user}""#);
    log.lines()
        .filter(|line| line.contains(&signature))
        .filter_map(ApiRequest::parse)
        .collect()
}
