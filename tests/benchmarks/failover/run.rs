//! One run: a cluster of its own, one failure, and the time until its volumes are elsewhere.

use std::{
    future::pending,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::future::join_all;
use kube::ResourceExt;
use testbed::{
    client::DEFAULT_DEADLINE,
    cluster::{
        CLOUD_CONTROLLER_PERIOD, Cluster, ControlPlane, Machine, Mode, Workload, is_attached,
        is_deleting, until,
    },
    sidecar::Sidecar,
};
use tokio::time::{sleep, sleep_until, timeout};

use super::{
    Actor, Case,
    failure::{Failure, Latencies},
};
use crate::tested_binary;

pub const RUNS: u32 = 10;
pub const WATCHED_FOR: Duration = Duration::from_secs(540);
const HEARTBEAT_PERIOD: Duration = Duration::from_secs(10);

/// With fewer, the two machines of a failed host would put the brake on fencing.
const NODES_AROUND_A_HOST: usize = 10;

/// Seconds until the last VolumeAttachment on another node was attached.
#[derive(Clone, Copy)]
pub struct Sample {
    pub from_fault: f64,
    pub from_heartbeat: f64,
    /// Whether the Node was gone before Kubernetes or we began to detach its volume.
    pub lost_the_race: bool,
}

pub struct Scene {
    pub cluster: Cluster,
    pub failure: Failure,
    pub latencies: Latencies,
    /// The machines that fail, and what runs on each.
    pub victims: Vec<(Machine, Workload)>,
}

/// `None` if a volume never arrived.
#[tokio::main(flavor = "current_thread")]
pub async fn measure(plane: Arc<ControlPlane>, case: Case, number: u32) -> Option<Sample> {
    let (scene, mut replicas) = Scene::set(plane, case).await;
    let first = &scene.victims[0].0;
    scene.give_notice().await;

    // The runs of a case fail at evenly spread points between two heartbeats, and in another order
    // between two passes of the cloud controller.
    let spread = |period: Duration, step: u32| period * (2 * (step % RUNS) + 1) / (2 * RUNS);
    let earlier = first.last_heartbeat();
    until("a heartbeat", || first.last_heartbeat() != earlier).await;
    let heartbeat = first.last_heartbeat().expect("a heartbeat");
    sleep_until((heartbeat + spread(HEARTBEAT_PERIOD, number)).into()).await;
    let failed = Instant::now();
    if case.failure == Failure::StopWithOurLeader {
        replicas[0].kill();
    }
    let cloud_controller = async {
        sleep(spread(CLOUD_CONTROLLER_PERIOD, 3 * number)).await;
        scene.cluster.run_cloud_controller(first).await;
    };
    let floor = async {
        if case.actor == Actor::Floor {
            scene.act_as_floor().await;
        }
    };
    let events = async {
        tokio::join!(scene.fail(), cloud_controller, floor);
        pending().await
    };
    let arrivals = join_all(scene.victims.iter().map(|(it, db)| scene.arrival(it, db)));
    let arrived = tokio::select! {
        arrived = timeout(WATCHED_FOR, arrivals) => arrived.ok(),
        never = events => never,
    };
    let sample = arrived.map(|lost| Sample {
        from_fault: failed.elapsed().as_secs_f64(),
        from_heartbeat: heartbeat.elapsed().as_secs_f64(),
        lost_the_race: lost.contains(&true),
    });
    eprintln!(
        "{}, run {number}: {:.1?}",
        case.name(),
        sample.map(|it| it.from_fault)
    );
    sample
}

impl Scene {
    /// Also gives the replicas, the leader first.
    async fn set(plane: Arc<ControlPlane>, case: Case) -> (Self, Vec<Sidecar>) {
        let cluster = Cluster::start(plane, tested_binary()).await;
        let (victims, nodes) = match (case.failure, case.actor.mode()) {
            (Failure::FailedHost, Some(_)) => (2, NODES_AROUND_A_HOST),
            (Failure::FailedHost, None) => (2, 3),
            _ => (1, 2),
        };
        let join = async |number| cluster.add_node(&format!("n{number}")).await;
        let machines = join_all((0..nodes).map(join)).await;
        let replicas = install(&cluster, case).await;
        let deploy = async |(number, machine): (usize, Machine)| {
            let workload = cluster.deploy(&format!("db{number}"), &machine).await;
            until("the attach is on record", || {
                let attachment = cluster.attachment(&workload, &machine);
                let is_recorded = attachment
                    .is_some_and(|it| it.annotations().contains_key("csi-unstick/attached"));
                is_recorded || replicas.is_empty()
            })
            .await;
            (machine, workload)
        };
        let scene = Self {
            victims: join_all(machines.into_iter().take(victims).enumerate().map(deploy)).await,
            cluster,
            failure: case.failure,
            latencies: case.speed.latencies(),
        };
        scene.slow_the_cloud();
        (scene, replicas)
    }

    /// Waits until the volume is attached to a node that has not failed. Returns whether the old
    /// Node was gone before the volume began to leave it.
    async fn arrival(&self, old: &Machine, db: &Workload) -> bool {
        let (cluster, mut changes, mut lost) = (&self.cluster, self.cluster.changes(), false);
        let mut others = cluster.machines();
        others.retain(|other| self.victims.iter().all(|it| it.0.name != other.name));
        loop {
            let has_it =
                |at: &&Machine| (cluster.attachment(db, at)).is_some_and(|it| is_attached(&it));
            if let Some(new) = others.iter().find(has_it) {
                assert_eq!(cluster.ec2.holders(db.volume), [new.instance]);
                return lost;
            }
            let is_untouched = (cluster.attachment(db, old)).is_some_and(|it| !is_deleting(&*it));
            lost |= is_untouched && cluster.nodes.get(&old.name).is_none();
            changes.changed().await.expect("the cluster is alive");
        }
    }
}

/// The attacher is beside the last replica, and so survives the leader.
async fn install(cluster: &Cluster, case: Case) -> Vec<Sidecar> {
    let Some(mode) = case.actor.mode() else {
        return Vec::new();
    };
    let mut replicas = vec![cluster.replica(mode, &["--fence"]).await];
    until("the replica leads", || {
        !replicas[0].logged("leading").is_empty()
    })
    .await;
    if case.failure == Failure::StopWithOurLeader {
        replicas.push(cluster.replica(mode, &["--fence"]).await);
    }
    if let (Mode::Sidecar, Some(last)) = (mode, replicas.last()) {
        cluster.restart_attacher(&last.socket(), DEFAULT_DEADLINE);
    }
    replicas
}
