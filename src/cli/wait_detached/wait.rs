//! The wait itself, and what it says on the way.

use std::time::{Duration, Instant};

use serde::Serialize;

use super::Args;
use crate::admin::{Departure, Held, Stage};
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
enum Ending {
    Detached,
    NotCordoned,
    NoSuchNode,
    TimedOut,
}

#[derive(Serialize)]
pub struct Report {
    node: NodeName,
    result: Ending,
    waited_seconds: u64,
    sees_all: bool,
    volumes: Vec<Held>,
    /// Why the volumes are not known to be detached.
    pub error: Option<String>,
}

pub struct Wait<'a> {
    args: &'a Args,
    departure: Departure,
    began: Instant,
    last_said: Instant,
    /// At the last look that worked.
    held: Vec<Held>,
    /// Of the last look.
    fault: Option<ClusterFault>,
    /// Whether anything has shown that the node's name is right.
    node_is_known: bool,
    told_of_blind_spot: bool,
}

impl<'a> Wait<'a> {
    pub fn new(args: &'a Args, departure: Departure) -> Self {
        Self {
            args,
            departure,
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
        let result = result.unwrap_or(Ending::TimedOut);
        let mut error = None;
        match result {
            Ending::Detached if self.departure.sees_all() => {
                output.say(format_args!("{node} has no volume left to detach"));
            }
            Ending::Detached => {
                output.say(format_args!(
                    "{node} has no volume left to detach that we can see"
                ));
            }
            Ending::NotCordoned => output.say(format_args!("{node} is not cordoned: not waiting")),
            Ending::NoSuchNode => error = Some(format!("there is no Node {node}")),
            Ending::TimedOut => {
                let (timeout, cause) = (Span(self.args.timeout), self.hindrance());
                error = Some(format!("timed out after {timeout}: {cause}"));
            }
        }
        Report {
            node: node.clone(),
            result,
            waited_seconds: self.began.elapsed().as_secs(),
            sees_all: self.departure.sees_all(),
            volumes: self.held,
            error,
        }
    }

    async fn until_ended(&mut self) -> Ending {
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
                self.say(&format!("still waiting: {}", self.hindrance()));
            }
            sleep_until(instant() + rest).await;
        }
    }

    async fn look(&mut self) -> Outcome<Option<Ending>> {
        let node = self.departure.node().await?;
        // Only at the first sight of it: a detach that we have seen begin is waited for.
        let is_in_service = node.as_ref().is_some_and(|it| !it.cordoned);
        if self.args.only_if_cordoned && is_in_service && !self.node_is_known {
            return Ok(Some(Ending::NotCordoned));
        }
        let sight = self.departure.look(node.as_ref()).await?;
        self.node_is_known |= node.is_some() || !sight.held.is_empty();
        if !self.departure.sees_all() && !self.told_of_blind_spot {
            self.args.output.say(BLIND_SPOT);
            self.told_of_blind_spot = true;
        }
        self.note(sight.held);
        Ok(if sight.unconfirmed || self.awaited().next().is_some() {
            None
        } else if self.node_is_known {
            Some(Ending::Detached)
        } else {
            Some(Ending::NoSuchNode)
        })
    }

    /// Says what has changed.
    fn note(&mut self, held: Vec<Held>) {
        let is_gone = |old: &&Held| held.iter().all(|it| it.attachment != old.attachment);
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

    fn awaited(&self) -> impl Iterator<Item = &Held> {
        self.held.iter().filter(|it| it.state != Stage::Staying)
    }

    fn hindrance(&self) -> String {
        let fault = self.fault.iter().map(ClusterFault::to_string);
        let causes: Vec<_> = fault.chain(self.awaited().map(describe)).collect();
        if causes.is_empty() {
            return "the API server has not confirmed that the volumes are gone".to_owned();
        }
        causes.join("; ")
    }
}

fn describe(held: &Held) -> String {
    let volume = &held.volume;
    match (held.state, &held.error) {
        (Stage::Staying, _) => format!("{volume} stays, with a pod that a drain leaves"),
        (Stage::Attached, _) => format!("{volume} is attached, and no detach has begun"),
        (Stage::Detaching, None) => format!("{volume} is detaching"),
        (Stage::Detaching, Some(error)) => format!("{volume} is failing to detach: {error}"),
    }
}
