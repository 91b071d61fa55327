//! Follows the volumes of released nodes to their new nodes. It only reads.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures::future::try_join_all;

use super::shared_read::SharedRead;
use crate::cluster::{
    AttachmentDetails, AttachmentStage, Listing, Outcome, PodDetails, PodScope, none_if_transient,
};
use crate::runtime::{self, lock};
use crate::safety::{NodeName, PersistentVolume, PvName};

const POLL: Duration = Duration::from_secs(1);

/// How long a controller gets to replace a pod, before its volume counts as unwanted.
const REPLACEMENT: Duration = Duration::from_secs(10);

/// However many nodes are followed, each list is read about once in a poll.
pub struct Arrivals<'a> {
    listing: &'a Listing,
    /// A volume that is attached to one of these has not arrived.
    released: BTreeSet<NodeName>,
    attachments: SharedRead<Vec<AttachmentDetails>>,
    /// By namespace.
    pods: Mutex<BTreeMap<String, Arc<SharedRead<Vec<PodDetails>>>>>,
}

impl<'a> Arrivals<'a> {
    pub fn new(listing: &'a Listing, released: BTreeSet<NodeName>) -> Self {
        Self {
            listing,
            released,
            attachments: SharedRead::default(),
            pods: Mutex::default(),
        }
    }

    /// Tells `show` of each volume once it is attached to another node, or, with no node, once no
    /// pod wants it any more.
    pub async fn follow(
        &self,
        mut awaited: Vec<&PersistentVolume>,
        mut show: impl FnMut(&PvName, Option<&NodeName>),
    ) -> Outcome<()> {
        let mut since = runtime::instant();
        let replaced_by = since + REPLACEMENT;
        loop {
            let attachments = self.attachments.after(since, self.listing.attachments());
            for it in none_if_transient(attachments.await)?
                .iter()
                .flat_map(|it| it.iter())
            {
                if it.stage == AttachmentStage::Attached && !self.released.contains(&it.node) {
                    let arrived = awaited.extract_if(.., |pv| it.pv.as_ref() == Some(&pv.name));
                    arrived.for_each(|pv| show(&pv.name, Some(&it.node)));
                }
            }
            let claims = awaited.iter().filter_map(|it| it.claim.as_ref());
            let namespaces = BTreeSet::from_iter(claims.map(|it| it.0.namespace.clone()));
            let pods = try_join_all(namespaces.into_iter().map(|it| self.pods_in(it, since)));
            if since >= replaced_by
                && let Some(pods) = none_if_transient(pods.await)?
            {
                let is_unwanted = |pv: &mut &PersistentVolume| {
                    !(pods.iter().flat_map(|it| it.iter())).any(|it| it.pod.uses(pv))
                };
                (awaited.extract_if(.., is_unwanted)).for_each(|pv| show(&pv.name, None));
            }
            if awaited.is_empty() {
                return Ok(());
            }
            since = runtime::instant();
            tokio::time::sleep(POLL).await;
        }
    }

    async fn pods_in(&self, namespace: String, since: Instant) -> Outcome<Arc<Vec<PodDetails>>> {
        let shared = Arc::clone(lock(&self.pods).entry(namespace.clone()).or_default());
        (shared.after(since, self.listing.pods(&PodScope::In(namespace)))).await
    }
}
