//! How long `status` takes in a large cluster.

use std::time::Instant;

use testbed::sidecar::Program;

use crate::{
    figures::Spread,
    sweep::{add_pods, cluster_with, populate},
    tested_binary,
};

const VOLUMES: usize = 10_000;
const NODES: usize = 50;
const DRIFTS: usize = 20;
const RUNS: usize = 7;

#[tokio::main]
pub async fn run() {
    let (cluster, machines) = cluster_with(NODES).await;
    let disks = populate(&cluster, &machines, VOLUMES).await;
    add_pods(&cluster, &disks).await;
    for disk in &disks[..DRIFTS] {
        cluster.ec2.release(disk.volume);
    }
    println!(
        "{VOLUMES} attached volumes and as many pods on {NODES} nodes, {DRIFTS} of them detached by hand"
    );

    let program = Program::new(tested_binary(), &cluster.ec2)
        .env("KUBECONFIG", cluster.plane.admin_kubeconfig());
    for (cloud, stuck) in [("aws", DRIFTS), ("none", 0)] {
        let mut seconds = Vec::new();
        for _ in 0..RUNS {
            let began = Instant::now();
            let output = program.run(["status", "--cloud", cloud]).await;
            seconds.push(began.elapsed().as_secs_f64());
            assert_eq!(
                output.stdout.matches("why:").count(),
                stuck,
                "{}",
                output.stderr
            );
            assert!(!output.stdout.contains("Remark"), "{}", output.stdout);
            assert_eq!(
                output.code,
                Some(if stuck > 0 { 3 } else { 0 }),
                "{}",
                output.stderr
            );
        }
        println!(
            "Seconds for status --cloud {cloud}, {RUNS} runs: {}",
            Spread::of(seconds).expect("some runs")
        );
    }
}
