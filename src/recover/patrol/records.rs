//! Writes down what a later process could no longer see: the boot in which a volume was last
//! mounted, and when someone else tainted a Node.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;

use super::Reconciler;
use crate::cluster::{Entry, Feature, Outcome};
use crate::runtime;
use crate::safety::{
    AttachmentName, BootId, NodeEvidence, NodeInfo, NodeName, Uid, VolumeAttachment, Waits,
    last_mount_boot,
};

fn pause_after(outcome: &Outcome<()>) -> Duration {
    let is_denied = outcome.as_ref().is_err_and(|it| it.is_lasting());
    Duration::from_secs(if is_denied { 30 } else { 1 })
}

impl Reconciler {
    /// Looks at the Node as soon as the attachment is being deleted, since its machine may be about
    /// to reboot. Writes only once the driver has had its time, which few healthy detaches need.
    pub(super) async fn record_mount_boot(&self, name: &AttachmentName, uid: &Uid) {
        let (mut seen, mut since) = (None, None);
        while let Some(attachment) = self.unsettled(name, uid) {
            let since = *since.get_or_insert_with(|| self.asked_since(&attachment));
            let known = seen.as_ref().or(attachment.mounted_in());
            let read = Box::pin(self.read_mount_boot(&attachment, known)).await;
            seen = read.clone().ok().flatten().or(seen);
            let mut outcome = read.map(drop);
            if runtime::instant() >= since + self.recovery.driver_patience() {
                let stored = Box::pin(self.store_mount_boot(&attachment, seen.clone())).await;
                outcome = stored.and(outcome);
            }
            tokio::time::sleep(pause_after(&outcome)).await;
        }
    }

    /// Comes before our taint goes, after which a pod may come back and hide the evidence.
    pub(super) async fn record_mount_boots(&self, evidence: &NodeEvidence) {
        let attachments = evidence.held.iter().map(|it| &it.attachment);
        let leaving = attachments.filter(|it| it.deleting && self.cluster.can(Feature::Annotate));
        join_all(leaving.map(async |attachment| {
            let boot = self.read_mount_boot(attachment, attachment.mounted_in());
            let boot = boot.await.ok().flatten();
            self.store_mount_boot(attachment, boot).await
        }))
        .await;
    }

    /// `None` if there is nothing to add to `known`.
    async fn read_mount_boot(
        &self,
        attachment: &VolumeAttachment,
        known: Option<&BootId>,
    ) -> Outcome<Option<BootId>> {
        let cached = self.cluster.view.read().node_info(&attachment.node);
        let Some(((volume, _), cached)) = self.volume_of(attachment).zip(cached) else {
            return Ok(None);
        };
        let news = |node_info: &NodeInfo| {
            let now = self.recovery.runtime.now();
            let boot = last_mount_boot((&volume, attachment), known, node_info, now);
            boot.filter(|_| boot != known).cloned()
        };
        if news(&cached).is_none() {
            return Ok(None);
        }
        // The cache may show a boot from before the deletion.
        let _turn = self.recording.acquire().await;
        let node = self.cluster.api.node(&attachment.node).await?.map(Arc::new);
        Ok(node.and_then(|node| news(&NodeInfo { node, ..cached })))
    }

    async fn store_mount_boot(
        &self,
        attachment: &Arc<VolumeAttachment>,
        boot: Option<BootId>,
    ) -> Outcome<()> {
        match Waits::update(attachment, |it| {
            it.mounted_in = boot.or(it.mounted_in.take())
        }) {
            Some((attachment, waits)) => self.recovery.keep(Entry::Waits(attachment, waits)).await,
            None => Ok(()),
        }
    }

    pub(super) async fn record_taints(&self, name: &NodeName) {
        let Some(node_info) = self.cluster.view.read().node_info(name) else {
            return;
        };
        let entry = Entry::Tainted(name.clone(), node_info.wanted_taint_record());
        let turn = self.recording.acquire().await;
        let outcome = self.recovery.keep(entry).await;
        drop(turn);
        if let Err(fault) = &outcome {
            tracing::debug!(node = %name, %fault, "cannot record the taints yet");
            tokio::time::sleep(pause_after(&outcome)).await;
        }
    }
}
