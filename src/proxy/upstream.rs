//! Our connection to the driver, made on demand and made again after the driver restarts.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use futures::FutureExt;
use h2::client::{Builder, SendRequest};
use http::{Request, Response, Uri};
use mio::net::UnixStream;
use tokio::sync::Mutex;
use tokio_util::task::AbortOnDropHandle;
use tonic::Code;

use super::body::Source;
use super::gathered::Gathered;
use super::grpc::{CONNECTION_WINDOW, MAX_HEADER_LIST, STREAM_WINDOW};
use super::socket::{Socket, Watch};
use super::{Address, Body, Outcome, Reply};

/// How many we send before the driver has told us its limit. HTTP/2 asks that a limit be no lower.
const FIRST_CALLS: usize = 100;

/// A call that ended with no status from the driver.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("the driver is not reachable: {0}")]
    Unreachable(io::Error),
    #[error("the connection to the driver was lost")]
    Lost,
    #[error("the driver reset the call: {0}")]
    Reset(h2::Reason),
}

impl From<h2::Error> for Failure {
    fn from(error: h2::Error) -> Self {
        Self::of(&error)
    }
}

impl Failure {
    pub(super) fn of(error: &h2::Error) -> Self {
        tracing::debug!(?error, "a call ended with no status");
        let reason = (error.reason()).filter(|_| error.is_reset() && error.is_remote());
        reason.map_or(Self::Lost, Self::Reset)
    }

    /// What the caller gets: the driver's own reset, or else UNAVAILABLE, which callers retry.
    pub fn into_response(self) -> Outcome {
        match self {
            Self::Reset(reason) => Err(reason),
            _ => Ok(Reply::error(Code::Unavailable, &self.to_string()).into_response()),
        }
    }
}

struct Connection {
    sender: SendRequest<Bytes>,
    socket: Watch,
}

impl Connection {
    /// `None` if the driver has hung up or is draining. A call that was sent on a dead connection
    /// could not be sent again.
    fn sender(&self) -> Option<SendRequest<Bytes>> {
        // A new handle has no call to wait for, so it is ready unless the connection has ended.
        let sender = self.sender.clone().ready().now_or_never()?.ok()?;
        self.socket.is_up().then_some(sender)
    }
}

pub struct Upstream {
    address: Address,
    connection: Mutex<Option<Connection>>,
    /// So that an outage is one log line and not one for each call.
    reported_down: AtomicBool,
}

impl Upstream {
    pub fn new(address: Address) -> Self {
        Self {
            address,
            connection: Mutex::default(),
            reported_down: AtomicBool::new(false),
        }
    }

    /// Streams a call through. Dropping the future or the response cancels it at the driver.
    pub async fn forward(&self, request: Request<Body>) -> Result<Response<Body>, Failure> {
        let (mut head, body) = request.into_parts();
        // A caller may leave it out, but h2 will not send a call without one.
        if head.uri.authority().is_none() {
            head.uri = local_uri(head.uri.path());
        }
        let (mut sender, has_ended) = (self.connected().await?, body.has_ended());
        let (response, stream) = sender.send_request(Request::from_parts(head, ()), has_ended)?;
        // It would keep the stream open after we have let go of it.
        drop(sender);
        let mut _upload = None;
        if !has_ended {
            // Any error also reaches the response.
            let mut upload = Box::pin(body.send_to(stream).map(drop));
            if (&mut upload).now_or_never().is_none() {
                _upload = Some(AbortOnDropHandle::new(tokio::spawn(upload)));
            }
        }
        let response = response.await?;
        Ok(response.map(|it| Body::streaming(it, Source::Driver { _upload })))
    }

    async fn connected(&self) -> Result<SendRequest<Bytes>, Failure> {
        let mut connection = self.connection.lock().await;
        if let Some(sender) = connection.as_ref().and_then(Connection::sender) {
            return Ok(sender);
        }
        // Boxed, or every call would carry a connection's size.
        let connected = Box::pin(self.connect()).await;
        let was_down = self
            .reported_down
            .swap(connected.is_err(), Ordering::Relaxed);
        match &connected {
            Ok(_) => tracing::info!(driver = %self.address, "connected to the driver"),
            Err(error) if !was_down => tracing::warn!(driver = %self.address, "{error}"),
            Err(_) => {}
        }
        Ok(connection.insert(connected?).sender.clone())
    }

    async fn connect(&self) -> Result<Connection, Failure> {
        // A Unix socket connects at once or not at all.
        let stream = UnixStream::connect(self.address.path());
        let stream = Socket::new(stream.map_err(Failure::Unreachable)?);
        let socket = stream.watch();
        // No keep-alive pings: Go servers hang up on clients that send them often.
        let (sender, connection) = Builder::new()
            .enable_push(false)
            .initial_max_send_streams(FIRST_CALLS)
            .initial_window_size(STREAM_WINDOW)
            .max_header_list_size(MAX_HEADER_LIST)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .handshake(Gathered::to_driver(stream))
            .await?;
        tokio::spawn(connection);
        Ok(Connection { sender, socket })
    }
}

pub(super) fn local_uri(path: &str) -> Uri {
    let uri = Uri::builder().scheme("http").authority("localhost");
    uri.path_and_query(path).build().unwrap_or_default()
}
