//! The controller's gRPC service: two methods are intercepted, and the rest pass as bytes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::{Request, Response};
use hyper::body::Incoming;
use tokio::sync::OnceCell;
use tonic::Code;

use super::Recovery;
use super::call::{Answer, Call, Ending};
use crate::csi;
use crate::proxy::{Body, Failure, Received, Reply, UnaryCall, Upstream};
use crate::telemetry::Metrics;

/// For the calls that we make to the driver on our own account.
const OWN_TIMEOUT: Duration = Duration::from_secs(3);

const DISCOVERY_PAUSE: Duration = Duration::from_secs(1);

type Outcome = Result<Response<Body>, h2::Error>;

/// Sets up recovery for the driver of this name; `None` means that we only forward.
type Setup = Box<dyn Fn(&str) -> Option<Arc<Recovery>> + Send + Sync>;

pub struct Sidecar {
    driver: Arc<Upstream>,
    metrics: Arc<Metrics>,
    setup: Setup,
    has_cluster: bool,
    /// Empty until we know the driver's name.
    recovery: OnceCell<Option<Arc<Recovery>>>,
}

impl Sidecar {
    /// With no `name`, the driver is asked for it.
    pub fn start(
        driver: Arc<Upstream>,
        metrics: Arc<Metrics>,
        name: Option<&str>,
        has_cluster: bool,
        setup: Setup,
    ) -> Arc<Self> {
        let recovery = OnceCell::new_with(name.map(&setup));
        let this = Arc::new(Self {
            driver,
            metrics,
            setup,
            has_cluster,
            recovery,
        });
        if has_cluster {
            tokio::spawn(Arc::clone(&this).discover());
        }
        this
    }

    /// Waits for the driver, so that the cluster loop need not wait for a first call.
    async fn discover(self: Arc<Self>) {
        while self.recovery().await.is_err() {
            tokio::time::sleep(DISCOVERY_PAUSE).await;
        }
    }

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
        let recovery = match self.recovery().await {
            Ok(recovery) => recovery,
            // The driver may come up just now, and must not get a call that we have not looked at.
            Err(Some(failure)) => return Answer::Driver(Err(failure)),
            // Without its name we cannot look for another replica's note.
            Err(None) if self.has_cluster && matches!(method, Method::Publish) => {
                return Answer::Driver(Ok(Reply::error(
                    Code::Unavailable,
                    "the driver has not told us its name",
                )));
            }
            Err(None) => None,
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

    async fn recovery(&self) -> Result<Option<&Arc<Recovery>>, Option<Failure>> {
        let set_up = async || {
            let info: csi::GetPluginInfoResponse = ask(&self.driver, csi::GET_PLUGIN_INFO).await?;
            Ok::<_, Option<Failure>>((self.setup)(&info.name))
        };
        Ok(self.recovery.get_or_try_init(set_up).await?.as_ref())
    }

    /// Sidecars exit on any Probe error, but wait for as long as the answer is "not ready".
    async fn probe(&self, request: Request<Incoming>) -> Outcome {
        let answer = match Received::read(request).await? {
            Received::Call(call) => call
                .send(&self.driver, call.deadline())
                .await
                .map(Reply::into_response),
            opaque => self.driver.forward(opaque.into_request()).await,
        };
        match answer {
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

pub async fn driver_ready(driver: &Upstream) -> bool {
    ask::<csi::ProbeResponse>(driver, csi::PROBE)
        .await
        .is_ok_and(|it| it.is_ready())
}

/// `Err(None)` means that the driver is there, but gave no usable answer.
async fn ask<M: prost::Message + Default>(
    driver: &Upstream,
    path: &'static str,
) -> Result<M, Option<Failure>> {
    let call = UnaryCall::to(path);
    let reply = tokio::time::timeout(OWN_TIMEOUT, call.send(driver, None))
        .await
        .map_err(|_| None)?;
    reply?.decode().ok_or(None)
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
