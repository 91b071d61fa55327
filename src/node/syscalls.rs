//! System calls on kubelet's paths. None of them follows a symlink, which a pod could have planted.

use std::ffi::OsStr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag, openat2};
use nix::libc;
use nix::mount::{MntFlags, umount2};
use nix::sys::stat::{Mode, mkdirat};
use nix::unistd::{UnlinkatFlags, unlinkat};
use rustix::mount::{MoveMountFlags, OpenTreeFlags, move_mount, open_tree};

use crate::safety::Restrictions;

/// An extended attribute that no file has.
const NO_ATTRIBUTE: &str = "user.csi-unstick";

/// A handle on `path` that asks nothing of the file system mounted there, and so cannot hang.
pub fn open(path: &Path) -> nix::Result<OwnedFd> {
    openat2(AT_FDCWD, path, path_only(ResolveFlag::empty()))
}

/// The pod may have written what is in a volume, so this never leaves the mount at `directory`.
pub fn open_within(directory: impl AsFd, inner: &Path) -> nix::Result<OwnedFd> {
    let within = ResolveFlag::RESOLVE_BENEATH | ResolveFlag::RESOLVE_NO_XDEV;
    openat2(directory, inner, path_only(within))
}

fn path_only(resolve: ResolveFlag) -> OpenHow {
    OpenHow::new()
        .flags(OFlag::O_PATH | OFlag::O_CLOEXEC)
        .resolve(resolve | ResolveFlag::RESOLVE_NO_SYMLINKS)
}

/// A handle on the parent of `path`, and the last name.
fn open_parent(path: &Path) -> nix::Result<(OwnedFd, &OsStr)> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::EINVAL)?;
    Ok((open(parent)?, name))
}

/// A path for calls that take no handle. It is good for as long as the handle is open.
fn path_of(handle: &OwnedFd) -> PathBuf {
    format!("/proc/self/fd/{}", handle.as_raw_fd()).into()
}

fn to_nix(errno: rustix::io::Errno) -> Errno {
    Errno::from_raw(errno.raw_os_error())
}

/// Makes it, if it is not there, with the mode that kubelet gives a staging directory.
pub fn make_directory(path: &Path) -> nix::Result<()> {
    let (parent, name) = open_parent(path)?;
    match mkdirat(parent, name, Mode::from_bits_truncate(0o750)) {
        Err(Errno::EEXIST) => Ok(()),
        result => result,
    }
}

/// Fails if the directory has anything in it or mounted on it.
pub fn remove_directory(path: &Path) -> nix::Result<()> {
    let (parent, name) = open_parent(path)?;
    match unlinkat(parent, name, UnlinkatFlags::RemoveDir) {
        Err(Errno::ENOENT) => Ok(()),
        result => result,
    }
}

pub fn unmount(path: &Path, is_lazy: bool) -> nix::Result<()> {
    let (parent, name) = open_parent(path)?;
    let mut flags = MntFlags::UMOUNT_NOFOLLOW;
    flags.set(MntFlags::MNT_DETACH, is_lazy);
    umount2(&path_of(&parent).join(name), flags)
}

/// Asks for an extended attribute, which a file system that has shut down answers with EIO.
pub fn read_attribute(handle: &OwnedFd) -> nix::Result<()> {
    let size = rustix::fs::getxattr_query(path_of(handle), NO_ATTRIBUTE);
    size.map(drop).map_err(to_nix)
}

/// A write that changes nothing. A file system that takes writes answers ENODATA.
pub fn remove_attribute(handle: &OwnedFd) -> nix::Result<()> {
    rustix::fs::removexattr(path_of(handle), NO_ATTRIBUTE).map_err(to_nix)
}

/// A bind mount of `source` that is not attached anywhere, and goes away when it is dropped.
pub fn detached_bind(source: &OwnedFd) -> nix::Result<OwnedFd> {
    let clone = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    open_tree(source, "", clone | OpenTreeFlags::AT_EMPTY_PATH).map_err(to_nix)
}

/// A detached bind that has `restrictions` before anyone sees it, and is not in its source's peer group.
pub fn private_bind(source: &OwnedFd, restrictions: Restrictions) -> nix::Result<OwnedFd> {
    let bind = detached_bind(source)?;
    let wanted = [
        (restrictions.read_only, libc::MOUNT_ATTR_RDONLY),
        (restrictions.no_suid, libc::MOUNT_ATTR_NOSUID),
        (restrictions.no_dev, libc::MOUNT_ATTR_NODEV),
        (restrictions.no_exec, libc::MOUNT_ATTR_NOEXEC),
    ];
    let attributes = libc::mount_attr {
        attr_set: wanted.iter().filter(|it| it.0).map(|it| it.1).sum(),
        attr_clr: 0,
        propagation: libc::MS_PRIVATE,
        userns_fd: 0,
    };
    #[allow(unsafe_code, reason = "neither nix nor rustix has mount_setattr")]
    // SAFETY: the descriptor is open, the string is static, and the kernel only reads
    // `attributes`, whose size it is given.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            bind.as_raw_fd(),
            c"".as_ptr(),
            libc::AT_EMPTY_PATH,
            &raw const attributes,
            size_of_val(&attributes),
        )
    };
    Errno::result(result).map(|_| bind)
}

/// Puts a detached bind on top of whatever is at `path`.
pub fn attach(bind: OwnedFd, path: &Path) -> nix::Result<()> {
    let (parent, name) = open_parent(path)?;
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH;
    move_mount(bind, "", parent, name, flags).map_err(to_nix)
}
