//! Where detaches are announced, so that a Publish of the same pair waits for them.

use std::collections::BTreeMap;
use std::sync::Mutex;

use jiff::Timestamp;

use super::Recovery;
use crate::host::lock;
use crate::safety::{InstanceId, Note, Owner, Reason, VolumeId};

#[derive(Default)]
pub struct Notes(Mutex<BTreeMap<VolumeId, Note>>);

pub struct Announced {
    pub note: Note,
    /// Until when a detach by the note's previous owner may still land.
    pub inherited: Option<Timestamp>,
}

impl Recovery {
    pub(super) fn note(&self, volume: &VolumeId) -> Option<Note> {
        lock(&self.notes.0).get(volume).cloned()
    }

    pub(super) fn announce(
        &self,
        volume: &VolumeId,
        instance: &InstanceId,
        owner: &Owner,
    ) -> Result<Announced, Reason> {
        let now = self.host.now();
        let mut notes = lock(&self.notes.0);
        let foreign = notes
            .get(volume)
            .filter(|it| it.owner != *owner && it.stands(now));
        if let Some(note) = foreign.filter(|it| it.bars(owner, instance, now).is_some()) {
            return Err(note.reason());
        }
        let inherited = foreign.map(|it| it.expires);
        let note = Note::new(instance.clone(), owner.clone(), now);
        notes.insert(volume.clone(), note.clone());
        Ok(Announced { note, inherited })
    }

    pub(super) fn withdraw(&self, volume: &VolumeId, owner: &Owner) {
        let mut notes = lock(&self.notes.0);
        if notes.get(volume).is_some_and(|it| it.owner == *owner) {
            notes.remove(volume);
        }
    }
}
