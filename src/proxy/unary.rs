//! A unary call held in memory, so that we can read it, and send the caller's bytes more than once.

use std::time::{Duration, Instant};

use bytes::Bytes;
use http::header::{CONTENT_TYPE, TE};
use http::{HeaderValue, Method, Request, Uri};
use tonic::metadata::GRPC_CONTENT_TYPE;

use super::body::{Body, Buffered};
use super::failure::Failure;
use super::grpc;
use super::reply::Reply;
use super::upstream::Upstream;

/// A call that is sent within this time of its arrival keeps its `grpc-timeout` as it was written.
const NEGLIGIBLE_DELAY: Duration = Duration::from_millis(20);

pub struct UnaryCall {
    request: Request<Buffered>,
    arrived: Instant,
}

pub enum Received {
    Call(UnaryCall),
    /// A request that is compressed, oversized or not unary, which we can only forward unread.
    Opaque(Request<Body>),
}

impl Received {
    pub async fn read(mut request: Request<Body>) -> Result<Self, h2::Reason> {
        let arrived = Instant::now();
        // hyper polls us before it looks for a reset. Without this, a call that arrived together with
        // its cancellation would count as one that the driver may have got.
        tokio::task::yield_now().await;
        let body = request.body_mut();
        body.buffer().await.map_err(|_| h2::Reason::CANCEL)?;
        if body.complete().is_none() {
            return Ok(Self::Opaque(request));
        }
        let request = request.map(|it| it.buffered);
        Ok(Self::Call(UnaryCall { request, arrived }))
    }
}

impl UnaryCall {
    /// A call of our own, with an encoded `message`.
    pub fn to(path: &'static str, message: &[u8]) -> Self {
        let mut request = Request::new(Buffered::default());
        request.body_mut().data = grpc::frame(message);
        *request.method_mut() = Method::POST;
        *request.uri_mut() = Uri::from_static(path);
        let headers = request.headers_mut();
        headers.insert(CONTENT_TYPE, GRPC_CONTENT_TYPE);
        headers.insert(TE, HeaderValue::from_static("trailers"));
        let arrived = Instant::now();
        Self { request, arrived }
    }

    pub fn path(&self) -> &str {
        self.request.uri().path()
    }

    pub fn decode<M: prost::Message + Default>(&self) -> Option<M> {
        grpc::decode(&self.request.body().data)
    }

    /// The caller's message, still encoded. It is a copy, so keeping it keeps no larger buffer alive.
    pub fn message(&self) -> Bytes {
        let message = self.request.body().data.get(grpc::PREFIX..);
        Bytes::copy_from_slice(message.unwrap_or_default())
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.arrived
            .checked_add(grpc::timeout(self.request.headers())?)
    }

    /// Sends the caller's bytes, with what is left until `deadline` as the timeout.
    pub async fn send(
        &self,
        driver: &Upstream,
        deadline: Option<Instant>,
    ) -> Result<Reply, Failure> {
        let mut request = self.request.clone().map(Body::from);
        if let Some(at) = deadline
            && (deadline != self.deadline() || self.arrived.elapsed() > NEGLIGIBLE_DELAY)
        {
            let left = at.saturating_duration_since(Instant::now());
            grpc::set_timeout(request.headers_mut(), left);
        }
        let mut response = driver.forward(request).await?;
        response.body_mut().buffer().await?;
        Ok(Reply(response))
    }
}
