//! What the driver does to the mount table. It has the habits of real drivers, the bad ones too.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    fs::{self, File},
    io::ErrorKind,
    path::Path,
    process::Command,
    sync::{Mutex, MutexGuard},
    thread,
};

use anyhow::{Context, ensure};
use nix::mount::{MsFlags, umount};

use super::{Call, DriverSpec, Staging, Unmounting, records::Record};
use crate::node::{
    Backend, FileSystem, Share,
    disk::{self, LoopDevice},
    fuse, gluster,
    mounts::{self, is_mounted},
};
use crate::tools::run;

/// The volumes that this process has staged.
fn staged() -> MutexGuard<'static, BTreeSet<String>> {
    static STAGED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    STAGED.lock().expect("not poisoned")
}

impl DriverSpec {
    pub(super) fn stage(&self, call: &Call, backend: &Backend) -> anyhow::Result<()> {
        if self.habits.staging == Staging::Remembered {
            if staged().contains(&call.volume) {
                return Ok(());
            }
            if mounts::is_dead(&call.staging) {
                unmount_one_layer(&call.staging)?;
            }
        }
        thread::sleep(self.habits.mount_time);
        self.mount_staging(call, backend)?;
        staged().insert(call.volume.clone());
        Ok(())
    }

    fn mount_staging(&self, call: &Call, backend: &Backend) -> anyhow::Result<()> {
        let staging = &call.staging;
        ensure!(!mounts::is_dead(staging), "the mount point is corrupted");
        if is_mounted(staging) {
            return Ok(());
        }
        match backend {
            Backend::FuseAtStage(source) => self.bindfs(call, source, staging),
            Backend::Gluster { network_namespace } => {
                let client = [
                    "nsenter",
                    &format!("--net={}", network_namespace.display()),
                    "glusterfs",
                    "--no-daemon",
                    "--log-file=/dev/null",
                    &format!("--volfile-server={}", gluster::SERVER),
                    &format!("--volfile-id={}", gluster::VOLUME),
                ];
                fuse::mount(
                    &self.client_tag(&call.volume),
                    &client.map(OsStr::new),
                    staging,
                )
            }
            Backend::Ext4(image) => {
                self.mount_disk(call, &LoopDevice::attach(image)?.path, FileSystem::Ext4)
            }
            Backend::Xfs(image) => {
                self.mount_disk(call, &LoopDevice::attach(image)?.path, FileSystem::Xfs)
            }
            Backend::NamedDevice(kind) => {
                self.mount_disk(call, call.device.as_ref().context("no devicePath")?, *kind)
            }
            Backend::FoundDevice(device) => self.mount_disk(call, device, FileSystem::Ext4),
            Backend::Share(share) if share.at_stage => mount_share(share, staging),
            Backend::Share(_)
            | Backend::FuseAtPublish(_)
            | Backend::FuseHandedOver(_)
            | Backend::HostDirectory(_)
            | Backend::RawBlock(_) => Ok(()),
        }
    }

    fn mount_disk(&self, call: &Call, device: &Path, kind: FileSystem) -> anyhow::Result<()> {
        let mut flags = MsFlags::empty();
        flags.set(
            MsFlags::MS_RDONLY,
            call.mount_flags.iter().any(|it| it == "ro"),
        );
        disk::format_and_mount(device, kind, &call.staging, flags, || {
            let volume = call.volume.clone();
            self.record(&Record::Formatted { volume });
        })
    }

    pub(super) fn publish(&self, call: &Call, backend: &Backend) -> anyhow::Result<()> {
        let target = &call.target;
        match self.habits.staging {
            Staging::Trusted => {}
            Staging::RevivedIfMissing | Staging::Remembered => self.stage(call, backend)?,
        }
        if !matches!(backend, Backend::FuseHandedOver(_)) && mounts::is_dead(target) {
            unmount_one_layer(target)?;
            ensure!(!mounts::is_dead(target), "the target is still corrupted");
        }
        if is_mounted(target) {
            return Ok(());
        }
        thread::sleep(self.habits.mount_time);
        match backend {
            Backend::RawBlock(_) => drop(File::create(target)?),
            _ => fs::create_dir_all(target)?,
        }
        let bind = |source| mounts::bind(source, target, call.read_only).context("binding");
        match backend {
            Backend::Share(share) if !share.at_stage => mount_share(share, target),
            // Without a look at whether anything is mounted there.
            Backend::FuseAtStage(_)
            | Backend::Gluster { .. }
            | Backend::Ext4(_)
            | Backend::Xfs(_)
            | Backend::NamedDevice(_)
            | Backend::FoundDevice(_)
            | Backend::Share(_) => bind(&call.staging),
            Backend::FuseAtPublish(source) => self.bindfs(call, source, target),
            Backend::FuseHandedOver(source) => {
                let volumes = target.ancestors().nth(3).context("not a pod's target")?;
                match File::create_new(volumes.join("handed-over")) {
                    Ok(_) => self.bindfs(call, source, target),
                    Err(_) => fuse::mount_unserved(target),
                }
            }
            Backend::HostDirectory(source) => bind(source),
            Backend::RawBlock(image) => {
                // A bind of a device node does not hold the device, so this process does.
                let device = Box::leak(Box::new(LoopDevice::attach(image)?));
                bind(&device.path)
            }
        }
    }

    pub(super) fn unpublish(&self, target: &Path) -> anyhow::Result<()> {
        self.unmount(target)?;
        if self.habits.unmounting == Unmounting::Always {
            return Ok(());
        }
        let removed = fs::remove_dir(target).or_else(|error| match error.kind() {
            ErrorKind::NotFound => Ok(()),
            ErrorKind::NotADirectory => fs::remove_file(target),
            _ => Err(error),
        });
        removed.context("removing the target")
    }

    pub(super) fn unstage(&self, call: &Call) -> anyhow::Result<()> {
        self.unmount(&call.staging)?;
        staged().remove(&call.volume);
        Ok(())
    }

    fn unmount(&self, path: &Path) -> anyhow::Result<()> {
        match self.habits.unmounting {
            Unmounting::IfMounted => unmount_one_layer(path),
            Unmounting::Always => umount(path).context("unmounting"),
            Unmounting::AfterAsking => {
                // Dead or alive, it is unmounted next.
                mounts::is_dead(path);
                unmount_one_layer(path)
            }
        }
    }

    fn bindfs(&self, call: &Call, source: &Path, mount_point: &Path) -> anyhow::Result<()> {
        let access = if call.read_only { "ro" } else { "rw" };
        let mut client = ["bindfs", "-f", "-o", access].map(OsStr::new).to_vec();
        client.push(source.as_os_str());
        fuse::mount(&self.client_tag(&call.volume), &client, mount_point)
    }
}

fn mount_share(share: &Share, path: &Path) -> anyhow::Result<()> {
    let arguments = ["-t", &share.kind, "-o", &share.options, &share.source];
    run(Command::new("mount").args(arguments).arg(path)).map(drop)
}

fn unmount_one_layer(path: &Path) -> anyhow::Result<()> {
    if is_mounted(path) {
        umount(path).context("unmounting")?;
    }
    Ok(())
}
