//! Whether a volume is off a machine, and whether we may take it off.

use std::fmt;
use std::time::{Duration, Instant};

use super::limits::{FORCE_REPEAT, PLAIN_GRACE, READS_APART};
use super::{
    Access, AttachState, Attachment, CloudFault, InstanceId, Lookup, Machine, MachineEvidence,
    Note, Now, Owner, Policy, Progress, Reason, Span, State, Verdict, Volume, VolumeId,
};

/// A volume that should come off a machine, and why.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Case {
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
    /// A person asked for this detach.
    Operator { overrides_live: bool },
}

impl Cause {
    pub fn code(self) -> &'static str {
        match self {
            Self::Unpublish => "unpublish",
            Self::Publish(_) => "publish",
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

#[derive(Clone, Debug)]
pub struct DetachEvidence {
    pub case: Case,
    /// When the reads began.
    pub read_at: Now,
    pub volume: Lookup<Volume>,
    pub machine: Option<MachineEvidence>,
    /// Whether the same credentials can see some disk or machine of this cluster.
    pub in_scope: bool,
    pub publish: PublishActivity,
    pub progress: Progress,
    pub owner: Owner,
    pub note: Option<Note>,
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
            (Lookup::Found(volume), Some(holder)) => volume.attachment_to(holder),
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

pub fn decide_detach(evidence: &DetachEvidence, policy: &Policy, now: Now) -> Verdict<Detach> {
    match evidence.attachment() {
        Ok(None) => confirm(evidence, now),
        Ok(Some(attachment)) => remove(evidence, attachment, policy, now),
        Err(reason) => lacking_evidence(evidence, reason, now),
    }
}

/// Before we act, doubt hands the call back to the driver. Afterwards we owe a confirmation, so
/// doubt that may pass is waited out.
fn lacking_evidence(evidence: &DetachEvidence, reason: Reason, now: Now) -> Verdict<Detach> {
    let lasting =
        matches!(&reason, Reason::CloudUnreadable(CloudFault { kind, .. }) if kind.is_lasting());
    if evidence.progress.sent && !lasting {
        Verdict::wait(now.instant + READS_APART, reason)
    } else {
        Verdict::refuse(reason)
    }
}

/// OK is a fact: two reads, apart in time, with no attach that could overtake them.
fn confirm(evidence: &DetachEvidence, now: Now) -> Verdict<Detach> {
    if evidence.publish.in_flight {
        return Verdict::wait(now.instant + READS_APART, Reason::PublishInFlight);
    }
    // Nothing can be attached to a machine that is gone.
    let gone = evidence
        .holder(now)
        .is_some_and(|it| it.state == State::Gone);
    if let Some(settles) = evidence.publish.settles
        && evidence.read_at.instant < settles
        && !gone
    {
        return Verdict::wait(settles, Reason::PublishInFlight);
    }
    let second_read = evidence.progress.absent_since.unwrap_or(now.instant) + READS_APART;
    if evidence.read_at.instant < second_read {
        return Verdict::wait(second_read, Reason::Confirming);
    }
    Verdict::done(match evidence.volume {
        Lookup::NotFound => Reason::VolumeDeleted,
        _ => Reason::NotAttached,
    })
}

fn remove(
    evidence: &DetachEvidence,
    attachment: &Attachment,
    policy: &Policy,
    now: Now,
) -> Verdict<Detach> {
    let Some(facts) = &evidence.machine else {
        return Verdict::refuse(Reason::HolderUnnamed(attachment.clone()));
    };
    let machine = facts.judge(evidence.in_scope, now);
    if let Lookup::Failed(fault) = &facts.lookup {
        return lacking_evidence(evidence, Reason::CloudUnreadable(fault.clone()), now);
    }
    if is_root(attachment, facts) {
        return Verdict::refuse(Reason::RootDisk(machine.id));
    }
    if attachment.state == AttachState::Unknown {
        return Verdict::refuse(Reason::AttachmentUnknown(machine.id));
    }
    let grace = match allowance(evidence, &machine, policy) {
        Ok(grace) => grace,
        Err(reason) => return Verdict::refuse(reason),
    };
    if evidence.publish.supersedes {
        return Verdict::refuse(Reason::WantedAgain(machine.id));
    }
    if evidence.publish.in_flight {
        return Verdict::wait(now.instant + READS_APART, Reason::PublishInFlight);
    }
    let Some(plain_since) = evidence.progress.plain_since else {
        return permit(evidence, Step::Plain, machine, now);
    };
    let force_from = match grace {
        None => plain_since + PLAIN_GRACE,
        // A machine that may write gets its whole grace in this state, however old the detach.
        Some(grace) => {
            (plain_since + grace.max(PLAIN_GRACE)).max(facts.unchanged_since(now) + grace)
        }
    };
    if evidence.read_at.instant < force_from {
        let grace = Span(grace.unwrap_or_default().max(PLAIN_GRACE));
        return Verdict::wait(force_from, Reason::PlainPending { machine, grace });
    }
    if let Some(forced_at) = evidence.progress.forced_at
        && now.instant < forced_at + FORCE_REPEAT
    {
        return Verdict::wait(forced_at + FORCE_REPEAT, Reason::ForcePending(machine));
    }
    permit(evidence, Step::Force, machine, now)
}

fn is_root(attachment: &Attachment, machine: &MachineEvidence) -> bool {
    let root_device = machine
        .lookup
        .found()
        .and_then(|it| it.root_device.as_ref());
    attachment.reserved_for_root
        || (root_device.is_some() && root_device == attachment.device.as_ref())
}

/// Whether this cause allows a detach from this machine, and how long a machine that may still
/// write gets before a force.
fn allowance(
    evidence: &DetachEvidence,
    machine: &Machine,
    policy: &Policy,
) -> Result<Option<Duration>, Reason> {
    let shared = evidence.volume.found().is_some_and(|it| it.shared);
    match (evidence.case.cause, machine.state) {
        (_, State::Unknown) => Err(Reason::HolderUnknown(machine.clone())),
        (Cause::Publish(access), _) if shared || access != Access::SingleNode => {
            Err(Reason::SharedVolume(machine.clone()))
        }
        (_, State::Gone | State::Off) => Ok(None),
        (Cause::Unpublish | Cause::Operator { .. }, State::Dying)
        | (
            Cause::Operator {
                overrides_live: true,
            },
            State::Live,
        ) => Ok(Some(policy.force_after)),
        (_, State::Dying | State::Live) => Err(Reason::HolderMayWrite(machine.clone())),
    }
}

/// A detach may land late, so it is announced first, and permitted only on reads made after that.
fn permit(evidence: &DetachEvidence, step: Step, machine: Machine, now: Now) -> Verdict<Detach> {
    if let Some(note) = &evidence.note
        && let Some(until) = note.bars(&evidence.owner, &machine.id, now)
    {
        return Verdict::wait(now.instant_of(until), note.reason());
    }
    let detach = Detach {
        volume: evidence.case.volume.clone(),
        instance: machine.id.clone(),
        step,
    };
    let covered = evidence
        .note
        .as_ref()
        .is_some_and(|it| it.covers(&evidence.owner, evidence.read_at));
    let reason = Reason::Permitted { step, machine };
    if covered && evidence.announced == Some(step) {
        Verdict::act(detach, evidence.read_at, reason)
    } else {
        Verdict::prepare(detach, reason)
    }
}
