//! What goes wrong during the storm.

use std::time::Duration;

use super::checker::SLACK;
use super::machines::{HealthReport, Power};
use super::settings::Command;
use super::store::KINDS;
use super::world::{World, tell};
use crate::runtime;
use crate::safety::{DetachIntent, NodeName, Owner, PodStage};

/// It is given a volume, and a machine that most often holds it.
type Fault = fn(&mut World, usize, usize);

/// Each with its weight.
const FAULTS: &[(u8, Fault)] = &[
    (6, World::stop),
    (4, World::terminate),
    (3, World::reboot),
    (1, World::hibernate),
    (3, World::partition),
    (3, World::hang),
    (2, World::report_falsely),
    (4, World::give_notice),
    (1, World::delete_node_of),
    (5, World::move_pod),
    (2, World::give_up_waiting),
    (2, World::detach_by_hand),
    (2, World::abandon),
    (2, World::ask_the_cli),
    (2, World::opt_out),
    (1, World::pause),
    (1, World::api_outage),
    (1, World::cut_off_replica),
    (3, World::stall_a_watch),
    (2, World::kill_a_replica),
    (1, World::misdate_an_intent),
];

impl World {
    pub fn strike(&mut self) {
        if !self.storming {
            return;
        }
        let disk = self.rng.usize(..self.store.volumes.len());
        let any = self.rng.usize(..self.machines.len());
        let holder = self.holder(disk);
        let machine = holder.filter(|_| self.chance(80)).unwrap_or(any);
        let mut draw = self
            .rng
            .u8(..FAULTS.iter().map(|(weight, _)| weight).sum::<u8>());
        let chosen = FAULTS
            .iter()
            .find(|(weight, _)| draw.checked_sub(*weight).map(|rest| draw = rest).is_none());
        chosen.expect("the draw is under the sum").1(self, disk, machine);
    }

    /// Meets an action of ours with what is most likely to make it wrong.
    pub fn worst_case(&mut self, machine: usize, disk: Option<usize>) {
        if !self.chance(self.odds.worst_case) {
            return;
        }
        self.start(machine);
        if self.machines[machine].power.is_dying() {
            self.finish_dying(machine);
            self.start(machine);
        }
        if let Some((disk, node)) = disk
            .filter(|it| *it < self.store.pods.len())
            .zip(self.machines[machine].node.clone())
        {
            self.within(0..30, move |world| world.send_pod_back(disk, node));
        }
    }

    pub fn send_pod_back(&mut self, disk: usize, node: NodeName) {
        match &self.store.pods[disk] {
            _ if !self.storming || self.store.down => {}
            Some((on, _)) if *on == node => {}
            _ if self
                .store
                .nodes
                .get(&node)
                .is_none_or(|it| it.tainted_by_us) =>
            {
                self.within(3..8, move |world| world.send_pod_back(disk, node));
            }
            // No machine has it mounted for this pod, so the kubelet would let it go at once.
            _ if (0..self.machines.len()).all(|it| !self.writes(it, disk)) => {
                self.place(disk, node)
            }
            _ => {
                self.set_stage(disk, PodStage::Terminating);
                self.within(0..2, move |world| world.send_pod_back(disk, node));
            }
        }
    }

    fn is_up(&self, machine: usize) -> bool {
        matches!(
            self.machines[machine].power,
            Power::Running | Power::Booting
        )
    }

    fn start(&mut self, machine: usize) {
        if self.machines[machine].power == Power::Stopped && self.machines[machine].node.is_some() {
            self.boot(machine);
        }
    }

    fn die(&mut self, machine: usize, how: Power) -> bool {
        if !self.is_up(machine) {
            return false;
        }
        self.set_power(machine, how);
        match self.rng.u8(..10) {
            0..=1 => {}
            2..=3 => self.unless_changed(machine, 20..70, Self::finish_dying),
            _ => self.unless_changed(machine, 6..10, Self::finish_dying),
        }
        true
    }

    fn stop(&mut self, _: usize, machine: usize) {
        if self.die(machine, Power::Stopping) {
            match self.rng.u8(..6) {
                0..=2 => self.within(8..50, move |world| world.start(machine)),
                3 => self.within(8..40, move |world| world.replace(machine)),
                _ => {}
            }
        }
    }

    fn terminate(&mut self, disk: usize, machine: usize) {
        if !self.die(machine, Power::Terminating) {
            return;
        }
        if self.rng.bool() {
            self.within(0..30, move |world| world.delete_node_of(disk, machine));
        }
        if self.rng.bool() {
            self.within(8..30, move |world| world.replace(machine));
        }
        if self.chance(30) {
            self.within(10..30, move |world| {
                if world.machines[machine].power == Power::Terminated {
                    world.set_power(machine, Power::Vanished);
                }
            });
        }
    }

    /// A new machine takes the dead one's name.
    fn replace(&mut self, old: usize) {
        if let Some(name) = self.machines[old]
            .power
            .is_dead()
            .then(|| self.machines[old].node.take())
            .flatten()
        {
            let new = self.launch(name);
            self.hide(new);
            self.trouble_later(new);
        }
    }

    /// A machine that has taken a node's name gets the pods, and then meets a fault of its own. That
    /// may come after the storm, since few storms last until we must have noticed the takeover.
    fn trouble_later(&mut self, machine: usize) {
        if !self.settings.all_drivers.is_on {
            return;
        }
        self.within(40..50, move |world| {
            world.store.emptiest_node = world.machines[machine].node.clone();
            (0..world.store.volumes.len()).for_each(|disk| world.move_pod(disk, machine));
        });
        let faults: [Fault; 4] = [
            Self::partition,
            Self::hang,
            Self::delete_node_of,
            Self::stop,
        ];
        let (fault, delay) = (faults[self.rng.usize(..4)], self.seconds(30..240));
        let end = runtime::instant() + delay + 2 * SLACK;
        self.in_flight_until = self.in_flight_until.max(end);
        self.after(delay, move |world| {
            if world.is_up(machine) && world.rng.u8(..4) > 0 {
                fault(world, 0, machine);
            }
        });
    }

    fn hide(&mut self, machine: usize) {
        self.machines[machine].hidden_until = runtime::instant() + self.seconds(0..200);
    }

    pub fn launch(&mut self, name: NodeName) -> usize {
        tell!(self, "world     a new machine is launched as {name}");
        let machine = self.add_machine(Some(name), Power::Stopped, Duration::ZERO);
        self.boot(machine);
        self.keep_heartbeat(machine);
        machine
    }

    /// Often straight after a drain, as reboot coordinators do it.
    fn reboot(&mut self, disk: usize, machine: usize) {
        if self.rng.bool() {
            self.move_pod(disk, machine);
            // When the node is uncordoned, the scheduler often finds it the emptiest.
            if let Some(node) = self.machines[machine]
                .node
                .clone()
                .filter(|_| self.rng.bool())
            {
                self.within(5..50, move |world| world.send_pod_back(disk, node));
            }
        }
        self.within(0..5, move |world| {
            if world.machines[machine].power == Power::Running {
                world.boot(machine);
            }
        });
    }

    fn hibernate(&mut self, _: usize, machine: usize) {
        if self.machines[machine].power == Power::Running {
            self.set_power(machine, Power::Hibernated);
            self.unless_changed(machine, 15..90, |world, machine| {
                world.set_power(machine, Power::Running)
            });
        }
    }

    fn partition(&mut self, _: usize, machine: usize) {
        self.set_partitioned(machine, true);
        self.within(15..140, move |world| world.set_partitioned(machine, false));
    }

    /// At its worst, the machine goes on writing. The platform's checks follow it late, both ways.
    fn hang(&mut self, disk: usize, machine: usize) {
        self.partition(disk, machine);
        self.within(0..40, move |world| world.report_impaired(machine));
        // A host that fails takes other machines with it.
        let neighbour = self.rng.usize(..self.machines.len());
        if self.chance(25) {
            self.partition(disk, neighbour);
            self.report_impaired(neighbour);
        }
    }

    /// The machine works, and may later be cut off while the report still stands.
    fn report_falsely(&mut self, disk: usize, machine: usize) {
        self.report_impaired(machine);
        if self.chance(70) {
            self.within(15..40, move |world| world.partition(disk, machine));
        }
    }

    pub fn report_impaired(&mut self, machine: usize) {
        let it = &self.machines[machine];
        // The checker keeps only the last report, which a read may still be about.
        if (it.health_report).is_none_or(|it| it.until + SLACK < runtime::instant()) {
            tell!(self, "cloud     calls i-{machine} impaired");
            let (since, until) = (self.wall(), runtime::instant() + self.seconds(20..150));
            self.machines[machine].health_report = Some(HealthReport { since, until });
        }
    }

    /// As an autoscaler does. It may then change its mind, or bring up a machine of the same name.
    fn give_notice(&mut self, disk: usize, machine: usize) {
        let Some(name) = self.connected_node(machine) else {
            return;
        };
        tell!(self, "k8s       gives notice on {name}");
        self.edit_node(&name, |it| it.notices = vec!["a taint"]);
        match self.rng.u8(..8) {
            0..=2 => self.within(0..15, move |world| world.terminate(disk, machine)),
            3..=4 => self.within(0..15, move |world| world.stop(disk, machine)),
            5..=6 => {
                self.set_power(machine, Power::Terminating);
                self.unless_changed(machine, 30..70, Self::finish_dying);
                self.machines[machine].node = None;
                let new = self.launch(name);
                self.hide(new);
                self.trouble_later(new);
            }
            _ => {}
        }
    }

    pub fn set_partitioned(&mut self, machine: usize, partitioned: bool) {
        tell!(
            self,
            "world     i-{machine} is {}",
            if partitioned {
                "partitioned"
            } else {
                "reachable"
            }
        );
        self.machines[machine].partitioned = partitioned;
        self.cloud_changed();
    }

    fn delete_node_of(&mut self, _: usize, machine: usize) {
        if let Some(name) = self.machines[machine].node.clone() {
            tell!(self, "person    deletes {name}");
            self.delete_node(&name);
            self.within(20..90, move |world| world.register(machine));
        }
    }

    fn move_pod(&mut self, disk: usize, _: usize) {
        tell!(self, "person    deletes the pod of vol-{disk}");
        self.set_stage(disk, PodStage::Terminating);
        if disk == 0 {
            self.move_share_pods();
        }
    }

    /// What Kubernetes does after six minutes: an Unpublish for a machine that may be writing.
    fn give_up_waiting(&mut self, disk: usize, machine: usize) {
        if self.is_up(machine) && self.rng.bool() {
            self.partition(disk, machine);
        }
        let name = self
            .store
            .attachment_for(disk, &self.machines[machine].id)
            .map(|it| it.name.clone());
        if let Some(name) = name.filter(|_| self.connected_node(machine).is_none()) {
            tell!(
                self,
                "k8s       gives up waiting for an unmount, and deletes the pod and {name}"
            );
            self.remove_pod(disk);
            self.edit_attachment(&name, |it| it.deleting = true);
            self.report_attached(disk);
        }
    }

    /// Sometimes to repair it on a machine outside the cluster.
    pub fn detach_by_hand(&mut self, disk: usize, _: usize) {
        if self.is_unsourced(disk) {
            return;
        }
        tell!(self, "person    forces vol-{disk} off its machine");
        self.free(disk);
        if self.settings.reattaches {
            self.reattach_soon(disk);
        }
        if self.rng.bool() {
            let rescue = self.add_machine(None, Power::Running, Duration::ZERO);
            self.hide(rescue);
            self.attach(disk, rescue);
            self.mount(rescue, disk, None);
            self.within(20..90, move |world| {
                world.machines[rescue].mounts.clear();
                world.hold_by(disk, rescue).inspect(|_| world.free(disk));
            });
        }
    }

    /// The last disk is a root disk.
    fn ask_the_cli(&mut self, _: usize, machine: usize) {
        let (disk, command) = (self.rng.usize(..self.disks.len()), self.settings.command);
        let holder = self.holder(disk).unwrap_or(machine);
        match self.rng.bool() {
            true if command == Command::ReleaseAndStop => self.partition(disk, holder),
            true if command != Command::DetachHandle && self.rng.bool() => {
                self.terminate(disk, holder)
            }
            true => self.stop(disk, holder),
            false => {}
        }
        // Otherwise a controller nearly always gets there first.
        if command != Command::DetachHandle && self.rng.bool() {
            self.pause(disk, holder);
        }
        self.within(0..15, move |world| world.run_command(disk));
    }

    /// Often on a node that then dies, so that its other volume has to leave alone.
    fn opt_out(&mut self, _: usize, _: usize) {
        tell!(self, "person    opts vol-0 out");
        if let Some(holder) = self.holder(0).filter(|_| self.rng.bool()) {
            self.within(0..20, move |world| world.stop(0, holder));
        }
        self.store.opted_out.get_or_insert(runtime::instant());
        self.within(30..120, |world| world.store.opted_out = None);
    }

    pub fn pause(&mut self, _: usize, _: usize) {
        tell!(self, "person    pauses us");
        self.store.paused.get_or_insert(runtime::instant());
        self.edit_lease(|it| it.paused = true);
        self.within(30..120, |world| {
            world.store.paused = None;
            world.edit_lease(|it| it.paused = false);
        });
    }

    fn api_outage(&mut self, _: usize, _: usize) {
        tell!(self, "world     the API server is down");
        self.store.down = true;
        self.within(5..80, |world| {
            tell!(world, "world     the API server is up");
            world.store.down = false;
            world.reconcile_soon();
        });
    }

    fn cut_off_replica(&mut self, _: usize, _: usize) {
        let (replica, time) = (self.rng.usize(..self.processes.len()), self.seconds(5..60));
        tell!(self, "replica{replica}  loses the API server for {time:?}");
        if let Some(process) = &mut self.processes[replica] {
            process.cut_off_until = runtime::instant() + time;
        }
        KINDS
            .into_iter()
            .for_each(|kind| self.stall_watch(replica, kind, time));
    }

    fn stall_a_watch(&mut self, _: usize, _: usize) {
        let (kind, time) = (KINDS[self.rng.usize(..KINDS.len())], self.seconds(2..90));
        tell!(self, "world     watches of {kind:?} stall for {time:?}");
        (0..self.processes.len()).for_each(|replica| self.stall_watch(replica, kind, time));
    }

    /// As a replica with a wrong clock would leave it. One of us must live to see it run out.
    fn misdate_an_intent(&mut self, disk: usize, _: usize) {
        let Some(hold) = self.disks[disk].hold else {
            return;
        };
        if self.store.volumes[disk].intent.is_some() || self.settings.short_lives {
            return;
        }
        tell!(
            self,
            "world     vol-{disk} gets an intent that expires in a year"
        );
        let intent = DetachIntent {
            instance: self.machines[hold.machine].id.clone(),
            expires: self.wall() + Duration::from_secs(365 * 24 * 3600),
            owner: Owner(String::new()),
        };
        self.store.visited.insert((disk, intent.instance.clone()));
        self.edit_volume(disk, |it| it.intent = Some(intent));
    }

    fn kill_a_replica(&mut self, _: usize, _: usize) {
        let replica = self.rng.usize(..self.processes.len());
        self.crash(replica);
    }
}
