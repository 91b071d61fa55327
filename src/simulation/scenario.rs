//! One run: a healthy cluster, a storm of faults, then calm until everything has recovered.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use super::logs;
use super::machines::{Disk, Power};
use super::settings::{Odds, Settings};
use super::tally::Tally;
use super::world::{Sim, Timeline, World, tell};
use crate::runtime::{self, lock};
use crate::safety::{
    AccessMode, BootId, ClaimName, DeathTaint, DeathTaintKind, DriverName, MachineRef, NodeName,
    PersistentVolume, PodStage, PvName, TaintEffect, Uid, VolumeId, VolumeKind,
};

const HOUR: Duration = Duration::from_secs(3600);

/// Room for the attacher's longest back-off, more than once.
const PATIENCE: Duration = Duration::from_secs(1500);

const INSPECTION: Duration = Duration::from_secs(5);

pub struct Outcome {
    pub violation: Option<String>,
    pub tally: Tally,
    pub timeline: Vec<String>,
}

pub fn run(settings: Settings, keep_timeline: bool) -> Outcome {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    // Seeds the product's own random numbers.
    fastrand::seed(settings.seed);
    runtime.block_on(async {
        let timeline = keep_timeline.then(|| Timeline::new(vec![format!("{settings:?}")].into()));
        logs::send_to(timeline.clone());
        let sim = Sim::new(settings, timeline.clone());
        play(&sim).await;
        let mut world = sim.world();
        // They hold the world, which holds them.
        world.processes.clear();
        Outcome {
            violation: world.violation.take(),
            tally: mem::take(&mut world.tally),
            timeline: timeline
                .map(|it| mem::take(&mut *lock(&it)))
                .unwrap_or_default(),
        }
    })
}

async fn play(sim: &Sim) {
    sim.world().build();
    let calm_from = runtime::instant() + sim.world().settings.storm;
    loop {
        tokio::time::sleep(INSPECTION).await;
        let world = &mut *sim.world();
        world.follow_takeovers();
        world.judge_leftovers();
        if world.settings.is_on_call {
            world.be_on_call();
        }
        if world.violation.is_some() {
            return;
        }
        if runtime::instant() < calm_from {
            continue;
        }
        if mem::take(&mut world.storming) {
            tell!(world, "world     the storm is over");
            (world.odds, world.machine_read_time) = (Odds::default(), Duration::ZERO);
            world.cloud_changed();
        }
        // With no cloud to ask and no true taint, nothing is ours to cure.
        if world.settings.stale_taint {
            return;
        }
        world.do_what_only_others_can();
        match world.unrecovered() {
            Some(problem) => world.forbid(runtime::instant() > calm_from + PATIENCE, problem),
            None if runtime::instant() >= world.in_flight_until => return,
            None => {}
        }
    }
}

impl World {
    fn build(&mut self) {
        self.store.opaque_node_ids = self.settings.all_drivers.unsourced_driver;
        for number in 0..self.settings.nodes {
            let machine = self.add_machine(
                Some(NodeName::new(&format!("node-{number}"))),
                Power::Running,
                HOUR,
            );
            self.register(machine);
            self.edit_node(&NodeName::new(&format!("node-{number}")), |it| {
                it.created = it.created.map(|it| it - HOUR)
            });
            self.within(0..10, move |world| world.keep_heartbeat(machine));
        }
        for disk in 0..=self.settings.volumes {
            let (name, root) = (format!("vol-{disk}"), disk == self.settings.volumes);
            self.disks.push(Disk {
                id: VolumeId::new(&name),
                root,
                hold: None,
                asked: BTreeMap::new(),
                late_attaches: Vec::new(),
                late_unpublishes: Vec::new(),
                records: Vec::new(),
                changed: Arc::default(),
            });
            let machine = self.rng.usize(..2);
            self.attach(disk, machine);
            self.disks[disk]
                .hold
                .iter_mut()
                .for_each(|it| it.since -= HOUR);
            if !root {
                self.add_workload(disk, machine, name);
            }
        }
        self.add_unattached_volumes();
        self.machines.iter_mut().for_each(|it| it.records.clear());
        self.disks.iter_mut().for_each(|it| it.records.clear());
        self.cloud_changed();
        let head_start = if self.settings.stale_taint {
            self.leave_stale_taint()
        } else {
            0
        };
        (0..self.processes.len()).for_each(|it| self.start_replica(it));
        if let Some(script) = self.settings.script {
            return self.after(INSPECTION, script);
        }
        // Faults come in clusters, since it is their overlap that is hard.
        let (storm, mut at) = (
            self.settings.storm.as_secs(),
            head_start + self.rng.u64(3..15),
        );
        for _ in 0..self.rng.u8(1..7) {
            self.within(at..at + 12, Self::strike);
            at += if self.rng.bool() {
                0
            } else {
                self.rng.u64(..storm / 2)
            };
        }
    }

    /// Returns the seconds that its kubelet gets to disprove it. By then we are assumed to have
    /// seen the taint, so one that we could not put on record is taken off.
    fn leave_stale_taint(&mut self) -> u64 {
        const HEAD_START: u64 = 40;
        let name = NodeName::new("node-0");
        self.edit_node(&name, |it| {
            it.foreign_taint = Some(TaintEffect::Other);
            it.death_taints = vec![DeathTaint {
                text: "out-of-service".to_owned(),
                kind: DeathTaintKind::OutOfService,
                added: None,
            }];
        });
        // The cloud controller's taint, which we do not trust, comes later and changes nothing.
        let node = name.clone();
        self.within(HEAD_START..3 * HEAD_START, move |world| {
            world.edit_node(&node, |it| {
                it.death_taints.push(DeathTaint {
                    text: "shutdown".to_owned(),
                    kind: DeathTaintKind::Shutdown,
                    added: None,
                });
            });
        });
        self.after(
            Duration::from_secs(HEAD_START / 2),
            move |world| match world.store.nodes[&name].taint_record {
                Some(_) => world.tally.count("stale_taint"),
                None => world.edit_node(&name, |it| {
                    (it.foreign_taint, it.death_taints) = (None, Vec::new())
                }),
            },
        );
        HEAD_START
    }

    /// If nothing keeps us from looking as an attachment is deleted, we have no excuse for missing
    /// a reboot that comes later.
    pub fn note_whether_watched(&mut self, attachment: Uid, machine: usize) {
        const LOOK: Duration = Duration::from_secs(4);
        const WRITE: Duration = Duration::from_secs(15);
        self.after(LOOK, move |world| {
            let (boots, had_node) = (
                world.machines[machine].boots,
                world.is_named_by_its_node(machine),
            );
            world.after(WRITE, move |world| {
                if had_node && world.is_unhindered_for(2 * WRITE + LOOK) {
                    world.store.watched.insert(attachment, boots);
                }
            });
        });
    }

    /// A Node that a new machine has taken over names two machines, so its word is no evidence.
    pub fn is_named_by_its_node(&self, machine: usize) -> bool {
        let it = &self.machines[machine];
        let node = it.node.as_ref().and_then(|it| self.store.nodes.get(it));
        node.is_some_and(|node| node.provider.id() == Some(&it.id))
    }

    fn add_workload(&mut self, disk: usize, machine: usize, name: String) {
        let version = self.store.version();
        self.store.volumes.push(PersistentVolume {
            name: PvName::new(&name),
            version,
            driver: Some(DriverName::new("disks")),
            kind: match self.is_unsourced(disk) {
                true => VolumeKind::Unsourced,
                false => VolumeKind::Sourced,
            },
            volume: VolumeId::new(&name),
            access: AccessMode::SingleNode,
            claim: Some((
                ClaimName {
                    namespace: String::new(),
                    name: name.clone(),
                },
                Uid::new(""),
            )),
            handle: name,
            is_released: false,
            storage_class: None,
            intent: None,
            late_detaches: Vec::new(),
        });
        self.store.pods.push(None);
        let (node, instance) = (
            self.connected_node(machine)
                .expect("it has just registered"),
            self.machines[machine].id.clone(),
        );
        self.place(disk, node.clone());
        let attachment = self.new_attachment(disk, node.clone());
        let node_id = self.store.node_id(&instance);
        self.edit_attachment(&attachment.name, |it| {
            (it.attached, it.has_finalizer, it.published_to) = (true, true, node_id)
        });
        let volume = self.disks[disk].id.clone();
        self.edit_node(&node, |it| it.in_use.push(volume));
        self.report_attached(disk);
        self.mount(
            machine,
            disk,
            self.store.pods[disk].as_ref().map(|(_, it)| it.uid.clone()),
        );
        self.set_stage(disk, PodStage::Running);
    }

    /// The help that the docs say is needed. Everything else is ours to cure.
    fn do_what_only_others_can(&mut self) {
        let up = |power| matches!(power, Power::Running | Power::Booting | Power::Hibernated);
        if !self
            .machines
            .iter()
            .any(|it| it.node.is_some() && up(it.power))
        {
            self.launch(NodeName::new(&format!("node-new-{}", self.machines.len())));
        }
        for machine in 0..self.machines.len() {
            let it = &self.machines[machine];
            if it.power == Power::Running
                && !it.partitioned
                && !self.store.down
                && self.connected_node(machine).is_none()
            {
                self.register(machine);
            } else if it.power.is_dying() && self.must_wait_for_its_end(machine) {
                self.finish_dying(machine);
            }
        }
        self.collect_orphaned_share_pods();
        if runtime::instant() >= self.in_flight_until {
            self.delete_nodes_with_wrong_provider_ids();
        }
        for disk in 0..self.store.volumes.len() {
            if self.may_stay_stuck(disk) {
                tell!(
                    self,
                    "person    forces vol-{disk} off a machine that we may not take it from"
                );
                self.tally.count("needed_a_person");
                if self.has_hidden_reboot(disk) {
                    self.tally
                        .count("needed_a_person_for_a_reboot_that_we_could_not_watch");
                }
                self.free(disk);
            }
            self.time_out_superseded_attachment(disk);
            self.time_out_unidentified_attachment(disk);
            let Some((node, pod)) = &self.store.pods[disk] else {
                continue;
            };
            let machine = self.machine_named(node);
            let orphaned = !self.store.nodes.contains_key(node)
                && !self.store.attachments_of(disk).any(|it| it.node == *node);
            let is_local = disk == 0 && self.settings.first_pod_is_local();
            let stranded = (!pod.has_controller() || is_local)
                && machine.is_none_or(|it| !up(self.machines[it].power) && !self.writes(it, disk));
            let mount_died =
                |it: usize| self.machines[it].mounts.contains_key(&disk) && !self.writes(it, disk);
            if orphaned || stranded {
                self.remove_pod(disk);
            } else if machine.is_some_and(|it| mount_died(it) && self.hold_by(disk, it).is_some()) {
                self.set_stage(disk, PodStage::Terminating);
            }
        }
    }

    /// Whether the Node is deleted, and no attachment to it names a machine.
    fn is_unidentified(&self, node: &NodeName) -> bool {
        let mut on_node = (self.store.attachments.values()).filter(|it| it.node == *node);
        !self.store.nodes.contains_key(node)
            && on_node.all(|it| match it.published_to {
                MachineRef::Opaque => it.record.is_none(),
                _ => it.published_to == MachineRef::Absent,
            })
    }

    /// Kubernetes gives up waiting for the unmount.
    fn time_out_unidentified_attachment(&mut self, disk: usize) {
        let found = (self.store.attachments_of(disk)).find(|it| self.is_unidentified(&it.node));
        // With a machine still writing, that would make two writers, and not by our doing.
        let found = found.filter(|_| !self.is_unsourced(disk) || self.holder(disk).is_none());
        if let Some(name) = found.map(|it| it.name.clone()) {
            self.tally.count("left_a_deleted_node_to_kubernetes");
            self.edit_attachment(&name, |it| it.deleting = true);
        }
    }

    /// A Dying machine whose pod we may not delete, or may not let Kubernetes replace.
    fn must_wait_for_its_end(&self, machine: usize) -> bool {
        let it = &self.machines[machine];
        let mut share_pods = self.store.share_pods.iter().flat_map(|it| &it.placed);
        (self.settings.bare_pod && it.mounts.contains_key(&0))
            || self.settings.all_drivers.unsourced_driver
            || share_pods.any(|(on, _)| it.node.as_ref() == Some(on))
            || (self.settings.first_pod_is_local() && self.has_pod(machine, 0))
            || (self.settings.file_share.is_some() && self.has_pod(machine, 0))
    }

    /// A volume that is in use on another machine blocks the release of its old node, until
    /// Kubernetes gives up waiting for the unmount there.
    fn time_out_superseded_attachment(&mut self, disk: usize) {
        let Some(hold) = self.disks[disk]
            .hold
            .filter(|it| self.writes(it.machine, disk))
        else {
            return;
        };
        let Some(writer) = &self.machines[hold.machine].node else {
            return;
        };
        let old = self
            .store
            .attachments_of(disk)
            .find(|it| it.is_established() && it.node != *writer);
        if let Some(name) = old.map(|it| it.name.clone()) {
            self.tally.count("needed_a_person");
            self.edit_attachment(&name, |it| it.deleting = true);
        }
    }

    /// Whether the holder did reboot after the attachment's deletion, and has the pod back.
    fn has_hidden_reboot(&self, disk: usize) -> bool {
        let holder = self.disks[disk].hold.map(|it| it.machine);
        holder.is_some_and(|it| {
            self.is_named_by_its_node(it)
                && self.has_pod(it, disk)
                && self.has_booted_since_the_deletion(disk, it)
        })
    }

    pub fn has_pod(&self, machine: usize, disk: usize) -> bool {
        let pod = self.store.pods.get(disk).and_then(Option::as_ref);
        pod.is_some_and(|(on, _)| self.machines[machine].node.as_ref() == Some(on))
    }

    /// Held by a machine that may write, with none of the evidence that would allow a detach.
    fn may_stay_stuck(&self, disk: usize) -> bool {
        let Some(hold) = self.disks[disk].hold else {
            return false;
        };
        let (it, writing) = (
            &self.machines[hold.machine],
            self.writes(hold.machine, disk),
        );
        let is_named = self.is_named_by_its_node(hold.machine);
        match self.store.attachment_for(disk, &it.id) {
            None if it.power.is_dying() => true,
            // It may be someone's repair, and no attach is pending that would reclaim it.
            None if !writing
                && self
                    .store
                    .attachments_of(disk)
                    .any(|it| it.is_established()) =>
            {
                true
            }
            _ if it.power != Power::Running || writing => false,
            None => hold.sticky || !self.settings.reclaims() || !is_named,
            Some(attachment) if attachment.deleting => {
                let is_earlier = |boot: Option<&BootId>| {
                    boot.is_some_and(|it| *it != self.boot_id(hold.machine))
                };
                let since_the_deletion = is_earlier(attachment.mounted_in())
                    || (self.store.watched.get(&attachment.uid))
                        .is_some_and(|then| *then < it.boots);
                // We saw it stopped before we released it, so we have no excuse for missing the reboot.
                let since_the_attach = self.store.released.contains(&attachment.uid)
                    || is_earlier(attachment.current_record().and_then(|it| it.boot.as_ref()));
                // An earlier reboot proves nothing by itself: the volume may have been mounted again.
                let is_disowned = (it.node.as_ref().and_then(|it| self.store.nodes.get(it)))
                    .is_some_and(|node| !node.in_use.contains(&self.disks[disk].id));
                !(is_named && (since_the_deletion || since_the_attach && is_disowned))
                    && (hold.sticky || self.settings.secret_missing)
            }
            // A detach that sticks also stands in the way of the next attach to the same machine.
            Some(attachment) => !attachment.attached && hold.sticky && hold.state.is_detaching(),
        }
    }
}
