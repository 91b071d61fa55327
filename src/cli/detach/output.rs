//! What `detach` prints, for a person or a script.

use std::fmt::Display;
use std::time::Instant;

use serde::Serialize;

use crate::cli::Failure;
use crate::cli::person::{OutputFlag, warn};
use crate::safety::{AttachState, Change, InstanceId, Machine, Reason, Volume, VolumeId};

pub enum Ending {
    Detached(Reason),
    NothingToDo(Reason),
    DryRun(Reason),
    Refused(Reason),
    Failed(Reason),
    TimedOut(Reason),
    NoEvidenceInTime,
    NotFound,
    Declined,
}

impl Ending {
    pub fn stopped_by(reason: Reason) -> Self {
        match reason.is_fault() {
            true => Self::Failed(reason),
            false => Self::Refused(reason),
        }
    }
}

/// The JSON output. Fields may be added, but never renamed or removed.
#[derive(Serialize)]
struct Report {
    volume: VolumeId,
    /// As they were before we acted.
    attachments: Vec<Held>,
    instance: Option<Machine>,
    actions: Vec<&'static str>,
    result: &'static str,
    reason: &'static str,
    message: String,
}

#[derive(Serialize)]
struct Held {
    instance: Option<InstanceId>,
    state: AttachState,
}

pub struct Output {
    format: OutputFlag,
    report: Report,
    acting_since: Option<Instant>,
}

impl Output {
    pub fn new(format: OutputFlag, volume: VolumeId) -> Self {
        let report = Report {
            volume,
            attachments: Vec::new(),
            instance: None,
            actions: Vec::new(),
            result: "",
            reason: "",
            message: String::new(),
        };
        Self {
            format,
            report,
            acting_since: None,
        }
    }

    pub fn evidence(&mut self, volume: Option<&Volume>, machine: Option<&Machine>) {
        if let Some(volume) = volume {
            self.line("Volume", volume);
            let held = volume.attachments.iter().map(|it| Held {
                instance: it.instance.clone(),
                state: it.state,
            });
            self.report.attachments = held.collect();
        }
        if let Some(machine) = machine {
            self.line("Machine", machine);
        }
        self.report.instance = machine.cloned();
    }

    pub fn plan(&self, plan: &str, holder_is_live: bool) {
        self.line("Plan", plan);
        if holder_is_live {
            warn(
                "this machine may be writing to the volume. Detaching it is like cutting its \
                 power: what it has not flushed is lost, and the file system will need a check. \
                 Stopping the machine first is safer.",
            );
        }
    }

    pub fn changed(&mut self, change: &Change) {
        self.report.actions.push(change.code());
        match change.pod() {
            Some(pod) => self.timed(format!("deleted the pod {pod}")),
            None => self.timed("deleted the VolumeAttachment"),
        }
    }

    pub fn progress(&mut self, reason: &Reason) {
        if matches!(reason, Reason::Permitted { .. } | Reason::DropFinalizer) {
            self.report.actions.push(reason.code());
        }
        self.timed(reason);
    }

    fn timed(&mut self, text: impl Display) {
        let elapsed = self.acting_since.get_or_insert_with(Instant::now).elapsed();
        self.line(&format!("{:5.1}s", elapsed.as_secs_f64()), text);
    }

    pub fn conclude(mut self, ending: Ending) -> Result<(), Failure> {
        let volume = &self.report.volume;
        let (result, reason, message) = match &ending {
            Ending::Detached(reason) => ("detached", reason.code(), format!("detached: {reason}")),
            Ending::NothingToDo(reason) => (
                "nothing_to_do",
                reason.code(),
                format!("nothing to do: {reason}"),
            ),
            Ending::DryRun(reason) => (
                "dry_run",
                reason.code(),
                "dry run: nothing was changed".to_owned(),
            ),
            Ending::Refused(reason @ Reason::HolderMayWrite(_)) => (
                "refused",
                reason.code(),
                format!("{reason}; stop it first, or see --force"),
            ),
            Ending::Refused(reason) => ("refused", reason.code(), reason.to_string()),
            Ending::Failed(reason) => ("failed", reason.code(), reason.to_string()),
            Ending::TimedOut(reason) => (
                "timed_out",
                reason.code(),
                format!("timed out, though the detach may still finish: {reason}"),
            ),
            Ending::NoEvidenceInTime => (
                "timed_out",
                Reason::Reading.code(),
                "timed out reading the cloud, so nothing was changed".to_owned(),
            ),
            Ending::NotFound => (
                "failed",
                "volume_not_found",
                format!("{volume} was not found: check the ID, the account and the region"),
            ),
            Ending::Declined => (
                "failed",
                "declined",
                "not confirmed, so nothing was changed".to_owned(),
            ),
        };
        (self.report.result, self.report.reason) = (result, reason);
        self.report.message.clone_from(&message);
        self.format.json(&self.report)?;
        match ending {
            Ending::Detached(_) | Ending::NothingToDo(_) | Ending::DryRun(_) => {
                self.line("Result", message);
                Ok(())
            }
            Ending::Refused(_) => Err(Failure::Refused(message)),
            _ => Err(Failure::Failed(message)),
        }
    }

    fn line(&self, label: &str, text: impl Display) {
        self.format.say(format!("{label:<9}{text}"));
    }
}
