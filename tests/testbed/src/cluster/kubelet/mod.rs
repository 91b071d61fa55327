//! A simulated kubelet, which lives and dies with its simulated machine.

mod node;
mod pods;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use jiff::Timestamp;
use tokio::time::{sleep, timeout};

use super::Scope;
use crate::{
    clouds::Front,
    ec2::{Ec2, InstanceId, InstanceState, VolumeId},
};

const HEARTBEAT_PERIOD: Duration = Duration::from_secs(10);
/// How soon a disk that turns up with no change in the cluster is mounted.
const RESYNC_PERIOD: Duration = Duration::from_secs(2);
/// How soon a change to the machine is noticed. Changes in the cluster are watched.
const TICK: Duration = Duration::from_millis(200);

/// A volume that a running pod has mounted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    pub pod: String,
    pub pod_uid: String,
    pub volume: VolumeId,
    attached_at: Timestamp,
}

/// What is in the machine's memory.
#[derive(Default)]
struct Guest {
    boot: u32,
    /// The mounts of each running pod, by its UID.
    pods: BTreeMap<String, Vec<Mount>>,
    is_awake: bool,
    is_partitioned: bool,
    /// The volumes that the kubelet lists as in use with or without a pod.
    never_unmounted: Vec<VolumeId>,
    /// The boot in which the kubelet last registered.
    registered_in: Option<u32>,
    last_heartbeat: Option<Instant>,
}

/// An instance, and the kubelet on it. Change its power through [`Ec2`]. Clones share it.
///
/// The kubelet speaks only while the instance is `running`. Its pods keep their mounts until the
/// instance is stopped, terminated or booted again, so also while it is stopping or hibernated.
#[derive(Clone)]
pub struct Machine {
    /// The name of its Node.
    pub name: String,
    pub instance: InstanceId,
    /// Whether the cloud's own driver runs on it.
    pub(super) has_cloud_driver: bool,
    ec2: Ec2,
    guest: Arc<Mutex<Guest>>,
}

impl Machine {
    pub(super) fn new(name: String, instance: InstanceId, ec2: Ec2) -> Self {
        Self {
            name,
            instance,
            has_cloud_driver: true,
            ec2,
            guest: Arc::default(),
        }
    }

    /// Cuts the kubelet off from the API server. Its pods keep running and writing.
    pub fn partition(&self) {
        self.guest().is_partitioned = true;
    }

    /// Keeps the volume in the Node's `volumesInUse` for good, as an unmount that always fails does.
    pub fn never_unmount(&self, volume: VolumeId) {
        self.guest().never_unmounted.push(volume);
    }

    pub fn heal(&self) {
        self.guest().is_partitioned = false;
    }

    /// When the API server last accepted a renewal of its Lease.
    pub fn last_heartbeat(&self) -> Option<Instant> {
        self.guest().last_heartbeat
    }

    pub fn boot_id(&self) -> String {
        format!("{}-boot-{}", self.instance, self.guest().boot)
    }

    /// What its pods have mounted at this instant, whatever Kubernetes believes.
    pub fn mounts(&self) -> Vec<Mount> {
        self.guest().pods.values().flatten().cloned().collect()
    }

    /// Whether a write would reach the disk. Attaching it again does not revive a mount.
    pub fn is_alive(&self, mount: &Mount) -> bool {
        let attachment = self.ec2.attachment(mount.volume, self.instance);
        attachment.is_some_and(|it| it.attached_at == mount.attached_at)
    }

    /// The guest, brought up to date with what has happened to the instance.
    fn guest(&self) -> MutexGuard<'_, Guest> {
        let mut guest = self.guest.lock().unwrap_or_else(PoisonError::into_inner);
        let instance = self.ec2.instance(self.instance);
        let instance = instance.expect("a launched instance");
        let is_off = match instance.state {
            InstanceState::Stopped => !instance.is_hibernated(),
            state => state == InstanceState::Terminated,
        };
        if is_off || guest.boot != instance.boots {
            guest.pods.clear();
        }
        guest.boot = instance.boots;
        guest.is_awake = instance.state == InstanceState::Running;
        guest
    }

    fn can_speak(&self) -> bool {
        let guest = self.guest();
        guest.is_awake && !guest.is_partitioned
    }

    /// What the kubelet must react to at once.
    fn condition(&self) -> (u32, bool, bool) {
        let guest = self.guest();
        (guest.boot, guest.is_awake, guest.is_partitioned)
    }

    fn is_registered(&self) -> bool {
        let guest = self.guest();
        guest.registered_in == Some(guest.boot)
    }
}

pub(super) struct Kubelet {
    pub machine: Machine,
    pub scope: Arc<Scope>,
    pub front: Arc<dyn Front>,
}

impl Kubelet {
    pub async fn run(self) {
        tokio::join!(self.heartbeat(), self.reconcile());
    }

    async fn heartbeat(&self) {
        let mut due = Instant::now();
        loop {
            let now = Instant::now();
            if !self.machine.can_speak() || !self.machine.is_registered() {
                due = now;
            } else if now >= due && self.renew_lease().await.is_ok() {
                self.machine.guest().last_heartbeat = Some(now);
                due = now + HEARTBEAT_PERIOD;
            }
            sleep(TICK).await;
        }
    }

    async fn reconcile(&self) {
        let mut changes = self.scope.changes();
        loop {
            let condition = self.machine.condition();
            if self.machine.can_speak() && self.sync().await.is_err() {
                sleep(TICK).await;
                continue;
            }
            let resync = Instant::now() + RESYNC_PERIOD;
            while timeout(TICK, changes.changed()).await.is_err()
                && self.machine.condition() == condition
                && Instant::now() < resync
            {}
        }
    }

    async fn sync(&self) -> kube::Result<()> {
        if !self.machine.is_registered() {
            let boot = self.machine.guest().boot;
            self.register().await?;
            self.machine.guest().registered_in = Some(boot);
        }
        // Like the real one, it registers only once in a boot, so a deleted Node stays deleted.
        let Some(node) = self.scope.nodes.get(&self.machine.name) else {
            return Ok(());
        };
        let in_use = self.sync_pods(&node).await?;
        self.report_status(&node, in_use).await
    }

    /// The name of a volume in a Node's status.
    fn unique_name(&self, volume: VolumeId) -> String {
        let handle = self.front.handle(volume);
        format!("kubernetes.io/csi/{}^{handle}", self.scope.driver_name)
    }
}
