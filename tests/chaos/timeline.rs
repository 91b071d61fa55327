//! What happened, in words, for whoever has to explain a violation.

use std::{ops::RangeInclusive, time::Duration};

use jiff::Timestamp;
use testbed::{cluster::ApiRequest, ec2::Ec2, sidecar::Sidecar};

/// Longer than the wait for a recovery, so that it shows the fault too.
const BEFORE: Duration = Duration::from_secs(360);
const AFTER: Duration = Duration::from_secs(5);

struct Entry {
    at: Timestamp,
    text: String,
}

impl Entry {
    fn mentions(&self, name: &str) -> bool {
        let mut words = self
            .text
            .split(|it: char| !it.is_alphanumeric() && it != '-');
        words.any(|word| word == name)
    }

    /// What a replica itself does or suffers bears on every volume.
    fn is_general(&self) -> bool {
        self.text.ends_with("is killed") || self.text.ends_with("leading")
    }
}

#[derive(Default)]
pub struct Timeline(Vec<Entry>);

impl Timeline {
    pub fn note(&mut self, text: String) {
        let at = Timestamp::now();
        self.0.push(Entry { at, text });
    }

    pub fn add_cloud_calls(&mut self, ec2: &Ec2) {
        for call in ec2.calls() {
            let Some(mutation) = call.mutation() else {
                continue;
            };
            let caller = match call.caller.is_driver() {
                true => "the driver",
                false => "csi-unstick",
            };
            let error = call.outcome.and_then(Result::err).unwrap_or("accepted");
            self.0.push(Entry {
                at: Timestamp::now() - call.at.elapsed(),
                text: format!("{caller} asks the cloud for {mutation:?}: {error}"),
            });
        }
    }

    /// Tells the product's deletions from Kubernetes' own.
    pub fn add_deletions(&mut self, requests: &[ApiRequest]) {
        for request in requests.iter().filter(|it| it.is("delete", "pods")) {
            let (pod, status) = (&request.name, request.status);
            self.0.push(Entry {
                at: request.at,
                text: format!("csi-unstick asks to delete pod {pod}: {status}"),
            });
        }
    }

    pub fn add_log(&mut self, name: &str, replica: &Sidecar) {
        for message in ["decision", "leading", "no longer leading"] {
            for line in replica.logged(message) {
                let fields = ["node", "volume", "instance", "verdict", "detail"];
                let words: Vec<_> = fields.iter().filter_map(|it| line[it].as_str()).collect();
                let at = line["timestamp"].as_str().and_then(|it| it.parse().ok());
                self.0.push(Entry {
                    at: at.expect("a line with a time"),
                    text: format!("{name}: {message} {}", words.join(" "))
                        .trim()
                        .into(),
                });
            }
        }
    }

    /// The lines around `at` about `subject`, and about the machines and volumes that it met.
    /// `aliases` are pairs of names for one thing.
    pub fn story(&self, subject: &str, at: Timestamp, aliases: &[(String, String)]) -> String {
        let mut entries = self.within(at - BEFORE..=at + AFTER);
        let names_in = |entries: &[&Entry]| -> Vec<&str> {
            let pairs = aliases.iter().map(|(id, name)| [id.as_str(), name]);
            let is_met = |name: &&str| entries.iter().any(|it| it.mentions(name));
            (pairs.filter(|pair| pair.iter().any(is_met)).flatten()).collect()
        };
        let mut own = entries.clone();
        own.retain(|it| it.mentions(subject));
        let cast = names_in(&own);
        entries.retain(|it| it.is_general() || cast.iter().any(|name| it.mentions(name)));
        let lines = entries.iter().map(|entry| {
            let seconds = entry.at.duration_since(at).as_secs_f64();
            format!("{seconds:>+8.2} s  {}\n", entry.text)
        });
        lines.collect()
    }

    fn within(&self, span: RangeInclusive<Timestamp>) -> Vec<&Entry> {
        let mut entries: Vec<_> = self.0.iter().filter(|it| span.contains(&it.at)).collect();
        entries.sort_by_key(|it| it.at);
        entries
    }
}
