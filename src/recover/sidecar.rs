//! The controller's gRPC service: two methods are intercepted, and the rest pass as bytes.

use std::sync::Arc;
use std::time::Instant;

use futures::future::BoxFuture;
use http::Request;
use tokio::sync::OnceCell;
use tonic::Code;

use super::Recovery;
use super::call::{Answer, Call, Ending};
use crate::csi;
use crate::driver::{self, DISCOVERY_PAUSE, Silence};
use crate::proxy::{Body, Failure, Outcome, Received, Reply, UnaryCall, Upstream};
use crate::safety::{InstanceId, VolumeId};
use crate::telemetry::Metrics;

/// Sets up recovery, which may take questions to the driver. `None` means that we only forward.
type Setup =
    Box<dyn Fn() -> BoxFuture<'static, Result<Option<Arc<Recovery>>, Silence>> + Send + Sync>;

pub struct Sidecar {
    driver: Arc<Upstream>,
    metrics: Arc<Metrics>,
    setup: Setup,
    has_cluster: bool,
    /// Empty until we know enough about the driver.
    recovery: OnceCell<Option<Arc<Recovery>>>,
}

impl Sidecar {
    pub fn new(
        driver: Arc<Upstream>,
        metrics: Arc<Metrics>,
        has_cluster: bool,
        setup: Setup,
    ) -> Arc<Self> {
        Arc::new(Self {
            driver,
            metrics,
            setup,
            has_cluster,
            recovery: OnceCell::new(),
        })
    }

    /// Waits for the driver, so that the cluster loop need not wait for a first call.
    pub async fn discover(self: Arc<Self>) {
        while self.recovery().await.is_err() {
            tokio::time::sleep(DISCOVERY_PAUSE).await;
        }
    }

    pub async fn handle(self: Arc<Self>, request: Request<Body>) -> Outcome {
        let (method, path) = match request.uri().path() {
            csi::CONTROLLER_PUBLISH => (Method::Publish, csi::CONTROLLER_PUBLISH),
            csi::CONTROLLER_UNPUBLISH => (Method::Unpublish, csi::CONTROLLER_UNPUBLISH),
            csi::PROBE => return driver::forward_probe(&self.driver, request).await,
            _ => return driver::forward(&self.driver, request).await,
        };
        // Boxed, or every call would carry the size of a recovery.
        Box::pin(self.handle_ours(method, path, request)).await
    }

    async fn handle_ours(
        &self,
        method: Method,
        path: &'static str,
        request: Request<Body>,
    ) -> Outcome {
        let call = match Received::read(request).await? {
            Received::Call(call) => DriverCall {
                call,
                driver: Arc::clone(&self.driver),
            },
            Received::Opaque(request) => return driver::forward(&self.driver, request).await,
        };
        let counted = self.metrics.calls.begin(path);
        let reply = match self.intercept(method, Arc::new(call)).await {
            Answer::Driver(reply) => reply,
            Answer::Explained(reply, reason) => reply.map(|it| it.explained(&reason.to_string())),
            Answer::Detached => Ok(Reply::ok(&())),
            Answer::Busy(reason) => Ok(Reply::error(Code::Aborted, &reason.to_string())),
        };
        counted.end(driver::code_of(&reply));
        reply
            .map(Reply::into_response)
            .or_else(Failure::into_response)
    }

    async fn intercept(
        &self,
        method: Method,
        call: Arc<DriverCall>,
    ) -> Answer<Result<Reply, Failure>> {
        let deadline = call.call.deadline();
        let recovery = match self.recovery().await {
            Ok(recovery) => recovery,
            // The driver may come up just now, and must not get a call that we have not looked at.
            Err(Silence::Down(failure)) => return Answer::Driver(Err(failure)),
            // Without its name we cannot look for another replica's note.
            Err(silence) if self.has_cluster && matches!(method, Method::Publish) => {
                return Answer::Driver(Ok(Reply::error(
                    Code::Unavailable,
                    &format!("the driver has not told us its name, or what it can do: {silence}"),
                )));
            }
            Err(_) => None,
        };
        if let Some(recovery) = recovery {
            let cloud = recovery.cloud();
            match method {
                Method::Publish => {
                    if let Some(request) = call.call.decode::<csi::ControllerPublishVolumeRequest>()
                        && let Some(pair) = cloud
                            .volume_id(&request.volume_id)
                            .zip(cloud.instance_id(&request.node_id))
                    {
                        let secrets = call.call.decode::<csi::PublishSecrets>();
                        locate(
                            recovery,
                            &pair.0,
                            Some(&pair.1),
                            secrets.map(|it| it.secrets),
                        );
                        return recovery
                            .publish(pair, request.access(), &*call, deadline)
                            .await;
                    }
                }
                Method::Unpublish => {
                    if let Some(request) =
                        call.call.decode::<csi::ControllerUnpublishVolumeRequest>()
                        && let Some(volume) = cloud.volume_id(&request.volume_id)
                        && let holder = cloud.instance_id(&request.node_id)
                        && (holder.is_some() || request.node_id.is_empty())
                    {
                        let secrets = call.call.decode::<csi::UnpublishSecrets>();
                        locate(
                            recovery,
                            &volume,
                            holder.as_ref(),
                            secrets.map(|it| it.secrets),
                        );
                        return recovery.unpublish(volume, holder, call, deadline).await;
                    }
                }
            }
        }
        Answer::Driver(call.send(deadline).await.1)
    }

    async fn recovery(&self) -> Result<Option<&Arc<Recovery>>, Silence> {
        Ok(self.recovery.get_or_try_init(&self.setup).await?.as_ref())
    }
}

fn locate(
    recovery: &Recovery,
    volume: &VolumeId,
    instance: Option<&InstanceId>,
    secrets: Option<Vec<csi::Secret>>,
) {
    if let Some(name) = secrets.and_then(csi::chosen_cloud) {
        recovery.cloud().locate(volume, instance, &name);
    }
}

#[derive(Clone, Copy)]
enum Method {
    Publish,
    Unpublish,
}

struct DriverCall {
    call: UnaryCall,
    driver: Arc<Upstream>,
}

impl Call for DriverCall {
    type Reply = Result<Reply, Failure>;

    async fn send(&self, deadline: Option<Instant>) -> (Ending, Self::Reply) {
        let reply = self.call.send(&self.driver, deadline).await;
        let ending = match &reply {
            Ok(reply) => reply.code().map_or(Ending::Lost, Ending::Answered),
            Err(Failure::Unreachable(_)) => Ending::NotSent,
            Err(Failure::Lost | Failure::Reset(_)) => Ending::Lost,
        };
        (ending, reply)
    }
}
