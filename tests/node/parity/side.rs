//! One node, with or without the sidecar, and how each step of a story went on it.

use std::{cell::RefCell, fs, path::Path, thread, time::Duration};

use testbed::{
    Status, eventually,
    node::{DriverSpec, FakeKubelet, Method, NodeDriver, Order, Pod, Volume, mounts},
    sidecar::Sidecar,
};
use tokio::{sync::oneshot, time::timeout};

use super::Driver;
use crate::scene::{scratch, setup, some_probe_intervals};

pub const VOLUME: &str = "v";

/// Far longer than any step that ends takes, and far shorter than the sidecar waits for a replay.
const FOR_EVER: Duration = Duration::from_secs(20);

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    Served,
    Failed,
    NeverEnded,
}

pub struct Side {
    pub kubelet: FakeKubelet,
    pub volume: Volume,
    pub sidecar: Option<Sidecar>,
    pub driver: NodeDriver,
    steps: RefCell<Vec<(&'static str, Outcome)>>,
}

impl Side {
    pub async fn alone(driver: Driver) -> Self {
        Self::start("alone", driver).await
    }

    pub async fn behind_sidecar(driver: Driver) -> Self {
        let mut this = Self::start("behind", driver).await;
        let program = setup().program.args([
            "--hung-after=3s".to_owned(),
            format!("--kubelet-dir={}", this.kubelet.root.display()),
            format!("--state-dir={}", scratch("state").display()),
        ]);
        let sidecar = Sidecar::node(program, &this.driver.socket).await;
        this.kubelet.socket = sidecar.socket();
        this.sidecar = Some(sidecar);
        this
    }

    async fn start(name: &str, driver: Driver) -> Self {
        let [root, storage] = ["kubelet", "storage"].map(|it| scratch(name).join(it));
        for directory in [&root, &storage] {
            fs::create_dir_all(directory).unwrap();
        }
        let spec = DriverSpec {
            stages: driver.stages,
            habits: driver.habits,
            ..DriverSpec::new(scratch(name).join("driver"))
        };
        let kubelet = FakeKubelet {
            root,
            socket: spec.socket.clone(),
            driver: spec.clone(),
            deadline: FakeKubelet::DEADLINE,
        };
        Self {
            volume: kubelet.volume(VOLUME, (driver.kind)(storage)),
            kubelet,
            sidecar: None,
            driver: NodeDriver::start(spec).await,
            steps: RefCell::default(),
        }
    }

    pub fn steps(&self) -> Vec<(&'static str, Outcome)> {
        self.steps.borrow().clone()
    }

    pub async fn first_pod(&self) -> Pod {
        self.kubelet.start_first_pod(&self.volume).await
    }

    /// A first pod that was started before the sidecar was installed.
    pub async fn older_pod(&self) -> Pod {
        let mut direct = self.kubelet.clone();
        direct.socket = self.driver.socket.clone();
        direct.start_first_pod(&self.volume).await
    }

    async fn step(&self, name: &'static str, step: impl Future<Output = Result<(), Status>>) {
        let ended = timeout(FOR_EVER, step).await;
        eprintln!("{}: {name}: {ended:?}", self.kubelet.root.display());
        let outcome = match ended {
            Ok(Ok(())) => Outcome::Served,
            Ok(Err(_)) => Outcome::Failed,
            Err(_) => Outcome::NeverEnded,
        };
        self.steps.borrow_mut().push((name, outcome));
    }

    pub async fn publish(&self, pod: &Pod) {
        self.step("Publish", self.kubelet.publish(pod)).await;
    }

    pub async fn unpublish(&self, pod: &Pod) {
        self.step("Unpublish", self.kubelet.unpublish(pod)).await;
    }

    /// The pod writes a file, which must reach the volume.
    pub async fn write(&self, pod: &Pod) {
        self.step("the pod's write", self.try_write(&pod.target))
            .await;
    }

    /// A new pod counts as served only if it gets the volume: OK for a dead mount starts no pod.
    pub async fn new_pod(&self) -> Pod {
        let pod = self.kubelet.pod(&self.volume);
        let start = async {
            self.kubelet.publish(&pod).await?;
            self.try_write(&pod.target).await
        };
        self.step("a new pod's start", start).await;
        pod
    }

    async fn try_write(&self, target: &Path) -> Result<(), Status> {
        let name = format!("{:x}", fastrand::u64(..));
        let (file, (done, written)) = (target.join(&name), oneshot::channel());
        thread::spawn(move || done.send(fs::write(file, "data")));
        written.await.unwrap()?;
        let stored = self.kubelet.root.with_file_name("storage").join(name);
        Ok(fs::metadata(stored).map(drop)?)
    }

    /// Tears down the last pods and the volume, with one try at each call.
    pub async fn end(&self, pods: &[&Pod]) {
        for pod in pods {
            self.unpublish(pod).await;
        }
        if self.driver.stages {
            self.step("Unstage", self.kubelet.unstage(&self.volume))
                .await;
        }
        let left = mounts::Table::ours().under(&self.kubelet.root);
        let strays = pods.iter().flat_map(|pod| {
            let beside = fs::read_dir(pod.target.parent().unwrap()).unwrap();
            let names = beside.map(|it| it.unwrap().file_name());
            names.filter(|it| it != "mount" && it != "vol_data.json")
        });
        let strays: Vec<_> = strays.collect();
        let tidy = match left.is_empty() && strays.is_empty() {
            true => Ok(()),
            false => Err(Status::unknown(format!("{left:?} {strays:?}"))),
        };
        self.step("leaving nothing behind", async { tidy }).await;
    }

    /// Waits until the sidecar has tried a repair, however that went.
    pub async fn until_tried(&self) {
        let Some(sidecar) = &self.sidecar else { return };
        let has_tried = || {
            let ends = ["mounted the volume again", "a mount is broken"];
            ends.iter().any(|it| !sidecar.logged(it).is_empty())
        };
        eventually("the sidecar tries a repair", has_tried).await;
    }

    pub fn order_mounts(&self, order: Order) {
        self.driver.order(Method::Stage, order);
        self.driver.order(Method::Publish, order);
    }

    /// Kills the clients, and lets the sidecar's replay get stuck in the driver.
    pub async fn kill_and_block_the_replay(&self) {
        self.order_mounts(Order::Block);
        self.driver.kill_clients(VOLUME);
        if self.sidecar.is_some() {
            eventually("a replay reaches the driver", || !self.is_idle()).await;
            some_probe_intervals().await;
        }
    }

    pub fn is_idle(&self) -> bool {
        self.driver.calls().iter().all(|it| it.answer.is_some())
    }
}
