//! Whether to finish a detach in the attacher's place.

use std::sync::Arc;

use super::{
    AttacherError, Change, Policy, Proof, Reason, Restraints, Verdict, VolumeAttachment, VolumeId,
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
