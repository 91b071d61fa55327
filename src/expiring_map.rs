//! A map that sheds its stale entries now and then, so that it cannot grow for ever.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

pub struct ExpiringMap<K, V> {
    pub entries: BTreeMap<K, V>,
    next_sweep: Option<Instant>,
}

impl<K, V> Default for ExpiringMap<K, V> {
    fn default() -> Self {
        Self {
            entries: BTreeMap::new(),
            next_sweep: None,
        }
    }
}

impl<K: Ord, V> ExpiringMap<K, V> {
    pub fn expire(&mut self, now: Instant, keep: impl Fn(&V) -> bool) {
        if self.next_sweep.is_none_or(|at| now >= at) {
            self.entries.retain(|_, value| keep(value));
            self.next_sweep = Some(now + Duration::from_secs(60));
        }
    }
}
