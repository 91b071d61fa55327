//! Who is told about a node, and what is counted.

use std::collections::BTreeSet;
use std::time::Instant;

use super::NodeState;
use crate::cluster::Subject;
use crate::recover::Status;
use crate::recover::patrol::Reconciler;
use crate::recover::report::Topic;
use crate::runtime;
use crate::safety::{NodeEvidence, NodeName, Pod, Reason, VolumeId};

impl Reconciler {
    pub(super) fn node_topic<'a>(
        &self,
        name: &'a NodeName,
        evidence: &NodeEvidence,
        status: &Status,
    ) -> Topic<'a> {
        let mut subjects = Vec::new();
        let quiet = matches!(
            status.reason,
            Reason::Watching | Reason::Released | Reason::Leaving(_) | Reason::NotLeading
        );
        if !quiet {
            subjects.push(Subject::Node(name.clone()));
        }
        if !quiet && !matches!(status.reason, Reason::Untaint | Reason::TaintKept) {
            subjects.extend(
                evidence
                    .volumes()
                    .flat_map(|it| self.recovery.claims_of(it)),
            );
            let concerned = |pod: &&Pod| match status.reason {
                Reason::Taint(_) | Reason::DeleteAttachments(_) => false,
                Reason::DeletePods(_) => pod.may_be_deleted(),
                _ => true,
            };
            subjects.extend(
                evidence
                    .pods_with_our_volumes()
                    .filter(concerned)
                    .map(Subject::from),
            );
        }
        let evidence = Some(evidence.summary(self.recovery.runtime.now()));
        Topic {
            cause: "node",
            node: Some(name),
            evidence,
            subjects,
            ..Topic::default()
        }
    }

    /// Keeps the count of stuck volumes, and times those that we have freed.
    pub(super) fn account(
        &self,
        node_state: &mut NodeState,
        evidence: &NodeEvidence,
        status: &Status,
        since: Instant,
    ) {
        let metrics = &self.recovery.metrics;
        if matches!(
            status.reason,
            Reason::Taint(_) | Reason::DeletePods(_) | Reason::DeleteAttachments(_)
        ) {
            let last_heartbeat = evidence
                .node_info
                .as_ref()
                .and_then(|it| it.heartbeat)
                .map(|it| it.changed_at);
            node_state
                .releasing
                .get_or_insert(last_heartbeat.unwrap_or(since));
        }
        let held: BTreeSet<VolumeId> = evidence.volumes().cloned().collect();
        for left in node_state.volumes.difference(&held) {
            metrics.stuck.clear(left);
            node_state
                .releasing
                .inspect(|since| metrics.recovered(runtime::instant() - *since));
        }
        held.iter()
            .for_each(|it| self.recovery.mark_stuck(it, status));
        node_state.volumes = held;
    }
}
