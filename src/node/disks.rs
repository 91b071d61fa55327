//! What sysfs and `/dev` tell of this machine's disks, and of the file systems on them.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, UNIX_EPOCH};

use nix::libc;
use nix::sys::statfs::{XFS_SUPER_MAGIC, statfs};
use nix::sys::statvfs::statvfs;
use tokio::task::spawn_blocking;

use crate::runtime::before;
use crate::safety::{Device, Disk, DiskEvidence, DiskState, VolumeId, VolumeSerial};

const BY_NUMBER: &str = "/sys/dev/block";
const BY_NAME: &str = "/sys/block";

/// A disk that takes longer may only be slow, as one is that has just been made from a snapshot.
const TIMEOUT: Duration = Duration::from_secs(3);

/// Direct reads must be aligned to the sector, which is never larger than this.
const BLOCK: usize = 4096;

/// How ext4 has reacted to errors.
#[derive(PartialEq, Eq)]
pub enum Ext4Errors {
    /// It has had none, or still takes writes, or this is no ext4.
    Harmless,
    /// Linux 6.15 and later say so when they refuse writes.
    WritesStopped,
    /// It has had errors and is read-only, perhaps on purpose.
    ReadOnly,
}

/// Any look at a disk can hang.
async fn in_time<T: Send + 'static>(look: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    let answer = before(Some(Instant::now() + TIMEOUT), spawn_blocking(look)).await;
    answer?.ok()
}

fn text(file: PathBuf) -> Option<String> {
    Some(fs::read_to_string(file).ok()?.trim().to_owned())
}

fn directory_of(Device { major, minor }: Device) -> PathBuf {
    Path::new(BY_NUMBER).join(format!("{major}:{minor}"))
}

fn name_of(directory: &Path) -> Option<String> {
    Some(
        directory
            .canonicalize()
            .ok()?
            .file_name()?
            .to_str()?
            .to_owned(),
    )
}

/// A file system whose disk was pulled answers from its cache for as long as it can.
pub fn is_gone(device: Device) -> bool {
    device.major != 0
        && match fs::read_to_string(directory_of(device).join("size")) {
            Ok(sectors) => sectors.trim() == "0",
            Err(error) => {
                let can_tell = || fs::read_dir(BY_NUMBER).is_ok_and(|mut it| it.next().is_some());
                error.kind() == ErrorKind::NotFound && can_tell()
            }
        }
}

/// The mount table is no help here, since the kernel announces no change that it makes by itself.
pub fn ext4_errors(device: Device) -> Ext4Errors {
    let options = name_of(&directory_of(device)).and_then(|name| {
        text(format!("/sys/fs/ext4/{name}/errors_count").into()).filter(|it| it != "0")?;
        text(format!("/proc/fs/ext4/{name}/options").into())
    });
    let has = |option| {
        options
            .iter()
            .flat_map(|it| it.lines())
            .any(|it| it == option)
    };
    match (has("emergency_ro"), has("ro")) {
        (true, _) => Ext4Errors::WritesStopped,
        (_, true) => Ext4Errors::ReadOnly,
        _ => Ext4Errors::Harmless,
    }
}

/// What tells the file system mounted at `path` from another, whichever device it is on.
pub async fn file_system_id(path: &Path) -> Option<String> {
    let path = path.to_owned();
    let read = move || match statfs(&path).ok()?.filesystem_type() {
        // Its fsid is only the device's number, but its root has the nanosecond of the mkfs.
        XFS_SUPER_MAGIC => {
            let made = fs::metadata(&path).and_then(|it| it.created()).ok()?;
            Some(made.duration_since(UNIX_EPOCH).ok()?.as_nanos().to_string())
        }
        nix::sys::statfs::EXT4_SUPER_MAGIC => {
            Some(statvfs(&path).ok()?.filesystem_id().to_string())
        }
        _ => None,
    };
    in_time(read).await?
}

/// `None` if no platform shows this volume's ID as a serial, or the disks do not answer.
pub async fn evidence(driver: &str, volume: &VolumeId) -> Option<DiskEvidence> {
    let serial = VolumeSerial::of(volume.as_str())?;
    let list = || {
        Vec::from_iter(
            fs::read_dir(BY_NAME)
                .into_iter()
                .flatten()
                .flatten()
                .filter_map(|it| disk(&it.path())),
        )
    };
    let mut disks = Vec::new();
    for disk in in_time(list).await? {
        let state = match serial.is_of(&disk) {
            true => read(Path::new(BY_NAME).join(&disk.name)).await,
            false => DiskState::Unknown,
        };
        disks.push((disk, state));
    }
    let driver = driver.to_owned();
    Some(DiskEvidence {
        driver,
        serial,
        disks,
    })
}

/// The state of the disk behind a dead mount of `device`. It may have returned under another name.
pub async fn state(driver: &str, volume: &VolumeId, device: Device) -> DiskState {
    match evidence(driver, volume).await.map(|it| it.state()) {
        None | Some(DiskState::Unknown) if !is_gone(device) => read(directory_of(device)).await,
        by_serial => by_serial.unwrap_or(DiskState::Unknown),
    }
}

/// The kernel's name of the disk that a path in `/dev` leads to.
pub fn named_by(path: &Path) -> Option<String> {
    let node = path.canonicalize().ok()?;
    let name = node.strip_prefix("/dev").ok()?.to_str()?;
    is_node_of(&node, &Path::new(BY_NAME).join(name)).then(|| name.to_owned())
}

/// A container that does not mount the host's `/dev` has a copy from its start, which goes stale.
fn is_node_of(node: &Path, directory: &Path) -> bool {
    let metadata = fs::metadata(node).ok();
    let number = (metadata.filter(|it| it.file_type().is_block_device())).map(|it| it.rdev());
    let number = number.map(|it| format!("{}:{}", libc::major(it), libc::minor(it)));
    number.is_some() && number == text(directory.join("dev"))
}

fn disk(directory: &Path) -> Option<Disk> {
    let scsi = || scsi_serial(&fs::read(directory.join("device/vpd_pg83")).ok()?);
    let scsi = scsi().zip(text(directory.join("device/vendor")));
    // virtio has it on the disk, and NVMe on the controller.
    let other = || text(directory.join("serial")).or_else(|| text(directory.join("device/serial")));
    let (serial, vendor) = scsi.unzip();
    Some(Disk {
        name: directory.file_name()?.to_str()?.to_owned(),
        serial: serial.or_else(other)?,
        vendor,
    })
}

/// The first designator of a Device Identification page, if it is the vendor's own text. Google and
/// QEMU put the disk's name there.
fn scsi_serial(page: &[u8]) -> Option<String> {
    let [_, _, _, _, _, kind, _, length, rest @ ..] = page else {
        return None;
    };
    let name = rest
        .get(..usize::from(*length))
        .filter(|_| kind & 0xf == 0)?;
    Some(str::from_utf8(name).ok()?.trim().to_owned())
}

/// Reads the first block of the device that has this directory in sysfs, past the page cache.
async fn read(directory: PathBuf) -> DiskState {
    let read = move || {
        if text(directory.join("size"))? == "0" {
            return Some(DiskState::Unreadable);
        }
        let node = Path::new("/dev").join(name_of(&directory)?);
        is_node_of(&node, &directory).then_some(())?;
        let mut buffer = vec![0; 2 * BLOCK];
        let start = buffer.as_ptr().align_offset(BLOCK);
        let block = buffer.get_mut(start..start + BLOCK)?;
        let file = File::options()
            .read(true)
            .custom_flags(libc::O_DIRECT)
            .open(node);
        match file
            .and_then(|it| it.read_at(block, 0))
            .map_err(|it| it.raw_os_error())
        {
            Ok(_) => Some(DiskState::Readable),
            Err(Some(
                libc::EIO
                | libc::ENXIO
                | libc::ENODEV
                | libc::ENODATA
                | libc::ENOLINK
                | libc::EREMOTEIO,
            )) => Some(DiskState::Unreadable),
            Err(_) => None,
        }
    };
    in_time(read).await.flatten().unwrap_or(DiskState::Unknown)
}
