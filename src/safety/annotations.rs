//! What we store in annotations. The field names are a stored format, and must not change.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{AttachmentName, BootId, InstanceId, State, Uid, VolumeId};

/// On a PV, before each detach of ours. Until it expires, no Publish of the volume to `instance`
/// goes to the driver: a detach that landed after that Publish would pull the disk from a live writer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DetachIntent {
    pub instance: InstanceId,
    pub expires: Timestamp,
    pub owner: Owner,
}

/// A random name for the operation that wrote a [`DetachIntent`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Owner(pub String);

/// On a PV, after an Unpublish that ended with no sure result, so that the driver's own detach may
/// still land. It holds a Publish as a [`DetachIntent`] does, but nobody can remove it early.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LateDetach {
    pub instance: InstanceId,
    pub expires: Timestamp,
}

/// On a PV, the machine that its volume was last forced from. On our Lease, the last machine fenced.
/// On a Node, the machine that its provider ID wrongly names.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub instance: InstanceId,
    pub at: Timestamp,
}

/// On a Node, with our taint, so that any replica can tell when the taint may go.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Release {
    pub attachments: Vec<AttachmentName>,
    /// The last heartbeat before the release.
    pub heartbeat: Option<Timestamp>,
}

/// On a Node, when we first see a taint, since a taint seldom says when it was set. With it, any
/// later process can tell that the kubelet has sent a heartbeat since.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaintRecord {
    /// For each taint: a heartbeat later than this, by the node's own clock, disproves it.
    pub until: BTreeMap<String, Timestamp>,
}

/// On a VolumeAttachment, after an attach. It still names the volume and the machine when the PV
/// and the Node are gone.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AttachRecord {
    pub volume: VolumeId,
    pub instance: InstanceId,
    /// No earlier than the boot that the attach was made in.
    pub boot: Option<BootId>,
    /// No earlier than the attach.
    pub at: Timestamp,
}

/// On a VolumeAttachment: when our long waits began, so that a new process goes on with them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Waits {
    pub instance: InstanceId,
    /// The last boot in which the volume can have been mounted.
    pub mounted_in: Option<BootId>,
    /// Since when the attacher is known to have been done publishing this attachment.
    pub publishing_over: Option<Timestamp>,
    pub machine: Option<StateRecord>,
    pub replacement: Option<Box<Replacement>>,
    pub silence: Option<SilenceRecord>,
}

/// A machine that has taken the node's name, and has no attachment to keep its own record.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Replacement {
    pub instance: InstanceId,
    pub machine: StateRecord,
}

/// Since when the machine has been in one state.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StateRecord {
    /// Unknown for a machine that is not found.
    pub state: State,
    pub launched: Option<Timestamp>,
    /// For a Dying machine, its last heartbeat. After a later one it may have recovered unseen.
    pub heartbeat: Option<Timestamp>,
    pub since: Timestamp,
    /// Since when a plain detach has been under way.
    pub detaching: Option<Timestamp>,
}

/// Since when a kubelet has been silent while the brake on fencing was off.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SilenceRecord {
    pub heartbeat: Timestamp,
    pub since: Timestamp,
}

/// On a VolumeAttachment: the pods that have a dead mount of its volume, so that any leader can
/// evict them or count them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BrokenPods {
    /// The boot in which their mount died.
    pub boot: Option<BootId>,
    /// Whether the node may have rebooted since the attach. A pod's status may then have been from
    /// the earlier boot, so the pod is broken only while the same container runs, or while it crashes.
    pub after_reboot: bool,
    pub pods: Vec<BrokenPod>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BrokenPod {
    pub uid: Uid,
    pub running_since: Option<Timestamp>,
}
