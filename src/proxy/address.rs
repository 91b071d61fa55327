//! The address of a Unix socket, as CSI components write it.

use std::fmt;
use std::os::unix::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::str::FromStr;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address(PathBuf);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum AddressError {
    #[error("the socket path is empty")]
    Empty,
    #[error("only Unix sockets are supported: write /path, unix:/path or unix:///path")]
    NotUnix,
    #[error("a path after unix:// must be absolute, as in unix:///path")]
    Relative,
    #[error("the path is too long for a Unix socket, or holds a NUL")]
    Unusable,
}

impl Address {
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Whether both name one socket, even if it does not exist yet.
    pub fn is_same_socket(&self, other: &Self) -> bool {
        self.resolved() == other.resolved()
    }

    fn resolved(&self) -> PathBuf {
        let path = std::path::absolute(&self.0).unwrap_or_else(|_| self.0.clone());
        let in_real_directory =
            || Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
        path.canonicalize()
            .ok()
            .or_else(in_real_directory)
            .unwrap_or(path)
    }
}

impl FromStr for Address {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        let path = match text.split_once(':') {
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("unix") => {
                match rest.strip_prefix("//") {
                    Some(path) if path.is_empty() || path.starts_with('/') => path,
                    Some(_) => return Err(AddressError::Relative),
                    None => rest,
                }
            }
            Some((scheme, _)) if !scheme.contains('/') => return Err(AddressError::NotUnix),
            _ => text,
        };
        if path.is_empty() {
            return Err(AddressError::Empty);
        }
        SocketAddr::from_pathname(path).map_err(|_| AddressError::Unusable)?;
        Ok(Self(path.into()))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.to_string_lossy().escape_debug().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_forms_that_csi_components_use() {
        for text in ["/csi/a.sock", "unix:/csi/a.sock", "unix:///csi/a.sock"] {
            assert_eq!(text.parse(), Ok(Address("/csi/a.sock".into())), "{text}");
        }
        assert_eq!("/a:b/c.sock".parse(), Ok(Address("/a:b/c.sock".into())));
    }

    #[test]
    fn names_what_is_wrong() {
        let long = format!("/{}", "x".repeat(200));
        for (text, error) in [
            ("", AddressError::Empty),
            ("unix://", AddressError::Empty),
            ("tcp://127.0.0.1:1", AddressError::NotUnix),
            ("localhost:9000", AddressError::NotUnix),
            ("unix://csi/a.sock", AddressError::Relative),
            (&long, AddressError::Unusable),
        ] {
            assert_eq!(text.parse::<Address>(), Err(error), "{text}");
        }
    }
}
