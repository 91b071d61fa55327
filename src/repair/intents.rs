//! Announces each detach that may land late, so that a Publish to the same machine waits for it:
//! on the PV for every replica, and in memory for when there is no PV.

use std::time::Duration;

use jiff::Timestamp;

use super::Repair;
use crate::cluster::{Annotation, Outcome};
use crate::safety::{
    Announcements, ClusterFault, Detach, DetachIntent, InstanceId, LateDetach, Owner,
    PersistentVolume, Reason, Stamp, VolumeId,
};

impl Repair {
    /// Returns the new intent and, if it took over another's, until when that one's detach may land.
    pub(super) async fn announce(
        &self,
        volume: &VolumeId,
        instance: &InstanceId,
        owner: &Owner,
    ) -> Result<(DetachIntent, Option<Timestamp>), Reason> {
        let pv = self.observer.fresh_pv(volume).await?;
        let known = self.observer.announcements(volume, pv.as_deref());
        let inherited = known.allow(owner, instance, self.now())?;
        let intent = DetachIntent::new(instance.clone(), owner.clone(), self.now());
        if let Some(pv) = pv {
            let written = self.write_intent(&pv, Some(intent.clone())).await;
            written.map_err(|fault| Reason::ChangeFailed(fault.to_string()))?;
        }
        (self.observer.memory.intents()).insert(volume.clone(), intent.clone());
        Ok((intent, inherited))
    }

    async fn write_intent(
        &self,
        pv: &PersistentVolume,
        intent: Option<DetachIntent>,
    ) -> Outcome<()> {
        let entry = Annotation::DetachIntent(pv.name.clone(), pv.version.clone(), intent);
        self.executor.annotate(entry).await
    }

    async fn write_late_detaches(
        &self,
        pv: &PersistentVolume,
        all: Vec<LateDetach>,
    ) -> Outcome<()> {
        let entry = Annotation::LateDetaches(pv.name.clone(), pv.version.clone(), all);
        self.executor.annotate(entry).await
    }

    /// Announces a detach of the driver's that may still land.
    pub async fn store_late_detach(&self, volume: &VolumeId, late: LateDetach) -> Outcome<()> {
        let Some(pv) = self.observer.fresh_pv(volume).await? else {
            return Ok(());
        };
        let mut all = self.observer.stored_announcements(&pv).late_detaches;
        all.retain(|it| it.instance != late.instance && self.now().wall < it.expires);
        all.push(late);
        self.write_late_detaches(&pv, all).await
    }

    /// Comes before the force, so that none goes unrecorded.
    pub(super) async fn record_force(&self, detach: &Detach) -> Outcome<()> {
        let Some(pv) = self.observer.fresh_pv(&detach.volume).await? else {
            return Ok(());
        };
        let (instance, at) = (detach.instance.clone(), self.now().wall);
        let entry = Annotation::Forced(pv.name.clone(), Stamp { instance, at });
        self.executor.annotate(entry).await
    }

    /// An intent that we fail to remove only holds a Publish until it expires.
    pub(super) async fn remove_intent(&self, volume: &VolumeId, owner: &Owner) {
        const ATTEMPTS: usize = 3;
        (self.observer.memory.intents()).retain(|of, it| of != volume || it.owner != *owner);
        let _busy = self.intent_removals.token();
        for _ in 0..ATTEMPTS {
            let Ok(Some(pv)) = self.observer.fresh_pv(volume).await else {
                return;
            };
            if pv.intent.as_ref().is_none_or(|it| it.owner != *owner)
                || self.write_intent(&pv, None).await != Err(ClusterFault::Conflict)
            {
                return;
            }
        }
    }

    /// Expired announcements hold nothing any more, but would puzzle a person who reads the PV.
    pub(super) async fn remove_stale_announcements(&self, volume: &VolumeId) {
        let Some(pv) = self.observer.cached_pv(volume) else {
            return;
        };
        let stored = self.observer.stored_announcements(&pv);
        let is_stale = |expires| Announcements::is_stale(expires, self.now());
        let last_late = stored.late_detaches.iter().map(|it| it.expires).max();
        // One at a time, since each write changes the version that the next would need.
        if stored.intents.iter().any(|it| is_stale(it.expires)) {
            let _ = self.write_intent(&pv, None).await;
        } else if last_late.is_some_and(is_stale) {
            let _ = self.write_late_detaches(&pv, Vec::new()).await;
        }
    }

    /// For a command that is about to exit: lets a finished detach take its intent off the PV.
    pub async fn wind_down(&self) {
        const STEP: Duration = Duration::from_millis(100);
        const STEPS: usize = 20;
        for _ in 0..STEPS {
            let is_clear =
                self.observer.memory.intents().is_empty() && self.intent_removals.is_empty();
            if is_clear || self.observer.cluster.is_none() {
                return;
            }
            tokio::time::sleep(STEP).await;
        }
    }
}
