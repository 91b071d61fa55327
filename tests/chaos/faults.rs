//! Strikes one machine, waits for its volumes, and brings it or a replacement back.

use std::{ops::Range, time::Duration};

use fastrand::Rng;
use futures::future::join_all;
use k8s_openapi::api::core::v1::Node;
use testbed::{
    cluster::{JsonApi, Machine, Workload, until},
    ec2::{Detach, InstanceState, StatusCheck},
};
use tokio::time::{Instant, sleep};

use crate::{
    checker::BOOT,
    plan::{Episode, Fault},
    world::World,
};

/// A little under 30 s, since we may see a heartbeat before its kubelet has the answer.
const LEAST_SILENCE: Duration = Duration::from_secs(29);
const PERSONS_PATIENCE: Duration = Duration::from_secs(100);

struct Strike<'a> {
    world: &'a World,
    fault: Fault,
    machine: Machine,
    workloads: Vec<Workload>,
    rng: Rng,
}

pub async fn inflict(world: &World, &Episode { fault, seed }: &Episode) {
    let mut rng = Rng::with_seed(seed);
    pause(&mut rng, 0..5).await;
    let Some((machine, workloads)) = world.claim_victim(&mut rng.fork()).await else {
        return;
    };
    let mut strike = Strike {
        world,
        fault,
        machine,
        workloads,
        rng,
    };
    strike.note(&format!("FAULT {fault:?}"));
    *world.tally.borrow_mut().faults.entry(fault).or_default() += 1;
    strike.play().await;
    if world.is_back_in_service(&strike.machine.name).await {
        world.spared.borrow_mut().push(strike.machine);
    }
}

pub async fn pause(rng: &mut Rng, seconds: Range<u64>) {
    let millis = rng.u64(seconds.start * 1000..seconds.end * 1000);
    sleep(Duration::from_millis(millis)).await;
}

impl Strike<'_> {
    async fn play(&mut self) {
        let (ec2, instance) = (&self.world.cluster.ec2, self.machine.instance);
        match self.fault {
            Fault::Stop => {
                ec2.set_state(instance, InstanceState::Stopped);
                let detach = self.any_detach();
                self.fail_over(detach).await;
                self.power_on().await;
            }
            Fault::Terminate => {
                self.terminate();
                let detach = self.any_detach();
                self.fail_over(detach).await;
                self.delete_node().await;
                self.replace().await;
            }
            Fault::Delete => {
                self.terminate();
                self.delete_node().await;
                self.fail_over(Detach::Works).await;
                self.replace().await;
            }
            Fault::Stick => {
                ec2.set_state(instance, InstanceState::ShuttingDown);
                self.fail_over(Detach::BusyUntilForced).await;
                self.terminate();
                self.delete_node().await;
                self.replace().await;
            }
            Fault::Orphan => {
                self.machine.partition();
                self.delete_node().await;
                // Kubernetes itself deletes the pods of a Node that has been gone for 40 s.
                pause(&mut self.rng, 5..20).await;
                self.terminate();
                self.fail_over(Detach::Works).await;
                self.replace().await;
            }
            Fault::Bounce => {
                let last = self.machine.last_heartbeat().expect("a heartbeat");
                ec2.set_state(instance, InstanceState::Stopped);
                sleep(Duration::from_secs(11).saturating_sub(last.elapsed())).await;
                pause(&mut self.rng, 0..4).await;
                self.power_on().await;
            }
            Fault::Reboot => {
                ec2.reboot(instance);
                self.boot().await;
            }
            Fault::Partition => {
                self.machine.partition();
                pause(&mut self.rng, 15..60).await;
                self.machine.heal();
                self.speaks().await;
            }
            Fault::Hang => {
                self.hang().await;
                let detach = self.any_detach();
                self.fail_over(detach).await;
                self.power_on().await;
            }
            Fault::FalseReport => {
                ec2.impair(instance, StatusCheck::Instance);
                pause(&mut self.rng, 35..60).await;
                ec2.edit_instance(instance, |it| it.impairment = None);
            }
            Fault::StaleReport => {
                let earlier = jiff::Timestamp::now() - Duration::from_secs(120);
                ec2.impair_since(instance, StatusCheck::Instance, earlier);
                self.machine.partition();
                pause(&mut self.rng, 35..60).await;
                self.machine.heal();
                self.speaks().await;
                ec2.edit_instance(instance, |it| it.impairment = None);
            }
            Fault::Hibernate => {
                ec2.hibernate(instance);
                pause(&mut self.rng, 15..30).await;
                ec2.power_on(instance);
                self.speaks().await;
            }
        }
    }

    fn note(&self, text: &str) {
        let Machine { name, instance, .. } = &self.machine;
        self.world.note(format!("{name} ({instance}): {text}"));
    }

    /// Returns once the machine is stopped: by us, or by a person if the brake has stayed on.
    async fn hang(&mut self) {
        let (ec2, instance) = (&self.world.cluster.ec2, self.machine.instance);
        self.machine.partition();
        pause(&mut self.rng, 0..20).await;
        ec2.impair(instance, StatusCheck::Instance);
        let heard = self.machine.last_heartbeat().expect("a heartbeat");
        let runs = || {
            ec2.instance(instance)
                .is_some_and(|it| it.state == InstanceState::Running)
        };
        while runs() && heard.elapsed() < PERSONS_PATIENCE {
            sleep(Duration::from_millis(200)).await;
        }
        if runs() {
            self.note("a person stops it");
            ec2.set_state(instance, InstanceState::Stopped);
        }
        // A stop of ours may be on its way.
        let time = heard + LEAST_SILENCE..Instant::now().into_std() + Duration::from_secs(10);
        self.world.hangs.borrow_mut().push((instance, time));
    }

    fn any_detach(&mut self) -> Detach {
        [Detach::Works, Detach::NeedsForce][self.rng.usize(..2)]
    }

    fn terminate(&mut self) {
        let (ec2, instance) = (&self.world.cluster.ec2, self.machine.instance);
        if self.rng.bool() {
            self.note("terminated");
            ec2.terminate(instance);
        } else {
            self.note("terminated, but it keeps its disks");
            ec2.set_state(instance, InstanceState::Terminated);
        }
    }

    async fn delete_node(&self) {
        self.note("its Node is deleted");
        let nodes = self.world.cluster.api::<Node>();
        nodes.remove(&self.machine.name).await.expect("a deletion");
    }

    /// Waits until every volume is written elsewhere. Each takes `detach` to get off this machine.
    async fn fail_over(&self, detach: Detach) {
        let (world, dead, began) = (self.world, self.machine.instance, Instant::now());
        let ec2 = &world.cluster.ec2;
        self.note(&format!("a detach from it {detach:?}"));
        let volumes = self.workloads.iter().map(async |workload| {
            ec2.set_detach(workload.volume, detach);
            let unstick = async {
                while ec2.attachment(workload.volume, dead).is_some() {
                    sleep(Duration::from_millis(100)).await;
                }
                ec2.set_detach(workload.volume, Detach::Works);
                std::future::pending().await
            };
            tokio::select! {
                biased;
                never = unstick => never,
                recovered = world.recovers(workload, Some(dead)) => recovered,
            }
        });
        if join_all(volumes).await.into_iter().all(|it| it) {
            self.note("its volumes are in use elsewhere");
            let outages = &mut world.tally.borrow_mut().outages;
            outages.push(began.elapsed());
        }
    }

    async fn power_on(&self) {
        self.note("powered on");
        self.world.cluster.ec2.power_on(self.machine.instance);
        self.boot().await;
    }

    async fn boot(&self) {
        self.machine.partition();
        sleep(BOOT).await;
        self.machine.heal();
        self.speaks().await;
    }

    /// A new machine takes the old name.
    async fn replace(&mut self) {
        let cluster = &self.world.cluster;
        let instance = cluster.ec2.launch();
        (cluster.ec2).edit_instance(instance, |it| it.launched_at = jiff::Timestamp::now());
        self.machine = cluster.join(self.machine.name.clone(), instance);
        self.note("launched as the replacement");
        self.boot().await;
    }

    async fn speaks(&self) {
        let (machine, last) = (&self.machine, self.machine.last_heartbeat());
        until("the kubelet speaks", || machine.last_heartbeat() != last).await;
        self.note("its kubelet speaks");
    }
}
