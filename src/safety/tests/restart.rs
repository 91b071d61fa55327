//! Which pods need a restart after their mount died, and which we evict.

use super::*;
use Fate::*;

struct Harmed {
    tenant: Tenant,
    harm: Harm,
    evictions: Vec<jiff::Timestamp>,
    policy: Policy,
}

#[derive(Debug, PartialEq)]
enum Fate {
    Unneeded,
    NotYet,
    Needed,
    Evicted,
}

/// An ordinary container has run for an hour, and its mount was covered a minute ago.
fn stale() -> Harmed {
    let container = Container {
        started: ago(HOUR).wall,
        follows_host: false,
        liveness: None,
    };
    let mut it = Harmed {
        tenant: Tenant {
            pod: pod("pg-0"),
            created: Some(ago(HOUR).wall),
            containers: vec![container],
            opted_out: false,
            read_at: now(),
        },
        harm: Harm::Mended(Mending {
            at: now().wall,
            first_covered: None,
        }),
        evictions: Vec::new(),
        policy: policy(),
    };
    it.policy.evict_pods = true;
    it.covered(MIN, Some(MIN));
    it
}

impl Harmed {
    fn covered(&mut self, last: Duration, first: Option<Duration>) {
        self.harm = Harm::Mended(Mending {
            at: ago(last).wall,
            first_covered: first.map(|it| ago(it).wall),
        });
    }

    fn broken(&mut self, trouble: Trouble, age: Duration) {
        let since = ago(age).wall;
        let is_bare = trouble == Trouble::NoEntry(Fault::Missing);
        self.harm = Harm::Broken {
            trouble,
            since,
            is_bare,
        };
    }

    fn container(&mut self) -> &mut Container {
        &mut self.tenant.containers[0]
    }

    fn add_container(&mut self) {
        self.tenant.containers.push(self.tenant.containers[0]);
    }

    fn fate(&self) -> Fate {
        match decide_restart(&self.tenant, &self.harm, &self.evictions, &self.policy) {
            Restart::Unneeded => Unneeded,
            Restart::NotYet => NotYet,
            Restart::Needed => Needed,
            Restart::Evict(permit) => {
                assert_eq!(permit.action(), &Evict(self.tenant.pod.clone()));
                Evicted
            }
        }
    }
}

#[test]
fn only_a_container_that_cannot_see_the_repair_needs_a_restart() {
    table! {
        let it = stale(); check it.fate();
        => Evicted;
        it.container().started = ago(MIN + SEC).wall => Evicted;
        it.container().started = ago(MIN).wall => Unneeded;
        it.container().started = ago(MIN).wall, it.covered(MIN - 900 * MS, Some(MIN)) => Unneeded;
        it.container().follows_host = true => Unneeded;
        it.add_container(), it.container().follows_host = true => Evicted;
        it.container().follows_host = true, it.covered(MIN, Some(2 * HOUR)) => Evicted;
        it.tenant.containers.clear() => Unneeded;
        it.tenant.pod.stage = PodStage::Terminating => Unneeded;
        it.tenant.pod.stage = PodStage::Finished => Unneeded;
    }
}

#[test]
fn kubelet_gets_time_to_restart_a_container_by_itself() {
    table! {
        let it = stale(); check it.fate();
        it.covered(5 * SEC - MS, Some(MIN)) => NotYet;
        it.covered(5 * SEC, Some(MIN)) => Evicted;
        it.covered(5 * SEC - MS, Some(MIN)), it.tenant.containers.clear() => NotYet;
        it.covered(5 * SEC, Some(MIN)), it.tenant.containers.clear() => Unneeded;
        it.container().liveness = Some(55 * SEC + MS) => NotYet;
        it.container().liveness = Some(55 * SEC) => Evicted;
        it.add_container(), it.container().liveness = Some(HOUR) => Evicted;
    }
}

#[test]
fn a_broken_mount_costs_its_pod_a_restart_only_if_we_cannot_repair_it() {
    table! {
        let it = stale(); check it.fate();
        it.broken(Trouble::SharedFloor, MIN) => Evicted;
        it.broken(Trouble::SharedFloor, MIN), it.tenant.pod.stage = PodStage::Waiting => Evicted;
        it.broken(Trouble::SharedFloor, 5 * SEC - MS) => NotYet;
        it.broken(Trouble::DriverDown, HOUR) => NotYet;
    }
}

#[test]
fn an_eviction_needs_leave_proof_and_a_controller() {
    table! {
        let it = stale(); check it.fate();
        it.policy.evict_pods = false => Needed;
        it.policy.dry_run = true => Needed;
        it.tenant.opted_out = true => Needed;
        it.tenant.pod.has_controller = false => Needed;
        it.covered(MIN, None) => Needed;
        it.broken(Trouble::NoEntry(Fault::Missing), MIN) => Needed;
    }
}

#[test]
fn the_replacement_of_an_evicted_pod_is_left_alone_for_ten_minutes() {
    let replaced = |age: Duration| {
        let mut it = stale();
        (it.evictions, it.tenant.created) = (vec![ago(age).wall], Some(ago(age).wall));
        it
    };
    assert_eq!(replaced(10 * MIN - MS).fate(), Needed);
    assert_eq!(replaced(10 * MIN).fate(), Evicted);
    table! {
        let it = replaced(MIN); check it.fate();
        it.tenant.created = Some(ago(MIN + SEC).wall) => Evicted;
        it.tenant.created = None => Needed;
        it.evictions.push(ago(SEC).wall) => Needed;
    }
}
