//! FUSE clients: started by the driver, found and mistreated by tests.

use std::{
    ffi::OsStr,
    fs::{self, File},
    os::{
        fd::IntoRawFd,
        unix::{ffi::OsStrExt, process::CommandExt},
    },
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, bail, ensure};
use nix::{
    mount::MsFlags,
    sys::{
        signal::{Signal, kill},
        statfs::statfs,
    },
    unistd::Pid,
};

use super::mounts;
use crate::wait::PATIENCE;

/// Marks a client in its environment. A recorded PID would mean nothing outside the driver's pod.
const TAG: &str = "TESTBED_FUSE_CLIENT";
const POLL_INTERVAL: Duration = Duration::from_millis(3);

/// A running bindfs or GlusterFS client.
#[derive(Clone, Debug)]
pub struct FuseClient {
    pub pid: i32,
    /// Where it was started, which it may since have been unmounted from.
    pub mount_point: PathBuf,
}

impl FuseClient {
    pub(super) fn tagged(tag: &str) -> Vec<Self> {
        let wanted = format!("{TAG}={tag}");
        let processes = fs::read_dir("/proc").expect("/proc is mounted").flatten();
        let client = |process: fs::DirEntry| {
            let pid = process.file_name().to_str()?.parse().ok()?;
            let read = |file| fs::read(process.path().join(file)).ok();
            matches!(&read("comm")?[..], b"bindfs\n" | b"glusterfs\n").then_some(())?;
            (read("environ")?.split(|byte| *byte == 0)).find(|it| *it == wanted.as_bytes())?;
            let arguments = read("cmdline")?;
            let last = arguments.rsplit(|byte| *byte == 0).nth(1)?;
            let mount_point = OsStr::from_bytes(last).into();
            Some(Self { pid, mount_point })
        };
        processes.filter_map(client).collect()
    }

    /// `kill -9`. Its mounts are dead when this returns.
    pub fn kill(&self) {
        // Fails only if it has ended by itself.
        let _ = kill(Pid::from_raw(self.pid), Signal::SIGKILL);
        self.wait_until_threads_are(&['Z', 'X']);
    }

    /// SIGSTOP. Its mounts hang when this returns.
    pub fn freeze(&self) {
        kill(Pid::from_raw(self.pid), Signal::SIGSTOP).expect("the client runs");
        self.wait_until_threads_are(&['T']);
    }

    pub fn thaw(&self) {
        kill(Pid::from_raw(self.pid), Signal::SIGCONT).expect("the client runs");
    }

    fn wait_until_threads_are(&self, states: &[char]) {
        let give_up = Instant::now() + PATIENCE;
        while !self.thread_states().all(|state| states.contains(&state)) {
            assert!(Instant::now() < give_up, "{self:?} ignores a signal");
            thread::sleep(POLL_INTERVAL);
        }
    }

    fn thread_states(&self) -> impl Iterator<Item = char> {
        let threads = fs::read_dir(format!("/proc/{}/task", self.pid));
        threads
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|thread| {
                let stat = fs::read_to_string(thread.path().join("stat")).ok()?;
                stat.rsplit_once(") ")?.1.chars().next()
            })
    }
}

/// Runs `client`, a command line that stays in the foreground, until it has mounted `mount_point`.
///
/// The client dies with this process, as it would with a driver's container.
pub(super) fn mount(tag: &str, client: &[&OsStr], mount_point: &Path) -> anyhow::Result<()> {
    let mut command = Command::new("setpriv");
    command.args(["--pdeathsig", "KILL"]).args(client);
    command.arg(mount_point).env(TAG, tag).stdin(Stdio::null());
    // The kernel sends SIGHUP to a process group that is orphaned while a member is stopped, and a
    // frozen client would end on it. In a group of its own, no other process's exit can cause that.
    command.process_group(0);
    // The signal is sent when the parent *thread* ends, so one stays for as long as the client.
    let parent = thread::spawn(move || command.status());
    let give_up = Instant::now() + PATIENCE;
    while !mounts::is_mounted(mount_point) {
        if parent.is_finished() {
            bail!("the FUSE client ended: {:?}", parent.join());
        }
        ensure!(Instant::now() < give_up, "the FUSE client mounted nothing");
        thread::sleep(POLL_INTERVAL);
    }
    statfs(mount_point).context("the new mount does not answer")?;
    Ok(())
}

/// Mounts a connection that has no client. This process keeps it open, so every call on it blocks.
pub(super) fn mount_unserved(mount_point: &Path) -> anyhow::Result<()> {
    let connection = File::options().read(true).write(true).open("/dev/fuse")?;
    let fd = connection.into_raw_fd();
    let options = format!("fd={fd},rootmode=40000,user_id=0,group_id=0,allow_other");
    let (source, kind) = (Some("unserved"), Some("fuse"));
    nix::mount::mount(source, mount_point, kind, MsFlags::empty(), Some(&*options))?;
    Ok(())
}
