//! When we drop the attacher's finalizer.

use super::*;

const DROP: Outcome = Act("drop_finalizer");

struct Stuck {
    proof: Proof,
    attachment: Arc<VolumeAttachment>,
    volume: VolumeId,
    restraints: Restraints,
}

impl Stuck {
    fn verdict(&self) -> Verdict<Vec<Change>> {
        let subject = (&self.attachment, &self.volume);
        decide_finalizer(&self.proof, subject, &self.restraints, &policy())
    }

    fn va(&mut self) -> &mut VolumeAttachment {
        edit(&mut self.attachment)
    }
}

/// That `vol-1` was off `holder`, or off every machine, three seconds ago.
fn proof(holder: Option<InstanceId>) -> Proof {
    Proof {
        volume: vol(1),
        holder,
        read_at: ago(3 * SEC),
        was_routine: false,
    }
}

fn stuck() -> Stuck {
    let mut attachment = deleting_va();
    edit(&mut attachment).detach_error = Some(AttacherError::CouldNotCall);
    Stuck {
        proof: proof(Some(id(1))),
        attachment,
        volume: vol(1),
        restraints: restraints(),
    }
}

#[test]
fn the_proof_must_be_about_this_volume_and_machine() {
    table! {
        let it = stuck(); check outcome(it.verdict());
        => DROP;
        it.proof = proof(Some(id(2))) => Refuse("unidentified");
        it.volume = vol(2) => Refuse("unidentified");
        it.va().published_to = MachineRef::Foreign => Refuse("unidentified");
        it.proof = proof(None), it.va().published_to = MachineRef::Foreign => DROP;
        it.proof = proof(None), it.volume = vol(2) => Refuse("unidentified");
    }
}

#[test]
fn only_a_deleting_attachment_that_the_driver_is_not_busy_with_loses_its_finalizer() {
    table! {
        let it = stuck(); check outcome(it.verdict());
        it.va().detach_error = Some(AttacherError::Failed) => DROP;
        it.va().detach_error = Some(AttacherError::Aborted) => Refuse("driver_busy");
        it.va().deleting = false => Done("watching");
        it.va().has_finalizer = false => Done("watching");
        it.restraints.paused = true => Refuse("paused");
    }
}

#[test]
fn the_permit_ages_from_the_reads_behind_the_proof() {
    let it = stuck();
    let permit = permit(it.verdict());
    assert_eq!(permit.action(), &[Change::DropFinalizer(it.attachment)]);
    assert_eq!(permit.expires(), ahead(7 * SEC));
}
