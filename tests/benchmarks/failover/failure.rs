//! The ways in which a machine fails, and how long the cloud takes over each step.

use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use testbed::{
    cluster::{JsonApi, is_deleting, until},
    ec2::{Detach, Fault, InstanceState, StatusCheck},
};
use tokio::time::sleep;

use super::{Actor, run::Scene};

/// From a reboot until the kubelet speaks again.
const BOOT: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Speed {
    Quick,
    Slow,
}

#[derive(Clone, Copy, Default)]
pub struct Latencies {
    pub call: Duration,
    pub shutdown: Duration,
    pub status_check: Duration,
    pub detach: Duration,
    pub attach: Duration,
}

impl Speed {
    pub fn latencies(self) -> Latencies {
        match self {
            Self::Quick => Latencies::default(),
            Self::Slow => Latencies {
                call: Duration::from_millis(200),
                shutdown: Duration::from_secs(30),
                status_check: Duration::from_secs(60),
                detach: Duration::from_secs(5),
                attach: Duration::from_secs(3),
            },
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Failure {
    /// With no notice. The Node stays.
    Stop,
    /// With no notice. The cloud controller deletes the Node once it is not Ready.
    Terminate,
    /// Karpenter gives notice, but a disruption budget blocks its drain.
    SpotInterruption,
    /// A termination handler gives notice, but a disruption budget blocks its drain. The kubelet says
    /// that it is shutting down, so the cloud controller deletes the Node as soon as it can.
    ScaleIn,
    KernelHang,
    /// It takes two machines with it.
    FailedHost,
    /// The platform calls the machine healthy.
    Partition,
    /// The node is drained, and the reboot leaves the detach stuck until it is forced.
    RebootInMidDetach,
    /// The Node is deleted at the moment that the machine is terminated.
    NodeDeleted,
    /// As `Stop`, and a standby replica has to take over.
    StopWithOurLeader,
}

impl Failure {
    pub const ALL: [Self; 10] = [
        Self::Stop,
        Self::Terminate,
        Self::SpotInterruption,
        Self::ScaleIn,
        Self::KernelHang,
        Self::FailedHost,
        Self::Partition,
        Self::RebootInMidDetach,
        Self::NodeDeleted,
        Self::StopWithOurLeader,
    ];

    pub fn applies_to(self, speed: Speed, actor: Actor) -> bool {
        self != Self::StopWithOurLeader || speed == Speed::Quick && actor.mode().is_some()
    }
}

impl Scene {
    pub fn slow_the_cloud(&self) {
        let (ec2, it) = (&self.cluster.ec2, self.latencies);
        ec2.inject(Fault::delay(it.call).including_driver());
        ec2.configure(|cloud| {
            (cloud.detach_latency, cloud.attach_latency) = (it.detach, it.attach);
            cloud.stop_latency = it.shutdown;
        });
    }

    pub async fn give_notice(&self) {
        let (cluster, machine) = (&self.cluster, &self.victims[0].0);
        match self.failure {
            Failure::SpotInterruption => cluster.karpenter_gives_notice(machine).await,
            Failure::ScaleIn => {
                let key = "aws-node-termination-handler/asg-lifecycle-termination";
                cluster.taint(machine, key).await;
            }
            _ => {}
        }
    }

    pub async fn fail(&self) {
        let (cluster, (machine, workload)) = (&self.cluster, &self.victims[0]);
        let (ec2, instance) = (&cluster.ec2, machine.instance);
        match self.failure {
            Failure::Stop | Failure::StopWithOurLeader => {
                ec2.set_state(instance, InstanceState::Stopping);
                sleep(self.latencies.shutdown).await;
                ec2.set_state(instance, InstanceState::Stopped);
            }
            Failure::Terminate => self.terminate().await,
            Failure::SpotInterruption => {
                tokio::join!(self.terminate(), cluster.run_karpenter(machine));
            }
            Failure::ScaleIn => {
                cluster.kubelet_shuts_down(machine).await;
                self.terminate().await;
            }
            Failure::NodeDeleted => {
                self.terminate().await;
                let deleted = cluster.api::<Node>().remove(&machine.name).await;
                deleted.expect("a deleted Node");
            }
            Failure::KernelHang => self.hang(StatusCheck::Instance).await,
            Failure::FailedHost => self.hang(StatusCheck::System).await,
            Failure::Partition => machine.partition(),
            Failure::RebootInMidDetach => {
                ec2.set_detach(workload.volume, Detach::NeedsForce);
                cluster.drain(workload, machine).await;
                until("the detach has begun", || {
                    (cluster.attachment(workload, machine)).is_some_and(|it| is_deleting(&*it))
                })
                .await;
                sleep(Duration::from_secs(1)).await;
                machine.partition();
                ec2.reboot(instance);
                sleep(BOOT).await;
                machine.heal();
            }
        }
    }

    async fn terminate(&self) {
        let (ec2, instance) = (&self.cluster.ec2, self.victims[0].0.instance);
        ec2.set_state(instance, InstanceState::ShuttingDown);
        sleep(self.latencies.shutdown).await;
        ec2.terminate(instance);
    }

    async fn hang(&self, check: StatusCheck) {
        self.victims.iter().for_each(|it| it.0.partition());
        sleep(self.latencies.status_check).await;
        for (machine, _) in &self.victims {
            self.cluster.ec2.impair(machine.instance, check);
        }
    }
}
