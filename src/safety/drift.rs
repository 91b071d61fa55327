//! Whether Kubernetes is wrong to believe that a volume is attached.

use std::sync::Arc;
use std::time::Instant;

use jiff::Timestamp;

use super::limits::READ_LAG;
use super::{
    AccessMode, Attachment, BrokenPod, BrokenPods, Change, InstanceId, Lookup, Machine, Next,
    NodeInfo, Now, PersistentVolume, Pod, PodStage, Policy, Reason, Restraints, State, StateSource,
    Verdict, Volume, VolumeAttachment,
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
    pub pods: Vec<Pod>,
    /// Whether we have the right to evict.
    pub may_evict: bool,
    pub restraints: Restraints,
}

impl DriftEvidence {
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
        (self.pods.iter()).filter(move |it| {
            let has_mounts =
                it.stage == PodStage::Running || it.stage == PodStage::Waiting && it.is_crashing;
            same_machine && has_mounts && it.uses(&self.first.pv)
        })
    }

    /// Whether we restart this broken pod, or leave that to a person.
    pub fn evicts(&self, pod: &Pod, policy: &Policy) -> bool {
        policy.evict_pods && self.may_evict && pod.has_controller()
    }

    fn to_evict(&self, policy: &Policy) -> Option<BrokenPods> {
        let boot = self.node_info.as_ref()?.node.boot.clone();
        let attached_in = self.first.attachment.current_record();
        let is_same_boot = boot.is_some() && attached_in.is_some_and(|it| it.boot == boot);
        let evicted = self.broken_pods().filter(|it| self.evicts(it, policy));
        let pods = Vec::from_iter(evicted.map(|it| BrokenPod {
            uid: it.uid.clone(),
            running_since: it.running_since,
        }));
        (!pods.is_empty()).then_some(BrokenPods {
            boot,
            after_reboot: !is_same_boot,
            pods,
        })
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
    match &first.drift {
        Drift::Detached => {
            let other = evidence.disk.found().and_then(|it| it.attachments.first());
            if let Some(other) = other.filter(|_| evidence.state_source != StateSource::Cloud) {
                return Verdict::refuse(Reason::ListedElsewhere(other.clone()));
            }
        }
        Drift::Deleted => return Verdict::refuse(Reason::VolumeMissing),
        Drift::Elsewhere(holder) => {
            return Verdict::refuse(Reason::AttachedElsewhere(holder.clone()));
        }
        Drift::LeftBehind(old) => match evidence.state_of(Some(old)) {
            Some(machine) if machine.state.cannot_write() => {}
            Some(machine) => return Verdict::refuse(Reason::HolderMayWrite(machine.clone())),
            None => return Verdict::refuse(Reason::Unidentified),
        },
    }
    // A machine that has just died loses its disks before its Lease is overdue.
    if evidence
        .state_of(node_info.instance())
        .is_none_or(|it| it.state != State::Live)
    {
        return Verdict::done(Reason::Watching);
    }
    if let Err(reason) = evidence.restraints.check(policy) {
        return Verdict::refuse(reason);
    }
    let change = Change::MarkDetached(Arc::clone(attachment), evidence.to_evict(policy));
    Verdict::act(vec![change], evidence.read_at, Reason::MarkDetached)
}
