//! What a process stores of its waits, and what the next one makes of that.

use super::detach::asked;
use super::*;

/// A new process, after one that had waited `span` for a plain detach from a machine in `state`.
fn successor(state: State, span: Duration) -> Scene<DetachEvidence> {
    let mut it = asked(Cause::Unpublish, state);
    *it.holder() = watched(1, state, span);
    it.hung_for(span);
    let (_, waits) = it.facts.waits_to_store(WaitFor::Grace, now()).remove(0);
    edit(&mut it.context().attachments[0]).waits = Some(waits.into());
    assert_eq!(
        it.facts.waits_to_store(WaitFor::Grace, now()),
        [],
        "stored once"
    );
    *it.holder() = watched(1, state, Duration::ZERO);
    it.hung_for(Duration::ZERO);
    it
}

fn resumed(mut it: Scene<DetachEvidence>) -> Outcome {
    let context = it.context().clone();
    it.holder()
        .resume(&context.attachments, context.node_info.as_ref(), now());
    outcome(it.verdict())
}

#[test]
fn a_successor_goes_on_with_the_wait_before_a_force_less_the_clocks_difference() {
    assert_eq!(
        resumed(successor(Dying, 130 * SEC - MS)),
        Wait(MS, "plain_pending")
    );
    assert_eq!(resumed(successor(Off, 20 * SEC)), Act("force_detach"));
    let anew = Wait(2 * MIN, "plain_pending");
    table! {
        let it = successor(Dying, 130 * SEC); check resumed(it);
        => Act("force_detach");
        *it.holder() = watched(1, Off, Duration::ZERO) => Wait(10 * SEC, "plain_pending");
        found(&mut it.holder().lookup).launched = Some(ago(MIN).wall) => anew;
        it.context().node_info.as_mut().unwrap().heartbeat = Some(heartbeat(MS)) => anew;
        it.context().node_info.as_mut().unwrap().heartbeat = None => anew;
        edit(&mut it.context().attachments[0]).waits.as_mut().unwrap().instance = id(2) => anew;
    }
}

#[test]
fn the_end_of_the_attachers_publishing_is_stored_only_for_an_attach_that_never_finished() {
    let quiet = |it: &Scene<DetachEvidence>| {
        let mut updates = it.facts.waits_to_store(WaitFor::Attach, now());
        updates.pop().and_then(|it| it.1.publishing_over)
    };
    table! {
        let it = asked(Cause::Unpublish, Live); check quiet(&it);
        => None;
        edit(&mut it.context().attachments[0]).attached = false => Some(now().wall);
        edit(&mut it.context().attachments[0]).attached = false, it.facts.publish.in_flight = true => None;
    }
}

#[test]
fn a_dying_machine_is_put_on_record_and_taken_off_it_if_it_recovers() {
    let stored = |it: &mut NodeEvidence| {
        if let Some((_, waits)) = it.waits_to_store(now()).pop() {
            edit(&mut it.held[0].attachment).waits = Some(waits.into());
        }
        let waits = it.held[0].attachment.current_waits();
        waits.and_then(|it| Some(it.machine.as_ref()?.since))
    };
    let mut it = node_evidence();
    assert_eq!(it.waits_to_store(now()), []);
    it.machines = vec![watched(1, Dying, MIN)];
    assert_eq!(stored(&mut it), Some(ago(MIN).wall));
    it.machines = vec![watched(1, Dying, SEC)];
    assert_eq!(stored(&mut it), Some(ago(MIN).wall));
    store(&mut it.held[0].attachment, |it| {
        it.machine.as_mut().unwrap().since = ahead(HOUR).wall
    });
    assert_eq!(stored(&mut it), Some(ago(SEC).wall));
    it.machines = vec![seen(1, Live)];
    assert_eq!(stored(&mut it), None);
}

#[test]
fn a_dying_replacement_is_put_on_record_with_its_predecessors_attachment() {
    let mut it = node_evidence();
    it.machines = vec![seen(1, Gone), watched(2, Dying, MIN)];
    let (_, waits) = it.waits_to_store(now()).remove(0);
    edit(&mut it.held[0].attachment).waits = Some(waits.into());
    assert_eq!(it.waits_to_store(now()), [], "stored once");

    let resumed = |number| {
        let mut machine = watched(number, Dying, SEC);
        machine.resume([&it.held[0].attachment], it.node_info.as_ref(), now());
        machine.unchanged_since(now())
    };
    assert_eq!(resumed(2), ago(50 * SEC).instant);
    assert_eq!(resumed(3), ago(SEC).instant);

    it.machines[1] = seen(2, Live);
    assert_eq!(it.waits_to_store(now()).remove(0).1.replacement, None);
}

#[test]
fn a_machine_that_an_earlier_process_could_not_find_is_at_least_that_old() {
    let missing = MachineEvidence {
        lookup: Lookup::NotFound,
        sighting: None,
        ..seen(1, Gone)
    };
    let state_after = |age| {
        let mut it = node_evidence();
        it.machines = vec![missing.clone()];
        let (_, waits) = it.waits_to_store(ago(age)).remove(0);
        edit(&mut it.held[0].attachment).waits = Some(waits.into());
        it.machines[0].resume([&it.held[0].attachment], None, now());
        it.machines[0].judge(true, now()).state
    };
    assert_eq!(state_after(310 * SEC), State::Unknown);
    assert_eq!(state_after(310 * SEC + MS), Gone);
}
