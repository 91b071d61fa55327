//! The findings that start from a pod that uses the volume.

use jiff::SignedDuration;

use super::checks::Checks;
use crate::cluster::{AttachmentStage, PodDetails};
use crate::diagnose::problem::Problem;
use crate::diagnose::volume_info::{is_live, is_waiting};
use crate::safety::{NodeName, PodStage, Reason, escaped};

/// Room for the clocks of a node and the cloud to differ.
const CLOCKS_APART: SignedDuration = SignedDuration::from_secs(30);

impl Checks<'_> {
    pub fn pod(&mut self, pod: &PodDetails) {
        let info = self.info;
        let Some(node) = &pod.node else {
            return self.unplaced(pod);
        };
        self.dead_mount(pod, node);
        if info.node(node).is_none() && info.attachment_on(node).is_none() {
            // No other pod waits to take the place of a DaemonSet's.
            return self.push_for(
                pod,
                pod.pod.is_daemon,
                Problem::OrphanedPod(pod.pod.to_string()),
                None,
            );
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
            self.obstacles(node, pod.since);
        }
        if pod.pod.stage == PodStage::Waiting && !is_down {
            self.unmounted(pod, node);
        }
        // A Node lists only the volumes that need an attach as in use.
        let may_be_mounted = match info.needs_attach {
            true => info.is_in_use_on(node),
            false => info.volume.as_ref().is_some_and(|it| !it.is_local),
        };
        if pod.ended_at.is_some() && self.has_lasted(pod.ended_at) && may_be_mounted && !is_down {
            let problem = Problem::UnmountStuck(pod.pod.to_string());
            self.push_for(pod, false, problem, pod.ended_at);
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
        // A node that seems to be heard has a clock that is not far behind ours.
        let is_running = pod.pod.stage == PodStage::Running && info.is_heard(node, self.now);
        let started = pod.running_since.filter(|_| is_running);
        let is_attached_again = (info.attached_at(node).zip(started))
            .is_some_and(|(at, started)| at.duration_since(started) > CLOCKS_APART);
        let (message, since) = match event {
            Some(event) => (escaped(&event.message), Some(event.first)),
            None if is_on_record || is_attached_again => {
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
                self.add(problem, Some(&holder.node), pod.since);
            } else if self.has_lasted(pod.since) {
                let why = match there().any(|it| it.pod.stage == PodStage::Terminating) {
                    true => "its pod is still terminating",
                    false => "the kubelet has not unmounted it",
                };
                self.add(Problem::StillHeld(why), Some(&holder.node), pod.since);
            }
        }
    }

    fn unasked(&mut self, pod: &PodDetails, node: &NodeName) {
        let info = self.info;
        let is_unasked = match info.is_single_node() {
            true => info.attachments.is_empty(),
            false => info.attachment_on(node).is_none(),
        };
        if info.needs_attach
            && is_unasked
            && !info.is_attached_as_another
            && self.has_lasted(pod.since)
        {
            let problem =
                Problem::AttachStuck(": Kubernetes has made no VolumeAttachment".to_owned());
            self.add(problem, Some(node), pod.since);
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
