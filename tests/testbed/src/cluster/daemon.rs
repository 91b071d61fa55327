use std::{
    ffi::OsStr,
    fs::{self, File},
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
};

use tempfile::NamedTempFile;

use crate::janitor;

const LINES_SHOWN: usize = 100;

/// A program that we did not write. It dies when dropped, and at the latest with the test binary.
pub(super) struct Daemon {
    command: Command,
    child: Child,
    log: NamedTempFile,
}

impl Daemon {
    pub fn start(program: impl AsRef<OsStr>, args: &[String]) -> Self {
        let log = NamedTempFile::new_in(janitor::scratch()).expect("a log file");
        let output = || {
            let file = File::options().append(true).open(log.path());
            file.expect("the log opens")
        };
        let mut command = Command::new(program);
        command
            .args(args)
            .env_clear()
            // Memory is cheaper than the collector's share of two cores, up to a point.
            .env("GOGC", "400")
            .env("GOMEMLIMIT", "8GiB")
            .process_group(janitor::process_group())
            .stdin(Stdio::null())
            .stdout(output())
            .stderr(output());
        let child = command.spawn().expect("the program runs");
        Self {
            command,
            child,
            log,
        }
    }

    pub fn kill(&mut self) {
        // Both fail only if it has already been reaped.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    pub fn restart(&mut self) {
        self.kill();
        self.child = self.command.spawn().expect("the program runs");
    }

    /// How it ended and what it last said; `None` while it runs.
    pub fn obituary(&mut self) -> Option<String> {
        let status = self.child.try_wait().expect("it is our child")?;
        let (program, log) = (self.command.get_program().display(), self.last_lines());
        Some(format!("{program} ended with {status}:\n{log}"))
    }

    fn last_lines(&self) -> String {
        let log = fs::read_to_string(self.log.path()).unwrap_or_default();
        let lines: Vec<_> = log.lines().collect();
        lines[lines.len().saturating_sub(LINES_SHOWN)..].join("\n")
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.kill();
    }
}
