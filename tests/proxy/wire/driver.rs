//! The serving side. The test takes each call and answers it by hand.

use std::future::poll_fn;
use std::net::Shutdown;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use h2::SendStream;
use h2::server::{Builder, SendResponse};
use http::{HeaderMap, Method, Response};
use testbed::patiently;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{CONNECTION_WINDOW, Inbound, MAX_HEADER_LIST, Reply, Request};

pub struct Driver {
    socket: PathBuf,
    life: Life,
    calls: UnboundedReceiver<Incoming>,
}

#[derive(Clone)]
struct Life {
    tasks: TaskTracker,
    killed: CancellationToken,
    draining: CancellationToken,
    calls: UnboundedSender<Incoming>,
    most_calls: Option<u32>,
}

impl Driver {
    /// A driver that does not listen until it is started.
    pub fn new(socket: PathBuf) -> Self {
        let (sender, calls) = unbounded_channel();
        let life = Life {
            tasks: TaskTracker::new(),
            killed: CancellationToken::new(),
            draining: CancellationToken::new(),
            calls: sender,
            most_calls: None,
        };
        Self {
            socket,
            life,
            calls,
        }
    }

    pub fn socket(&self) -> &Path {
        &self.socket
    }

    pub fn start(&mut self) {
        self.start_taking(None);
    }

    /// Refuses a call past `most_calls` at once on a connection.
    pub fn start_taking(&mut self, most_calls: Option<u32>) {
        *self = Self::new(self.socket.clone());
        self.life.most_calls = most_calls;
        // Left behind by an earlier life, if there was one.
        let _ = std::fs::remove_file(&self.socket);
        let listener = UnixListener::bind(&self.socket).unwrap();
        let life = self.life.clone();
        self.life.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                life.spawn(life.clone().serve(stream));
            }
        });
    }

    /// Connections drop without a word, and the socket file stays.
    pub async fn kill(&self) {
        self.life.killed.cancel();
        self.life.tasks.close();
        self.life.tasks.wait().await;
    }

    /// Sends GOAWAY, and goes on serving the calls that it has.
    pub fn drain(&self) {
        self.life.draining.cancel();
    }

    pub async fn accept(&mut self) -> Incoming {
        let call = patiently("a call reaches the driver", self.calls.recv()).await;
        call.unwrap()
    }

    /// Takes the next call, answers it, and returns what was asked.
    pub async fn answer(&mut self, reply: &Reply) -> Request {
        let mut call = self.accept().await;
        let request = call.request().await;
        call.reply(reply);
        request
    }
}

impl Life {
    fn spawn(&self, task: impl Future<Output: Send> + Send + 'static) {
        let killed = self.killed.clone();
        self.tasks.spawn(killed.run_until_cancelled_owned(task));
    }

    async fn serve(self, stream: UnixStream) -> Option<()> {
        let stream = stream.into_std().unwrap();
        let _hang_up = HangUp(stream.try_clone().unwrap());
        let stream = UnixStream::from_std(stream).unwrap();
        let mut builder = Builder::new();
        if let Some(most) = self.most_calls {
            builder.max_concurrent_streams(most);
        }
        let mut connection = builder
            .max_header_list_size(MAX_HEADER_LIST)
            .max_pending_accept_reset_streams(usize::MAX)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .handshake(stream)
            .await
            .ok()?;
        let mut said_goodbye = false;
        loop {
            tokio::select! {
                accepted = connection.accept() => {
                    let (request, respond) = accepted?.ok()?;
                    let (head, body) = request.into_parts();
                    let call = Incoming { head, body: Inbound(body), respond, stream: None };
                    self.calls.send(call).ok()?;
                }
                () = self.draining.cancelled(), if !said_goodbye => {
                    connection.graceful_shutdown();
                    said_goodbye = true;
                }
            }
        }
    }
}

/// Closing is not enough: a child that another test has just forked holds a copy of the socket.
struct HangUp(std::os::unix::net::UnixStream);

impl Drop for HangUp {
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

pub struct Incoming {
    head: http::request::Parts,
    pub body: Inbound,
    respond: SendResponse<Bytes>,
    stream: Option<SendStream<Bytes>>,
}

impl Incoming {
    /// Reads what is left of the request.
    pub async fn request(&mut self) -> Request {
        let (data, trailers) = self.body.rest().await.unwrap();
        assert_eq!((&self.head.method, trailers), (&Method::POST, None));
        Request {
            uri: self.head.uri.clone(),
            headers: self.head.headers.clone(),
            data,
        }
    }

    pub fn reply(&mut self, reply: &Reply) {
        self.begin(reply);
        if let Some(data) = &reply.data {
            let stream = self.stream.as_mut().unwrap();
            let ends = reply.trailers.is_none();
            stream.send_data(data.0.clone(), ends).unwrap();
        }
        if let Some(trailers) = &reply.trailers {
            self.finish(trailers.clone());
        }
    }

    /// Sends part of a streamed reply.
    pub fn write(&mut self, data: &Bytes) {
        if self.stream.is_none() {
            self.begin(&Reply::ok(Bytes::new()));
        }
        let stream = self.stream.as_mut().unwrap();
        stream.send_data(data.clone(), false).unwrap();
    }

    pub fn finish(&mut self, trailers: HeaderMap) {
        let stream = self.stream.as_mut().unwrap();
        stream.send_trailers(trailers).unwrap();
    }

    pub fn reset(&mut self, reason: h2::Reason) {
        self.respond.send_reset(reason);
    }

    /// Waits for the proxy to reset the stream.
    pub async fn was_reset(&mut self) -> h2::Reason {
        let reset = poll_fn(|cx| match &mut self.stream {
            Some(stream) => stream.poll_reset(cx),
            None => self.respond.poll_reset(cx),
        });
        patiently("the driver sees a reset", reset).await.unwrap()
    }

    fn begin(&mut self, reply: &Reply) {
        let mut head = Response::new(());
        *head.status_mut() = reply.http_status;
        head.headers_mut().clone_from(&reply.headers);
        let stream = self.respond.send_response(head, reply.data.is_none());
        self.stream = Some(stream.unwrap());
    }
}
