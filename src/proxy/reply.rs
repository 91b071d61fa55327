//! The answer to a unary call: the driver's, or one of ours.

use http::header::CONTENT_TYPE;
use http::{HeaderMap, Response};
use tonic::Code;
use tonic::metadata::GRPC_CONTENT_TYPE;

use super::body::{Body, Buffered};
use super::failure::Failure;
use super::{Outcome, grpc};

pub struct Reply(pub(super) Response<Body>);

impl Reply {
    pub fn ok(message: &impl prost::Message) -> Self {
        let mut trailers = HeaderMap::new();
        grpc::set_status(&mut trailers, Code::Ok, "");
        Self::ours(Buffered {
            data: grpc::frame(&message.encode_to_vec()),
            trailers: Some(trailers),
        })
    }

    pub fn error(code: Code, message: &str) -> Self {
        let mut reply = Self::ours(Buffered::default());
        grpc::set_status(reply.0.headers_mut(), code, message);
        reply
    }

    fn ours(body: Buffered) -> Self {
        let mut reply = Self(Response::new(body.into()));
        let headers = reply.0.headers_mut();
        headers.insert(CONTENT_TYPE, GRPC_CONTENT_TYPE);
        reply
    }

    /// `None` if the reply has no status, or could not be read as far as its status.
    pub fn code(&self) -> Option<Code> {
        let trailers = self.0.body().complete()?.trailers.as_ref();
        grpc::code(trailers.unwrap_or(self.0.headers()))
    }

    /// The message of a successful reply.
    pub fn decode<M: prost::Message + Default>(&self) -> Option<M> {
        (self.code()? == Code::Ok).then(|| grpc::decode(&self.0.body().buffered.data))?
    }

    /// Appends `reason` to the driver's status message.
    pub fn explained(mut self, reason: &str) -> Self {
        match &mut self.0.body_mut().buffered.trailers {
            Some(trailers) => grpc::append_message(trailers, reason),
            None => grpc::append_message(self.0.headers_mut(), reason),
        }
        self
    }

    pub fn into_response(self) -> Response<Body> {
        self.0
    }
}

impl Failure {
    /// What the caller gets: the driver's own reset, or else UNAVAILABLE, which callers retry.
    pub fn into_response(self) -> Outcome {
        match self {
            Self::Reset(reason) => Err(reason),
            _ => Ok(Reply::error(Code::Unavailable, &self.to_string()).into_response()),
        }
    }
}
