//! The controller's rule for drift, put to one VolumeAttachment for a person.

use std::sync::Arc;
use std::time::Instant;

use tokio::time::sleep;

use super::news::{Awaited, News};
use super::{CommandEnd, NoPlan, TRIES, in_time};
use crate::cluster::Read;
use crate::repair::Repair;
use crate::repair::decision::{About, Deduplicator};
use crate::safety::limits::READ_LAG;
use crate::safety::{
    AttachmentName, Change, DriftEvidence, Lookup, Next, Reason, State, SuspectedDrift, VolumeId,
    decide_drift, preview_drift,
};

/// What the rule would change about an attachment that two reads have shown to be untrue.
pub struct Correction {
    pub evidence: DriftEvidence,
    pub changes: Vec<Change>,
    pub reason: Reason,
}

impl Correction {
    /// `None` if the disk is where the attachment says, or the attachment no longer says so.
    pub(super) async fn find(
        repair: &Repair,
        (name, volume): (&AttachmentName, &VolumeId),
        show: &mut impl FnMut(News),
    ) -> Result<Option<Self>, NoPlan> {
        for _ in 0..TRIES {
            let Some(first) = first_read(repair, name, volume).await? else {
                return Ok(None);
            };
            let node = first.attachment.node.clone();
            show(News::Waiting(Awaited::SecondRead(node.clone())));
            sleep(READ_LAG).await;
            let evidence = repair.observer.drift_evidence(first).await?;
            let verdict = decide_drift(&evidence, &repair.policy, repair.now());
            if let Some(changes) = verdict.action().cloned() {
                let reason = verdict.reason;
                return Ok(Some(Self {
                    evidence,
                    changes,
                    reason,
                }));
            }
            // The controller passes over in silence what a person must be told.
            let preview = preview_drift(&evidence, &repair.policy, repair.now());
            match (preview.next, preview.reason) {
                (Next::Refuse, Reason::HolderUnknown(it)) if it.state != State::Unknown => {
                    return Err(NoPlan::NodeDown(node));
                }
                (Next::Refuse, reason) => return Err(NoPlan::Stopped(reason)),
                _ => {}
            }
        }
        Err(NoPlan::Stopped(keeps_changing()))
    }

    /// Whether the attachment is to be deleted, since nothing wants it, rather than made true.
    pub fn deletes(&self) -> bool {
        (self.changes.iter()).any(|it| matches!(it, Change::DeleteAttachment(_)))
    }

    /// Makes the changes that were agreed to, if the rule still allows them on new evidence. Says
    /// whether it did; if not, the drift is over.
    pub(super) async fn apply(
        &self,
        repair: &Repair,
        deadline: Instant,
        show: &mut impl FnMut(News),
    ) -> Result<bool, CommandEnd> {
        let (agreed, mut first) = (&self.evidence.first, self.evidence.first.clone());
        let (volume, node) = (&agreed.pv.volume, &agreed.attachment.node);
        let codes = |changes: &[Change]| Vec::from_iter(changes.iter().map(Change::code));
        for _ in 0..TRIES {
            let evidence = repair.observer.drift_evidence(first);
            let evidence = in_time(deadline, &Reason::Reading, evidence).await??;
            let verdict = decide_drift(&evidence, &repair.policy, repair.now());
            if let Some(changes) = verdict.action() {
                if codes(changes) != codes(&self.changes) || evidence.first.drift != agreed.drift {
                    let outdated = "the plan is out of date; run the command again";
                    return Err(CommandEnd::Stopped(Reason::ChangeFailed(outdated.into())));
                }
                let about =
                    About::drift(&repair.observer, &evidence, &verdict.reason, &repair.policy);
                let seen = &mut Deduplicator::default();
                let (decision, result) = repair.executor.change(verdict, about, seen).await;
                if result.is_ok() {
                    show(News::Decided(&decision));
                    return Ok(true);
                } else if !decision.is_pending() {
                    return Err(CommandEnd::Stopped(decision.reason));
                }
            }
            // Something has changed since the first read, so it takes two new ones.
            let again = Self::find(repair, (&agreed.attachment.name, volume), show);
            first = match in_time(deadline, &Reason::Confirming, again).await? {
                Ok(Some(it)) if it.evidence.first.attachment.uid == agreed.attachment.uid => {
                    it.evidence.first
                }
                Ok(_) => return Ok(false),
                Err(NoPlan::Stopped(why)) => return Err(CommandEnd::Stopped(why)),
                Err(_) => {
                    let down = format!("the node {node} has gone down");
                    return Err(CommandEnd::Stopped(Reason::ChangeFailed(down)));
                }
            };
        }
        Err(CommandEnd::Stopped(keeps_changing()))
    }
}

/// The attachment is read before the disk, so that "attached" is older than what contradicts it.
async fn first_read(
    repair: &Repair,
    name: &AttachmentName,
    volume: &VolumeId,
) -> Result<Option<SuspectedDrift>, NoPlan> {
    let (observer, attachment) = (&repair.observer, repair.refresh(name).await?);
    let Some(attachment) = attachment.filter(|it| it.is_established()).map(Arc::new) else {
        return Ok(None);
    };
    let node = &attachment.node;
    let Some(node_info) = observer.cluster()?.node_info(node, Read::Fresh).await? else {
        return Err(NoPlan::NodeDown(node.clone()));
    };
    let read_at = repair.now();
    let disk = observer.cloud.volume(volume).await;
    let refusal = match (node_info.heartbeat, &disk) {
        (None, _) => Reason::MissingRight("list leases in kube-node-lease"),
        (Some(it), _) if it.is_overdue(read_at) => return Err(NoPlan::NodeDown(node.clone())),
        _ if node_info.instance().is_none() => Reason::Unidentified,
        (_, Lookup::Failed(fault)) => Reason::CloudUnreadable(fault.clone()),
        (_, Lookup::Found(it)) if it.in_use_by_nobody => Reason::InUseByNobody,
        // A command has no watch, so a slow cloud would make the heartbeat look overdue by now.
        _ => {
            let first = observer.suspect_drift(&attachment, &disk, read_at);
            let seen_at = repair.now().instant;
            return Ok(first.map(|it| SuspectedDrift { seen_at, ..it }));
        }
    };
    Err(NoPlan::Stopped(refusal))
}

fn keeps_changing() -> Reason {
    Reason::ChangeFailed("the VolumeAttachment or the disk keeps changing".to_owned())
}
