//! Heartbeats, and which machine a node is.

use super::*;

#[test]
fn only_a_new_renewal_ends_a_silence() {
    table! {
        let it = heartbeat(MIN); check it.silence(now());
        it = it.updated(Some(now().wall), ago(SEC).instant) => SEC;
        it = it.updated(it.renewed, now().instant) => MIN;
        it = it.updated(None, now().instant) => MIN;
    }
}

#[test]
fn a_lease_is_overdue_by_our_clock_and_beats_only_if_we_saw_a_recent_renewal() {
    let just_saw = |renewed: Now| heartbeat(HOUR).updated(Some(renewed.wall), now().instant);
    let first_seen = |age| Heartbeat::first_seen(Some(now().wall), ago(age).instant);
    for (heartbeat, overdue, is_alive) in [
        (heartbeat(12 * SEC - MS), false, true),
        (heartbeat(12 * SEC), true, false),
        (first_seen(SEC), false, false),
        (first_seen(12 * SEC), true, false),
        (just_saw(ago(MIN - MS)), false, true),
        (just_saw(ago(MIN)), false, false),
        (just_saw(ahead(HOUR)), false, true),
    ] {
        let judged = (heartbeat.is_overdue(now()), heartbeat.is_alive(now()));
        assert_eq!(judged, (overdue, is_alive), "{heartbeat:?}");
    }
}

#[test]
fn the_drivers_registration_outranks_the_provider_id() {
    table! {
        let it = node_info(); check it.instance();
        it.registered = named(2) => Some(&id(2));
        it.registered = MachineRef::Absent => Some(&id(1));
        it.registered = MachineRef::Foreign => None;
    }
}

#[test]
fn only_a_live_kubelet_on_that_very_machine_can_disown_a_volume() {
    table! {
        let it = node_info(); check it.reports_unused(&vol(2), &id(1), now());
        => true;
        edit(&mut it.node).provider = MachineRef::Absent => true;
        edit(&mut it.node).provider = named(2) => false;
        edit(&mut it.node).in_use.push(vol(2)) => false;
        it.registered = named(2) => false;
        it.registered = MachineRef::Absent => false;
        it.heartbeat = Some(heartbeat(12 * SEC)) => false;
        it.heartbeat = None => false;
    }
}
