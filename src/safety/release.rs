//! Whether a node is dead, so that its pods and volumes may move; and when it is back.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::limits::{READS_APART, SILENCE_REPORTED, TAINT_GRACE};
use super::pod_fate::{is_tainted, may_delete};
use super::{
    AttachmentName, Change, FollowUp, HeldBack, HeldVolume, Lookup, Machine, MachineEvidence, Node,
    NodeEvidence, NodeInfo, Now, Pod, PodStage, Policy, Reason, Release, Span, State, TaintEffect,
    Verdict, VolumeAttachment, WaitFor,
};

type Changes = Verdict<Vec<Change>>;

pub fn decide_release(evidence: &NodeEvidence, policy: &Policy, now: Now) -> Changes {
    match release(evidence, policy, now) {
        Ok(verdict) => verdict,
        Err(_) if is_only_presumed(evidence) => look_again(now, Reason::Watching),
        Err(reason) => Verdict::refuse(reason),
    }
}

/// Whether no volume is known to be on the node, so that nothing about it is worth a warning.
fn is_only_presumed(evidence: &NodeEvidence) -> bool {
    evidence.held.is_empty() && evidence.unattached.is_none()
}

/// What `status` says of one volume, which may have to stay while the node's others leave.
pub fn preview_release(
    evidence: &NodeEvidence,
    attachment: Option<&AttachmentName>,
    policy: &Policy,
    now: Now,
) -> Changes {
    let verdict = decide_release(evidence, policy, now);
    let is_dead = evidence.is_silent()
        && (evidence.judged(now)).is_ok_and(|it| it.iter().all(|it| it.0.state.cannot_write()));
    let held_back = HeldBack::of(evidence, policy, now);
    match attachment.and_then(|it| held_back.reason_for(it)) {
        Some(reason) if is_dead => Verdict::refuse(reason.clone()),
        _ => verdict,
    }
}

fn look_again(now: Now, reason: Reason) -> Changes {
    Verdict::wait(now.instant + READS_APART, WaitFor::NextTry, reason)
}

/// The verdict for a node whose kubelet may still be running, or that has nothing left to release.
fn unless_silent(evidence: &NodeEvidence, node_info: &NodeInfo, now: Now) -> Option<Changes> {
    let Some(heartbeat) = node_info.heartbeat else {
        let right = "watch leases in kube-node-lease";
        return Some(Verdict::refuse(Reason::MissingRight(right)));
    };
    let is_silent = evidence.is_silent();
    let has_ended = is_silent || evidence.saw_kubelets_machine_stop(now);
    let is_back = match &node_info.node.release {
        Some(release) => {
            heartbeat.renewed.is_some() && heartbeat.renewed != release.heartbeat && !is_silent
        }
        None => node_info.node.tainted_by_us && heartbeat.is_alive(now),
    };
    if is_back {
        Some(untaint(evidence, node_info, now))
    } else if node_info.is_released() && (!evidence.may_have_volumes() || !has_ended) {
        Some(look_again(now, Reason::Released))
    } else if has_ended {
        None
    } else if evidence.needs_cloud(now) {
        Some(look_again(now, Reason::Watching))
    } else {
        Some(Verdict::done(Reason::Watching))
    }
}

fn release(evidence: &NodeEvidence, policy: &Policy, now: Now) -> Result<Changes, Reason> {
    let node_info = evidence.node_info.as_ref();
    if let Some(verdict) = node_info.and_then(|it| unless_silent(evidence, it, now)) {
        return Ok(verdict);
    }
    if !evidence.may_have_volumes() {
        return Ok(Verdict::done(Reason::Released));
    }
    let machines = evidence.judged(now)?;
    if let Some((live, _)) = machines.iter().find(|(it, _)| it.state == State::Live) {
        let heard = evidence.heartbeat().map_or(now.instant, |it| it.changed_at);
        return Ok(
            match node_info.filter(|it| it.instance() == Some(&live.id)) {
                Some(it) if it.node.tainted_by_us => untaint(evidence, it, now),
                _ if is_only_presumed(evidence) => look_again(now, Reason::Watching),
                Some(_) if !evidence.is_long_silent() => {
                    Verdict::wait(heard + SILENCE_REPORTED, WaitFor::Silence, Reason::Watching)
                }
                Some(_) => {
                    Verdict::refuse(Reason::NodeSilent(live.clone())).with(FollowUp::ConsiderFence)
                }
                None => Verdict::refuse(Reason::HolderMayWrite(live.clone())),
            },
        );
    }
    let mut dying = machines.iter().filter(|(it, _)| it.state == State::Dying);
    let Some((machine, _)) = dying.clone().chain(&machines).next() else {
        return Err(Reason::Unidentified);
    };
    let deleted_by_detach = (evidence.held.iter()).map(|it| evidence.detach_deletes(it, now));
    if !evidence.may_have_unattached() {
        if let Some(mut reasons) = deleted_by_detach.collect::<Option<Vec<_>>>() {
            return Err(reasons.swap_remove(0));
        }
        if evidence.held.iter().all(|it| it.attachment.deleting) {
            return Ok(wait_for_detaches(machine, now));
        }
    }
    if is_only_presumed(evidence) && machine.state == State::Dying {
        return Ok(look_again(now, Reason::Watching));
    }
    let is_in_grace = |it: &MachineEvidence| now.instant < it.unchanged_since(now) + policy.grace();
    if dying.clone().any(|(_, facts)| is_in_grace(facts)) {
        let (wake, grace) = (FollowUp::WakeAttacher(machine.state), Span(policy.grace()));
        let machine = machine.clone();
        let reason = Reason::StillDying { machine, grace };
        return Ok(Verdict::wait(now.instant + READS_APART, WaitFor::Grace, reason).with(wake));
    }
    if !evidence.fresh {
        return Ok(Verdict::recheck());
    }
    evidence.restraints.check_node()?;
    let held_back = HeldBack::of(evidence, policy, now);
    // It could go on writing to the volume that stays.
    if let Some((cause, _)) = held_back.cause.clone().zip(dying.clone().next()) {
        return Err(cause);
    }
    let evacuation = Evacuation {
        evidence,
        held_back: &held_back,
        machine,
    };
    if let Some(verdict) = dying.find_map(|(it, facts)| still_holds(evidence, it, facts, now)) {
        // Pulling its disks is worth the risk only if its pods can then move.
        return Ok(evacuation.pods_left().unwrap_or(verdict));
    }
    Ok(evacuation.next_step(now))
}

/// A machine that may still write is released only once it has no volume left to write to.
fn still_holds(
    evidence: &NodeEvidence,
    machine: &Machine,
    facts: &MachineEvidence,
    now: Now,
) -> Option<Changes> {
    let known = |volume| evidence.held.iter().any(|it| it.volume() == Some(volume));
    let node = evidence.node_info.as_ref().map(|it| &it.node);
    // A Node does not list storage that needs no attach, such as a file share. Only its pods do.
    let has_other_storage = |pod: &Pod| {
        let ours = evidence.held.iter().filter(|it| it.is_used_by(pod));
        pod.has_inline_storage || BTreeSet::from_iter(&pod.claims).len() > ours.count()
    };
    // Our taint has Kubernetes force-delete any pod of the node that is terminating, not only ours.
    let may_be_replaced = |pod: &&Pod| {
        let is_ours = evidence.held.iter().any(|it| it.is_used_by(pod));
        (is_ours || node.is_some() && pod.has_controller() && !pod.is_daemon)
            && !matches!(pod.stage, PodStage::Finished | PodStage::ForceDeleted)
    };
    if (evidence.pods.iter().filter(may_be_replaced)).any(has_other_storage)
        || node.is_some_and(|it| it.has_other_volumes)
        || evidence.held.iter().any(|it| it.sourced_volume().is_none())
        || evidence.may_have_unattached()
    {
        return Some(Verdict::refuse(Reason::OtherVolumes(machine.clone())));
    }
    let listed = facts.lookup.found().into_iter().flat_map(|it| &it.volumes);
    let unaccounted =
        |volume| node.is_some_and(|it| it.attached.contains(volume) || it.in_use.contains(volume));
    let is_off_it = |held: &HeldVolume| match &held.disk {
        Some(Lookup::Found(disk)) => {
            !disk.in_use_by_nobody && disk.attachment_to(&machine.id).is_none()
        }
        Some(Lookup::NotFound) => true,
        Some(Lookup::Failed(_)) | None => false,
    };
    let holds = listed.into_iter().any(|it| known(it) || unaccounted(it))
        || !evidence.held.iter().all(is_off_it);
    let detach = FollowUp::DetachFrom(machine.id.clone());
    holds.then(|| look_again(now, Reason::StuckDying(machine.clone())).with(detach))
}

/// A node whose machines can no longer write, and what may leave it.
struct Evacuation<'a> {
    evidence: &'a NodeEvidence,
    held_back: &'a HeldBack,
    machine: &'a Machine,
}

impl Evacuation<'_> {
    /// One step at a time, each on evidence read after the last: taint, pods, attachments.
    fn next_step(&self, now: Now) -> Changes {
        let (evidence, machine) = (self.evidence, self.machine);
        let act = |changes, reason| Verdict::act(changes, evidence.read_at, reason);
        let node = evidence.node_info.as_ref().map(|it| &it.node);
        let cause = self.held_back.cause.clone();
        let has_leavers = self.leaving().next().is_some() || self.remaining_pods().next().is_some();
        if let Some(cause) = cause.clone().filter(|_| !has_leavers) {
            return Verdict::refuse(cause);
        }
        // Kubernetes evicts by name for that taint, and could hit the replacement of a pod of ours.
        if node.is_some_and(|it| it.foreign_taint == Some(TaintEffect::NoExecute)) {
            return Verdict::refuse(Reason::ForeignTaint);
        }
        let mut changes = Vec::new();
        if let Some(node) = node.filter(|_| !is_tainted(evidence)) {
            changes.extend(self.mark_unmounted(node));
            let Some(cause) = cause else {
                let attachments = evidence.held.iter().map(|it| it.attachment.name.clone());
                let release = Release {
                    attachments: attachments.collect(),
                    heartbeat: evidence.heartbeat().and_then(|it| it.renewed),
                };
                changes.insert(0, Change::Taint(Arc::clone(node), release));
                return act(changes, Reason::Taint(machine.clone()));
            };
            // With no taint of ours, only this keeps the scheduler from putting the pods back.
            if node.ready {
                let (machine, cause) = (machine.clone(), Box::new(cause));
                return look_again(now, Reason::AwaitingNotReady { machine, cause });
            }
        }
        let pods = self.remaining_pods().filter(|it| self.may_delete(it));
        let pods = Vec::from_iter(pods.cloned().map(Change::DeletePod));
        if !pods.is_empty() {
            return act(
                [changes, pods].concat(),
                Reason::DeletePods(machine.clone()),
            );
        }
        // With no taint to go by, Kubernetes may wait six minutes for an unmount.
        let is_unused = |held: &&HeldVolume| {
            !held.attachment.deleting && !evidence.pods.iter().any(|it| held.may_be_used_by(it))
        };
        let unused = (self.leaving().filter(is_unused))
            .filter(|_| !is_tainted(evidence))
            .map(|held| Change::DeleteAttachment(Arc::clone(&held.attachment)));
        let unused = Vec::from_iter(unused);
        if !unused.is_empty() {
            let reason = Reason::DeleteAttachments(machine.clone());
            return act([changes, unused].concat(), reason);
        }
        (self.pods_left()).unwrap_or_else(|| wait_for_detaches(machine, now))
    }

    fn leaving(&self) -> impl Iterator<Item = &HeldVolume> {
        self.held_back.others(self.evidence)
    }

    /// Without it, Kubernetes takes up to a minute to notice a detach from a Node that has no taint,
    /// or that is deleted before its pods are.
    fn mark_unmounted(&self, node: &Arc<Node>) -> Option<Change> {
        let volumes = self.leaving().filter_map(HeldVolume::volume);
        let in_use = Vec::from_iter(volumes.filter(|it| node.in_use.contains(it)).cloned());
        (self.evidence.may_mark_unmounted && !in_use.is_empty())
            .then(|| Change::MarkUnmounted(Arc::clone(node), in_use))
    }

    fn remaining_pods(&self) -> impl Iterator<Item = &Pod> {
        (self.evidence.pods_with_our_volumes())
            .filter(|it| it.stage != PodStage::ForceDeleted && !self.held_back.has_pod(it))
    }

    fn may_delete(&self, pod: &Pod) -> bool {
        may_delete(pod, self.evidence, self.held_back)
    }

    fn pods_left(&self) -> Option<Changes> {
        let left = self.remaining_pods().filter(|it| !self.may_delete(it));
        let left = Vec::from_iter(left.map(Pod::to_string));
        let reason = Reason::PodsLeft {
            machine: self.machine.clone(),
            pods: left.join(", "),
        };
        let wake = FollowUp::WakeAttacher(self.machine.state);
        (!left.is_empty()).then(|| Verdict::refuse(reason).with(wake))
    }
}

/// The sidecar may have refused these detaches while the machine was Live, so the attacher is woken.
fn wait_for_detaches(machine: &Machine, now: Now) -> Changes {
    look_again(now, Reason::Leaving(machine.clone())).with(FollowUp::WakeAttacher(machine.state))
}

/// Allowed even when paused or opted out, or a healthy node would stay out of service.
fn untaint(evidence: &NodeEvidence, node_info: &NodeInfo, now: Now) -> Changes {
    let node = &node_info.node;
    let released = |name| {
        node.release
            .as_ref()
            .is_none_or(|it| it.attachments.contains(name))
    };
    // A pod that came back now would only wait for that detach, and its kubelet could no longer
    // tell us that the volume is not mounted. But a stuck detach must not keep the node out of service.
    let is_heard = node_info.heartbeat.is_some_and(|it| it.is_heard(now));
    let keeps_it = |it: &VolumeAttachment| {
        let is_young = it.deleted_at.is_some_and(|at| now.is_near(at, TAINT_GRACE));
        it.deleting && (is_young || !is_heard)
    };
    let mut attachments = evidence.held.iter().map(|it| &it.attachment);
    if node.tainted_by_us && attachments.any(|it| released(&it.name) && keeps_it(it)) {
        return look_again(now, Reason::TaintKept);
    }
    if evidence.restraints.lost_leadership {
        return Verdict::refuse(Reason::NotLeading);
    }
    if !evidence.fresh {
        return Verdict::recheck();
    }
    let changes = vec![Change::Untaint(Arc::clone(node))];
    Verdict::act(changes, evidence.read_at, Reason::Untaint).with(FollowUp::RecordMountBoots)
}
