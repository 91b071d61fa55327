//! A message body on its way through: what we have read of it, then the rest as it comes.

use std::future::poll_fn;
use std::task::{Context, Poll, ready};

use bytes::{Bytes, BytesMut};
use h2::{Reason, RecvStream, SendStream};
use http::HeaderMap;
use tokio_util::task::AbortOnDropHandle;
use tonic::Code;

use super::{Failure, grpc};

#[derive(Default)]
pub struct Body {
    data: Bytes,
    trailers: Option<HeaderMap>,
    rest: Option<(RecvStream, Source)>,
}

pub(super) enum Source {
    Caller,
    Driver {
        /// Sends what is left of the request, for as long as anyone wants the answer.
        _upload: Option<AbortOnDropHandle<()>>,
    },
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

enum Piece {
    Data(Bytes),
    End(Option<HeaderMap>),
}

impl Body {
    pub(super) fn streaming(stream: RecvStream, source: Source) -> Self {
        Self {
            rest: Some((stream, source)),
            ..Self::default()
        }
    }

    pub(super) fn has_ended(&self) -> bool {
        let rest = self.rest.as_ref();
        self.data.is_empty()
            && self.trailers.is_none()
            && rest.is_none_or(|(stream, _)| stream.is_end_stream())
    }

    /// Reads to the end, for as long as the body looks like one message that we could decode.
    pub(super) async fn buffer(mut self) -> Result<Buffered, h2::Error> {
        let mut data = BytesMut::new();
        while grpc::may_be_one_message(&data) {
            match poll_fn(|cx| self.poll_piece(cx)).await? {
                Piece::Data(chunk) => data.extend_from_slice(&chunk),
                Piece::End(trailers) => {
                    let data = data.freeze();
                    return Ok(Buffered::Whole(Whole { data, trailers }));
                }
            }
        }
        self.data = data.freeze();
        Ok(Buffered::Unreadable(self))
    }

    /// Sends it all, no faster than the peer reads. Stops early if the peer resets the call.
    pub(super) async fn send_to(mut self, mut peer: SendStream<Bytes>) -> Result<(), h2::Error> {
        // h2 gives a new stream no room until its headers have left. Not waiting for room for the
        // first chunk lets a small call leave in one write.
        let mut is_first = true;
        loop {
            let piece = poll_fn(|cx| match self.poll_piece(cx) {
                Poll::Pending => peer
                    .poll_reset(cx)
                    .map(|it| Err(it.unwrap_or(Reason::CANCEL))),
                Poll::Ready(piece) => Poll::Ready(piece.or_else(|it| self.ending_after(&it))),
            });
            match piece.await {
                Ok(Piece::Data(chunk)) => {
                    if !std::mem::take(&mut is_first) && !chunk.is_empty() {
                        room_in(&mut peer).await?;
                    }
                    let is_last = self.has_ended();
                    peer.send_data(chunk, is_last)?;
                    if is_last {
                        return Ok(());
                    }
                }
                Ok(Piece::End(Some(trailers))) => return peer.send_trailers(trailers),
                Ok(Piece::End(None)) => return peer.send_data(Bytes::new(), true),
                Err(reason) => {
                    peer.send_reset(reason);
                    return Err(reason.into());
                }
            }
        }
    }

    fn poll_piece(&mut self, cx: &mut Context<'_>) -> Poll<Result<Piece, h2::Error>> {
        if !self.data.is_empty() {
            return Poll::Ready(Ok(Piece::Data(std::mem::take(&mut self.data))));
        }
        let Some((stream, _)) = &mut self.rest else {
            return Poll::Ready(Ok(Piece::End(self.trailers.take())));
        };
        let Some(chunk) = ready!(stream.poll_data(cx)).transpose()? else {
            return stream.poll_trailers(cx).map_ok(Piece::End);
        };
        stream.flow_control().release_capacity(chunk.len())?;
        Poll::Ready(Ok(Piece::Data(chunk)))
    }

    /// How to end the body for its reader, now that its source has failed.
    fn ending_after(&self, error: &h2::Error) -> Result<Piece, Reason> {
        match (Failure::of(error), &self.rest) {
            (Failure::Reset(reason), _) => Err(reason),
            // A reset would reach the caller as INTERNAL, which tells it that nothing happened.
            (lost, Some((_, Source::Driver { .. }))) => {
                let mut trailers = HeaderMap::new();
                grpc::set_status(&mut trailers, Code::Unavailable, &lost.to_string());
                Ok(Piece::End(Some(trailers)))
            }
            _ => Err(Reason::CANCEL),
        }
    }
}

async fn room_in(peer: &mut SendStream<Bytes>) -> Result<(), h2::Error> {
    peer.reserve_capacity(1);
    while peer.capacity() == 0 {
        let granted = poll_fn(|cx| peer.poll_capacity(cx)).await;
        granted.ok_or(Reason::CANCEL)??;
    }
    Ok(())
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
