//! Whose turn it is to be evicted.

use super::*;
use EvictionHold::*;

struct Queue {
    record: EvictionRecord,
    created: Option<jiff::Timestamp>,
    controls: EvictionControls,
}

/// `pg-0` has run for an hour, and a pod of another workload was evicted a minute ago.
fn queue() -> Queue {
    Queue {
        record: eviction_of("pg-0", "owner", Duration::ZERO),
        created: Some(ago(HOUR).wall),
        controls: EvictionControls {
            history: vec![eviction_of("web", "other", MIN)],
            ..EvictionControls::default()
        },
    }
}

impl Queue {
    fn permit(&self) -> Result<Permit<Evict>, EvictionHold> {
        let candidate = EvictionCandidate {
            pod: pod("pg-0"),
            created: self.created,
            record: self.record.clone(),
            read_at: now(),
        };
        decide_turn(candidate, &self.controls)
    }

    fn turn(&self) -> Result<(), EvictionHold> {
        self.permit().map(drop)
    }

    fn earlier(&mut self) -> &mut EvictionRecord {
        &mut self.controls.history[0]
    }

    fn burst(&mut self, pods: usize, age: Duration) {
        let evictions = (0..pods).map(|it| eviction_of(&it.to_string(), "other", age));
        self.controls.history = evictions.collect();
    }
}

#[test]
fn a_pause_or_an_opted_out_node_holds_an_eviction() {
    table! {
        let it = queue(); check it.turn();
        => Ok(());
        it.controls.paused = true => Err(Paused);
        it.controls.node_opted_out = true => Err(OptedOut("Node"));
    }
}

#[test]
fn the_record_keeps_each_recent_eviction_once() {
    let mut it = queue();
    let stale = [
        eviction_of("old", "other", 10 * MIN),
        eviction_of("pg-0", "owner", SEC),
    ];
    it.controls.history.extend(stale);
    let expected = [it.earlier().clone(), it.record.clone()];
    assert_eq!(it.permit().unwrap().action().history, expected);
}

#[test]
fn the_replacement_of_an_evicted_pod_is_left_alone_for_ten_minutes() {
    let replacement = || {
        let mut it = queue();
        it.earlier().pv = it.record.pv.clone();
        it.created = Some(ago(MIN).wall);
        it
    };
    table! {
        let it = replacement(); check it.turn();
        => Err(WouldLoop);
        it.created = None => Err(WouldLoop);
        it.created = Some(ago(MIN + 3 * SEC).wall) => Err(WouldLoop);
        it.created = Some(ago(MIN + 4 * SEC).wall) => Ok(());
        it.earlier().at = ago(10 * MIN - MS).wall => Err(WouldLoop);
        it.earlier().at = ago(10 * MIN).wall => Ok(());
        it.earlier().pv = None, it.record.pv = None => Ok(());
        it.earlier().pv = None, it.earlier().owner = Uid::new("owner") => Err(WouldLoop);
    }
}

#[test]
fn neither_a_fleet_nor_a_workload_is_evicted_at_once() {
    table! {
        let it = queue(); check it.turn();
        it.burst(9, SEC) => Ok(());
        it.burst(10, 30 * SEC - MS) => Err(Paced);
        it.burst(10, 30 * SEC) => Ok(());
        *it.earlier() = eviction_of("pg-1", "owner", 10 * SEC - MS) => Err(Paced);
        *it.earlier() = eviction_of("pg-1", "owner", 10 * SEC) => Ok(());
    }
}

#[test]
fn a_driver_has_one_trial_at_a_time() {
    let second_trial = || {
        let mut it = queue();
        (it.record.trial, it.earlier().trial) = (Some(trial_on("a")), Some(trial_on("a")));
        it
    };
    table! {
        let it = second_trial(); check it.turn();
        => Err(TrialRunning);
        it.record.trial = None => Ok(());
        it.earlier().trial = None => Ok(());
        it.earlier().trial.as_mut().unwrap().driver = "other".to_owned() => Ok(());
        it.earlier().at = ago(10 * MIN).wall => Ok(());
        it.earlier().at = now().wall + HOUR => Ok(());
        it.earlier().pv = Some(PvName::new("pg-0")) => Ok(());
        it.record.trial.as_mut().unwrap().disk_on = None, *it.earlier() = EvictionRecord { pod: Uid::new("pg-1"), ..it.record.clone() } => Err(TrialRunning);
        it.earlier().pv = Some(PvName::new("pg-0")), it.record.trial = Some(trial_on("b")) => Err(TrialRunning);
    }
}
