//! What a machine is, where only its Node can tell.

use super::*;
use DeathTaintKind::{Ours, OutOfService, Shutdown};

struct Asked {
    node_info: Option<NodeInfo>,
    trusts: bool,
}

impl Asked {
    fn node_info(&mut self) -> &mut NodeInfo {
        self.node_info.as_mut().unwrap()
    }

    fn node(&mut self) -> &mut Node {
        edit(&mut self.node_info().node)
    }

    fn seen_for(&mut self, span: Duration, witnessed: bool) {
        self.has_seen("theirs", span, witnessed);
    }

    fn has_seen(&mut self, text: &str, span: Duration, witnessed: bool) {
        let since = ago(span).instant;
        (self.node_info().tainted).insert(text.to_owned(), TaintSighting { since, witnessed });
    }

    fn recorded(&mut self, text: &str, age: Duration) {
        let until = [(text.to_owned(), ago(age).wall)].into();
        self.node().taint_record = Some(TaintRecord { until });
    }

    fn added(&mut self, age: Duration) {
        self.node().death_taints[0].added = Some(ago(age).wall);
    }

    fn only(&mut self, kind: DeathTaintKind) {
        self.node().death_taints[0].kind = kind;
    }

    /// A second taint, which we saw being set a moment ago.
    fn gains(&mut self, kind: DeathTaintKind) {
        let (text, added) = ("second".to_owned(), None);
        self.has_seen(&text, SEC, true);
        (self.node().death_taints).push(DeathTaint { text, kind, added });
    }

    fn machine(&self) -> Instance {
        machine_by_taints(&id(1), self.node_info.as_ref(), self.trusts, now())
    }
}

fn out_of_service() -> Asked {
    let mut it = Asked {
        node_info: Some(node_info()),
        trusts: false,
    };
    it.node_info().heartbeat = Some(heartbeat(12 * SEC));
    it.node().death_taints = vec![DeathTaint {
        text: "theirs".to_owned(),
        kind: OutOfService,
        added: None,
    }];
    it
}

#[test]
fn a_machine_is_off_only_while_its_own_node_is_both_silent_and_tainted() {
    table! {
        let it = out_of_service(); check it.machine().state;
        => Off;
        it.node_info().heartbeat = Some(heartbeat(12 * SEC - MS)) => Live;
        it.node_info().heartbeat = None => State::Unknown;
        // A heartbeat that was on its way as the taint was set, and one that refutes the taint.
        it.seen_for(17 * SEC, true) => Off;
        it.seen_for(17 * SEC + MS, true) => State::Unknown;
        it.seen_for(HOUR, true), it.node_info().heartbeat = Some(Heartbeat::first_seen(None, ago(MIN).instant)) => Off;
        it.node_info().registered = named(2) => State::Unknown;
        it.node_info = None => State::Unknown;
        it.node().death_taints.clear() => State::Unknown;
        // Our own taint rests on this judgement, so it cannot support it.
        it.only(Ours) => State::Unknown;
        it.node().death_taints.clear(), it.trusts = true => State::Unknown;
        it.only(Shutdown) => State::Unknown;
        it.only(Shutdown), it.trusts = true => Off;
    }
}

#[test]
fn an_unknown_machine_comes_with_what_is_missing() {
    let says = |it: &Asked| {
        let words = ["heartbeats", "no Node", "--trust", "taint its Node"];
        words
            .into_iter()
            .find(|word| it.machine().status.contains(word))
    };
    table! {
        let it = out_of_service(); check says(&it);
        it.node_info().heartbeat = None => Some("heartbeats");
        it.node_info = None => Some("no Node");
        it.only(Shutdown) => Some("--trust");
        it.node().death_taints.clear() => Some("taint its Node");
    }
}

/// We have run for 20 s, and found the taint and a Lease that was last renewed a minute ago.
fn restarted() -> Asked {
    let mut it = out_of_service();
    it.node_info().heartbeat = Some(Heartbeat::first_seen(
        Some(ago(MIN).wall),
        ago(20 * SEC).instant,
    ));
    it.seen_for(20 * SEC, false);
    it
}

#[test]
fn a_heartbeat_that_an_earlier_process_saw_still_disproves_a_taint() {
    table! {
        let it = restarted(); check it.machine().state;
        => Off;
        it.recorded("theirs", MIN) => Off;
        it.recorded("theirs", MIN + MS) => State::Unknown;
        it.recorded("an older one", HOUR) => Off;
        // We saw it taken off and set again, and have not yet renewed the record.
        it.recorded("theirs", HOUR), it.seen_for(SEC, true) => Off;
        it.added(75 * SEC) => Off;
        it.added(75 * SEC + MS) => State::Unknown;
    }
}

#[test]
fn a_disproved_taint_gains_nothing_from_another() {
    table! {
        let it = restarted(); check { it.recorded("theirs", HOUR); it.machine().state };
        it.gains(Shutdown) => State::Unknown;
        it.gains(Ours) => State::Unknown;
        it.only(Shutdown), it.trusts = true, it.gains(Ours) => State::Unknown;
        // These count by themselves.
        it.gains(OutOfService) => Off;
        it.gains(Shutdown), it.trusts = true => Off;
    }
}

#[test]
fn a_taints_record_dates_it_by_the_nodes_own_clock_and_goes_with_it() {
    let until = |it: &mut Asked| {
        it.node_info()
            .wanted_taint_record()
            .map(|it| it.until["theirs"])
    };
    table! {
        let it = restarted(); check until(&mut it);
        => Some(ago(55 * SEC).wall);
        it.recorded("theirs", HOUR) => Some(ago(HOUR).wall);
        it.recorded("an older one", HOUR) => Some(ago(55 * SEC).wall);
        it.recorded("theirs", HOUR), it.seen_for(SEC, true) => Some(ago(36 * SEC).wall);
        it.recorded("theirs", 41 * SEC), it.seen_for(SEC, true) => Some(ago(41 * SEC).wall);
        it.recorded("theirs", HOUR), it.gains(Shutdown) => Some(ago(HOUR).wall);
        it.node_info().heartbeat = Some(heartbeat(SEC)) => Some(ago(15 * SEC).wall);
        it.recorded("theirs", HOUR), it.node().death_taints.clear() => None;
    }
}
