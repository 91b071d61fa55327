//! Heartbeats, and which machine a node is.

use super::*;

#[test]
fn only_a_new_renewal_ends_a_silence() {
    table! {
        let it = pulse(MIN); check it.silence(now());
        it = it.updated(Some(now().wall), ago(SEC).instant) => SEC;
        it = it.updated(it.renewed, now().instant) => MIN;
        it = it.updated(None, now().instant) => MIN;
    }
}

#[test]
fn a_lease_is_overdue_by_our_clock_and_beats_only_if_we_saw_a_recent_renewal() {
    let just_saw = |renewed: Now| pulse(HOUR).updated(Some(renewed.wall), now().instant);
    let first_seen = |age| Pulse::first_seen(Some(now().wall), ago(age).instant);
    for (pulse, overdue, beats) in [
        (pulse(12 * SEC - MS), false, true),
        (pulse(12 * SEC), true, false),
        (first_seen(SEC), false, false),
        (first_seen(12 * SEC), true, false),
        (just_saw(ago(MIN - MS)), false, true),
        (just_saw(ago(MIN)), false, false),
        (just_saw(ahead(HOUR)), false, true),
    ] {
        let judged = (pulse.is_overdue(now()), pulse.beats(now()));
        assert_eq!(judged, (overdue, beats), "{pulse:?}");
    }
}

#[test]
fn the_drivers_registration_outranks_the_provider_id() {
    table! {
        let it = site(); check it.instance();
        it.registered = named(2) => Some(&id(2));
        it.registered = MachineRef::Absent => Some(&id(1));
        it.registered = MachineRef::Foreign => None;
    }
}

#[test]
fn only_a_live_kubelet_on_that_very_machine_can_disown_a_volume() {
    table! {
        let it = site(); check it.disowns(&vol(2), &id(1), now());
        => true;
        edit(&mut it.node).provider = MachineRef::Absent => true;
        edit(&mut it.node).provider = named(2) => false;
        edit(&mut it.node).in_use.push(vol(2)) => false;
        it.registered = named(2) => false;
        it.registered = MachineRef::Absent => false;
        it.pulse = Some(pulse(12 * SEC)) => false;
        it.pulse = None => false;
    }
}
