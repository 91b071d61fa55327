//! One cluster with its cloud, its writers and its checker.

use std::{
    cell::RefCell,
    ops::Range,
    time::{Duration, Instant},
};

use fastrand::Rng;
use futures::future::join_all;
use kube::ResourceExt;
use testbed::{
    cluster::{Cluster, ControlPlane, Machine, Workload, is_node_ready},
    ec2::{Action, Fault, InstanceId, Mutation},
};
use tokio::time::sleep;

use crate::{
    checker::{Checker, is_out_of_service},
    report::{Report, Rule, Tally},
};

/// Between two looks of the checker, and so between two records.
const TICK: Duration = Duration::from_millis(100);
const POLL: Duration = Duration::from_millis(200);

pub struct World {
    pub cluster: Cluster,
    pub checker: RefCell<Checker>,
    pub tally: RefCell<Tally>,
    pub workloads: RefCell<Vec<Workload>>,
    /// The machines that no fault has claimed.
    pub spared: RefCell<Vec<Machine>>,
    /// When each machine hung. At any other time it must not be stopped.
    pub hangs: RefCell<Vec<(InstanceId, Range<Instant>)>>,
    /// How long a volume may take to recover, or a taint to go.
    patience: Duration,
}

impl World {
    pub async fn start(nodes: usize, patience: Duration) -> Self {
        let plane = ControlPlane::shared().await;
        let cluster = Cluster::start(plane, env!("CARGO_BIN_EXE_csi-unstick")).await;
        let join = async |number| cluster.add_node(&format!("n{number}")).await;
        let machines = join_all((0..nodes).map(join)).await;
        // A cloud that takes its time leaves room for a crash in mid-operation.
        let call = Fault::delay(Duration::from_millis(150));
        cluster.ec2.inject(call.including_driver());
        cluster.ec2.configure(|cloud| {
            cloud.attach_latency = Duration::from_secs(1);
            cloud.detach_latency = Duration::from_secs(2);
        });
        Self {
            cluster,
            checker: RefCell::default(),
            tally: RefCell::default(),
            workloads: RefCell::default(),
            spared: RefCell::new(machines),
            hangs: RefCell::default(),
            patience,
        }
    }

    /// Spreads StatefulSets over the machines, and waits until they run.
    pub async fn deploy(&self, count: usize) {
        let machines = self.cluster.machines();
        let homes = machines.iter().cycle().zip(0..count);
        let deploy = async |(home, number)| self.cluster.deploy(&format!("db{number}"), home).await;
        self.workloads.replace(join_all(homes.map(deploy)).await);
    }

    /// Runs the writers and the checker for as long as `scenario` lasts.
    pub async fn watched(&self, scenario: impl Future<Output = ()>) {
        let watch = async {
            loop {
                self.checker.borrow_mut().look(&self.cluster);
                sleep(TICK).await;
            }
        };
        tokio::select! {
            biased;
            () = watch => {}
            () = scenario => {}
        }
    }

    pub fn note(&self, text: String) {
        self.checker.borrow_mut().timeline.note(text);
    }

    /// Claims a machine that is writing, and returns it with what it has mounted.
    /// `None` once a rule is broken, since more faults would only blur the story.
    pub async fn claim_victim(&self, rng: &mut Rng) -> Option<(Machine, Vec<Workload>)> {
        while self.checker.borrow().violations.is_empty() {
            if let Some(victim) = self.take_a_writing_machine(rng) {
                let (mounts, mut workloads) = (victim.mounts(), self.workloads.borrow().clone());
                workloads.retain(|workload| mounts.iter().any(|it| it.volume == workload.volume));
                return Some((victim, workloads));
            }
            sleep(POLL).await;
        }
        None
    }

    fn take_a_writing_machine(&self, rng: &mut Rng) -> Option<Machine> {
        let mut spared = self.spared.borrow_mut();
        rng.shuffle(&mut spared);
        let index = spared.iter().position(|it| !it.mounts().is_empty())?;
        Some(spared.swap_remove(index))
    }

    /// Waits for the workload's present pod to have a record acknowledged, not on `dead`.
    pub async fn recovers(&self, workload: &Workload, dead: Option<InstanceId>) -> bool {
        let since = Instant::now();
        let has_written = || {
            let pod = self.cluster.pods.get(&workload.pod).and_then(|it| it.uid());
            let checker = self.checker.borrow();
            checker.last_writes.get(&workload.volume).is_some_and(|it| {
                it.at > since && Some(it.instance) != dead && Some(&it.pod_uid) == pod.as_ref()
            })
        };
        (self.require(Rule::NotRecovered, workload.volume, has_written)).await
    }

    /// Waits until the Node is Ready, with no trace of a release.
    pub async fn is_back_in_service(&self, name: &str) -> bool {
        let is_clean = || {
            self.cluster.nodes.get(name).is_some_and(|node| {
                let is_marked = node.annotations().contains_key("csi-unstick/released");
                is_node_ready(&node) && !is_out_of_service(&node) && !is_marked
            })
        };
        self.require(Rule::TaintLeft, name, is_clean).await
    }

    async fn require(&self, rule: Rule, subject: impl ToString, holds: impl Fn() -> bool) -> bool {
        let give_up = Instant::now() + self.patience;
        while !holds() {
            if Instant::now() > give_up {
                let detail = format!("still so after {:?}", self.patience);
                self.checker.borrow_mut().violate(rule, subject, detail);
                return false;
            }
            sleep(POLL).await;
        }
        true
    }

    /// The checks that come after the last fault.
    pub async fn settle(&self) {
        let workloads = self.workloads.borrow().clone();
        join_all(workloads.iter().map(|it| self.recovers(it, None))).await;
        let nodes = self.cluster.nodes.all();
        let names: Vec<_> = nodes.iter().map(|it| it.name_any()).collect();
        join_all(names.iter().map(|it| self.is_back_in_service(it))).await;
        self.checker.borrow_mut().read_back();
        self.check_stops();
    }

    fn check_stops(&self) {
        let (calls, hangs) = (self.cluster.ec2.sidecar_calls(), self.hangs.borrow());
        for stop in calls.iter().filter(|it| it.is(Action::StopInstances)) {
            let machine = stop.params.get("InstanceId.1").unwrap_or_default();
            self.tally.borrow_mut().fenced += 1;
            if !(hangs.iter()).any(|(id, time)| stop.params.names(id) && time.contains(&stop.at)) {
                let detail = "it did not hang, or had not been silent for 30 s".to_owned();
                (self.checker.borrow_mut()).violate(Rule::WronglyStopped, machine, detail);
            }
        }
    }

    pub fn report(&self, label: String) -> Report {
        let (mut checker, mut tally) = (self.checker.take(), self.tally.take());
        tally.moves = checker.moves;
        tally.records = checker.logs.values().map(|it| it.acknowledged()).sum();
        let ours = self.cluster.ec2.sidecar_mutations();
        let is_forced = |it: &&Mutation| matches!(it, Mutation::ForceDetach(..));
        tally.forced = ours.iter().filter(is_forced).count();
        checker.timeline.add_cloud_calls(&self.cluster.ec2);
        let machines = self.cluster.machines().into_iter();
        let nodes = machines.map(|it| (it.instance.to_string(), it.name));
        let pods = self.workloads.take().into_iter();
        let pods = pods.map(|it| (it.volume.to_string(), it.pod));
        Report {
            label,
            tally,
            violations: checker.violations,
            timeline: checker.timeline,
            aliases: nodes.chain(pods).collect(),
        }
    }
}
