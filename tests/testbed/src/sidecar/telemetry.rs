//! Readers for the sidecar's logs and metrics.

use serde::Deserialize;

/// One `decision` log line.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Decision {
    pub node: String,
    pub volume: String,
    pub instance: String,
    pub cause: String,
    pub verdict: String,
    pub reason: String,
    pub detail: String,
    pub evidence: serde_json::Value,
    pub would: String,
    pub pods: String,
    pub claims: String,
    pub pvs: String,
    pub volumes: String,
    pub machines: String,
    pub attachments: String,
}

/// A scrape, in the Prometheus text format.
#[derive(Clone, Debug)]
pub struct Metrics(pub String);

impl Metrics {
    /// The sum of the samples called `name` that have all of `labels`.
    pub fn sum(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        self.0
            .lines()
            .filter_map(|line| line.strip_prefix(name)?.rsplit_once(' '))
            .filter(|(series, _)| series.is_empty() || series.starts_with('{'))
            .filter(|(series, _)| {
                labels
                    .iter()
                    .all(|(key, value)| series.contains(&format!("{key}=\"{value}\"")))
            })
            .map(|(_, value)| value.parse::<f64>().expect("a numeric sample"))
            .sum()
    }
}
