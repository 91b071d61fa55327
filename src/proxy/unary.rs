//! A unary call held in memory, so that it can be read, and sent more than once, as it came.

use std::time::{Duration, Instant};

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Method, Request, Response, Version};
use tonic::Code;

use super::body::{Buffered, Whole};
use super::upstream::local_uri;
use super::{Body, Failure, Upstream, grpc};

const GRPC: HeaderValue = HeaderValue::from_static("application/grpc");

/// A call sent within this time of its arrival keeps its `grpc-timeout` to the letter.
const NO_DELAY: Duration = Duration::from_millis(20);

pub struct UnaryCall {
    request: Request<Whole>,
    arrived: Instant,
}

pub enum Received {
    Call(UnaryCall),
    /// Compressed, oversized or not unary: the driver's to judge.
    Opaque(Request<Body>),
}

impl Received {
    pub async fn read(request: Request<Body>) -> Result<Self, h2::Reason> {
        let arrived = Instant::now();
        let (head, body) = request.into_parts();
        match body.buffer().await {
            Ok(Buffered::Whole(body)) => Ok(Self::Call(UnaryCall {
                request: Request::from_parts(head, body),
                arrived,
            })),
            Ok(Buffered::Unreadable(body)) => Ok(Self::Opaque(Request::from_parts(head, body))),
            Err(_) => Err(h2::Reason::CANCEL),
        }
    }
}

impl UnaryCall {
    /// A call of our own, with an encoded `message`.
    pub fn to(path: &'static str, message: &[u8]) -> Self {
        let mut request = Request::new(Whole {
            data: grpc::frame(message),
            trailers: None,
        });
        *request.method_mut() = Method::POST;
        *request.version_mut() = Version::HTTP_2;
        *request.uri_mut() = local_uri(path);
        request.headers_mut().insert(CONTENT_TYPE, GRPC);
        request
            .headers_mut()
            .insert("te", HeaderValue::from_static("trailers"));
        Self {
            request,
            arrived: Instant::now(),
        }
    }

    pub fn decode<M: prost::Message + Default>(&self) -> Option<M> {
        grpc::decode(&self.request.body().data)
    }

    /// The caller's message, still encoded. A copy, so that keeping it keeps no buffer.
    pub fn message(&self) -> Bytes {
        Bytes::copy_from_slice(
            self.request
                .body()
                .data
                .get(grpc::PREFIX..)
                .unwrap_or_default(),
        )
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
            && (deadline != self.deadline() || self.arrived.elapsed() > NO_DELAY)
        {
            grpc::set_timeout(
                request.headers_mut(),
                at.saturating_duration_since(Instant::now()),
            );
        }
        let (head, body) = driver.forward(request).await?.into_parts();
        Ok(Reply(Response::from_parts(head, body.buffer().await?)))
    }
}

/// The answer to a unary call: the driver's, or one of ours.
pub struct Reply(Response<Buffered>);

impl Reply {
    pub fn ok(message: &impl prost::Message) -> Self {
        let mut trailers = HeaderMap::new();
        grpc::set_status(&mut trailers, Code::Ok, "");
        Self::ours(Whole {
            data: grpc::frame(&message.encode_to_vec()),
            trailers: Some(trailers),
        })
    }

    pub fn error(code: Code, message: &str) -> Self {
        let mut reply = Self::ours(Whole::default());
        grpc::set_status(reply.0.headers_mut(), code, message);
        reply
    }

    fn ours(body: Whole) -> Self {
        let mut response = Response::new(Buffered::Whole(body));
        response.headers_mut().insert(CONTENT_TYPE, GRPC);
        Self(response)
    }

    /// `None` if the reply has no status, or could not be read as far as its status.
    pub fn code(&self) -> Option<Code> {
        match self.0.body() {
            Buffered::Whole(body) => grpc::code(body.trailers.as_ref().unwrap_or(self.0.headers())),
            Buffered::Unreadable(_) => None,
        }
    }

    pub fn decode<M: prost::Message + Default>(&self) -> Option<M> {
        match self.0.body() {
            Buffered::Whole(body) if self.code() == Some(Code::Ok) => grpc::decode(&body.data),
            _ => None,
        }
    }

    /// Adds our words after the driver's status message.
    pub fn explained(mut self, reason: &str) -> Self {
        match self.0.body_mut() {
            Buffered::Whole(Whole {
                trailers: Some(trailers),
                ..
            }) => grpc::append_message(trailers, reason),
            _ => grpc::append_message(self.0.headers_mut(), reason),
        }
        self
    }

    pub fn into_response(self) -> Response<Body> {
        self.0.map(|body| match body {
            Buffered::Whole(whole) => whole.into(),
            Buffered::Unreadable(body) => body,
        })
    }
}
