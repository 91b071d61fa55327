//! The locks that calls and repairs take before they touch a volume's mounts. They are fair.
//!
//! An Unpublish takes only its target's lock, since kubelet tears down a volume's pods side by
//! side. All other work takes the volume's lock, and after it that of any target that it touches.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

use crate::runtime::lock;
use crate::safety::VolumeId;

type Lock = tokio::sync::Mutex<()>;
pub type Guard = tokio::sync::OwnedMutexGuard<()>;

/// A volume, and one of its targets or none.
type Key = (VolumeId, Option<PathBuf>);

/// A lock's holder and each of its waiters have one strong reference, which is how we count them.
#[derive(Default)]
pub struct VolumeLocks(Mutex<BTreeMap<Key, Weak<Lock>>>);

impl VolumeLocks {
    pub fn get(&self, volume: &VolumeId, target: Option<&Path>) -> Arc<Lock> {
        let mut locks = lock(&self.0);
        locks.retain(|_, it| it.strong_count() > 0);
        let key = (volume.clone(), target.map(Path::to_owned));
        let found = locks.get(&key).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(key, Arc::downgrade(&found));
        found
    }

    /// Whether anyone holds the volume's own lock.
    pub fn is_locked(&self, volume: &VolumeId) -> bool {
        let key = (volume.clone(), None);
        lock(&self.0).get(&key).map_or(0, Weak::strong_count) > 0
    }

    /// Whether anyone holds the lock of the volume or of one of its targets.
    pub fn is_busy(&self, volume: &VolumeId) -> bool {
        self.longest_queue(volume) > 0
    }

    /// Whether anyone is waiting for such a lock.
    pub fn has_waiters(&self, volume: &VolumeId) -> bool {
        self.longest_queue(volume) > 1
    }

    fn longest_queue(&self, volume: &VolumeId) -> usize {
        let locks = lock(&self.0);
        let from_first = locks.range((volume.clone(), None)..);
        let own = from_first.take_while(|((it, _), _)| it == volume);
        own.map(|(_, it)| it.strong_count()).max().unwrap_or(0)
    }
}
