//! Lets in the clients that send a socket's path as `:authority`.
//!
//! Go's gRPC accepts any authority, but h2 resets the call before a service sees it. So the bytes
//! are mended on their way up from the socket: `/csi/a.sock` becomes `-csi-a.sock`.

mod frames;
mod hpack;
#[cfg(test)]
mod tests;

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

pub use frames::AuthorityRewriter;

const KEPT_ROOM: usize = 128 << 10;

/// A caller's connection. What we write is untouched.
pub struct Rewritten<S> {
    socket: S,
    rewriter: AuthorityRewriter,
    /// Mended, and not yet read.
    ready: BytesMut,
}

impl<S> Rewritten<S> {
    pub fn new(socket: S) -> Self {
        Self {
            socket,
            rewriter: AuthorityRewriter::default(),
            ready: BytesMut::new(),
        }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Rewritten<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (this, start) = (self.get_mut(), buffer.filled().len());
        while this.ready.is_empty() {
            ready!(Pin::new(&mut this.socket).poll_read(cx, buffer))?;
            match &buffer.filled()[start..] {
                [] => return Poll::Ready(Ok(())),
                bytes => this.rewriter.feed(bytes, &mut this.ready),
            }
            buffer.set_filled(start);
        }
        let length = this.ready.len().min(buffer.remaining());
        buffer.put_slice(&this.ready[..length]);
        this.ready.advance(length);
        // Lets go of the room that a large header block took.
        if this.ready.is_empty() && this.ready.try_reclaim(KEPT_ROOM) {
            this.ready = BytesMut::new();
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Rewritten<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
