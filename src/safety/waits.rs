//! When our long waits began, kept on the VolumeAttachment so that a restart or a new leader goes
//! on with them. A record that does not fit what we see now is ignored, and the wait starts anew.

use std::sync::Arc;
use std::time::Instant;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::limits::CLOCK_SKEW;
use super::{
    BootId, DetachEvidence, InstanceId, Lookup, MachineEvidence, NodeEvidence, NodeInfo, Now,
    Reason, State, VolumeAttachment,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Waits {
    pub instance: InstanceId,
    /// See [`last_mount_boot`](super::last_mount_boot).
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

/// An attachment as it was read, and the record that it should carry.
pub type WaitsUpdate = (Arc<VolumeAttachment>, Waits);

impl Waits {
    /// `None` if `edit` changes nothing, or the attachment names no machine.
    pub fn update(
        attachment: &Arc<VolumeAttachment>,
        edit: impl FnOnce(&mut Self),
    ) -> Option<WaitsUpdate> {
        let blank = Self {
            instance: attachment.instance()?.clone(),
            mounted_in: None,
            publishing_over: None,
            machine: None,
            replacement: None,
            silence: None,
        };
        let old = attachment.current_waits().unwrap_or(&blank);
        let mut new = old.clone();
        edit(&mut new);
        (new != *old).then(|| (Arc::clone(attachment), new))
    }

    fn record_of(&self, instance: &InstanceId) -> Option<&StateRecord> {
        match &self.replacement {
            _ if self.instance == *instance => self.machine.as_ref(),
            Some(it) if it.instance == *instance => Some(&it.machine),
            _ => None,
        }
    }
}

impl StateRecord {
    fn of(machine: &MachineEvidence, node_info: Option<&NodeInfo>, now: Now) -> Option<Self> {
        let (state, launched) = match &machine.lookup {
            Lookup::Found(instance) => (instance.state, instance.launched),
            Lookup::NotFound => (State::Unknown, None),
            Lookup::Failed(_) => return None,
        };
        let heartbeat = match node_info {
            Some(node_info) if state == State::Dying => node_info.heartbeat?.renewed,
            _ => None,
        };
        Some(Self {
            state,
            launched,
            heartbeat,
            since: (machine.lookup.found())
                .map_or(now.wall, |_| now.wall_at(machine.unchanged_since(now))),
            detaching: None,
        })
    }

    fn is_continued_by(&self, later: &Self) -> bool {
        (self.state, self.launched, self.heartbeat)
            == (later.state, later.launched, later.heartbeat)
    }

    /// The stored record if it still holds, and otherwise this one.
    fn or_stored(&self, stored: Option<Self>) -> Self {
        // A wrong clock's record would never come due.
        let is_far_ahead = |it: &Self| {
            it.since
                .checked_sub(CLOCK_SKEW)
                .is_ok_and(|it| it > self.since)
        };
        (stored.filter(|it| it.is_continued_by(self) && !is_far_ahead(it)))
            .unwrap_or_else(|| self.clone())
    }
}

/// The records that still hold for `machine`.
fn valid_records<'a>(
    attachments: impl IntoIterator<Item = &'a Arc<VolumeAttachment>>,
    machine: &MachineEvidence,
    node_info: Option<&NodeInfo>,
    now: Now,
) -> Vec<&'a StateRecord> {
    let present = StateRecord::of(machine, node_info, now);
    (attachments.into_iter())
        .filter_map(|it| it.current_waits()?.record_of(&machine.id))
        .filter(|it| present.as_ref().is_some_and(|now| it.is_continued_by(now)))
        .collect()
}

impl MachineEvidence {
    /// Dates it, and its present state, from when an earlier process first saw them.
    pub fn resume<'a>(
        &mut self,
        attachments: impl IntoIterator<Item = &'a Arc<VolumeAttachment>>,
        node_info: Option<&NodeInfo>,
        now: Now,
    ) {
        let records = valid_records(attachments, self, node_info, now);
        let Some(since) = records.iter().map(|it| now.start_of_wait(it.since)).min() else {
            return;
        };
        self.existed = self.existed.into_iter().chain([now.wall_at(since)]).min();
        if let Some(sighting) = &mut self.sighting {
            sighting.backdate(since);
        }
    }
}

impl DetachEvidence {
    /// Since when an earlier process knew the plain detach to be under way.
    pub(super) fn stored_plain_since(&self, now: Now) -> Option<Instant> {
        let (context, machine) = (self.context.as_ref().ok()?, self.machine.as_ref()?);
        let records = valid_records(
            &context.attachments,
            machine,
            context.node_info.as_ref(),
            now,
        );
        let since = records.iter().filter_map(|it| it.detaching).min();
        since.map(|it| now.start_of_wait(it))
    }

    /// What a successor needs to go on with a wait for `reason`.
    pub fn waits_to_store(&self, reason: &Reason, now: Now) -> Vec<WaitsUpdate> {
        let (Ok(context), Some(machine)) = (&self.context, &self.machine) else {
            return Vec::new();
        };
        let present = StateRecord::of(machine, context.node_info.as_ref(), now);
        let plain_since = self.progress.plain_since.map(|it| now.wall_at(it));
        let update = |attachment: &Arc<VolumeAttachment>| {
            Waits::update(attachment, |waits| match (reason, &present) {
                (
                    Reason::PlainPending { .. }
                    | Reason::DetachRunning(_)
                    | Reason::StillDying { .. },
                    Some(present),
                ) => {
                    let mut record = present.or_stored(waits.machine.take());
                    record.detaching = record.detaching.or(plain_since);
                    waits.machine = Some(record);
                }
                // An attachment that says attached waits only seconds.
                (Reason::PublishInFlight, _)
                    if attachment.deleting && !attachment.attached && !self.publish_in_flight() =>
                {
                    waits
                        .publishing_over
                        .get_or_insert(now.wall_at(self.quiet_since));
                }
                _ => {}
            })
        };
        (context.attachments.iter())
            .filter(|it| it.instance() == Some(&machine.id))
            .filter_map(update)
            .collect()
    }
}

impl NodeEvidence {
    /// Since when an earlier leader saw the present silence with the brake off.
    pub(super) fn stored_silence(&self, now: Now) -> Option<Instant> {
        let heartbeat = self.node_info.as_ref()?.heartbeat?.renewed?;
        (self.held.iter())
            .filter_map(|it| it.attachment.current_waits()?.silence.as_ref())
            .filter(|it| it.heartbeat == heartbeat)
            .map(|it| now.start_of_wait(it.since))
            .min()
    }

    /// What a successor needs to go on waiting for a machine that is Dying, or not found.
    pub fn waits_to_store(&self, now: Now) -> Vec<WaitsUpdate> {
        let next_record = |machine: &MachineEvidence, waits: &Waits| {
            let stored = waits.record_of(&machine.id).cloned();
            let Some(present) = StateRecord::of(machine, self.node_info.as_ref(), now) else {
                return stored;
            };
            match present.state {
                State::Dying => Some(present.or_stored(stored)),
                // The next stop gets its own grace.
                State::Live | State::Off => stored.filter(|it| it.state != State::Dying),
                // Not found counts only once the machine is known to be too old to be hidden.
                State::Unknown if machine.lookup == Lookup::NotFound && machine.may_be_new(now) => {
                    Some(present.or_stored(stored))
                }
                State::Gone | State::Unknown => stored,
            }
        };
        let has_attachment = |id| (self.held.iter()).any(|it| it.attachment.instance() == Some(id));
        let update = |attachment: &Arc<VolumeAttachment>| {
            Waits::update(attachment, |waits| {
                if let Some(own) = self.machines.iter().find(|it| it.id == waits.instance) {
                    waits.machine = next_record(own, waits);
                }
                let mut others = self.machines.iter().filter(|it| !has_attachment(&it.id));
                waits.replacement = others.find_map(|it| {
                    let (instance, machine) = (it.id.clone(), next_record(it, waits)?);
                    Some(Box::new(Replacement { instance, machine }))
                });
            })
        };
        (self.held.iter().filter_map(|it| update(&it.attachment))).collect()
    }

    /// What a successor needs to go on waiting to fence. `since` is `None` while the brake is on.
    pub fn silence_to_store(&self, since: Option<Instant>, now: Now) -> Vec<WaitsUpdate> {
        let heartbeat = self.node_info.as_ref().and_then(|it| it.heartbeat?.renewed);
        let record = heartbeat
            .zip(since)
            .map(|(heartbeat, since)| SilenceRecord {
                heartbeat,
                since: now.wall_at(since),
            });
        let is_same = |old: &SilenceRecord| {
            record.as_ref().is_some_and(|new| {
                let apart = old.since.duration_until(new.since).unsigned_abs();
                old.heartbeat == new.heartbeat && apart <= 2 * CLOCK_SKEW
            })
        };
        let edit =
            |it: &mut Waits| it.silence = it.silence.take().filter(is_same).or(record.clone());
        (self.held.iter())
            .filter_map(|it| Waits::update(&it.attachment, edit))
            .collect()
    }
}
