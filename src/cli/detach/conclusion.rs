//! How `detach` ends, what it warns of, and what it advises.

use crate::cli::Failure;
use crate::cli::transcript::{CommandResult, Conclusion};
use crate::diagnose::{Invocation, replacement_warning};
use crate::repair::{CommandEnd, DetachPlan, NoPlan, Proposal, Repair};
use crate::safety::{Lookup, NodeName, Pod, PvName, Reason, State, VolumeId};

pub struct Adviser<'a> {
    pub invocation: Invocation,
    pub repair: &'a Repair,
    pub volume: &'a VolumeId,
    /// `None` if there is no cluster.
    pub pv: Option<&'a PvName>,
}

/// What is known of the kubelet on the machine that holds the volume.
enum Kubelet<'a> {
    Heard(&'a NodeName),
    Silent(&'a NodeName),
    /// We have no cluster, may not read heartbeats, or find no Node for the machine.
    Unknown,
}

impl Adviser<'_> {
    fn kubelet<'a>(&self, plan: &'a DetachPlan) -> Kubelet<'a> {
        let context = plan.evidence.context.as_ref().ok();
        let node_info = context.and_then(|it| it.node_info.as_ref());
        match node_info.and_then(|it| Some((&it.node.name, it.heartbeat?))) {
            Some((node, it)) if it.is_overdue(plan.evidence.read_at) => Kubelet::Silent(node),
            Some((node, _)) => Kubelet::Heard(node),
            None => Kubelet::Unknown,
        }
    }

    pub fn warnings(&self, plan: &DetachPlan) -> Vec<String> {
        let mut warnings = Vec::new();
        if plan.overrides_live && plan.evidence.is_attached() {
            warnings.push(format!(
                "this machine may be writing to the volume. Detaching it is like cutting its \
                 power: what it has not flushed is lost, and the file system will need a check. \
                 There is a safer way: {}",
                self.way_off_a_live_machine(plan)
            ));
        }
        let state = plan.evidence.holder(self.repair.now()).map(|it| it.state);
        let node = plan.evidence.context.as_ref().ok().and_then(|it| it.node());
        let remedy = |pod: &Pod| match (state, node) {
            (Some(it), Some(node)) if it.cannot_write() => {
                self.invocation.force_delete_pod(pod, node)
            }
            (Some(State::Dying), Some(node)) => self.release(node, ""),
            _ => self.invocation.delete_pod(pod),
        };
        warnings.extend(plan.kept_pods.iter().map(|pod| {
            format!(
                "the pod {pod} stays, and Kubernetes attaches the volume there again unless it is deleted; {}run: {}",
                replacement_warning([pod]),
                remedy(pod)
            )
        }));
        warnings
    }

    fn release(&self, node: &NodeName, flags: &str) -> String {
        self.invocation.line(&format!("release node/{node}{flags}"))
    }

    /// Never says to stop a machine unless its kubelet is known to be silent, or the person finds that it hangs.
    fn way_off_a_live_machine(&self, plan: &DetachPlan) -> String {
        let context = plan.evidence.context.as_ref().ok();
        let has_attachment = context.is_some_and(|it| !it.attachments.is_empty());
        match self.kubelet(plan) {
            Kubelet::Heard(node) if !plan.kept_pods.is_empty() => {
                let pods = plan.kept_pods.iter().map(|it| self.invocation.delete_pod(it));
                format!(
                    "it is the node {node}, whose kubelet is sending heartbeats, so drain it, or delete the pod; {}run: {}",
                    replacement_warning(&plan.kept_pods),
                    Vec::from_iter(pods).join(" && ")
                )
            }
            Kubelet::Heard(node) if has_attachment => format!(
                "it is the node {node}, whose kubelet is sending heartbeats, and Kubernetes detaches the volume once that has unmounted it{}",
                self.explain()
            ),
            Kubelet::Heard(node) => format!(
                "it is the node {node}, whose kubelet is sending heartbeats, though Kubernetes has no record of the volume there. Unmount it on that node before you pass --force"
            ),
            Kubelet::Silent(node) => format!(
                "it is the node {node}, whose kubelet is silent. If the machine hangs, run: {}",
                self.release(node, " --stop")
            ),
            Kubelet::Unknown => "if it is a working node, drain it or delete the pod; if it hangs, have it stopped; \
                 or else unmount the volume there before you pass --force".to_owned(),
        }
    }

    fn explain(&self) -> String {
        let line = |pv| self.invocation.line(&format!("explain pv/{pv}"));
        String::from_iter(
            self.pv
                .map(|pv| format!("; to see more, run: {}", line(pv))),
        )
    }

    pub fn no_plan(&self, why: NoPlan) -> Result<Conclusion, Failure> {
        let volume = self.volume;
        Ok(match why {
            NoPlan::Stopped(why) => Conclusion::stopped(&why, &why),
            NoPlan::VolumeNotFound => {
                let message = format!(
                    "{volume} was not found: check the ID, the account and the region (see --profile and --region)"
                );
                Conclusion::new(CommandResult::Failed, "volume_not_found", message)
            }
            NoPlan::NodeDown(node) => {
                let message = format!(
                    "Kubernetes has {volume} on the node {node}, which is silent or deleted, and the cloud does not. For the next step, run: {}",
                    self.release(&node, "")
                );
                Conclusion::new(CommandResult::Refused, "node_silent", message)
            }
            NoPlan::SeveralHolders(disk) => {
                return Err(Failure::Usage(format!(
                    "{disk}: choose one with --instance"
                )));
            }
        })
    }

    pub fn conclusion(&self, end: CommandEnd, plan: &DetachPlan) -> Conclusion {
        use CommandResult::{Detached, NothingToDo, TimedOut};
        let because = |result, text, why: Reason| {
            Conclusion::new(result, why.code(), format!("{text}: {why}"))
        };
        match end {
            CommandEnd::Done(why) => because(Detached, "detached", why),
            CommandEnd::NothingToDo(why) => because(NothingToDo, "nothing to do", why),
            CommandEnd::TimedOut(why) => because(
                TimedOut,
                "timed out, though the detach may still finish",
                why,
            ),
            CommandEnd::Stopped(why) => match (&plan.proposal, self.pv) {
                (Proposal::Drifted(node), Some(pv)) => self.drifted(plan, node, pv),
                _ => Conclusion::stopped(&why, format!("{why}{}", self.advice(&why, plan))),
            },
        }
    }

    fn drifted(&self, plan: &DetachPlan, node: &NodeName, pv: &PvName) -> Conclusion {
        let place = match &plan.evidence.volume {
            Lookup::Found(disk) if !disk.attachments.is_empty() => "is not on that machine",
            _ => "is attached nowhere",
        };
        let message = format!(
            "the disk {place}, although Kubernetes says that it is attached to {node}, so there is nothing to detach. To have it attached again, run: {}",
            self.invocation.line(&format!("reattach pv/{pv}"))
        );
        Conclusion::new(CommandResult::Refused, "drift", message)
    }

    fn advice(&self, why: &Reason, plan: &DetachPlan) -> String {
        let was_live =
            (plan.evidence.holder(self.repair.now())).is_some_and(|it| it.state == State::Live);
        match why {
            Reason::HolderMayWrite(_) if was_live => format!("; {}", self.way_off_a_live_machine(plan)),
            Reason::HolderMayWrite(_) => format!("; it has started since the plan was made{}", self.explain()),
            Reason::VolumeMissing => {
                "; check the account and the region, and if the disk is deleted, restore it from a snapshot or delete its pods".to_owned()
            }
            Reason::ScopeUnproven(_) => "; see --profile and --region".to_owned(),
            why if why.is_fault() => String::new(),
            _ => self.explain(),
        }
    }
}
