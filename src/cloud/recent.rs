//! What a platform's module remembers between calls, for a limited time.

use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use crate::expiring_map::ExpiringMap;
use crate::runtime::{self, lock};

/// Forgets each entry soon after `SECONDS` have passed since it was last set.
pub struct Recent<K, V, const SECONDS: u64>(Mutex<ExpiringMap<K, (V, Instant)>>);

impl<K, V, const SECONDS: u64> Default for Recent<K, V, SECONDS> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Ord, V: Clone, const SECONDS: u64> Recent<K, V, SECONDS> {
    pub fn get(&self, key: &K) -> Option<V> {
        Some(self.swept().entries.get(key)?.0.clone())
    }

    /// `None` forgets the key at once.
    pub fn set(&self, key: K, value: Option<V>) {
        match value {
            Some(value) => self
                .swept()
                .entries
                .insert(key, (value, runtime::instant())),
            None => self.swept().entries.remove(&key),
        };
    }

    fn swept(&self) -> MutexGuard<'_, ExpiringMap<K, (V, Instant)>> {
        let (mut map, now) = (lock(&self.0), runtime::instant());
        map.expire(now, |(_, set_at)| {
            now - *set_at < Duration::from_secs(SECONDS)
        });
        map
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_setting_an_entry_keeps_it() {
        let recent = Recent::<_, _, 100>::default();
        recent.set("read", Some(1));
        for _ in 0..2 {
            recent.set("set", Some(2));
            assert_eq!(recent.get(&"read"), Some(1));
            tokio::time::sleep(Duration::from_secs(70)).await;
        }
        assert_eq!((recent.get(&"read"), recent.get(&"set")), (None, Some(2)));
    }
}
