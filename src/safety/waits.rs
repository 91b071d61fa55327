//! Going on with the waits that an earlier process stored on a VolumeAttachment. A record that does
//! not fit what we see now is ignored, and the wait starts anew.

use std::sync::Arc;

use super::limits::CLOCK_SKEW;
use super::{
    InstanceId, Lookup, MachineEvidence, NodeInfo, Now, State, StateRecord, VolumeAttachment, Waits,
};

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

    pub(super) fn record_of(&self, instance: &InstanceId) -> Option<&StateRecord> {
        match &self.replacement {
            _ if self.instance == *instance => self.machine.as_ref(),
            Some(it) if it.instance == *instance => Some(&it.machine),
            _ => None,
        }
    }
}

impl StateRecord {
    pub(super) fn of(
        machine: &MachineEvidence,
        node_info: Option<&NodeInfo>,
        now: Now,
    ) -> Option<Self> {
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
    pub(super) fn or_stored(&self, stored: Option<Self>) -> Self {
        // A wait that a wrong clock dated far ahead would never end.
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
pub(super) fn valid_records<'a>(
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
