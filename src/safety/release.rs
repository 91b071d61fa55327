//! Whether a node is dead, so that its pods and volumes may move; and when it is back.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;

use super::limits::{READS_APART, SILENCE_REPORTED, TAINT_GRACE};
use super::{
    Access, AttachRecord, Change, Instance, InstanceId, Lookup, Machine, MachineEvidence,
    MachineRef, NodeInfo, Now, PersistentVolume, Pod, PodStage, Policy, Reason, Release,
    Restraints, Span, State, TaintEffect, Verdict, Volume, VolumeAttachment, VolumeId,
};

/// One of our driver's attachments to the node.
#[derive(Clone, Debug)]
pub struct HeldVolume {
    pub attachment: Arc<VolumeAttachment>,
    pub pv: Option<Arc<PersistentVolume>>,
    /// The cloud's record, read only with fresh evidence.
    pub disk: Option<Lookup<Volume>>,
}

impl HeldVolume {
    pub fn volume(&self) -> Option<&VolumeId> {
        let recorded = self.attachment.record.as_ref().map(|it| &it.volume);
        self.pv.as_ref().map(|it| &it.volume).or(recorded)
    }

    /// The cloud's record, if Kubernetes believes that this node alone has the volume.
    pub(super) fn exclusive_disk(&self) -> Option<&Volume> {
        let single = self
            .pv
            .as_ref()
            .is_none_or(|it| it.access != Access::MultiNode);
        (self.disk.as_ref()?.found())
            .filter(|it| single && !it.shared && self.attachment.is_established())
    }

    /// With no PV we cannot tell, and wait for Kubernetes to clear the deleted Node's pods.
    fn may_be_used_by(&self, pod: &Pod) -> bool {
        self.pv.is_none() || self.is_used_by(pod)
    }

    fn is_used_by(&self, pod: &Pod) -> bool {
        self.pv.as_ref().is_some_and(|it| pod.uses(it))
    }
}

#[derive(Clone, Debug)]
pub struct NodeEvidence {
    /// When the reads began.
    pub read_at: Now,
    /// Whether the cluster was read past our cache, with pods, and the volumes from the cloud.
    pub fresh: bool,
    /// `None` if the Node is deleted.
    pub node_info: Option<NodeInfo>,
    pub held: Vec<HeldVolume>,
    pub machines: Vec<MachineEvidence>,
    pub in_scope: bool,
    pub pods: Vec<Pod>,
    pub restraints: Restraints,
}

/// Machines, each with the earliest time at which it is known to have existed.
pub type Identities = BTreeMap<InstanceId, Option<Timestamp>>;

impl NodeEvidence {
    /// Whether the verdict depends on the cloud. While all is well it is never asked.
    pub fn needs_cloud(&self, now: Now) -> bool {
        !self.held.is_empty() && self.node_info.as_ref().is_none_or(|it| it.is_suspect(now))
    }

    /// Every machine that this node is, or was, by any account.
    pub fn identities(&self) -> Result<Identities, Reason> {
        let mut named = Vec::new();
        if let Some(node_info) = &self.node_info {
            // Old records cannot speak for a machine that has just taken the name.
            node_info.instance().ok_or(Reason::Unidentified)?;
            named.extend([
                (node_info.node.provider.clone(), node_info.node.created),
                (node_info.registered.clone(), None),
            ]);
        }
        for held in &self.held {
            named.push((held.attachment.published_to.clone(), None));
            let record = held.attachment.record.iter();
            named.extend(record.map(|it| (MachineRef::Id(it.instance.clone()), Some(it.at))));
            if let Some(Lookup::Failed(fault)) = &held.disk {
                return Err(Reason::CloudUnreadable(fault.clone()));
            }
            let holders = held
                .exclusive_disk()
                .into_iter()
                .flat_map(|it| &it.attachments);
            named.extend(holders.map(|it| {
                (
                    it.instance
                        .clone()
                        .map_or(MachineRef::Foreign, MachineRef::Id),
                    it.since,
                )
            }));
        }
        let mut identities = Identities::new();
        for (machine, existed) in named {
            match machine {
                MachineRef::Absent => {}
                MachineRef::Foreign => return Err(Reason::Unidentified),
                MachineRef::Id(id) => {
                    let known = identities.entry(id).or_default();
                    *known = known.iter().copied().chain(existed).min();
                }
            }
        }
        if identities.is_empty() {
            Err(Reason::Unidentified)
        } else {
            Ok(identities)
        }
    }

    pub(super) fn judged(&self, now: Now) -> Result<Vec<(Machine, &MachineEvidence)>, Reason> {
        let judge = |id| {
            let facts = self
                .machines
                .iter()
                .find(|it| it.id == id)
                .ok_or(Reason::Reading)?;
            match (facts.judge(self.in_scope, now), &facts.lookup) {
                (_, Lookup::Failed(fault)) => Err(Reason::CloudUnreadable(fault.clone())),
                (machine, _) if machine.state == State::Unknown => {
                    Err(Reason::HolderUnknown(machine))
                }
                (machine, _) => Ok((machine, facts)),
            }
        };
        self.identities()?.into_keys().map(judge).collect()
    }

    /// Records for the attachments whose machine stopped before their boot was recorded. Any boot
    /// that follows a stop is a reboot, so the last one that the Node shows will do. Without it, a
    /// detach that is still stuck when the machine starts again could never be forced.
    pub fn missing_records(&self, now: Now) -> Vec<(Arc<VolumeAttachment>, AttachRecord)> {
        let record = |held: &HeldVolume| {
            let (attachment, node_info) = (&held.attachment, self.node_info.as_ref()?);
            let (instance, old) = (attachment.instance()?, attachment.current_record());
            let machine = self.machines.iter().find(|it| it.id == *instance)?;
            let missing = old.is_none_or(|it| it.boot.is_none())
                && attachment.attached
                && machine.judge(self.in_scope, now).state == State::Off;
            let record = AttachRecord {
                volume: held.volume()?.clone(),
                instance: instance.clone(),
                boot: Some(node_info.node.boot.clone()?),
                at: old.map_or(now.wall, |it| it.at),
            };
            missing.then(|| (Arc::clone(attachment), record))
        };
        self.held.iter().filter_map(record).collect()
    }

    pub fn volumes(&self) -> impl Iterator<Item = &VolumeId> {
        self.held.iter().filter_map(HeldVolume::volume)
    }

    /// A volume of the cluster that would be lost if `instance` were deleted.
    pub(super) fn deleted_with(&self, instance: &Instance) -> Option<&VolumeId> {
        let listed = self
            .node_info
            .iter()
            .flat_map(|it| it.node.attached.iter().chain(&it.node.in_use));
        (self.volumes().chain(listed)).find(|it| instance.deleted_with_machine.contains(it))
    }

    pub fn pods_with_our_volumes(&self) -> impl Iterator<Item = &Pod> {
        self.pods
            .iter()
            .filter(|pod| self.held.iter().any(|it| it.is_used_by(pod)))
    }

    pub fn summary(&self, now: Now) -> String {
        let node = match &self.node_info {
            None => "the Node is deleted".to_owned(),
            Some(NodeInfo {
                heartbeat: Some(heartbeat),
                ..
            }) => format!("last heartbeat seen {} ago", Span(heartbeat.silence(now))),
            Some(_) => "heartbeats cannot be read".to_owned(),
        };
        let machines = self
            .machines
            .iter()
            .map(|it| it.judge(self.in_scope, now).to_string());
        std::iter::once(node)
            .chain(machines)
            .collect::<Vec<_>>()
            .join("; ")
    }
}

type Changes = Verdict<Vec<Change>>;

pub fn decide_release(evidence: &NodeEvidence, policy: &Policy, now: Now) -> Changes {
    release(evidence, policy, now).unwrap_or_else(Verdict::refuse)
}

fn release(evidence: &NodeEvidence, policy: &Policy, now: Now) -> Result<Changes, Reason> {
    let wait = |reason| Ok(Verdict::wait(now.instant + READS_APART, reason));
    if let Some(node_info) = &evidence.node_info {
        let heartbeat = node_info
            .heartbeat
            .ok_or(Reason::MissingRight("watch leases in kube-node-lease"))?;
        let marked = node_info.node.tainted_by_us || node_info.node.release.is_some();
        let renewed_since = |release: &Release| {
            heartbeat.renewed.is_some()
                && heartbeat.renewed != release.heartbeat
                && !heartbeat.is_overdue(now)
        };
        if marked
            && node_info
                .node
                .release
                .as_ref()
                .map_or_else(|| heartbeat.is_alive(now), renewed_since)
        {
            return Ok(untaint(evidence, node_info, now));
        }
        if marked && (evidence.held.is_empty() || !heartbeat.is_overdue(now)) {
            return wait(Reason::Released);
        }
        if !heartbeat.is_overdue(now) {
            return if evidence.needs_cloud(now) {
                wait(Reason::Watching)
            } else {
                Ok(Verdict::done(Reason::Watching))
            };
        }
    }
    if evidence.held.is_empty() {
        return Ok(Verdict::done(Reason::Released));
    }
    let machines = evidence.judged(now)?;
    if let Some((live, _)) = machines.iter().find(|(it, _)| it.state == State::Live) {
        return match evidence
            .node_info
            .as_ref()
            .filter(|it| it.instance() == Some(&live.id))
        {
            Some(node_info) if node_info.node.tainted_by_us => {
                Ok(untaint(evidence, node_info, now))
            }
            Some(NodeInfo {
                heartbeat: Some(heartbeat),
                ..
            }) if heartbeat.silence(now) < SILENCE_REPORTED => wait(Reason::Watching),
            Some(_) => Err(Reason::NodeSilent(live.clone())),
            None => Err(Reason::HolderMayWrite(live.clone())),
        };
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
        return wait(Reason::Leaving(machine.clone()));
    }
    if dying
        .clone()
        .any(|(_, facts)| now.instant < facts.unchanged_since(now) + policy.grace())
    {
        return wait(Reason::StillDying {
            machine: machine.clone(),
            grace: Span(policy.grace()),
        });
    }
    if !evidence.fresh {
        return Ok(Verdict::recheck());
    }
    evidence.restraints.check(policy)?;
    if let Some(reason) = dying.find_map(|(machine, facts)| still_holds(evidence, machine, facts)) {
        // Pulling its disks is worth the risk only if its pods can then move.
        pods_left(evidence, machine)?;
        return if matches!(reason, Reason::StuckDying(_)) {
            wait(reason)
        } else {
            Err(reason)
        };
    }
    evacuate(evidence, machine.clone(), now)
}

/// A machine that may still write is released only once it has no volume left to write to.
fn still_holds(
    evidence: &NodeEvidence,
    machine: &Machine,
    facts: &MachineEvidence,
) -> Option<Reason> {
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
        return Some(Reason::OtherVolumes(machine.clone()));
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
    holds.then(|| Reason::StuckDying(machine.clone()))
}

/// One step at a time, each on evidence read after the last: taint, pods, attachments.
fn evacuate(evidence: &NodeEvidence, machine: Machine, now: Now) -> Result<Changes, Reason> {
    let act = |changes, reason| Ok(Verdict::act(changes, evidence.read_at, reason));
    if let Some(NodeInfo {
        node, heartbeat, ..
    }) = &evidence.node_info
    {
        // Kubernetes evicts by name for that taint, and could hit the replacement of a pod of ours.
        if node.foreign_taint == Some(TaintEffect::NoExecute) {
            return Err(Reason::ForeignTaint);
        }
        if !node.tainted_by_us && node.foreign_taint.is_none() {
            let release = Release {
                attachments: evidence
                    .held
                    .iter()
                    .map(|it| it.attachment.name.clone())
                    .collect(),
                heartbeat: heartbeat.and_then(|it| it.renewed),
            };
            return act(
                vec![Change::Taint(Arc::clone(node), release)],
                Reason::Taint(machine),
            );
        }
    }
    let deletable: Vec<&Pod> = remaining_pods(evidence)
        .filter(|it| it.may_be_deleted())
        .collect();
    if !deletable.is_empty() {
        return act(
            deletable
                .into_iter()
                .cloned()
                .map(Change::DeletePod)
                .collect(),
            Reason::DeletePods(machine),
        );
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
        return act(unused, Reason::DeleteAttachments(machine));
    }
    pods_left(evidence, &machine)?;
    Ok(Verdict::wait(
        now.instant + READS_APART,
        Reason::Leaving(machine),
    ))
}

fn remaining_pods(evidence: &NodeEvidence) -> impl Iterator<Item = &Pod> {
    evidence
        .pods_with_our_volumes()
        .filter(|it| it.stage != PodStage::ForceDeleted)
}

fn pods_left(evidence: &NodeEvidence, machine: &Machine) -> Result<(), Reason> {
    let left: Vec<String> = remaining_pods(evidence)
        .filter(|it| !it.may_be_deleted())
        .map(Pod::to_string)
        .collect();
    if left.is_empty() {
        return Ok(());
    }
    Err(Reason::PodsLeft {
        machine: machine.clone(),
        pods: left.join(", "),
    })
}

/// Allowed even when paused or opted out: a taint must not outlive its cause.
fn untaint(evidence: &NodeEvidence, node_info: &NodeInfo, now: Now) -> Changes {
    let node = &node_info.node;
    let released = |name| {
        node.release
            .as_ref()
            .is_none_or(|it| it.attachments.contains(name))
    };
    // A pod that came back now would only wait for that detach, and its kubelet could no longer
    // tell us that the volume is not mounted. But a detach that is stuck must not cost the node.
    let is_heard = node_info.heartbeat.is_some_and(|it| it.is_heard(now));
    let keeps_it = |it: &VolumeAttachment| {
        let is_young = it.deleted_at.is_some_and(|at| now.is_near(at, TAINT_GRACE));
        it.deleting && (is_young || !is_heard)
    };
    let mut attachments = evidence.held.iter().map(|it| &it.attachment);
    if node.tainted_by_us && attachments.any(|it| released(&it.name) && keeps_it(it)) {
        return Verdict::wait(now.instant + READS_APART, Reason::TaintKept);
    }
    if evidence.restraints.deposed {
        return Verdict::refuse(Reason::NotLeading);
    }
    if !evidence.fresh {
        return Verdict::recheck();
    }
    Verdict::act(
        vec![Change::Untaint(Arc::clone(node))],
        evidence.read_at,
        Reason::Untaint,
    )
}
