//! Programs that we did not write and that some tests need. `tests/run` puts them on `PATH`.

use std::{
    env,
    io::{Write, stderr},
    path::PathBuf,
    thread,
};

/// Finds `program` on `PATH`. On `None` the test should return: the skip has been announced.
///
/// Panics instead when `CI` is set, so that no skip passes there.
pub fn require(program: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let found = env::split_paths(&path)
        .map(|directory| directory.join(program))
        .find(|candidate| candidate.is_file());
    if found.is_none() {
        let why = format!("{program} is not on PATH; tests/run installs it");
        let in_ci = env::var_os("CI").is_some_and(|value| !value.is_empty());
        assert!(!in_ci, "{why}");
        let thread = thread::current();
        let test = thread.name().unwrap_or("a test");
        // Not eprintln!, which is hidden when the test passes.
        let _ = writeln!(stderr(), "SKIPPED {test}: {why}");
    }
    found
}
