//! What sysfs and `/dev` tell of this machine's disks, and of the file systems on them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use futures::future::join_all;
use nix::libc;
use tokio::task::spawn_blocking;

use super::table::MountTable;
use crate::runtime::{before, lock};
use crate::safety::{Device, Disk, DiskEvidence, DiskState, VolumeId, VolumeSerial};

const BY_NUMBER: &str = "/sys/dev/block";
const BY_NAME: &str = "/sys/block";

/// A disk that takes longer may only be slow, as one is that has just been made from a snapshot.
const TIMEOUT: Duration = Duration::from_secs(3);

/// Direct reads must be aligned to the sector, which is never larger than this.
const BLOCK: usize = 4096;

/// Any look at a disk can hang, and then keeps its thread. So there is one at a time for each `subject`.
async fn in_time<T: Send + 'static>(
    subject: PathBuf,
    look: impl FnOnce(&Path) -> T + Send + 'static,
) -> Option<T> {
    static TURNS: Mutex<BTreeMap<PathBuf, Weak<tokio::sync::Mutex<()>>>> =
        Mutex::new(BTreeMap::new());
    let turn = {
        let mut turns = lock(&TURNS);
        turns.retain(|_, it| it.strong_count() > 0);
        let turn = turns
            .get(&subject)
            .and_then(Weak::upgrade)
            .unwrap_or_default();
        turns.insert(subject.clone(), Arc::downgrade(&turn));
        turn
    };
    let answer = async {
        let turn = turn.lock_owned().await;
        spawn_blocking(move || (look(&subject), drop(turn)).0)
            .await
            .ok()
    };
    before(Some(Instant::now() + TIMEOUT), answer).await?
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

/// Whether `device` holds an ext4 that has had errors since its last fsck.
pub fn has_ext4_errors(device: Device) -> bool {
    let count = |name| text(format!("/sys/fs/ext4/{name}/errors_count").into());
    name_of(&directory_of(device))
        .and_then(count)
        .is_some_and(|it| it != "0")
}

/// The UUID of the ext4 or XFS on `device`.
pub async fn file_system_on(device: Device) -> Option<String> {
    uuid_in(&first_block(directory_of(device)).await.ok()?)
}

fn uuid_in(block: &[u8]) -> Option<String> {
    let start = match (block.get(..4)?, block.get(0x438..0x43a)?) {
        (b"XFSB", _) => 0x20,
        (_, [0x53, 0xef]) => 0x468,
        _ => return None,
    };
    Some(hex::encode(block.get(start..start + 16)?))
}

/// Whether a device holds the file system `uuid`. One that is mounted would be a clone's.
pub async fn has_unmounted(uuid: &str, table: &MountTable) -> bool {
    let mounted = BTreeSet::from_iter(table.all().map(|it| directory_of(it.device)));
    let devices = fs::read_dir(BY_NUMBER).into_iter().flatten().flatten();
    let others = devices
        .map(|it| it.path())
        .filter(|it| !mounted.contains(it));
    let blocks = join_all(others.map(first_block)).await;
    blocks
        .iter()
        .flatten()
        .any(|it| uuid_in(it).as_deref() == Some(uuid))
}

/// `None` if no platform shows this volume's ID as a serial, or the disks do not answer.
pub async fn evidence(driver: &str, volume: &VolumeId) -> Option<DiskEvidence> {
    let serial = VolumeSerial::of(volume.as_str())?;
    let list = |all: &Path| {
        let entries = fs::read_dir(all).into_iter().flatten().flatten();
        Vec::from_iter(entries.filter_map(|it| disk(&it.path())))
    };
    let mut disks = Vec::new();
    for disk in in_time(BY_NAME.into(), list).await? {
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

pub async fn state_of(device: Device) -> DiskState {
    read(directory_of(device)).await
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

async fn read(directory: PathBuf) -> DiskState {
    first_block(directory)
        .await
        .err()
        .unwrap_or(DiskState::Readable)
}

/// Reads past the page cache, from the device that has this directory in sysfs.
async fn first_block(directory: PathBuf) -> Result<Vec<u8>, DiskState> {
    const FAILURES: [i32; 6] = [
        libc::EIO,
        libc::ENXIO,
        libc::ENODEV,
        libc::ENODATA,
        libc::ENOLINK,
        libc::EREMOTEIO,
    ];
    let read = |directory: &Path| {
        if text(directory.join("size"))? == "0" {
            return Some(Err(DiskState::Unreadable));
        }
        let node = Path::new("/dev").join(name_of(directory)?);
        is_node_of(&node, directory).then_some(())?;
        let mut buffer = vec![0; 2 * BLOCK];
        let start = buffer.as_ptr().align_offset(BLOCK);
        let block = buffer.get_mut(start..start + BLOCK)?;
        let file = File::options()
            .read(true)
            .custom_flags(libc::O_DIRECT)
            .open(node);
        match file.and_then(|it| it.read_at(block, 0)) {
            Ok(_) => Some(Ok(block.to_vec())),
            Err(error) => FAILURES
                .contains(&error.raw_os_error()?)
                .then_some(Err(DiskState::Unreadable)),
        }
    };
    in_time(directory, read)
        .await
        .flatten()
        .unwrap_or(Err(DiskState::Unknown))
}
