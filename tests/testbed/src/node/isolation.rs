//! Runs one function of the test binary in mount, PID and network namespaces of its own.
//!
//! However it ends, the kernel then removes its processes, and with them its mounts.

use std::{
    env,
    fs::{self, File},
    process::{Command, ExitStatus, Stdio},
    thread,
    time::{Duration, Instant},
};

use nix::mount::{MsFlags, mount};
use tempfile::{NamedTempFile, TempDir};

use super::mounts::{self, NONE};
use crate::{janitor, tools, wait::POLL_INTERVAL};

const ROLE: &str = "--run-isolated";
const PROGRAMS: [&str; 10] = [
    "bindfs",
    "blkid",
    "glusterd",
    "glusterfs",
    "ip",
    "losetup",
    "mkfs.ext4",
    "mkfs.xfs",
    "setpriv",
    "unshare",
];

/// Whether real mounts can be made here. If not, the skip has been announced.
pub fn is_possible() -> bool {
    tools::require_root() && PROGRAMS.iter().all(|it| tools::require(it).is_some())
}

/// How an isolated run ended.
pub struct Ended {
    /// A signal, if it ran out of time.
    pub status: ExitStatus,
    /// Both stdout and stderr.
    pub output: String,
}

/// Starts the test binary again, so that [`entered`] gives it `name`, and waits for its end.
pub fn run(name: &str, limit: Duration) -> Ended {
    let dir = TempDir::new_in(janitor::scratch()).expect("a temporary directory");
    let log = NamedTempFile::new_in(janitor::scratch()).expect("a log file");
    let output = || {
        File::options()
            .append(true)
            .open(log.path())
            .expect("the log opens")
    };
    let mut child = Command::new("setpriv")
        .args(["--pdeathsig", "KILL"])
        .args(["unshare", "--net", "--pid", "--kill-child", "--mount-proc"])
        // A shell is the first process: it reaps orphans, and no hung mount can delay its death.
        .args(["sh", "-c", r#"ip link set lo up && "$@"; exit"#, "init"])
        .arg(env::current_exe().expect("our own path"))
        .args([ROLE, name])
        .env("TMPDIR", dir.path())
        .stdin(Stdio::null())
        .stdout(output())
        .stderr(output())
        .spawn()
        .expect("setpriv runs");
    let give_up = Instant::now() + limit;
    while child.try_wait().expect("it is our child").is_none() && Instant::now() < give_up {
        thread::sleep(POLL_INTERVAL);
    }
    // Does nothing if it has ended.
    let _ = child.kill();
    Ended {
        status: child.wait().expect("it is our child"),
        output: String::from_utf8_lossy(&fs::read(log.path()).expect("the log")).into_owned(),
    }
}

/// In a process that [`run`] started: finishes the namespace, and gives the name.
pub fn entered() -> Option<String> {
    let mut args = env::args().skip(1);
    args.next().filter(|role| role == ROLE)?;
    mounts::tmpfs(&env::temp_dir());
    // As on a node. `unshare` made them private first, so nothing reaches the real host.
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_SHARED, NONE).expect("shared mounts");
    args.next()
}
