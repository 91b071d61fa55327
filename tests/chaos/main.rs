//! Writers append numbered records while their machines and our replicas die at random.
//!
//! `CHAOS_FAILOVERS` sets the least number of dead machines to fail over from. `CHAOS_SEED` deals
//! the same faults again, though real processes never repeat their timing.
#![cfg(feature = "aws")]

mod checker;
mod faults;
mod plan;
mod reckless;
mod replicas;
mod report;
mod store;
mod timeline;
mod world;

use std::{
    env,
    io::{Write, stderr},
    thread::{self, JoinHandle},
    time::Duration,
};

use futures::future::join_all;
use plan::Plan;
use replicas::Replicas;
use report::Report;
use testbed::cluster::ControlPlane;
use world::World;

/// Enough for every kind of fault to strike once.
const SHORT_RUN: u64 = 5;

/// Less than the six minutes after which Kubernetes would recover some volumes by itself.
const PATIENCE: Duration = Duration::from_secs(280);

/// Between the starts of two worlds, whose set-ups together would swamp the API server.
const STAGGER: Duration = Duration::from_secs(8);

#[test]
fn no_record_is_lost_while_machines_and_replicas_die() {
    if !ControlPlane::is_installed() {
        return;
    }
    let seed = setting("CHAOS_SEED").unwrap_or_else(|| fastrand::u64(..));
    let wanted = setting("CHAOS_FAILOVERS").unwrap_or(SHORT_RUN);
    // Not eprintln!, which is hidden when the test passes.
    let _ = writeln!(stderr(), "CHAOS_SEED={seed} CHAOS_FAILOVERS={wanted}");

    let plans = plan::deal(seed, wanted);
    let worlds = plans.len();
    let threads = plans.into_iter().map(|plan| {
        let thread = thread::spawn(|| play(plan));
        thread::sleep(STAGGER);
        thread
    });
    let threads: Vec<_> = threads.collect();
    let reports: Vec<_> = threads.into_iter().flat_map(JoinHandle::join).collect();

    let _ = writeln!(stderr(), "{}", report::table(&reports));
    assert_eq!(reports.len(), worlds, "a world's harness panicked");
    let violations = reports.iter().flat_map(|it| &it.violations).count();
    assert_eq!(violations, 0, "with CHAOS_SEED={seed}");
    let failovers: u64 = reports.iter().map(|it| it.tally.failovers()).sum();
    assert!(failovers >= wanted, "only {failovers} fail-overs");
}

#[tokio::main(flavor = "current_thread")]
async fn play(mut plan: Plan) -> Report {
    let world = World::start(plan::NODES, PATIENCE).await;
    world.cluster.driver.on_unpublish([plan.unpublish]);
    let mut replicas = Replicas::start(&world.cluster, plan.mode).await;
    world.deploy(plan::VOLUMES).await;

    let scenario = async {
        let lanes = plan.lanes.iter().map(async |episodes| {
            for episode in episodes {
                faults::inflict(&world, episode).await;
            }
        });
        let havoc = replicas.kill_at_random_during(&world, &mut plan.kills, join_all(lanes));
        havoc.await;
        world.settle().await;
    };
    world.watched(scenario).await;
    replicas.copy_history_to(&world);
    let report = world.report(format!("{:?}", plan.mode));
    report.print_violations();
    report
}

fn setting(name: &str) -> Option<u64> {
    let value = env::var(name).ok()?.parse();
    Some(value.unwrap_or_else(|error| panic!("{name} must be a number: {error}")))
}
