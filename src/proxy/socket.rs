//! A Unix stream that wakes its task as rarely as it can. Wake-ups are most of a call's cost.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd};
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};

use mio::net::UnixStream;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};

/// For one task, which both reads and writes.
pub struct Socket {
    stream: Arc<UnixStream>,
    /// Includes writing only while there is no room: a socket reports room each time that its peer
    /// reads. tokio's own streams are always registered for both.
    interest: Interest,
    registration: Option<AsyncFd<Arc<UnixStream>>>,
}

/// Tells whether a socket's peer is still there, without keeping the socket open.
pub struct Watch(Weak<UnixStream>);

impl Socket {
    pub fn new(stream: UnixStream) -> Self {
        Self {
            stream: Arc::new(stream),
            interest: Interest::READABLE,
            registration: None,
        }
    }

    pub fn watch(&self) -> Watch {
        Watch(Arc::downgrade(&self.stream))
    }

    fn registration(&mut self) -> io::Result<&AsyncFd<Arc<UnixStream>>> {
        match &mut self.registration {
            Some(registration) => Ok(registration),
            none => Ok(none.insert(register(Arc::clone(&self.stream), self.interest)?)),
        }
    }

    fn set_interest(&mut self, interest: Interest, cx: &mut Context<'_>) {
        if self.interest != interest {
            (self.interest, self.registration) = (interest, None);
            // A waiting read has lost its waker, and must ask again.
            cx.waker().wake_by_ref();
        }
    }
}

/// `owner` must own its descriptor, as a socket does.
#[allow(unsafe_code)]
pub(super) fn register<T: AsRawFd>(owner: T, interest: Interest) -> io::Result<AsyncFd<T>> {
    // SAFETY: epoll needs the descriptor to stay open and the same. The registration holds its
    // owner, which we never replace.
    Ok(unsafe { AsyncFd::register_with_interest(owner, interest) }?)
}

impl Watch {
    /// The kernel knows of a hang-up before the task that reads the socket has woken.
    pub fn is_up(&self) -> bool {
        self.0.upgrade().is_some_and(|stream| {
            // A hang-up is reported without being asked for.
            let mut watched = [PollFd::new(stream.as_fd(), PollFlags::empty())];
            poll(&mut watched, PollTimeout::ZERO) != Ok(1)
        })
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        // A caller's first bytes are usually there before we accept it.
        if self.registration.is_none() {
            match self
                .registration()?
                .get_ref()
                .as_ref()
                .read(buffer.initialize_unfilled())
            {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                read => return Poll::Ready(read.map(|length| buffer.advance(length))),
            }
        }
        let registration = self.registration()?;
        loop {
            let mut readable = ready!(registration.poll_read_ready(cx))?;
            let room = buffer.initialize_unfilled();
            let Ok(read) = readable.try_io(|it| it.get_ref().as_ref().read(room)) else {
                continue;
            };
            let length = read?;
            // A short read has emptied the socket, so asking again would be in vain.
            if (1..room.len()).contains(&length) {
                readable.clear_ready();
            }
            buffer.advance(length);
            return Poll::Ready(Ok(()));
        }
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        loop {
            match self.stream.as_ref().write(bytes) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                written => {
                    self.set_interest(Interest::READABLE, cx);
                    return Poll::Ready(written);
                }
            }
            self.set_interest(Interest::READABLE | Interest::WRITABLE, cx);
            ready!(self.registration()?.poll_write_ready(cx))?.clear_ready();
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.stream.shutdown(Shutdown::Write))
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    fn pair() -> (Socket, Socket) {
        let (ours, theirs) = UnixStream::pair().unwrap();
        (Socket::new(ours), Socket::new(theirs))
    }

    #[tokio::test]
    async fn both_ends_read_on_while_their_writes_fill_the_socket() {
        let exchange = async |socket, seed| {
            let mut sent = vec![0; 4 << 20];
            fastrand::Rng::with_seed(seed).fill(&mut sent);
            let ((mut reader, mut writer), mut received) = (tokio::io::split(socket), Vec::new());
            let write = async {
                writer.write_all(&sent).await?;
                writer.shutdown().await
            };
            tokio::try_join!(biased; reader.read_to_end(&mut received), write).unwrap();
            (sent, received)
        };
        let (ours, theirs) = pair();
        let tasks = [exchange(ours, 1), exchange(theirs, 2)].map(tokio::spawn);
        let ends = futures::future::try_join_all(tasks).await.unwrap();
        assert!(ends[0].0 == ends[1].1 && ends[1].0 == ends[0].1);
    }

    #[tokio::test]
    async fn a_watch_sees_a_hang_up_at_once_and_keeps_no_socket_open() {
        let (ours, mut theirs) = pair();
        let watch = ours.watch();
        theirs.write_all(b"unread").await.unwrap();
        assert!(watch.is_up());
        theirs.stream.shutdown(Shutdown::Both).unwrap();
        assert!(!watch.is_up());
        drop(ours);
        assert_eq!(watch.0.strong_count(), 0);
    }
}
