//! The node's gRPC service: four methods are intercepted, and the rest pass as bytes.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use http::Request;
use nix::errno::Errno;
use tokio::sync::OnceCell;
use tonic::Code;

use super::setup::PublishCall;
use super::{Answer, CallRefusal, Context, MountManager, pods, syscalls, watchdog};
use crate::csi;
use crate::driver::{self, DISCOVERY_PAUSE, NoAnswer};
use crate::proxy::{Body, Failure, Outcome, Received, Reply, UnaryCall};
use crate::safety::VolumeId;

pub struct Sidecar {
    context: Arc<Context>,
    /// Empty until we know the driver's name.
    manager: OnceCell<Arc<MountManager>>,
}

impl Sidecar {
    pub fn start(context: Context) -> Arc<Self> {
        let this = Arc::new(Self {
            context: Arc::new(context),
            manager: OnceCell::new(),
        });
        let shared = Arc::clone(&this);
        this.context.runtime.spawn(async move {
            // Nothing is repaired until we know the driver's name, so we ask often at first.
            let mut pause = DISCOVERY_PAUSE / 16;
            while shared.manager().await.is_err() {
                tokio::time::sleep(pause).await;
                pause = DISCOVERY_PAUSE.min(pause * 2);
            }
        });
        this
    }

    pub async fn handle(self: Arc<Self>, request: Request<Body>) -> Outcome {
        let (driver, path) = (&self.context.driver, request.uri().path());
        if path == csi::PROBE {
            return driver::forward_probe(driver, request).await;
        }
        let Some(method) = csi::NODE_CALLS.into_iter().find(|it| *it == path) else {
            return driver::forward(driver, request).await;
        };
        // Boxed, or every call would carry the size of a repair.
        Box::pin(self.handle_ours(method, request)).await
    }

    async fn handle_ours(&self, method: &'static str, request: Request<Body>) -> Outcome {
        let call = match Received::read(request).await? {
            Received::Call(call) => call,
            Received::Opaque(request) => {
                return driver::forward(&self.context.driver, request).await;
            }
        };
        let counted = self.context.metrics.calls.begin(method);
        let answer = match self.manager().await {
            Ok(manager) => manager.intercept(method, &call).await,
            // The driver may come up just now, and must not get a call that we have not looked at.
            Err(NoAnswer::Down(failure)) => Ok(Err(failure)),
            Err(no_answer) => Err(CallRefusal::NoDriverName(no_answer)),
        };
        let reply = match answer {
            Ok(reply) => reply,
            // The driver may have had it already, but CSI lets any call be repeated.
            Err(refusal) if self.context.policy.dry_run => {
                tracing::warn!(method, detail = %refusal, "a dry run, so the call is not refused");
                call.send(&self.context.driver, call.deadline()).await
            }
            Err(refusal) => {
                tracing::warn!(method, reason = refusal.code(), detail = %refusal, "refusing a call");
                let code = match refusal {
                    CallRefusal::StillMounted => Code::Internal,
                    // What the caller would have got a moment later.
                    CallRefusal::Queued(_) => Code::DeadlineExceeded,
                    // After a final status kubelet would forget the mounts, and never tear them down.
                    CallRefusal::Broken(_) | CallRefusal::NoDriverName(_) => Code::Unavailable,
                };
                Ok(Reply::error(code, &refusal.to_string()))
            }
        };
        counted.end(driver::code_of(&reply));
        reply
            .map(Reply::into_response)
            .or_else(Failure::into_response)
    }

    async fn manager(&self) -> Result<&Arc<MountManager>, NoAnswer> {
        let start = async || {
            let name = driver::name(&self.context.driver).await?;
            let manager = Arc::new(MountManager::new(&self.context, &name));
            let runtime = &self.context.runtime;
            runtime.spawn(watchdog::run(Arc::clone(&manager)));
            runtime.spawn(pods::run(Arc::clone(&manager)));
            runtime.spawn(record_file_systems(Arc::clone(&manager)));
            runtime.spawn(announce(Arc::clone(&manager)));
            Ok(manager)
        };
        self.manager.get_or_try_init(start).await
    }
}

/// For the disks whose record lacks it, which version 1 of the journal allows.
async fn record_file_systems(manager: Arc<MountManager>) {
    for (id, entry) in manager.journal.entries().iter() {
        if let Some(stage) = entry.stage.as_ref().filter(|it| it.file_system.is_none()) {
            // It fails only with the mount table, which the watchdog reports.
            let _ = manager
                .lock(id, None)
                .await
                .record_file_system(&stage.path)
                .await;
        }
    }
}

/// Makes sure that `csi-unstick pause` finds this driver.
async fn announce(manager: Arc<MountManager>) {
    const RETRY_PAUSE: Duration = Duration::from_secs(60);
    let Some(controls) = manager
        .controls
        .as_ref()
        .filter(|_| !manager.context.policy.dry_run)
    else {
        return;
    };
    while let Err(fault) = controls.create_lease_if_missing().await {
        tracing::warn!(%fault, "cannot read or create the Lease that pause writes to");
        tokio::time::sleep(RETRY_PAUSE).await;
    }
}

impl MountManager {
    /// A call passes untouched if it is malformed, for a raw block volume, or outside kubelet's directory.
    async fn intercept(&self, method: &'static str, call: &UnaryCall) -> Answer {
        let inside = |path: &str| self.inside(path);
        let lock = async |id: &str| self.lock_for(call, &VolumeId::new(id), None).await;
        let is_setup = [csi::NODE_STAGE, csi::NODE_PUBLISH].contains(&method);
        if is_setup && self.self_repair.is_some() {
            // The driver may repair its mounts in either call, so we must not hold one back.
        } else if method == csi::NODE_STAGE {
            if let Some(asked) = call.decode::<csi::NodeStageVolumeRequest>()
                && !csi::is_block(asked.volume_capability.as_ref())
                && let Some(path) = inside(&asked.staging_target_path)
            {
                return lock(&asked.volume_id).await?.stage(&path, call).await;
            }
        } else if method == csi::NODE_PUBLISH {
            if let Some(asked) = call.decode::<csi::NodePublishVolumeRequest>()
                && !csi::is_block(asked.volume_capability.as_ref())
                && let Some(target) = inside(&asked.target_path)
                // A replay would bind a staging directory that we cannot see to be mounted.
                && let staging = inside(&asked.staging_target_path)
                && (staging.is_some() || asked.staging_target_path.is_empty())
            {
                let publish = PublishCall {
                    staging: staging.as_deref(),
                    target: &target,
                    named_target: &asked.target_path,
                    is_read_only: asked.readonly,
                    call,
                };
                return lock(&asked.volume_id).await?.publish(&publish).await;
            }
        } else if let Some(asked) = call.decode::<csi::NodeTeardownRequest>()
            && let Some(path) = inside(&asked.path)
            && !self.context.kubelet.is_device(&path)
        {
            let id = VolumeId::new(&asked.volume_id);
            return match method {
                // With an entry, a repair of ours from before an upgrade may have to be undone.
                _ if self.self_repair.is_some() && !self.journal.entry(&id).has_paths() => {
                    self.affected.set(&id, &path, None);
                    Ok(self.forward(call).await)
                }
                csi::NODE_UNSTAGE => lock(&asked.volume_id).await?.unstage(&path, call).await,
                _ => self.unpublish(&id, &path, &asked.path, call).await,
            };
        }
        Ok(self.forward(call).await)
    }

    /// The mount table's name for `path`, unless it is outside kubelet's directory or a symlink
    /// may lead it out.
    fn inside(&self, path: &str) -> Option<PathBuf> {
        let path = self.context.kubelet.resolve(path)?;
        // The table's paths have no symlinks, and a look at a mount could hang.
        let table = self.context.mounts.read();
        let is_mounted = table.is_ok_and(|it| it.top(&path).is_some());
        (is_mounted || syscalls::open(&path).err() != Some(Errno::ELOOP)).then_some(path)
    }
}
