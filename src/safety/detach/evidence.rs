//! The question put to [`super::decide_detach`], and the evidence for it.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use jiff::Timestamp;

use super::Progress;
use crate::safety::{
    Access, Attachment, Capabilities, ClusterFault, DetachIntent, InstanceId, Lookup, Machine,
    MachineEvidence, NodeInfo, Now, Owner, PersistentVolume, Reason, Restraints, State,
    StateSource, Volume, VolumeAttachment, VolumeId,
};

/// A volume that should come off a machine, and why.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DetachCase {
    pub volume: VolumeId,
    /// `None` asks about every machine, and never allows a detach.
    pub holder: Option<InstanceId>,
    pub cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// Kubernetes asked for this detach.
    Unpublish,
    /// Kubernetes wants the volume on another machine.
    Publish(Access),
    /// Kubernetes asked for this detach, and the attacher is not getting it done.
    Unfinished,
    /// The machine is stuck dying, and its node is to be released.
    Release,
    /// A person asked for this detach.
    Operator { overrides_live: bool },
}

impl Cause {
    pub fn code(self) -> &'static str {
        match self {
            Self::Unpublish => "unpublish",
            Self::Publish(_) => "publish",
            Self::Unfinished => "unfinished",
            Self::Release => "release",
            Self::Operator { .. } => "operator",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Plain,
    Force,
}

impl Step {
    pub fn code(self) -> &'static str {
        match self {
            Self::Plain => "detach",
            Self::Force => "force_detach",
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Plain => "plain detach",
            Self::Force => "forced detach",
        })
    }
}

/// Always names the instance, so that a late request cannot hit the next holder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Detach {
    pub volume: VolumeId,
    pub instance: InstanceId,
    pub step: Step,
}

/// What is known of Publish calls for this volume and machine.
#[derive(Clone, Copy, Debug, Default)]
pub struct PublishActivity {
    pub in_flight: bool,
    /// Until when an ended one may still land, or be missing from reads.
    pub settles: Option<Instant>,
    /// Whether one arrived after the request that we are working on.
    pub supersedes: bool,
}

/// What the cluster adds.
#[derive(Clone, Debug, Default)]
pub struct ClusterContext {
    pub restraints: Restraints,
    /// The volume's attachments that concern the holder.
    pub attachments: Vec<Arc<VolumeAttachment>>,
    /// The node that the holder is.
    pub node_info: Option<NodeInfo>,
}

impl ClusterContext {
    /// The PV that carries the volume's note.
    pub fn pv(&self) -> Option<&PersistentVolume> {
        self.restraints.volumes.first()?.as_deref()
    }

    /// The times at which the cluster shows that `instance` existed.
    pub fn existed(&self, instance: &InstanceId) -> impl Iterator<Item = Timestamp> {
        let node = self
            .node_info
            .as_ref()
            .map(|it| &it.node)
            .filter(|it| it.provider.id() == Some(instance));
        let records = self.attachments.iter().filter_map(|it| it.record.as_ref());
        let deletions =
            (self.attachments.iter()).filter(move |it| it.published_to.id() == Some(instance));
        (records
            .filter(move |it| it.instance == *instance)
            .map(|it| it.at))
        .chain(node.and_then(|it| it.created))
        .chain(deletions.filter_map(|it| it.deleted_at))
    }
}

#[derive(Clone, Debug)]
pub struct DetachEvidence {
    pub case: DetachCase,
    pub capabilities: Capabilities,
    /// When the reads began.
    pub read_at: Now,
    pub volume: Lookup<Volume>,
    pub machine: Option<MachineEvidence>,
    /// Whether the same credentials can see some disk or machine of this cluster.
    pub in_scope: bool,
    /// Empty when there is no cluster. Read past the cache before any action or confirmation.
    pub context: Result<ClusterContext, ClusterFault>,
    pub publish: PublishActivity,
    /// Since when the detach has been asked for.
    pub asked_since: Instant,
    /// Since when we have known that the attacher is done publishing these attachments.
    pub quiet_since: Instant,
    pub progress: Progress,
    pub owner: Owner,
    pub intent: Option<DetachIntent>,
    /// The step that was announced just before these reads.
    pub announced: Option<Step>,
}

impl DetachEvidence {
    /// The attachment in question; `Ok(None)` if this read shows that there is none.
    pub fn attachment(&self) -> Result<Option<&Attachment>, Reason> {
        let attachment = match (&self.volume, &self.case.holder) {
            (Lookup::Failed(fault), _) => return Err(Reason::CloudUnreadable(fault.clone())),
            (Lookup::NotFound, _) if !self.in_scope => {
                return Err(Reason::ScopeUnproven(self.case.volume.clone()));
            }
            (Lookup::NotFound, _) => None,
            (Lookup::Found(volume), _) if volume.in_use_by_nobody => {
                return Err(Reason::InUseByNobody);
            }
            (Lookup::Found(volume), Some(holder)) => {
                match (volume.attachment_to(holder), volume.attachments.first()) {
                    // A driver's listing may not spell a node's ID as its calls do.
                    (None, Some(other))
                        if self.capabilities.state_source != StateSource::Cloud
                            && !self.progress.seen_attached =>
                    {
                        return Err(Reason::ListedElsewhere(other.clone()));
                    }
                    (attachment, _) => attachment,
                }
            }
            (Lookup::Found(volume), None) => volume.attachments.first(),
        };
        let instance = self.machine.as_ref().and_then(|it| it.lookup.found());
        let lists_it =
            instance.filter(|it| it.state != State::Gone && it.volumes.contains(&self.case.volume));
        match (attachment, lists_it) {
            (None, Some(instance)) => Err(Reason::Contradiction(instance.id.clone())),
            _ => Ok(attachment),
        }
    }

    /// Whether Kubernetes wants the volume on the holder, after all or again.
    pub fn is_wanted(&self) -> bool {
        let mut attachments = self.context.iter().flat_map(|it| &it.attachments);
        self.publish.supersedes || attachments.any(|it| !it.deleting)
    }

    /// An attacher makes one call at a time for an attachment, so its Publish is over once we see
    /// its Unpublish, or the error from one.
    pub fn publish_in_flight(&self) -> bool {
        let unseen = self.case.cause != Cause::Unpublish;
        let mut attachments = self.context.iter().flat_map(|it| &it.attachments);
        self.publish.in_flight
            || (unseen
                && attachments.any(|it| it.deleting && !it.attached && it.detach_error.is_none()))
    }

    pub fn holder(&self, now: Now) -> Option<Machine> {
        Some(self.machine.as_ref()?.judge(self.in_scope, now))
    }

    pub fn summary(&self, now: Now) -> String {
        let volume = match &self.volume {
            Lookup::Found(volume) => volume.to_string(),
            Lookup::NotFound => format!("{} was not found", self.case.volume),
            Lookup::Failed(fault) => fault.to_string(),
        };
        match self.holder(now) {
            Some(machine) => format!("{volume}; {machine}"),
            None => volume,
        }
    }
}
