//! Accepts the clients that send a socket's path as `:authority`.
//!
//! Go's gRPC accepts any authority, but h2, which hyper is built on, resets such a call before a
//! service sees it. So we rewrite the bytes before h2 reads them: `/csi/a.sock` becomes
//! `-csi-a.sock`.

mod frames;
mod hpack;
#[cfg(test)]
mod tests;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::UnixStream;
use tokio_util::codec::FramedRead;
use tokio_util::io::StreamReader;

pub use frames::AuthorityRewriter;

/// Wraps a caller's connection. What we read from it is rewritten, and what we write is untouched.
pub fn rewriting(socket: UnixStream) -> impl AsyncRead + AsyncWrite {
    let (reader, writer) = socket.into_split();
    let rewritten = FramedRead::new(reader, AuthorityRewriter::default());
    tokio::io::join(StreamReader::new(rewritten), writer)
}
