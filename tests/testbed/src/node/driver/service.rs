//! The driver's gRPC face: records calls, follows orders and keeps its locks.

use std::{
    collections::{HashMap, HashSet},
    fs,
    sync::{Arc, Mutex},
    thread,
};

use nix::sys::statvfs::statvfs;
use tokio::{net::UnixListener, task::spawn_blocking};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Code, Request, Response, Status, transport::Server};

use super::{Call, DriverSpec, Locking, Method, Order, SECRET_KEY, records::Record};
use crate::{
    csi::{
        identity_server::{Identity, IdentityServer},
        node_server::{Node, NodeServer},
        node_service_capability::{Rpc, rpc::Type},
        volume_capability::AccessType,
        *,
    },
    node::{Backend, FuseClient},
    wait::POLL_INTERVAL,
};

type Reply<T> = Result<Response<T>, Status>;

#[tokio::main(flavor = "current_thread")]
pub(in crate::node) async fn serve(spec: DriverSpec) {
    // Left by an earlier life, if it is there.
    let _ = fs::remove_file(&spec.socket);
    let listener = UnixListener::bind(&spec.socket).expect("the driver's socket");
    let service = Service {
        spec: Arc::new(spec),
        busy: Arc::default(),
    };
    Server::builder()
        .add_service(IdentityServer::new(service.clone()))
        .add_service(NodeServer::new(service))
        .serve_with_incoming(UnixListenerStream::new(listener))
        .await
        .expect("the driver serves");
}

#[derive(Clone)]
struct Service {
    spec: Arc<DriverSpec>,
    busy: Arc<Mutex<HashSet<String>>>,
}

impl Service {
    /// The work goes on if the caller leaves, as a mount command does.
    async fn handle<T: Default + Send + 'static>(
        &self,
        call: Call,
        work: impl FnOnce(&DriverSpec, &Call) -> anyhow::Result<T> + Send + 'static,
    ) -> Reply<T> {
        let service = self.clone();
        let answer = spawn_blocking(move || {
            let (spec, id) = (&service.spec, fastrand::u64(..));
            spec.record(&Record::Began {
                id,
                call: call.clone(),
            });
            let result = service.exclusively(&call, || service.obey(&call, || work(spec, &call)));
            let code = result
                .as_ref()
                .map_or_else(Status::code, |_| Code::Ok)
                .into();
            spec.record(&Record::Answered { id, code });
            result
        });
        answer.await.expect("no panic").map(Response::new)
    }

    fn exclusively<T>(
        &self,
        call: &Call,
        work: impl FnOnce() -> Result<T, Status>,
    ) -> Result<T, Status> {
        let key = match self.spec.habits.locking {
            _ if call.method == Method::Stats => return work(),
            Locking::None => return work(),
            Locking::Volume => call.volume.clone(),
            Locking::Path => call.path().display().to_string(),
        };
        let busy = || self.busy.lock().expect("not poisoned");
        if !busy().insert(key.clone()) {
            return Err(Status::aborted("another operation holds the volume"));
        }
        let result = work();
        busy().remove(&key);
        result
    }

    fn obey<T: Default>(
        &self,
        call: &Call,
        work: impl FnOnce() -> anyhow::Result<T>,
    ) -> Result<T, Status> {
        let mounts = matches!(call.method, Method::Stage | Method::Publish);
        if mounts && self.spec.secret.is_some() && !call.had_secret {
            return Err(Status::unauthenticated("the secret is missing or wrong"));
        }
        if matches!(call.method, Method::Stage | Method::Unstage) && !self.spec.stages {
            return Err(Status::unimplemented("this driver does not stage"));
        }
        let work = || work().map_err(|error| Status::internal(format!("{error:#}")));
        loop {
            match self.spec.order_for(call.method) {
                Order::Work => return work(),
                Order::FailAfterwards => {
                    return work().and(Err(Status::internal("told to fail afterwards")));
                }
                Order::FreezeClients => {
                    let answer = work();
                    let clients = self.spec.clients(&call.volume);
                    clients.iter().for_each(FuseClient::freeze);
                    return answer;
                }
                Order::Fail => return Err(Status::internal("told to fail")),
                Order::Reject => return Err(Status::failed_precondition("told to reject")),
                Order::Pretend => return Ok(T::default()),
                Order::Block => thread::sleep(POLL_INTERVAL),
            }
        }
    }

    fn is_our_secret(&self, secrets: &HashMap<String, String>) -> bool {
        self.spec.secret.is_some() && secrets.get(SECRET_KEY) == self.spec.secret.as_ref()
    }
}

fn call(method: Method, volume: String, staging: &str, target: &str) -> Call {
    Call {
        method,
        volume,
        staging: staging.into(),
        target: target.into(),
        read_only: false,
        mount_flags: Vec::new(),
        device: None,
        had_secret: false,
        answer: None,
    }
}

fn mount_flags(capability: Option<VolumeCapability>) -> Vec<String> {
    match capability.and_then(|capability| capability.access_type) {
        Some(AccessType::Mount(mount)) => mount.mount_flags,
        _ => Vec::new(),
    }
}

fn backend(context: &HashMap<String, String>) -> anyhow::Result<Backend> {
    Backend::from_context(context)
        .ok_or_else(|| anyhow::anyhow!("volume_context names no back end"))
}

#[tonic::async_trait]
impl Node for Service {
    async fn node_stage_volume(
        &self,
        request: Request<NodeStageVolumeRequest>,
    ) -> Reply<NodeStageVolumeResponse> {
        let request = request.into_inner();
        let call = Call {
            had_secret: self.is_our_secret(&request.secrets),
            mount_flags: mount_flags(request.volume_capability),
            device: request.publish_context.get("devicePath").map(Into::into),
            ..call(
                Method::Stage,
                request.volume_id,
                &request.staging_target_path,
                "",
            )
        };
        self.handle(call, move |spec, call| {
            spec.stage(call, &backend(&request.volume_context)?)?;
            Ok(NodeStageVolumeResponse {})
        })
        .await
    }

    async fn node_unstage_volume(
        &self,
        request: Request<NodeUnstageVolumeRequest>,
    ) -> Reply<NodeUnstageVolumeResponse> {
        let request = request.into_inner();
        let call = call(
            Method::Unstage,
            request.volume_id,
            &request.staging_target_path,
            "",
        );
        self.handle(call, |spec, call| {
            spec.unstage(call).map(|()| NodeUnstageVolumeResponse {})
        })
        .await
    }

    async fn node_publish_volume(
        &self,
        request: Request<NodePublishVolumeRequest>,
    ) -> Reply<NodePublishVolumeResponse> {
        let request = request.into_inner();
        let (staging, target) = (&request.staging_target_path, &request.target_path);
        let call = Call {
            had_secret: self.is_our_secret(&request.secrets),
            mount_flags: mount_flags(request.volume_capability),
            read_only: request.readonly,
            ..call(Method::Publish, request.volume_id, staging, target)
        };
        self.handle(call, move |spec, call| {
            spec.publish(call, &backend(&request.volume_context)?)?;
            Ok(NodePublishVolumeResponse {})
        })
        .await
    }

    async fn node_unpublish_volume(
        &self,
        request: Request<NodeUnpublishVolumeRequest>,
    ) -> Reply<NodeUnpublishVolumeResponse> {
        let request = request.into_inner();
        let call = call(
            Method::Unpublish,
            request.volume_id,
            "",
            &request.target_path,
        );
        self.handle(call, |spec, call| {
            spec.unpublish(&call.target)
                .map(|()| NodeUnpublishVolumeResponse {})
        })
        .await
    }

    async fn node_get_volume_stats(
        &self,
        request: Request<NodeGetVolumeStatsRequest>,
    ) -> Reply<NodeGetVolumeStatsResponse> {
        let request = request.into_inner();
        let (staging, target) = (&request.staging_target_path, &request.volume_path);
        let call = call(Method::Stats, request.volume_id, staging, target);
        self.handle(call, |_, call| {
            let stats = statvfs(&call.target)?;
            let bytes = |blocks: u64| i64::try_from(blocks * stats.fragment_size());
            let usage = vec![VolumeUsage {
                available: bytes(stats.blocks_available())?,
                total: bytes(stats.blocks())?,
                used: bytes(stats.blocks() - stats.blocks_free())?,
                unit: volume_usage::Unit::Bytes.into(),
            }];
            Ok(NodeGetVolumeStatsResponse { usage })
        })
        .await
    }

    async fn node_get_capabilities(
        &self,
        _: Request<NodeGetCapabilitiesRequest>,
    ) -> Reply<NodeGetCapabilitiesResponse> {
        let staging = self.spec.stages.then_some(Type::StageUnstageVolume);
        let capabilities = (staging.into_iter().chain([Type::GetVolumeStats]))
            .map(|it| NodeServiceCapability {
                rpc: Some(Rpc { r#type: it.into() }),
            })
            .collect();
        Ok(Response::new(NodeGetCapabilitiesResponse { capabilities }))
    }

    async fn node_get_info(&self, _: Request<NodeGetInfoRequest>) -> Reply<NodeGetInfoResponse> {
        let node_id = self.spec.node_id.clone();
        Ok(Response::new(NodeGetInfoResponse { node_id }))
    }
}

#[tonic::async_trait]
impl Identity for Service {
    async fn get_plugin_info(
        &self,
        _: Request<GetPluginInfoRequest>,
    ) -> Reply<GetPluginInfoResponse> {
        Ok(Response::new(GetPluginInfoResponse {
            name: self.spec.name.clone(),
            vendor_version: "testbed".to_owned(),
            ..Default::default()
        }))
    }

    async fn get_plugin_capabilities(
        &self,
        _: Request<GetPluginCapabilitiesRequest>,
    ) -> Reply<GetPluginCapabilitiesResponse> {
        Ok(Response::new(GetPluginCapabilitiesResponse::default()))
    }

    async fn probe(&self, _: Request<ProbeRequest>) -> Reply<ProbeResponse> {
        Ok(Response::new(ProbeResponse {
            ready: Some(BoolValue { value: true }),
        }))
    }
}
