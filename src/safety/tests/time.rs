//! The two clocks, and durations as text.

use jiff::Timestamp;

use super::*;

#[test]
fn wall_times_never_give_a_negative_age_or_a_wait_in_the_past() {
    assert_eq!(now().age_of(ago(MIN).wall), MIN);
    assert_eq!(now().age_of(ahead(MIN).wall), Duration::ZERO);
    assert_eq!(now().instant_of(ahead(MIN).wall), ahead(MIN).instant);
    assert_eq!(now().instant_of(ago(MIN).wall), now().instant);
}

#[test]
fn either_clock_can_reach_a_deadline() {
    table! {
        let it = ago(MS); check it.reached(now());
        => false;
        it.instant = now().instant => true;
        it.wall = now().wall => true;
        it.instant = ahead(MS).instant => true;
    }
}

#[test]
fn adding_moves_both_clocks_and_stops_at_the_end_of_the_calendar() {
    assert_eq!(now() + MIN, ahead(MIN));
    let mut last = now();
    last.wall = Timestamp::MAX;
    assert_eq!((last + MIN).wall, Timestamp::MAX);
}

#[test]
fn spans_are_shown_as_the_flags_read_them() {
    for (span, text) in [
        (999 * MS, "999ms"),
        (SEC, "1s"),
        (90 * SEC, "1m30s"),
        (2 * MIN, "2m"),
        (90 * MIN, "1h30m"),
        (25 * HOUR + SEC, "25h1s"),
    ] {
        assert_eq!(Span(span).to_string(), text);
    }
}
