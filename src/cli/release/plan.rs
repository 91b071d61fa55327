//! What `release` would do to one node, in words and in JSON.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::cli::transcript::Transcript;
use crate::repair::Releases;
use crate::safety::{
    HeldBack, NodeEvidence, NodeName, Pod, PodFate, PodStage, PvName, Reason, ReleasePlan, Span,
    printable,
};

/// What `release` adds to the JSON. Fields may be added, but never renamed or removed.
#[derive(Default, Serialize)]
pub struct Details {
    pub node: String,
    /// Each volume that was on the node, and the node that it is on now.
    pub volumes: BTreeMap<PvName, Option<NodeName>>,
    pods_to_delete: Vec<String>,
    /// The pods that use its volumes, and that we do not delete.
    pods_kept: Vec<String>,
    /// With a stop, every pod that runs on the machine.
    pods_ended_by_stop: Vec<String>,
}

impl Details {
    pub fn new(node: &NodeName) -> Self {
        Self {
            node: node.to_string(),
            ..Self::default()
        }
    }
}

pub struct Planned<'a> {
    pub releases: &'a Releases,
    pub evidence: NodeEvidence,
    pub plan: ReleasePlan,
    pub held_back: HeldBack,
    /// Whether the person has been warned that the brake on fencing is on.
    pub is_braked: bool,
}

impl Planned<'_> {
    pub fn stops(&self) -> bool {
        matches!(self.plan, ReleasePlan::Stop(_))
    }

    /// The pods that would move, but that only a person may delete.
    pub fn pods_left(&self) -> impl Iterator<Item = &Pod> {
        (self.evidence.pods.iter()).filter(|it| self.fate(it) == Some(PodFate::Left))
    }

    fn fate(&self, pod: &Pod) -> Option<PodFate> {
        PodFate::of(pod, &self.evidence, &self.held_back)
    }

    pub fn show(&self, name: &NodeName, transcript: &Transcript, details: &mut Details) {
        let (evidence, held_back) = (&self.evidence, &self.held_back);
        let summary = evidence.summary(self.releases.repair.now());
        transcript.line("Node", format!("{name}: {summary}"));
        if self.plan == ReleasePlan::Untaint {
            return transcript.line("Plan", Reason::Untaint);
        }
        let attached = (evidence.held.iter())
            .filter_map(|it| Some((it.pv.as_ref()?, held_back.reason_for(&it.attachment.name))));
        let unattached = evidence.unattached.iter().flatten().map(|it| (it, None));
        for (pv, reason) in attached.chain(unattached) {
            let claim = pv.claim.as_ref().map(|it| printable(&it.0.to_string()));
            let claim = claim.map_or_else(String::new, |it| format!(", claim {it}"));
            let stays = reason.map_or_else(String::new, |it| format!(", stays: {it}"));
            transcript.line("Volume", format!("{}{claim}{stays}", pv.volume));
            (details.volumes).insert(pv.name.clone(), reason.map(|_| name.clone()));
        }
        self.show_pods(transcript, details);
        transcript.plan(&self.steps());
    }

    fn show_pods(&self, transcript: &Transcript, details: &mut Details) {
        for pod in &self.evidence.pods {
            let mut fates = Vec::new();
            if let Some(fate) = self.fate(pod) {
                match fate.goes() {
                    true => details.pods_to_delete.push(pod.to_string()),
                    false => details.pods_kept.push(pod.to_string()),
                }
                fates.push(match fate {
                    PodFate::HeldBack => "stays",
                    PodFate::Deleted => "will be deleted",
                    PodFate::DeletedByKubernetes => {
                        "will be deleted by Kubernetes, since it is terminating"
                    }
                    PodFate::Left => "is left for you to delete",
                });
            }
            if self.stops() && pod.stage != PodStage::Finished {
                details.pods_ended_by_stop.push(pod.to_string());
                fates.push("ends with the stop");
            }
            if !fates.is_empty() {
                transcript.line("Pod", format!("{pod} {}", fates.join(", and ")));
            }
        }
    }

    fn steps(&self) -> Vec<String> {
        let (evidence, plan, held_back) = (&self.evidence, &self.plan, &self.held_back);
        let (mut steps, grace) = (Vec::new(), Span(self.releases.repair.policy.grace()));
        if let ReleasePlan::Stop(machine) = plan {
            steps.push(format!("stop {machine}"));
        }
        let can_detach_all = !evidence.may_have_unattached()
            && (evidence.held.iter()).all(|it| it.attachment.has_volume_source);
        if *plan != ReleasePlan::Release && !can_detach_all {
            steps.push("wait until it is off".to_owned());
        } else if *plan != ReleasePlan::Release {
            steps.push(format!("wait until it is off; if that takes over {grace}, detach its volumes, by force if the cloud has one"));
        }
        steps.push(match evidence.node_info {
            Some(_) if held_back.cause.is_some() => {
                "wait until the Node is not Ready, and delete the pods and their VolumeAttachments"
                    .to_owned()
            }
            Some(_) => "taint the node out of service, and delete the pods".to_owned(),
            None => "delete the pods and their VolumeAttachments".to_owned(),
        });
        let last = match evidence.sourced_volumes().next() {
            Some(_) => {
                "finish any detach that sticks, by force if the cloud has one, and follow the volumes"
            }
            None => "leave any detach to Kubernetes and the driver, and follow the volumes",
        };
        steps.push(last.to_owned());
        steps
    }
}
