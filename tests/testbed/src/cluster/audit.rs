//! What the API server saw an account ask for. Unlike the product's own log, it cannot be wrong.

use std::{
    collections::HashMap,
    fs::File,
    io::{BufRead, BufReader},
    path::Path,
};

use jiff::Timestamp;
use serde_json::Value;

/// Logs each request of a service account once: a watch as it starts, any other as it ends.
/// Renewals of a Lease and checks of rights are left out, since they would be most of the log.
pub(super) const POLICY: &str = "\
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules:
  - {level: None, verbs: [get, patch], resources: [{group: coordination.k8s.io, resources: [leases]}]}
  - {level: None, resources: [{group: authorization.k8s.io}]}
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

    fn of(entry: &Value) -> Option<Self> {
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

/// The log, read once and sorted by user, since every scenario asks for its share many times.
pub(super) struct AuditLog {
    file: BufReader<File>,
    line: String,
    requests: HashMap<String, Vec<ApiRequest>>,
}

impl AuditLog {
    pub fn open(path: &Path) -> Self {
        Self {
            file: BufReader::new(File::open(path).expect("the audit log exists")),
            line: String::new(),
            requests: HashMap::new(),
        }
    }

    pub fn requests_of(&mut self, user: &str) -> Vec<ApiRequest> {
        // A half-written line is completed by a later read.
        while self.file.read_line(&mut self.line).expect("a readable log") > 0 {
            if self.line.ends_with('\n') {
                self.file_line();
            }
        }
        self.requests.get(user).cloned().unwrap_or_default()
    }

    fn file_line(&mut self) {
        let line = std::mem::take(&mut self.line);
        // Most lines are the controller manager's, and not worth parsing.
        if line.contains("csi-unstick")
            && let Ok(entry) = serde_json::from_str::<Value>(&line)
        {
            let requests = self.requests.entry(text(&entry["user"]["username"]));
            requests.or_default().extend(ApiRequest::of(&entry));
        }
    }
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}
