//! The recent Publish and Unpublish calls of each volume and machine.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use tonic::Code;

use super::call::Ending;
use crate::expiring_map::ExpiringMap;
use crate::runtime::{self, lock};
use crate::safety::limits::{LATE_LANDING, READ_LAG};
use crate::safety::{InstanceId, PublishActivity, VolumeId};

/// Longer than an attacher's longest back-off, so that its retries count as one run.
const QUIET: Duration = Duration::from_secs(11 * 60);

/// An Unpublish that names no machine has `None`.
pub type Pair = (VolumeId, Option<InstanceId>);

#[derive(Default)]
pub struct Traffic {
    records: Mutex<ExpiringMap<Pair, Record>>,
    /// When the present stream of calls began, and when its last one came.
    served: Mutex<Option<(Instant, Instant)>>,
}

struct Record {
    touched: Instant,
    publishes: u32,
    publish_arrived: Option<Instant>,
    publish_settles: Option<Instant>,
    /// The start of an unbroken run of Publish calls that the driver failed.
    publish_failing_since: Option<Instant>,
    /// Since when its Publish calls have been unable to look for a note.
    blind_since: Option<Instant>,
    /// An unbroken run of Unpublish calls that did not succeed.
    unpublishes: Option<UnpublishRun>,
    /// Until when a detach that the driver sent for an Unpublish may still land.
    detach_lands_by: Option<Instant>,
    /// The last run of Unpublish calls was one call, to which the driver said OK.
    left_cleanly: bool,
}

#[derive(Clone, Copy)]
struct UnpublishRun {
    since: Instant,
    /// How many calls may have had the driver send a detach, including one that we did not see.
    attempts: u32,
    /// Whether one of those ended with no sure result.
    had_unsure_call: bool,
    is_first_call: bool,
    /// Whether we have looked in the cluster for signs of a call from before this run.
    is_checked: bool,
}

impl Traffic {
    fn update<T>(&self, pair: Pair, change: impl FnOnce(&mut Record, Instant) -> T) -> T {
        let now = runtime::instant();
        let mut records = lock(&self.records);
        records.expire(now, |it| it.publishes > 0 || now - it.touched < QUIET);
        let record = records.entries.entry(pair).or_insert(Record {
            touched: now,
            publishes: 0,
            publish_arrived: None,
            publish_settles: None,
            publish_failing_since: None,
            blind_since: None,
            unpublishes: None,
            detach_lands_by: None,
            left_cleanly: false,
        });
        record.touched = now;
        change(record, now)
    }

    fn serve(&self, now: Instant) {
        let mut served = lock(&self.served);
        // After a long gap, the calls may have gone through another replica meanwhile.
        let unbroken = served.filter(|(_, last)| now - *last < LATE_LANDING);
        *served = Some((unbroken.map_or(now, |it| it.0), now));
    }

    /// Returns since when the driver has been asked for this detach.
    pub fn unpublish_arrived(&self, pair: Pair) -> Instant {
        self.update(pair, |record, now| {
            self.serve(now);
            (record.blind_since, record.left_cleanly) = (None, false);
            record.publish_failing_since = None;
            let first = UnpublishRun {
                since: now,
                attempts: 0,
                had_unsure_call: false,
                is_first_call: true,
                is_checked: false,
            };
            let later = record.unpublishes.map(|it| UnpublishRun {
                is_first_call: false,
                ..it
            });
            record.unpublishes.insert(later.unwrap_or(first)).since
        })
    }

    /// Since when the attacher's calls have been coming through us.
    pub fn serving_since(&self) -> Instant {
        lock(&self.served).map_or_else(runtime::instant, |it| it.0)
    }

    /// Records, once for each run, whether a call that we did not see came before it.
    pub fn record_unseen_call(&self, pair: Pair, there_was_one: bool) {
        self.update(pair, |record, _| {
            let Some(run) = record.unpublishes.as_mut().filter(|it| !it.is_checked) else {
                return;
            };
            run.is_checked = true;
            if there_was_one {
                (run.attempts, run.is_first_call) = (run.attempts + 1, false);
                run.had_unsure_call = true;
                record.detach_lands_by = record.detach_lands_by.max(Some(run.since + LATE_LANDING));
            }
        });
    }

    /// The Unpublish counts as being with the driver until the guard is dropped.
    pub fn unpublish_sent(&self, pair: Pair) -> UnpublishFlight<'_> {
        UnpublishFlight {
            traffic: self,
            pair,
            ending: Ending::Lost,
        }
    }

    /// `found_it_done`: whether the driver's OK shows that an earlier call's detach has landed, and
    /// that this call sent none. If there was only one such call, none can still be on its way.
    pub fn driver_detached(&self, pair: Pair, found_it_done: bool) {
        self.update(pair, |record, _| {
            let Some(run) = record.unpublishes else {
                return;
            };
            record.left_cleanly = run.is_first_call && run.is_checked;
            if found_it_done && run.attempts == 1 {
                record.detach_lands_by = None;
            }
        });
    }

    /// `unseen_lands_by`: until when a detach may land whose call we could not look for.
    pub fn unpublish_succeeded(&self, pair: Pair, unseen_lands_by: Option<Instant>) {
        self.update(pair, |record, _| {
            record.unpublishes = None;
            record.detach_lands_by = record.detach_lands_by.max(unseen_lands_by);
        });
    }

    /// Until when a detach of the driver's may still land, if that lies ahead.
    pub fn detach_lands_by(&self, volume: &VolumeId, instance: &InstanceId) -> Option<Instant> {
        let pair = (volume.clone(), Some(instance.clone()));
        self.update(pair, |record, now| {
            record.detach_lands_by.filter(|it| now < *it)
        })
    }

    /// Returns for how long the driver has been failing this Publish.
    pub fn publish_failed(&self, volume: &VolumeId, instance: &InstanceId) -> Duration {
        let pair = (volume.clone(), Some(instance.clone()));
        self.update(pair, |record, now| {
            now - *record.publish_failing_since.get_or_insert(now)
        })
    }

    /// The Publish counts as in flight until the guard is dropped.
    pub fn publish_arrived(&self, volume: &VolumeId, instance: &InstanceId) -> Flight<'_> {
        let pair = (volume.clone(), Some(instance.clone()));
        self.update(pair.clone(), |record, now| {
            self.serve(now);
            record.publishes += 1;
            record.publish_arrived = Some(now);
            record.unpublishes = None;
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
        let records = lock(&self.records);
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
    pub fn record_blindness(&self, blind: bool) -> Duration {
        self.traffic.update(self.pair.clone(), |record, now| {
            record.blind_since = record.blind_since.or(Some(now)).filter(|_| blind);
            now - record.blind_since.unwrap_or(now)
        })
    }

    pub fn left_cleanly(&self) -> bool {
        (self.traffic).update(self.pair.clone(), |record, _| record.left_cleanly)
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
            if self.ending == Ending::Answered(Code::Ok) {
                (record.publish_failing_since, record.left_cleanly) = (None, false);
            }
            record.publish_settles = record.publish_settles.max(doubt.map(|it| now + it));
        });
    }
}

pub struct UnpublishFlight<'a> {
    traffic: &'a Traffic,
    pair: Pair,
    /// How the call counts if the guard is dropped now.
    pub ending: Ending,
}

impl Drop for UnpublishFlight<'_> {
    fn drop(&mut self) {
        self.traffic.update(self.pair.clone(), |record, now| {
            let may_land = match self.ending {
                // This call did nothing, but the driver may still be busy with the one before.
                Ending::Answered(Code::Aborted) => {
                    record.unpublishes.is_some_and(|it| it.had_unsure_call)
                }
                ending => ending.may_still_land(),
            };
            if may_land {
                record.detach_lands_by = Some(now + LATE_LANDING);
            }
            if let Some(run) = &mut record.unpublishes {
                run.attempts += u32::from(self.ending == Ending::Lost || self.ending.is_failure());
                run.had_unsure_call |= may_land;
            }
        });
    }
}
