//! The findings that start from where the volume is: its attachments, the Nodes that list it, and its disk.

use super::checks::{Checks, Since};
use crate::cluster::{AttachmentDetails, AttachmentStage, PodDetails};
use crate::diagnose::problem::{Problem, Waiter};
use crate::diagnose::volume_info::{NodeAttachment, is_waiting};
use crate::safety::{Lookup, NodeName, printable};

impl Checks<'_> {
    pub fn attachment(&mut self, NodeAttachment { details, .. }: &NodeAttachment) {
        let (info, node) = (self.info, &details.node);
        let is_late = details.error.is_some() || self.has_lasted(details.since);
        let error = details.error.as_deref().map(printable);
        let error = error.map_or_else(String::new, |it| format!(": {it}"));
        if details.stage != AttachmentStage::Detaching {
            self.node_down(node);
        }
        match details.stage {
            AttachmentStage::Detaching if is_late => {
                self.add(Problem::DetachStuck(error), Some(node), details.since)
            }
            AttachmentStage::Detaching => {}
            _ if info.is_down(node, self.now) => {}
            AttachmentStage::Attached if info.is_unwanted_on(node) => self.unwanted(node),
            _ if info.disk == Some(Lookup::NotFound) => {
                self.add(Problem::VolumeMissing, Some(node), None)
            }
            AttachmentStage::Attached => self.established(details),
            AttachmentStage::Attaching if is_late => {
                self.obstacles(node, details.since);
                let target = info.instance_of(node);
                let other = info.holders().find(|it| Some(*it) != target);
                let problem = match other.filter(|_| info.is_single_node() && target.is_some()) {
                    Some(holder) => Problem::HeldElsewhere(info.holder(holder)),
                    None => Problem::AttachStuck(error),
                };
                self.add(problem, Some(node), details.since);
            }
            AttachmentStage::Attaching => {}
        }
    }

    /// If the node is down, or has been silent for longer than the person's own patience.
    pub fn node_down(&mut self, node: &NodeName) {
        let (info, details) = (self.info, self.info.node(node));
        let state = match details {
            None => "deleted",
            Some(_) if info.is_down(node, self.now) => "down",
            Some(_) if info.has_been_silent_for(node, self.patience, self.now) => "silent",
            Some(_) => return,
        };
        let since = details.and_then(|it| it.heartbeat);
        self.add(Problem::NodeDown(state), Some(node), since);
    }

    fn established(&mut self, details: &AttachmentDetails) {
        let (info, node) = (self.info, &details.node);
        if let Some(disk) = info.disk.as_ref().and_then(Lookup::found)
            && info.is_off(node)
        {
            let holders = info.holders().filter_map(|it| info.holder(it).node);
            let nodes = String::from_iter(holders.map(|it| format!(", which is node {it}")));
            return self.add(Problem::Drift(format!("{disk}{nodes}")), Some(node), None);
        }
        let is_unlisted = (info.listed_as.as_ref().zip(info.node(node)))
            .is_some_and(|(name, it)| !it.attached.contains(name));
        let waiting = info.pods_on(node).find(|it| is_waiting(it));
        // The entry follows the attach by a moment, and goes a moment before the detach.
        if let Some(pod) = waiting.filter(|_| is_unlisted)
            && let since = pod.since.max(details.since)
            && self.has_lasted(since)
        {
            self.add(Problem::NotInNodeStatus, Some(node), since);
        }
    }

    fn unwanted(&mut self, node: &NodeName) {
        let info = self.info;
        // While the disk is there, the pod that waits for it has a finding of its own.
        if self.pod_waiting_elsewhere().is_some() && !info.is_off(node) {
            return;
        }
        let state = match info.is_in_use_on(node) {
            _ if info.is_off(node) => "the cloud shows that its disk is not there",
            true => "the kubelet has not unmounted it",
            false => "Kubernetes has not asked for its detach",
        };
        self.add_if_awaited(Some(node), |waiter| Problem::Unwanted { state, waiter });
    }

    /// A disk that the cloud has on a machine, or a volume that a kubelet uses, with no VolumeAttachment.
    pub fn without_attachment(&mut self) {
        let info = self.info;
        for node in info.nodes.keys() {
            if info.attachment_on(node).is_none()
                && info.is_in_use_on(node)
                && info.is_unwanted_on(node)
                && !info.is_down(node, self.now)
            {
                let state = "the kubelet still lists it as in use";
                let waiter = Waiter::Nothing;
                self.push(true, Problem::Unwanted { state, waiter }, Some(node), None);
            }
        }
        let is_idle =
            info.attachments.is_empty() && info.pods.is_empty() && !info.is_attached_as_another;
        if let Some(holder) = info.holders().find(|_| is_idle).map(|it| info.holder(it)) {
            let node = holder.node.clone();
            self.add_if_awaited(node.as_ref(), |waiter| Problem::NoVolumeAttachment {
                holder,
                waiter,
            });
        }
    }

    /// Nothing records when a volume's last pod left, so with nothing that waits for the volume to
    /// go, we cannot tell one that is stuck from one that is about to be detached.
    fn add_if_awaited(&mut self, node: Option<&NodeName>, problem: impl FnOnce(Waiter) -> Problem) {
        match self.waiter(node) {
            Some((waiter, since)) => self.add_if_lasting(problem(waiter), node, since),
            None => self.push(true, problem(Waiter::Nothing), node, None),
        }
    }

    fn pod_waiting_elsewhere(&self) -> Option<&PodDetails> {
        let mut placed = self.info.pods.iter().filter(|it| it.node.is_some());
        Some(placed.find(|it| is_waiting(it) && self.info.is_single_node())?)
    }

    fn waiter(&self, node: Option<&NodeName>) -> Option<(Waiter, Since)> {
        let Some(volume) = &self.info.volume else {
            return Some((Waiter::VolumeGone, None));
        };
        // A Node may be deleted first and drained afterwards, so its pod may have left only just now.
        let replaced = self.info.pods.iter().filter_map(|it| it.since).max();
        let node_deleted = node.and_then(|it| self.info.node(it)?.deleted_at);
        let node_deleted = node_deleted.and(node_deleted.max(replaced));
        // A disk that is kept after its claim may have gone to a machine outside the cluster.
        let released = volume.released.as_ref().filter(|_| node.is_some());
        let waiters = [
            (self.pod_waiting_elsewhere()).map(|it| (Waiter::Pod, it.since)),
            node_deleted.map(|it| (Waiter::NodeDeletion, Some(it))),
            (volume.deleted_at).map(|it| (Waiter::VolumeDeletion, Some(it))),
            released.map(|it| (Waiter::ClaimGone, it.since)),
        ];
        let mut waiters = waiters.into_iter().flatten();
        (waiters.clone().find(|it| self.has_lasted(it.1))).or_else(|| waiters.next())
    }
}
