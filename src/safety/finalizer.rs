//! Whether to finish a detach in the attacher's place.

use std::sync::Arc;

use super::limits::LATE_LANDING;
use super::{
    AttacherError, Change, LateDetach, Now, Policy, Proof, Reason, Restraints, Verdict,
    VolumeAttachment, VolumeId,
};

/// Dropping the finalizer tells Kubernetes the same as an OK does, so it needs the same proof. `attachment`
/// must have been deleting since before the proof, so that no Publish can have followed that.
pub fn decide_finalizer(
    proof: &Proof,
    (attachment, volume): (&Arc<VolumeAttachment>, &VolumeId),
    restraints: &Restraints,
    policy: &Policy,
) -> Verdict<Vec<Change>> {
    if !attachment.deleting || !attachment.has_finalizer {
        return Verdict::done(Reason::Watching);
    }
    if !proof.covers(volume, attachment.instance()) {
        return Verdict::refuse(Reason::Unidentified);
    }
    if attachment.detach_error == Some(AttacherError::Aborted) {
        return Verdict::refuse(Reason::DriverBusy);
    }
    match restraints.check(policy) {
        Ok(()) => Verdict::act(
            vec![Change::DropFinalizer(Arc::clone(attachment))],
            proof.read_at,
            Reason::DropFinalizer,
        ),
        Err(reason) => Verdict::refuse(reason),
    }
}

/// The driver's own detach, which may land after the finalizer has gone. A sidecar announces that
/// before it answers OK, so whoever ends the attacher's calls in its place must do so too. The attacher
/// keeps only its last error, so nothing shows that it never made a call.
pub fn drivers_late_detach(attachment: &VolumeAttachment, now: Now) -> Option<LateDetach> {
    let instance = attachment.instance()?.clone();
    Some(LateDetach::new(instance, now.instant + LATE_LANDING, now))
}
