//! Runs the writers, and judges by what the machines and the cloud truly hold.
//!
//! It shares a thread with the simulators, so nothing moves during one look.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use testbed::{
    cluster::{Cluster, Machine, Mount, is_deleting, node_of, taints},
    ec2::{AttachmentState, InstanceId, InstanceState, VolumeId},
};

use crate::{
    report::{Rule, Violation},
    store::{Log, OutOfSequence, Writer},
    timeline::Timeline,
};

pub const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service";

/// From power-on to the kubelet's start. The safety rules assume that it outlasts a permit.
pub const BOOT: Duration = Duration::from_secs(12);

/// A pod's process, which lives as long as its mount.
struct Process {
    machine: Machine,
    mount: Mount,
    writer: Writer,
}

/// The latest acknowledged write to a volume.
#[derive(Clone)]
pub struct LastWrite {
    pub at: Instant,
    pub instance: InstanceId,
    pub pod_uid: String,
}

struct Placement {
    pod: String,
    /// The one that had the node's name when the pod was bound.
    machine: Machine,
}

#[derive(Default)]
pub struct Checker {
    pub timeline: Timeline,
    pub violations: Vec<Violation>,
    pub logs: BTreeMap<VolumeId, Log>,
    pub last_writes: BTreeMap<VolumeId, LastWrite>,
    /// How often a volume was next written from another machine.
    pub moves: u64,
    processes: Vec<Process>,
    /// The pods that are bound to a node and not deleted, by UID.
    pods: BTreeMap<String, Placement>,
    tainted: BTreeSet<String>,
}

impl Checker {
    pub fn look(&mut self, cluster: &Cluster) {
        // First, since a kubelet that can see a deletion ends the process at once.
        self.check_deletions(cluster);
        self.follow_mounts(cluster);
        self.check_mounts(cluster);
        self.write(cluster);
        self.follow_taints(cluster);
    }

    /// Keeps only the first breach of each rule by each subject.
    pub fn violate(&mut self, rule: Rule, subject: impl ToString, detail: String) {
        let subject = subject.to_string();
        if !(self.violations.iter()).any(|it| it.rule == rule && it.subject == subject) {
            (self.timeline).note(format!("*** {rule:?}: {subject}: {detail}"));
            self.violations.push(Violation {
                at: Timestamp::now(),
                rule,
                subject,
                detail,
            });
        }
    }

    pub fn read_back(&mut self) {
        let losses: Vec<_> = (self.logs.iter().map(|(id, log)| (*id, log.lost()))).collect();
        for (volume, lost) in losses.into_iter().filter(|(_, lost)| *lost > 0) {
            let detail = format!("{lost} acknowledged records are not on the disk");
            self.violate(Rule::RecordLost, volume, detail);
        }
    }

    fn check_deletions(&mut self, cluster: &Cluster) {
        let mut missing = std::mem::take(&mut self.pods);
        for pod in cluster.pods.all().iter().filter(|it| !is_deleting(&***it)) {
            let Some((uid, node)) = pod.uid().zip(node_of(pod)) else {
                continue;
            };
            let placement = missing.remove(&uid).unwrap_or_else(|| {
                let (pod, mut machines) = (pod.name_any(), cluster.machines().into_iter());
                self.timeline.note(format!("pod {pod} is bound to {node}"));
                let machine = machines.rfind(|it| it.name == node).expect("a known node");
                Placement { pod, machine }
            });
            self.pods.insert(uid, placement);
        }
        for (uid, Placement { pod, machine }) in missing {
            let node = &machine.name;
            (self.timeline).note(format!("pod {pod} is deleted from {node}"));
            // A later machine of that name answers for the pod only once it runs it.
            let ran = |it: &Process| it.mount.pod_uid == uid && is_up(cluster, &it.machine);
            if has_booted(cluster, &machine) || self.processes.iter().any(ran) {
                let detail = format!("pod {pod} was deleted while its machine was up");
                self.violate(Rule::LivePodDeleted, node, detail);
            }
        }
    }

    fn follow_mounts(&mut self, cluster: &Cluster) {
        self.processes.retain(|Process { machine, mount, .. }| {
            let lives = machine.mounts().contains(mount);
            if !lives {
                let (volume, node) = (mount.volume, &machine.name);
                (self.timeline).note(format!("{volume} is no longer mounted on {node}"));
            }
            lives
        });
        for machine in cluster.machines() {
            for mount in machine.mounts() {
                if !self.processes.iter().any(|it| it.mount == mount) {
                    let (volume, pod, node) = (mount.volume, &mount.pod, &machine.name);
                    (self.timeline).note(format!("{volume} is mounted by {pod} on {node}"));
                    self.processes.push(Process {
                        writer: self.logs.entry(volume).or_default().open(),
                        machine: machine.clone(),
                        mount,
                    });
                }
            }
        }
    }

    fn check_mounts(&mut self, cluster: &Cluster) {
        let (mut writers, mut pulled) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for process @ Process { machine, mount, .. } in &self.processes {
            let is_up = is_up(cluster, machine);
            if is_up || process.can_write(cluster) {
                let nodes = writers.entry(mount.volume).or_default();
                nodes.push(machine.name.clone());
            }
            let disk = cluster.ec2.attachment(mount.volume, machine.instance);
            let is_left_alone = disk.is_some_and(|it| it.state == AttachmentState::Attached);
            if is_up && !(is_left_alone && machine.is_alive(mount)) {
                pulled.push((mount.volume, machine.name.clone()));
            }
        }
        for (volume, nodes) in writers.into_iter().filter(|(_, it)| it.len() > 1) {
            self.violate(Rule::TwoWriters, volume, format!("mounted on {nodes:?}"));
        }
        for (volume, node) in pulled {
            let detail = format!("detached from {node}, which is up and has it mounted");
            self.violate(Rule::DiskPulled, volume, detail);
        }
    }

    fn write(&mut self, cluster: &Cluster) {
        let mut breaks = Vec::new();
        for process in self.processes.iter_mut().filter(|it| it.can_write(cluster)) {
            let (volume, instance) = (process.mount.volume, process.machine.instance);
            let log = self.logs.entry(volume).or_default();
            breaks.extend(log.append(&mut process.writer).err().map(|it| (volume, it)));
            let write = LastWrite {
                at: Instant::now(),
                instance,
                pod_uid: process.mount.pod_uid.clone(),
            };
            let earlier = self.last_writes.insert(volume, write);
            self.moves += u64::from(earlier.is_some_and(|it| it.instance != instance));
        }
        for (volume, OutOfSequence { number, expected }) in breaks {
            let detail = format!("record {number} was acknowledged in place of {expected}");
            self.violate(Rule::OutOfSequence, volume, detail);
        }
    }

    fn follow_taints(&mut self, cluster: &Cluster) {
        let nodes = cluster.nodes.all();
        let tainted = nodes.iter().filter(|it| is_out_of_service(it));
        let tainted: BTreeSet<_> = tainted.map(|it| it.name_any()).collect();
        for node in tainted.difference(&self.tainted) {
            self.timeline.note(format!("{node} is tainted"));
        }
        for node in self.tainted.difference(&tainted) {
            self.timeline.note(format!("{node} is no longer tainted"));
        }
        self.tainted = tainted;
    }
}

impl Process {
    /// At its worst: a machine writes while it shuts down, and to a disk that has come back.
    fn can_write(&self, cluster: &Cluster) -> bool {
        use InstanceState::{Running, ShuttingDown, Stopping};
        let (ec2, id) = (&cluster.ec2, self.machine.instance);
        let disk = ec2.attachment(self.mount.volume, id);
        (ec2.instance(id)).is_some_and(|it| matches!(it.state, Running | Stopping | ShuttingDown))
            && disk.is_some_and(|it| it.state != AttachmentState::Attaching)
    }
}

pub fn is_out_of_service(node: &Node) -> bool {
    taints(node).any(|it| it.key == OUT_OF_SERVICE)
}

/// Whether it runs, or will carry on where it left off.
fn is_up(cluster: &Cluster, machine: &Machine) -> bool {
    let instance = cluster.ec2.instance(machine.instance);
    instance.is_some_and(|it| it.state == InstanceState::Running || it.is_hibernated())
}

fn has_booted(cluster: &Cluster, machine: &Machine) -> bool {
    let instance = cluster.ec2.instance(machine.instance);
    is_up(cluster, machine) && instance.is_some_and(|it| it.launched_at + BOOT < Timestamp::now())
}
