//! Set-up and checks that the tests share.

use std::{
    env, fs,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use testbed::{
    eventually,
    node::{Backend, Disk, NodeBed, Pod, Setup, mounts},
    patiently,
};
use tokio::time::sleep;

pub const BINARY: &str = env!("CARGO_BIN_EXE_csi-unstick");
const PROBE_INTERVAL: Duration = Duration::from_millis(100);

pub type Kind = fn(PathBuf) -> Backend;
/// Both places at which a driver may start its FUSE client.
pub const FUSE_KINDS: [(&str, Kind); 2] = [
    ("at-stage", Backend::FuseAtStage),
    ("at-publish", Backend::FuseAtPublish),
];

/// A sidecar that probes as often as it can.
pub fn setup() -> Setup {
    Setup::new(BINARY).flags(&[&format!(
        "--probe-interval={}ms",
        PROBE_INTERVAL.as_millis()
    )])
}

/// A sidecar whose watchdog does not come round, so that whatever happens is a call's doing.
pub async fn without_watchdog() -> NodeBed {
    Setup::new(BINARY)
        .flags(&["--probe-interval=1h"])
        .start()
        .await
}

/// A path on the test's own tmpfs.
pub fn scratch(name: &str) -> PathBuf {
    env::temp_dir().join(name)
}

pub trait Scene {
    /// The first pod of a new volume.
    async fn running(&self, id: &str, kind: Kind) -> Pod;
    /// Kills the volume's FUSE clients, and waits until the pod's target works again.
    async fn kill_and_heal(&self, pod: &Pod);
    /// Gives the watchdog its chance to do wrong, by waiting until it has repaired another volume.
    async fn let_the_watchdog_pass(&self);
    /// Checks that a write in the directory `path` ends up in the volume's storage.
    fn assert_reaches(&self, path: &Path, pod: &Pod);
    async fn until_metric(&self, name: &str, label: (&str, &str), holds: impl Fn(f64) -> bool);
}

impl Scene for NodeBed {
    async fn running(&self, id: &str, kind: Kind) -> Pod {
        self.kubelet.start_first_pod(&self.volume(id, kind)).await
    }

    async fn kill_and_heal(&self, pod: &Pod) {
        self.driver.kill_clients(&pod.volume.id);
        until_alive(&pod.target).await;
    }

    async fn let_the_watchdog_pass(&self) {
        let canary = self.running("canary", Backend::FuseAtStage).await;
        self.kill_and_heal(&canary).await;
        self.kubelet.delete_last_pod(&canary).await;
        some_probe_intervals().await;
    }

    #[track_caller]
    fn assert_reaches(&self, path: &Path, pod: &Pod) {
        assert_stored(path, &self.storage(&pod.volume.id));
    }

    async fn until_metric(&self, name: &str, label: (&str, &str), holds: impl Fn(f64) -> bool) {
        patiently(&format!("{name} {label:?} is as expected"), async {
            while !holds(self.sidecar.metrics().await.sum(name, &[label])) {
                sleep(PROBE_INTERVAL).await;
            }
        })
        .await;
    }
}

pub async fn some_probe_intervals() {
    sleep(5 * PROBE_INTERVAL).await;
}

pub async fn until_alive(path: &Path) {
    eventually(&format!("{path:?} is alive"), || !mounts::is_dead(path)).await;
}

/// Checks that a file written in the directory `path` appears in `storage`.
#[track_caller]
pub fn assert_stored(path: &Path, storage: &Path) {
    let content = format!("{:?}", Instant::now());
    fs::write(path.join("proof"), &content).expect("the volume is writable");
    assert_eq!(
        fs::read_to_string(storage.join("proof")).ok(),
        Some(content)
    );
}

#[track_caller]
pub fn assert_read_only(directory: &Path) {
    let refusal = fs::write(directory.join("forbidden"), "x").expect_err("it is read-only");
    assert_eq!(refusal.kind(), std::io::ErrorKind::ReadOnlyFilesystem);
}

pub fn layers(path: &Path) -> usize {
    mounts::stack(path).len()
}

/// What [`write_synced`] writes.
pub const SYNCED: &str = "synced";

pub fn write_synced(path: &Path) -> std::io::Result<()> {
    fs::write(path, SYNCED)?;
    fs::File::open(path)?.sync_all()
}

/// The sidecar's threads that are waiting for a FUSE client, by the kernel's word.
pub fn threads_waiting_for_fuse(node: &NodeBed) -> usize {
    let threads = fs::read_dir(format!("/proc/{}/task", node.sidecar.pid())).unwrap();
    let places = threads
        .flatten()
        .filter_map(|it| fs::read_to_string(it.path().join("wchan")).ok());
    places
        .filter(|it| it.contains("fuse") || it.contains("request_wait_answer"))
        .count()
}

/// The disk fails a write and is back at once, so only its file system shows the fault.
pub fn interrupt(disk: &Disk, pod: &Pod) {
    disk.pull();
    // A failed write of data stops nothing, but one of the journal does.
    let _ = fs::create_dir(pod.target.join("lost"));
    fs::File::open(&pod.target)
        .and_then(|it| it.sync_all())
        .unwrap_err();
    disk.put_back();
    write_synced(&pod.target.join("refused")).unwrap_err();
}
