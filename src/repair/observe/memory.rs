//! What this process remembers of the cloud, the cluster and the driver's calls.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use jiff::Timestamp;

use crate::expiring_map::ExpiringMap;
use crate::runtime::{self, lock};
use crate::safety::{
    CallHistory, CallStream, DetachCase, DetachIntent, Instance, InstanceId, Lookup, NodeInfo,
    NodeName, Now, PersistentVolume, Pod, PublishActivity, Sighting, Uid, VolumeId,
};

/// EC2 lists a terminated machine for only about an hour, and we must know it for longer.
const REMEMBER: Duration = Duration::from_secs(24 * 3600);

/// Longer than an attacher's longest back-off, so that its retries count as one run.
const REMEMBER_CALLS: Duration = Duration::from_secs(11 * 60);

/// Long enough for a slow fail-over, and short enough that the pods are seldom an earlier one's.
const REMEMBER_USERS: Duration = Duration::from_secs(3600);

const ATTACHED_PAIRS: usize = 16;

/// A volume and a machine. An Unpublish that names no machine has `None`.
pub type Pair = (VolumeId, Option<InstanceId>);

/// Each value comes with the time at which it was last used.
type Recent<K, V> = Mutex<ExpiringMap<K, (V, Instant)>>;

#[derive(Default)]
pub struct Memory {
    sightings: Mutex<ExpiringMap<InstanceId, Sighting>>,
    heard_of: Recent<InstanceId, Timestamp>,
    quiet: Recent<Uid, Instant>,
    detaching: Recent<Uid, Instant>,
    capped_times: Recent<Timestamp, Timestamp>,
    attached_pairs: Mutex<VecDeque<(VolumeId, InstanceId)>>,
    intents: Mutex<BTreeMap<VolumeId, DetachIntent>>,
    calls: Recent<Pair, CallHistory>,
    call_stream: Mutex<Option<CallStream>>,
    /// The nodes whose pods had no unattached volume to move for, and how each was then.
    without_unattached: Recent<NodeName, (Option<Timestamp>, bool)>,
    /// The pods that last used each volume of a silent node. They are deleted before it has left.
    users: Recent<VolumeId, Vec<String>>,
}

/// Pods can come to a silent node until Kubernetes shows it as not Ready, and again once it speaks.
fn renewal_and_readiness(node_info: &NodeInfo) -> (Option<Timestamp>, bool) {
    let renewed = node_info.heartbeat.and_then(|it| it.renewed);
    (renewed, node_info.node.ready)
}

impl Memory {
    pub(super) fn sight(
        &self,
        id: &InstanceId,
        lookup: &Lookup<Instance>,
        now: Now,
    ) -> Option<Sighting> {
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

    pub(super) fn was_live(&self, id: &InstanceId) -> bool {
        let sightings = lock(&self.sightings);
        sightings.entries.get(id).is_some_and(Sighting::was_live)
    }

    /// Keeps us from listing the pods of a dead node again and again.
    pub(super) fn saw_unattached(&self, node_info: &NodeInfo, any: bool, now: Instant) {
        let (mut nodes, name) = (lock(&self.without_unattached), &node_info.node.name);
        nodes.expire(now, |(_, at)| now - *at < REMEMBER);
        match any {
            true => nodes.entries.remove(name),
            false => (nodes.entries).insert(name.clone(), (renewal_and_readiness(node_info), now)),
        };
    }

    pub(super) fn has_no_unattached(&self, node_info: &NodeInfo) -> bool {
        let nodes = lock(&self.without_unattached);
        let seen = nodes.entries.get(&node_info.node.name);
        seen.is_some_and(|(it, _)| *it == renewal_and_readiness(node_info))
    }

    pub(super) fn saw_users(&self, pv: &PersistentVolume, pods: &[Pod], now: Instant) {
        let names = Vec::from_iter(pods.iter().filter(|it| it.uses(pv)).map(Pod::to_string));
        if !names.is_empty() {
            let mut users = lock(&self.users);
            users.expire(now, |(_, at)| now - *at < REMEMBER_USERS);
            users.entries.insert(pv.volume.clone(), (names, now));
        }
    }

    pub fn last_users(&self, volume: &VolumeId) -> Vec<String> {
        let (users, now) = (lock(&self.users), runtime::instant());
        let recent = (users.entries.get(volume)).filter(|(_, at)| now - *at < REMEMBER_USERS);
        recent.map(|(names, _)| names.clone()).unwrap_or_default()
    }

    /// A machine existed by the time that someone first gave us its ID.
    pub(super) fn heard_of(&self, id: &InstanceId, now: Now) -> Timestamp {
        first(&self.heard_of, id, now.wall, now.instant)
    }

    /// When we first saw that an attachment would never be published again. Kept here and not in
    /// an operation, since an attacher's retries can be minutes apart.
    pub(super) fn publishing_over_since(&self, attachment: &Uid, now: Instant) -> Instant {
        first(&self.quiet, attachment, now, now)
    }

    /// When the cloud first showed us a detach under way for an attachment that is being deleted.
    pub(super) fn detaching_since(&self, attachment: &Uid, now: Instant) -> Instant {
        first(&self.detaching, attachment, now, now)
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

    /// The driver attached this pair, so credentials that can see either are this cluster's.
    pub fn add_attached_pair(&self, volume: &VolumeId, instance: &InstanceId) {
        let mut pairs = lock(&self.attached_pairs);
        pairs.retain(|(known, _)| known != volume);
        pairs.push_front((volume.clone(), instance.clone()));
        pairs.truncate(ATTACHED_PAIRS);
    }

    pub(super) fn attached_pairs(&self) -> (Vec<VolumeId>, Vec<InstanceId>) {
        lock(&self.attached_pairs).iter().cloned().unzip()
    }

    /// Our own detach intents, which hold an attach even where there is no PV to write them on.
    pub fn intents(&self) -> MutexGuard<'_, BTreeMap<VolumeId, DetachIntent>> {
        lock(&self.intents)
    }

    /// Reads or updates the history of the driver's calls for `pair`.
    pub fn calls<T>(&self, pair: &Pair, update: impl FnOnce(&mut CallHistory, Instant) -> T) -> T {
        let (mut calls, now) = (lock(&self.calls), runtime::instant());
        calls.expire(now, |(it, used)| {
            it.has_publish_in_flight() || now - *used < REMEMBER_CALLS
        });
        let entry = calls.entries.entry(pair.clone());
        let (history, used) = entry.or_insert_with(|| (CallHistory::default(), now));
        *used = now;
        update(history, now)
    }

    /// Counts a call from the attacher toward the present stream of its calls.
    pub fn call_arrived(&self) -> CallStream {
        let mut stream = lock(&self.call_stream);
        let extended = CallStream::after(*stream, runtime::instant());
        *stream.insert(extended)
    }

    /// `asked`: when the detach in question was last asked for.
    pub(super) fn publish_activity(&self, case: &DetachCase, asked: Instant) -> PublishActivity {
        let calls = lock(&self.calls);
        (calls.entries.range((case.volume.clone(), None)..))
            .take_while(|((volume, _), _)| *volume == case.volume)
            .filter(|((_, instance), _)| case.holder.is_none() || *instance == case.holder)
            .fold(PublishActivity::default(), |sum, (_, (it, _))| {
                it.add_activity(sum, asked)
            })
    }
}

/// The first value that was given for `key`.
fn first<K: Clone + Ord, V: Copy>(firsts: &Recent<K, V>, key: &K, value: V, now: Instant) -> V {
    let mut firsts = lock(firsts);
    firsts.expire(now, |(_, used)| now - *used < REMEMBER);
    let (first, used) = firsts.entries.entry(key.clone()).or_insert((value, now));
    *used = now;
    *first
}
