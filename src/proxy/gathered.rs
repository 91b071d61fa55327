//! Gathers frames into as few writes as it can, since each write wakes the peer.
//!
//! Go's gRPC pings with every message. As TCP does with an acknowledgement, we let such
//! housekeeping wait a moment for a call's frame that it can leave with.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep};

use super::frame::{PREFACE, are_housekeeping};

const LARGEST_WRITE: usize = 16 << 10;
const HOUSEKEEPING_WAITS: Duration = Duration::from_millis(1);

pub struct Gathered<S> {
    socket: S,
    unsent: BytesMut,
    greeting: Greeting,
    wait: Option<Pin<Box<Sleep>>>,
}

/// A server's first frame, its settings.
#[derive(PartialEq)]
enum Greeting {
    /// A client speaks first, and our answer to its settings can leave with ours.
    Early,
    /// The caller has sent no call, and Go's will not before it has our settings.
    Awaited,
    Over,
}

impl<S: AsyncWrite + Unpin> Gathered<S> {
    pub fn to_caller(socket: S) -> Self {
        Self {
            greeting: Greeting::Early,
            ..Self::to_driver(socket)
        }
    }

    pub fn to_driver(socket: S) -> Self {
        Self {
            socket,
            unsent: BytesMut::new(),
            greeting: Greeting::Over,
            wait: None,
        }
    }

    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.unsent.is_empty() {
            let written = ready!(Pin::new(&mut self.socket).poll_write(cx, &self.unsent))?;
            self.unsent.advance(written);
        }
        (self.greeting, self.wait) = (Greeting::Over, None);
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Gathered<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let start = buffer.filled().len();
        ready!(Pin::new(&mut self.socket).poll_read(cx, buffer))?;
        if self.greeting == Greeting::Early {
            let frames = buffer.filled().get(start + PREFACE..).unwrap_or_default();
            self.greeting = match are_housekeeping(frames) {
                true => Greeting::Awaited,
                false => Greeting::Over,
            };
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Gathered<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if self.unsent.len() + bytes.len() > LARGEST_WRITE {
            ready!(self.poll_send(cx))?;
            return Pin::new(&mut self.socket).poll_write(cx, bytes);
        }
        self.unsent.extend_from_slice(bytes);
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        // h2 reads nothing before its first flush ends, and flushes again once it has read.
        if self.unsent.is_empty() || self.greeting == Greeting::Early {
            return Poll::Ready(Ok(()));
        }
        if self.greeting == Greeting::Over && are_housekeeping(&self.unsent) {
            let wait = (self.wait).get_or_insert_with(|| Box::pin(sleep(HOUSEKEEPING_WAITS)));
            ready!(wait.as_mut().poll(cx));
        }
        self.poll_send(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_send(cx))?;
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};

    use super::*;
    use crate::proxy::properties::PREFACE;

    const SETTINGS: &[u8] = b"\0\0\0\x04\0\0\0\0\0";
    const PONG: &[u8] = b"\0\0\x08\x06\x01\0\0\0\0whatever";
    const DATA: &[u8] = b"\0\0\x02\0\0\0\0\0\x01hi";

    /// What the peer has at once, after we write and flush.
    fn sent_at_once(
        ours: &mut Gathered<DuplexStream>,
        peer: &mut DuplexStream,
        bytes: &[u8],
    ) -> Vec<u8> {
        let mut received = Vec::new();
        ours.write_all(bytes).now_or_never().unwrap().unwrap();
        ours.flush().now_or_never();
        peer.read_to_end(&mut received).now_or_never();
        received
    }

    #[tokio::test(start_paused = true)]
    async fn housekeeping_leaves_with_a_calls_frame_or_else_alone() {
        let (ours, mut peer) = duplex(1024);
        let mut ours = Gathered::to_driver(ours);
        assert_eq!(sent_at_once(&mut ours, &mut peer, PREFACE), PREFACE);
        assert_eq!(sent_at_once(&mut ours, &mut peer, PONG), b"");
        assert_eq!(
            sent_at_once(&mut ours, &mut peer, DATA),
            [PONG, DATA].concat()
        );

        assert_eq!(sent_at_once(&mut ours, &mut peer, PONG), b"");
        tokio::time::advance(HOUSEKEEPING_WAITS * 2).await;
        assert_eq!(sent_at_once(&mut ours, &mut peer, b""), PONG);
    }

    #[tokio::test(start_paused = true)]
    async fn our_settings_leave_at_once_unless_the_caller_has_called_without_them() {
        for (opening, expected) in [
            (&PREFACE[..3], SETTINGS),
            (PREFACE, SETTINGS),
            (&[PREFACE, DATA].concat(), b""),
        ] {
            let (ours, mut peer) = duplex(1024);
            let mut ours = Gathered::to_caller(ours);
            assert_eq!(sent_at_once(&mut ours, &mut peer, SETTINGS), b"");
            peer.write_all(opening).await.unwrap();
            assert_eq!(ours.read(&mut [0; 100]).await.unwrap(), opening.len());
            assert_eq!(sent_at_once(&mut ours, &mut peer, b""), expected);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn writes_of_every_size_arrive_in_order_through_a_full_socket() {
        let ((writer, mut reader), mut rng) = (duplex(5000), fastrand::Rng::with_seed(1));
        let (mut writer, mut sent) = (Gathered::to_driver(writer), vec![0; 4 << 20]);
        rng.fill(&mut sent);
        let write = async {
            let mut rest = &sent[..];
            while !rest.is_empty() {
                let most = 1 << rng.u32(..18);
                let piece = rest.split_off(..rng.usize(..=most).min(rest.len()));
                writer.write_all(piece.unwrap()).await.unwrap();
                if rng.u8(..4) == 0 {
                    writer.flush().await.unwrap();
                }
            }
            writer.shutdown().await.unwrap();
        };
        let mut received = Vec::new();
        let ((), read) = tokio::join!(write, reader.read_to_end(&mut received));
        assert_eq!(read.unwrap(), sent.len());
        assert!(received == sent);
    }
}
