//! Who may work on a volume's mounts. Calls and repairs take turns, in the order that they came.
//!
//! An Unpublish needs only its target's turn, since kubelet tears down a volume's pods side by
//! side. All other work takes the volume's turn, and after it that of any target that it touches.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

use tokio::sync::OwnedMutexGuard;

use crate::runtime::lock;
use crate::safety::VolumeId;

type Queue = tokio::sync::Mutex<()>;

/// A volume, and one of its targets or none.
type Key = (VolumeId, Option<PathBuf>);

#[derive(Default)]
pub struct VolumeLocks(Mutex<BTreeMap<Key, Weak<Queue>>>);

pub struct VolumeGuard {
    pub volume: VolumeId,
    _held: OwnedMutexGuard<()>,
}

impl VolumeLocks {
    pub async fn lock_volume(&self, volume: &VolumeId) -> VolumeGuard {
        VolumeGuard::new(volume, self.queue(volume, None).lock_owned().await)
    }

    pub async fn lock_target(&self, volume: &VolumeId, target: &Path) -> VolumeGuard {
        VolumeGuard::new(volume, self.queue(volume, Some(target)).lock_owned().await)
    }

    pub fn try_lock_target(&self, volume: &VolumeId, target: &Path) -> Option<VolumeGuard> {
        let held = self.queue(volume, Some(target)).try_lock_owned().ok()?;
        Some(VolumeGuard::new(volume, held))
    }

    /// Whether anyone has the volume's own turn.
    pub fn is_locked(&self, volume: &VolumeId) -> bool {
        let queues = lock(&self.0);
        let queue = queues.get(&(volume.clone(), None));
        queue.is_some_and(|it| it.strong_count() > 0)
    }

    /// Whether anyone has the turn of the volume or of one of its targets.
    pub fn is_busy(&self, volume: &VolumeId) -> bool {
        self.longest_queue(volume) > 0
    }

    /// Whether anyone is waiting for such a turn.
    pub fn has_waiters(&self, volume: &VolumeId) -> bool {
        self.longest_queue(volume) > 1
    }

    fn longest_queue(&self, volume: &VolumeId) -> usize {
        let queues = lock(&self.0);
        let from_first = queues.range((volume.clone(), None)..);
        let own = from_first.take_while(|((it, _), _)| it == volume);
        own.map(|(_, it)| it.strong_count()).max().unwrap_or(0)
    }

    fn queue(&self, volume: &VolumeId, target: Option<&Path>) -> Arc<Queue> {
        let mut queues = lock(&self.0);
        queues.retain(|_, it| it.strong_count() > 0);
        let key = (volume.clone(), target.map(Path::to_owned));
        let queue = queues.get(&key).and_then(Weak::upgrade).unwrap_or_default();
        queues.insert(key, Arc::downgrade(&queue));
        queue
    }
}

impl VolumeGuard {
    fn new(volume: &VolumeId, held: OwnedMutexGuard<()>) -> Self {
        Self {
            volume: volume.clone(),
            _held: held,
        }
    }
}
