//! Follows the volumes of a node that is being released, to say when each has left and how long
//! that took.

use std::collections::BTreeMap;
use std::time::Instant;

use super::Repair;
use super::decision::{About, Decision, Deduplicator, Phase};
use crate::runtime;
use crate::safety::{Change, NodeEvidence, NodeName, Reason, Span, VolumeId, node_fault_began};

pub(super) struct Failover<'a> {
    repair: &'a Repair,
    node: &'a NodeName,
    /// The volumes that were on the node at the last look.
    volumes: BTreeMap<VolumeId, Outage>,
    /// Whether the release has begun. A volume that leaves before that is not our doing.
    has_begun: bool,
}

struct Outage {
    since: Instant,
    /// What its last line in the log is about. By then, nothing else names its machine.
    about: About,
}

impl<'a> Failover<'a> {
    pub fn new(repair: &'a Repair, node: &'a NodeName) -> Self {
        Self {
            repair,
            node,
            volumes: BTreeMap::new(),
            has_begun: false,
        }
    }

    /// Takes note of one step, and of the evidence that it was decided on.
    pub fn follow(&mut self, evidence: &NodeEvidence, decision: &Decision) {
        let (now, mut earlier) = (self.repair.now(), std::mem::take(&mut self.volumes));
        let held = evidence.held.iter();
        let held = held.filter_map(|it| Some((it.volume()?, Some(&*it.attachment))));
        let unattached = evidence.unattached.iter().flatten();
        for (volume, attachment) in held.chain(unattached.map(|it| (&it.volume, None))) {
            let mut since = node_fault_began(evidence.heartbeat(), attachment, now);
            let old = earlier.remove(volume);
            // A later heartbeat ends the fault, unless the node's pods have already been taken.
            if self.has_begun || evidence.node_info.is_none() {
                since = old.map_or(since, |it| it.since);
            }
            let mut about = About::unread_node(self.node);
            about.related.machines =
                Vec::from_iter(evidence.machines.iter().map(|it| it.id.clone()));
            about.related.attachments = Vec::from_iter(attachment.map(|it| it.name.clone()));
            self.volumes.insert(volume.clone(), Outage { since, about });
        }
        for (volume, outage) in earlier {
            // Only the pods tell of a volume with no attachment, and only a fresh read has them.
            if outage.about.related.attachments.is_empty() && !evidence.fresh {
                self.volumes.insert(volume, outage);
            } else {
                self.conclude(&volume, outage);
            }
        }
        // The taint may be an earlier leader's, or a person's.
        let is_released = evidence.node_info.iter().any(|it| it.is_released());
        self.has_begun |= is_released && !self.repair.policy.dry_run
            || (decision.changes.iter()).any(|it| !matches!(it, Change::Untaint(_)));
    }

    /// For a caller that has seen the volume leave, and takes no further step.
    pub fn has_left(&mut self, volume: &VolumeId) {
        if let Some(outage) = self.volumes.remove(volume) {
            self.conclude(volume, outage);
        }
    }

    fn conclude(&self, volume: &VolumeId, Outage { since, about }: Outage) {
        let (observer, executor) = (&self.repair.observer, &self.repair.executor);
        executor.metrics.stuck.clear(volume);
        if !self.has_begun {
            return;
        }
        let took = runtime::instant() - since;
        executor.metrics.recovered(took);
        // On the claim alone, since the Node may be gone, or have dozens of volumes.
        let about = About {
            node: about.node,
            related: about.related,
            evidence: Some(format!("the fault began {} ago", Span::rounded(took))),
            ..About::volume(observer, about.cause, volume, None)
        };
        let reason = Reason::VolumeReleased(self.node.clone());
        let decision = Decision::new(Phase::Done, reason, about);
        executor.report(&decision, &mut Deduplicator::default());
    }
}
