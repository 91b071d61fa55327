//! Keeps an attach from the driver while a detach from the same machine may still land.

use std::time::{Duration, Instant};

use super::Recovery;
use super::call::answer_by;
use super::traffic::{Flight, Pair};
use crate::cluster::{Entry, Feature, Outcome};
use crate::runtime::{self, before};
use crate::safety::limits::LATE_LANDING;
use crate::safety::{
    AttacherError, ClusterFault, InstanceId, LateDetach, PersistentVolume, Reason, UnreadIntents,
    VolumeId,
};

pub(super) const HOLD_POLL: Duration = Duration::from_millis(500);

/// How long an attach waits for the API server, where our watches show no cause to hold it.
const READ_PATIENCE: Duration = Duration::from_secs(1);

const FIRST_LISTING_PATIENCE: Duration = Duration::from_secs(2);

impl Recovery {
    /// Why this Publish must wait, if it must.
    pub(super) async fn hold(
        &self,
        volume: &VolumeId,
        target: &InstanceId,
        flight: &Flight<'_>,
    ) -> Option<Reason> {
        let may_hold = |unread_for| {
            self.unread_intents(volume, target, flight, unread_for)
                .is_some_and(UnreadIntents::may_hold)
        };
        let is_in_doubt = may_hold(flight.record_blindness(true));
        let limit = (!is_in_doubt).then(|| runtime::instant() + READ_PATIENCE);
        let late = || ClusterFault::Failed("the API server did not answer in time".to_owned());
        let stored = before(limit, self.noticeboard(volume)).await;
        let stored = stored.unwrap_or_else(|| Err(late()));
        let unread_for = flight.record_blindness(stored.is_err());
        let pv = stored.clone().unwrap_or_else(|_| {
            let cluster = self.cluster.as_ref()?;
            cluster.view.read().volumes_of(volume).next().cloned()
        });
        let noted = self.announced_detach(volume, target, pv.as_deref());
        let fault = stored.err().filter(|_| may_hold(unread_for));
        noted.or(fault.map(Reason::ClusterUnreadable))
    }

    /// A detach from `target` that this process knows of, or that `pv` announces.
    fn announced_detach(
        &self,
        volume: &VolumeId,
        target: &InstanceId,
        pv: Option<&PersistentVolume>,
    ) -> Option<Reason> {
        let now = self.runtime.now();
        let (own, stored) = (
            self.own_intent(volume),
            pv.and_then(|it| self.intent_on(it)),
        );
        let mut intents = own.iter().chain(&stored);
        if let Some(intent) = intents.find(|it| it.holds(target, now)) {
            return Some(intent.reason());
        }
        let seen = (self.traffic.detach_lands_by(volume, target))
            .filter(|_| !self.policy.dry_run)
            .map(|it| LateDetach::new(target.clone(), it, now));
        let stored = pv.map(|it| self.late_detaches_on(it)).unwrap_or_default();
        let mut late = seen.iter().chain(&stored);
        late.find(|it| it.holds(target, now))
            .map(LateDetach::reason)
    }

    /// `None` where no replica can have written a note.
    fn unread_intents(
        &self,
        volume: &VolumeId,
        target: &InstanceId,
        flight: &Flight<'_>,
        unread_for: Duration,
    ) -> Option<UnreadIntents> {
        // Replicas share their rights, and one that may not read PVs writes no notes either.
        let cluster = self
            .cluster
            .as_ref()
            .filter(|it| it.can(Feature::Observe))?;
        let (left_cleanly, now) = (flight.left_cleanly(), runtime::instant());
        let cache = cluster.view.read();
        Some(UnreadIntents {
            unlisted_for: cache.ready().err().map(|_| now - self.started),
            was_there: cache.was_lately_on(volume, target, now),
            left_cleanly,
            unread_for,
        })
    }

    /// Records whether the attacher has already sent this Unpublish through another process. The
    /// signs are a failed call on the VolumeAttachment, or a deletion from before the attacher
    /// began to call through us. Returns false while the cluster has not been read.
    pub(super) fn look_for_unseen_call(&self, (volume, holder): &Pair) -> bool {
        let Some(cluster) = &self.cluster else {
            return true;
        };
        if cluster.view.read().ready() == Err(ClusterFault::NotSynced) {
            return false;
        }
        let (serving_since, now) = (self.traffic.serving_since(), self.runtime.now());
        let attachments = cluster.view.read().attachments_of(volume);
        let mut on_holder = attachments
            .iter()
            .filter(|it| it.instance() == holder.as_ref());
        let there_was_one = on_holder.any(|it| {
            (it.detach_error).is_some_and(|it| it != AttacherError::CouldNotCall)
                || it
                    .deleted_at
                    .is_some_and(|at| now.start_of_wait(at) < serving_since)
        });
        self.traffic
            .record_unseen_call((volume.clone(), holder.clone()), there_was_one);
        true
    }

    /// A sidecar that has only just started gives its first listing a moment. Returns whether it
    /// could look for an unseen call.
    pub(super) async fn await_first_listing(&self, pair: &Pair, deadline: Option<Instant>) -> bool {
        const STEP: Duration = Duration::from_millis(100);
        let until = (runtime::instant() + FIRST_LISTING_PATIENCE).min(self.started + LATE_LANDING);
        let until = answer_by(deadline).map_or(until, |at| until.min(at - STEP));
        while !self.look_for_unseen_call(pair) {
            if self.policy.dry_run || runtime::instant() >= until {
                return false;
            }
            tokio::time::sleep(STEP).await;
        }
        true
    }

    /// Comes before the OK to an Unpublish, since the next attach may go through another process.
    /// If the PV cannot be written, the OK waits until the detach can no longer land.
    pub(super) async fn record_late_detach(
        &self,
        volume: &VolumeId,
        instance: &InstanceId,
        deadline: Option<Instant>,
    ) -> Result<(), Reason> {
        let answer_by = answer_by(deadline);
        while let Some(lands_by) = self.traffic.detach_lands_by(volume, instance)
            && !self.policy.dry_run
        {
            let late = LateDetach::new(instance.clone(), lands_by, self.runtime.now());
            match before(Some(lands_by), self.store_late_detach(volume, late)).await {
                // No replica may write it, and waiting will not change that.
                None | Some(Ok(()) | Err(ClusterFault::Denied(_))) => break,
                Some(Err(fault))
                    if answer_by.is_some_and(|at| runtime::instant() + HOLD_POLL >= at) =>
                {
                    return Err(Reason::ClusterUnreadable(fault));
                }
                Some(Err(_)) => tokio::time::sleep(HOLD_POLL).await,
            }
        }
        Ok(())
    }

    async fn store_late_detach(&self, volume: &VolumeId, late: LateDetach) -> Outcome<()> {
        let Some(pv) = self.noticeboard(volume).await? else {
            return Ok(());
        };
        let (mut detaches, now) = (self.late_detaches_on(&pv), self.runtime.now());
        detaches.retain(|it| it.instance != late.instance && now.wall < it.expires);
        detaches.push(late);
        let entry = Entry::LateDetaches(pv.name.clone(), pv.version.clone(), detaches);
        self.keep(entry).await
    }
}
