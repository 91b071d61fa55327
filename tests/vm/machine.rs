//! The virtual machine: how the host boots it, and how the guest plugs disks into itself.

use std::{
    env,
    fs::{self, File},
    io::{Read, Write},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use tempfile::TempDir;
use testbed::{eventually, tools};

pub const GUEST: &str = "--in-guest";
pub const PASSED: &str = "THE TEST HAS PASSED";

const TIME_LIMIT: &str = "300";
const QEMU: &str = "qemu-system-x86_64";
const PROGRAMS: [&str; 7] = [
    QEMU,
    "busybox",
    "modprobe",
    "exportfs",
    "smbd",
    "mount.cifs",
    "mkfs.xfs",
];

/// Blank disks in QEMU's working directory.
const IMAGES: [&str; 2] = ["ours", "other"];
const IMAGE_SIZE: u64 = 300 << 20;

/// The directory of an unpacked kernel package, if all is installed. If not, the skip has been announced.
pub fn kernel() -> Option<PathBuf> {
    PROGRAMS
        .iter()
        .try_for_each(|it| tools::require(it).map(drop))?;
    let image = tools::require("guest-kernel")?;
    Some(image.parent()?.parent()?.to_owned())
}

/// Boots a machine that runs the test `name`. The error is all that the machine printed.
pub fn run(kernel: &Path, name: &str) -> Result<(), String> {
    let dir = TempDir::new_in(testbed::scratch()).unwrap();
    let create = |name| File::create(dir.path().join(name)).unwrap();
    for image in IMAGES {
        create(image).set_len(IMAGE_SIZE).unwrap();
    }
    let mut script = Command::new(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/vm/make-initramfs"
    ));
    script
        .arg(kernel)
        .arg(env::current_exe().unwrap())
        .args([GUEST, name]);
    assert!(
        script
            .stdout(create("initramfs"))
            .status()
            .unwrap()
            .success()
    );

    let qemu = Command::new("timeout")
        .args([
            "--foreground",
            TIME_LIMIT,
            QEMU,
            "-accel",
            "tcg",
            "-m",
            "1G",
            "-no-reboot",
        ])
        .args([
            "-nodefaults",
            "-display",
            "none",
            "-nic",
            "none",
            "-serial",
            "stdio",
        ])
        .args([
            "-virtfs",
            "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap",
        ])
        .args(["-device", "virtio-scsi-pci"])
        // The guest's second serial port is QEMU's monitor.
        .args(["-monitor", "unix:monitor,server=on,wait=off"])
        .args([
            "-chardev",
            "socket,id=monitor,path=monitor,reconnect=1",
            "-serial",
            "chardev:monitor",
        ])
        .args([
            "-initrd",
            "initramfs",
            "-append",
            "console=ttyS0 quiet panic=-1 mitigations=off",
        ])
        .arg("-kernel")
        .arg(kernel.join("bin/guest-kernel"))
        .current_dir(dir.path())
        .stdin(Stdio::null())
        .output()
        .unwrap();
    let output = String::from_utf8_lossy(&[qemu.stdout, qemu.stderr].concat()).into_owned();
    output.contains(PASSED).then_some(()).ok_or(output)
}

/// Runs a script in the guest, which must succeed.
#[track_caller]
pub fn sh(script: &str) {
    let status = Command::new("sh").args(["-euc", script]).status().unwrap();
    assert!(status.success(), "{script}");
}

/// How a disk is connected, and so where the guest finds its serial.
#[derive(Clone, Copy)]
pub enum Bus {
    Nvme,
    Virtio,
    GoogleScsi,
}

/// QEMU's monitor, as the guest reaches it.
pub struct Monitor {
    port: File,
    plugged: usize,
}

pub struct PluggedDisk {
    id: String,
    pub path: String,
}

impl Monitor {
    pub fn open() -> Self {
        sh("modprobe -a loop nvme virtio_blk virtio_scsi sd_mod; stty -F /dev/ttyS1 raw -echo");
        let port = File::options()
            .read(true)
            .write(true)
            .open("/dev/ttyS1")
            .unwrap();
        Self { port, plugged: 0 }
    }

    /// Waits for the next prompt, since the port drops what the monitor is too slow to read.
    fn order(&mut self, line: String) {
        // The empty line ends whatever the port has echoed to the monitor during the boot.
        writeln!(self.port, "\n{line}").unwrap();
        let (mut echo, mut buffer) = (String::new(), [0; 4096]);
        while !(echo.contains(&line) && echo.ends_with("(qemu) ")) {
            let length = self.port.read(&mut buffer).unwrap();
            echo += &String::from_utf8_lossy(&buffer[..length]);
        }
        assert!(!echo.contains("Error"), "{:?}", echo.rsplit(&line).next());
    }

    /// `image` is one of [`IMAGES`].
    pub async fn plug(&mut self, bus: Bus, image: &str, serial: &str) -> PluggedDisk {
        self.plugged += 1;
        let (id, before) = (format!("disk{}", self.plugged), disks());
        let device = match bus {
            Bus::Nvme => format!("nvme,serial={serial}"),
            Bus::Virtio => format!("virtio-blk-pci,serial={serial}"),
            Bus::GoogleScsi => {
                format!("scsi-hd,vendor=Google,product=PersistentDisk,device_id={serial}")
            }
        };
        self.order(format!(
            "drive_add 0 if=none,id={id},file={image},format=raw,file.locking=off,werror=report"
        ));
        self.order(format!("device_add {device},drive={id},id={id}"));
        let new = || disks().into_iter().find(|it| !before.contains(it));
        eventually("the disk appears", || new().is_some()).await;
        PluggedDisk {
            id,
            path: new().unwrap(),
        }
    }

    pub async fn unplug(&mut self, disk: PluggedDisk) {
        self.order(format!("device_del {}", disk.id));
        eventually("the disk goes", || !disks().contains(&disk.path)).await;
    }

    /// The device stays, and fails every read and write.
    pub async fn cut_off(&mut self, disk: &PluggedDisk) {
        self.order(format!("drive_del {}", disk.id));
        let mut read = Command::new("dd");
        read.args([
            &format!("if={}", disk.path),
            "of=/dev/null",
            "bs=4k",
            "count=1",
            "iflag=direct",
        ]);
        eventually("reads fail", || !read.output().unwrap().status.success()).await;
    }
}

/// The paths of the disks that can be opened.
fn disks() -> Vec<String> {
    let names = fs::read_dir("/sys/block").unwrap().flatten();
    let paths = names.map(|it| format!("/dev/{}", it.file_name().display()));
    paths.filter(|it| File::open(it).is_ok()).collect()
}
