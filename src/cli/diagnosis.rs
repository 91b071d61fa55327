//! What `status` and `explain` share: their flags, their reads, and how a diagnosis is reported.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;

use super::flags::{FORCE_AFTER, duration};
use super::person::{KubeFlags, OutputFlag, Tone};
use crate::cloud::{CloudChoice, CloudFlags};
use crate::cluster::kube::objects::join_few_at_once;
use crate::cluster::{Listing, Outcome, PauseRecord};
use crate::diagnose::{
    Clients, Clouds, ControllerState, Controllers, Diagnoser, Diagnosis, Inventory, NodeFinding,
    VolumeInfo, VolumeKey, leftover_taints,
};
use crate::safety::{Machine, NodeName, PvName, VolumeId, printable};

#[derive(clap::Args)]
pub struct DiagnosisFlags {
    #[command(flatten)]
    pub cloud: CloudFlags,

    /// How long an attach or detach that reports no error may take before it counts as stuck
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = duration)]
    stuck_after: Duration,

    /// The controller's --force-after, which its verdicts depend on
    #[arg(long, value_name = "DURATION", default_value = FORCE_AFTER, value_parser = duration)]
    force_after: Duration,

    #[command(flatten)]
    pub output: OutputFlag,

    #[command(flatten)]
    pub kube: KubeFlags,
}

impl DiagnosisFlags {
    pub async fn diagnoser(
        &self,
        listing: &Listing,
        inventory: Inventory,
        clouds: &Clouds<'_>,
    ) -> Outcome<Diagnoser> {
        let names = Controllers::names(&inventory.snapshot, &self.cloud);
        let signs = join_few_at_once(names.iter().map(|it| listing.controller_signs(it))).await?;
        let controllers = Controllers {
            signs: names.into_iter().zip(signs).collect(),
            read_at: clouds.runtime.now(),
        };
        let clients = Clients::new(listing, &inventory.snapshot, clouds);
        let (invocation, times) = (
            self.kube.invocation(&self.cloud),
            (self.force_after, self.stuck_after),
        );
        Ok(Diagnoser::new(
            inventory,
            controllers,
            clients,
            invocation,
            times,
        ))
    }
}

/// Adds the pods that may use these volumes, and their Events.
pub async fn read_pods(
    listing: &Listing,
    inventory: &mut Inventory,
    keys: &[VolumeKey],
) -> Outcome<()> {
    let namespaces = inventory.namespaces(keys);
    let only = namespaces
        .first()
        .copied()
        .filter(|_| namespaces.len() == 1);
    let (events, pods) = futures::try_join!(
        listing.pod_events(only),
        listing.pods_with_claims(namespaces)
    )?;
    let unread = "Events, so a mount that is dead or that fails may go unseen";
    inventory
        .snapshot
        .unread
        .extend(events.is_none().then_some(unread));
    inventory.add_events(events.unwrap_or_default());
    inventory.add_pods(pods);
    Ok(())
}

/// What a report says beside its volumes. Fields may be added, but never renamed or removed.
#[derive(Serialize)]
pub struct Overview {
    controllers: Vec<ControllerReport>,
    nodes: Vec<NodeFinding>,
    /// What could not be read.
    pub warnings: Vec<String>,
    #[serde(skip)]
    asks_no_cloud: bool,
}

#[derive(Serialize)]
struct ControllerReport {
    driver: Option<String>,
    state: &'static str,
    pause: Option<PauseRecord>,
    message: String,
}

impl Overview {
    /// `concerns`: whether a node's own findings belong in the report.
    pub fn new(
        flags: &DiagnosisFlags,
        diagnoser: &Diagnoser,
        keys: &[VolumeKey],
        concerns: impl Fn(&NodeName) -> bool,
    ) -> Self {
        let (inventory, states) = (&diagnoser.inventory, diagnoser.controllers_of(keys));
        let mut nodes = leftover_taints(
            &inventory.snapshot,
            &diagnoser.controllers,
            &diagnoser.invocation,
            inventory.now,
        );
        nodes.retain(|it| concerns(&it.node));
        let lease = states.iter().any(|it| it.1 == ControllerState::Unknown);
        let lease = lease.then_some(&"a controller's Lease, so who will act is not known");
        let unread = (inventory.snapshot.unread.iter().chain(lease))
            .map(|it| format!("you may not read {it}"));
        let controller = |(driver, state): (_, ControllerState)| ControllerReport {
            driver,
            state: state.code(),
            message: state.to_string(),
            pause: match state {
                ControllerState::Paused(record) => record,
                _ => None,
            },
        };
        Self {
            warnings: unread.chain(diagnoser.cloud_faults()).collect(),
            controllers: states.into_iter().map(controller).collect(),
            nodes,
            asks_no_cloud: matches!(flags.cloud.cloud, CloudChoice::None | CloudChoice::Driver),
        }
    }

    /// One line, unless the drivers differ.
    pub fn who_acts(&self) -> Vec<String> {
        let mut groups = BTreeMap::<_, BTreeSet<_>>::new();
        for it in &self.controllers {
            let tone = if it.state == ControllerState::Running.code() {
                Tone::Good
            } else {
                Tone::Doubtful
            };
            let drivers = groups.entry(tone.paint(&it.message)).or_default();
            drivers.extend(it.driver.as_deref().map(printable));
        }
        let is_one = groups.len() == 1;
        let line = |(message, drivers): (String, BTreeSet<String>)| match is_one {
            true => format!("Who will act: {message}"),
            false => format!(
                "Who will act for {}: {message}",
                Vec::from_iter(drivers).join(", ")
            ),
        };
        groups.into_iter().map(line).collect()
    }

    pub fn node_lines(&self) -> Vec<String> {
        let lines = self.nodes.iter().flat_map(|it| {
            let finding = Tone::Bad.paint(format!("node/{}: {}", it.node, it.message));
            [String::new(), finding, format!("  next: {}", it.next)]
        });
        lines.collect()
    }

    /// `sure` is said only if we could look everywhere.
    pub fn all_clear(&self, sure: &str, unsure: &str) -> String {
        if !self.warnings.is_empty() {
            Tone::Doubtful.paint(format!("{unsure}, but not everything could be read."))
        } else if self.asks_no_cloud {
            Tone::Doubtful.paint(format!("{unsure}, but no cloud was asked."))
        } else {
            Tone::Good.paint(format!("{sure}."))
        }
    }
}

/// Fields may be added, but never renamed or removed.
#[derive(Serialize)]
pub struct VolumeReport {
    pub persistent_volume: Option<PvName>,
    pub claim: Option<String>,
    pub driver: Option<String>,
    pub volume: Option<VolumeId>,
    pub pods: Vec<String>,
    pub attachments: Vec<String>,
    pub findings: Vec<FindingReport>,
}

#[derive(Serialize)]
pub struct FindingReport {
    pub problem: &'static str,
    pub message: String,
    /// False for what is only worth knowing.
    pub stuck: bool,
    pub node: Option<NodeName>,
    pub instance: Option<Machine>,
    pub since: Option<Timestamp>,
    pub verdict: Option<&'static str>,
    pub reason: Option<&'static str>,
    pub controller: &'static str,
    pub next: String,
}

impl VolumeReport {
    pub fn new(info: &VolumeInfo, diagnoses: &[Diagnosis]) -> Self {
        let finding = |it: &Diagnosis| FindingReport {
            problem: it.finding.problem.code(),
            message: it.finding.problem.to_string(),
            stuck: !it.finding.is_note,
            node: it.finding.node.clone(),
            instance: info.machine_behind(&it.finding).cloned(),
            since: it.finding.since,
            verdict: it.decision.as_ref().map(|it| it.phase.code()),
            reason: it.decision.as_ref().map(|it| it.reason.code()),
            controller: it.controller.code(),
            next: it.next.clone(),
        };
        let volume = info.volume.as_ref();
        Self {
            persistent_volume: info.name.clone(),
            claim: volume
                .and_then(|it| it.claim.as_ref())
                .map(ToString::to_string),
            driver: info.driver.clone(),
            volume: info
                .id
                .clone()
                .or(info.handle.as_deref().map(VolumeId::new)),
            pods: info.pods.iter().map(|it| it.pod.to_string()).collect(),
            attachments: Vec::from_iter(
                info.attachments
                    .iter()
                    .map(|it| it.details.name.to_string()),
            ),
            findings: diagnoses.iter().map(finding).collect(),
        }
    }

    /// A name that the commands take.
    pub fn name(&self) -> String {
        let pv = || Some(format!("pv/{}", self.persistent_volume.as_ref()?));
        let id = || Some(self.volume.as_ref()?.to_string());
        (self
            .claim
            .clone()
            .or_else(pv)
            .or_else(id)
            .or_else(|| self.attachments.first().cloned()))
        .unwrap_or_default()
    }

    pub fn is_stuck(&self) -> bool {
        self.findings.iter().any(|it| it.stuck)
    }
}
