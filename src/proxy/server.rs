//! Serves HTTP/2 on our socket until told to drain.

use std::future::poll_fn;
use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use futures::TryFutureExt;
use h2::server::{Builder, SendResponse};
use http::{Request, Response};
use tokio::io::BufReader;
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};
use tower::{Service, ServiceExt};

use super::authority::Rewritten;
use super::body::Source;
use super::gathered::Gathered;
use super::grpc::{CONNECTION_WINDOW, MAX_HEADER_LIST, STREAM_WINDOW};
use super::socket::Socket;
use super::{Body, Listener};

/// Less than the 30 s that Kubernetes gives a pod to stop.
const DRAIN_LIMIT: Duration = Duration::from_secs(25);

/// h2 reads the preface alone, but a small call may have come with it.
const FIRST_READ: usize = 1024;

/// An error resets the call.
pub type Outcome = Result<Response<Body>, h2::Reason>;

/// When `stop` completes, takes no new calls and lets those in flight finish.
pub async fn serve<S>(listener: Listener, service: S, stop: impl Future<Output = ()>)
where
    S: Service<Request<Body>, Response = Response<Body>, Error = h2::Reason>,
    S: Clone + Send + 'static,
    S::Future: Send,
{
    let (connections, draining) = (TaskTracker::new(), CancellationToken::new());
    // A task of its own, so that a new caller does not wake all that awaits us.
    let accepted = accept(listener, service, connections.clone(), draining.clone());
    let accepting = AbortOnDropHandle::new(tokio::spawn(accepted));
    stop.await;
    accepting.abort();
    // Only once it has ended is our socket gone.
    let _ = accepting.await;
    draining.cancel();
    connections.close();
    tracing::info!("draining");
    if (tokio::time::timeout(DRAIN_LIMIT, connections.wait()).await).is_err() {
        tracing::warn!("stopping with calls still in flight");
    }
}

async fn accept<S>(
    listener: Listener,
    service: S,
    connections: TaskTracker,
    draining: CancellationToken,
) where
    S: Service<Request<Body>, Response = Response<Body>, Error = h2::Reason>,
    S: Clone + Send + 'static,
    S::Future: Send,
{
    loop {
        match listener.accept().await {
            Ok(socket) => {
                let served = serve_caller(socket, service.clone(), draining.clone());
                connections.spawn(Box::pin(served).inspect_err(|error| {
                    tracing::debug!(%error, "a caller's connection ended badly");
                }));
                // Its call goes first: asking for a caller that is not there is not free.
                tokio::task::yield_now().await;
            }
            Err(error) => {
                // Most often we are out of file descriptors, which passes.
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

async fn serve_caller<S>(
    socket: Socket,
    service: S,
    draining: CancellationToken,
) -> Result<(), h2::Error>
where
    S: Service<Request<Body>, Response = Response<Body>, Error = h2::Reason>,
    S: Clone + Send + 'static,
    S::Future: Send,
{
    let socket = BufReader::with_capacity(FIRST_READ, Gathered::to_caller(socket));
    // Every limit is the driver's to set.
    let handshake = Builder::new()
        .max_pending_accept_reset_streams(usize::MAX)
        .max_header_list_size(MAX_HEADER_LIST)
        .initial_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .handshake(Rewritten::new(socket));
    let mut drain = pin!(draining.cancelled());
    let mut connection = tokio::select! {
        biased;
        connection = handshake => connection?,
        () = &mut drain => return Ok(()),
    };
    let (mut has_called, mut is_draining) = (false, false);
    loop {
        tokio::select! {
            biased;
            call = connection.accept() => {
                let Some((request, caller)) = call.transpose()? else {
                    return Ok(());
                };
                has_called = true;
                let request = request.map(|it| Body::streaming(it, Source::Caller));
                tokio::spawn(answer(Box::pin(service.clone().oneshot(request)), caller));
            }
            () = &mut drain, if !is_draining => {
                // A goodbye waits for the caller's word, which a silent one may never give.
                if !has_called {
                    return Ok(());
                }
                is_draining = true;
                connection.graceful_shutdown();
            }
        }
    }
}

/// Drops the work if the caller gives up, which cancels it at the driver.
async fn answer(
    outcome: impl Future<Output = Outcome>,
    mut caller: SendResponse<Bytes>,
) -> Result<(), h2::Error> {
    let outcome = tokio::select! {
        biased;
        // First, so that the driver never hears of a call that came with its cancellation.
        reset = poll_fn(|cx| caller.poll_reset(cx)) => return reset.map(drop),
        outcome = outcome => outcome,
    };
    let (head, body) = match outcome {
        Ok(response) => response.into_parts(),
        Err(reason) => {
            caller.send_reset(reason);
            return Ok(());
        }
    };
    let has_ended = body.has_ended();
    let stream = caller.send_response(Response::from_parts(head, ()), has_ended)?;
    match has_ended {
        true => Ok(()),
        false => body.send_to(stream).await,
    }
}
