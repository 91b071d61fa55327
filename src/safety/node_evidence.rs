//! What is known of one node: its Node, its machines, and the volumes and pods on it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use jiff::Timestamp;

use super::limits::CLOCK_SKEW;
use super::{
    AccessMode, AttachRecord, Heartbeat, Instance, InstanceId, Lookup, Machine, MachineEvidence,
    MachineRef, NodeInfo, Now, PersistentVolume, Pod, Reason, Replacement, Restraints,
    SilenceRecord, Span, State, StateRecord, Volume, VolumeAttachment, VolumeId, Waits,
    WaitsUpdate,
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
            .is_none_or(|it| it.access != AccessMode::MultiNode);
        (self.disk.as_ref()?.found())
            .filter(|it| single && !it.shared && self.attachment.is_established())
    }

    /// With no PV we cannot tell, and wait for Kubernetes to clear the deleted Node's pods.
    pub(super) fn may_be_used_by(&self, pod: &Pod) -> bool {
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
    pub machines: Vec<MachineEvidence>,
    /// Whether "not found" counts, as [`Scope`](super::Scope) decides.
    pub not_found_counts: bool,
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
            let machine = |id: Option<_>| id.map_or(MachineRef::Foreign, MachineRef::Id);
            named.extend(holders.map(|it| (machine(it.instance.clone()), it.since)));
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
            match (facts.judge(self.not_found_counts, now), &facts.lookup) {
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
        machines.find(|it| it.state == State::Live)
    }

    pub fn heartbeat(&self) -> Option<Heartbeat> {
        self.node_info.as_ref()?.heartbeat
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
        let mut summary = match self.heartbeat() {
            Some(it) => format!("last heartbeat seen {} ago", Span(it.silence(now))),
            None if self.node_info.is_some() => "heartbeats cannot be read".to_owned(),
            None => "the Node is deleted".to_owned(),
        };
        for machine in &self.machines {
            summary += &format!("; {}", machine.judge(self.not_found_counts, now));
        }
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
