use std::{
    env, fs,
    path::{Path, PathBuf},
    thread,
};

use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
};
use serde_json::Value;

use super::{
    Backend, DriverSpec, FakeKubelet, NodeDriver, Volume,
    kubelet::VOL_DATA,
    mounts::{self, Mount, NONE, Table},
};
use crate::{
    eventually,
    sidecar::{Program, Sidecar},
};

/// What a [`NodeBed`] is made from. All of it lies on the tmpfs that [`super::isolation`] mounts.
pub struct Setup {
    pub program: Program,
    pub driver: DriverSpec,
    pub kubelet_dir: PathBuf,
    pub state_dir: PathBuf,
}

impl Setup {
    /// The sidecar's defaults, and a driver that stages and insists on a secret.
    pub fn new(binary: impl Into<PathBuf>) -> Self {
        let dir = env::temp_dir();
        Self {
            program: Program::without_cloud(binary),
            driver: DriverSpec {
                secret: Some("the-mount-password".to_owned()),
                ..DriverSpec::new(dir.join("driver"))
            },
            kubelet_dir: dir.join("kubelet"),
            state_dir: dir.join("state"),
        }
    }

    pub fn flags(mut self, flags: &[&str]) -> Self {
        self.program = self.program.args(flags);
        self
    }

    pub async fn start(self) -> NodeBed {
        fs::create_dir_all(&self.kubelet_dir).expect("kubelet's directory");
        let driver = NodeDriver::start(self.driver.clone()).await;
        let program = self.program.args([
            format!("--kubelet-dir={}", self.kubelet_dir.display()),
            format!("--state-dir={}", self.state_dir.display()),
        ]);
        let sidecar = Sidecar::node(program, &driver.socket).await;
        let kubelet = FakeKubelet {
            root: self.kubelet_dir,
            driver: self.driver,
            socket: sidecar.socket(),
            deadline: FakeKubelet::DEADLINE,
        };
        NodeBed {
            kubelet,
            sidecar,
            driver,
            state_dir: self.state_dir,
        }
    }
}

/// A fake kubelet, the real sidecar and the node driver. Only for use in [`super::isolation`].
pub struct NodeBed {
    pub kubelet: FakeKubelet,
    pub sidecar: Sidecar,
    pub driver: NodeDriver,
    pub state_dir: PathBuf,
}

impl NodeBed {
    /// A volume that is not yet in use, on a new directory: see [`Self::storage`].
    pub fn volume(&self, id: &str, backend: fn(PathBuf) -> Backend) -> Volume {
        let storage = self.storage(id);
        fs::create_dir_all(&storage).expect("a directory");
        self.kubelet.volume(id, backend(storage))
    }

    /// Where a volume made by [`Self::volume`] really keeps its files.
    pub fn storage(&self, id: &str) -> PathBuf {
        env::temp_dir().join("storage").join(id)
    }

    /// Kubelet as it was before the sidecar was installed.
    pub fn kubelet_without_sidecar(&self) -> FakeKubelet {
        FakeKubelet {
            socket: self.driver.socket.clone(),
            ..self.kubelet.clone()
        }
    }

    pub fn journal_file(&self, volume: &Volume) -> PathBuf {
        self.state_dir.join(volume.digest() + ".json")
    }

    /// Every mount under kubelet's directory.
    pub fn mounts(&self) -> Vec<Mount> {
        Table::ours().under(&self.kubelet.root.canonicalize().expect("it exists"))
    }

    /// The log lines with this reason.
    pub fn reports(&self, reason: &str) -> Vec<Value> {
        let output = self.sidecar.output();
        let lines = output
            .lines()
            .filter_map(|line| serde_json::from_str::<Value>(line).ok());
        lines.filter(|line| line["reason"] == reason).collect()
    }

    pub fn has_reported(&self, reason: &str, volume: &Volume) -> bool {
        self.reports(reason)
            .iter()
            .any(|line| line["volume"] == volume.id)
    }

    pub async fn until_reported(&self, reason: &str, volume: &Volume) {
        let what = format!("{reason} is logged for {}", volume.id);
        eventually(&what, || self.has_reported(reason, volume)).await;
    }

    /// Data written in kubelet's directory that reached no volume, even where a mount now hides it.
    pub fn files_on_the_hosts_disk(&self) -> Vec<PathBuf> {
        let root = self.kubelet.root.clone();
        let look = thread::spawn(move || {
            // For this thread alone. A bind that is not recursive shows what mounts cover.
            unshare(CloneFlags::CLONE_NEWNS).expect("a mount namespace");
            mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE).expect("privacy");
            mounts::bind(&root, &root, false).expect("a bind");
            files_under(&root)
        });
        let mut files = look.join().expect("no panic");
        files.retain(|file| !file.ends_with(VOL_DATA));
        files
    }
}

impl Drop for NodeBed {
    fn drop(&mut self) {
        if thread::panicking() {
            let calls = self.driver.calls();
            eprintln!("--- the driver's last calls ---");
            for call in &calls[calls.len().saturating_sub(20)..] {
                let (volume, target) = (&call.volume, call.target.display());
                eprintln!("{:?} {volume} {target}: {:?}", call.method, call.answer);
            }
            eprintln!("--- mounts ---");
            self.mounts()
                .iter()
                .for_each(|mount| eprintln!("{mount:?}"));
        }
    }
}

fn files_under(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries
            .flatten()
            .flat_map(|entry| files_under(&entry.path()))
            .collect(),
        Err(_) if fs::metadata(path).is_ok_and(|file| file.len() > 0) => vec![path.to_owned()],
        Err(_) => Vec::new(),
    }
}
