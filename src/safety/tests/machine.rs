//! What a machine is, and for how long it has been so.

use super::*;

/// Not found, with nothing to show that it ever existed.
fn missing() -> MachineEvidence {
    MachineEvidence {
        lookup: Lookup::NotFound,
        sighting: None,
        ..seen(1, Live)
    }
}

/// One read, `age` ago, of a machine launched `launched` ago.
fn sighted(state: State, age: Duration, launched: Option<Duration>) -> Option<Sighting> {
    let mut instance = instance(1, state);
    instance.launched = launched.map(|it| ago(it).wall);
    Some(Sighting::after(None, &instance, ago(age)))
}

#[test]
fn only_gone_and_off_cannot_write() {
    let states = [Gone, Off, Dying, Live, State::Unknown];
    let expected = [true, true, false, false, false];
    assert_eq!(states.map(State::cannot_write), expected);
}

#[test]
fn a_found_machine_is_what_the_cloud_says_and_a_failed_read_is_unknown() {
    for state in [Gone, Off, Dying, Live, State::Unknown] {
        table! {
            let it = seen(1, state); check it.judge(false, now()).state;
            => state;
            it.lookup = throttled() => State::Unknown;
            // The account or region may be wrong.
            it.lookup = Lookup::NotFound => State::Unknown;
        }
    }
}

#[test]
fn not_found_means_gone_only_for_a_machine_that_is_not_merely_new() {
    table! {
        let it = missing(); check it.judge(true, now()).state;
        => State::Unknown;
        it.existed = Some(ago(5 * MIN).wall) => State::Unknown;
        it.existed = Some(ago(5 * MIN + MS).wall) => Gone;
        it.existed = Some(ahead(HOUR).wall) => State::Unknown;
        it.sighting = sighted(Live, 5 * MIN + MS, None) => Gone;
        it.sighting = sighted(Live, SEC, Some(5 * MIN + MS)) => Gone;
        it.sighting = sighted(Gone, SEC, Some(MIN)) => Gone;
        // A new machine can show in one read and not in the next.
        it.sighting = sighted(Live, SEC, Some(MIN)) => State::Unknown;
        it.sighting = sighted(Live, SEC, Some(MIN)), it.existed = Some(ago(HOUR).wall) => Gone;
    }
}

#[test]
fn a_restart_does_not_make_an_old_machine_new() {
    let mut restarted = instance(1, Live);
    restarted.launched = Some(now().wall);
    let mut it = missing();
    it.sighting = Some(Sighting::after(sighted(Off, HOUR, None), &restarted, now()));
    assert_eq!(it.judge(true, now()).state, Gone);
}

#[test]
fn a_state_is_unchanged_only_across_close_reads_of_one_launch() {
    let unchanged_for = |earlier| {
        let mut it = seen(1, Dying);
        it.sighting = Some(Sighting::after(earlier, &instance(1, Dying), now()));
        now().instant - it.unchanged_since(now())
    };
    let launch = Some(2 * HOUR);
    assert_eq!(unchanged_for(sighted(Dying, MIN, launch)), MIN);
    for earlier in [
        None,
        sighted(Dying, MIN + MS, launch),
        sighted(Live, SEC, launch),
        sighted(Dying, SEC, Some(3 * HOUR)),
    ] {
        assert_eq!(unchanged_for(earlier), Duration::ZERO, "{earlier:?}");
    }
}

#[test]
fn what_not_found_proves_depends_on_the_cloud() {
    for (absence, state) in [
        (Absence::Gone, Gone),
        (Absence::NameIsFree, Off),
        (Absence::Unproven, State::Unknown),
        (Absence::Trusted, Gone),
    ] {
        let old = || MachineEvidence {
            absence,
            existed: Some(ago(HOUR).wall),
            ..missing()
        };
        assert_eq!(old().judge(false, now()).state, State::Unknown);
        table! {
            let it = old(); check it.judge(true, now()).state;
            => state;
            it.existed = None => State::Unknown;
        }
    }
}

#[test]
fn a_new_machine_of_the_same_name_inherits_no_time_in_its_state() {
    let of = |serial| Instance {
        incarnation: Some(Incarnation {
            serial,
            created: now().wall,
        }),
        ..instance(1, Dying)
    };
    for (serial, unchanged_for) in [(1, SEC), (2, Duration::ZERO)] {
        let (mut it, earlier) = (seen(1, Dying), Sighting::after(None, &of(1), ago(SEC)));
        it.sighting = Some(Sighting::after(Some(earlier), &of(serial), now()));
        assert_eq!(it.unchanged_since(now()), ago(unchanged_for).instant);
    }
}

#[test]
fn not_found_counts_only_where_the_same_credentials_see_something_of_the_cluster() {
    let missing = || MachineEvidence {
        lookup: Lookup::NotFound,
        sighting: None,
        ..seen(1, Gone)
    };
    let start = || {
        (
            Lookup::NotFound,
            vec![missing()],
            detach_evidence().capabilities,
        )
    };
    table! {
        let it = start(); check Scope::of([&it.0], &it.1, it.2);
        => Scope::IfClusterIsVisible;
        it.0 = disk(&[]) => Scope::Proven;
        it.0 = throttled() => Scope::IfClusterIsVisible;
        it.1.push(seen(2, Off)) => Scope::Proven;
        it.2.sees_in_part = true => Scope::Unproven;
        it.2.sees_in_part = true, it.1.clear() => Scope::Unproven;
        it.2.sees_in_part = true, it.1[0].sighting = seen(1, Live).sighting => Scope::IfClusterIsVisible;
    }
}
