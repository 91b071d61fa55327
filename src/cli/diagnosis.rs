//! What `status` and `explain` share: their flags, and how a diagnosis is written in JSON.

use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;

use super::Failure;
use super::flags::{FORCE_AFTER, duration};
use super::person::{KubeFlags, OutputFlag, warn};
use crate::cloud::CloudFlags;
use crate::cluster::{Access, Listing};
use crate::diagnose::{Diagnoser, Diagnosis, Invocation, VolumeInfo};
use crate::runtime::Runtime;
use crate::safety::{Machine, NodeName, Policy, PvName, VolumeId};

#[derive(clap::Args)]
pub struct DiagnosisFlags {
    #[command(flatten)]
    cloud: CloudFlags,

    /// How long an attach or detach that reports no error may take before it counts as stuck
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = duration)]
    pub stuck_after: Duration,

    /// The controller's --force-after, which its verdicts depend on
    #[arg(long, value_name = "DURATION", default_value = FORCE_AFTER, value_parser = duration)]
    force_after: Duration,

    #[command(flatten)]
    pub output: OutputFlag,

    #[command(flatten)]
    kube: KubeFlags,
}

impl DiagnosisFlags {
    pub async fn open(&self) -> Result<(Access, Diagnoser), Failure> {
        let (access, runtime) = (self.kube.connect().await?, Runtime::system());
        let listing = Listing::take(&access, &runtime, &self.kube.lease_namespace).await?;
        let policy = Policy {
            force_after: self.force_after,
            dry_run: true,
            ..Policy::default()
        };
        let diagnoser = Diagnoser::new(listing, &runtime, policy, &self.cloud).await?;
        Ok((access, diagnoser))
    }

    pub fn invocation(&self) -> Invocation {
        self.kube.invocation(&self.cloud)
    }
}

/// Says on standard error, and gives for JSON, why a cloud could not be used.
pub fn warnings(diagnoser: &Diagnoser) -> Vec<String> {
    let faults = diagnoser.cloud_faults().into_iter();
    let warnings = faults
        .map(|it| format!("no word from the cloud, so this is what the cluster alone tells: {it}"));
    let unread = diagnoser.unread_disks();
    let partly = (unread.first()).map(|it| {
        format!(
            "no word from the cloud on {} of the disks: {it}",
            unread.len()
        )
    });
    warnings.chain(partly).inspect(|it| warn(it)).collect()
}

/// Fields may be added, but never renamed or removed.
#[derive(Serialize)]
pub struct VolumeReport {
    pub persistent_volume: Option<PvName>,
    pub claim: Option<String>,
    pub driver: Option<String>,
    pub volume: Option<VolumeId>,
    pub pods: Vec<String>,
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
            next: it.next.clone(),
        };
        let volume = info.volume.as_ref();
        Self {
            persistent_volume: info.name.clone(),
            claim: volume
                .and_then(|it| it.claim.as_ref())
                .map(ToString::to_string),
            driver: info.driver.clone(),
            volume: info.id.clone().or(volume
                .filter(|it| !it.handle.is_empty())
                .map(|it| VolumeId::new(&it.handle))),
            pods: info.pods.iter().map(|it| it.pod.to_string()).collect(),
            findings: diagnoses.iter().map(finding).collect(),
        }
    }

    pub fn is_stuck(&self) -> bool {
        self.findings.iter().any(|it| it.stuck)
    }
}
