//! The recent Publish and Unpublish calls of each volume and machine.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::call::Ending;
use crate::fading::Fading;
use crate::host::{self, lock};
use crate::safety::limits::{LATE_LANDING, READ_LAG};
use crate::safety::{InstanceId, PublishActivity, VolumeId};

/// Longer than an attacher's longest back-off, so that its retries count as one run.
const QUIET: Duration = Duration::from_secs(11 * 60);

/// An Unpublish that names no machine has `None`.
type Pair = (VolumeId, Option<InstanceId>);

#[derive(Default)]
pub struct Traffic(Mutex<Fading<Pair, Record>>);

struct Record {
    touched: Instant,
    publishes: u32,
    publish_arrived: Option<Instant>,
    publish_settles: Option<Instant>,
    /// Since when its Publish calls have been unable to look for a note.
    blind_since: Option<Instant>,
    /// The start of an unbroken run of Unpublish calls that did not succeed.
    unpublish_since: Option<Instant>,
}

impl Traffic {
    fn update<T>(&self, pair: Pair, change: impl FnOnce(&mut Record, Instant) -> T) -> T {
        let now = host::instant();
        let mut records = lock(&self.0);
        records.fade(now, |it| it.publishes > 0 || now - it.touched < QUIET);
        let record = records.entries.entry(pair).or_insert(Record {
            touched: now,
            publishes: 0,
            publish_arrived: None,
            publish_settles: None,
            blind_since: None,
            unpublish_since: None,
        });
        record.touched = now;
        change(record, now)
    }

    /// Returns since when the driver has been asked for this detach.
    pub fn unpublish_arrived(&self, pair: Pair) -> Instant {
        self.update(pair, |record, now| {
            record.blind_since = None;
            *record.unpublish_since.get_or_insert(now)
        })
    }

    pub fn unpublish_succeeded(&self, pair: Pair) {
        self.update(pair, |record, _| record.unpublish_since = None);
    }

    /// The Publish counts as in flight until the guard is dropped.
    pub fn publish_arrived(&self, volume: &VolumeId, instance: &InstanceId) -> Flight<'_> {
        let pair = (volume.clone(), Some(instance.clone()));
        self.update(pair.clone(), |record, now| {
            record.publishes += 1;
            record.publish_arrived = Some(now);
            record.unpublish_since = None;
        });
        Flight {
            traffic: self,
            pair,
            ending: Ending::NotSent,
        }
    }

    /// `asked`: when the detach in question was last asked for.
    pub fn activity(
        &self,
        volume: &VolumeId,
        holder: Option<&InstanceId>,
        asked: Instant,
    ) -> PublishActivity {
        let records = lock(&self.0);
        (records.entries.range((volume.clone(), None)..))
            .take_while(|((it, _), _)| it == volume)
            .filter(|((_, instance), _)| holder.is_none() || instance.as_ref() == holder)
            .fold(PublishActivity::default(), |sum, (_, record)| {
                PublishActivity {
                    in_flight: sum.in_flight || record.publishes > 0,
                    settles: sum.settles.max(record.publish_settles),
                    supersedes: sum.supersedes || record.publish_arrived > Some(asked),
                }
            })
    }
}

pub struct Flight<'a> {
    traffic: &'a Traffic,
    pair: Pair,
    /// How the call counts if the guard is dropped now.
    pub ending: Ending,
}

impl Flight<'_> {
    /// Records whether this call could look for a note, and says for how long none could.
    pub fn blind_for(&self, blind: bool) -> Duration {
        self.traffic.update(self.pair.clone(), |record, now| {
            record.blind_since = record.blind_since.or(Some(now)).filter(|_| blind);
            now - record.blind_since.unwrap_or(now)
        })
    }
}

impl Drop for Flight<'_> {
    fn drop(&mut self) {
        let doubt = match self.ending {
            Ending::NotSent => None,
            ending if ending.may_still_land() => Some(LATE_LANDING + READ_LAG),
            _ => Some(READ_LAG),
        };
        self.traffic.update(self.pair.clone(), |record, now| {
            record.publishes -= 1;
            record.publish_settles = record.publish_settles.max(doubt.map(|it| now + it));
        });
    }
}
