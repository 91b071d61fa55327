//! What happens next, or what a person should run.

use super::cloud_client::Controllers;
use super::invocation::{Invocation, shell_word};
use super::problem::{Finding, Problem};
use super::volume_info::VolumeInfo;
use crate::cloud::Provider;
use crate::repair::{Decision, Phase};
use crate::safety::Reason;

pub struct Diagnosis {
    pub finding: Finding,
    /// What the controller would decide. `None` for what it does not cure, and if the cloud is unread.
    pub decision: Option<Decision>,
    pub next: String,
}

pub fn advice(
    info: &VolumeInfo,
    finding: &Finding,
    decision: Option<&Decision>,
    controllers: &Controllers,
    invocation: &Invocation,
) -> String {
    let run = |it: &str| format!("run: {}", invocation.line(it));
    let node = (finding.node.as_ref()).map_or_else(String::new, ToString::to_string);
    let volume = match (&info.volume, &info.name) {
        (Some(_), Some(name)) => Some(format!("pv/{name}")),
        _ => info.id.as_ref().map(ToString::to_string),
    };
    let by_hand = match (&finding.problem, volume) {
        (Problem::NodeDown(_), _) => run(&format!("release node/{node}")),
        (Problem::DetachStuck(_) | Problem::HeldElsewhere(_), Some(volume)) => {
            run(&format!("detach {volume}"))
        }
        (Problem::DetachStuck(_) | Problem::HeldElsewhere(_), None) => {
            "its PV is gone: see the attacher's log".to_owned()
        }
        (Problem::Drift(_), _) => {
            "delete the pod and its VolumeAttachment, to have the disk attached again".to_owned()
        }
        (problem, _) => return manual_advice(problem, info, &node),
    };
    let Some(Decision {
        phase,
        reason,
        about,
        ..
    }) = decision
    else {
        let needs_only_machine = matches!(finding.problem, Problem::NodeDown(_));
        return match has_known_cloud(info) || needs_only_machine && info.source.is_some() {
            true => format!("with cloud credentials, {by_hand}"),
            false => "we know no cloud for this driver: make sure that the machine is off before you detach the disk".to_owned(),
        };
    };
    if let (Reason::NodeSilent(_), Some(advice)) = (reason, &about.advice) {
        return advice.text(|command| invocation.line(command));
    }
    match (phase, reason) {
        (_, Reason::Paused) => {
            let driver = shell_word(controllers.paused.as_deref().unwrap_or_default());
            let run = run(&format!("resume --driver-name {driver}"));
            format!("the controller is paused; {run}")
        }
        (Phase::Refused, reason) => format!("needs a person: {reason}"),
        (_, reason) if controllers.is_any_running => format!("the controller is on it: {reason}"),
        _ => by_hand,
    }
}

/// Even if the person has told us to ask none.
fn has_known_cloud(info: &VolumeInfo) -> bool {
    info.id.is_some()
        || (info.driver.as_deref())
            .and_then(Provider::of_driver)
            .is_some_and(|it| it.has_volume_source)
}

fn manual_advice(problem: &Problem, info: &VolumeInfo, node: &str) -> String {
    match problem {
        Problem::VolumeMissing => "restore it from a snapshot, or delete the claim".to_owned(),
        Problem::TwoPods { .. } => "Kubernetes is right to wait: delete one pod, or give a Deployment the Recreate strategy".to_owned(),
        Problem::WrongZone(_) => "the pod needs a node in the volume's zone".to_owned(),
        Problem::DriverUnregistered(_) => format!("see why the driver's pod on {node} is not running, or restart it"),
        Problem::NoFreeSlot(_) => "move a pod with a volume off the node, or add a node".to_owned(),
        Problem::NodeIdMismatch { .. } => format!("a new machine has an old Node: drain {node}, delete the Node, and restart its kubelet"),
        Problem::NotInNodeStatus => "restart kube-controller-manager, or delete the pod and its VolumeAttachment".to_owned(),
        Problem::StillHeld(_) => format!("see the logs of the kubelet and the driver on {node}"),
        Problem::DeadMount(_) => "delete the pod".to_owned(),
        Problem::InTree(_) if has_known_cloud(info) => "its calls go to the CSI driver, so it is cured like any other".to_owned(),
        Problem::InTree(_) => "csi-unstick does not cure it".to_owned(),
        _ => "see the logs of csi-attacher and the driver".to_owned(),
    }
}
