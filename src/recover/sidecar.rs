//! The controller's gRPC service: two methods are intercepted, and the rest pass as bytes.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use http::{Request, Response};
use hyper::body::Incoming;
use tonic::Code;

use super::Recovery;
use super::call::{Answer, Call, Ending};
use crate::csi;
use crate::proxy::{Body, Failure, Received, Reply, UnaryCall, Upstream};
use crate::telemetry::Metrics;

/// For the calls that we make to the driver on our own account.
const OWN_TIMEOUT: Duration = Duration::from_secs(3);

type Outcome = Result<Response<Body>, h2::Error>;

type Discover = Box<dyn Fn(&str) -> Option<Arc<Recovery>> + Send + Sync>;

pub struct Sidecar {
    pub driver: Arc<Upstream>,
    pub metrics: Arc<Metrics>,
    /// Empty until the cloud is known; `None` if there is none, and we only forward.
    pub recovery: OnceLock<Option<Arc<Recovery>>>,
    /// Finds the cloud, if the driver can be asked its name by now.
    pub discover: Discover,
}

impl Sidecar {
    pub async fn handle(self: Arc<Self>, request: Request<Incoming>) -> Outcome {
        let method = match request.uri().path() {
            csi::CONTROLLER_PUBLISH => Method::Publish,
            csi::CONTROLLER_UNPUBLISH => Method::Unpublish,
            csi::PROBE => return self.probe(request).await,
            _ => return self.forward(Received::opaque(request)).await,
        };
        let call = match Received::read(request).await? {
            Received::Call(call) => DriverCall {
                call,
                driver: Arc::clone(&self.driver),
            },
            opaque => return self.forward(opaque).await,
        };
        // A caller that hangs up drops this future, and that is an outcome too.
        let mut counted = Counted {
            metrics: &self.metrics,
            method,
            code: Code::Cancelled,
        };
        let reply = match self.intercept(method, Arc::new(call)).await {
            Answer::Driver(reply) => reply,
            Answer::Explained(reply, reason) => reply.map(|it| it.explained(&reason.to_string())),
            Answer::Detached => Ok(Reply::ok(&())),
            Answer::Busy(reason) => Ok(Reply::error(Code::Aborted, &reason.to_string())),
        };
        counted.code = reply
            .as_ref()
            .map_or(Code::Unavailable, |it| it.code().unwrap_or(Code::Unknown));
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
        if let Some(recovery) = self.recovery().await {
            let cloud = recovery.cloud();
            match method {
                Method::Publish => {
                    if let Some(request) = call.call.decode::<csi::ControllerPublishVolumeRequest>()
                        && let Some(pair) = cloud
                            .volume_id(&request.volume_id)
                            .zip(cloud.instance_id(&request.node_id))
                    {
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
                        return recovery.unpublish(volume, holder, call, deadline).await;
                    }
                }
            }
        }
        Answer::Driver(call.send(deadline).await.1)
    }

    async fn recovery(&self) -> Option<&Arc<Recovery>> {
        if self.recovery.get().is_none() {
            let name = driver_name(&self.driver).await?;
            self.recovery.get_or_init(|| (self.discover)(&name));
        }
        self.recovery.get()?.as_ref()
    }

    /// Sidecars exit on any Probe error, but wait for as long as the answer is "not ready".
    async fn probe(&self, request: Request<Incoming>) -> Outcome {
        match self
            .driver
            .forward(Received::opaque(request).into_request())
            .await
        {
            Err(Failure::Unreachable(_) | Failure::Lost) => {
                Ok(Reply::ok(&csi::ProbeResponse::not_ready()).into_response())
            }
            other => other.or_else(Failure::into_response),
        }
    }

    async fn forward(&self, request: Received) -> Outcome {
        self.driver
            .forward(request.into_request())
            .await
            .or_else(Failure::into_response)
    }
}

pub async fn driver_name(driver: &Upstream) -> Option<String> {
    Some(
        ask::<csi::GetPluginInfoResponse>(driver, csi::GET_PLUGIN_INFO)
            .await?
            .name,
    )
}

pub async fn driver_ready(driver: &Upstream) -> bool {
    ask::<csi::ProbeResponse>(driver, csi::PROBE)
        .await
        .is_some_and(|it| it.is_ready())
}

async fn ask<M: prost::Message + Default>(driver: &Upstream, path: &'static str) -> Option<M> {
    let call = UnaryCall::to(path);
    tokio::time::timeout(OWN_TIMEOUT, call.send(driver, None))
        .await
        .ok()?
        .ok()?
        .decode()
}

#[derive(Clone, Copy)]
enum Method {
    Publish,
    Unpublish,
}

struct Counted<'a> {
    metrics: &'a Metrics,
    method: Method,
    code: Code,
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        let method = match self.method {
            Method::Publish => "ControllerPublishVolume",
            Method::Unpublish => "ControllerUnpublishVolume",
        };
        tracing::debug!(method, code = ?self.code, "call ended");
        self.metrics.call(method, self.code);
    }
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
