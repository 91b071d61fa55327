//! How long a StatefulSet's volume takes to reach another node, for each way in which a machine fails.
//!
//! `FAILOVER_ONLY` keeps the cases whose names contain one of its words, which commas separate.
//! A name has the form `KernelHang/Quick/Sidecar`.

mod failure;
mod floor;
mod run;

use std::{collections::BTreeMap, env, sync::Arc, thread, time::Duration};

use testbed::cluster::{ControlPlane, Mode};

use crate::figures::Spread;
use failure::{Failure, Speed};
use run::{RUNS, Sample, WATCHED_FOR};

/// Between the starts of two runs. Any quicker, and their set-ups would slow each other on two cores.
const STAGGER: Duration = Duration::from_millis(2700);

/// Who frees the volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Actor {
    Kubernetes,
    Floor,
    Sidecar,
    Standalone,
}

impl Actor {
    const ALL: [Self; 4] = [
        Self::Kubernetes,
        Self::Floor,
        Self::Sidecar,
        Self::Standalone,
    ];

    fn mode(self) -> Option<Mode> {
        match self {
            Self::Kubernetes | Self::Floor => None,
            Self::Sidecar => Some(Mode::Sidecar),
            Self::Standalone => Some(Mode::Standalone),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Case {
    failure: Failure,
    speed: Speed,
    actor: Actor,
}

impl Case {
    fn name(self) -> String {
        format!("{:?}/{:?}/{:?}", self.failure, self.speed, self.actor)
    }
}

/// For each case, what each run measured. `None` is a volume that never arrived.
type Results = BTreeMap<Case, Vec<Option<Sample>>>;

pub fn run() {
    let (alone, helped): (Vec<_>, Vec<_>) = cases()
        .into_iter()
        .partition(|it| it.actor == Actor::Kubernetes);
    // Kubernetes alone mostly waits. It goes first, on a control plane of its own, so that its many
    // idle nodes take no time from the controllers that we measure.
    let mut results = Results::new();
    for cases in [alone, helped] {
        for (case, run) in start(&cases) {
            let sample = run.join().expect("the run is set up");
            results.entry(case).or_default().push(sample);
        }
    }
    print(&results);
}

fn cases() -> Vec<Case> {
    let words = env::var("FAILOVER_ONLY").unwrap_or_default();
    let mut cases = Vec::new();
    for failure in Failure::ALL {
        for speed in [Speed::Quick, Speed::Slow] {
            cases.extend(Actor::ALL.map(|actor| Case {
                failure,
                speed,
                actor,
            }));
        }
    }
    cases.retain(|it| it.failure.applies_to(it.speed, it.actor));
    cases.retain(|case| words.split(',').any(|it| case.name().contains(it)));
    // The longest first, so that the others run while those wait.
    cases.sort_by_key(|it| !matches!(it.failure, Failure::Partition | Failure::RebootInMidDetach));
    cases
}

/// The cases take turns, so that all meet the same load.
fn start(cases: &[Case]) -> Vec<(Case, thread::JoinHandle<Option<Sample>>)> {
    let (mut runs, mut plane) = (Vec::new(), None);
    for number in 0..RUNS {
        for &case in cases {
            let plane = Arc::clone(plane.get_or_insert_with(start_plane));
            runs.push((
                case,
                thread::spawn(move || run::measure(plane, case, number)),
            ));
            thread::sleep(STAGGER);
        }
    }
    runs
}

#[tokio::main(flavor = "current_thread")]
async fn start_plane() -> Arc<ControlPlane> {
    ControlPlane::start().await
}

fn print(results: &Results) {
    println!(
        "Seconds from the fault, as median / worst of {RUNS}. Never means not in {WATCHED_FOR:?}.\n"
    );
    println!(
        "| Failure | Cloud | Kubernetes alone | Floor | Sidecar | Standalone | Sidecar adds | Standalone adds |"
    );
    println!("|---|---|---|---|---|---|---|---|");
    let mut rows = Vec::from_iter(results.keys().map(|it| (it.failure, it.speed)));
    rows.dedup();
    for (failure, speed) in rows {
        let times = |actor| {
            let samples = results
                .get(&Case {
                    failure,
                    speed,
                    actor,
                })
                .into_iter()
                .flatten();
            Vec::from_iter(samples.map(|it| it.map_or(f64::INFINITY, |it| it.from_fault)))
        };
        // Runs of the same number fail at the same point between two heartbeats.
        let added = |actor| {
            let pairs = times(actor).into_iter().zip(times(Actor::Floor));
            cell(pairs.map(|(ours, floor)| ours - floor))
        };
        let cells = Actor::ALL.map(|it| cell(times(it))).join(" | ");
        let (sidecar, standalone) = (added(Actor::Sidecar), added(Actor::Standalone));
        println!("| {failure:?} | {speed:?} | {cells} | {sidecar} | {standalone} |");
    }
    println!();
    for (case, samples) in results.iter().filter(|it| it.0.actor.mode().is_some()) {
        let Case {
            failure,
            speed,
            actor,
        } = case;
        let samples = || samples.iter().flatten();
        if (*failure, *speed) == (Failure::KernelHang, Speed::Quick) {
            let times = cell(samples().map(|it| it.from_heartbeat));
            println!("{failure:?}, {speed:?}, {actor:?}: {times} from the last heartbeat");
        }
        let lost = samples().filter(|it| it.lost_the_race).count();
        if lost > 0 && *failure != Failure::NodeDeleted {
            println!(
                "{failure:?}, {speed:?}, {actor:?}: the Node was deleted first in {lost} runs"
            );
        }
    }
}

fn cell(seconds: impl IntoIterator<Item = f64>) -> String {
    let show = |it: f64| match it.is_finite() {
        true => format!("{it:.1}"),
        false => "never".to_owned(),
    };
    match Spread::of(seconds) {
        None => String::new(),
        Some(it) if it.best.is_infinite() => show(it.best),
        Some(it) => format!("{} / {}", show(it.median), show(it.worst)),
    }
}
