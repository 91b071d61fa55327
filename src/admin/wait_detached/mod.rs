//! Waits until a drained node's volumes are detached, so that a reboot cannot interrupt a detach.

mod attachments;
pub mod host;

use std::cell::Cell;
use std::path::Path;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Node;
use serde::Serialize;

use super::Progress;
use crate::cluster::{Access, Outcome};
use crate::runtime::{before, instant};
use crate::safety::{ClusterFault, NodeName, Span};
use attachments::{AttachedVolume, NodeAttachments, VolumeState};

const POLL_PERIOD: Duration = Duration::from_secs(1);

/// We pause at least this many times as long as a poll took, since in a large cluster a list of
/// all attachments is costly for the API server.
const PAUSE_FACTOR: u32 = 3;

const REMIND_AFTER: Duration = Duration::from_secs(30);

const CANNOT_LIST: &str = "These credentials cannot list VolumeAttachments. A volume that had \
    already left the Node's status, and is not one of this host's EBS NVMe disks, cannot be seen \
    and may still be detaching.";

pub struct Options<'a> {
    pub access: &'a Access,
    pub node: &'a NodeName,
    pub timeout: Duration,
    pub only_if_cordoned: bool,
    pub host_root: &'a Path,
    pub progress: &'a dyn Progress,
}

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

struct Wait<'a> {
    options: &'a Options<'a>,
    attachments: NodeAttachments<'a>,
    began: Instant,
    last_said: Cell<Instant>,
    /// As of the last poll that worked.
    volumes: Vec<AttachedVolume>,
    /// Why the last poll failed, if it did.
    fault: Option<ClusterFault>,
    /// Whether the Node or one of its attachments was found, which shows that the name is right.
    node_is_known: bool,
    said_cannot_list: bool,
}

pub async fn run(options: &Options<'_>) -> Report {
    let (node, disks) = (options.node, host::ebs_volumes(options.host_root));
    let mut wait = Wait {
        options,
        attachments: NodeAttachments::new(options.access, node, disks),
        began: instant(),
        last_said: Cell::new(instant()),
        volumes: Vec::new(),
        fault: None,
        node_is_known: false,
        said_cannot_list: false,
    };
    let result = before(Some(wait.began + options.timeout), wait.until_done()).await;
    let result = result.unwrap_or(WaitResult::TimedOut);
    let sees_all = wait.attachments.sees_all();
    let caveat = if sees_all { "" } else { " that we can see" };
    let conclusion = match result {
        WaitResult::Detached => Ok(format!("{node} has no volume left to detach{caveat}")),
        WaitResult::NotCordoned => Ok(format!("{node} is not cordoned: not waiting")),
        WaitResult::NoSuchNode => Err(format!("there is no Node {node}")),
        WaitResult::TimedOut => {
            let (timeout, cause) = (Span(options.timeout), wait.waiting_for());
            Err(format!("timed out after {timeout}: {cause}"))
        }
    };
    if let Ok(line) = &conclusion {
        options.progress.info(line);
    }
    Report {
        node: node.clone(),
        result,
        waited_seconds: wait.began.elapsed().as_secs(),
        sees_all,
        volumes: wait.volumes,
        error: conclusion.err(),
    }
}

impl Wait<'_> {
    async fn until_done(&mut self) -> WaitResult {
        loop {
            let (began, mut pause) = (instant(), POLL_PERIOD);
            match self.poll().await {
                Ok(Some(result)) => return result,
                Ok(None) => {
                    self.fault = None;
                    pause = pause.max(began.elapsed() * PAUSE_FACTOR);
                }
                Err(fault) if self.fault.as_ref() == Some(&fault) => {}
                Err(fault) => {
                    self.options.progress.warn(&format!("{fault}; retrying"));
                    self.fault = Some(fault);
                }
            }
            if self.last_said.get().elapsed() >= REMIND_AFTER {
                self.say(&format!("still waiting: {}", self.waiting_for()));
            }
            tokio::time::sleep(pause).await;
        }
    }

    /// `None` if the wait must go on.
    async fn poll(&mut self) -> Outcome<Option<WaitResult>> {
        let Options { access, node, .. } = self.options;
        let node = access.all::<Node>().get(node.as_str()).await?;
        let is_cordoned = |it: &Node| it.spec.iter().any(|it| it.unschedulable == Some(true));
        // Only the first answer counts. If the node is uncordoned later, its detaches still go on.
        let may_skip = self.options.only_if_cordoned && !self.node_is_known;
        if may_skip && node.as_ref().is_some_and(|it| !is_cordoned(it)) {
            return Ok(Some(WaitResult::NotCordoned));
        }
        let volumes = self.attachments.read(node.as_ref()).await?;
        self.node_is_known |= node.is_some() || !volumes.is_empty();
        if !self.attachments.sees_all() && !self.said_cannot_list {
            self.options.progress.info(CANNOT_LIST);
            self.said_cannot_list = true;
        }
        self.say_changes(volumes);
        let is_done = !self.attachments.has_unconfirmed() && self.awaited().next().is_none();
        Ok(is_done.then_some(match self.node_is_known {
            true => WaitResult::Detached,
            false => WaitResult::NoSuchNode,
        }))
    }

    fn say_changes(&mut self, volumes: Vec<AttachedVolume>) {
        for old in &self.volumes {
            if volumes.iter().all(|it| it.attachment != old.attachment) {
                self.say(&format!("{} is detached", old.volume));
            }
        }
        for changed in volumes.iter().filter(|it| !self.volumes.contains(it)) {
            self.say(&describe(changed));
        }
        self.volumes = volumes;
    }

    fn say(&self, line: &str) {
        let seconds = self.began.elapsed().as_secs();
        (self.options.progress).info(&format!("{seconds:>4}s  {line}"));
        self.last_said.set(instant());
    }

    fn awaited(&self) -> impl Iterator<Item = &AttachedVolume> {
        (self.volumes.iter()).filter(|it| it.state != VolumeState::Staying)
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

fn describe(attached: &AttachedVolume) -> String {
    let volume = &attached.volume;
    match (attached.state, &attached.error) {
        (VolumeState::Staying, _) => format!("{volume} stays, with a pod that a drain leaves"),
        (VolumeState::Attached, _) => format!("{volume} is attached, and no detach has begun"),
        (VolumeState::Detaching, None) => format!("{volume} is detaching"),
        (VolumeState::Detaching, Some(error)) => format!("{volume} is failing to detach: {error}"),
    }
}
