//! Probes mounted file systems. A probe that hangs holds one thread, and delays no other volume.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::stat::fstat;
use nix::sys::statfs::fstatfs;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;

use super::table::MountTable;
use super::{Context, disks, syscalls};
use crate::runtime::{before, lock, sleep_until};
use crate::safety::{DeadCause, Device, Health, Medium, Mount, MountId, PROBES_APART, SLOW_PROBE};

/// When the probes of a round have taken this long, one of them may hang, so another thread joins in.
const ADD_THREAD_AFTER: Duration = Duration::from_millis(20);

/// How often a long wait for an answer asks whether it should end.
const WAIT_STEP: Duration = Duration::from_millis(50);

/// All binds of one directory of one file system share a probe, except on NFS.
type Key = (Device, Option<PathBuf>, Option<MountId>);

fn key(mount: &Mount) -> Key {
    (
        mount.device,
        mount.root.clone(),
        mount.is_nfs.then_some(mount.id),
    )
}

#[derive(Default)]
struct Reading {
    /// When the probe that has not returned was asked for.
    pending: Option<Instant>,
    last: Option<Health>,
    /// When the first and the last of an unbroken run of failed probes began.
    dead: Option<(Instant, Instant)>,
    /// Where it was mounted, if we took it away for not answering the pending probe.
    abandoned_at: Option<PathBuf>,
}

pub struct Prober {
    context: Arc<Context>,
    readings: Mutex<BTreeMap<Key, Reading>>,
    answered: Notify,
}

impl Prober {
    pub fn new(context: &Arc<Context>) -> Arc<Self> {
        Arc::new(Self {
            context: Arc::clone(context),
            readings: Mutex::default(),
            answered: Notify::new(),
        })
    }

    /// Probes now. If the mount seems dead, probes it again after a pause to make sure.
    pub async fn check(self: &Arc<Self>, mount: &Mount) -> Health {
        loop {
            if self.claim(mount) {
                let (this, mount) = (Arc::clone(self), mount.clone());
                spawn_blocking(move || this.probe(&mount));
            }
            self.wait_for_pending(mount).await;
            let health = self.health(mount).unwrap_or(Health::Slow);
            match self.read(mount, |it| it.dead) {
                Some((first, last))
                    if matches!(health, Health::Dead(_)) && last < first + PROBES_APART =>
                {
                    sleep_until(first + PROBES_APART).await;
                }
                _ => return health,
            }
        }
    }

    /// As [`Self::check`], but waits on until the mount answers or counts as hung. An answer that
    /// comes late is healthy here, and `Slow` means that `should_stop` ended the wait.
    pub async fn check_until_hung(
        self: &Arc<Self>,
        mount: &Mount,
        should_stop: impl Fn() -> bool,
    ) -> Health {
        let health = self.check(mount).await;
        if !matches!(health, Health::Slow | Health::Hung) {
            return health;
        }
        let asked = self.read(mount, |it| it.pending);
        while asked.is_some() && self.read(mount, |it| it.pending) == asked {
            if self.health(mount) == Some(Health::Hung) {
                return Health::Hung;
            } else if should_stop() {
                return Health::Slow;
            }
            tokio::time::sleep(WAIT_STEP).await;
        }
        match self.read(mount, |it| it.last) {
            Some(Health::Slow) => Health::Healthy,
            last => last.unwrap_or(Health::Slow),
        }
    }

    /// Remembers the mount's path for as long as its probe is stuck.
    pub fn abandon(&self, mount: &Mount) {
        self.read(mount, |it| {
            it.abandoned_at = it.pending.map(|_| mount.path.clone());
        });
    }

    pub fn has_abandoned(&self, path: &Path) -> bool {
        let is_at_path = |it: &Reading| it.abandoned_at.as_deref() == Some(path);
        lock(&self.readings).values().any(is_at_path)
    }

    /// Probes many mounts one after another on one thread, which costs far less than waking one for each.
    pub async fn probe_all(self: &Arc<Self>, mounts: impl Iterator<Item = &Mount>) {
        let queue: VecDeque<_> = mounts.filter(|it| self.claim(it)).cloned().collect();
        let queue = Arc::new(Mutex::new(queue));
        while !lock(&queue).is_empty() {
            let (this, queue) = (Arc::clone(self), Arc::clone(&queue));
            let worker = spawn_blocking(move || {
                let next = || lock(&queue).pop_front();
                while let Some(mount) = next() {
                    this.probe(&mount);
                }
            });
            before(Some(Instant::now() + ADD_THREAD_AFTER), worker).await;
        }
    }

    /// The result of the last probe. `Dead` here is unconfirmed: act only on [`Self::check`].
    pub fn health(&self, mount: &Mount) -> Option<Health> {
        self.read(mount, |it| match it.pending.map(|since| since.elapsed()) {
            Some(waited) if waited >= self.context.hung_after => Some(Health::Hung),
            Some(waited) if waited >= SLOW_PROBE => Some(Health::Slow),
            _ => it.last,
        })
    }

    /// The kernel reuses device numbers, so a new mount could inherit the reading of an old one.
    pub fn forget_unmounted(&self, table: &MountTable) {
        let mounted: BTreeSet<_> = table.all().map(key).collect();
        lock(&self.readings).retain(|key, it| it.pending.is_some() || mounted.contains(key));
    }

    fn read<T>(&self, mount: &Mount, get: impl FnOnce(&mut Reading) -> T) -> T {
        get(lock(&self.readings).entry(key(mount)).or_default())
    }

    /// Whether the caller must run the probe, since none is under way.
    fn claim(&self, mount: &Mount) -> bool {
        self.read(mount, |it| {
            let is_free = it.pending.is_none();
            it.pending.get_or_insert_with(Instant::now);
            is_free
        })
    }

    /// Waits for the probe that is under way, if any, until it counts as slow.
    pub async fn wait_for_pending(&self, mount: &Mount) {
        loop {
            let answered = self.answered.notified();
            let Some(since) = self.read(mount, |it| it.pending) else {
                return;
            };
            if before(Some(since + SLOW_PROBE), answered).await.is_none() {
                return;
            }
        }
    }

    /// Whether ext4 refuses writes, after errors, to a disk that was mounted for writing. We have to
    /// ask it, since many kernels log "Remounting filesystem read-only" and go on showing `rw`.
    fn has_stopped_writing(&self, mount: &Mount) -> bool {
        let refuses = |table: Arc<MountTable>| {
            // A bind can be writable on a file system that was staged read-only, and the other way round.
            let is_staging = |it: &&Mount| {
                it.path
                    .ancestors()
                    .take(2)
                    .any(|it| self.context.kubelet.is_staging(it))
            };
            let staged = table
                .all()
                .filter(|it| it.device == mount.device)
                .find(is_staging);
            let writable = staged
                .or(table.top(&mount.path))
                .filter(|it| !it.restrictions.read_only);
            let handle = writable.and_then(|it| syscalls::open(&it.path).ok());
            handle.is_some_and(|it| syscalls::remove_attribute(&it) == Err(Errno::EROFS))
        };
        mount.medium == Medium::Local
            && disks::has_ext4_errors(mount.device)
            && self.context.mounts.read().is_ok_and(refuses)
    }

    fn probe(&self, mount: &Mount) {
        let began = Instant::now();
        let health = match ask(mount) {
            Health::Healthy if self.has_stopped_writing(mount) => Health::Dead(DeadCause::ReadOnly),
            Health::Healthy if began.elapsed() >= SLOW_PROBE => Health::Slow,
            health => health,
        };
        self.read(mount, |it| {
            let first = it.dead.map_or(began, |(first, _)| first);
            it.dead = matches!(health, Health::Dead(_)).then_some((first, began));
            (it.pending, it.last, it.abandoned_at) = (None, Some(health), None);
        });
        self.answered.notify_waiters();
    }
}

fn ask(mount: &Mount) -> Health {
    if disks::is_gone(mount.device) {
        return Health::Dead(DeadCause::DeviceGone);
    }
    let answer = syscalls::open(&mount.path).and_then(|handle| match mount.medium {
        Medium::Remote => {
            // A probe keeps its mount busy, which fails the driver's unmount, and any probe may be
            // the one that hangs. So each goes through a bind of its own. A disk's must not, since
            // that would keep the file system mounted after the driver has said that it is not.
            let handle = syscalls::detached_bind(&handle).unwrap_or(handle);
            // No client answers statfs from a cache. If only the client's own user may ask it, the
            // kernel answers in its place with a name length of 0, and fstat then gives the denial.
            match fstatfs(&handle)?.maximum_name_length() {
                0 => fstat(&handle).map(drop),
                _ => Ok(()),
            }
        }
        // Once the file system has shut down, XFS fails the fstat and ext4 fails the attribute.
        Medium::Local => fstat(&handle).and_then(|_| syscalls::read_attribute(&handle)),
    });
    match answer {
        Err(Errno::ENOTCONN | Errno::ECONNABORTED) => Health::Dead(DeadCause::Disconnected),
        Err(Errno::ESTALE) => Health::Dead(DeadCause::Stale),
        Err(Errno::EIO) => Health::Dead(DeadCause::InputOutput),
        Err(Errno::ENODEV) => Health::Dead(DeadCause::DeviceGone),
        Err(Errno::EACCES | Errno::EPERM) => Health::Forbidden,
        // The SMB client, and NFS with `softerr`, fail each call while they try to reconnect.
        Err(Errno::EHOSTDOWN | Errno::EHOSTUNREACH | Errno::ETIMEDOUT | Errno::EAGAIN) => {
            Health::Hung
        }
        // Any other error does not prove that the mount is dead.
        Ok(()) | Err(_) => Health::Healthy,
    }
}
