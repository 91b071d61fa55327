//! How soon a dead mount works again, and what watching healthy ones costs, at default settings.

use std::{
    fs,
    time::{Duration, Instant},
};

use testbed::{
    eventually,
    node::{Backend, Gluster, NodeBed, Setup, Volume, isolation},
};
use tokio::time::sleep;

use crate::{
    figures::{Spread, cpu_time, mebibytes, status_field},
    tested_binary,
};

const TIME_LIMIT: Duration = Duration::from_secs(15 * 60);

const DEATHS: usize = 20;
/// Whole probe intervals, so that a random part of it puts deaths all over one.
const LONGEST_LIFE: Duration = Duration::from_secs(2);

const IDLE_VOLUMES: usize = 250;
const SETTLING: Duration = Duration::from_secs(5);
const IDLE_FOR: Duration = Duration::from_secs(30);

pub fn run() {
    if isolation::is_possible() {
        let ended = isolation::run("mounts", TIME_LIMIT);
        print!("{}", ended.output);
        assert!(ended.status.success(), "{}", ended.status);
    }
}

/// The part that runs in namespaces of its own.
#[tokio::main(flavor = "current_thread")]
pub async fn measure() {
    let binary = tested_binary();
    println!("Binary: {binary}; CSI_UNSTICK_BIN names another");
    let binary = fs::canonicalize(binary).expect("the binary exists");
    let gluster = Gluster::start();
    let mut node = Setup::new(binary).start().await;

    println!(
        "Seconds from the client's death to a write through the pod's mount, {DEATHS} deaths:"
    );
    for volume in [
        node.volume("bindfs started at NodeStage", Backend::FuseAtStage),
        node.volume("bindfs started at NodePublish", Backend::FuseAtPublish),
        node.kubelet.volume("GlusterFS", gluster.backend()),
    ] {
        println!("  {}: {}", volume.id, repair_times(&node, &volume).await);
    }

    drop(gluster);
    node.sidecar.restart().await;
    idle_cost(&node).await;
}

async fn repair_times(node: &NodeBed, volume: &Volume) -> Spread {
    let pod = node.kubelet.start_first_pod(volume).await;
    let mut samples = Vec::new();
    for _ in 0..DEATHS {
        sleep(LONGEST_LIFE.mul_f64(fastrand::f64())).await;
        let client = node.driver.clients(&volume.id).pop().expect("a client");
        let died = Instant::now();
        client.kill();
        let is_usable = || fs::write(pod.target.join("file"), "data").is_ok();
        eventually("the mount is usable", is_usable).await;
        samples.push(died.elapsed().as_secs_f64());
    }
    node.kubelet.delete_last_pod(&pod).await;
    assert!(node.files_on_the_hosts_disk().is_empty());
    Spread::of(samples).expect("some deaths")
}

async fn idle_cost(node: &NodeBed) {
    for number in 0..IDLE_VOLUMES {
        let volume = node.volume(&format!("idle-{number}"), Backend::FuseAtStage);
        node.kubelet.start_first_pod(&volume).await;
    }
    sleep(SETTLING).await;

    let pid = node.sidecar.pid();
    let (started, before) = (Instant::now(), cpu_time(pid));
    sleep(IDLE_FOR).await;
    let share = (cpu_time(pid) - before).div_duration_f64(started.elapsed());

    let metrics = node.sidecar.metrics().await;
    println!(
        "Idle for {IDLE_FOR:?} with {IDLE_VOLUMES} bindfs volumes, a pod on each ({} counted healthy):",
        metrics.sum("csi_unstick_mounts", &[("health", "healthy")]),
    );
    println!(
        "  {:.2}% of a core, {:.1} MiB resident ({:.1} MiB of it anonymous), {} threads",
        100.0 * share,
        mebibytes(pid, "VmRSS"),
        mebibytes(pid, "RssAnon"),
        status_field(pid, "Threads"),
    );
}
