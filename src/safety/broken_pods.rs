//! When the controller evicts the pods that ran on a disk while it was detached.

use super::{
    AttachState, BrokenPod, BrokenPods, Change, EvictionRecord, Lookup, NodeInfo, Now, Pod,
    PodStage, Policy, Reason, Restraints, Verdict, Volume, VolumeAttachment, WaitFor, is_paced,
};

impl BrokenPods {
    /// Only a new pod or a new boot gets a new mount, so the same pod is still broken.
    pub fn has(&self, pod: &Pod) -> bool {
        let has_same_mount = |it: &BrokenPod| {
            let is_same_run = it.running_since.is_some() && it.running_since == pod.running_since;
            !self.after_reboot || is_same_run || pod.is_crashing
        };
        matches!(pod.stage, PodStage::Running | PodStage::Waiting)
            && (self.pods.iter()).any(|it| it.uid == pod.uid && has_same_mount(it))
    }
}

/// All of it is read past the cache.
#[derive(Clone, Debug)]
pub struct EvictionEvidence {
    pub read_at: Now,
    pub attachment: VolumeAttachment,
    pub node_info: Option<NodeInfo>,
    pub pods: Vec<Pod>,
    /// Read only if a pod could be evicted.
    pub disk: Option<Lookup<Volume>>,
    pub restraints: Restraints,
}

impl EvictionEvidence {
    /// The pods on record that are still there, and still have the dead mount.
    pub fn broken_pods(&self) -> Vec<&Pod> {
        let same_boot = |it: &&BrokenPods| {
            (self.node_info.as_ref()).is_some_and(|info| info.node.boot == it.boot)
        };
        let record = self.attachment.broken_pods.as_deref().filter(same_boot);
        let is_broken = |pod: &&Pod| record.is_some_and(|it| it.has(pod));
        self.pods.iter().filter(is_broken).collect()
    }

    /// Whether any verdict depends on where the disk is. A pod may wait for a person for days.
    pub fn needs_cloud(&self, policy: &Policy) -> bool {
        policy.evict_pods
            && self.attachment.is_established()
            && self.restraints.check(policy).is_ok()
            && self.broken_pods().into_iter().any(Pod::has_controller)
    }

    fn is_attached_again(&self) -> bool {
        let instance = self.node_info.as_ref().and_then(NodeInfo::instance);
        let disk = self.disk.as_ref().and_then(Lookup::found);
        let held = (disk.zip(instance)).and_then(|(it, id)| it.attachment_to(id));
        self.attachment.is_established() && held.is_some_and(|it| it.state == AttachState::Attached)
    }
}

/// `history`: the evictions of this term of leadership.
pub fn decide_eviction(
    pod: &Pod,
    evidence: &EvictionEvidence,
    history: &[EvictionRecord],
    policy: &Policy,
) -> Verdict<Vec<Change>> {
    let now = evidence.read_at;
    if !evidence.broken_pods().contains(&pod) {
        return Verdict::done(Reason::Watching);
    }
    if !policy.evict_pods || !pod.has_controller() {
        Verdict::refuse(Reason::PodNeedsRestart)
    } else if let Err(reason) = evidence.restraints.check(policy) {
        Verdict::refuse(reason)
    } else if !evidence.is_attached_again() {
        // While the disk cannot be attached, a new pod would only wait for it.
        Verdict::wait(now.instant, WaitFor::Attach, Reason::PodNeedsRestart)
    } else if is_paced(pod, history, now) {
        Verdict::wait(now.instant, WaitFor::Others, Reason::PodNeedsRestart)
    } else {
        Verdict::act(vec![Change::EvictPod(pod.clone())], now, Reason::EvictPod)
    }
}
