//! `csi-unstick install-binary`: copies this program, since its image has no shell and no `cp`.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::Failure;

const EXAMPLES: &str = "\
Examples:
  csi-unstick install-binary /host/bin/csi-unstick
  csi-unstick install-binary ~/.local/bin/kubectl-unstick";

/// Unlike the program's path, this stays right when the file is replaced.
const OURSELVES: &str = "/proc/self/exe";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The file to create or replace, in a directory that exists
    #[arg(value_name = "DEST")]
    destination: PathBuf,
}

pub fn run(Args { destination }: &Args) -> Result<(), Failure> {
    let shown = destination.display();
    if fs::metadata(destination).is_ok_and(|it| !it.is_file()) {
        return Err(Failure::Usage(format!(
            "{shown} is not a regular file; name the file to write"
        )));
    }
    // A reboot may call the old copy at any moment, so the new one takes its place in one step.
    let draft = destination.with_file_name(format!(".csi-unstick-{:016x}", fastrand::u64(..)));
    let installed = copy_to(&draft).and_then(|()| fs::rename(&draft, destination));
    installed.map_err(|error| {
        // It may never have been created.
        let _ = fs::remove_file(&draft);
        Failure::Failed(format!("cannot write {shown}: {error}"))
    })
}

fn copy_to(path: &Path) -> io::Result<()> {
    let mut copy = File::create_new(path)?;
    io::copy(&mut File::open(OURSELVES)?, &mut copy)?;
    copy.set_permissions(Permissions::from_mode(0o755))?;
    copy.sync_all()
}
