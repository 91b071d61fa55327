//! Serves HTTP/2 on our socket until told to drain.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::TryFutureExt;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::server::conn::http2::Builder;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use tokio::net::UnixStream;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tower::{Service, ServiceBuilder};

use super::authority;
use super::body::{Body, Peer};
use super::grpc::{CONNECTION_WINDOW, MAX_HEADER_LIST, STREAM_WINDOW};
use super::listener::Listener;

/// Less than the 30 s that Kubernetes gives a pod to stop.
const DRAIN_LIMIT: Duration = Duration::from_secs(25);

/// When `stop` completes, takes no new calls and lets those in flight finish.
///
/// If a caller cancels its call, the service's future for that call is dropped.
pub async fn serve<S>(listener: Listener, service: S, stop: impl Future<Output = ()>)
where
    S: Service<Request<Body>, Response = Response<Body>, Error = h2::Reason>,
    S: Clone + Send + 'static,
    S::Future: Send,
{
    let (connections, draining) = (TaskTracker::new(), CancellationToken::new());
    let mut stop = pin!(stop);
    loop {
        let socket = tokio::select! {
            socket = listener.accept() => socket,
            () = &mut stop => break,
        };
        let served = serve_connection(socket, service.clone(), draining.clone());
        connections.spawn(served.inspect_err(|error| {
            tracing::debug!(?error, "a caller's connection ended badly");
        }));
    }
    // This removes the socket file, so that a successor can start while we drain.
    drop(listener);
    draining.cancel();
    connections.close();
    tracing::info!("draining");
    if (tokio::time::timeout(DRAIN_LIMIT, connections.wait()).await).is_err() {
        tracing::warn!("stopping with calls still in flight");
    }
}

async fn serve_connection<S>(
    socket: UnixStream,
    service: S,
    draining: CancellationToken,
) -> Result<(), hyper::Error>
where
    S: Service<Request<Body>, Response = Response<Body>, Error = h2::Reason>,
    S: Clone + Send + 'static,
    S::Future: Send,
{
    let has_called = Arc::new(AtomicBool::new(false));
    let called = Arc::clone(&has_called);
    let service = ServiceBuilder::new()
        .map_request(move |request: Request<Incoming>| {
            called.store(true, Ordering::Relaxed);
            request.map(|it| Body::streaming(it, Peer::Caller))
        })
        // hyper resets the stream with the reason that it finds in an `h2::Error`.
        .map_err(h2::Error::from)
        .service(service);
    let socket = TokioIo::new(authority::rewriting(socket));
    // Callers must meet the driver's limits and headers, so we add none of our own.
    let connection = Builder::new(TokioExecutor::new())
        .auto_date_header(false)
        .max_concurrent_streams(None)
        .max_pending_accept_reset_streams(usize::MAX)
        .max_header_list_size(MAX_HEADER_LIST)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .serve_connection(socket, TowerToHyperService::new(service));
    let mut connection = pin!(connection);
    tokio::select! {
        biased;
        ended = &mut connection => return ended,
        () = draining.cancelled() => {}
    }
    // A graceful shutdown waits for the caller to answer a ping, which a silent one never does.
    if !has_called.load(Ordering::Relaxed) {
        return Ok(());
    }
    connection.as_mut().graceful_shutdown();
    connection.await
}
