//! A person on call, who runs `status` and pastes what it advises. It must find every volume that has
//! been stuck for `--stuck-after`, and the checker judges the advised commands as it does any others.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::checker::lasted;
use super::listing::DRIVER;
use super::settings::{Command, FORCE_AFTER};
use super::world::{World, tell};
use crate::cloud::Cloud;
use crate::cluster::{ControllerSigns, Coverage, NamedTarget};
use crate::diagnose::{
    Clients, CloudClient, Controllers, Diagnoser, Diagnosis, Inventory, Invocation, Source,
    VolumeInfo,
};
use crate::runtime;
use crate::safety::{InstanceId, NodeName, Pod, PodStage, PvName, Uid};

const STUCK_AFTER: Duration = Duration::from_secs(30);

/// How far the person's clock may be behind.
const SKEW: Duration = Duration::from_secs(5);

/// The least time between two looks, which keeps the run quick.
const BETWEEN_LOOKS: Duration = Duration::from_secs(20);

const PLATFORM: &str = "simulated";

#[derive(Default)]
pub struct OnCall {
    pub pods: BTreeMap<Uid, PodLife>,
    /// For each PV whose pod cannot write: all that bears on it, and since when that has been as it is.
    waiting: BTreeMap<PvName, (String, Instant)>,
    last_look: Option<Instant>,
}

pub struct PodLife {
    pub created: Timestamp,
    pub has_run: bool,
}

impl World {
    /// Called at every inspection.
    pub fn be_on_call(&mut self) {
        self.follow_waiting_volumes();
        let mut waiting = self.on_call.waiting.iter();
        let is_stuck = |it: &(_, &(String, Instant))| lasted(Some(it.1.1), STUCK_AFTER + SKEW);
        let stuck = BTreeMap::from_iter(
            waiting
                .by_ref()
                .filter(is_stuck)
                .map(|(name, it)| (name.clone(), it.1)),
        );
        let is_due =
            self.on_call.last_look.is_none() || lasted(self.on_call.last_look, BETWEEN_LOOKS);
        let is_curious = !self.on_call.waiting.is_empty() && self.storming;
        if is_due && (is_curious || !stuck.is_empty()) {
            self.on_call.last_look = Some(runtime::instant());
            self.run_status(stuck);
        }
    }

    fn follow_waiting_volumes(&mut self) {
        let (now, mut waiting) = (self.wall(), BTreeMap::new());
        for (_, pod) in self.store.all_pods() {
            let life = (self.on_call.pods.entry(pod.uid.clone())).or_insert(PodLife {
                created: now,
                has_run: false,
            });
            life.has_run |= pod.stage == PodStage::Running;
        }
        // While the API server is down, nothing can move and nobody can look.
        for pv in (self
            .store
            .volumes
            .iter()
            .chain(&self.store.unattached_volumes))
        .filter(|_| !self.store.down)
        {
            if let Some(state) = self.state_if_waiting(&pv.name) {
                let earlier = self
                    .on_call
                    .waiting
                    .get(&pv.name)
                    .filter(|it| it.0 == state);
                let since = earlier.map_or_else(runtime::instant, |it| it.1);
                waiting.insert(pv.name.clone(), (state, since));
            }
        }
        self.on_call.waiting = waiting;
    }

    /// By the truth, and not by what the cluster or the cloud says.
    fn state_if_waiting(&self, pv: &PvName) -> Option<String> {
        let store = &self.store;
        let disk = store.volumes.iter().position(|it| it.name == *pv);
        let machine = |node| {
            self.machine_named(node)
                .filter(|it| self.connected_node(*it).is_some())
        };
        let pods = match disk {
            Some(disk) => Vec::from_iter(
                store.pods[disk]
                    .iter()
                    .filter(|(on, _)| machine(on).is_none_or(|it| !self.writes(it, disk))),
            ),
            None => Vec::from_iter(
                store
                    .share_pods
                    .iter()
                    .filter(|it| !it.has_local_volume)
                    .flat_map(|it| &it.placed)
                    .filter(|(on, pod)| {
                        pod.claims.iter().any(|it| it == pv.as_str()) && machine(on).is_none()
                    }),
            ),
        };
        let attachments = Vec::from_iter(disk.into_iter().flat_map(|it| store.attachments_of(it)));
        let is_released = disk.is_some_and(|it| store.volumes[it].is_released);
        if pods.is_empty()
            && attachments
                .iter()
                .all(|it| it.is_established() && !is_released)
        {
            return None;
        }
        let pods = Vec::from_iter(pods.iter().map(|(on, pod)| {
            let machine = self.machine_named(on).map(|it| &self.machines[it]);
            // A kubelet may speak once between two inspections, and the wait then starts again.
            let silent_since = (store.leases.get(on))
                .filter(|_| machine.is_none_or(|it| it.heard_since.is_none()));
            (
                &pod.uid,
                pod.stage,
                store.nodes.contains_key(on),
                machine.map(|it| it.heard_since.map(|at| at - self.epoch)),
                silent_since,
            )
        }));
        let attachments = Vec::from_iter(
            attachments
                .iter()
                .map(|it| (&it.uid, it.attached, it.deleting)),
        );
        let hold = disk
            .and_then(|it| self.disks[it].hold)
            .map(|it| (it.machine, it.since));
        Some(format!("{pods:?} {attachments:?} {hold:?} {is_released}"))
    }

    /// `stuck`: the volumes that it must find, each with the start of its wait.
    fn run_status(&mut self, stuck: BTreeMap<PvName, Instant>) {
        let port = self.port(None, Some(Command::Release));
        let (now, cluster) = (port.runtime.now(), self.list_for(&port, NamedTarget::Node));
        let mut inventory = Inventory::new(self.snapshot(), now);
        inventory.add_pods(
            self.store
                .all_pods()
                .map(|it| self.pod_details(it))
                .collect(),
        );
        let own = (!self.settings.all_drivers.unsourced_driver)
            .then(|| Source::Driver(DRIVER.to_owned()));
        let client = || {
            CloudClient::new(
                (cluster.clone(), now),
                None,
                Cloud::of_platform(port.clone()),
                &port.runtime,
            )
        };
        let nodes = self
            .store
            .nodes
            .keys()
            .chain(self.store.attachments.values().map(|it| &it.node));
        let clients = Clients {
            all: BTreeMap::from_iter(
                own.into_iter()
                    .chain([Source::Platform(PLATFORM)])
                    .map(|it| (it, client())),
            ),
            platforms: nodes.map(|it| (it.clone(), PLATFORM)).collect(),
        };
        let name = match self.settings.all_drivers.is_on {
            true => Coverage::name_of_all(PLATFORM),
            false => DRIVER.to_owned(),
        };
        let signs = ControllerSigns {
            lease: self.store.lease.clone(),
            ..ControllerSigns::default()
        };
        let controllers = Controllers {
            signs: [(name, signs)].into(),
            read_at: now,
        };
        let invocation = Invocation {
            program: "csi-unstick",
            cluster_flags: Vec::new(),
            own_flags: Vec::new(),
        };
        let keys = Vec::from_iter(inventory.keys());
        let mut diagnoser = Diagnoser::new(
            inventory,
            controllers,
            clients,
            invocation,
            (FORCE_AFTER, STUCK_AFTER),
        );
        tokio::spawn(async move {
            let found = diagnoser.suspects(&keys).await;
            let world = &mut *port.sim.world();
            // With a cloud that did not answer, `status` says so, and does not exit with 0.
            if diagnoser.cloud_faults().is_empty() {
                world.judge_diagnosis(&stuck, &found);
            }
            for (info, diagnoses) in &found {
                diagnoses
                    .iter()
                    .for_each(|it| world.follow_advice(info, it));
            }
            port.runtime.stop();
        });
    }

    fn judge_diagnosis(
        &mut self,
        stuck: &BTreeMap<PvName, Instant>,
        found: &[(VolumeInfo, Vec<Diagnosis>)],
    ) {
        self.follow_waiting_volumes();
        for (pv, since) in stuck {
            // It may have moved while the cloud was read.
            if let Some((state, _)) = self.on_call.waiting.get(pv).filter(|it| it.1 == *since) {
                let diagnoses = found.iter().filter(|it| it.0.name.as_ref() == Some(pv));
                let is_found = diagnoses.flat_map(|it| &it.1).any(|it| !it.finding.is_note);
                tell!(self, "person    runs status while {pv} is stuck: {state}");
                self.tally.count("stuck_volume_diagnosed");
                self.forbid(!is_found, "status missed a stuck volume");
            }
        }
    }

    /// Reads the command from the text, as a person does.
    fn follow_advice(&mut self, info: &VolumeInfo, diagnosis: &Diagnosis) {
        let (problem, next) = (&diagnosis.finding.problem, &diagnosis.next);
        tell!(self, "status    {:?}: {problem}; next: {next}", info.name);
        let Some((condition, line)) = next.rsplit_once("run: ") else {
            return;
        };
        if self.store.down || self.rng.bool() {
            return;
        }
        self.tally.count("advice_followed");
        let node = |word: &str| word.strip_prefix("node/").map(NodeName::new);
        let disk = info.id.as_ref().map_or(0, |it| self.disk_of(it));
        let pod = |name: &str| {
            info.pods
                .iter()
                .map(|it| &it.pod)
                .find(|it| it.name == name)
                .expect("one of its pods")
        };
        match Vec::from_iter(line.split(' '))[..] {
            ["csi-unstick", "release", name] => {
                self.start_command(Command::Release, disk, node(name), None)
            }
            ["csi-unstick", "release", name, "--stop"] => {
                self.start_command(Command::ReleaseAndStop, disk, node(name), None)
            }
            ["csi-unstick", "reattach", _] => {
                self.start_command(Command::Reattach, disk, None, None)
            }
            ["csi-unstick", "detach", _, "--instance", machine] => self.start_command(
                Command::DetachClaim,
                disk,
                None,
                Some(InstanceId::new(machine)),
            ),
            ["csi-unstick", "detach", _] => {
                self.start_command(Command::DetachClaim, disk, None, None)
            }
            // No rule binds a force, so the person checks the condition. A pod's mount would pass that check.
            ["csi-unstick", "detach", _, "--instance", machine, "--force"] => {
                let machine = self.machine_of(&InstanceId::new(machine));
                let mounted_for = self.machines[machine]
                    .mounts
                    .get(&disk)
                    .and_then(|it| it.pod.as_ref());
                let is_listed = |uid: &Uid| {
                    info.pods
                        .iter()
                        .any(|it| it.pod.uid == *uid && it.running_since.is_some())
                };
                let is_pods = self.writes(machine, disk) && mounted_for.is_some_and(is_listed);
                self.forbid(
                    is_pods && condition.contains("by hand"),
                    "advice to force a disk from under a pod",
                );
            }
            ["kubectl", "delete", "pod", name, "-n", _] => {
                self.delete_pod_by_hand(pod(name), false)
            }
            [
                "kubectl",
                "delete",
                "pod",
                "-n",
                _,
                "--force",
                "--field-selector",
                fields,
            ] => {
                let name = fields.split(['=', ',']).nth(1).expect("a pod's name");
                self.delete_pod_by_hand(pod(name), true)
            }
            _ => panic!("no person could paste {line:?}"),
        }
    }

    fn delete_pod_by_hand(&mut self, pod: &Pod, at_once: bool) {
        let Some(disk) = self.disk_of_pod(pod) else {
            return;
        };
        let mut mounts = self.machines.iter().filter_map(|it| it.mounts.get(&disk));
        let works = mounts.any(|it| it.pod.as_ref() == Some(&pod.uid) && !it.dead);
        self.forbid(works, "advice to delete a pod whose mount works");
        tell!(self, "person    deletes the pod of vol-{disk}, as advised");
        match at_once {
            true => self.remove_pod(disk),
            false => self.set_stage(disk, PodStage::Terminating),
        }
    }
}
