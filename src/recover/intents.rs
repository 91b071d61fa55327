//! Where detaches are announced, so that a Publish of the same pair waits for them: on the PV for
//! every replica, and in memory for when there is no PV.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::future::join_all;
use jiff::Timestamp;
use tokio_util::task::TaskTracker;

use super::Recovery;
use crate::cluster::{Entry, Feature, Outcome, Read};
use crate::runtime::lock;
use crate::safety::limits::INTENT_LIFE;
use crate::safety::{
    ClusterFault, Detach, DetachIntent, InstanceId, LateDetach, Owner, PersistentVolume, Reason,
    Stamp, VolumeId, WaitsUpdate,
};

#[derive(Default)]
pub struct Intents {
    own: Mutex<BTreeMap<VolumeId, DetachIntent>>,
    removals: TaskTracker,
}

pub struct Announced {
    pub intent: DetachIntent,
    /// Until when a detach by the note's previous owner may still land.
    pub inherited: Option<Timestamp>,
}

impl Recovery {
    pub(super) fn own_intent(&self, volume: &VolumeId) -> Option<DetachIntent> {
        lock(&self.intents.own).get(volume).cloned()
    }

    /// The note on `pv`, lasting no longer than a note can.
    pub(super) fn intent_on(&self, pv: &PersistentVolume) -> Option<DetachIntent> {
        let intent = pv.intent.clone()?;
        let expires = self.latest_expiry(intent.expires);
        Some(DetachIntent { expires, ..intent })
    }

    /// Those on `pv`, on the same terms.
    pub(super) fn late_detaches_on(&self, pv: &PersistentVolume) -> Vec<LateDetach> {
        let mut detaches = pv.late_detaches.clone();
        (detaches.iter_mut()).for_each(|it| it.expires = self.latest_expiry(it.expires));
        detaches
    }

    fn latest_expiry(&self, stored: Timestamp) -> Timestamp {
        self.memory
            .cap_stored_time(stored, INTENT_LIFE, self.runtime.now())
    }

    pub(super) async fn announce(
        &self,
        volume: &VolumeId,
        instance: &InstanceId,
        owner: &Owner,
    ) -> Result<Announced, Reason> {
        let pv = self
            .noticeboard(volume)
            .await
            .map_err(Reason::ClusterUnreadable)?;
        let now = self.runtime.now();
        let known = [
            self.own_intent(volume),
            pv.as_ref().and_then(|it| self.intent_on(it)),
        ];
        let foreign = known
            .iter()
            .flatten()
            .filter(|it| it.owner != *owner && it.stands(now));
        if let Some(intent) = foreign
            .clone()
            .find(|it| it.bars(owner, instance, now).is_some())
        {
            return Err(intent.reason());
        }
        let inherited = foreign.map(|it| it.expires).max();
        let intent = DetachIntent::new(instance.clone(), owner.clone(), now);
        if let Some(pv) = pv {
            let entry =
                Entry::DetachIntent(pv.name.clone(), pv.version.clone(), Some(intent.clone()));
            self.keep(entry)
                .await
                .map_err(|fault| Reason::ChangeFailed(fault.to_string()))?;
        }
        lock(&self.intents.own).insert(volume.clone(), intent.clone());
        Ok(Announced { intent, inherited })
    }

    /// Comes before the force, so that none goes unrecorded.
    pub(super) async fn record_force(&self, detach: &Detach) -> Outcome<()> {
        let Some(pv) = self.noticeboard(&detach.volume).await? else {
            return Ok(());
        };
        let stamp = Stamp {
            instance: detach.instance.clone(),
            at: self.runtime.now().wall,
        };
        self.keep(Entry::Forced(pv.name.clone(), stamp)).await
    }

    /// A note that we fail to take down only holds a Publish until it expires.
    pub(super) async fn remove_intent(&self, volume: &VolumeId, owner: &Owner) {
        const ATTEMPTS: usize = 3;
        lock(&self.intents.own).retain(|noted, intent| noted != volume || intent.owner != *owner);
        let _busy = self.intents.removals.token();
        for _ in 0..ATTEMPTS {
            let Ok(Some(pv)) = self.noticeboard(volume).await else {
                return;
            };
            if pv.intent.as_ref().is_none_or(|it| it.owner != *owner)
                || self
                    .keep(Entry::DetachIntent(
                        pv.name.clone(),
                        pv.version.clone(),
                        None,
                    ))
                    .await
                    != Err(ClusterFault::Conflict)
            {
                return;
            }
        }
    }

    /// For a command that is about to exit: lets a finished operation take its note off the PV.
    pub async fn wind_down(&self) {
        const STEP: Duration = Duration::from_millis(100);
        const STEPS: usize = 20;
        let is_clear = || lock(&self.intents.own).is_empty() && self.intents.removals.is_empty();
        for _ in 0..STEPS {
            if self.cluster.is_none() || is_clear() {
                return;
            }
            tokio::time::sleep(STEP).await;
        }
    }

    /// The PV that carries the volume's note, read past the cache.
    pub(super) async fn noticeboard(
        &self,
        volume: &VolumeId,
    ) -> Outcome<Option<Arc<PersistentVolume>>> {
        match &self.cluster {
            Some(cluster) => Ok(cluster
                .volumes(volume, Read::Fresh)
                .await?
                .into_iter()
                .next()),
            None => Ok(None),
        }
    }

    /// A record that we fail to write only makes a successor wait longer.
    pub(super) async fn store_waits(&self, updates: impl IntoIterator<Item = WaitsUpdate>) {
        if (self.cluster.as_ref()).is_some_and(|it| it.can(Feature::Annotate)) {
            let store = |(attachment, waits)| self.keep(Entry::Waits(attachment, waits));
            join_all(updates.into_iter().map(store)).await;
        }
    }

    pub(super) async fn keep(&self, entry: Entry) -> Outcome<()> {
        let Some(cluster) = self.cluster.as_ref().filter(|_| !self.policy.dry_run) else {
            return Ok(());
        };
        let (annotation, object) = entry.describe();
        let result = cluster.api.keep(entry).await;
        if result.is_ok() {
            tracing::info!(annotation, object, "annotated");
        }
        result
    }
}
