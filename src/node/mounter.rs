//! Changes to the mount table. Each needs a permit, and holds only for the mount that was judged.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::errno::Errno;

use super::syscalls;
use super::table::MountInfo;
use crate::runtime::{Runtime, before};
use crate::safety::{
    AddLayer, Mount, Now, Permit, Rebind, RepairError, RepairResult, Restage, Restrictions, Unmount,
};

#[derive(Debug, thiserror::Error)]
enum MountError {
    #[error("the mounts changed meanwhile")]
    Changed,
    #[error("it took too long")]
    Late,
    #[error("the directory is not in the volume")]
    NotInVolume,
    #[error("the directory to mount on has been unlinked")]
    StaleFloor,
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

/// What a layer is bound from: a directory of a working mount.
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

impl Layer {
    /// The directory, relative to the source's mount point.
    fn inner(&self) -> Option<&Path> {
        self.root.strip_prefix(self.source.root.as_ref()?).ok()
    }
}

impl Mounter {
    pub async fn unmount(&self, permit: Permit<Unmount>) -> RepairResult<()> {
        self.act("unmount", permit, |this, action, expires| {
            this.check(&action.0.path, Some(&action.0), expires)?;
            Ok(syscalls::unmount(&action.0.path, action.is_lazy())?)
        })
        .await
    }

    pub async fn add_layer(&self, permit: Permit<AddLayer>, layer: Layer) -> RepairResult<()> {
        let add = move |this: &Self, AddLayer { path, floor }: &AddLayer, expires| {
            let inner = layer.inner().ok_or(MountError::NotInVolume)?;
            let mut handle = syscalls::open(&layer.source.path)?;
            // Had the source been unmounted by now, the handle would be of the host's directory below it.
            this.check(&layer.source.path, Some(&layer.source), expires)?;
            if inner != Path::new("") {
                handle = syscalls::open_within(&handle, inner).map_err(|errno| match errno {
                    Errno::ENOENT | Errno::ENOTDIR | Errno::ELOOP => MountError::NotInVolume,
                    other => other.into(),
                })?;
            }
            let bind = syscalls::private_bind(&handle, layer.restrictions)?;
            this.check(path, floor.as_ref(), expires)?;
            syscalls::attach(bind, path).map_err(|errno| match errno {
                Errno::ENOENT if floor.is_some() => MountError::StaleFloor,
                other => other.into(),
            })
        };
        self.act("lay a fresh mount", permit, add).await
    }

    pub async fn rebind(&self, permit: Permit<Rebind>) -> RepairResult<()> {
        self.act("regroup", permit, |this, Rebind(mount), expires| {
            // It must be private: a slave would still get the layers of the pods in the old group.
            let bind = syscalls::private_bind(&syscalls::open(&mount.path)?, mount.restrictions)?;
            this.check(&mount.path, Some(mount), expires)?;
            syscalls::unmount(&mount.path, false)?;
            Ok(syscalls::attach(bind, &mount.path)?)
        })
        .await
    }

    /// The driver makes this mount, so all that we can do is to check the permit just before we ask it.
    pub fn may_restage(
        &self,
        permit: Permit<Restage>,
        path: &Path,
        top: Option<&Mount>,
    ) -> RepairResult<()> {
        self.check(path, top, permit.expires())
            .map_err(|error| RepairError::cannot("stage it again", error))
    }

    /// Runs `action` on a thread of its own, since any call that reaches a file system can hang.
    async fn act<A: Send + 'static>(
        &self,
        what: &str,
        permit: Permit<A>,
        action: impl FnOnce(&Self, &A, Now) -> Result<(), MountError> + Send + 'static,
    ) -> RepairResult<()> {
        let (this, expires) = (self.clone(), permit.expires());
        let work = tokio::task::spawn_blocking(move || action(&this, permit.action(), expires));
        let error = match before(Some(expires.instant), work).await {
            Some(Ok(Ok(()))) => return Ok(()),
            Some(Ok(Err(MountError::NotInVolume))) => return Err(RepairError::LostDirectory),
            Some(Ok(Err(MountError::StaleFloor))) => return Err(RepairError::StaleFloor),
            Some(Ok(Err(error))) => error,
            Some(Err(panic)) => io::Error::from(panic).into(),
            None => MountError::Late,
        };
        Err(RepairError::cannot(what, error))
    }

    /// Fails if the permit has expired, or if the top mount at `path` is no longer `top`.
    fn check(&self, path: &Path, top: Option<&Mount>, expires: Now) -> Result<(), MountError> {
        if self.runtime.now().reached(expires) {
            return Err(MountError::Late);
        }
        let unchanged = self.mounts.read()?.top(path) == top;
        unchanged.then_some(()).ok_or(MountError::Changed)
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;
    use crate::safety::limits::PERMIT_LIFE;
    use crate::safety::{Medium, PathState, Policy, Recorded, RepairStep, decide_staging};

    /// `path` was seen bare just now, and the mounter's clock shows `now`.
    fn may_restage(path: &str, now: Timestamp) -> Result<(), RepairError> {
        let state = PathState {
            path: path.into(),
            stack: Vec::new(),
            health: None,
            has_stuck_probe: false,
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
        mounter.may_restage(permit, &state.path, None)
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
