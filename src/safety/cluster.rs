//! What Kubernetes says, cut down to what the rules use and to the drivers that we cover.

use std::fmt;

use jiff::Timestamp;

use super::{
    AccessMode, AttachRecord, AttachmentName, BootId, BrokenPods, DetachIntent, DriverName,
    InstanceId, LateDetach, NodeName, PvName, Release, TaintRecord, Uid, Version, VolumeId, Waits,
};

/// How an object names a machine.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum MachineRef {
    #[default]
    Absent,
    /// Not an ID of our cloud, so we cannot ask about it.
    Foreign,
    /// A CSI node ID that is not meant to name a machine, such as the Node's own name.
    Opaque,
    Id(InstanceId),
}

impl MachineRef {
    pub fn id(&self) -> Option<&InstanceId> {
        match self {
            Self::Id(id) => Some(id),
            Self::Absent | Self::Foreign | Self::Opaque => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    pub name: NodeName,
    pub version: Version,
    pub created: Option<Timestamp>,
    /// The signs that someone is about to end its machine, such as an autoscaler's taint. Each is
    /// a reason to ask the cloud, and none is proof.
    pub notices: Vec<&'static str>,
    pub provider: MachineRef,
    /// Its kubelet was heard while that machine was down, so it runs on another.
    pub has_wrong_provider: bool,
    pub boot: Option<BootId>,
    pub ready: bool,
    pub control_plane: bool,
    pub opted_out: bool,
    /// Our drivers' volumes that the kubelet has mounted, or is about to.
    pub in_use: Vec<VolumeId>,
    /// Our drivers' volumes that the kubelet has been told it may mount.
    pub attached: Vec<VolumeId>,
    /// Whether any volume is attached that we cannot detach.
    pub has_other_volumes: bool,
    pub tainted_by_us: bool,
    pub foreign_taint: Option<TaintEffect>,
    /// Its out-of-service and shutdown taints, ours included.
    pub death_taints: Vec<DeathTaint>,
    pub taint_record: Option<TaintRecord>,
    pub release: Option<Release>,
}

/// A taint which says that a Node's machine is off.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeathTaint {
    /// Its key, value, effect and time, which together tell it from any other.
    pub text: String,
    pub kind: DeathTaintKind,
    /// Most taints do not say when they were set.
    pub added: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeathTaintKind {
    Ours,
    /// Someone else's out-of-service taint.
    OutOfService,
    /// The cloud controller's.
    Shutdown,
}

/// The effect of someone else's out-of-service taint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TaintEffect {
    NoExecute,
    Other,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClaimName {
    pub namespace: String,
    pub name: String,
}

impl fmt::Display for ClaimName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// How much we can do for a volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VolumeKind {
    /// A volume source says where it is, and can detach it.
    Sourced,
    /// We can only release its node. Kubernetes and its driver do any detach.
    Unsourced,
    /// It exists on one node alone, so its pod has nowhere else to go.
    Local,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PersistentVolume {
    pub name: PvName,
    pub version: Version,
    /// `None` for a volume that no CSI driver serves, such as an in-tree NFS share.
    pub driver: Option<DriverName>,
    pub kind: VolumeKind,
    /// As written, since VolumeAttachments are named after it.
    pub handle: String,
    pub volume: VolumeId,
    pub access: AccessMode,
    pub claim: Option<(ClaimName, Uid)>,
    /// Its claim has been deleted. A new claim of the same name is not bound to it.
    pub is_released: bool,
    pub storage_class: Option<String>,
    pub intent: Option<DetachIntent>,
    pub late_detaches: Vec<LateDetach>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VolumeAttachment {
    pub name: AttachmentName,
    pub uid: Uid,
    pub version: Version,
    pub driver: DriverName,
    pub has_volume_source: bool,
    pub node: NodeName,
    pub pv: Option<PvName>,
    /// The machine that the attacher last published to.
    pub published_to: MachineRef,
    pub attached: bool,
    pub deleting: bool,
    /// When it was made, and when its deletion began, by the API server's clock.
    pub created: Option<Timestamp>,
    pub deleted_at: Option<Timestamp>,
    pub has_finalizer: bool,
    pub attach_error: Option<AttacherError>,
    pub detach_error: Option<AttacherError>,
    pub record: Option<AttachRecord>,
    pub waits: Option<Box<Waits>>,
    pub broken_pods: Option<Box<BrokenPods>>,
}

impl VolumeAttachment {
    /// The machine that this attachment is about.
    pub fn instance(&self) -> Option<&InstanceId> {
        match &self.published_to {
            MachineRef::Absent | MachineRef::Opaque => self.record.as_ref().map(|it| &it.instance),
            named => named.id(),
        }
    }

    /// Our record, unless the volume has been published to another machine since.
    pub fn current_record(&self) -> Option<&AttachRecord> {
        self.record
            .as_ref()
            .filter(|it| Some(&it.instance) == self.instance())
    }

    /// Our stored waits, unless the volume has been published to another machine since.
    pub fn current_waits(&self) -> Option<&Waits> {
        (self.waits.as_deref()).filter(|it| Some(&it.instance) == self.instance())
    }

    /// Whether the attacher is still attaching or detaching, and only we can finish that. A sidecar
    /// sees every call that the attacher is able to make, and deals with a stuck one there.
    pub fn needs_reconciler(&self, standalone: bool) -> bool {
        let no_call = self.deleting && self.detach_error == Some(AttacherError::CouldNotCall);
        self.has_finalizer && (no_call || standalone)
    }

    pub fn mounted_in(&self) -> Option<&BootId> {
        self.current_waits()?.mounted_in.as_ref()
    }

    /// Whether Kubernetes takes the volume to be on the node, and wants it there.
    pub fn is_established(&self) -> bool {
        self.attached && !self.deleting
    }

    /// Whether the attacher is backing off from its present task.
    pub fn is_failing(&self) -> bool {
        if self.deleting {
            self.detach_error.is_some()
        } else {
            !self.attached && self.attach_error.is_some()
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttacherError {
    /// It could not make the call: the PV, a Secret or the node's ID is missing.
    CouldNotCall,
    /// The driver is busy with another call.
    Aborted,
    Failed,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub uid: Uid,
    pub claims: Vec<String>,
    /// Its own spec names storage outside the node that it may write to, such as an NFS share.
    pub has_inline_storage: bool,
    /// The controller that would replace it.
    pub owner: Option<Uid>,
    /// A DaemonSet's, which no pod on another node takes the place of.
    pub is_daemon: bool,
    /// It tolerates the out-of-service taint, was put on the node by its own template, or is known
    /// to have a local volume.
    pub means_to_stay: bool,
    /// The scheduler may put it on a node that is not Ready.
    pub tolerates_not_ready: bool,
    pub stage: PodStage,
    /// When the oldest of its running containers started.
    pub running_since: Option<Timestamp>,
    /// A container has failed, or failed to start, so kubelet has mounted the pod's volumes.
    pub is_crashing: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PodStage {
    /// No container runs.
    Waiting,
    Running,
    Terminating,
    /// Deleted with no grace, and kept only by a finalizer.
    ForceDeleted,
    /// Succeeded or failed, so it holds no volume.
    Finished,
}

impl Pod {
    pub fn has_controller(&self) -> bool {
        self.owner.is_some()
    }

    /// Nothing would replace a pod that has no controller.
    pub fn may_be_deleted(&self) -> bool {
        self.has_controller() && !self.means_to_stay
    }

    /// Whether deleting it now would have another pod start in its place, on another node.
    pub fn would_be_replaced(&self) -> bool {
        self.may_be_deleted() && !self.is_daemon && self.stage != PodStage::ForceDeleted
    }

    pub fn claim_names(&self) -> impl Iterator<Item = ClaimName> {
        self.claims.iter().map(|name| ClaimName {
            namespace: self.namespace.clone(),
            name: name.clone(),
        })
    }

    pub fn uses(&self, pv: &PersistentVolume) -> bool {
        let named = |(claim, _): &(ClaimName, Uid)| {
            claim.namespace == self.namespace && self.claims.contains(&claim.name)
        };
        self.stage != PodStage::Finished && pv.claim.as_ref().is_some_and(named)
    }
}

impl fmt::Display for Pod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ClusterFault {
    #[error("the object changed meanwhile, or does not exist")]
    Conflict,
    #[error("not allowed: {0}")]
    Denied(String),
    #[error("the first read of the cluster has not finished")]
    NotSynced,
    #[error("{0}")]
    Failed(String),
}

impl ClusterFault {
    /// Whether a person must act before a retry can work.
    pub fn is_lasting(&self) -> bool {
        matches!(self, Self::Denied(_))
    }
}

#[cfg(test)]
impl Node {
    /// Ready, with no machine, volume or taint.
    pub fn bare(name: NodeName, version: Version) -> Self {
        Self {
            name,
            version,
            created: None,
            notices: Vec::new(),
            provider: MachineRef::Absent,
            has_wrong_provider: false,
            boot: None,
            ready: true,
            control_plane: false,
            opted_out: false,
            in_use: Vec::new(),
            attached: Vec::new(),
            has_other_volumes: false,
            tainted_by_us: false,
            foreign_taint: None,
            death_taints: Vec::new(),
            taint_record: None,
            release: None,
        }
    }
}
