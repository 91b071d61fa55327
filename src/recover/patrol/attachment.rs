//! Looks after single VolumeAttachments: records each attach, and finishes what the attacher cannot.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::try_join_all;

use super::Reconciler;
use crate::cluster::{Affected, Cache, Entry, Feature, Outcome, Read, Subject};
use crate::recover::report::{Deduplicator, Topic};
use crate::recover::{Phase, Request, Status};
use crate::runtime;
use crate::safety::limits::OVERDUE;
use crate::safety::{
    Access, AttachRecord, AttacherError, AttachmentName, Cause, DetachCase, MachineRef,
    NodeEvidence, NodeName, Now, Uid, VolumeAttachment, VolumeId, decide_finalizer,
};

const LONGEST_PAUSE: Duration = Duration::from_secs(30);

pub(super) fn lacks_record(attachment: &VolumeAttachment, cache: &Cache, now: Now) -> bool {
    let has_pv = || {
        attachment
            .pv
            .as_ref()
            .is_some_and(|it| cache.volume(it).is_some())
    };
    let boot_is_known = || {
        cache
            .node_info(&attachment.node)
            .is_some_and(|it| it.is_alive(now) && it.node.boot.is_some())
    };
    let incomplete = attachment
        .current_record()
        .is_none_or(|it| it.boot.is_none() && boot_is_known());
    incomplete && attachment.is_established() && attachment.published_to.id().is_some() && has_pv()
}

impl Reconciler {
    pub(super) async fn record(&self, name: &AttachmentName) {
        if let Err(fault) = self.write_record(name).await {
            tracing::debug!(attachment = %name, %fault, "cannot record the attach yet");
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    async fn write_record(&self, name: &AttachmentName) -> Outcome<()> {
        let Some(attachment) = self.cluster.view.read().attachment(name).cloned() else {
            return Ok(());
        };
        let Some(((volume, _), instance)) = self
            .volume_of(&attachment)
            .zip(attachment.published_to.id().cloned())
        else {
            return Ok(());
        };
        // A Node shows its last boot until the kubelet is up again, and a boot from before the
        // attach would later pass for a reboot. So only a kubelet that has spoken since counts.
        let has_spoken = self.next_heartbeat(&attachment.node).await?;
        let _turn = self.recording.acquire().await;
        let node = self
            .cluster
            .api
            .node(&attachment.node)
            .await?
            .filter(|_| has_spoken);
        let record = AttachRecord {
            volume,
            instance,
            boot: node.and_then(|it| it.boot),
            at: self.recovery.runtime.now().wall,
        };
        self.recovery
            .keep(Entry::Attached(attachment, record))
            .await
    }

    /// Comes before a release, since the machine may start again while a detach is stuck.
    pub(super) async fn record_stop(&self, evidence: &NodeEvidence) -> Outcome<()> {
        if self.recovery.policy.dry_run || !self.cluster.can(Feature::Annotate) {
            return Ok(());
        }
        let records = evidence.missing_records(self.recovery.runtime.now());
        let keep = |(attachment, record)| self.recovery.keep(Entry::Attached(attachment, record));
        try_join_all(records.into_iter().map(keep)).await.map(drop)
    }

    /// Whether the node's Lease is renewed between now and its being overdue.
    async fn next_heartbeat(&self, node: &NodeName) -> Outcome<bool> {
        let renewed = || {
            self.cluster
                .view
                .read()
                .heartbeat(node)
                .map(|it| it.renewed)
        };
        if renewed().is_none() {
            return Ok(false);
        }
        let turn = self.recording.acquire().await;
        let last = self.cluster.api.heartbeat(node).await?;
        drop(turn);
        let overdue = runtime::instant() + OVERDUE;
        while runtime::instant() < overdue && renewed().flatten() <= last {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        Ok(renewed().flatten() > last)
    }

    /// The attachment, for as long as it is on its way in or out.
    pub(super) fn unsettled(
        &self,
        name: &AttachmentName,
        uid: &Uid,
    ) -> Option<Arc<VolumeAttachment>> {
        let attachment = self.cluster.view.read().attachment(name).cloned();
        attachment.filter(|it| it.uid == *uid && !it.is_established())
    }

    /// Since when the attacher has had its present task, which we have only just seen.
    pub(super) fn asked_since(&self, attachment: &VolumeAttachment) -> Instant {
        let now = self.recovery.runtime.now();
        let began = attachment
            .deleted_at
            .or(attachment.created.filter(|_| attachment.is_failing()));
        began.map_or(now.instant, |it| now.start_of_wait(it))
    }

    /// Steps in if the attachment is still not settled after the driver has had its time.
    pub(super) async fn follow_attachment(&self, name: &AttachmentName, uid: &Uid) {
        self.resume_call(name, uid).await;
        let (mut deduplicator, mut phase, mut stuck) = (Deduplicator::default(), None, None);
        while let Some(attachment) = self.unsettled(name, uid) {
            // Attaching and detaching each get their own time.
            let since = phase
                .filter(|(deleting, _)| *deleting == attachment.deleting)
                .map_or_else(|| self.asked_since(&attachment), |it| it.1);
            phase = Some((attachment.deleting, since));
            let waited = runtime::instant() - since;
            let mut pause = Duration::from_secs(1);
            if let Some((volume, access)) = self
                .volume_of(&attachment)
                .filter(|_| waited >= self.recovery.driver_patience())
                && self.is_ours_to_finish(&attachment)
            {
                // Boxed, since nearly every attachment settles before this.
                let result = if attachment.deleting {
                    Box::pin(self.finish_detach(&attachment, &volume, since, &mut deduplicator))
                        .await
                } else {
                    Box::pin(self.clear_the_way(&attachment, &volume, access, waited)).await
                };
                if let Err(fault) = result {
                    tracing::debug!(attachment = %name, %fault, "cannot read the attachment");
                }
                stuck = Some(volume);
                pause = (waited / 4).min(LONGEST_PAUSE);
            }
            tokio::time::sleep(pause).await;
        }
        stuck.inspect(|it| self.recovery.metrics.stuck.clear(it));
    }

    /// A sidecar goes on with a predecessor's wait only once it is called, and the attacher may be
    /// minutes from its next try.
    async fn resume_call(&self, name: &AttachmentName, uid: &Uid) {
        let was_waiting = |it: &Arc<VolumeAttachment>| {
            it.deleting
                && it
                    .current_waits()
                    .is_some_and(|it| it.machine.is_some() || it.publishing_over.is_some())
        };
        let attachment = self.unsettled(name, uid).filter(was_waiting);
        if let Some((volume, _)) = attachment.and_then(|it| self.volume_of(&it))
            && !self.cluster.role.standalone
        {
            self.recovery.wake_attacher(&volume).await;
        }
    }

    /// A sidecar sees every call that the attacher can make, and deals with those itself.
    fn is_ours_to_finish(&self, attachment: &VolumeAttachment) -> bool {
        let no_call =
            attachment.deleting && attachment.detach_error == Some(AttacherError::CouldNotCall);
        attachment.has_finalizer && (no_call || self.cluster.role.standalone)
    }

    pub(super) async fn finish_detach(
        &self,
        cached: &VolumeAttachment,
        volume: &VolumeId,
        since: Instant,
        deduplicator: &mut Deduplicator,
    ) -> Outcome<()> {
        let (recovery, cluster) = (&self.recovery, &self.cluster);
        let fresh = async || {
            Ok(cluster
                .attachment(&cached.name)
                .await?
                .filter(|it| it.uid == cached.uid))
        };
        let Some(attachment) = fresh()
            .await?
            .filter(|it| it.published_to != MachineRef::Foreign)
        else {
            return Ok(());
        };
        let case = DetachCase {
            volume: volume.clone(),
            holder: attachment.instance().cloned(),
            cause: Cause::Unfinished,
        };
        let request = Request {
            driver_asked_since: Some(since),
            ..Request::new(case)
        };
        let mut status = Status::reading();
        recovery.follow(request, None, &mut status).await;
        // The same object, still deleting, cannot have been published to since the proof.
        let (Some(proof), Some(attachment)) = (&status.proof, fresh().await?) else {
            return Ok(());
        };
        let (node_info, pv) = (
            cluster.node_info(&attachment.node, Read::Fresh).await?,
            cluster.view.read().volumes_of(volume).next().cloned(),
        );
        let restraints = cluster
            .restraints(
                &[Feature::Lead, Feature::Annotate],
                Affected {
                    node_info: node_info.as_ref(),
                    volumes: vec![pv],
                    pods: &[],
                },
                Read::Fresh,
            )
            .await?;
        let (status, granted) = self.weigh(decide_finalizer(
            proof,
            (&attachment, volume),
            &restraints,
            &recovery.policy,
        ));
        let topic = || Topic {
            cause: Cause::Unfinished.code(),
            node: Some(&attachment.node),
            volume: Some(volume),
            instance: attachment.instance(),
            evidence: None,
            subjects: [
                recovery.claims_of(volume),
                vec![Subject::Node(attachment.node.clone())],
            ]
            .concat(),
        };
        if status.phase != Phase::Done && deduplicator.is_news(&status) {
            self.tell(topic(), &status);
        }
        self.apply(granted, topic).await
    }

    /// What a sidecar does for a failed Publish.
    async fn clear_the_way(
        &self,
        attachment: &Arc<VolumeAttachment>,
        volume: &VolumeId,
        access: Access,
        waited: Duration,
    ) -> Outcome<()> {
        let recovery = &self.recovery;
        let Some(target) = attachment.published_to.id() else {
            return Ok(());
        };
        if recovery
            .remove_other_holder((volume, target), access, waited, None)
            .await
            == Ok(true)
        {
            recovery.wake_attacher(volume).await;
        }
        Ok(())
    }

    pub(super) fn volume_of(&self, attachment: &VolumeAttachment) -> Option<(VolumeId, Access)> {
        let pv = attachment
            .pv
            .as_ref()
            .and_then(|it| self.cluster.view.read().volume(it).cloned());
        let recorded = || {
            attachment
                .record
                .as_ref()
                .map(|it| (it.volume.clone(), Access::Unknown))
        };
        pv.map(|it| (it.volume.clone(), it.access))
            .or_else(recorded)
    }
}
