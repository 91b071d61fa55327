//! Which pods need a restart after their mount died, and which we evict.

use super::*;
use Expected::*;

struct Affected {
    consumer: VolumeConsumer,
    status: TargetStatus,
    evictions: Vec<jiff::Timestamp>,
    policy: Policy,
}

#[derive(Debug, PartialEq)]
enum Expected {
    Unneeded,
    NotYet,
    Needed,
    Evicted,
}

/// An ordinary container has run for an hour, and its mount got a layer a minute ago.
fn stale() -> Affected {
    let container = RunningContainer {
        started: ago(HOUR).wall,
        follows_host: false,
        liveness: None,
    };
    let mut it = Affected {
        consumer: VolumeConsumer {
            pod: pod("pg-0"),
            created: Some(ago(HOUR).wall),
            containers: vec![container],
            opted_out: false,
            read_at: now(),
        },
        status: TargetStatus::Repaired(RepairTimes {
            at: now().wall,
            first_layer_at: None,
        }),
        evictions: Vec::new(),
        policy: policy(),
    };
    it.policy.evict_pods = true;
    it.layered(MIN, Some(MIN));
    it
}

impl Affected {
    fn layered(&mut self, last: Duration, first: Option<Duration>) {
        self.status = TargetStatus::Repaired(RepairTimes {
            at: ago(last).wall,
            first_layer_at: first.map(|it| ago(it).wall),
        });
    }

    fn broken(&mut self, error: RepairError, age: Duration) {
        let since = ago(age).wall;
        let is_bare = error == RepairError::NoEntry(MountFault::Missing);
        self.status = TargetStatus::Broken {
            error,
            since,
            is_bare,
        };
    }

    fn container(&mut self) -> &mut RunningContainer {
        &mut self.consumer.containers[0]
    }

    fn add_container(&mut self) {
        self.consumer.containers.push(self.consumer.containers[0]);
    }

    fn decision(&self) -> Expected {
        match decide_restart(&self.consumer, &self.status, &self.evictions, &self.policy) {
            RestartDecision::Unneeded => Unneeded,
            RestartDecision::NotYet => NotYet,
            RestartDecision::Needed => Needed,
            RestartDecision::Evict(permit) => {
                assert_eq!(permit.action(), &Evict(self.consumer.pod.clone()));
                Evicted
            }
        }
    }
}

#[test]
fn only_a_container_that_cannot_see_the_repair_needs_a_restart() {
    table! {
        let it = stale(); check it.decision();
        => Evicted;
        it.container().started = ago(MIN + SEC).wall => Evicted;
        it.container().started = ago(MIN).wall => Unneeded;
        it.container().started = ago(MIN).wall, it.layered(MIN - 900 * MS, Some(MIN)) => Unneeded;
        it.container().follows_host = true => Unneeded;
        it.add_container(), it.container().follows_host = true => Evicted;
        it.container().follows_host = true, it.layered(MIN, Some(2 * HOUR)) => Evicted;
        it.consumer.containers.clear() => Unneeded;
        it.consumer.pod.stage = PodStage::Terminating => Unneeded;
        it.consumer.pod.stage = PodStage::Finished => Unneeded;
    }
}

#[test]
fn kubelet_gets_time_to_restart_a_container_by_itself() {
    table! {
        let it = stale(); check it.decision();
        it.layered(5 * SEC - MS, Some(MIN)) => NotYet;
        it.layered(5 * SEC, Some(MIN)) => Evicted;
        it.layered(5 * SEC - MS, Some(MIN)), it.consumer.containers.clear() => NotYet;
        it.layered(5 * SEC, Some(MIN)), it.consumer.containers.clear() => Unneeded;
        it.container().liveness = Some(55 * SEC + MS) => NotYet;
        it.container().liveness = Some(55 * SEC) => Evicted;
        it.add_container(), it.container().liveness = Some(HOUR) => Evicted;
    }
}

#[test]
fn a_broken_mount_costs_its_pod_a_restart_only_if_we_cannot_repair_it() {
    table! {
        let it = stale(); check it.decision();
        it.broken(RepairError::SharedFloor, MIN) => Evicted;
        it.broken(RepairError::SharedFloor, MIN), it.consumer.pod.stage = PodStage::Waiting => Evicted;
        it.broken(RepairError::SharedFloor, 5 * SEC - MS) => NotYet;
        it.broken(RepairError::DriverDown, HOUR) => NotYet;
    }
}

#[test]
fn an_eviction_needs_leave_proof_and_a_controller() {
    table! {
        let it = stale(); check it.decision();
        it.policy.evict_pods = false => Needed;
        it.policy.dry_run = true => Needed;
        it.consumer.opted_out = true => Needed;
        it.consumer.pod.has_controller = false => Needed;
        it.layered(MIN, None) => Needed;
        it.broken(RepairError::NoEntry(MountFault::Missing), MIN) => Needed;
    }
}

#[test]
fn the_replacement_of_an_evicted_pod_is_left_alone_for_ten_minutes() {
    let replaced = |age: Duration| {
        let mut it = stale();
        (it.evictions, it.consumer.created) = (vec![ago(age).wall], Some(ago(age).wall));
        it
    };
    assert_eq!(replaced(10 * MIN - MS).decision(), Needed);
    assert_eq!(replaced(10 * MIN).decision(), Evicted);
    table! {
        let it = replaced(MIN); check it.decision();
        it.consumer.created = Some(ago(MIN + SEC).wall) => Evicted;
        it.consumer.created = None => Needed;
        it.evictions.push(ago(SEC).wall) => Needed;
    }
}
