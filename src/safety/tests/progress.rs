//! What an operation remembers between reads.

use super::*;

fn in_state(state: AttachState) -> Attachment {
    Attachment {
        state,
        ..attachment(1)
    }
}

#[test]
fn the_drivers_detach_dates_from_its_call_unless_we_saw_that_it_had_not_begun() {
    let [attached, detaching, busy] = [
        AttachState::Attached,
        AttachState::Detaching,
        AttachState::Busy,
    ]
    .map(in_state);
    let (call, early, late) = (Some(ago(MIN).instant), ago(SEC).instant, now().instant);
    table! {
        let it = Progress::default(); check it.plain_since;
        it.saw_attached(&attached, call, late) => None;
        it.saw_attached(&detaching, call, late) => call;
        it.saw_attached(&busy, call, late) => call;
        it.saw_attached(&detaching, None, late) => Some(late);
        it.saw_attached(&attached, call, early), it.saw_attached(&detaching, call, late) => Some(late);
        it.saw_attached(&detaching, None, early), it.saw_attached(&detaching, None, late) => Some(early);
    }
}

#[test]
fn absence_dates_from_the_first_of_an_unbroken_run_of_reads() {
    let (early, late) = (ago(SEC).instant, now().instant);
    table! {
        let it = Progress::default(); check { it.saw_absent(late); it.absent_since };
        it.saw_absent(early) => Some(early);
        it.saw_absent(early), it.saw_doubt() => Some(late);
        it.saw_absent(early), it.saw_attached(&attachment(1), None, early) => Some(late);
    }
}

#[test]
fn a_detach_counts_as_tried_only_if_the_cloud_took_or_rejected_it() {
    for (kind, tried) in [
        (None, true),
        (Some(FaultKind::Rejected), true),
        (Some(FaultKind::Unanswered), false),
        (Some(FaultKind::Throttled), false),
        (Some(FaultKind::Denied), false),
        (Some(FaultKind::Expired), false),
    ] {
        let (at, fault) = (tried.then_some(now().instant), kind.map(fault));
        table! {
            let it = Progress::default(); check (it.sent, it.plain_since, it.forced_at);
            it.record(Step::Plain, fault.as_ref(), Detaching::Forcible, now().instant) => (true, at, None);
            it.record(Step::Force, fault.as_ref(), Detaching::Forcible, now().instant) => (true, None, at);
        }
    }
}

#[test]
fn with_no_force_plain_detaches_are_counted_with_the_last_failure() {
    let [refusal, lost, throttled] = [
        FaultKind::Rejected,
        FaultKind::Unanswered,
        FaultKind::Throttled,
    ]
    .map(fault);
    let plain = |it: &mut Progress, fault| {
        it.record(Step::Plain, fault, Detaching::WaitsForGuest, now().instant)
    };
    table! {
        let it = Progress::default(); check (it.plain_tries, it.refusal.clone());
        plain(&mut it, None), plain(&mut it, Some(&refusal)) => (2, Some(refusal.clone()));
        plain(&mut it, Some(&refusal)), plain(&mut it, None) => (2, None);
        plain(&mut it, Some(&refusal)), plain(&mut it, Some(&throttled)) => (1, Some(refusal.clone()));
        plain(&mut it, Some(&refusal)), plain(&mut it, Some(&lost)) => (2, Some(lost.clone()));
    }
}
