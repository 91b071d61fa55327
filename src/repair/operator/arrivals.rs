//! Follows the volumes of a released node to their new nodes. It only reads.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::future::try_join_all;

use crate::cluster::{AttachmentStage, Listing, Outcome, PodScope, none_if_transient};
use crate::runtime;
use crate::safety::{NodeName, PersistentVolume, PvName};

const POLL: Duration = Duration::from_secs(1);

/// How long a controller gets to replace a pod, before its volume counts as unwanted.
const REPLACEMENT: Duration = Duration::from_secs(10);

/// Tells `show` of each volume once it is attached to a node other than `from`, or, with no node,
/// once no pod wants it any more.
pub async fn follow_volumes(
    listing: &Listing,
    from: &NodeName,
    mut awaited: Vec<&PersistentVolume>,
    mut show: impl FnMut(&PvName, Option<&NodeName>),
) -> Outcome<()> {
    let replaced_by = runtime::instant() + REPLACEMENT;
    loop {
        for it in none_if_transient(listing.attachments().await)?.unwrap_or_default() {
            if it.stage == AttachmentStage::Attached && it.node != *from {
                let arrived = awaited.extract_if(.., |pv| it.pv.as_ref() == Some(&pv.name));
                arrived.for_each(|pv| show(&pv.name, Some(&it.node)));
            }
        }
        let claims = awaited.iter().filter_map(|it| it.claim.as_ref());
        let scopes = BTreeSet::from_iter(claims.map(|it| PodScope::In(it.0.namespace.clone())));
        if runtime::instant() >= replaced_by
            && let Some(pods) =
                none_if_transient(try_join_all(scopes.iter().map(|it| listing.pods(it))).await)?
        {
            let is_unwanted =
                |pv: &mut &PersistentVolume| !pods.iter().flatten().any(|it| it.pod.uses(pv));
            (awaited.extract_if(.., is_unwanted)).for_each(|pv| show(&pv.name, None));
        }
        if awaited.is_empty() {
            return Ok(());
        }
        tokio::time::sleep(POLL).await;
    }
}
