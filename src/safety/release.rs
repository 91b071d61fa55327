//! Whether a node is dead, so that its pods and volumes may move; and when it is back.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::limits::{READS_APART, SILENCE_REPORTED, TAINT_GRACE};
use super::{
    Change, FollowUp, HeldVolume, Lookup, Machine, MachineEvidence, NodeEvidence, NodeInfo, Now,
    Pod, PodStage, Policy, Reason, Release, Span, State, TaintEffect, Verdict, VolumeAttachment,
    WaitFor,
};

type Changes = Verdict<Vec<Change>>;

pub fn decide_release(evidence: &NodeEvidence, policy: &Policy, now: Now) -> Changes {
    release(evidence, policy, now).unwrap_or_else(Verdict::refuse)
}

fn look_again(now: Now, reason: Reason) -> Changes {
    Verdict::wait(now.instant + READS_APART, WaitFor::NextTry, reason)
}

/// The verdict for a node whose kubelet is not silent, or that has nothing left to release.
fn unless_silent(evidence: &NodeEvidence, node_info: &NodeInfo, now: Now) -> Option<Changes> {
    let Some(heartbeat) = node_info.heartbeat else {
        let right = "watch leases in kube-node-lease";
        return Some(Verdict::refuse(Reason::MissingRight(right)));
    };
    let is_silent = heartbeat.is_overdue(now);
    let is_back = match &node_info.node.release {
        Some(release) => {
            heartbeat.renewed.is_some() && heartbeat.renewed != release.heartbeat && !is_silent
        }
        None => node_info.node.tainted_by_us && heartbeat.is_alive(now),
    };
    if is_back {
        Some(untaint(evidence, node_info, now))
    } else if node_info.is_released() && (evidence.held.is_empty() || !is_silent) {
        Some(look_again(now, Reason::Released))
    } else if is_silent {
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
    if evidence.held.is_empty() {
        return Ok(Verdict::done(Reason::Released));
    }
    let machines = evidence.judged(now)?;
    if let Some((live, _)) = machines.iter().find(|(it, _)| it.state == State::Live) {
        let is_brief = (evidence.heartbeat()).is_some_and(|it| it.silence(now) < SILENCE_REPORTED);
        return Ok(
            match node_info.filter(|it| it.instance() == Some(&live.id)) {
                Some(it) if it.node.tainted_by_us => untaint(evidence, it, now),
                Some(_) if is_brief => look_again(now, Reason::Watching),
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
    // Such a volume cannot move, so a release would only cost its pod.
    for (machine, facts) in &machines {
        if let Some(volume) = evidence.volumes().find(|it| facts.detach_deletes(it)) {
            let (volume, machine) = (volume.clone(), machine.clone());
            return Err(Reason::DetachDeletes { volume, machine });
        }
    }
    if evidence.held.iter().all(|it| it.attachment.deleting) {
        return Ok(wait_for_detaches(machine, now));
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
    evidence.restraints.check(policy)?;
    if let Some(verdict) = dying.find_map(|(it, facts)| still_holds(evidence, it, facts, now)) {
        // Pulling its disks is worth the risk only if its pods can then move.
        return Ok(pods_left(evidence, machine).unwrap_or(verdict));
    }
    Ok(evacuate(evidence, machine, now))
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
        (is_ours || node.is_some() && pod.has_controller && !pod.is_daemon)
            && !matches!(pod.stage, PodStage::Finished | PodStage::ForceDeleted)
    };
    if (evidence.pods.iter().filter(may_be_replaced)).any(has_other_storage)
        || node.is_some_and(|it| it.has_other_volumes)
        || evidence.held.iter().any(|it| it.volume().is_none())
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

/// One step at a time, each on evidence read after the last: taint, pods, attachments.
fn evacuate(evidence: &NodeEvidence, machine: &Machine, now: Now) -> Changes {
    let act = |changes, reason| Verdict::act(changes, evidence.read_at, reason);
    if let Some(NodeInfo { node, .. }) = &evidence.node_info {
        // Kubernetes evicts by name for that taint, and could hit the replacement of a pod of ours.
        if node.foreign_taint == Some(TaintEffect::NoExecute) {
            return Verdict::refuse(Reason::ForeignTaint);
        }
        if !node.tainted_by_us && node.foreign_taint.is_none() {
            let attachments = evidence.held.iter().map(|it| it.attachment.name.clone());
            let release = Release {
                attachments: attachments.collect(),
                heartbeat: evidence.heartbeat().and_then(|it| it.renewed),
            };
            let taint = Change::Taint(Arc::clone(node), release);
            return act(vec![taint], Reason::Taint(machine.clone()));
        }
    }
    let deletable = remaining_pods(evidence).filter(|it| it.may_be_deleted());
    let deletions: Vec<Change> = deletable.cloned().map(Change::DeletePod).collect();
    if !deletions.is_empty() {
        return act(deletions, Reason::DeletePods(machine.clone()));
    }
    // With no Node to taint, Kubernetes would wait six minutes for an unmount.
    let unused: Vec<Change> = (evidence.held.iter())
        .filter(|_| evidence.node_info.is_none())
        .filter(|held| {
            !held.attachment.deleting && !evidence.pods.iter().any(|it| held.may_be_used_by(it))
        })
        .map(|held| Change::DeleteAttachment(Arc::clone(&held.attachment)))
        .collect();
    if !unused.is_empty() {
        return act(unused, Reason::DeleteAttachments(machine.clone()));
    }
    pods_left(evidence, machine).unwrap_or_else(|| wait_for_detaches(machine, now))
}

/// The sidecar may have refused these detaches while the machine was Live, so the attacher is woken.
fn wait_for_detaches(machine: &Machine, now: Now) -> Changes {
    look_again(now, Reason::Leaving(machine.clone())).with(FollowUp::WakeAttacher(machine.state))
}

fn remaining_pods(evidence: &NodeEvidence) -> impl Iterator<Item = &Pod> {
    evidence
        .pods_with_our_volumes()
        .filter(|it| it.stage != PodStage::ForceDeleted)
}

fn pods_left(evidence: &NodeEvidence, machine: &Machine) -> Option<Changes> {
    let left: Vec<String> = remaining_pods(evidence)
        .filter(|it| !it.may_be_deleted())
        .map(Pod::to_string)
        .collect();
    let reason = Reason::PodsLeft {
        machine: machine.clone(),
        pods: left.join(", "),
    };
    (!left.is_empty()).then(|| Verdict::refuse(reason).with(FollowUp::WakeAttacher(machine.state)))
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
