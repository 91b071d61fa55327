//! When a fault began, which may be long before this process saw it. These times are only for the
//! record: no wait is counted from them, since they rest on the clocks of other machines.

use std::time::Instant;

use super::{Cause, DetachEvidence, Heartbeat, Now, VolumeAttachment};

/// For a volume on a node that is silent, or whose Node is deleted and so has no `heartbeat`.
pub fn node_fault_began(
    heartbeat: Option<Heartbeat>,
    attachment: Option<&VolumeAttachment>,
    now: Now,
) -> Instant {
    let began = match (heartbeat, attachment.and_then(|it| it.deleted_at)) {
        (Some(heartbeat), _) => heartbeat.last_sent(now),
        (None, Some(deleted_at)) => now.past_instant(deleted_at),
        (None, None) => now.instant,
    };
    // The API server dates the attachment, which limits the harm of a node's clock that is far behind.
    let created = attachment.and_then(|it| it.created);
    created.map_or(began, |it| began.max(now.past_instant(it)))
}

/// `None` for a detach that is part of a node's release, whose outage that release accounts for.
/// `waiting`: the volume's attachments, among them any that waits for this detach.
pub fn detach_fault_began<'a>(
    evidence: &DetachEvidence,
    waiting: impl IntoIterator<Item = &'a VolumeAttachment>,
    now: Now,
) -> Option<Instant> {
    let context = evidence.context.as_ref().ok();
    let node_info = context.and_then(|it| it.node_info.as_ref());
    if evidence.case.cause == Cause::Release || node_info.is_some_and(|it| it.is_released()) {
        return None;
    }
    let silence = (node_info.and_then(|it| it.heartbeat)).filter(|it| it.is_overdue(now));
    let leaving = context.into_iter().flat_map(|it| &it.attachments);
    let left = leaving.map(|it| {
        node_fault_began(silence, Some(it), now).min(node_fault_began(None, Some(it), now))
    });
    // An attachment that is older than the holder's own has worked in between, until a drift.
    let held_since = evidence.attachment().ok().flatten().and_then(|it| it.since);
    let asked = (waiting.into_iter())
        .filter(|it| !it.attached && !it.deleting)
        .filter_map(|it| it.created)
        .filter(|created| held_since.is_some_and(|it| it < *created));
    let times = left.chain(asked.map(|it| now.past_instant(it)));
    times.chain([evidence.asked_since]).min()
}
