//! The node's gRPC service: four methods are intercepted, and the rest pass as bytes.

use std::path::PathBuf;
use std::sync::Arc;

use http::Request;
use nix::errno::Errno;
use tokio::sync::OnceCell;
use tonic::Code;

use super::setup::Publication;
use super::{Parts, Steward, syscalls};
use crate::csi;
use crate::driver::{self, DISCOVERY_PAUSE, Silence};
use crate::proxy::{Body, Failure, Outcome, Received, Reply, UnaryCall};
use crate::safety::{Trouble, VolumeId};

const INTERCEPTED: [&str; 4] = [
    csi::NODE_STAGE,
    csi::NODE_PUBLISH,
    csi::NODE_UNPUBLISH,
    csi::NODE_UNSTAGE,
];

/// The driver's own answer, unless we refuse the call.
pub(super) type Answer = Result<Result<Reply, Failure>, Refusal>;

#[derive(Debug, thiserror::Error)]
pub(super) enum Refusal {
    #[error("{0}{advice}", advice = advice(.0))]
    Trouble(#[from] Trouble),
    #[error("the driver answered OK, but the path is still mounted")]
    StillMounted,
    #[error("the driver has not told us its name: {0}")]
    Nameless(Silence),
}

fn advice(trouble: &Trouble) -> &'static str {
    match trouble.needs_restart() {
        true => "; kubelet mounts it afresh once no pod on this node wants the volume",
        false => "",
    }
}

impl Refusal {
    fn code(&self) -> Code {
        match self {
            Self::StillMounted => Code::Internal,
            // After a final status kubelet would forget the mounts, and never tear them down.
            Self::Trouble(_) | Self::Nameless(_) => Code::Unavailable,
        }
    }
}

pub struct Sidecar {
    parts: Arc<Parts>,
    /// Empty until we know the driver's name.
    steward: OnceCell<Arc<Steward>>,
}

impl Sidecar {
    pub fn start(parts: Parts) -> Arc<Self> {
        let this = Arc::new(Self {
            parts: Arc::new(parts),
            steward: OnceCell::new(),
        });
        let shared = Arc::clone(&this);
        this.parts.runtime.spawn(async move {
            // Mounts are down for as long as this waits, so it asks often at first.
            let mut pause = DISCOVERY_PAUSE / 16;
            while shared.steward().await.is_err() {
                tokio::time::sleep(pause).await;
                pause = DISCOVERY_PAUSE.min(pause * 2);
            }
        });
        this
    }

    pub async fn handle(self: Arc<Self>, request: Request<Body>) -> Outcome {
        let (driver, path) = (&self.parts.driver, request.uri().path());
        if path == csi::PROBE {
            return driver::forward_probe(driver, request).await;
        }
        let Some(method) = INTERCEPTED.into_iter().find(|it| *it == path) else {
            return driver::forward(driver, request).await;
        };
        // Boxed, or every call would carry the size of a repair.
        Box::pin(self.handle_ours(method, request)).await
    }

    async fn handle_ours(&self, method: &'static str, request: Request<Body>) -> Outcome {
        let call = match Received::read(request).await? {
            Received::Call(call) => call,
            Received::Opaque(request) => return driver::forward(&self.parts.driver, request).await,
        };
        let counted = self.parts.metrics.calls.begin(method);
        let answer = match self.steward().await {
            Ok(steward) => steward.intercept(method, &call).await,
            // The driver may come up just now, and must not get a call that we have not looked at.
            Err(Silence::Down(failure)) => Ok(Err(failure)),
            Err(silence) => Err(Refusal::Nameless(silence)),
        };
        let reply = match answer {
            Ok(reply) => reply,
            // The driver may have had it already, but CSI lets any call be repeated.
            Err(refusal) if self.parts.policy.dry_run => {
                tracing::warn!(method, detail = %refusal, "a dry run, so the call is not refused");
                call.send(&self.parts.driver, call.deadline()).await
            }
            Err(refusal) => {
                tracing::warn!(method, detail = %refusal, "refusing a call");
                Ok(Reply::error(refusal.code(), &refusal.to_string()))
            }
        };
        counted.end(driver::code_of(&reply));
        reply
            .map(Reply::into_response)
            .or_else(Failure::into_response)
    }

    async fn steward(&self) -> Result<&Arc<Steward>, Silence> {
        let start = async || {
            let name = driver::name(&self.parts.driver).await?;
            Ok(Steward::start(&self.parts, name))
        };
        self.steward.get_or_try_init(start).await
    }
}

impl Steward {
    /// What is malformed, a raw block volume's, or outside kubelet's directory passes untouched.
    async fn intercept(&self, method: &'static str, call: &UnaryCall) -> Answer {
        let inside = |path: &str| self.inside(path);
        if method == csi::NODE_STAGE {
            if let Some(asked) = call.decode::<csi::NodeStageVolumeRequest>()
                && !csi::is_block(asked.volume_capability.as_ref())
                && let Some(path) = inside(&asked.staging_target_path)
            {
                let turn = self.turns.of_volume(&VolumeId::new(&asked.volume_id)).await;
                return self.stage(&turn, &path, call).await;
            }
        } else if method == csi::NODE_PUBLISH {
            if let Some(asked) = call.decode::<csi::NodePublishVolumeRequest>()
                && !csi::is_block(asked.volume_capability.as_ref())
                && let Some(target) = inside(&asked.target_path)
                // A replay would bind a staging directory that we cannot see to be mounted.
                && let staging = inside(&asked.staging_target_path)
                && (staging.is_some() || asked.staging_target_path.is_empty())
            {
                let publication = Publication {
                    staging: staging.as_deref(),
                    target: &target,
                    asked: &asked,
                };
                let turn = self.turns.of_volume(&VolumeId::new(&asked.volume_id)).await;
                return self.publish(&turn, &publication, call).await;
            }
        } else if let Some(asked) = call.decode::<csi::NodeTeardownRequest>()
            && let Some(path) =
                inside(&asked.path).filter(|it: &PathBuf| !self.parts.kubelet.is_device(it))
        {
            let volume = VolumeId::new(&asked.volume_id);
            return match method {
                csi::NODE_UNSTAGE => {
                    let turn = self.turns.of_volume(&volume).await;
                    self.unstage(&turn, &path, call).await
                }
                _ => self.unpublish(&volume, (&path, &asked.path), call).await,
            };
        }
        Ok(self.send(call).await)
    }

    /// The mount table's name for `path`, unless it is outside kubelet's directory or a symlink
    /// may lead it out.
    fn inside(&self, path: &str) -> Option<PathBuf> {
        let path = self.parts.kubelet.resolve(path)?;
        // The table's paths have no symlinks, and a look at a mount could hang.
        let is_mounted = self.table().is_ok_and(|it| it.top(&path).is_some());
        (is_mounted || syscalls::open(&path).err() != Some(Errno::ELOOP)).then_some(path)
    }

    pub(super) async fn send(&self, call: &UnaryCall) -> Result<Reply, Failure> {
        call.send(&self.parts.driver, call.deadline()).await
    }
}
