//! The wait itself, and what it says on the way.

use std::time::{Duration, Instant};

use serde::Serialize;

use super::Args;
use crate::admin::{AttachedVolume, NodeAttachments, VolumeState};
use crate::cli::person::warn;
use crate::cluster::Outcome;
use crate::runtime::{before, instant, sleep_until};
use crate::safety::{ClusterFault, NodeName, Span};

const INTERVAL: Duration = Duration::from_secs(1);

/// We rest this many times as long as a good look took, since in a large cluster a list is dear.
const REST: u32 = 3;

const REMIND_AFTER: Duration = Duration::from_secs(30);

const BLIND_SPOT: &str = "These credentials cannot list VolumeAttachments. A volume that had \
    already left the Node's status, and is not one of this host's EBS NVMe disks, cannot be seen \
    and may still be detaching.";

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
enum WaitResult {
    Detached,
    NotCordoned,
    NoSuchNode,
    TimedOut,
}

#[derive(Serialize)]
pub struct Report {
    node: NodeName,
    result: WaitResult,
    waited_seconds: u64,
    sees_all: bool,
    volumes: Vec<AttachedVolume>,
    /// Why the volumes are not known to be detached.
    pub error: Option<String>,
}

pub struct Wait<'a> {
    args: &'a Args,
    attachments: NodeAttachments,
    began: Instant,
    last_said: Instant,
    /// At the last look that worked.
    held: Vec<AttachedVolume>,
    /// Of the last look.
    fault: Option<ClusterFault>,
    /// Whether anything has shown that the node's name is right.
    node_is_known: bool,
    told_of_blind_spot: bool,
}

impl<'a> Wait<'a> {
    pub fn new(args: &'a Args, attachments: NodeAttachments) -> Self {
        Self {
            args,
            attachments,
            began: instant(),
            last_said: instant(),
            held: Vec::new(),
            fault: None,
            node_is_known: false,
            told_of_blind_spot: false,
        }
    }

    pub async fn run(mut self) -> Report {
        let (node, output) = (&self.args.node, self.args.output);
        let deadline = self.began + self.args.timeout;
        let result = before(Some(deadline), self.until_ended()).await;
        let result = result.unwrap_or(WaitResult::TimedOut);
        let mut error = None;
        match result {
            WaitResult::Detached if self.attachments.sees_all() => {
                output.say(format_args!("{node} has no volume left to detach"));
            }
            WaitResult::Detached => {
                output.say(format_args!(
                    "{node} has no volume left to detach that we can see"
                ));
            }
            WaitResult::NotCordoned => {
                output.say(format_args!("{node} is not cordoned: not waiting"))
            }
            WaitResult::NoSuchNode => error = Some(format!("there is no Node {node}")),
            WaitResult::TimedOut => {
                let (timeout, cause) = (Span(self.args.timeout), self.waiting_for());
                error = Some(format!("timed out after {timeout}: {cause}"));
            }
        }
        Report {
            node: node.clone(),
            result,
            waited_seconds: self.began.elapsed().as_secs(),
            sees_all: self.attachments.sees_all(),
            volumes: self.held,
            error,
        }
    }

    async fn until_ended(&mut self) -> WaitResult {
        loop {
            let began = instant();
            let mut rest = INTERVAL;
            match self.look().await {
                Ok(Some(ending)) => return ending,
                Ok(None) => {
                    self.fault = None;
                    rest = rest.max(began.elapsed() * REST);
                }
                Err(fault) if self.fault.as_ref() == Some(&fault) => {}
                Err(fault) => {
                    warn(format_args!("{fault}; retrying"));
                    self.fault = Some(fault);
                }
            }
            if self.last_said.elapsed() >= REMIND_AFTER {
                self.say(&format!("still waiting: {}", self.waiting_for()));
            }
            sleep_until(instant() + rest).await;
        }
    }

    async fn look(&mut self) -> Outcome<Option<WaitResult>> {
        let node = self.attachments.node().await?;
        // Only at the first sight of it: a detach that we have seen begin is waited for.
        let is_in_service = node.as_ref().is_some_and(|it| !it.cordoned);
        if self.args.only_if_cordoned && is_in_service && !self.node_is_known {
            return Ok(Some(WaitResult::NotCordoned));
        }
        let observation = self.attachments.look(node.as_ref()).await?;
        self.node_is_known |= node.is_some() || !observation.held.is_empty();
        if !self.attachments.sees_all() && !self.told_of_blind_spot {
            self.args.output.say(BLIND_SPOT);
            self.told_of_blind_spot = true;
        }
        self.note(observation.held);
        Ok(
            if observation.unconfirmed || self.awaited().next().is_some() {
                None
            } else if self.node_is_known {
                Some(WaitResult::Detached)
            } else {
                Some(WaitResult::NoSuchNode)
            },
        )
    }

    /// Says what has changed.
    fn note(&mut self, held: Vec<AttachedVolume>) {
        let is_gone = |old: &&AttachedVolume| held.iter().all(|it| it.attachment != old.attachment);
        let gone =
            (self.held.iter().filter(is_gone)).map(|it| format!("{} is detached", it.volume));
        let changed = held.iter().filter(|it| !self.held.contains(it));
        let lines: Vec<_> = gone.chain(changed.map(describe)).collect();
        lines.iter().for_each(|it| self.say(it));
        self.held = held;
    }

    fn say(&mut self, line: &str) {
        let seconds = self.began.elapsed().as_secs();
        self.args.output.say(format_args!("{seconds:>4}s  {line}"));
        self.last_said = instant();
    }

    fn awaited(&self) -> impl Iterator<Item = &AttachedVolume> {
        self.held
            .iter()
            .filter(|it| it.state != VolumeState::Staying)
    }

    fn waiting_for(&self) -> String {
        let fault = self.fault.iter().map(ClusterFault::to_string);
        let causes: Vec<_> = fault.chain(self.awaited().map(describe)).collect();
        if causes.is_empty() {
            return "the API server has not confirmed that the volumes are gone".to_owned();
        }
        causes.join("; ")
    }
}

fn describe(held: &AttachedVolume) -> String {
    let volume = &held.volume;
    match (held.state, &held.error) {
        (VolumeState::Staying, _) => format!("{volume} stays, with a pod that a drain leaves"),
        (VolumeState::Attached, _) => format!("{volume} is attached, and no detach has begun"),
        (VolumeState::Detaching, None) => format!("{volume} is detaching"),
        (VolumeState::Detaching, Some(error)) => format!("{volume} is failing to detach: {error}"),
    }
}
