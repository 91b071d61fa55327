//! What Kubernetes objects are taken to mean.

use super::*;

#[test]
fn an_attachment_is_about_the_machine_last_published_to_or_else_the_recorded_one() {
    table! {
        let it = va(); check (it.instance().cloned(), it.current_record().is_some());
        => (Some(id(1)), true);
        edit(&mut it).published_to = named(2) => (Some(id(2)), false);
        edit(&mut it).published_to = MachineRef::Absent => (Some(id(1)), true);
        edit(&mut it).published_to = MachineRef::Foreign => (None, false);
    }
}

#[test]
fn an_attachment_is_failing_only_at_its_present_task() {
    let failed = Some(AttacherError::Failed);
    table! {
        let it = Arc::unwrap_or_clone(va()); check it.is_failing();
        it.attached = false => false;
        it.attached = false, it.attach_error = failed => true;
        it.attach_error = failed => false;
        it.detach_error = failed => false;
        it.deleting = true, it.detach_error = failed => true;
        it.deleting = true, it.attached = false, it.attach_error = failed => false;
    }
}

#[test]
fn a_pod_uses_a_volume_through_a_claim_in_its_namespace_until_it_finishes() {
    table! {
        let it = (pod("pg-0"), pv()); check it.0.uses(&it.1);
        => true;
        it.0.namespace = "web".into() => false;
        it.0.claims = vec!["logs".into()] => false;
        it.0.stage = PodStage::Finished => false;
        edit(&mut it.1).claim = None => false;
    }
}

#[test]
fn a_change_names_the_pod_that_it_removes() {
    let pod = pod("pg-0");
    assert_eq!(Change::DeletePod(pod.clone()).pod(), Some(&pod));
    assert_eq!(Change::EvictPod(pod.clone()).pod(), Some(&pod));
    assert_eq!(Change::MarkDetached(va(), None).pod(), None);
}
