//! How soon an ordinary pod writes again after its mount has died, with a real kubelet and no flags.

use std::time::{Duration, Instant};

use testbed::{eventually, host::Host, node::Disk};
use tokio::time::sleep;

use crate::{
    figures::Spread,
    scene::Scene,
    tested_binary,
    writer::{Outcome, PLAIN, STATEFUL, Shape, uid},
};

/// Each has a node of its own, since the sidecar does not evict a replacement for 10 minutes.
const RUNS: usize = 5;

/// The probe interval, so that a random part of it puts faults all over one.
const LONGEST_LIFE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug)]
enum Fault {
    ClientKilled,
    DiskPulled,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run() {
    if !Host::is_installed() {
        return;
    }
    println!("Binary: {}; CSI_UNSTICK_BIN names another", tested_binary());
    println!("Seconds from the fault to a synced write from inside the next pod, {RUNS} runs:");
    for fault in [Fault::ClientKilled, Fault::DiskPulled] {
        for shape in [STATEFUL, PLAIN] {
            let mut samples = Vec::new();
            for _ in 0..RUNS {
                samples.push(Box::pin(time_to_write(fault, shape)).await.as_secs_f64());
            }
            let spread = Spread::of(samples).expect("some runs");
            println!("  {fault:?}, {:?}: {spread}", shape.owner);
        }
    }
}

async fn time_to_write(fault: Fault, shape: Shape) -> Duration {
    let scene = Scene::start(&[]).await;
    let (scene, disk) = match fault {
        Fault::ClientKilled => (scene.with_bindfs().await, None),
        Fault::DiskPulled => {
            let (scene, disk) = scene.with_disk(Disk::as_ext4).await;
            (scene, Some(disk))
        }
    };
    let (app, old) = scene.deploy("app", shape).await;
    sleep(LONGEST_LIFE.mul_f64(1. + fastrand::f64())).await;

    let began = Instant::now();
    match disk {
        Some(disk) => disk.pull(),
        None => scene.kill_client(),
    }
    eventually("the next pod writes", || {
        let new = scene.pod(app).filter(|it| uid(it) != uid(&old));
        new.is_some_and(|it| scene.count(&it, Outcome::Synced) > 0)
    })
    .await;
    let took = began.elapsed();
    scene.assert_no_harm().await;
    took
}
