//! What we remember of the cloud and the cluster. Losing it only makes us more careful.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use crate::expiring_map::ExpiringMap;
use crate::runtime::lock;
use crate::safety::{Instance, InstanceId, Lookup, Now, Sighting, Uid, VolumeId};

/// EC2 lists a terminated machine for about an hour; we know it for longer.
const REMEMBER: Duration = Duration::from_secs(24 * 3600);

const WITNESSES: usize = 16;

/// The first value given for each key, and when the key was last asked about.
type Firsts<K, V> = Mutex<ExpiringMap<K, (V, Instant)>>;

#[derive(Default)]
pub struct Memory {
    sightings: Mutex<ExpiringMap<InstanceId, Sighting>>,
    heard_of: Firsts<InstanceId, Timestamp>,
    quiet: Firsts<Uid, Instant>,
    capped_times: Firsts<Timestamp, Timestamp>,
    witnesses: Mutex<VecDeque<(VolumeId, InstanceId)>>,
}

impl Memory {
    pub fn sight(&self, id: &InstanceId, lookup: &Lookup<Instance>, now: Now) -> Option<Sighting> {
        let mut sightings = lock(&self.sightings);
        sightings.expire(now.instant, |it| now.instant - it.last < REMEMBER);
        let previous = sightings.entries.get(id).copied();
        let Some(instance) = lookup.found() else {
            return previous;
        };
        let sighting = Sighting::after(previous, instance, now);
        sightings.entries.insert(id.clone(), sighting);
        Some(sighting)
    }

    /// A machine existed by the time that someone first gave us its ID.
    pub fn heard_of(&self, id: &InstanceId, now: Now) -> Timestamp {
        first(&self.heard_of, id, now.wall, now.instant)
    }

    /// When we first saw that an attachment would never be published again. Kept here and not in
    /// an operation, since an attacher's retries can be minutes apart.
    pub fn quiet_since(&self, attachment: &Uid, now: Instant) -> Instant {
        first(&self.quiet, attachment, now, now)
    }

    /// A time that someone stored `span` ahead of their clock. However wrong that clock was, the
    /// time comes no later than `span` after we first saw it.
    pub fn cap_stored_time(&self, stored: Timestamp, span: Duration, now: Now) -> Timestamp {
        let latest = (now + span).wall;
        if stored <= latest && !lock(&self.capped_times).entries.contains_key(&stored) {
            return stored;
        }
        first(&self.capped_times, &stored, latest, now.instant)
    }

    /// The driver attached this pair, so both are this cluster's and can vouch for our credentials.
    pub fn add_witness(&self, volume: &VolumeId, instance: &InstanceId) {
        let mut witnesses = lock(&self.witnesses);
        witnesses.retain(|(known, _)| known != volume);
        witnesses.push_front((volume.clone(), instance.clone()));
        witnesses.truncate(WITNESSES);
    }

    pub fn witnesses(&self) -> (Vec<VolumeId>, Vec<InstanceId>) {
        lock(&self.witnesses).iter().cloned().unzip()
    }
}

fn first<K: Clone + Ord, V: Copy>(firsts: &Firsts<K, V>, key: &K, value: V, now: Instant) -> V {
    let mut firsts = lock(firsts);
    firsts.expire(now, |(_, asked)| now - *asked < REMEMBER);
    let (first, asked) = firsts.entries.entry(key.clone()).or_insert((value, now));
    *asked = now;
    *first
}
