//! Our socket file. We replace a stale one, refuse one that is in use, and remove ours at exit.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::time::Duration;
use std::{fs, io};

use tokio::net::{UnixListener, UnixStream};

use super::address::Address;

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
    socket: UnixListener,
    address: Address,
    inode: u64,
}

impl Listener {
    pub async fn bind(address: Address) -> Result<Self, ListenError> {
        let failed = |error| ListenError::Io(address.clone(), error);
        let path = address.path();
        if let Ok(existing) = fs::symlink_metadata(path) {
            if !existing.file_type().is_socket() {
                return Err(ListenError::NotASocket(address));
            }
            match UnixStream::connect(path).await {
                Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                    fs::remove_file(path).map_err(failed)?;
                }
                // WouldBlock means that someone is listening, and that their backlog is full.
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => {
                    return Err(failed(error));
                }
                _ => return Err(ListenError::InUse(address)),
            }
        }
        let socket = UnixListener::bind(path).map_err(failed)?;
        let inode = fs::symlink_metadata(path).map_err(failed)?.ino();
        Ok(Self {
            socket,
            address,
            inode,
        })
    }

    pub(super) async fn accept(&self) -> UnixStream {
        loop {
            match self.socket.accept().await {
                Ok((socket, _)) => return socket,
                Err(error) => tracing::warn!(%error, "cannot accept a connection"),
            }
            // Most often we have run out of file descriptors, and some will soon be closed.
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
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
