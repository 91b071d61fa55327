//! Follows one VolumeAttachment while it is on its way in or out.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Reconciler, pause_after};
use crate::cluster::Cache;
use crate::repair::Deduplicator;
use crate::runtime;
use crate::safety::{AttachmentName, Uid, VolumeAttachment, node_id_mismatch};

const LONGEST_PAUSE: Duration = Duration::from_secs(30);

impl Reconciler<'_> {
    /// The attachment, for as long as it is on its way in or out.
    fn unsettled(&self, name: &AttachmentName, uid: &Uid) -> Option<Arc<VolumeAttachment>> {
        let cache = self.cluster.view.read();
        let attachment = cache.attachment(name).cloned();
        attachment.filter(|it| it.uid == *uid && !it.is_established() && cache.covers(it))
    }

    /// Since when the attacher has had its present task, which we have only just seen.
    fn asked_since(&self, attachment: &VolumeAttachment) -> Instant {
        let failing_since = attachment.created.filter(|_| attachment.is_failing());
        let (began, now) = (attachment.deleted_at.or(failing_since), self.repair.now());
        began.map_or(now.instant, |it| now.start_of_wait(it))
    }

    /// Steps in if the attachment has still not settled when the driver has had its time.
    pub(super) async fn follow_attachment(&self, name: &AttachmentName, uid: &Uid) {
        let repair = self.repair;
        self.resume_call(name, uid).await;
        let (mut seen, mut task, mut stuck) = (Deduplicator::default(), None, None);
        while let Some(attachment) = self.unsettled(name, uid) {
            // Attaching and detaching each get their own time.
            task.take_if(|(deleting, _)| *deleting != attachment.deleting);
            let (deleting, since) =
                *task.get_or_insert_with(|| (attachment.deleting, self.asked_since(&attachment)));
            let (waited, mut pause) = (runtime::instant() - since, Duration::from_secs(1));
            if let Some((volume, access)) = repair.observer.volume_of(&attachment)
                && waited >= repair.driver_patience()
                && attachment.needs_reconciler(self.cluster.role.standalone)
            {
                // Boxed, since nearly every attachment settles before this.
                if deleting {
                    let finish = repair.finish_detach((&attachment, &volume), since, &mut seen);
                    if let Err(fault) = Box::pin(finish).await {
                        tracing::debug!(attachment = %name, %fault, "cannot finish the detach");
                    }
                } else if let Some(target) = repair.observer.target_of(&attachment) {
                    let remove =
                        repair.remove_other_holder((&volume, &target), access, waited, None);
                    if Box::pin(remove).await == Ok(true) {
                        repair.wake_attacher(&volume).await;
                    }
                }
                (stuck, pause) = (Some(volume), (waited / 4).min(LONGEST_PAUSE));
            }
            tokio::time::sleep(pause).await;
        }
        stuck.inspect(|it| repair.executor.metrics.stuck.clear(it));
    }

    /// A sidecar goes on with an earlier process's wait only once it is called, and the attacher may
    /// be minutes from its next try.
    async fn resume_call(&self, name: &AttachmentName, uid: &Uid) {
        if let Some(attachment) = self.unsettled(name, uid).filter(|it| it.deleting)
            && let Some(waits) = attachment.current_waits()
            && (waits.machine.is_some() || waits.publishing_over.is_some())
            && let Some((volume, _)) = self.repair.observer.volume_of(&attachment)
            && !self.cluster.role.standalone
        {
            self.repair.wake_attacher(&volume).await;
        }
    }

    /// Lasts as long as its cause, so that it is not started again to repeat the warning.
    pub(super) async fn warn_of_node_id(&self, name: &AttachmentName, uid: &Uid) {
        let is_due = |cache: &Cache| {
            let attachment = cache.attachment(name).filter(|it| it.uid == *uid);
            attachment
                .is_some_and(|it| node_id_mismatch(it, || cache.node_info(&it.node)).is_some())
        };
        let mut has_warned = false;
        while self.repair.observer.cached(is_due) {
            has_warned = has_warned || self.repair.warn_of_node_id(name).await.is_ok();
            let pause = if has_warned {
                LONGEST_PAUSE
            } else {
                Duration::from_secs(2)
            };
            tokio::time::sleep(pause).await;
        }
    }

    /// Looks at the Node as soon as the attachment is being deleted, since its machine may be about
    /// to reboot. Writes only once the driver has had its time, which few healthy detaches need.
    pub(super) async fn record_mount_boot(&self, name: &AttachmentName, uid: &Uid) {
        let (repair, mut boot, mut since) = (self.repair, None, None);
        while let Some(attachment) = self.unsettled(name, uid) {
            let since = *since.get_or_insert_with(|| self.asked_since(&attachment));
            let known = boot.as_ref().or(attachment.mounted_in());
            let read = Box::pin(repair.read_mount_boot(&attachment, known)).await;
            boot = read.clone().ok().flatten().or(boot);
            let mut outcome = read.map(drop);
            if runtime::instant() >= since + repair.driver_patience() {
                let stored = Box::pin(repair.store_mount_boot(&attachment, boot.clone())).await;
                outcome = stored.and(outcome);
            }
            tokio::time::sleep(pause_after(&outcome)).await;
        }
    }
}
