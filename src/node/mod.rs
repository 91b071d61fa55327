//! The node sidecar: finds a driver's dead mounts, and repairs them through the driver's own calls.
//!
//! A repair leaves a pod's dead mount in place as a *floor*, and puts a working *layer* on top.
//! `src/safety/mount` explains those two terms, and holds the rules. The files here gather the
//! evidence and act. None uses a file in a row above its own:
//!
//! | Files | Job |
//! |---|---|
//! | `sidecar` | routes kubelet's calls, and starts the two loops |
//! | `setup`, `teardown`; `watchdog`, `pods` | the intercepted calls; the loops |
//! | `repair` | one try at repairing a volume |
//! | `replay` | our own calls to the driver |
//! | `unmount` | removing dead and silent mounts |
//! | `volume` | a locked volume, and the reads that the rows above share |
//! | the rest | the journal, the mount table, probes and system calls |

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
mod volume;
mod watch_list;
mod watchdog;

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::cluster::PodClient;
use crate::driver::NoAnswer;
use crate::expiring_map::ExpiringMap;
use crate::proxy::{Failure, Reply, Upstream};
use crate::runtime::Runtime;
use crate::safety::{LastTeardown, NodeName, Policy, RepairError};
use crate::telemetry::MountMetrics;

pub use journal::StateDir;
pub use kubelet::KubeletDir;
pub use sidecar::Sidecar;
pub use table::MountInfo;

/// The settings and the clients that the sidecar is started with.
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

/// The state of one driver's mounts, which the intercepted calls and the two loops share.
struct MountManager {
    context: Arc<Context>,
    journal: journal::Journal,
    prober: Arc<probe::Prober>,
    mounter: mounter::Mounter,
    affected: affected::AffectedTargets,
    locks: locks::VolumeLocks,
    teardowns: Mutex<ExpiringMap<PathBuf, LastTeardown>>,
}

impl MountManager {
    fn new(context: &Arc<Context>, driver_name: &str) -> Self {
        let state_dir = Arc::clone(&context.state_dir);
        Self {
            context: Arc::clone(context),
            journal: journal::Journal::load(state_dir, driver_name, &context.kubelet),
            prober: probe::Prober::new(context.hung_after),
            mounter: mounter::Mounter {
                mounts: Arc::clone(&context.mounts),
                runtime: context.runtime.clone(),
            },
            affected: Default::default(),
            locks: Default::default(),
            teardowns: Mutex::default(),
        }
    }
}

/// The driver's own answer to an intercepted call, unless we refuse the call.
type Answer = Result<Result<Reply, Failure>, CallRefusal>;

#[derive(Debug, thiserror::Error)]
enum CallRefusal {
    #[error("{0}{advice}", advice = advice(.0))]
    Broken(#[from] RepairError),
    #[error("the driver answered OK, but the path is still mounted")]
    StillMounted,
    #[error("the driver has not told us its name: {0}")]
    NoDriverName(NoAnswer),
}

fn advice(error: &RepairError) -> &'static str {
    match error.needs_restart() {
        true => "; kubelet mounts it afresh once no pod on this node wants the volume",
        false => "",
    }
}
