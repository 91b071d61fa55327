//! Which of a machine's disks is a volume's, by its serial, and when a NodeStage must wait for it.

const EBS_DRIVER: &str = "ebs.csi.aws.com";
const CINDER_DRIVER: &str = "cinder.csi.openstack.org";

/// virtio cuts a serial to this length.
const VIRTIO_SERIAL: usize = 20;

/// A whole disk of this machine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Disk {
    /// The kernel's name, such as `nvme1n1`.
    pub name: String,
    pub serial: String,
    /// Only a SCSI disk has one.
    pub vendor: Option<String>,
}

/// Whether a volume's disk could be mounted now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DiskState {
    Readable,
    Unreadable,
    Absent,
    Unknown,
}

impl DiskState {
    /// A disk that we cannot see counts as absent, unless the driver `will_find_it` or fail. The slot
    /// that the disk was in may hold another by now, which the driver would mount, or format.
    pub fn trusting(self, will_find_it: bool) -> Self {
        match self {
            Self::Unknown if !will_find_it => Self::Absent,
            other => other,
        }
    }
}

/// The serial that a platform gives a volume's disk.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum VolumeSerial {
    /// `vol0123…`, on NVMe.
    Ebs(String),
    /// The disk's name, on SCSI.
    Google(String),
    /// The volume's ID, as Cinder has it.
    Uuid(String),
}

fn is_ebs_serial(text: &str) -> bool {
    let digits = text.strip_prefix("vol").unwrap_or_default();
    digits.len() >= 8 && digits.bytes().all(|it| it.is_ascii_hexdigit())
}

/// A whole UUID, or as much of one as virtio keeps.
fn is_uuid_serial(text: &str) -> bool {
    let fits = |(place, byte): (usize, u8)| match place {
        8 | 13 | 18 | 23 => byte == b'-',
        _ => byte.is_ascii_hexdigit(),
    };
    matches!(text.len(), VIRTIO_SERIAL | 36) && text.bytes().enumerate().all(fits)
}

impl VolumeSerial {
    /// `None` if the volume's ID is of no platform that shows it as a serial.
    pub fn of(volume: &str) -> Option<Self> {
        match *volume.split('/').collect::<Vec<_>>() {
            ["projects", _, "zones", _, "disks", name] => Some(Self::Google(name.to_owned())),
            ["projects", _, "regions", _, "disks", name] => {
                Some(Self::Google(format!("{name}_regional")))
            }
            [id] if is_uuid_serial(id) => Some(Self::Uuid(id.to_owned())),
            [.., id] if id.starts_with("vol-") => {
                let serial = id.replacen('-', "", 1);
                is_ebs_serial(&serial).then_some(Self::Ebs(serial))
            }
            _ => None,
        }
    }

    pub fn is_of(&self, disk: &Disk) -> bool {
        self.is_of_platform(disk)
            && match self {
                Self::Ebs(serial) | Self::Google(serial) => *serial == disk.serial,
                Self::Uuid(id) => id.starts_with(&disk.serial),
            }
    }

    /// Whether the disk's serial names some volume of the same platform.
    fn is_of_platform(&self, disk: &Disk) -> bool {
        match self {
            Self::Ebs(_) => is_ebs_serial(&disk.serial),
            Self::Google(_) => disk.vendor.as_deref() == Some("Google"),
            Self::Uuid(_) => is_uuid_serial(&disk.serial),
        }
    }
}

/// What this machine's disks show of one volume.
#[derive(Clone, Debug)]
pub struct DiskEvidence {
    pub driver: String,
    pub serial: VolumeSerial,
    /// Every disk that has a serial. Only the volume's own have been read, and the rest are Unknown.
    pub disks: Vec<(Disk, DiskState)>,
}

/// Why a driver must not be asked to stage a disk yet.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DiskFault {
    #[error("the request names the device {name}, but its serial {serial} is another volume's")]
    OtherVolume { name: String, serial: String },
    #[error("the volume's device {0} cannot be read, and the driver could take it for a blank one")]
    Unreadable(String),
    #[error("the volume's disk has not been seen to come back readable, so it is not staged again")]
    NotBack,
    #[error("the driver staged another file system than the one that the volume had")]
    OtherFileSystem,
}

impl DiskEvidence {
    /// There can be two, when a disk has returned under a new name before its old one has gone.
    fn own(&self) -> impl Iterator<Item = &(Disk, DiskState)> {
        self.disks.iter().filter(|(it, _)| self.serial.is_of(it))
    }

    pub fn state(&self) -> DiskState {
        let has = |state| self.own().any(|(_, it)| *it == state);
        // Many drivers have UUIDs, for volumes that are no disks of the machine.
        let is_platforms =
            !matches!(self.serial, VolumeSerial::Uuid(_)) || self.driver == CINDER_DRIVER;
        let shows_serials = (self.disks.iter()).any(|(it, _)| self.serial.is_of_platform(it));
        match self.own().next() {
            _ if has(DiskState::Readable) => DiskState::Readable,
            Some(_) if !has(DiskState::Unknown) => DiskState::Unreadable,
            None if is_platforms && shows_serials => DiskState::Absent,
            _ => DiskState::Unknown,
        }
    }

    /// Whether a NodeStage may go to the driver. `named`: the disk that its device path leads to.
    pub fn check_stage(&self, named: Option<&str>) -> Result<(), DiskFault> {
        let named = self.disks.iter().find(|(it, _)| Some(&*it.name) == named);
        // Other drivers may ignore the path. They find the disk by its serial, or after a SCSI scan.
        let is_used = |disk: &Disk| {
            self.driver == EBS_DRIVER || self.own().next().is_none() && disk.vendor.is_none()
        };
        let unreadable = match named.filter(|(it, _)| is_used(it)) {
            Some((disk, state)) if self.serial.is_of(disk) => {
                Some(disk).filter(|_| *state == DiskState::Unreadable)
            }
            Some((disk, _)) if self.serial.is_of_platform(disk) => {
                let (name, serial) = (disk.name.clone(), disk.serial.clone());
                return Err(DiskFault::OtherVolume { name, serial });
            }
            _ => (self.own().next().map(|(it, _)| it))
                .filter(|_| self.state() == DiskState::Unreadable),
        };
        unreadable.map_or(Ok(()), |it| Err(DiskFault::Unreadable(it.name.clone())))
    }
}
