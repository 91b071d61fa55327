//! What `release` prints, for a person or a script.

use std::collections::BTreeMap;

use serde::Serialize;

use super::Command;
use crate::cli::person::warn;
use crate::cli::{Failure, program};
use crate::recover::{Phase, Status};
use crate::safety::{
    ClusterFault, InstanceId, NodeEvidence, NodeName, PvName, Reason, Span, printable,
};

/// Fields may be added, but never renamed or removed.
#[derive(Default, Serialize)]
pub(super) struct Report {
    pub node: String,
    pub actions: Vec<&'static str>,
    /// Each volume that was on the node, and the node that it is on now.
    pub volumes: BTreeMap<PvName, Option<NodeName>>,
    pub result: &'static str,
    pub reason: &'static str,
    pub message: String,
}

pub(super) enum Ending {
    Released,
    Untainted,
    NothingToDo,
    DryRun,
    Declined,
    TimedOut,
    Stopped(Reason),
    Misused(Failure),
}

impl From<ClusterFault> for Ending {
    fn from(fault: ClusterFault) -> Self {
        Self::Stopped(Reason::ClusterUnreadable(fault))
    }
}

impl Command {
    pub(super) fn show_plan(
        &mut self,
        evidence: &NodeEvidence,
        reason: &Reason,
        stop: Option<&InstanceId>,
    ) {
        self.line(
            "Node",
            format!(
                "{}: {}",
                self.args.node,
                evidence.summary(self.runtime.now())
            ),
        );
        if *reason == Reason::Untaint {
            return self.line("Plan", reason);
        }
        for pv in evidence.held.iter().filter_map(|it| it.pv.as_ref()) {
            let claim = pv.claim.as_ref().map_or_else(String::new, |it| {
                format!(", claim {}", printable(&it.0.to_string()))
            });
            self.line("Volume", format!("{}{claim}", pv.volume));
            self.report.volumes.insert(pv.name.clone(), None);
        }
        for pod in evidence.pods_with_our_volumes() {
            let fate = if pod.may_be_deleted() {
                "will be deleted"
            } else {
                "is left for you to delete"
            };
            self.line("Pod", format!("{pod} {fate}"));
        }
        let is_dying =
            stop.is_some() || matches!(reason, Reason::StillDying { .. } | Reason::StuckDying(_));
        let grace = Span(self.args.policy.policy().grace());
        let steps = [
            stop.map(|it| format!("stop {it}")),
            is_dying.then(|| format!("wait until it is off; if that takes over {grace}, detach its volumes, by force if the cloud has one")),
            Some(match evidence.node_info {
                Some(_) => "taint the node out of service, and delete the pods".to_owned(),
                None => "delete the pods and their VolumeAttachments".to_owned(),
            }),
            Some("finish any detach that sticks, by force if the cloud has one, and follow the volumes".to_owned()),
        ];
        for (step, label) in steps.into_iter().flatten().zip(["Plan", "", "", ""]) {
            self.line(label, step);
        }
        if stop.is_some() {
            warn(
                "stopping the machine cuts its power: every pod on it ends, and what it has not flushed is lost",
            );
        }
    }

    pub(super) fn progress(&mut self, Status { phase, reason, .. }: &Status) {
        if matches!(reason, Reason::Reading | Reason::Released) || reason.code() == self.last.code()
        {
            return;
        }
        self.report
            .actions
            .extend((*phase == Phase::Acting).then_some(reason.code()));
        self.timed(reason);
        self.last = reason.clone();
    }

    /// Each kind once, since every look at every volume brings the same again.
    pub(super) fn volume_progress(&mut self, status: &Status) {
        if status.phase != Phase::Done && self.shown.insert(status.reason.code()) {
            self.progress(status);
        }
    }

    pub(super) fn timed(&self, text: impl std::fmt::Display) {
        self.line(
            &format!("{:5.1}s", self.began.elapsed().as_secs_f64()),
            text,
        );
    }

    pub(super) fn line(&self, label: &str, text: impl std::fmt::Display) {
        self.args.output.say(format!("{label:<9}{text}"));
    }

    pub(super) fn conclude(mut self, ending: Ending) -> Result<(), Failure> {
        let (node, program) = (&self.args.node, program());
        let failed: Option<fn(String) -> Failure> = Some(Failure::Failed);
        let (result, reason, message, failure) = match ending {
            Ending::Misused(failure) => return Err(failure),
            Ending::Released if self.report.actions.contains(&"taint") => {
                let text = format!(
                    "released. Once the node is back, a controller removes its taint, and so does `{program} release node/{node}`"
                );
                ("released", "released", text, None)
            }
            Ending::Released => ("released", "released", "done".to_owned(), None),
            Ending::Untainted => ("untainted", "untaint", "the taint is gone".to_owned(), None),
            Ending::NothingToDo => (
                "nothing_to_do",
                "released",
                format!("nothing to do: no volume is on {node}"),
                None,
            ),
            Ending::DryRun => (
                "dry_run",
                "dry_run",
                "dry run: nothing was changed".to_owned(),
                None,
            ),
            Ending::Declined => {
                let text = match self.report.actions.is_empty() {
                    true => "not confirmed, so nothing was changed",
                    false => "not confirmed, so nothing more was changed",
                };
                ("failed", "declined", text.to_owned(), failed)
            }
            Ending::TimedOut => {
                let text = format!(
                    "timed out after {} ({}); see `{program} status`",
                    Span(self.args.timeout),
                    self.last
                );
                ("timed_out", self.last.code(), text, failed)
            }
            Ending::Stopped(reason) if reason.is_fault() => {
                ("failed", reason.code(), reason.to_string(), failed)
            }
            Ending::Stopped(reason) => {
                let text = match &reason {
                    Reason::NodeSilent(machine) => format!(
                        "the kubelet is silent, but {machine} and may still write; if it hangs, see --stop"
                    ),
                    other => other.to_string(),
                };
                (
                    "refused",
                    reason.code(),
                    text,
                    Some(Failure::Refused as fn(String) -> Failure),
                )
            }
        };
        (self.report.result, self.report.reason, self.report.message) =
            (result, reason, message.clone());
        self.args.output.json(&self.report)?;
        match failure {
            Some(failure) => Err(failure(message)),
            None => {
                self.line("Result", message);
                Ok(())
            }
        }
    }
}
