//! What a cloud says about disks and machines, in terms that every cloud shares.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{InstanceId, VolumeId};

/// The answer to a read. Not found is an answer; a failure is not.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Lookup<T> {
    Found(T),
    NotFound,
    Failed(CloudFault),
}

impl<T> Lookup<T> {
    pub fn found(&self) -> Option<&T> {
        match self {
            Self::Found(value) => Some(value),
            Self::NotFound | Self::Failed(_) => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// Will never run again.
    Gone,
    /// Not running, and will boot afresh.
    Off,
    /// On its way to Off or Gone, and may still write.
    Dying,
    /// May write now, or when it resumes.
    Live,
    /// We could not tell.
    Unknown,
}

impl State {
    pub fn cannot_write(self) -> bool {
        matches!(self, Self::Gone | Self::Off)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Instance {
    pub id: InstanceId,
    pub state: State,
    /// The cloud's own word for the state.
    pub status: String,
    /// Whether it is meant to be executing now, unlike a Live machine that is pending or hibernated.
    pub running: bool,
    /// `None` if its own record does not tell, and a further read must.
    pub health: Option<MachineHealth>,
    /// The machine type, which tells whether it has local disks.
    pub kind: Option<String>,
    /// Whether it has disks that a stop would wipe, if its own record tells.
    pub local_disks: Option<bool>,
    /// When it was last started.
    pub launched: Option<Timestamp>,
    /// Only where a new machine can take an old one's ID.
    pub incarnation: Option<Incarnation>,
    pub root_device: Option<String>,
    /// The disks that the machine's own record lists.
    pub volumes: Vec<VolumeId>,
    /// The disks that the cloud deletes if the machine is deleted.
    pub deleted_with_machine: Vec<VolumeId>,
    /// The disks that the cloud would delete if they were detached in the machine's present state.
    pub deleted_by_detach: Vec<VolumeId>,
}

/// Tells a machine from the others that have had its ID, or will have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Incarnation {
    pub serial: u64,
    pub created: Timestamp,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Volume {
    pub id: VolumeId,
    /// Whether the cloud lets several machines attach it at once.
    pub shared: bool,
    /// Every attachment that has not finished detaching.
    pub attachments: Vec<Attachment>,
    /// The cloud calls it in use, yet lists no attachment.
    pub in_use_by_nobody: bool,
}

impl Volume {
    pub fn attachment_to(&self, instance: &InstanceId) -> Option<&Attachment> {
        let mut attachments = self.attachments.iter();
        attachments.find(|it| it.instance.as_ref() == Some(instance))
    }
}

impl fmt::Display for Volume {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((first, rest)) = self.attachments.split_first() else {
            return write!(f, "{} is attached nowhere", self.id);
        };
        write!(f, "{} is held by {first}", self.id)?;
        rest.iter().try_for_each(|it| write!(f, " and {it}"))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attachment {
    /// `None` when the holder is a service of the cloud's own.
    pub instance: Option<InstanceId>,
    pub state: AttachState,
    pub device: Option<String>,
    /// Whether the device name is one that the cloud keeps for root disks.
    pub reserved_for_root: bool,
    pub since: Option<Timestamp>,
}

impl fmt::Display for Attachment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.instance {
            Some(instance) => write!(f, "{instance} ({})", self.state),
            None => write!(f, "a service of the cloud ({})", self.state),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum AttachState {
    Attaching,
    Attached,
    Detaching,
    /// Asked to detach, but the guest still has it mounted.
    Busy,
    Unknown,
}

impl AttachState {
    pub fn is_detaching(self) -> bool {
        matches!(self, Self::Detaching | Self::Busy)
    }
}

impl fmt::Display for AttachState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Attaching => "attaching",
            Self::Attached => "attached",
            Self::Detaching => "detaching",
            Self::Busy => "busy",
            Self::Unknown => "in an unknown state",
        })
    }
}

/// How many nodes may use a volume at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AccessMode {
    SingleNode,
    MultiNode,
    Unknown,
}

/// A failed cloud call. It holds none of the cloud's free text, which can quote credentials.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{action} {kind}: {detail}")]
pub struct CloudFault {
    /// The call, by the name that the cloud's access policies use.
    pub action: &'static str,
    pub kind: FaultKind,
    pub detail: String,
}

impl CloudFault {
    pub fn new(action: &'static str, kind: FaultKind, detail: impl Into<String>) -> Self {
        Self {
            action,
            kind,
            detail: detail.into(),
        }
    }

    pub fn malformed(action: &'static str) -> Self {
        Self::new(
            action,
            FaultKind::Unanswered,
            "the answer is incomplete or malformed",
        )
    }

    pub fn expired(action: &'static str) -> Self {
        Self::new(action, FaultKind::Expired, "its evidence had grown too old")
    }

    /// The fault of a read or a login that came before the change `action`. The change itself was
    /// never sent, so it must not count as one that went unanswered and may still land.
    pub fn before(self, action: &'static str) -> Self {
        match self.kind {
            FaultKind::Unanswered => Self::new(action, FaultKind::Expired, self.to_string()),
            _ => self,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FaultKind {
    /// No credentials, region or usable endpoint.
    #[error("was not sent")]
    Unconfigured,
    #[error("was denied")]
    Denied,
    #[error("was throttled")]
    Throttled,
    /// It never left: its permit ran out, or what had to come first went unanswered.
    #[error("was held back")]
    Expired,
    /// The cloud understood, and said no.
    #[error("was rejected")]
    Rejected,
    /// A timeout, a lost connection or a server error: a change may still take effect.
    #[error("failed")]
    Unanswered,
}

impl FaultKind {
    /// Whether a change that ended so may still take effect.
    pub fn may_still_land(self) -> bool {
        self == Self::Unanswered
    }

    /// Whether a person must act before a retry can work.
    pub fn is_lasting(self) -> bool {
        matches!(self, Self::Unconfigured | Self::Denied)
    }
}

/// Outside text, cut short and with control characters escaped, fit for a log or a terminal.
pub fn printable(text: &str) -> String {
    const LONGEST: usize = 200;
    escaped(&String::from_iter(text.chars().take(LONGEST)))
}

/// The same, for text that is of no use unless it is whole.
pub fn escaped(text: &str) -> String {
    let mut shown = String::new();
    for character in text.chars() {
        match character {
            '"' | '\'' | '\\' => shown.push(character),
            _ => shown.extend(character.escape_debug()),
        }
    }
    shown
}

/// What a platform's own checks say of a machine that it shows as running.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MachineHealth {
    NoFault,
    Impaired(Impairment),
    /// The platform has no checks, or does not show them to us. The text says which.
    Unreported(&'static str),
    Unread(CloudFault),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Impairment {
    /// In the platform's own terms.
    pub what: &'static str,
    /// The latest time at which it can have begun. `None` if the platform does not date it.
    pub began_by: Option<Timestamp>,
    /// The platform would accept a stop, but carry it out only when the machine's host is back.
    pub blocks_stop: bool,
}

impl MachineHealth {
    pub const fn impaired(what: &'static str, began_by: Option<Timestamp>) -> Self {
        Self::Impaired(Impairment {
            what,
            began_by,
            blocks_stop: false,
        })
    }
}

impl fmt::Display for Impairment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.what)?;
        (self.began_by.iter()).try_for_each(|it| write!(f, " by {it:.0}"))
    }
}
