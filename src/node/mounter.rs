//! Changes to the mount table. Each needs a permit, and holds only for the mount that was judged.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::errno::Errno;
use nix::mount::{MntFlags, umount2};
use nix::sys::stat::{Mode, mkdirat};
use nix::unistd::{UnlinkatFlags, unlinkat};

use super::syscalls::{self, Bind};
use super::table::MountInfo;
use crate::runtime::{Runtime, before};
use crate::safety::{
    AddLayer, Medium, Mount, Now, Permit, Rebind, RepairError, Restage, Restrictions, Unmount,
};

#[derive(Debug, thiserror::Error)]
enum MountError {
    #[error("the mounts changed meanwhile")]
    Changed,
    #[error("it took too long")]
    Late,
    #[error("the directory is not in the volume")]
    NotInVolume,
    #[error("this needs Linux 5.12 or later")]
    OldKernel,
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<Errno> for MountError {
    fn from(errno: Errno) -> Self {
        match errno {
            Errno::ENOSYS => Self::OldKernel,
            other => Self::Io(other.into()),
        }
    }
}

/// A directory of a sound mount, to be shown at a pod's path.
pub struct Layer {
    pub source: Mount,
    /// As a path in the file system, like [`Mount::root`].
    pub root: PathBuf,
    pub restrictions: Restrictions,
}

#[derive(Clone)]
pub struct Mounter {
    pub mounts: Arc<MountInfo>,
    pub runtime: Runtime,
}

impl Mounter {
    pub async fn unmount(&self, permit: Permit<Unmount>) -> Result<(), RepairError> {
        self.act("unmount", permit, |this, Unmount(mount), expires| {
            // Files that are open on a dead client would keep its mount busy for ever. A disk's
            // must really be gone, because kubelet takes that as leave to detach it.
            let manner = match mount.medium {
                Medium::Remote => MntFlags::MNT_DETACH,
                Medium::Local => MntFlags::empty(),
            };
            this.check(&mount.path, Some(mount), expires)?;
            unmount(&mount.path, manner)
        })
        .await
    }

    pub async fn add_layer(
        &self,
        permit: Permit<AddLayer>,
        layer: Layer,
    ) -> Result<(), RepairError> {
        self.act(
            "lay a fresh mount",
            permit,
            move |this, add_layer, expires| {
                let Layer { source, root, .. } = &layer;
                let inner = source
                    .root
                    .as_ref()
                    .and_then(|it| root.strip_prefix(it).ok());
                let inner = inner.ok_or(MountError::NotInVolume)?;
                let mut handle = syscalls::open(&source.path)?;
                // Had the source gone by now, we would be holding the bare directory beneath it.
                this.check(&source.path, Some(source), expires)?;
                if inner != Path::new("") {
                    handle =
                        syscalls::open_within(&handle, inner).map_err(|errno| match errno {
                            Errno::ENOENT | Errno::ENOTDIR | Errno::ELOOP => {
                                MountError::NotInVolume
                            }
                            other => other.into(),
                        })?;
                }
                let bind = Bind::of(&handle)?.restrict(layer.restrictions)?;
                this.check(&add_layer.path, add_layer.floor.as_ref(), expires)?;
                Ok(bind.attach(&add_layer.path)?)
            },
        )
        .await
    }

    pub async fn rebind(&self, permit: Permit<Rebind>) -> Result<(), RepairError> {
        self.act("regroup", permit, |this, Rebind(mount), expires| {
            let bind = Bind::of(&syscalls::open(&mount.path)?)?;
            // Even a slave would get the layers of a pod that is still in the source's group.
            let bind = bind.restrict(mount.restrictions)?;
            this.check(&mount.path, Some(mount), expires)?;
            unmount(&mount.path, MntFlags::empty())?;
            Ok(bind.attach(&mount.path)?)
        })
        .await
    }

    /// The driver makes this mount, so all that we can do is to look last before we ask it.
    pub fn may_restage(&self, permit: Permit<Restage>, path: &Path) -> Result<(), RepairError> {
        self.check(path, None, permit.expires())
            .map_err(|error| RepairError::Failed(format!("cannot stage it again: {error}")))
    }

    /// On a thread, since any call that reaches a file system can hang.
    async fn act<A: Send + 'static>(
        &self,
        what: &str,
        permit: Permit<A>,
        action: impl FnOnce(&Self, &A, Now) -> Result<(), MountError> + Send + 'static,
    ) -> Result<(), RepairError> {
        let (this, expires) = (self.clone(), permit.expires());
        let work = tokio::task::spawn_blocking(move || action(&this, permit.action(), expires));
        let error = match before(Some(expires.instant), work).await {
            Some(Ok(Ok(()))) => return Ok(()),
            Some(Ok(Err(MountError::NotInVolume))) => return Err(RepairError::LostDirectory),
            Some(Ok(Err(error))) => error,
            Some(Err(panic)) => io::Error::from(panic).into(),
            None => MountError::Late,
        };
        Err(RepairError::Failed(format!("cannot {what}: {error}")))
    }

    fn check(&self, path: &Path, top: Option<&Mount>, expires: Now) -> Result<(), MountError> {
        if self.runtime.now().reached(expires) {
            return Err(MountError::Late);
        }
        let unchanged = self.mounts.table()?.top(path) == top;
        unchanged.then_some(()).ok_or(MountError::Changed)
    }
}

fn unmount(path: &Path, manner: MntFlags) -> Result<(), MountError> {
    let (parent, name) = syscalls::open_parent(path)?;
    let path = syscalls::path_of(&parent).join(name);
    Ok(umount2(&path, manner | MntFlags::UMOUNT_NOFOLLOW)?)
}

/// With the mode that kubelet gives a staging directory.
pub fn make_directory(path: &Path) -> nix::Result<()> {
    let (parent, name) = syscalls::open_parent(path)?;
    match mkdirat(parent, name, Mode::from_bits_truncate(0o750)) {
        Err(Errno::EEXIST) => Ok(()),
        result => result,
    }
}

/// Fails if it has anything in it or on it.
pub fn remove_directory(path: &Path) -> nix::Result<()> {
    let (parent, name) = syscalls::open_parent(path)?;
    match unlinkat(parent, name, UnlinkatFlags::RemoveDir) {
        Err(Errno::ENOENT) => Ok(()),
        result => result,
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;
    use crate::safety::limits::PERMIT_LIFE;
    use crate::safety::{PathState, Policy, Recorded, RepairStep, decide_staging};

    /// `path` was seen bare just now, and the mounter's clock shows `now`.
    fn may_restage(path: &str, now: Timestamp) -> Result<(), RepairError> {
        let state = PathState {
            path: path.into(),
            stack: Vec::new(),
            health: None,
            read_at: Runtime::with_wall_clock(|| Timestamp::UNIX_EPOCH).now(),
        };
        let recorded = Recorded {
            medium: Medium::Remote,
            replayable: true,
        };
        let Ok(RepairStep::Mount(permit)) =
            decide_staging(&state, Some(recorded), &Policy::default())
        else {
            panic!("a missing mount is made again");
        };
        let mounter = Mounter {
            mounts: Arc::new(MountInfo::open().unwrap()),
            runtime: Runtime::with_wall_clock(move || now),
        };
        mounter.may_restage(permit, &state.path)
    }

    #[test]
    fn a_volume_is_staged_again_only_in_time_and_on_a_path_that_is_still_bare() {
        let then = Timestamp::UNIX_EPOCH;
        let refused = |why| Err(RepairError::Failed(format!("cannot stage it again: {why}")));
        assert_eq!(may_restage("/bare", then), Ok(()));
        assert_eq!(
            may_restage("/bare", then + PERMIT_LIFE),
            refused(MountError::Late)
        );
        assert_eq!(may_restage("/proc", then), refused(MountError::Changed));
    }
}
