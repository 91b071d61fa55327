//! The clone that the tests run in.

/// Cargo starts a test at the top of its clone. A path that was compiled in could be another's,
/// since clones may share a target directory.
pub fn in_repository(path: &str) -> String {
    let absolute = std::path::absolute(path).expect("a working directory");
    assert!(absolute.exists(), "{} is missing", absolute.display());
    absolute.display().to_string()
}
