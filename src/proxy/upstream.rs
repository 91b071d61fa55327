//! Our connection to the driver, made on demand and made again after the driver restarts.

use std::os::fd::{AsFd, OwnedFd};

use http::{Request, Response, Uri};
use hyper::body::Incoming;
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tokio::net::UnixStream;
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use super::address::Address;
use super::body::{Body, Peer};
use super::failure::Failure;
use super::grpc::{CONNECTION_WINDOW, MAX_HEADER_LIST, STREAM_WINDOW};

pub struct Upstream {
    address: Address,
    state: Mutex<State>,
}

enum State {
    New,
    Connected(Connection),
    /// The outage has been logged, and is not logged again for each call that it fails.
    Down,
}

impl Upstream {
    pub fn new(address: Address) -> Self {
        let state = Mutex::new(State::New);
        Self { address, state }
    }

    /// Streams a call through. Dropping the future or the response cancels it at the driver.
    pub async fn forward(&self, mut request: Request<Body>) -> Result<Response<Body>, Failure> {
        // A caller may leave out the authority, but hyper cannot send a call without one.
        if request.uri().authority().is_none() {
            let uri = Uri::builder().scheme("http").authority("localhost");
            let uri = uri.path_and_query(request.uri().path());
            *request.uri_mut() = uri.build().unwrap_or_default();
        }
        // hyper holds a call back while the driver is at its limit of streams, and later sends it
        // even if it was cancelled meanwhile. The driver must not get that call's message.
        let abandoned = CancellationToken::new();
        request.body_mut().abandoned = Some(abandoned.clone());
        let abandon_on_drop = abandoned.drop_guard();
        let response = self.send(request).await?;
        abandon_on_drop.disarm();
        Ok(response.map(|it| Body::streaming(it, Peer::Driver)))
    }

    async fn send(&self, request: Request<Body>) -> Result<Response<Incoming>, Failure> {
        match self.sender().await?.try_send_request(request).await {
            Ok(response) => Ok(response),
            // hyper returns the request only if it wrote none of it, as when the driver has begun
            // to drain the connection. Any other call may have had effect, and is not sent again.
            Err(mut error) => match error.take_message() {
                Some(unsent) => Ok(self.sender().await?.send_request(unsent).await?),
                None => Err(error.into_error().into()),
            },
        }
    }

    async fn sender(&self) -> Result<SendRequest<Body>, Failure> {
        let mut state = self.state.lock().await;
        if let State::Connected(connection) = &*state
            && connection.is_open()
        {
            return Ok(connection.sender.clone());
        }
        // Boxed, or the future of every call would be as large as a handshake's.
        match Box::pin(Connection::open(&self.address)).await {
            Ok(connection) => {
                tracing::info!(driver = %self.address, "connected to the driver");
                let sender = connection.sender.clone();
                *state = State::Connected(connection);
                Ok(sender)
            }
            Err(failure) => {
                if !matches!(*state, State::Down) {
                    tracing::warn!(driver = %self.address, "{failure}");
                }
                *state = State::Down;
                Err(failure)
            }
        }
    }
}

struct Connection {
    sender: SendRequest<Body>,
    /// A duplicate of the descriptor that hyper owns.
    socket: OwnedFd,
}

impl Connection {
    async fn open(address: &Address) -> Result<Self, Failure> {
        let stream = UnixStream::connect(address.path()).await;
        let stream = stream.map_err(Failure::Unreachable)?;
        let socket = stream.as_fd().try_clone_to_owned();
        let socket = socket.map_err(Failure::Unreachable)?;
        // No keep-alive pings: Go servers hang up on clients that send them often.
        let (sender, connection) = Builder::new(TokioExecutor::new())
            .max_header_list_size(MAX_HEADER_LIST)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .handshake(TokioIo::new(stream))
            .await?;
        tokio::spawn(connection);
        Ok(Self { sender, socket })
    }

    /// Asks the kernel too, which knows that the driver has hung up before hyper does. A call that
    /// we wrote to the dead connection would fail, and could not safely be sent again.
    fn is_open(&self) -> bool {
        // With no events asked for, poll reports only a hang-up or an error.
        let mut socket = [PollFd::new(self.socket.as_fd(), PollFlags::empty())];
        !self.sender.is_closed() && poll(&mut socket, PollTimeout::ZERO) != Ok(1)
    }
}
