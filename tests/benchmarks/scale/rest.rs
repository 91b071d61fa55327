//! What the controller takes while no machine is down.

use std::{
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use testbed::{cluster::until, ec2::Action, sidecar::Sidecar};
use tokio::time::sleep;

use super::fleet::{Fleet, HEARTBEAT};
use crate::figures::{cpu_time, mebibytes};

/// One sweep of 20,000 volumes, or three of 2,000.
const WINDOW: Duration = Duration::from_secs(60);

pub async fn measure(product: &Sidecar, started: Instant, fleet: &Fleet) {
    until("it leads", || !product.logged("leading").is_empty()).await;
    let pid = product.pid();
    println!(
        "  Process {pid} leads after {:.1?}, and {:.1?} of CPU",
        started.elapsed(),
        cpu_time(pid)
    );
    observe("At rest", product, fleet).await;
}

pub async fn observe(state: &str, product: &Sidecar, fleet: &Fleet) {
    sleep(HEARTBEAT).await;
    let pid = product.pid();
    let (began, cpu) = (Instant::now(), cpu_time(pid));
    let heartbeats = fleet.heartbeats.load(Relaxed);
    sleep(WINDOW).await;
    let seconds = began.elapsed().as_secs_f64();
    println!(
        "  {state}, for {WINDOW:?}: {:.2}% of a core, {:.1} MiB resident ({:.1} anonymous), at most {:.1} MiB since the start",
        100.0 * (cpu_time(pid) - cpu).as_secs_f64() / seconds,
        mebibytes(pid, "VmRSS"),
        mebibytes(pid, "RssAnon"),
        mebibytes(pid, "VmHWM"),
    );
    let reads = fleet.ec2.sidecar_calls();
    println!(
        "  A second: {:.0} Leases renewed of {:.0} due, {:.2} requests of ours to the cloud; {} reads of machines and {} decisions in all",
        (fleet.heartbeats.load(Relaxed) - heartbeats) as f64 / seconds,
        fleet.nodes.len() as f64 / HEARTBEAT.as_secs_f64(),
        reads.iter().filter(|it| it.at >= began).count() as f64 / seconds,
        reads
            .iter()
            .filter(|it| !it.is(Action::DescribeVolumes))
            .count(),
        product.decisions().len(),
    );
}
