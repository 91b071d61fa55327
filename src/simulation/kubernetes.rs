//! Kubelets, a StatefulSet for each volume, the scheduler and the attach/detach controller.
//!
//! Kubernetes' own timeouts are left out, so whatever recovers does so because of us.

use std::time::Duration;

use super::machines::{Mount, Power};
use super::settings::FileShare;
use super::store::attachment_name;
use super::unsourced::{LOCAL, SHARE};
use super::world::{World, tell};
use crate::cluster::{Kind, Update};
use crate::runtime;
use crate::safety::{
    BootId, DriverName, MachineRef, Node, NodeName, Pod, PodStage, Uid, VolumeAttachment,
};

const HEARTBEAT: Duration = Duration::from_secs(10);
const NOT_READY_AFTER: Duration = Duration::from_secs(50);

impl World {
    /// Each pass takes every controller one step, so that our actions can fall between any two.
    pub fn reconcile_soon(&mut self) {
        if std::mem::replace(&mut self.reconcile_due, true) {
            return;
        }
        let delay = Duration::from_millis(self.rng.u64(20..900));
        self.after(delay, |world| {
            world.reconcile_due = false;
            world.advance_detaches();
            for disk in (0..world.store.volumes.len())
                .filter(|_| !world.store.down)
                .collect::<Vec<_>>()
            {
                (0..world.machines.len()).for_each(|machine| world.sync_kubelet(machine, disk));
                world.detach_unwanted(disk);
                world.attach_wanted(disk);
                world.schedule(disk);
            }
            world.sync_share_pods();
        });
    }

    pub fn machine_named(&self, name: &NodeName) -> Option<usize> {
        self.machines
            .iter()
            .position(|it| it.node.as_ref() == Some(name))
    }

    /// The name of the machine's Node, if its kubelet is running and can reach it.
    pub fn connected_node(&self, machine: usize) -> Option<NodeName> {
        let it = &self.machines[machine];
        let name = it
            .node
            .as_ref()
            .filter(|_| it.power == Power::Running && !it.partitioned && !self.store.down)?;
        let boot = self.store.nodes.get(name)?.boot.as_ref()?;
        (*boot == self.boot_id(machine)).then(|| name.clone())
    }

    pub fn boot_id(&self, machine: usize) -> BootId {
        BootId::new(&format!("{machine}.{}", self.machines[machine].boots))
    }

    /// A kubelet that starts takes over the Node of its name, or makes one.
    pub fn register(&mut self, machine: usize) {
        let it = &self.machines[machine];
        let (Some(name), id) = (
            it.node.clone().filter(|_| it.power == Power::Running),
            it.id.clone(),
        ) else {
            return;
        };
        if it.partitioned || self.store.down {
            return self.after(HEARTBEAT, move |world| world.register(machine));
        }
        tell!(self, "kubelet   on {id} registers {name}");
        self.takeovers.note_kubelet(machine, &name);
        let fresh = Node {
            created: Some(self.wall()),
            provider: MachineRef::Id(id.clone()),
            ..Node::bare(name.clone(), self.store.version())
        };
        self.store.nodes.entry(name.clone()).or_insert(fresh);
        let boot = self.boot_id(machine);
        let in_use = self.machines[machine]
            .mounts
            .keys()
            .map(|disk| self.disks[*disk].id.clone())
            .collect();
        self.edit_node(&name, |it| {
            (it.boot, it.ready, it.in_use) = (Some(boot), true, in_use)
        });
        let is_takeover = (self.store.registrations.get(&name)).is_some_and(|it| *it != id);
        if is_takeover && self.chance(self.odds.late_driver) {
            self.within(5..40, move |world| world.register_driver(machine));
        } else {
            self.register_driver(machine);
        }
        self.heartbeat(machine);
    }

    /// Until then, the CSINode names the last machine that had the node's name.
    fn register_driver(&mut self, machine: usize) {
        let it = &self.machines[machine];
        let name = it
            .node
            .clone()
            .filter(|it| self.store.nodes.contains_key(it));
        if let Some((name, id)) = name.zip(Some(it.id.clone())) {
            self.store.registrations.insert(name.clone(), id.clone());
            if !self.store.opaque_node_ids {
                self.takeovers.note_node_id(machine);
            }
            let update = Update::Registration(name, self.store.node_id(&id));
            self.broadcast(Kind::Registration, update);
        }
    }

    /// Runs for the whole life of a machine of the cluster.
    pub fn keep_heartbeat(&mut self, machine: usize) {
        self.heartbeat(machine);
        self.after(HEARTBEAT, move |world| world.keep_heartbeat(machine));
    }

    pub fn heartbeat(&mut self, machine: usize) {
        let (Some(name), now) = (self.machines[machine].node.clone(), self.wall()) else {
            return;
        };
        if self.connected_node(machine).is_some() {
            self.machines[machine]
                .heard_since
                .get_or_insert(runtime::instant());
            self.store.leases.insert(name.clone(), now);
            self.broadcast(Kind::Heartbeat, Update::Heartbeat(name.clone(), Some(now)));
        } else {
            self.machines[machine].heard_since = None;
        }
        let ready = self
            .store
            .leases
            .get(&name)
            .is_some_and(|it| *it + NOT_READY_AFTER > now);
        if !self.store.down
            && self
                .store
                .nodes
                .get(&name)
                .is_some_and(|it| it.ready != ready)
        {
            self.edit_node(&name, |it| it.ready = ready);
        }
    }

    fn sync_kubelet(&mut self, machine: usize, disk: usize) {
        let Some(name) = self.connected_node(machine) else {
            return;
        };
        let (node, volume) = (&self.store.nodes[&name], self.disks[disk].id.clone());
        let pod = self.store.pods[disk]
            .as_ref()
            .filter(|(on, _)| *on == name)
            .map(|(_, it)| it);
        let wanted = pod
            .filter(|it| it.stage != PodStage::Terminating)
            .map(|it| it.uid.clone());
        if let Some(mount) = self.machines[machine].mounts.get(&disk) {
            if mount.pod != wanted {
                tell!(self, "kubelet   on i-{machine} unmounts {volume}");
                self.machines[machine].mounts.remove(&disk);
                self.reconcile_soon();
            }
        } else if pod.is_some() && wanted.is_none() {
            self.remove_pod(disk);
        } else if self.store.abandoned.contains_key(&disk) {
            // Its unmount never ends.
        } else if wanted.is_some() != node.in_use.contains(&volume) {
            self.edit_node(&name, |it| toggle(&mut it.in_use, volume));
        } else if wanted.is_some()
            && node.attached.contains(&volume)
            && (self.store.attachments_of(disk)).any(|it| it.node == name && !it.deleting)
            && (self.hold_by(disk, machine).is_some() || self.is_unsourced(disk))
        {
            self.mount(machine, disk, wanted);
            self.set_stage(disk, PodStage::Running);
        } else if pod.is_some_and(|it| it.stage == PodStage::Running) {
            self.set_stage(disk, PodStage::Waiting);
        }
    }

    pub fn mount(&mut self, machine: usize, disk: usize, pod: Option<Uid>) {
        tell!(self, "world     i-{machine} mounts vol-{disk} and writes");
        self.machines[machine].mounts.insert(
            disk,
            Mount {
                pod,
                dead: false,
                disk_returned: false,
                disk_away_since: None,
            },
        );
        self.judge_writers(disk);
    }

    pub fn set_stage(&mut self, disk: usize, stage: PodStage) {
        let now = self.wall();
        if let Some((_, pod)) = &mut self.store.pods[disk] {
            pod.stage = stage;
            pod.running_since = match stage {
                PodStage::Running => Some(now),
                PodStage::Waiting => None,
                _ => pod.running_since,
            };
        }
        self.reconcile_soon();
    }

    pub fn remove_pod(&mut self, disk: usize) {
        tell!(self, "k8s       the pod of vol-{disk} is gone");
        self.store.pods[disk] = None;
        self.reconcile_soon();
    }

    fn schedule(&mut self, disk: usize) {
        if self.store.pods[disk].is_some() || self.store.abandoned.contains_key(&disk) {
            return;
        }
        if let Some(node) = self.choose_node() {
            self.place(disk, node);
        }
    }

    pub fn choose_node(&mut self) -> Option<NodeName> {
        let fit: Vec<_> = self
            .store
            .nodes
            .values()
            .filter(|it| it.ready && !it.tainted_by_us)
            .map(|it| it.name.clone())
            .collect();
        let emptiest = (self.store.emptiest_node.clone()).filter(|it| fit.contains(it));
        emptiest.or_else(|| self.rng.choice(fit))
    }

    pub fn place(&mut self, disk: usize, node: NodeName) {
        tell!(self, "k8s       a pod for vol-{disk} is put on {node}");
        self.want_again(disk);
        self.store.placed_at.insert(disk, runtime::instant());
        let name = self.store.volumes[disk].handle.clone();
        let share = self.settings.file_share.filter(|_| disk == 0);
        let other = (share == Some(FileShare::Claimed)).then(|| SHARE.to_owned());
        let local = (disk == 0 && self.settings.first_pod_is_local()).then(|| LOCAL.to_owned());
        let pod = Pod {
            namespace: String::new(),
            claims: other
                .into_iter()
                .chain(local)
                .chain([name.clone()])
                .collect(),
            has_inline_storage: share == Some(FileShare::Inline),
            name,
            uid: Uid::new(&self.store.serial()),
            owner: (!(self.settings.bare_pod && disk == 0)).then(|| Uid::new("owner")),
            running_since: None,
            is_crashing: false,
            is_daemon: false,
            means_to_stay: false,
            tolerates_not_ready: false,
            stage: PodStage::Waiting,
        };
        self.store.pods[disk] = Some((node, pod));
        self.reconcile_soon();
    }

    /// A deleted Node never reports an unmount, so its attachments stay.
    fn detach_unwanted(&mut self, disk: usize) {
        let (volume, wanted_on) = (
            self.disks[disk].id.clone(),
            self.store.pods[disk].as_ref().map(|(on, _)| on.clone()),
        );
        let released = |node: &Node| node.tainted_by_us || !node.in_use.contains(&volume);
        let unwanted = (self.store.attachments_of(disk)).find(|it| {
            !it.deleting
                && Some(&it.node) != wanted_on.as_ref()
                && self.store.nodes.get(&it.node).is_some_and(released)
        });
        if let Some(name) = unwanted.map(|it| it.name.clone()) {
            tell!(self, "k8s       deletes the attachment {name}");
            self.edit_attachment(&name, |it| it.deleting = true);
        }
        self.report_attached(disk);
    }

    /// Kubernetes takes minutes to notice that an attachment it had no longer says attached.
    pub fn report_attached(&mut self, disk: usize) {
        let volume = self.disks[disk].id.clone();
        let wrong = self.store.nodes.values().filter(|node| {
            let attachment = self
                .store
                .attachments_of(disk)
                .find(|it| it.node == node.name && !it.deleting);
            if node.attached.contains(&volume) {
                attachment.is_none()
            } else {
                attachment.is_some_and(|it| it.attached)
            }
        });
        for name in wrong.map(|it| it.name.clone()).collect::<Vec<_>>() {
            self.edit_node(&name, |it| toggle(&mut it.attached, volume.clone()));
        }
    }

    /// Only a confirmed attachment elsewhere stands in the way; a failed detach leaves it uncertain.
    fn attach_wanted(&mut self, disk: usize) {
        let Some((node, _)) = self.store.pods[disk]
            .as_ref()
            .filter(|(on, _)| self.store.nodes.contains_key(on))
        else {
            return;
        };
        if !self
            .store
            .attachments_of(disk)
            .any(|it| it.node == *node || (it.attached && it.detach_error.is_none()))
        {
            let attachment = self.new_attachment(disk, node.clone());
            tell!(self, "k8s       creates the attachment {}", attachment.name);
            self.edit_attachment(&attachment.name, |_| {});
        }
    }

    pub fn new_attachment(&mut self, disk: usize, node: NodeName) -> VolumeAttachment {
        let attachment = VolumeAttachment {
            name: attachment_name(&self.store.volumes[disk], &node),
            uid: Uid::new(&self.store.serial()),
            version: self.store.version(),
            driver: DriverName::new("disks"),
            has_volume_source: !self.is_unsourced(disk),
            node,
            pv: Some(self.store.volumes[disk].name.clone()),
            published_to: match self.is_unsourced(disk) {
                true => MachineRef::Opaque,
                false => MachineRef::Absent,
            },
            attached: false,
            deleting: false,
            created: Some(self.wall()),
            deleted_at: None,
            has_finalizer: false,
            attach_error: None,
            detach_error: None,
            record: None,
            waits: None,
            broken_pods: None,
        };
        self.store
            .attachments
            .insert(attachment.name.clone(), attachment.clone());
        attachment
    }
}

fn toggle<T: PartialEq>(list: &mut Vec<T>, item: T) {
    match list.iter().position(|it| *it == item) {
        Some(index) => drop(list.remove(index)),
        None => list.push(item),
    }
}
