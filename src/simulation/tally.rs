//! Counts what happened in the runs.

use std::collections::BTreeMap;
use std::fmt;

const EXPECTED: [&str; 33] = [
    "advice_followed",
    "cli_delete_attachment",
    "cli_delete_pod",
    "cli_detach",
    "cli_evict_pod",
    "cli_mark_detached",
    "cli_stop",
    "cli_taint",
    "crash",
    "delete_attachment",
    "delete_pod",
    "delete_pod_with_only_a_share",
    "delete_pod_with_unsourced_disk",
    "delete_unwanted",
    "detach",
    "drop_finalizer",
    "evict_pod",
    "fence",
    "fence_of_an_impaired_machine",
    "force_detach",
    "force_with_the_pod_back",
    "late_unpublish",
    "mark_detached",
    "mark_unmounted",
    "ok_in_the_drivers_place",
    "partial_release",
    "refused_stop",
    "stale_taint",
    "stuck_volume_diagnosed",
    "taint",
    "taint_on_notice",
    "untaint",
    "wrong_provider_id",
];

/// What happened, so that a run in which we never act cannot pass for a safe one.
#[derive(Default)]
pub struct Tally(BTreeMap<&'static str, u64>);

impl Tally {
    pub fn count(&mut self, what: &'static str) {
        *self.0.entry(what).or_default() += 1;
    }

    pub fn add(&mut self, other: &Self) {
        other
            .0
            .iter()
            .for_each(|(what, count)| *self.0.entry(what).or_default() += count);
    }

    pub fn never_seen(&self) -> Vec<&'static str> {
        EXPECTED
            .into_iter()
            .filter(|it| !self.0.contains_key(it))
            .collect()
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0
            .iter()
            .try_for_each(|(what, count)| writeln!(f, "{count:>9}  {what}"))
    }
}
