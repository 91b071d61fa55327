//! Finds where Kubernetes and the cloud disagree about a volume. It reads nothing itself.

mod attachments;
mod checks;
mod obstacles;
mod pods;

use std::collections::BTreeSet;
use std::time::Duration;

use super::problem::Finding;
use super::volume_info::VolumeInfo;
use crate::safety::Now;
use checks::Checks;

/// The likeliest cause first. `patience`: how long a step that reports no error may take.
pub fn findings(info: &VolumeInfo, patience: Duration, now: Now) -> Vec<Finding> {
    let mut checks = Checks {
        info,
        patience,
        now,
        found: Vec::new(),
    };
    info.attachments.iter().for_each(|it| checks.attachment(it));
    checks.without_attachment();
    info.pods.iter().for_each(|it| checks.pod(it));
    checks.notes();
    let mut found = checks.found;
    found.sort();
    let mut seen = BTreeSet::new();
    found.retain(|it| seen.insert((it.problem.code(), it.node.clone(), it.pod.clone())));
    found
}
