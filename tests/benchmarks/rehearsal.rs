//! Does what a sidecar spends its time on, so that `deploy/build-image` can count which code runs.
//! It measures nothing. The compiler takes what is left out for rare.

use std::{
    path::Path,
    task::{Context, Waker},
};

use bytes::Bytes;
use h2::{Ping, PingPong, RecvStream, client::SendRequest, server::SendResponse};
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response};
use prost::Message;
use tempfile::TempDir;
use testbed::{
    csi::GetPluginInfoResponse,
    patiently,
    sidecar::{Program, Sidecar},
};
use tokio::net::{UnixListener, UnixStream};

use crate::{measured_binary, scale};

const CONNECTIONS: usize = 8_000;
const CALLS_ON_ONE_CONNECTION: usize = 8_000;
const NODES: usize = 1_000;

const METHODS: [&str; 4] = [
    "/csi.v1.Identity/Probe",
    "/csi.v1.Controller/ControllerGetCapabilities",
    "/csi.v1.Node/NodeGetCapabilities",
    "/csi.v1.Node/NodeGetInfo",
];

#[tokio::main]
pub async fn run() {
    let dir = TempDir::new().expect("a temporary directory");
    let driver = dir.path().join("driver.sock");
    tokio::spawn(serve(UnixListener::bind(&driver).expect("a free path")));
    let program = Program::without_cloud(measured_binary());
    forward(Sidecar::start(program.clone(), &driver).await).await;
    let program = program
        .args([format!("--kubelet-dir={}", dir.path().display())])
        .args([format!("--state-dir={}/journal", dir.path().display())]);
    forward(Sidecar::node(program, &driver).await).await;
    scale::rehearse(NODES).await;
}

/// A process writes its counts as it exits.
pub async fn finish(sidecar: &mut Sidecar) {
    sidecar.send_sigterm();
    assert!(sidecar.wait_for_exit().await.success());
}

async fn forward(mut sidecar: Sidecar) {
    let (socket, mut methods) = (sidecar.socket(), METHODS.iter().cycle());
    for number in 0..CONNECTIONS {
        let mut caller = Caller::connect(&socket, number % 3 != 0).await;
        caller.call(methods.next().expect("a cycle")).await;
    }
    let mut caller = Caller::connect(&socket, true).await;
    for method in methods.take(CALLS_ON_ONE_CONNECTION) {
        caller.call(method).await;
    }
    drop(caller);
    finish(&mut sidecar).await;
}

struct Caller {
    sender: SendRequest<Bytes>,
    pings: Option<PingPong>,
}

impl Caller {
    /// Go's gRPC waits for the server's settings, and pings at each message. Others do neither.
    async fn connect(socket: &Path, as_go_does: bool) -> Self {
        let stream = UnixStream::connect(socket).await.expect("it listens");
        let handshake = h2::client::Builder::new()
            .initial_max_send_streams(usize::from(!as_go_does))
            .handshake(stream);
        let (sender, mut connection) = handshake.await.expect("a handshake");
        let pings = connection.ping_pong().filter(|_| as_go_does);
        tokio::spawn(connection);
        Self { sender, pings }
    }

    async fn call(&mut self, method: &str) {
        let request = Request::post(format!("http://localhost{method}"))
            .header("content-type", "application/grpc")
            .header("user-agent", "csi-unstick-rehearsal/1")
            .header("te", "trailers")
            .header("grpc-timeout", "119999873u");
        let call = async {
            let mut sender = self.sender.clone().ready().await?;
            let (response, mut upload) =
                sender.send_request(request.body(()).expect("a request"), false)?;
            upload.send_data(framed(&()), true)?;
            let mut body = response.await?.into_body();
            drain(&mut body).await?;
            body.trailers().await
        };
        let trailers = patiently("the call ends", call).await.expect("an answer");
        assert_eq!(trailers, Some(success()), "{method}");
        ping(&mut self.pings);
    }
}

/// A driver that answers every call with success, and pings as Go's does.
async fn serve(listener: UnixListener) {
    while let Ok((stream, _)) = listener.accept().await {
        tokio::spawn(async move {
            let mut connection = h2::server::handshake(stream).await?;
            let mut pings = connection.ping_pong();
            while let Some((request, caller)) = connection.accept().await.transpose()? {
                ping(&mut pings);
                tokio::spawn(answer(request, caller));
            }
            Ok::<_, h2::Error>(())
        });
    }
}

async fn answer(
    mut request: Request<RecvStream>,
    mut caller: SendResponse<Bytes>,
) -> Result<(), h2::Error> {
    drain(request.body_mut()).await?;
    let message = match request.uri().path() {
        "/csi.v1.Identity/GetPluginInfo" => framed(&GetPluginInfoResponse {
            name: "rehearsal.example.com".to_owned(),
            ..Default::default()
        }),
        _ => framed(&()),
    };
    let head = Response::builder().header("content-type", "application/grpc");
    let mut stream = caller.send_response(head.body(()).expect("a response"), false)?;
    stream.send_data(message, false)?;
    stream.send_trailers(success())
}

/// Unless the last one is still unanswered.
fn ping(pings: &mut Option<PingPong>) {
    if let Some(pings) = pings {
        let _ = pings.poll_pong(&mut Context::from_waker(Waker::noop()));
        let _ = pings.send_ping(Ping::opaque());
    }
}

async fn drain(body: &mut RecvStream) -> Result<(), h2::Error> {
    while let Some(chunk) = body.data().await.transpose()? {
        body.flow_control().release_capacity(chunk.len())?;
    }
    Ok(())
}

fn framed(message: &impl Message) -> Bytes {
    let length = u32::try_from(message.encoded_len()).expect("a small message");
    let parts = [&[0][..], &length.to_be_bytes(), &message.encode_to_vec()];
    parts.concat().into()
}

fn success() -> HeaderMap {
    let trailers = [("grpc-status", "0"), ("grpc-message", "")];
    HeaderMap::from_iter(trailers.map(|(name, value)| {
        (
            HeaderName::from_static(name),
            HeaderValue::from_static(value),
        )
    }))
}
