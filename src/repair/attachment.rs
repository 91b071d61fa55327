//! The workflows for a VolumeAttachment that is stuck on its way in or out.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Repair;
use super::decision::{About, Deduplicator, Phase};
use super::detach::first_verdict_by;
use super::observe::Request;
use crate::cluster::{Feature, Outcome, Read};
use crate::runtime::before;
use crate::safety::{
    AccessMode, Cause, InstanceId, MachineRef, Next, Reason, VolumeAttachment, VolumeId,
    decide_finalizer, drivers_late_detach, other_holder,
};

impl Repair {
    /// For an attach to `target` that has been failing for `failing_for`. Returns whether another
    /// machine stood in its way, and no longer does.
    pub async fn remove_other_holder(
        self: &Arc<Self>,
        (volume, target): (&VolumeId, &InstanceId),
        access: AccessMode,
        failing_for: Duration,
        answer_by: Option<Instant>,
    ) -> Result<bool, Reason> {
        let (cause, leaving) = (Cause::Publish(access), self.operations.holder(volume));
        let read_by = first_verdict_by(failing_for);
        let read_by = answer_by.map_or(read_by, |it| it.min(read_by));
        let disk = before(Some(read_by), self.observer.cloud.volume(volume)).await;
        let holder = match disk.map_or(Ok(None), |it| other_holder(&it, target, leaving)) {
            Ok(Some(holder)) => holder,
            Ok(None) => return Ok(false),
            Err(reason) => {
                let about = About::volume(&self.observer, cause.code(), volume, None);
                self.executor.refuse(reason.clone(), about.stuck());
                return Err(reason);
            }
        };
        let request = Request::new(volume, Some(&holder), cause);
        let decision = (self.detach_for_failed_call(request, None, failing_for, answer_by)).await;
        match decision.phase {
            Phase::Done => Ok(!self.policy.dry_run),
            _ => Err(decision.reason),
        }
    }

    /// Detaches the volume of an attachment that has been deleting `since` then, and drops the
    /// attacher's finalizer once that is confirmed.
    pub async fn finish_detach(
        self: &Arc<Self>,
        (cached, volume): (&VolumeAttachment, &VolumeId),
        since: Instant,
        seen: &mut Deduplicator,
    ) -> Outcome<()> {
        let (cluster, cause) = (self.observer.cluster()?, Cause::Unfinished);
        let is_same = |it: &Arc<VolumeAttachment>| it.uid == cached.uid;
        let before = cluster.attachment(&cached.name).await?.filter(is_same);
        let Some(attachment) = before.filter(|it| it.published_to != MachineRef::Foreign) else {
            return Ok(());
        };
        let holder =
            (attachment.instance().cloned()).or_else(|| self.observer.target_of(&attachment));
        let mut request = Request::new(volume, holder.as_ref(), cause);
        request.driver_asked_since = Some(since);
        let decision = (self.follow_detach(request, None, (None, None), |_| false)).await;
        // The same object, still deleting, cannot have been published to since the proof.
        let after = cluster.attachment(&cached.name).await?.filter(is_same);
        let Some((proof, attachment)) = decision.proof.zip(after) else {
            return Ok(());
        };
        let node_info = cluster.node_info(&attachment.node, Read::Fresh).await?;
        let (needs, pv) = (
            [Feature::Lead, Feature::Annotate],
            self.observer.cached_pv(volume),
        );
        let restraints = (cluster.volume_restraints(&needs, node_info.as_ref(), pv)).await?;
        let verdict = decide_finalizer(&proof, (&attachment, volume), &restraints, &self.policy);
        if matches!(verdict.next, Next::Done(_)) {
            return Ok(());
        }
        if let Some(late) = verdict
            .action()
            .and(drivers_late_detach(&attachment, self.now()))
        {
            self.store_late_detach(volume, late).await?;
        }
        let mut about = About::volume(&self.observer, cause.code(), volume, Some(&attachment.node));
        about.instance = attachment.instance().cloned();
        let (_, result) = self.executor.change(verdict, about, seen).await;
        result
    }
}
