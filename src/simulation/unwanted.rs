//! A volume whose workload is deleted, and whose attachment stays because a kubelet never reports
//! the unmount.

use super::checker::{SLACK, lasted};
use super::settings::Command;
use super::world::{World, tell};
use crate::runtime;
use crate::safety::Change;

impl World {
    /// Someone may then detach the disk by hand. In the end the workload is made again.
    pub fn abandon(&mut self, disk: usize, machine: usize) {
        let holder = self.holder(disk).and_then(|it| self.connected_node(it));
        let is_placed = |(on, _): &(_, _)| Some(on) == holder.as_ref();
        if self.is_unsourced(disk) || !self.store.pods[disk].as_ref().is_some_and(is_placed) {
            return;
        }
        tell!(self, "person    deletes the workload of vol-{disk}");
        self.store.abandoned.insert(disk, runtime::instant());
        self.remove_pod(disk);
        if self.rng.bool() {
            self.edit_volume(disk, |it| it.is_released = true);
        }
        if self.chance(80) {
            self.within(0..30, move |world| {
                if world.store.abandoned.contains_key(&disk) {
                    world.detach_by_hand(disk, machine);
                }
            });
        }
        self.within(20..120, move |world| world.want_again(disk));
    }

    pub fn want_again(&mut self, disk: usize) {
        if self.store.abandoned.remove(&disk).is_some() {
            self.edit_volume(disk, |it| it.is_released = false);
            self.reconcile_soon();
        }
    }

    /// A controller gives a working node only the disks that a pod wants, and takes only the others.
    pub fn judge_want(&mut self, change: &Change, command: Option<Command>) {
        let (Change::MarkDetached(it, _) | Change::DeleteAttachment(it)) = change else {
            return;
        };
        let disk = self.store.disk_of(it);
        if matches!(change, Change::MarkDetached(..)) {
            let is_abandoned = lasted(self.store.abandoned.get(&disk).copied(), SLACK);
            // With no cloud to ask, nothing proves that the attachment holds nothing.
            return self.forbid(
                is_abandoned && !self.settings.stale_taint,
                "a disk that nothing wants was attached again",
            );
        }
        let is_heard = |it: &usize| lasted(self.machines[*it].heard_since, SLACK);
        let machine = self.machine_named(&it.node).filter(is_heard);
        let Some(machine) = machine.filter(|_| command.is_none()) else {
            return;
        };
        self.tally.count("delete_unwanted");
        let has_long_had_pod = lasted(self.store.placed_at.get(&disk).copied(), SLACK);
        self.forbid(
            self.has_pod(machine, disk) && has_long_had_pod,
            "an attachment that a pod wants was deleted",
        );
        let hold = self.hold_by(disk, machine);
        self.forbid(
            hold.is_some_and(|it| it.since + SLACK <= self.wall()),
            "an attachment was deleted while a working node had its disk",
        );
    }
}
