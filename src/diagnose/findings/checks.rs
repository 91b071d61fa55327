//! Collects one volume's findings, and tells those that are stuck from mere remarks.

use std::time::Duration;

use jiff::Timestamp;

use crate::cluster::PodDetails;
use crate::diagnose::problem::{Finding, Problem};
use crate::diagnose::volume_info::VolumeInfo;
use crate::safety::{NodeName, Now};

pub type Since = Option<Timestamp>;

pub struct Checks<'a> {
    pub info: &'a VolumeInfo,
    pub patience: Duration,
    pub now: Now,
    pub found: Vec<Finding>,
}

impl Checks<'_> {
    pub fn push(&mut self, is_note: bool, problem: Problem, node: Option<&NodeName>, since: Since) {
        self.found.push(Finding {
            is_note,
            problem,
            node: node.cloned(),
            pod: None,
            since,
        });
    }

    pub fn push_for(&mut self, pod: &PodDetails, is_note: bool, problem: Problem, since: Since) {
        self.found.push(Finding {
            is_note,
            problem,
            node: pod.node.clone(),
            pod: Some(pod.pod.uid.clone()),
            since,
        });
    }

    pub fn add(&mut self, problem: Problem, node: Option<&NodeName>, since: Since) {
        self.push(false, problem, node, since);
    }

    /// A new node may yet register its driver, and an autoscaler may yet add one in the right zone.
    pub fn add_if_lasting(&mut self, problem: Problem, node: Option<&NodeName>, since: Since) {
        self.push(!self.has_lasted(since), problem, node, since);
    }

    pub fn has_lasted(&self, since: Since) -> bool {
        since.is_none_or(|it| self.now.age_of(it) >= self.patience)
    }
}
