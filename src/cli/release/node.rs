//! One node's part in a `release`.

use super::args::Args;
use super::conclusion::Adviser;
use super::plan::{Details, Planned};
use super::platforms::Platforms;
use crate::cli::transcript::{Conclusion, Report, Track, Transcript};
use crate::repair::{Arrivals, CommandEnd, News, ReleaseCommand};
use crate::runtime::before;
use crate::safety::{HeldBack, NodeName, Reason};

const WATCHING: &str = "whether the kubelet still sends heartbeats";

pub struct Node<'a> {
    pub name: &'a NodeName,
    args: &'a Args,
    transcript: &'a Transcript,
    track: Track<'a>,
    details: Details,
    /// The plan, until there is a conclusion.
    pub state: Result<Planned<'a>, Conclusion>,
}

impl<'a> Node<'a> {
    /// Watches the node until it is clear what to propose. `is_alone`: whether it is the only one.
    pub async fn plan(
        (name, is_alone): (&'a NodeName, bool),
        args: &'a Args,
        platforms: &'a Platforms,
        transcript: &'a Transcript,
    ) -> Self {
        let (track, adviser) = (
            transcript.track((!is_alone).then_some(name)),
            Adviser::new(args, name),
        );
        let show = |_: News| {
            track.remind_of(format!("watching {WATCHING}"));
            if is_alone {
                transcript.line("Watching", WATCHING);
            }
        };
        let state = async {
            let releases = platforms.of(name).map_err(|it| adviser.no_platform(it))?;
            let mut release = ReleaseCommand::new(releases, name, args.fence_local_disks, show);
            let planned = release.plan(args.stop, transcript.deadline()).await;
            let (evidence, plan) = planned.map_err(|end| adviser.unplanned(end, releases))?;
            let repair = &releases.repair;
            Ok(Planned {
                held_back: HeldBack::of(&evidence, &repair.policy, repair.now()),
                is_braked: false,
                releases,
                evidence,
                plan,
            })
        };
        let state = state.await;
        track.stop_waiting();
        Self {
            name,
            args,
            transcript,
            track,
            details: Details::new(name),
            state,
        }
    }

    pub fn show_plan(&mut self) {
        if let Ok(planned) = &self.state {
            planned.show(self.name, self.transcript, &mut self.details);
        }
    }

    /// Leaves the node out of the release.
    pub fn refuse(&mut self, why: &Reason) {
        self.state = Err(Adviser::new(self.args, self.name).stopped(why));
    }

    /// Carries out the plan, if there is one. `instead`: the conclusion if no plan is to be carried out.
    pub async fn finish(
        mut self,
        instead: Option<&Conclusion>,
        arrivals: &Arrivals<'_>,
    ) -> Report<Details> {
        let (args, track) = (self.args, &self.track);
        let planned = match (self.state, instead) {
            (Err(conclusion), _) => return track.report(self.details, conclusion),
            (Ok(_), Some(conclusion)) => return track.report(self.details, conclusion.clone()),
            (Ok(planned), None) => planned,
        };
        let (show, deadline) = (|news: News| track.show(news), self.transcript.deadline());
        let mut release =
            ReleaseCommand::new(planned.releases, self.name, args.fence_local_disks, show);
        if planned.is_braked || args.ignore_brake {
            release.ignore_brake();
        }
        let end = match release
            .run(&planned.evidence, &planned.plan, deadline)
            .await
        {
            CommandEnd::Done(Reason::Released) => {
                let followed = follow(&planned, arrivals, track, &mut self.details);
                (before(Some(deadline), followed).await)
                    .unwrap_or(CommandEnd::TimedOut(Reason::Released))
            }
            end => end,
        };
        let conclusion =
            Adviser::new(args, self.name).carried_out(end, &planned, track.has_done("taint"));
        track.end(&conclusion);
        track.report(self.details, conclusion)
    }
}

/// Shows where each volume that a pod used has gone.
async fn follow(
    planned: &Planned<'_>,
    arrivals: &Arrivals<'_>,
    track: &Track<'_>,
    details: &mut Details,
) -> CommandEnd {
    let (evidence, done) = (&planned.evidence, Reason::Released);
    let mut awaited =
        Vec::from_iter((planned.held_back.others(evidence)).filter_map(|it| it.pv.as_deref()));
    awaited.retain(|pv| evidence.pods.iter().any(|it| it.uses(pv)));
    if awaited.is_empty() {
        return CommandEnd::Done(done);
    }
    track.timed(format!("{done}; waiting for them to be attached again"));
    match evidence.node_info {
        Some(_) => track.remind_of("the pods' replacements have yet to be scheduled, and their volumes attached"),
        None => track.waiting(
            "the Node is deleted, so Kubernetes notices that the volumes are free only at a check that it makes once a minute",
        ),
    }
    let followed = arrivals.follow(awaited, |pv, node| {
        match node {
            Some(node) => track.timed(format!("pv/{pv} is attached to {node}")),
            None => track.timed(format!("no pod wants pv/{pv} any more")),
        }
        details.volumes.insert(pv.clone(), node.cloned());
    });
    (followed.await).map_or_else(CommandEnd::from, |()| CommandEnd::Done(done))
}
