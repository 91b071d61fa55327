//! What a note holds back, and for how long.

use super::*;

fn ours(age: Duration) -> DetachIntent {
    DetachIntent::new(id(1), owner("us"), ago(age))
}

#[test]
fn an_intent_holds_publishes_to_its_machine_for_two_minutes() {
    assert!(ours(2 * MIN - MS).holds(&id(1), now()));
    assert!(!ours(2 * MIN).holds(&id(1), now()));
    assert!(!ours(SEC).holds(&id(2), now()));
}

#[test]
fn an_intent_covers_its_owners_detach_if_it_outlasts_the_permit_a_late_landing_and_skew() {
    assert!(ours(40 * SEC - MS).covers(&owner("us"), now()));
    assert!(!ours(40 * SEC).covers(&owner("us"), now()));
    assert!(!ours(SEC).covers(&owner("them"), now()));
}

#[test]
fn an_intent_bars_others_briefly_for_its_machine_and_to_the_end_for_another() {
    let bars = |age, who, holder| ours(age).bars(&owner(who), &id(holder), now());
    assert_eq!(bars(SEC, "us", 1), None);
    assert_eq!(bars(15 * SEC - MS, "them", 1), Some(ahead(MS).wall));
    assert_eq!(bars(15 * SEC, "them", 1), None);
    assert_eq!(bars(2 * MIN - MS, "them", 2), Some(ahead(MS).wall));
    assert_eq!(bars(2 * MIN, "them", 2), None);
}

#[test]
fn a_drivers_late_detach_holds_publishes_to_its_machine_until_it_has_landed_on_any_clock() {
    let holds = |age, target| {
        let announced = Announcements {
            intents: Vec::new(),
            late_detaches: vec![LateDetach::new(id(1), ago(age).instant, now())],
        };
        announced.hold(&id(target), now()).is_some()
    };
    assert!(holds(10 * SEC - MS, 1));
    assert!(!holds(10 * SEC, 1));
    assert!(!holds(SEC, 2));
}

#[test]
fn intents_that_cannot_be_read_hold_an_attach_only_where_there_can_be_one() {
    let unread = UnreadIntents {
        unlisted_for: None,
        was_there: true,
        left_cleanly: false,
        unread_for: 130 * SEC - MS,
    };
    table! {
        let it = unread; check it.may_hold();
        => true;
        it.was_there = false => false;
        it.left_cleanly = true => false;
        it.unread_for = 130 * SEC => false;
        it.was_there = false, it.unlisted_for = Some(130 * SEC - MS) => true;
        it.unlisted_for = Some(130 * SEC) => false;
    }
}

#[test]
fn an_intent_that_takes_over_anothers_inherits_its_late_landing() {
    let allow = |by, age, target| {
        let announced = Announcements {
            intents: vec![DetachIntent::new(id(1), owner(by), ago(age))],
            late_detaches: Vec::new(),
        };
        (announced.allow(&owner("us"), &id(target), now())).map_err(|it| it.code())
    };
    assert_eq!(allow("us", SEC, 1), Ok(None));
    assert_eq!(allow("them", SEC, 1), Err("detach_in_flight"));
    assert_eq!(allow("them", MIN, 1), Ok(Some(ahead(MIN).wall)));
    assert_eq!(allow("them", MIN, 2), Err("detach_in_flight"));
    assert_eq!(allow("them", 2 * MIN, 2), Ok(None));
}
