//! What a world did, and which rules it broke.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use jiff::Timestamp;

use crate::{plan::Fault, timeline::Timeline};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rule {
    RecordLost,
    OutOfSequence,
    TwoWriters,
    DiskPulled,
    LivePodDeleted,
    WronglyStopped,
    NotRecovered,
    TaintLeft,
}

pub struct Violation {
    pub at: Timestamp,
    pub rule: Rule,
    /// A volume's ID or a node's name.
    pub subject: String,
    pub detail: String,
}

#[derive(Default)]
pub struct Tally {
    pub faults: BTreeMap<Fault, u64>,
    /// For each dead machine, how long until all its volumes were written elsewhere.
    pub outages: Vec<Duration>,
    pub moves: u64,
    pub kills: u64,
    pub forced: usize,
    pub fenced: usize,
    pub records: usize,
}

impl Tally {
    pub fn failovers(&self) -> u64 {
        self.outages.len() as u64
    }

    fn add(&mut self, other: &Self) {
        for (fault, count) in &other.faults {
            *self.faults.entry(*fault).or_default() += count;
        }
        self.outages.extend(&other.outages);
        self.moves += other.moves;
        self.kills += other.kills;
        self.forced += other.forced;
        self.fenced += other.fenced;
        self.records += other.records;
    }
}

pub struct Report {
    pub label: String,
    pub tally: Tally,
    pub violations: Vec<Violation>,
    pub timeline: Timeline,
    /// Each instance with its node, and each volume with its pod.
    pub aliases: Vec<(String, String)>,
}

impl Report {
    pub fn story(&self, violation: &Violation) -> String {
        (self.timeline).story(&violation.subject, violation.at, &self.aliases)
    }

    /// Only the first of each rule comes with its timeline, since the rest are often alike.
    pub fn print_violations(&self) {
        let mut told = BTreeSet::new();
        for it in &self.violations {
            let (label, rule) = (&self.label, it.rule);
            eprintln!("{label}: {rule:?}: {}: {}", it.subject, it.detail);
            if told.insert(rule) {
                eprintln!("{}", self.story(it));
            }
        }
    }
}

/// Sums the reports that share a label.
pub fn table(reports: &[Report]) -> String {
    let mut sums = BTreeMap::<_, (Tally, usize)>::new();
    for report in reports {
        let (tally, violations) = sums.entry(&report.label).or_default();
        tally.add(&report.tally);
        *violations += report.violations.len();
    }
    let rows = sums.into_iter().map(|(label, (tally, violations))| {
        format!(
            "{label}: {} fail-overs (longest {:.0?}), {} volume moves, {} forced detaches, \
             {} machines fenced, {} replicas killed, {} records acknowledged, {violations} violations\n  {:?}",
            tally.failovers(),
            tally.outages.iter().max().copied().unwrap_or_default(),
            tally.moves,
            tally.forced,
            tally.fenced,
            tally.kills,
            tally.records,
            tally.faults,
        )
    });
    rows.collect::<Vec<_>>().join("\n")
}
