//! Our socket file: taken over when stale, never when in use, and removed when we leave.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::{fs, io};

use mio::net::{UnixListener, UnixStream};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::Address;
use super::socket::{Socket, register};

#[derive(Debug, thiserror::Error)]
pub enum ListenError {
    #[error("cannot listen on {0}: the socket is in use by another process")]
    InUse(Address),
    #[error("cannot listen on {0}: it exists and is not a socket")]
    NotASocket(Address),
    #[error("cannot listen on {0}: {1}")]
    Io(Address, io::Error),
}

pub struct Listener {
    socket: AsyncFd<UnixListener>,
    address: Address,
    inode: u64,
}

impl Listener {
    pub fn bind(address: Address) -> Result<Self, ListenError> {
        let failed = |error| ListenError::Io(address.clone(), error);
        let path = address.path();
        if let Ok(existing) = fs::symlink_metadata(path) {
            if !existing.file_type().is_socket() {
                return Err(ListenError::NotASocket(address));
            }
            match UnixStream::connect(path).map_err(|error| (error.kind(), error)) {
                // WouldBlock is a listener whose backlog is full.
                Ok(_) | Err((io::ErrorKind::WouldBlock, _)) => {
                    return Err(ListenError::InUse(address));
                }
                Err((io::ErrorKind::ConnectionRefused, _)) => {
                    fs::remove_file(path).map_err(failed)?
                }
                Err((_, error)) => return Err(failed(error)),
            }
        }
        let socket = UnixListener::bind(path).map_err(failed)?;
        let socket = register(socket, Interest::READABLE).map_err(failed)?;
        let inode = fs::symlink_metadata(path).map_err(failed)?.ino();
        Ok(Self {
            socket,
            address,
            inode,
        })
    }

    pub(super) async fn accept(&self) -> io::Result<Socket> {
        let accepted = self
            .socket
            .async_io(Interest::READABLE, UnixListener::accept);
        Ok(Socket::new(accepted.await?.0))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // A successor may have put its own socket there.
        let path = self.address.path();
        if fs::symlink_metadata(path).is_ok_and(|it| it.ino() == self.inode) {
            let _ = fs::remove_file(path);
        }
    }
}
