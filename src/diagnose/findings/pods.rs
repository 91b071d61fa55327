//! The findings that start from a pod that uses the volume.

use jiff::SignedDuration;

use super::checks::Checks;
use crate::cluster::{AttachmentStage, PodDetails};
use crate::diagnose::problem::Problem;
use crate::diagnose::volume_info::{is_live, is_waiting};
use crate::safety::{NodeName, PodStage, Reason, escaped};

/// Room for the clocks of a node, the API server and the cloud to differ.
const CLOCKS_APART: SignedDuration = SignedDuration::from_secs(30);

impl Checks<'_> {
    pub fn pod(&mut self, pod: &PodDetails) {
        let info = self.info;
        let Some(node) = &pod.node else {
            return self.unplaced(pod);
        };
        self.dead_mount(pod, node);
        if info.node(node).is_none() && info.attachment_on(node).is_none() {
            return self.push_for(pod, false, Problem::OrphanedPod(pod.pod.to_string()), None);
        }
        // A volume that needs no attach keeps its pod on a dead node as any other does.
        if info.attachment_on(node).is_none()
            && !info.needs_attach
            && info.volume.as_ref().is_some_and(|it| !it.is_local)
            && pod.pod.would_be_replaced()
        {
            self.node_down(node);
        }
        let is_down = info.is_down(node, self.now);
        if is_waiting(pod) {
            self.held_for_another(pod, node);
            self.unasked(pod, node);
        }
        if is_waiting(pod) && !is_down {
            self.obstacles(node, pod.created);
        }
        if pod.pod.stage == PodStage::Waiting && !is_down {
            self.unmounted(pod, node);
        }
        // The kubelet removes a pod once its containers have ended and its volumes are unmounted.
        if pod.pod.stage == PodStage::Terminating
            && pod.running_since.is_none()
            && !is_down
            && info.is_in_use_on(node)
            && info.pods_on(node).all(|it| !is_live(it))
            && self.has_lasted(pod.deleted_at)
        {
            let problem = Problem::UnmountStuck(pod.pod.to_string());
            self.push_for(pod, false, problem, pod.deleted_at);
        }
    }

    fn dead_mount(&mut self, pod: &PodDetails, node: &NodeName) {
        let info = self.info;
        let event = info.restart_events.iter().find(|it| {
            let restarted = pod.running_since.is_some_and(|since| since > it.last);
            it.pod == pod.pod.uid && !restarted
        });
        let attachment = info.attachment_on(node).map(|it| &it.details);
        let boot = info.node(node).map(|it| &it.boot);
        let is_on_record = (attachment.iter().flat_map(|it| &it.broken_pods))
            .any(|it| Some(&it.boot) == boot && it.has(&pod.pod));
        // Someone may have pulled the disk and put it back while no controller was looking.
        let running = pod
            .running_since
            .filter(|_| pod.pod.stage == PodStage::Running);
        let in_use_since = running.zip(attachment.and_then(|it| it.since));
        let attached_again = info.attached_at(node).filter(|at| {
            in_use_since.is_some_and(|(a, b)| at.duration_since(a.max(b)) > CLOCKS_APART)
        });
        let (message, since) = match event {
            Some(event) => (escaped(&event.message), Some(event.first)),
            None if is_on_record || attached_again.is_some() => {
                (Reason::PodNeedsRestart.to_string(), info.attached_at(node))
            }
            None => return,
        };
        self.push_for(pod, false, Problem::DeadMount(message), since);
    }

    /// The pod waits, and a live node has the volume for another pod, or for none.
    fn held_for_another(&mut self, pod: &PodDetails, node: &NodeName) {
        let info = self.info;
        let elsewhere = info.attachments.iter().map(|it| &it.details).filter(|it| {
            it.node != *node
                && it.stage == AttachmentStage::Attached
                && !info.is_down(&it.node, self.now)
                && !(info.is_off(&it.node) && info.is_unwanted_on(&it.node))
                && info.is_single_node()
        });
        for holder in Vec::from_iter(elsewhere) {
            let there = || info.pods_on(&holder.node);
            if let Some(rival) = there().find(|it| is_live(it)) {
                let pods = format!("{} on {} and {} on {node}", rival.pod, holder.node, pod.pod);
                let problem = Problem::TwoPods {
                    scope: "node",
                    pods,
                };
                self.add(problem, Some(&holder.node), pod.created);
            } else if self.has_lasted(pod.created) {
                let why = match there().any(|it| it.pod.stage == PodStage::Terminating) {
                    true => "its pod is still terminating",
                    false => "the kubelet has not unmounted it",
                };
                self.add(Problem::StillHeld(why), Some(&holder.node), pod.created);
            }
        }
    }

    fn unasked(&mut self, pod: &PodDetails, node: &NodeName) {
        let info = self.info;
        let is_unasked = match info.is_single_node() {
            true => info.attachments.is_empty(),
            false => info.attachment_on(node).is_none(),
        };
        if info.needs_attach && is_unasked && self.has_lasted(pod.created) {
            let problem =
                Problem::AttachStuck(": Kubernetes has made no VolumeAttachment".to_owned());
            self.add(problem, Some(node), pod.created);
        }
    }

    /// The volume is on the node, and the pod still waits. Only an Event tells which volume it waits for.
    fn unmounted(&mut self, pod: &PodDetails, node: &NodeName) {
        let info = self.info;
        let attachment = info.attachment_on(node).map(|it| &it.details);
        let is_there = attachment.map_or(!info.needs_attach, |it| {
            it.stage == AttachmentStage::Attached
        });
        if pod.awaits_mounts.is_none() || !is_there {
            return;
        }
        let since = pod.awaits_mounts.max(attachment.and_then(|it| it.since));
        let failures = info
            .mount_failures
            .iter()
            .filter(|it| it.pod == pod.pod.uid && Some(it.last) >= since);
        let (error, is_note) = match failures.max_by_key(|it| it.last) {
            // The first try often comes a moment before the device does, so an error alone is no sign.
            Some(it) => (escaped(&it.error), !self.has_lasted(since)),
            None if self.has_lasted(since) => (
                "no error is reported, and the pod may be waiting for something else".to_owned(),
                true,
            ),
            None => return,
        };
        self.push_for(pod, is_note, Problem::MountStuck(error), since);
    }
}
