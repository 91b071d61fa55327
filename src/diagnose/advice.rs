//! What happens next, or what a person should run. A command comes last, after "run: ".
//!
//! Advice may be pasted long after it was printed, so whatever could harm a healthy workload is left to
//! our own commands, which read the evidence again.

use super::controllers::ControllerState;
use super::invocation::{Invocation, replacement_warning, shell_word};
use super::problem::{Finding, Holder, Problem};
use super::volume_info::VolumeInfo;
use crate::cloud::Provider;
use crate::repair::{Decision, Phase};
use crate::safety::{InstanceId, NodeName, Now, Pod, Reason};

const SEE_ATTACHER: &str = "see the logs of csi-attacher and the driver";

pub struct Advisor<'a> {
    pub info: &'a VolumeInfo,
    pub finding: &'a Finding,
    /// What a controller that is free to act would decide.
    pub decision: Option<&'a Decision>,
    pub controller: &'a ControllerState,
    pub invocation: &'a Invocation,
    pub now: Now,
}

impl Advisor<'_> {
    pub fn next(&self) -> String {
        let Some(decision) = self.decision else {
            return self.without_verdict();
        };
        if let Some(advice) = &decision.about.advice {
            return advice.text(|command| self.invocation.line(command));
        }
        let (reason, Some(cure)) = (&decision.reason, self.cure()) else {
            return self.by_hand();
        };
        match (decision.phase, self.controller) {
            (Phase::Refused, _) => self.after_refusal(reason),
            (_, ControllerState::Running) => {
                format!("the controller is on it: {reason}; if that lasts, {cure}")
            }
            (_, ControllerState::Paused(_)) => {
                format!("to cure only this, and leave the pause in place, {cure}")
            }
            _ => cure,
        }
    }

    /// Our own command for the problem, if we have one.
    fn cure(&self) -> Option<String> {
        let (info, node) = (self.info, self.finding.node.as_ref()?);
        let published_to = info.attachment_on(node).and_then(|it| it.instance.as_ref());
        match &self.finding.problem {
            Problem::NodeDown(_) => Some(self.run(&format!("release node/{node}"))),
            Problem::DetachStuck(_) => self.detach(published_to.or(info.instance_of(node)), ""),
            Problem::Unwanted { .. } if info.is_off(node) && info.volume.is_some() => {
                self.detach(published_to, "")
            }
            Problem::HeldElsewhere(holder) => self.detach(Some(&holder.instance), ""),
            Problem::Drift(_) => Some(self.run(&format!("reattach pv/{}", info.name.as_ref()?))),
            _ => None,
        }
    }

    fn run(&self, arguments: &str) -> String {
        format!("run: {}", self.invocation.line(arguments))
    }

    /// It names the machine, since the disk may be on another, which needs it, by the time that this is run.
    fn detach(&self, from: Option<&InstanceId>, flags: &str) -> Option<String> {
        let info = self.info;
        let volume = match (&info.volume, &info.name) {
            (Some(_), Some(name)) if has_known_cloud(info) => format!("pv/{name}"),
            _ => shell_word(info.id.as_ref()?.as_str()),
        };
        let from = from.map(|it| format!(" --instance {}", shell_word(it.as_str())));
        Some(self.run(&format!(
            "detach {volume}{}{flags}",
            from.unwrap_or_default()
        )))
    }

    fn without_verdict(&self) -> String {
        let info = self.info;
        let needs_only_machine = matches!(self.finding.problem, Problem::NodeDown(_));
        let is_curable = has_known_cloud(info) || needs_only_machine && info.source.is_some();
        match self.cure().filter(|_| is_curable) {
            Some(cure) if info.disk.is_some() && !needs_only_machine => cure,
            Some(cure) => format!("with cloud credentials, {cure}"),
            None => self.by_hand(),
        }
    }

    fn after_refusal(&self, reason: &Reason) -> String {
        let help = match (reason, &self.finding.problem) {
            (Reason::HolderMayWrite(_), Problem::HeldElsewhere(holder)) => {
                return self.for_live_holder(holder);
            }
            (Reason::HolderMayWrite(_), Problem::DetachStuck(_)) => self.heard_node().map(|node| {
                format!("{node} is alive, so see why the driver cannot detach there. If the disk is still mounted, drain and reboot {node}")
            }),
            (Reason::PodsLeft { machine, .. }, _) if machine.state.cannot_write() => {
                let pod = self.pods().find(|it| !it.may_be_deleted());
                pod.zip(self.finding.node.as_ref()).map(|(pod, node)| {
                    let line = self.invocation.force_delete_pod(pod, node);
                    format!("{}run: {line}", replacement_warning([pod]))
                })
            }
            (Reason::OptedOut(_), Problem::NodeDown(_)) => {
                let machine = self.info.machine_behind(self.finding).filter(|it| it.state.cannot_write());
                let detach = machine.and_then(|it| self.detach(Some(&it.id), ""));
                detach.map(|it| format!("to move this volume all the same, {it}"))
            }
            (Reason::OptedOut(_), _) => {
                (self.cure()).map(|it| format!("if nobody is working on the disk by hand, {it}"))
            }
            (Reason::AttachedElsewhere(_), Problem::Drift(_)) => {
                (self.cure()).map(|it| format!("once it is unmounted and detached there, {it}"))
            }
            _ => None,
        };
        let help = help.map(|it| format!("; {it}"));
        format!("needs a person: {reason}{}", help.unwrap_or_default())
    }

    /// For a machine that may be writing to the disk, which we take from it only on a person's word.
    fn for_live_holder(&self, holder: &Holder) -> String {
        let (info, force) = (self.info, self.detach(Some(&holder.instance), " --force"));
        let force = force.unwrap_or_else(|| "detach it in the cloud".to_owned());
        match &holder.node {
            None => format!(
                "someone may be using the disk on {holder}; once it is not mounted there, {force}"
            ),
            Some(node) if !info.is_heard(node, self.now) => format!(
                "{holder} is silent, but may still write; the disk can move once that machine is stopped"
            ),
            Some(node)
                if info.attachment_on(node).is_some()
                    || info.is_in_use_on(node)
                    || !info.is_unwanted_on(node) =>
            {
                format!("{node} has not let go of the volume; {}", see_kubelet(node))
            }
            Some(_) => format!(
                "Kubernetes has forgotten the disk on {holder}, which the controller's --reclaim-forgotten \
                 cures on AWS and QingCloud; if nobody has mounted it there by hand, {force}"
            ),
        }
    }

    fn heard_node(&self) -> Option<&NodeName> {
        (self.finding.node.as_ref()).filter(|it| self.info.is_heard(it, self.now))
    }

    /// The pod that the finding is about, or else those on its node.
    fn pods(&self) -> impl Iterator<Item = &Pod> {
        let on_node = (self.finding.node.iter()).flat_map(|it| self.info.pods_on(it));
        (on_node.map(|it| &it.pod)).filter(|it| self.finding.pod.iter().all(|uid| *uid == it.uid))
    }

    /// For what we do not cure.
    fn by_hand(&self) -> String {
        let (info, nowhere) = (self.info, NodeName::new("the node"));
        let node = self.finding.node.as_ref().unwrap_or(&nowhere);
        let delete_pod = |lead: &str| match self.pods().next() {
            Some(pod) => format!(
                "{lead}{}run: {}",
                replacement_warning([pod]),
                self.invocation.delete_pod(pod)
            ),
            None => SEE_ATTACHER.to_owned(),
        };
        match &self.finding.problem {
            Problem::NodeDown(_) => "we know no cloud for this node: make sure that its machine is off before you taint it out of service".to_owned(),
            Problem::DetachStuck(_) if self.heard_node().is_none() => format!("{SEE_ATTACHER}, and make sure that the machine is off before you detach the disk"),
            Problem::DetachStuck(_) | Problem::AttachStuck(_) | Problem::HeldElsewhere(_) | Problem::Drift(_) => SEE_ATTACHER.to_owned(),
            Problem::OrphanedPod(_) => "Kubernetes deletes such a pod within about a minute; if it stays, see its finalizers".to_owned(),
            Problem::VolumeMissing => "restore it from a snapshot, or delete the claim".to_owned(),
            Problem::TwoPods { .. } => "Kubernetes is right to wait: delete one pod, or give a Deployment the Recreate strategy".to_owned(),
            Problem::WrongZone(_) => "the pod needs a node in the volume's zone".to_owned(),
            Problem::DriverUnregistered(_) => format!("see why the driver's pod on {node} is not running, or restart it"),
            Problem::NoFreeSlot(_) => "move a pod with a volume off the node, or add a node".to_owned(),
            Problem::NodeIdMismatch { .. } => format!("a new machine has an old Node: drain {node}, delete the Node, and restart its kubelet"),
            Problem::NotInNodeStatus => format!("restart kube-controller-manager, or cordon {node} and delete the pod"),
            Problem::Unwanted { .. } if !info.is_in_use_on(node) => "if it lasts, see the log of kube-controller-manager".to_owned(),
            Problem::StillHeld(_) | Problem::UnmountStuck(_) | Problem::Unwanted { .. } => {
                format!("{}; if the unmount cannot finish, drain and reboot {node}", see_kubelet(node))
            }
            Problem::MountStuck(_) => format!("{}; if a call hangs in the driver, restart the driver's pod there", see_kubelet(node)),
            Problem::NoVolumeAttachment { holder, .. } => match info.machine_behind(self.finding) {
                Some(it) if it.state.cannot_write() => self.detach(Some(&it.id), "").unwrap_or_default(),
                _ => self.for_live_holder(holder),
            },
            Problem::DeadMount(_) => delete_pod("only a new pod gets a new mount; "),
            Problem::InTree(_) if has_known_cloud(info) => "its calls go to the CSI driver, so it is cured like any other".to_owned(),
            Problem::InTree(_) => "csi-unstick does not cure it".to_owned(),
        }
    }
}

fn see_kubelet(node: &NodeName) -> String {
    format!("see the logs of the kubelet and the driver on {node}")
}

/// Even if the person has told us to ask none.
fn has_known_cloud(info: &VolumeInfo) -> bool {
    info.id.is_some()
        || (info.driver.as_deref())
            .and_then(Provider::of_driver)
            .is_some_and(|it| it.has_volume_source)
}
