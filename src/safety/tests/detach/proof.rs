//! When a volume counts as detached.

use super::*;

#[test]
fn ok_needs_two_reads_a_second_apart() {
    table! {
        let it = absent(); check outcome(it.verdict());
        => DETACHED;
        it.facts.volume = disk(&[2]) => DETACHED;
        it.facts.context = Ok(ClusterContext::default()) => DETACHED;
        it.facts.case.holder = None, it.facts.machine = None => DETACHED;
        it.facts.volume = Lookup::NotFound => Proven("volume_deleted");
        it.facts.progress.absent_since = None => Wait(SEC, "confirming");
        it.facts.progress.absent_since = Some(ago(SEC - MS).instant) => Wait(MS, "confirming");
        it.facts.read_at = ago(MS) => Wait(Duration::ZERO, "confirming");
    }
}

#[test]
fn ok_is_refused_on_missing_or_contradictory_evidence() {
    table! {
        let it = absent(); check outcome(it.verdict());
        it.facts.volume = throttled() => Refuse("cloud_unreadable");
        it.facts.context = Err(ClusterFault::NotSynced) => Refuse("cluster_unreadable");
        it.facts.volume = Lookup::NotFound, it.facts.not_found_counts = false => Refuse("scope_unproven");
        found(&mut it.facts.volume).in_use_by_nobody = true => Refuse("contradiction");
        found(&mut it.holder().lookup).volumes = vec![vol(1)] => Refuse("contradiction");
        found(&mut it.holder().lookup).volumes = vec![vol(2)] => DETACHED;
        *it.holder() = seen(1, Gone), found(&mut it.holder().lookup).volumes = vec![vol(1)] => DETACHED;
        it.context().restraints.paused = true => Refuse("paused");
    }
}

#[test]
fn there_is_no_proof_while_the_volume_is_wanted_there() {
    table! {
        let it = absent(); check outcome(it.verdict());
        it.va().deleting = false => Outcome::Superseded("wanted_again");
        it.facts.publish.supersedes = true => Outcome::Superseded("wanted_again");
        it.va().deleting = false, it.facts.case.cause = Cause::Release => Done("not_attached");
    }
}

#[test]
fn ok_waits_for_a_publish_that_may_be_in_flight() {
    let in_flight = |span| Wait(span, "publish_in_flight");
    table! {
        let it = absent(); check outcome(it.verdict());
        it.facts.publish.in_flight = true => in_flight(SEC);
        it.facts.publish.in_flight = true, *it.holder() = seen(1, Gone) => in_flight(SEC);
        it.facts.publish.settles = Some(ahead(MS).instant) => in_flight(MS);
        it.facts.publish.settles = Some(now().instant) => DETACHED;
        it.facts.publish.settles = Some(ahead(MS).instant), *it.holder() = seen(1, Off) => in_flight(MS);
        it.facts.publish.settles = Some(ahead(MS).instant), *it.holder() = seen(1, Gone) => DETACHED;
        // One that went through another replica shows only in the VolumeAttachment.
        it.va().attached = false => in_flight(65 * SEC);
        it.va().record = None => in_flight(5 * SEC);
        it.va().record = Some(record(2, HOUR)) => in_flight(5 * SEC);
        it.va().record = Some(record(1, MIN)) => in_flight(5 * SEC);
        it.va().record = Some(record(1, MIN + MS)) => DETACHED;
        it.va().record = None, it.facts.publish.settles = Some(ahead(SEC).instant) => in_flight(5 * SEC);
    }
}

#[test]
fn an_unfinished_attach_is_over_only_once_the_attacher_has_moved_on() {
    let unfinished = || {
        let mut it = absent();
        it.facts.case.cause = Cause::Unfinished;
        it.facts.publishing_over_since = ago(HOUR).instant;
        it.va().attached = false;
        it
    };
    table! {
        let it = unfinished(); check outcome(it.verdict());
        => Wait(SEC, "publish_in_flight");
        it.facts.case.cause = Cause::Unpublish => DETACHED;
        it.va().detach_error = Some(AttacherError::Failed) => DETACHED;
        it.va().attached = true => DETACHED;
    }
}

#[test]
fn doubt_after_our_own_detach_is_waited_out_unless_it_will_last() {
    let failed = |kind| Lookup::Failed(fault(kind));
    table! {
        let it = stopped(); check { it.facts.progress.sent = true; outcome(it.verdict()) };
        it.facts.volume = throttled() => Wait(SEC, "cloud_unreadable");
        it.holder().lookup = throttled() => Wait(SEC, "cloud_unreadable");
        it.facts.context = Err(ClusterFault::NotSynced) => Wait(SEC, "cluster_unreadable");
        it.facts.volume = failed(FaultKind::Unanswered) => Wait(SEC, "cloud_unreadable");
        it.facts.volume = failed(FaultKind::Denied) => Refuse("cloud_unreadable");
        it.facts.volume = failed(FaultKind::Unconfigured) => Refuse("cloud_unreadable");
    }
}

#[test]
fn by_a_drivers_word_a_volume_is_detached_only_if_it_is_published_nowhere_or_was_seen_to_leave() {
    let state_source = StateSource::Driver {
        trusts_shutdown_taint: false,
    };
    table! {
        let it = absent(); check { it.facts.capabilities.state_source = state_source; outcome(it.verdict()) };
        => DETACHED;
        it.facts.volume = disk(&[2]) => Refuse("listed_elsewhere");
        it.facts.volume = disk(&[2]), it.facts.progress.seen_attached = true => DETACHED;
        it.facts.volume = disk(&[2, 1]) => MAY_WRITE;
    }
}
