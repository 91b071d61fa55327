//! Warns of an attach to a node whose CSI node ID and provider ID name two machines. The attach
//! succeeds, so if it has gone to the wrong one, nothing else says why the pod cannot mount.

use super::Repair;
use super::decision::About;
use crate::cluster::{EventSubject, Outcome};
use crate::safety::{AttachmentName, Reason, node_id_mismatch};

impl Repair {
    pub async fn warn_of_node_id(&self, name: &AttachmentName) -> Outcome<()> {
        let observer = &self.observer;
        let found = observer.cached(|cache| {
            let attachment = cache.attachment(name)?;
            let ids = node_id_mismatch(attachment, || cache.node_info(&attachment.node))?;
            let pv = cache.volume(attachment.pv.as_ref()?)?;
            Some((attachment.node.clone(), pv.clone(), ids))
        });
        let Some((node, pv, (node_id, provider))) = found else {
            return Ok(());
        };
        let _turn = self.recording.acquire().await;
        let mut pods = observer.cluster()?.pods(&node).await?;
        pods.retain(|it| it.uses(&pv));
        let mut about = About::volume(observer, "publish", &pv.volume, None);
        about.node = Some(node);
        about.related.machines = vec![node_id.clone(), provider.clone()];
        about.related.attachments.push(name.clone());
        about.related.set_pods(&pods);
        about.subjects.extend(pods.iter().map(EventSubject::from));
        self.executor
            .refuse(Reason::NodeIdMismatch { node_id, provider }, about);
        Ok(())
    }
}
