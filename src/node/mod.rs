//! The node sidecar: finds a driver's dead mounts, and repairs them through the driver's own calls.

mod concerns;
mod entry;
mod fresh;
mod journal;
mod kubelet;
mod mounter;
mod pods;
mod probe;
#[cfg(any(test, fuzzing))]
pub mod properties;
mod repair;
mod replay;
mod setup;
mod sidecar;
mod survey;
mod syscalls;
mod table;
mod teardown;
mod turns;
mod watchdog;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::cluster::PodClient;
use crate::expiring_map::ExpiringMap;
use crate::proxy::Upstream;
use crate::runtime::Runtime;
use crate::safety::{NodeName, Now, Policy, Spot, Trouble};
use crate::telemetry::MountMetrics;
use concerns::Concerns;
use journal::Journal;
use mounter::Mounter;
use probe::Prober;
use table::Table;
use turns::{Turn, Turns};

pub use journal::StateDir;
pub use kubelet::KubeletDir;
pub use sidecar::Sidecar;
pub use table::Mounts;

/// What the sidecar is given.
pub struct Parts {
    pub runtime: Runtime,
    pub driver: Arc<Upstream>,
    pub kubelet: KubeletDir,
    pub state: Arc<StateDir>,
    pub mounts: Arc<Mounts>,
    pub metrics: MountMetrics,
    pub policy: Policy,
    pub probe_interval: Duration,
    pub hung_after: Duration,
    /// `None` with no cluster.
    pub pod_client: Option<PodClient>,
    pub node: Option<NodeName>,
}

/// Looks after the mounts of one driver, once its name is known.
struct Steward {
    parts: Arc<Parts>,
    driver_name: String,
    journal: Journal,
    prober: Arc<Prober>,
    mounter: Mounter,
    concerns: Concerns,
    turns: Turns,
    /// When the driver unmounted each of these paths, and failed its teardown all the same.
    unfinished: Mutex<ExpiringMap<PathBuf, Now>>,
    /// When we last answered OK to the teardown of each of these paths.
    finished: Mutex<ExpiringMap<PathBuf, Now>>,
}

impl Steward {
    fn start(parts: &Arc<Parts>, driver_name: String) -> Arc<Self> {
        let this = Arc::new(Self {
            parts: Arc::clone(parts),
            journal: Journal::load(Arc::clone(&parts.state), &driver_name, &parts.kubelet),
            driver_name,
            prober: Prober::new(parts.hung_after),
            mounter: Mounter {
                mounts: Arc::clone(&parts.mounts),
                runtime: parts.runtime.clone(),
            },
            concerns: Concerns::default(),
            turns: Turns::default(),
            unfinished: Mutex::default(),
            finished: Mutex::default(),
        });
        parts.runtime.spawn(Arc::clone(&this).watch());
        parts.runtime.spawn(Arc::clone(&this).look_after_pods());
        this
    }

    fn table(&self) -> Result<Arc<Table>, Trouble> {
        let unreadable = |error| Trouble::Failed(format!("cannot read the mount table: {error}"));
        self.parts.mounts.table().map_err(unreadable)
    }

    /// What is mounted at `path`, without a probe.
    fn glance(&self, path: &Path) -> Result<Spot, Trouble> {
        Ok(Spot {
            read_at: self.parts.runtime.now(),
            path: path.to_owned(),
            stack: self.table()?.stack(path).to_vec(),
            health: None,
        })
    }

    async fn observe(&self, path: &Path) -> Result<Spot, Trouble> {
        let mut spot = self.glance(path)?;
        if let Some(top) = spot.top() {
            spot.health = Some(self.prober.check(top).await);
        }
        Ok(spot)
    }
}
