//! gRPC as bare HTTP/2, with no library in between to tidy what the proxy did.

mod caller;
mod driver;

use std::fmt;

use bytes::{BufMut, Bytes};
pub use caller::{Caller, Outgoing, request};
pub use driver::{Driver, Incoming};
use h2::RecvStream;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use testbed::{Code, patiently};

pub const PUBLISH: &str = "/csi.v1.Controller/ControllerPublishVolume";
pub const UNPUBLISH: &str = "/csi.v1.Controller/ControllerUnpublishVolume";
pub const PROBE: &str = "/csi.v1.Identity/Probe";
pub const PLUGIN_INFO: &str = "/csi.v1.Identity/GetPluginInfo";
pub const UNKNOWN: &str = "/example.v9.Future/Method";

pub const MIB: usize = 1 << 20;

/// As much metadata as Go's gRPC accepts.
const MAX_HEADER_LIST: u32 = 16 << 20;
/// So that a stream which a test leaves unread holds up no other.
const CONNECTION_WINDOW: u32 = 1 << 30;

/// One uncompressed message.
pub fn frame(message: impl AsRef<[u8]>) -> Bytes {
    let message = message.as_ref();
    let mut framed = vec![0];
    framed.put_u32(message.len().try_into().unwrap());
    framed.extend(message);
    framed.into()
}

pub fn encode(message: &impl prost::Message) -> Bytes {
    frame(message.encode_to_vec())
}

/// Bytes in which any loss, repeat or swap shows.
pub fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(length as u64).fill(&mut bytes);
    bytes
}

pub fn headers(pairs: &[(&str, &str)]) -> HeaderMap {
    let parse = |(name, value): &(&str, &str)| -> (HeaderName, HeaderValue) {
        (name.parse().unwrap(), value.parse().unwrap())
    };
    pairs.iter().map(parse).collect()
}

pub fn status(code: Code, message: &str) -> HeaderMap {
    let mut status = headers(&[("grpc-status", &(code as i32).to_string())]);
    if !message.is_empty() {
        status.extend(headers(&[("grpc-message", message)]));
    }
    status
}

/// Message bytes that print briefly when an assertion fails.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Data(pub Bytes);

impl fmt::Debug for Data {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let start = self.0.slice(..self.0.len().min(200));
        write!(f, "{} bytes, from {start:?}", self.0.len())
    }
}

/// Everything that a caller sends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    pub uri: http::Uri,
    pub headers: HeaderMap,
    pub data: Data,
}

impl Request {
    pub fn with(mut self, metadata: HeaderMap) -> Self {
        self.headers.extend(metadata);
        self
    }
}

/// Everything that a driver answers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reply {
    pub http_status: StatusCode,
    pub headers: HeaderMap,
    /// `None` if the headers themselves end the stream, as a trailers-only reply must.
    pub data: Option<Data>,
    pub trailers: Option<HeaderMap>,
}

impl Reply {
    pub fn ok(data: Bytes) -> Self {
        Self::ending_with(data, status(Code::Ok, ""))
    }

    pub fn ending_with(data: Bytes, trailers: HeaderMap) -> Self {
        Self {
            http_status: StatusCode::OK,
            headers: headers(&[("content-type", "application/grpc")]),
            data: Some(Data(data)),
            trailers: Some(trailers),
        }
    }

    pub fn trailers_only(code: Code, message: &str) -> Self {
        let reply = Self {
            data: None,
            trailers: None,
            ..Self::ok(Bytes::new())
        };
        reply.with(status(code, message))
    }

    pub fn with(mut self, metadata: HeaderMap) -> Self {
        self.headers.extend(metadata);
        self
    }

    pub fn code(&self) -> Code {
        Code::from_bytes(self.status()["grpc-status"].as_bytes())
    }

    pub fn message(&self) -> &str {
        let message = self.status().get("grpc-message");
        message.map_or("", |it| it.to_str().unwrap())
    }

    fn status(&self) -> &HeaderMap {
        self.trailers.as_ref().unwrap_or(&self.headers)
    }
}

/// The receiving half of a stream.
pub struct Inbound(RecvStream);

impl Inbound {
    /// Waits for exactly these bytes, without waiting for the end of the stream.
    pub async fn expect(&mut self, expected: &Bytes) {
        let mut data = Vec::new();
        while data.len() < expected.len() {
            data.extend(self.chunk().await.unwrap().expect("more data"));
        }
        assert_eq!(Data(data.into()), Data(expected.clone()));
    }

    /// The remaining data and the trailers.
    pub async fn rest(&mut self) -> Result<(Data, Option<HeaderMap>), h2::Error> {
        let mut data = Vec::new();
        while let Some(chunk) = self.chunk().await? {
            data.extend_from_slice(&chunk);
        }
        let trailers = patiently("the stream ends", self.0.trailers()).await?;
        Ok((Data(data.into()), trailers))
    }

    async fn chunk(&mut self) -> Result<Option<Bytes>, h2::Error> {
        let chunk = patiently("data arrives", self.0.data()).await.transpose()?;
        let length = chunk.as_ref().map_or(0, Bytes::len);
        self.0.flow_control().release_capacity(length)?;
        Ok(chunk)
    }
}
