//! How long a StatefulSet's volume takes to reach another node after its machine dies.

use std::{
    fmt,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use k8s_openapi::api::core::v1::Node;
use testbed::{
    client::DEFAULT_DEADLINE,
    cluster::{Cluster, ControlPlane, JsonApi, Machine, Mode, Workload, is_attached, until},
    ec2::{Fault, InstanceState},
    sidecar::Sidecar,
};
use tokio::time::{sleep, sleep_until, timeout};

use crate::{figures::Spread, measured_binary};

const RUNS: u32 = 10;
const WATCHED_FOR: Duration = Duration::from_secs(540);
const HEARTBEAT_PERIOD: Duration = Duration::from_secs(10);

/// Spreads the runs of a case evenly over the minute in which the controller manager checks its
/// attachments once.
const PHASE_STEP: Duration = Duration::from_secs(60 / RUNS as u64);

/// Long enough that overlapping runs do not slow each other on two cores.
const ROUND: Duration = Duration::from_secs(60).saturating_add(PHASE_STEP);

// The slow cloud.
const CALL: Duration = Duration::from_millis(200);
const SHUTDOWN: Duration = Duration::from_secs(30);
const DETACH: Duration = Duration::from_secs(5);
const ATTACH: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Setting {
    InstantCloud,
    SlowCloud,
    /// The cloud is instant, and a standby replica has to take over.
    LeaderDies,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Death {
    /// The machine is stopped.
    NodeStays,
    /// The machine is terminated, and its Node deleted at that moment.
    NodeDeleted,
}

#[derive(Clone, Copy, PartialEq)]
struct Case {
    setting: Setting,
    death: Death,
    /// `None` for Kubernetes alone.
    mode: Option<Mode>,
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}, {:?}, ", self.setting, self.death)?;
        match self.mode {
            Some(mode) => write!(f, "{mode:?}"),
            None => write!(f, "without csi-unstick"),
        }
    }
}

/// Seconds until the VolumeAttachment on the new node was attached.
#[derive(Clone, Copy)]
struct Sample {
    from_heartbeat: f64,
    from_death: f64,
}

pub fn with_us() {
    use Setting::{InstantCloud, LeaderDies, SlowCloud};
    let modes = [Some(Mode::Sidecar), Some(Mode::Standalone)];
    run(
        &cases(&[InstantCloud, SlowCloud, LeaderDies], &modes),
        ROUND,
    );
}

/// These runs mostly wait, so they can all overlap.
pub fn without_us() {
    run(&cases(&[Setting::InstantCloud], &[None]), PHASE_STEP);
}

/// Starts one run of every case in each `round`.
fn run(cases: &[Case], round: Duration) {
    let plane = start_plane();
    let mut runs = Vec::new();
    for number in 0..RUNS {
        for &case in cases {
            let plane = Arc::clone(&plane);
            runs.push((case, thread::spawn(move || measure(plane, case, number))));
            thread::sleep(round.div_f64(cases.len() as f64));
        }
    }
    let results: Vec<_> = (runs.into_iter())
        .map(|(case, run)| (case, run.join().expect("the run is set up")))
        .collect();
    for &case in cases {
        let of_case = results.iter().filter(|(it, _)| *it == case);
        print_case(case, &of_case.filter_map(|it| it.1).collect::<Vec<_>>());
    }
}

fn cases(settings: &[Setting], modes: &[Option<Mode>]) -> Vec<Case> {
    let mut cases = Vec::new();
    for &setting in settings {
        for death in [Death::NodeStays, Death::NodeDeleted] {
            cases.extend(modes.iter().map(|&mode| Case {
                setting,
                death,
                mode,
            }));
        }
    }
    cases
}

fn print_case(case: Case, samples: &[Sample]) {
    let count = samples.len();
    println!("{case}: {count} of {RUNS} attached within {WATCHED_FOR:?}");
    let from_heartbeat = Spread::of(samples.iter().map(|it| it.from_heartbeat));
    let from_death = Spread::of(samples.iter().map(|it| it.from_death));
    if let Some((from_heartbeat, from_death)) = from_heartbeat.zip(from_death) {
        println!("    seconds from the last heartbeat: {from_heartbeat}");
        println!("    seconds from the death:          {from_death}");
    }
}

#[tokio::main(flavor = "current_thread")]
async fn start_plane() -> Arc<ControlPlane> {
    ControlPlane::start().await
}

/// `None` if the volume never arrived.
#[tokio::main(flavor = "current_thread")]
async fn measure(plane: Arc<ControlPlane>, case: Case, number: u32) -> Option<Sample> {
    let cluster = Cluster::start(plane, measured_binary()).await;
    let (old, new) = tokio::join!(cluster.add_node("old"), cluster.add_node("new"));
    let mut replicas = install(&cluster, case).await;
    let db = cluster.deploy("db", &old).await;
    if case.setting == Setting::SlowCloud {
        cluster.ec2.inject(Fault::delay(CALL).including_driver());
        cluster.ec2.configure(|cloud| {
            (cloud.detach_latency, cloud.attach_latency) = (DETACH, ATTACH);
        });
    }

    // The runs of a case die at evenly spread points between two heartbeats.
    let earlier = old.last_heartbeat();
    until("a heartbeat", || old.last_heartbeat() != earlier).await;
    let phase = HEARTBEAT_PERIOD * (2 * number + 1) / (2 * RUNS);
    sleep_until((old.last_heartbeat().expect("a heartbeat") + phase).into()).await;
    let died = Instant::now();
    if case.setting == Setting::LeaderDies {
        assert!(leads(&replicas[0]), "the first replica still leads");
        replicas[0].kill();
    }
    let (arrived, ()) = tokio::join!(
        timeout(WATCHED_FOR, arrival(&cluster, &db, &new)),
        die(&cluster, &old, case)
    );

    let heartbeat = old.last_heartbeat().expect("a heartbeat");
    let sample = arrived.ok().map(|at| Sample {
        from_heartbeat: (at - heartbeat).as_secs_f64(),
        from_death: (at - died).as_secs_f64(),
    });
    match sample {
        Some(it) => eprintln!("{case}, run {number}: {:.1} s", it.from_heartbeat),
        None => eprintln!("{case}, run {number}: never"),
    }
    sample
}

/// Returns the replicas, the leader first. The attacher is beside the last, and so survives.
async fn install(cluster: &Cluster, case: Case) -> Vec<Sidecar> {
    let Some(mode) = case.mode else {
        return Vec::new();
    };
    let mut replicas = vec![cluster.replica(mode, &[]).await];
    until("the replica leads", || leads(&replicas[0])).await;
    if case.setting == Setting::LeaderDies {
        replicas.push(cluster.replica(mode, &[]).await);
    }
    if let (Mode::Sidecar, Some(last)) = (mode, replicas.last()) {
        cluster.restart_attacher(&last.socket(), DEFAULT_DEADLINE);
    }
    replicas
}

fn leads(replica: &Sidecar) -> bool {
    replica.logged("leading").len() > replica.logged("no longer leading").len()
}

async fn die(cluster: &Cluster, machine: &Machine, case: Case) {
    let (ec2, instance) = (&cluster.ec2, machine.instance);
    if case.setting == Setting::SlowCloud {
        let on_the_way = match case.death {
            Death::NodeStays => InstanceState::Stopping,
            Death::NodeDeleted => InstanceState::ShuttingDown,
        };
        ec2.set_state(instance, on_the_way);
        sleep(SHUTDOWN).await;
    }
    match case.death {
        Death::NodeStays => ec2.set_state(instance, InstanceState::Stopped),
        Death::NodeDeleted => {
            ec2.terminate(instance);
            let nodes = cluster.api::<Node>();
            nodes.remove(&machine.name).await.expect("a deleted Node");
        }
    }
}

async fn arrival(cluster: &Cluster, db: &Workload, at: &Machine) -> Instant {
    let mut changes = cluster.changes();
    while !(cluster.attachment(db, at)).is_some_and(|it| is_attached(&it)) {
        changes.changed().await.expect("the cluster is alive");
    }
    assert_eq!(cluster.ec2.holders(db.volume), [at.instance]);
    Instant::now()
}
