//! A message body on its way through: what we have read of it, then the rest as it comes.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Bytes, BytesMut};
use http::HeaderMap;
use http_body::Frame;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tonic::Code;

use super::{Failure, grpc};

/// Gives no size hint, so that hyper adds no `content-length` of its own.
#[derive(Default)]
pub struct Body {
    data: Bytes,
    trailers: Option<HeaderMap>,
    rest: Option<(Incoming, Source)>,
}

#[derive(Clone, Copy)]
pub enum Source {
    Caller,
    Driver,
}

/// A body that has ended.
#[derive(Clone, Default)]
pub struct Whole {
    pub data: Bytes,
    pub trailers: Option<HeaderMap>,
}

pub enum Buffered {
    Whole(Whole),
    /// Not one plain message within the limit. Nothing that was read is lost.
    Unreadable(Body),
}

impl Body {
    pub(super) fn streaming(incoming: Incoming, source: Source) -> Self {
        Self {
            rest: Some((incoming, source)),
            ..Self::default()
        }
    }

    /// Reads to the end, for as long as the body looks like one message that we could decode.
    pub(super) async fn buffer(mut incoming: Incoming, source: Source) -> hyper::Result<Buffered> {
        let mut data = BytesMut::new();
        let mut trailers = None;
        while let Some(frame) = incoming.frame().await {
            match frame?.into_data() {
                Ok(chunk) => data.extend_from_slice(&chunk),
                Err(frame) => trailers = frame.into_trailers().ok(),
            }
            if !grpc::may_be_one_message(&data) {
                return Ok(Buffered::Unreadable(Self {
                    data: data.freeze(),
                    ..Self::streaming(incoming, source)
                }));
            }
        }
        Ok(Buffered::Whole(Whole {
            data: data.freeze(),
            trailers,
        }))
    }
}

impl From<Whole> for Body {
    fn from(Whole { data, trailers }: Whole) -> Self {
        Self {
            data,
            trailers,
            rest: None,
        }
    }
}

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = h2::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, h2::Error>>> {
        if !self.data.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.data)))));
        }
        let Some((rest, source)) = &mut self.rest else {
            return Poll::Ready(self.trailers.take().map(|it| Ok(Frame::trailers(it))));
        };
        let failure = match ready!(Pin::new(rest).poll_frame(cx)).transpose() {
            Ok(frame) => return Poll::Ready(frame.map(Ok)),
            Err(error) => (Failure::from(error), *source),
        };
        self.rest = None;
        Poll::Ready(Some(match failure {
            (Failure::Reset(reason), _) => Err(reason.into()),
            (_, Source::Caller) => Err(h2::Reason::CANCEL.into()),
            // A reset would reach the caller as INTERNAL, which tells it that nothing happened.
            (lost, Source::Driver) => {
                let mut trailers = HeaderMap::new();
                grpc::set_status(&mut trailers, Code::Unavailable, &lost.to_string());
                Ok(Frame::trailers(trailers))
            }
        }))
    }

    fn is_end_stream(&self) -> bool {
        self.data.is_empty()
            && self.trailers.is_none()
            && self
                .rest
                .as_ref()
                .is_none_or(|(rest, _)| rest.is_end_stream())
    }
}
