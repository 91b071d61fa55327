//! `cargo demo`: plays the story against the real binary and prints what was recorded.

use std::{
    process::ExitCode,
    time::{Duration, Instant},
};

use testbed::{
    Bed, Code,
    client::{Attacher, Attempt, DEFAULT_DEADLINE, EBS_DEADLINE},
    driver::{self, Method, Outcome, Unpublish},
    ec2::{self, Detach, InstanceId, Mutation, VolumeId},
};

/// How often the attacher tries a call that is expected to keep failing.
const TRIES: usize = 3;

#[derive(Clone, Copy, PartialEq)]
enum Play {
    WithoutSidecar,
    Cured(Detach, Duration),
    LiveHolder,
}

struct Cast {
    volume: VolumeId,
    old: InstanceId,
    new: InstanceId,
}

impl Cast {
    fn new() -> Self {
        Self {
            volume: "vol-0000da7a".parse().expect("a valid ID"),
            old: "i-0000000a".parse().expect("a valid ID"),
            new: "i-0000000b".parse().expect("a valid ID"),
        }
    }
}

/// What one play left behind.
struct Record {
    play: Play,
    timeline: Vec<(Duration, &'static str, String)>,
    took: Duration,
    holders: Vec<InstanceId>,
    succeeded: bool,
    sidecar_sent: Vec<Mutation>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let cast = Cast::new();
    let Cast { volume, old, new } = cast;
    println!("A pod moves from node {old} to node {new}, and its volume {volume} must follow.");
    println!("The sidecar is the real binary; EC2, the driver and the attacher are simulated.");
    println!("All plays run at once, for about 15 seconds.");

    let plays = [
        Play::WithoutSidecar,
        Play::Cured(Detach::Works, DEFAULT_DEADLINE),
        Play::Cured(Detach::Works, EBS_DEADLINE),
        Play::Cured(Detach::NeedsForce, DEFAULT_DEADLINE),
        Play::Cured(Detach::NeedsForce, EBS_DEADLINE),
        Play::LiveHolder,
    ];
    let records = futures::future::join_all(plays.map(|play| perform(play, &cast))).await;

    for record in &records {
        record.print_timeline();
    }
    println!("\nTime until the volume was attached to the new node");
    for record in &records {
        record.print_time();
    }

    let wrong: Vec<_> = records
        .iter()
        .filter(|record| !record.is_right(&cast))
        .collect();
    for record in &wrong {
        eprintln!(
            "wrong outcome: {} Holders: {:?}. The sidecar sent: {:?}.",
            record.play.title(),
            record.holders,
            record.sidecar_sent
        );
    }
    if wrong.is_empty() {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

async fn perform(play: Play, &Cast { volume, old, new }: &Cast) -> Record {
    let bed = Bed::start(env!("CARGO_BIN_EXE_csi-unstick")).await;
    bed.driver
        .on_unpublish([Unpublish::FailWhenGone(Code::NotFound)]);
    bed.ec2.launch_as(new);
    bed.ec2
        .attach(bed.ec2.create_volume_as(volume), bed.ec2.launch_as(old));
    if play != Play::LiveHolder {
        bed.ec2.vanish(old);
    }
    let sidecar = match play {
        Play::WithoutSidecar => None,
        _ => Some(bed.sidecar().await),
    };
    let client = sidecar
        .as_ref()
        .map_or_else(|| bed.direct_client(), |sidecar| sidecar.client());

    let started = Instant::now();
    let attacher;
    let result = match play {
        Play::WithoutSidecar => {
            attacher = Attacher::new(client).giving_up_after(TRIES);
            let detach = attacher.detach(volume, old).await;
            detach.or(attacher.attach(volume, new).await)
        }
        Play::Cured(detach, deadline) => {
            bed.ec2.set_detach(volume, detach);
            attacher = Attacher::new(client.with_deadline(deadline));
            attacher.move_volume(volume, old, new).await
        }
        Play::LiveHolder => {
            attacher = Attacher::new(client).giving_up_after(1);
            attacher.attach(volume, new).await
        }
    };
    let took = started.elapsed();

    let mut events: Vec<_> = attacher.attempts().iter().map(attacher_event).collect();
    events.extend(bed.ec2.calls().iter().filter_map(cloud_event));
    if sidecar.is_some() {
        events.extend(bed.driver.calls().iter().filter_map(driver_event));
    }
    events.sort_by_key(|&(at, ..)| at);
    Record {
        play,
        timeline: events
            .into_iter()
            .map(|(at, who, what)| (at - started, who, what))
            .collect(),
        took,
        holders: bed.ec2.holders(volume),
        succeeded: result.is_ok(),
        sidecar_sent: bed.ec2.sidecar_mutations(),
    }
}

type Event = (Instant, &'static str, String);

fn attacher_event(attempt: &Attempt) -> Event {
    let answer = match &attempt.result {
        Ok(()) => "OK".to_owned(),
        Err(status) => format!(
            "{:?}: {}",
            status.code(),
            status
                .message()
                .replace("; ", ";\n")
                .replace(": VolumeInUse", ":\nVolumeInUse")
        ),
    };
    (
        attempt.finished,
        "attacher",
        format!("{:?} returns {answer}", attempt.method),
    )
}

/// Only the failures, which the sidecar may hide from the attacher.
fn driver_event(call: &driver::Call) -> Option<Event> {
    match (call.method, call.outcome) {
        (Method::Unpublish, Outcome::Answered(code)) if code != Code::Ok => {
            Some((call.at, "driver", format!("fails Unpublish with {code:?}")))
        }
        _ => None,
    }
}

/// Only the changes that the cloud accepted.
fn cloud_event(call: &ec2::Call) -> Option<Event> {
    let what = match call.mutation().filter(|_| call.outcome == Some(Ok(())))? {
        Mutation::Attach(_, instance) => format!("attaches the volume to {instance}"),
        Mutation::Detach(_, instance) => format!("asks EC2 to detach the volume from {instance}"),
        Mutation::ForceDetach(_, instance) => format!("forces the detach from {instance}"),
        Mutation::Other(params) => format!("sends {params:?}"),
    };
    Some((
        call.at,
        if call.caller.is_driver() {
            "driver"
        } else {
            "csi-unstick"
        },
        what,
    ))
}

impl Play {
    fn title(self) -> &'static str {
        match self {
            Self::WithoutSidecar => {
                "Without csi-unstick: the old machine is gone, but EC2 says it still holds the volume."
            }
            Self::Cured(Detach::Works, _) => "With csi-unstick: the same failure.",
            Self::Cured(..) => "With csi-unstick: the same, and the plain detach sticks.",
            Self::LiveHolder => {
                "With csi-unstick: the old machine is still running, so it refuses."
            }
        }
    }
}

impl Record {
    fn print_timeline(&self) {
        // The longer deadline tells the same story, so only its time is shown.
        if matches!(self.play, Play::Cured(_, EBS_DEADLINE)) {
            return;
        }
        println!("\n{}", self.play.title());
        for (at, who, what) in &self.timeline {
            let what = what.replace('\n', &format!("\n{:24}", ""));
            println!("{:7.1} s  {who:<11}  {what}", at.as_secs_f64());
        }
        println!(
            "  The volume is on {:?}. Changes by csi-unstick: {}.",
            self.holders,
            self.sidecar_sent.len()
        );
    }

    fn print_time(&self) {
        if let Play::Cured(detach, deadline) = self.play {
            let kind = if detach == Detach::Works {
                "plain detach"
            } else {
                "forced detach"
            };
            let time = if self.succeeded {
                format!("{:.1} s", self.took.as_secs_f64())
            } else {
                "never".to_owned()
            };
            println!(
                "  {kind:<13}  attacher deadline {:>3} s  {time:>7}",
                deadline.as_secs()
            );
        }
    }

    fn is_right(&self, &Cast { volume, old, new }: &Cast) -> bool {
        let (plain, forced) = (
            Mutation::Detach(volume, old),
            Mutation::ForceDetach(volume, old),
        );
        let (holder, sent) = match self.play {
            Play::WithoutSidecar | Play::LiveHolder => (old, vec![]),
            Play::Cured(Detach::Works, _) => (new, vec![plain]),
            Play::Cured(..) => (new, vec![plain, forced]),
        };
        self.holders == [holder] && self.succeeded == (holder == new) && self.sidecar_sent == sent
    }
}
