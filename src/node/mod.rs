//! The node sidecar: finds a driver's dead mounts, and repairs them through the driver's own calls.

mod affected;
mod entry;
mod journal;
mod kubelet;
mod locks;
mod mounter;
mod pods;
mod probe;
#[cfg(any(test, fuzzing))]
pub mod properties;
mod repair;
mod replay;
mod setup;
mod sidecar;
mod syscalls;
mod table;
mod teardown;
mod unmount;
mod watch_list;
mod watchdog;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::cluster::PodClient;
use crate::expiring_map::ExpiringMap;
use crate::proxy::Upstream;
use crate::runtime::Runtime;
use crate::safety::{NodeName, Now, PathState, Policy, RepairError};
use crate::telemetry::MountMetrics;
use affected::AffectedTargets;
use journal::Journal;
use locks::{VolumeGuard, VolumeLocks};
use mounter::Mounter;
use probe::Prober;
use table::MountTable;

pub use journal::StateDir;
pub use kubelet::KubeletDir;
pub use sidecar::Sidecar;
pub use table::MountInfo;

/// What the sidecar is given.
pub struct Context {
    pub runtime: Runtime,
    pub driver: Arc<Upstream>,
    pub kubelet: KubeletDir,
    pub state_dir: Arc<StateDir>,
    pub mounts: Arc<MountInfo>,
    pub metrics: MountMetrics,
    pub policy: Policy,
    pub probe_interval: Duration,
    pub hung_after: Duration,
    /// `None` with no cluster.
    pub pod_client: Option<PodClient>,
    pub node: Option<NodeName>,
}

/// Looks after the mounts of one driver, once its name is known.
struct MountManager {
    context: Arc<Context>,
    driver_name: String,
    journal: Journal,
    prober: Arc<Prober>,
    mounter: Mounter,
    affected: AffectedTargets,
    locks: VolumeLocks,
    /// When the driver unmounted each of these paths, and failed its teardown all the same.
    unfinished: Mutex<ExpiringMap<PathBuf, Now>>,
    /// When we last answered OK to the teardown of each of these paths.
    finished: Mutex<ExpiringMap<PathBuf, Now>>,
}

impl MountManager {
    fn start(context: &Arc<Context>, driver_name: String) -> Arc<Self> {
        let this = Arc::new(Self {
            context: Arc::clone(context),
            journal: Journal::load(
                Arc::clone(&context.state_dir),
                &driver_name,
                &context.kubelet,
            ),
            driver_name,
            prober: Prober::new(context.hung_after),
            mounter: Mounter {
                mounts: Arc::clone(&context.mounts),
                runtime: context.runtime.clone(),
            },
            affected: AffectedTargets::default(),
            locks: VolumeLocks::default(),
            unfinished: Mutex::default(),
            finished: Mutex::default(),
        });
        context.runtime.spawn(Arc::clone(&this).watch());
        context.runtime.spawn(Arc::clone(&this).watch_pods());
        this
    }

    fn table(&self) -> Result<Arc<MountTable>, RepairError> {
        let unreadable =
            |error| RepairError::Failed(format!("cannot read the mount table: {error}"));
        self.context.mounts.table().map_err(unreadable)
    }

    /// What is mounted at `path`, without a probe.
    fn mounts_at(&self, path: &Path) -> Result<PathState, RepairError> {
        Ok(PathState {
            read_at: self.context.runtime.now(),
            path: path.to_owned(),
            stack: self.table()?.stack(path).to_vec(),
            health: None,
        })
    }

    async fn observe(&self, path: &Path) -> Result<PathState, RepairError> {
        let mut state = self.mounts_at(path)?;
        if let Some(top) = state.top() {
            state.health = Some(self.prober.check(top).await);
        }
        Ok(state)
    }
}
