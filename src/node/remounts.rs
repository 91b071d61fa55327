//! Keeps in the journal the targets that the driver has mounted again by itself, while their pods
//! may need a restart. After our own restart, nothing else would show that they were ever dead.

use std::collections::BTreeMap;

use super::MountManager;
use super::entry::Remount;
use crate::safety::TargetStatus;

impl MountManager {
    pub(super) fn recall_remounts(&self) {
        for (volume, entry) in self.journal.entries().iter() {
            for (
                path,
                &Remount {
                    dead_at,
                    at,
                    has_floor,
                },
            ) in &entry.remounts
            {
                let status = TargetStatus::Remounted {
                    dead_at,
                    at,
                    has_floor,
                };
                self.affected.set(volume, path, Some(status));
            }
        }
    }

    pub(super) fn store_remounts(&self) {
        let stored = self.journal.entries();
        let stored = stored.iter().filter(|(_, it)| !it.remounts.is_empty());
        let mut wanted = BTreeMap::from_iter(stored.map(|(id, _)| (id.clone(), BTreeMap::new())));
        for target in self.affected.unsettled() {
            if let TargetStatus::Remounted {
                dead_at,
                at,
                has_floor,
            } = target.status
            {
                let remounts = wanted.entry(target.volume).or_default();
                remounts.insert(
                    target.path,
                    Remount {
                        dead_at,
                        at,
                        has_floor,
                    },
                );
            }
        }
        for (volume, remounts) in wanted {
            self.journal.update(&volume, |it| it.remounts = remounts);
        }
    }
}
