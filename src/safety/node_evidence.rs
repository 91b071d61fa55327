//! What is known of one node: its Node, its machines, and the volumes and pods on it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use jiff::Timestamp;

use super::limits::{CLOCK_SKEW, LAST_HEARTBEAT, NEW_MACHINE};
use super::{
    AccessMode, AttachRecord, ClaimName, Heartbeat, Instance, InstanceId, Lookup, Machine,
    MachineEvidence, MachineHealth, MachineRef, NodeInfo, Now, PersistentVolume, Pod, Reason,
    Replacement, Restraints, SilenceRecord, Span, State, StateRecord, Volume, VolumeAttachment,
    VolumeId, Waits, WaitsUpdate,
};

/// One of our drivers' attachments to the node.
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

    /// The same, if a volume source can be asked about it.
    pub fn sourced_volume(&self) -> Option<&VolumeId> {
        self.volume().filter(|_| self.attachment.has_volume_source)
    }

    /// The cloud's record, if Kubernetes believes that this node alone has the volume.
    pub(super) fn exclusive_disk(&self) -> Option<&Volume> {
        let single = self
            .pv
            .as_ref()
            .is_none_or(|it| it.access != AccessMode::MultiNode);
        (self.disk.as_ref()?.found())
            .filter(|it| single && !it.shared && self.attachment.is_established())
    }

    /// With no PV we cannot tell, and wait for Kubernetes to clear the deleted Node's pods.
    pub fn may_be_used_by(&self, pod: &Pod) -> bool {
        self.pv.is_none() || self.is_used_by(pod)
    }

    pub(super) fn is_used_by(&self, pod: &Pod) -> bool {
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
    /// The volumes here that are left to their driver's own controller.
    pub ceded: Vec<HeldVolume>,
    /// The volumes with no attachment here, such as file shares, whose pods could move. Only pods
    /// tell of them, so it is `None` while there may be some and the pods have not been read.
    pub unattached: Option<Vec<Arc<PersistentVolume>>>,
    pub machines: Vec<MachineEvidence>,
    /// Whether "not found" counts, as [`Scope`](super::Scope) decides.
    pub not_found_counts: bool,
    /// Of the node's machine. It is read only while that runs and the kubelet has long been silent.
    pub health: Option<MachineHealth>,
    pub pods: Vec<Pod>,
    pub restraints: Restraints,
    /// Whether we may write the Node's status.
    pub may_mark_unmounted: bool,
}

/// Machines, each with the earliest time at which it is known to have existed.
pub type Identities = BTreeMap<InstanceId, Option<Timestamp>>;

impl NodeEvidence {
    /// Whether the verdict depends on the cloud. While all is well it is never asked.
    pub fn needs_cloud(&self, now: Now) -> bool {
        self.may_have_volumes() && self.node_info.as_ref().is_none_or(|it| it.is_suspect(now))
    }

    pub fn may_have_volumes(&self) -> bool {
        !self.held.is_empty() || self.may_have_unattached()
    }

    pub fn may_have_unattached(&self) -> bool {
        self.unattached.as_ref().is_none_or(|it| !it.is_empty())
    }

    /// Whether the Node is deleted, or its kubelet had missed a heartbeat when the reads began. The
    /// time since then does not count, because the kubelet may have spoken in it.
    pub fn is_silent(&self) -> bool {
        self.node_info.is_none() || (self.heartbeat()).is_some_and(|it| it.is_overdue(self.read_at))
    }

    /// Whether we saw the machine go down on which the kubelet ran. No further heartbeat can come
    /// then, so there is no need to wait until one is overdue.
    pub(super) fn saw_kubelets_machine_stop(&self, now: Now) -> bool {
        let Some((node_info, heartbeat)) = self.node_info.as_ref().zip(self.heartbeat()) else {
            return false;
        };
        let Some(machine) = (self.machines.iter()).find(|it| node_info.is_machine(&it.id)) else {
            return false;
        };
        let Some(seen) = machine.sighting else {
            return false;
        };
        // A machine that takes the node's name reports its own boot ID at once, but the CSINode names
        // the old machine until the driver has started. A record made in between has the new boot.
        let is_of_this_boot = |held: &HeldVolume| {
            held.attachment.current_record().is_some_and(|it| {
                let is_sound = Some(it.at) <= seen.last_live || now.age_of(it.at) > NEW_MACHINE;
                is_sound && it.boot.is_some() && it.boot == node_info.node.boot
            })
        };
        // One read that misses a machine which was Live a moment ago may be a lapse of the cloud.
        (machine.judge(self.not_found_counts, now).state).cannot_write()
            && !seen.was_live()
            && (seen.last_up).is_some_and(|it| heartbeat.changed_at <= it + LAST_HEARTBEAT)
            && !self.held.is_empty()
            && self.held.iter().all(is_of_this_boot)
    }

    /// The machines that Kubernetes' records and ours name for this node.
    fn named_machines(&self) -> Vec<(MachineRef, Option<Timestamp>)> {
        let mut named = Vec::new();
        if let Some(node_info) = &self.node_info {
            named.extend([
                (node_info.node.provider.clone(), node_info.node.created),
                (node_info.registered.clone(), None),
            ]);
        }
        for held in &self.held {
            named.push((held.attachment.published_to.clone(), None));
            let record = held.attachment.record.iter();
            named.extend(record.map(|it| (MachineRef::Id(it.instance.clone()), Some(it.at))));
        }
        named
    }

    /// Every machine that this node is or was, by any account, or that has one of its volumes.
    pub fn identities(&self) -> Result<Identities, Reason> {
        // Old records cannot speak for a machine that has just taken the name.
        if (self.node_info.as_ref()).is_some_and(|it| it.instance().is_none()) {
            return Err(Reason::Unidentified);
        }
        let mut named = self.named_machines();
        for held in &self.held {
            if let Some(Lookup::Failed(fault)) = &held.disk {
                return Err(Reason::CloudUnreadable(fault.clone()));
            }
            let disk = held.exclusive_disk().into_iter();
            for it in disk.flat_map(|it| &it.attachments) {
                named.extend(it.instance.clone().map(|id| (MachineRef::Id(id), it.since)));
            }
        }
        let mut identities = Identities::new();
        for (machine, existed) in named {
            match machine {
                MachineRef::Absent | MachineRef::Opaque => {}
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

    /// Whether `machine` may be writing, but only has a volume of this node and is not the node. It
    /// then holds back that volume alone. Where no record names a machine, any holder may be the node.
    pub(super) fn is_other_holder(&self, machine: &Machine) -> bool {
        let named = self.named_machines();
        let mut ids = named.iter().filter_map(|(it, _)| it.id()).peekable();
        matches!(machine.state, State::Live | State::Unknown)
            && ids.peek().is_some()
            && ids.all(|it| *it != machine.id)
    }

    /// The machines that must be down before anything of the node is released.
    pub(super) fn judged(&self, now: Now) -> Result<Vec<(Machine, &MachineEvidence)>, Reason> {
        let mut judged = Vec::new();
        for id in self.identities()?.into_keys() {
            let facts = (self.machines.iter().find(|it| it.id == id)).ok_or(Reason::Reading)?;
            match (facts.judge(self.not_found_counts, now), &facts.lookup) {
                (_, Lookup::Failed(fault)) => return Err(Reason::CloudUnreadable(fault.clone())),
                (machine, _) if self.is_other_holder(&machine) => {}
                (machine, _) if machine.state == State::Unknown => {
                    return Err(Reason::HolderUnknown(machine));
                }
                (machine, _) => judged.push((machine, facts)),
            }
        }
        Ok(judged)
    }

    pub(super) fn opt_out_of(&self, claim: &ClaimName) -> Option<Reason> {
        let is_opted_out = self.restraints.opted_out_claims.contains(claim);
        is_opted_out.then(|| Reason::claim_opted_out(claim))
    }

    /// Such a volume cannot move, so a release would only cost its pod.
    pub(super) fn detach_deletes(&self, held: &HeldVolume, now: Now) -> Option<Reason> {
        let volume = held.volume()?.clone();
        let facts = self.machines.iter().find(|it| it.detach_deletes(&volume))?;
        let machine = facts.judge(self.not_found_counts, now);
        Some(Reason::DetachDeletes { volume, machine })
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
                && self.is_silent()
                && machine.judge(self.not_found_counts, now).state == State::Off;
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

    /// A machine of this node that may write now, or when it resumes.
    pub fn live_machine(&self, now: Now) -> Option<Machine> {
        let mut machines = self
            .machines
            .iter()
            .map(|it| it.judge(self.not_found_counts, now));
        machines.find(|it| it.state == State::Live && !self.is_other_holder(it))
    }

    pub fn heartbeat(&self) -> Option<Heartbeat> {
        self.node_info.as_ref()?.heartbeat
    }

    pub fn volumes(&self) -> impl Iterator<Item = &VolumeId> {
        self.held.iter().filter_map(HeldVolume::volume)
    }

    pub fn sourced_volumes(&self) -> impl Iterator<Item = &VolumeId> {
        self.held.iter().filter_map(HeldVolume::sourced_volume)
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
        (self.pods.iter()).filter(|pod| {
            self.held.iter().any(|it| it.is_used_by(pod)) || self.moves_for_unattached(pod)
        })
    }

    /// Whether one of the `unattached` volumes is a reason to move `pod`.
    pub fn moves_for_unattached(&self, pod: &Pod) -> bool {
        pod.would_be_replaced() && self.unattached.iter().flatten().any(|it| pod.uses(it))
    }

    pub fn summary(&self, now: Now) -> String {
        let mut summary = match self.heartbeat() {
            Some(it) => format!("last heartbeat seen {} ago", Span(it.silence(now))),
            None if self.node_info.is_some() => "heartbeats cannot be read".to_owned(),
            None => "the Node is deleted".to_owned(),
        };
        for notice in self.node_info.iter().flat_map(|it| &it.node.notices) {
            summary += &format!("; notice: {notice}");
        }
        for machine in &self.machines {
            summary += &format!("; {}", machine.judge(self.not_found_counts, now));
        }
        summary.extend(self.health_summary().map(|it| format!("; {it}")));
        summary
    }

    /// Since when an earlier leader saw the present silence with the brake off.
    pub(super) fn stored_silence(&self, now: Now) -> Option<Instant> {
        let heartbeat = self.heartbeat()?.renewed?;
        (self.held.iter())
            .filter_map(|it| it.attachment.current_waits()?.silence.as_ref())
            .filter(|it| it.heartbeat == heartbeat)
            .map(|it| now.start_of_wait(it.since))
            .min()
    }

    /// What a successor needs to go on waiting for a machine that is Dying, or not found.
    pub fn waits_to_store(&self, now: Now) -> Vec<WaitsUpdate> {
        let next_record = |machine: &MachineEvidence, waits: &Waits| {
            let stored = waits.record_of(&machine.id).cloned();
            let Some(present) = StateRecord::of(machine, self.node_info.as_ref(), now) else {
                return stored;
            };
            match present.state {
                State::Dying => Some(present.or_stored(stored)),
                // The next stop gets its own grace.
                State::Live | State::Off => stored.filter(|it| it.state != State::Dying),
                // Not found counts only once the machine is known to be too old to be hidden.
                State::Unknown if machine.lookup == Lookup::NotFound && machine.may_be_new(now) => {
                    Some(present.or_stored(stored))
                }
                State::Gone | State::Unknown => stored,
            }
        };
        let has_attachment = |id| (self.held.iter()).any(|it| it.attachment.instance() == Some(id));
        let update = |attachment: &Arc<VolumeAttachment>| {
            Waits::update(attachment, |waits| {
                if let Some(own) = self.machines.iter().find(|it| it.id == waits.instance) {
                    waits.machine = next_record(own, waits);
                }
                let mut others = self.machines.iter().filter(|it| !has_attachment(&it.id));
                waits.replacement = others.find_map(|it| {
                    let (instance, machine) = (it.id.clone(), next_record(it, waits)?);
                    Some(Box::new(Replacement { instance, machine }))
                });
            })
        };
        (self.held.iter().filter_map(|it| update(&it.attachment))).collect()
    }

    /// What a successor needs to go on waiting to fence. `since` is `None` while the brake is on.
    pub fn silence_to_store(&self, since: Option<Instant>, now: Now) -> Vec<WaitsUpdate> {
        let heartbeat = self.heartbeat().and_then(|it| it.renewed);
        let record = heartbeat
            .zip(since)
            .map(|(heartbeat, since)| SilenceRecord {
                heartbeat,
                since: now.wall_at(since),
            });
        let is_same = |old: &SilenceRecord| {
            record.as_ref().is_some_and(|new| {
                let apart = old.since.duration_until(new.since).unsigned_abs();
                old.heartbeat == new.heartbeat && apart <= 2 * CLOCK_SKEW
            })
        };
        let edit =
            |it: &mut Waits| it.silence = it.silence.take().filter(is_same).or(record.clone());
        (self.held.iter())
            .filter_map(|it| Waits::update(&it.attachment, edit))
            .collect()
    }
}
