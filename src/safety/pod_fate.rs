//! What a release does to each pod of its node. The rule, a command's plan and a dry run all go by this.

use super::{HeldBack, NodeEvidence, Pod, PodStage};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PodFate {
    /// One of its volumes must stay.
    HeldBack,
    Deleted,
    /// The pod garbage collector deletes a terminating pod from a Node that is out of service.
    DeletedByKubernetes,
    /// Only a person may delete it.
    Left,
}

impl PodFate {
    /// `None` for a pod that the release does not concern.
    pub fn of(pod: &Pod, evidence: &NodeEvidence, held_back: &HeldBack) -> Option<Self> {
        let is_ours = evidence.pods_with_our_volumes().any(|it| it.uid == pod.uid);
        let taints = evidence.node_info.is_some() && held_back.cause.is_none();
        Some(match pod.stage {
            PodStage::ForceDeleted => return None,
            _ if is_ours && held_back.has_pod(pod) => Self::HeldBack,
            _ if is_ours && may_delete(pod, evidence, held_back) => Self::Deleted,
            PodStage::Terminating if taints => Self::DeletedByKubernetes,
            _ if is_ours => Self::Left,
            _ => return None,
        })
    }

    pub fn goes(self) -> bool {
        matches!(self, Self::Deleted | Self::DeletedByKubernetes)
    }
}

/// A pod that tolerates a Node which is not Ready could be put back on it without end.
pub(super) fn may_delete(pod: &Pod, evidence: &NodeEvidence, held_back: &HeldBack) -> bool {
    let has_untainted_node = evidence.node_info.is_some() && !is_tainted(evidence);
    let may_be_back = pod.tolerates_not_ready && pod.stage == PodStage::Waiting;
    pod.may_be_deleted() && !(may_be_back && has_untainted_node && held_back.cause.is_some())
}

pub(super) fn is_tainted(evidence: &NodeEvidence) -> bool {
    let node_info = evidence.node_info.as_ref();
    node_info.is_some_and(|it| it.node.tainted_by_us || it.node.foreign_taint.is_some())
}
