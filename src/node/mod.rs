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
//! | `repair`, `restage` | one try at repairing a volume; the NodeStage for a pod's replacement |
//! | `outlook` | whether a new pod would get a working mount |
//! | `spare` | the path beside a target, at which the driver publishes again |
//! | `replay` | our own calls to the driver |
//! | `unmount` | removing dead and silent mounts |
//! | `volume` | a locked volume, and the reads that the rows above share |
//! | the rest | the journal, the mount table, probes, disks, unanswered calls, the pause and system calls |

mod affected;
mod disks;
mod entry;
mod journal;
mod kubelet;
mod locks;
mod mounter;
mod outlook;
mod pause;
mod pods;
mod probe;
#[cfg(any(test, fuzzing))]
pub mod properties;
mod remounts;
mod repair;
mod replay;
mod restage;
mod setup;
mod sidecar;
mod spare;
mod syscalls;
mod table;
mod teardown;
mod unanswered;
mod unmount;
mod volume;
mod watch_list;
mod watchdog;

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::cluster::{LeaseName, NodeControls, PodClient};
use crate::driver::NoAnswer;
use crate::expiring_map::ExpiringMap;
use crate::proxy::{Failure, Reply, Upstream};
use crate::runtime::Runtime;
use crate::safety::{LastTeardown, NodeName, Policy, RepairError, SelfRepair};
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
    pub lease_namespace: String,
}

/// The state of one driver's mounts, which the intercepted calls and the two loops share.
struct MountManager {
    context: Arc<Context>,
    /// Set for a driver whose mounts we only watch.
    self_repair: Option<SelfRepair>,
    /// `None` with no cluster.
    controls: Option<NodeControls>,
    pause: pause::Pause,
    journal: journal::Journal,
    prober: Arc<probe::Prober>,
    mounter: mounter::Mounter,
    affected: affected::AffectedTargets,
    locks: locks::VolumeLocks,
    unanswered: unanswered::UnansweredCalls,
    teardowns: Mutex<ExpiringMap<PathBuf, LastTeardown>>,
}

impl MountManager {
    fn new(context: &Arc<Context>, driver_name: &str) -> Self {
        let state_dir = Arc::clone(&context.state_dir);
        let lease = LeaseName::new(&context.lease_namespace, driver_name);
        Self {
            context: Arc::clone(context),
            self_repair: SelfRepair::of(driver_name),
            controls: context.pod_client.as_ref().map(|it| it.controls(lease)),
            pause: Default::default(),
            journal: journal::Journal::load(state_dir, driver_name, &context.kubelet),
            prober: probe::Prober::new(context),
            mounter: mounter::Mounter {
                mounts: Arc::clone(&context.mounts),
                runtime: context.runtime.clone(),
            },
            affected: Default::default(),
            locks: Default::default(),
            unanswered: unanswered::UnansweredCalls::new(context.hung_after),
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
    #[error("csi-unstick: the call waited until its deadline for other work on the volume: {0}")]
    Queued(String),
}

impl CallRefusal {
    /// Set only for a refusal that no other log line gives.
    fn code(&self) -> Option<&'static str> {
        match self {
            Self::Broken(error @ RepairError::Disk(_)) => Some(error.code()),
            _ => None,
        }
    }
}

fn advice(error: &RepairError) -> &'static str {
    match error {
        RepairError::DeadDevice(_) => "",
        _ if error.needs_restart() => {
            "; kubelet mounts it afresh once no pod on this node wants the volume"
        }
        _ => "",
    }
}
