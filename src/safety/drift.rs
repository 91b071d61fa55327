//! Whether Kubernetes is wrong to believe that a volume is attached.

use std::sync::Arc;
use std::time::Instant;

use jiff::Timestamp;

use super::limits::READ_LAG;
use super::{
    AccessMode, Attachment, BrokenPod, BrokenPods, Change, FollowUp, InstanceId, Lookup, Machine,
    Next, NodeInfo, Now, PersistentVolume, Pod, PodStage, Policy, Reason, Restraints, State,
    StateSource, Verdict, Volume, VolumeAttachment,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Drift {
    /// The disk is not on the node, nor anywhere that would matter.
    Detached,
    /// The disk is still on a machine that has since lost the node's name to another.
    LeftBehind(InstanceId),
    Elsewhere(Attachment),
    Deleted,
}

impl Drift {
    /// What one read shows; `None` if all is well, or we cannot tell.
    pub fn of(
        attachment: &VolumeAttachment,
        pv: &PersistentVolume,
        node_info: &NodeInfo,
        disk: &Lookup<Volume>,
    ) -> Option<Self> {
        let current = node_info
            .instance()
            .filter(|_| attachment.is_established())?;
        let disk = match disk {
            Lookup::Found(disk)
                if !disk.in_use_by_nobody && disk.attachment_to(current).is_none() =>
            {
                disk
            }
            Lookup::NotFound => return Some(Self::Deleted),
            Lookup::Found(_) | Lookup::Failed(_) => return None,
        };
        Some(match disk.attachments.first() {
            None => Self::Detached,
            Some(_) if pv.access == AccessMode::MultiNode => Self::Detached,
            Some(Attachment {
                instance: Some(old),
                ..
            }) if Some(old) == attachment.instance() => Self::LeftBehind(old.clone()),
            Some(other) => Self::Elsewhere(other.clone()),
        })
    }
}

/// A drift that only one read has shown so far.
#[derive(Clone, Debug)]
pub struct SuspectedDrift {
    /// As it was before the cloud was read.
    pub attachment: Arc<VolumeAttachment>,
    pub pv: Arc<PersistentVolume>,
    pub drift: Drift,
    pub seen_at: Instant,
}

impl SuspectedDrift {
    /// `None` also for a silent node, which is a matter for the release.
    pub fn of(
        (attachment, pv): (&Arc<VolumeAttachment>, &Arc<PersistentVolume>),
        node_info: &NodeInfo,
        disk: &Lookup<Volume>,
        now: Now,
    ) -> Option<Self> {
        node_info.heartbeat.filter(|it| !it.is_overdue(now))?;
        Some(Self {
            drift: Drift::of(attachment, pv, node_info, disk)?,
            attachment: Arc::clone(attachment),
            pv: Arc::clone(pv),
            seen_at: now.instant,
        })
    }
}

#[derive(Clone, Debug)]
pub struct DriftEvidence {
    pub first: SuspectedDrift,
    pub read_at: Now,
    pub attachment: Option<Arc<VolumeAttachment>>,
    pub node_info: Option<NodeInfo>,
    pub disk: Lookup<Volume>,
    pub state_source: StateSource,
    /// The node's machine, and the one that the disk was left on, if any.
    pub machines: Vec<Machine>,
    /// When the node's machine was made, where it can have taken an old one's ID.
    pub created: Option<Timestamp>,
    /// Whether the own record of the node's machine lists the disk.
    pub machine_lists_disk: bool,
    /// Every PV that names the volume, read past the cache. They all share one attachment to a node.
    pub pvs: Vec<Arc<PersistentVolume>>,
    /// The node's pods; `None` if we may not list them.
    pub pods: Option<Vec<Pod>>,
    /// Whether we have the right to evict.
    pub may_evict: bool,
    pub restraints: Restraints,
}

impl DriftEvidence {
    /// The node's pods that use the volume.
    pub fn users(&self) -> impl Iterator<Item = &Pod> {
        let bound = self.pvs.iter().filter(|it| !it.is_released);
        (self.pods.iter().flatten()).filter(move |pod| bound.clone().any(|it| pod.uses(it)))
    }

    /// Whether we know that no pod of the node has a use for the volume. A driver's listing may leave out
    /// a node that has it, and to delete the attachment would then pull the disk, so that never counts.
    pub fn is_unwanted(&self) -> bool {
        let can_tell = self.pods.is_some() || self.pvs.iter().all(|it| it.is_released);
        self.state_source == StateSource::Cloud
            && can_tell
            && !self.pvs.is_empty()
            && self.users().next().is_none()
    }

    /// The pods whose mount died with the detach. On a new machine there was none to die.
    pub fn broken_pods(&self) -> impl Iterator<Item = &Pod> {
        let attachment = &self.first.attachment;
        let attached = attachment.current_record().map(|it| it.at);
        let same_machine = (self.node_info.as_ref())
            .is_some_and(|it| it.instance() == attachment.instance())
            && self
                .created
                .zip(attached)
                .is_none_or(|(created, at)| created < at);
        self.users().filter(move |it| {
            let has_mounts =
                it.stage == PodStage::Running || it.stage == PodStage::Waiting && it.is_crashing;
            same_machine && has_mounts
        })
    }

    /// Whether we restart this broken pod, or leave that to a person.
    pub fn evicts(&self, pod: &Pod, policy: &Policy) -> bool {
        policy.evict_pods && self.may_evict && pod.has_controller()
    }

    /// What our record of the broken pods must become; `None` if it already has them all.
    pub fn new_record(&self) -> Option<BrokenPods> {
        let (node, attachment) = (&self.node_info.as_ref()?.node, &self.first.attachment);
        let old = (attachment.broken_pods.as_deref()).filter(|it| it.boot == node.boot);
        let is_on_record = |pod: &&Pod| old.is_some_and(|it| it.has(pod));
        let mut added = (self.broken_pods().filter(|it| !is_on_record(it))).peekable();
        added.peek()?;
        let kept = self.pods.iter().flatten().filter(is_on_record);
        let pods = kept.chain(added).map(|it| BrokenPod {
            uid: it.uid.clone(),
            running_since: it.running_since,
        });
        let attached_in = attachment.current_record();
        let is_same_boot =
            node.boot.is_some() && attached_in.is_some_and(|it| it.boot == node.boot);
        Some(BrokenPods {
            boot: node.boot.clone(),
            after_reboot: !is_same_boot && old.is_none_or(|it| it.after_reboot),
            pods: pods.collect(),
        })
    }

    /// For a preview. A controller starts again if anyone writes to the attachment between its two
    /// reads, but a person must still be told of the drift.
    pub fn with_second_read_only(mut self) -> Self {
        if let Some(attachment) = self.attachment.clone() {
            self.first.attachment = attachment;
        }
        if let Some(drift) = self.second_read() {
            self.first.drift = drift;
        }
        self
    }

    /// What the second read shows, if the attachment has not changed since the first.
    fn second_read(&self) -> Option<Drift> {
        let first = &self.first;
        let attachment =
            (self.attachment.as_ref()).filter(|it| it.version == first.attachment.version)?;
        Drift::of(attachment, &first.pv, self.node_info.as_ref()?, &self.disk)
    }

    fn state_of(&self, id: Option<&InstanceId>) -> Option<&Machine> {
        self.machines.iter().find(|it| Some(&it.id) == id)
    }
}

pub fn decide_drift(evidence: &DriftEvidence, policy: &Policy, now: Now) -> Verdict<Vec<Change>> {
    // An earlier second read could still be lagging behind a new attach.
    if evidence.read_at.instant < evidence.first.seen_at + READ_LAG {
        return Verdict::done(Reason::Watching);
    }
    judge(evidence, policy, now)
}

/// What [`decide_drift`] would say if the drift lasted; done only if it is over. It permits nothing.
pub fn preview_drift(evidence: &DriftEvidence, policy: &Policy, now: Now) -> Verdict<()> {
    let Verdict { next, reason, .. } = judge(evidence, policy, now);
    match (next, &evidence.disk, evidence.machines.first()) {
        (Next::Act(_), ..) => Verdict::prepare((), reason),
        (Next::Done(_), Lookup::Failed(fault), _) => {
            Verdict::refuse(Reason::CloudUnreadable(fault.clone()))
        }
        (Next::Done(_), _, Some(machine)) if evidence.second_read().is_some() => {
            Verdict::refuse(Reason::HolderUnknown(machine.clone()))
        }
        (Next::Done(_), ..) => Verdict::done(reason),
        _ => Verdict::refuse(reason),
    }
}

fn judge(evidence: &DriftEvidence, policy: &Policy, now: Now) -> Verdict<Vec<Change>> {
    let first = &evidence.first;
    let (Some(attachment), Some(node_info)) = (&evidence.attachment, &evidence.node_info) else {
        return Verdict::done(Reason::Watching);
    };
    // A node that is not alive is a matter for the release.
    if evidence.second_read().as_ref() != Some(&first.drift) || !node_info.is_alive(now) {
        return Verdict::done(Reason::Watching);
    }
    let machine = evidence.state_of(node_info.instance());
    let live = machine.filter(|it| it.state == State::Live);
    // A driver's listing may have another name for the node. The cloud's "not found" counts, since
    // the same credentials see the node's machine.
    let is_by_cloud = evidence.state_source == StateSource::Cloud;
    let (is_proved_off, is_unwanted) = (is_by_cloud && live.is_some(), evidence.is_unwanted());
    match &first.drift {
        Drift::Detached => {
            let other = evidence.disk.found().and_then(|it| it.attachments.first());
            if let Some(other) = other.filter(|_| evidence.state_source != StateSource::Cloud) {
                return Verdict::refuse(Reason::ListedElsewhere(other.clone()));
            }
        }
        Drift::Deleted | Drift::Elsewhere(_) if is_unwanted && is_proved_off => {}
        Drift::Deleted => return Verdict::refuse(Reason::VolumeMissing),
        Drift::Elsewhere(holder) => {
            let refusal = Verdict::refuse(Reason::AttachedElsewhere(holder.clone()));
            return match is_proved_off {
                true => refusal.with(FollowUp::RecordBrokenPods),
                false => refusal,
            };
        }
        Drift::LeftBehind(old) => match evidence.state_of(Some(old)) {
            Some(machine) if machine.state.cannot_write() => {}
            Some(machine) => return Verdict::refuse(Reason::HolderMayWrite(machine.clone())),
            None => return Verdict::refuse(Reason::Unidentified),
        },
    }
    // A machine that has just died loses its disks before its Lease is overdue.
    let Some(machine) = live else {
        return Verdict::done(Reason::Watching);
    };
    if let Err(reason) = evidence.restraints.check(policy) {
        return Verdict::refuse(reason).with(FollowUp::RecordBrokenPods);
    }
    let attachment = Arc::clone(attachment);
    if !is_unwanted {
        let change = Change::MarkDetached(attachment, evidence.new_record());
        return Verdict::act(vec![change], evidence.read_at, Reason::MarkDetached);
    }
    // The deletion has the driver detach, which would pull the disk if it were there after all.
    if evidence.machine_lists_disk {
        return Verdict::refuse(Reason::Contradiction(machine.id.clone()));
    }
    let change = Change::DeleteAttachment(attachment);
    Verdict::act(vec![change], evidence.read_at, Reason::DeleteUnwanted)
}
