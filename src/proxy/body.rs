//! The body of a request or a response: the part that is in memory, then the rest as it arrives.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Bytes, BytesMut};
use h2::Reason;
use http::HeaderMap;
use http_body_util::BodyExt;
use hyper::body::{Frame, Incoming};
use tokio_util::sync::CancellationToken;
use tonic::Code;

use super::failure::Failure;
use super::grpc;

/// It gives no size hint, since hyper would turn one into a `content-length` that nobody sent.
#[derive(Default)]
pub struct Body {
    pub(super) buffered: Buffered,
    /// `None` once the body has been read to its end.
    rest: Option<(Incoming, Peer)>,
    /// Once this is cancelled, the body resets its stream in place of sending more.
    pub(super) abandoned: Option<CancellationToken>,
}

#[derive(Clone, Default)]
pub(super) struct Buffered {
    pub data: Bytes,
    pub trailers: Option<HeaderMap>,
}

/// Who is sending a body to us.
#[derive(Clone, Copy)]
pub(super) enum Peer {
    Caller,
    Driver,
}

impl Body {
    pub(super) fn streaming(incoming: Incoming, sender: Peer) -> Self {
        Self {
            rest: Some((incoming, sender)),
            ..Self::default()
        }
    }

    /// Reads a new body into memory. Stops early if it is not one uncompressed message within the
    /// size limit, and the body can then still be forwarded in full.
    pub(super) async fn buffer(&mut self) -> Result<(), hyper::Error> {
        let mut data = BytesMut::new();
        while let Some((incoming, _)) = &mut self.rest
            && grpc::may_be_one_message(&data)
        {
            match incoming.frame().await.transpose()?.map(Frame::into_data) {
                Some(Ok(chunk)) => data.extend_from_slice(&chunk),
                Some(Err(trailers)) => self.buffered.trailers = trailers.into_trailers().ok(),
                None => self.rest = None,
            }
        }
        self.buffered.data = data.freeze();
        Ok(())
    }

    /// The whole body, if all of it is in memory.
    pub(super) fn complete(&self) -> Option<&Buffered> {
        self.rest.is_none().then_some(&self.buffered)
    }
}

impl From<Buffered> for Body {
    fn from(buffered: Buffered) -> Self {
        Self {
            buffered,
            ..Self::default()
        }
    }
}

impl hyper::body::Body for Body {
    type Data = Bytes;
    /// hyper resets the stream with the reason in this error.
    type Error = h2::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, h2::Error>>> {
        if self.abandoned.as_ref().is_some_and(|it| it.is_cancelled()) {
            return Poll::Ready(Some(Err(Reason::CANCEL.into())));
        }
        if !self.buffered.data.is_empty() {
            let data = std::mem::take(&mut self.buffered.data);
            return Poll::Ready(Some(Ok(Frame::data(data))));
        }
        let Some((incoming, sender)) = &mut self.rest else {
            return Poll::Ready(self.buffered.trailers.take().map(Frame::trailers).map(Ok));
        };
        let frame = ready!(Pin::new(incoming).poll_frame(cx));
        Poll::Ready(frame.map(|it| it.or_else(|error| end_early(error.into(), *sender))))
    }

    fn is_end_stream(&self) -> bool {
        self.buffered.data.is_empty()
            && self.buffered.trailers.is_none()
            && self.rest.as_ref().is_none_or(|(it, _)| it.is_end_stream())
    }
}

/// How a body ends for its receiver when its sender has failed half way.
fn end_early(failure: Failure, sender: Peer) -> Result<Frame<Bytes>, h2::Error> {
    match (failure, sender) {
        (Failure::Reset(reason), _) => Err(reason.into()),
        (_, Peer::Caller) => Err(Reason::CANCEL.into()),
        // Callers take a reset for a final error, but UNAVAILABLE for a call that may have had effect.
        (lost, Peer::Driver) => {
            let mut trailers = HeaderMap::new();
            grpc::set_status(&mut trailers, Code::Unavailable, &lost.to_string());
            Ok(Frame::trailers(trailers))
        }
    }
}
