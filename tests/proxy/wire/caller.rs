//! The calling side. It never reconnects, so a call that works proves that the connection lasted.

use std::path::Path;

use bytes::Bytes;
use h2::SendStream;
use h2::client::{Builder, ResponseFuture, SendRequest};
use testbed::patiently;
use tokio::net::UnixStream;

use super::{CONNECTION_WINDOW, Data, Inbound, MAX_HEADER_LIST, Reply, Request, headers};

/// A request with only the headers that gRPC demands.
pub fn request(path: &str, data: Bytes) -> Request {
    Request {
        uri: format!("http://localhost{path}").parse().unwrap(),
        headers: headers(&[("content-type", "application/grpc"), ("te", "trailers")]),
        data: Data(data),
    }
}

#[derive(Clone)]
pub struct Caller(SendRequest<Bytes>);

impl Caller {
    pub async fn connect(socket: &Path) -> Self {
        let (sender, connection) = Builder::new()
            .max_header_list_size(MAX_HEADER_LIST)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .handshake(UnixStream::connect(socket).await.unwrap())
            .await
            .unwrap();
        tokio::spawn(connection);
        Self(sender)
    }

    /// Sends all of a request.
    pub async fn send(&self, request: &Request) -> Outgoing {
        let mut call = self.open(request).await;
        call.finish();
        call
    }

    /// Sends a request, and leaves its stream open for more.
    pub async fn open(&self, request: &Request) -> Outgoing {
        let mut head = http::Request::post(&request.uri).body(()).unwrap();
        head.headers_mut().clone_from(&request.headers);
        let sender = patiently("a stream is free", self.0.clone().ready()).await;
        let mut sender = sender.expect("the caller's connection is up");
        let (response, stream) = sender.send_request(head, false).unwrap();
        let mut call = Outgoing { stream, response };
        if !request.data.0.is_empty() {
            call.write(&request.data.0);
        }
        call
    }

    /// Gives the connection's task, which shares the test's thread, its turn to write.
    pub async fn flush(&self) {
        for _ in 0..10 {
            tokio::task::yield_now().await;
        }
    }

    pub async fn call(&self, request: &Request) -> Reply {
        self.send(request).await.reply().await.unwrap()
    }
}

pub struct Outgoing {
    stream: SendStream<Bytes>,
    response: ResponseFuture,
}

impl Outgoing {
    pub fn write(&mut self, data: &Bytes) {
        self.stream.send_data(data.clone(), false).unwrap();
    }

    pub fn finish(&mut self) {
        self.stream.send_data(Bytes::new(), true).unwrap();
    }

    pub fn cancel(&mut self) {
        self.stream.send_reset(h2::Reason::CANCEL);
    }

    /// Waits for the response's headers only.
    pub async fn responses(&mut self) -> Inbound {
        let response = patiently("a response begins", &mut self.response).await;
        Inbound(response.unwrap().into_body())
    }

    pub async fn reply(&mut self) -> Result<Reply, h2::Error> {
        let response = patiently("a response begins", &mut self.response).await?;
        let (head, body) = response.into_parts();
        let ended_with_headers = body.is_end_stream();
        let (data, trailers) = Inbound(body).rest().await?;
        Ok(Reply {
            http_status: head.status,
            headers: head.headers,
            data: (!ended_with_headers).then_some(data),
            trailers,
        })
    }
}
