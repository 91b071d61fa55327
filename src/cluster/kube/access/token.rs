//! Bearer tokens, read as kubectl reads them. kube-rs sends the newline at the end of a token file,
//! and panics on one at the end of a token.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::{fs, io};

use http::HeaderValue;

use crate::runtime::lock;

/// No variant holds the token, so that it cannot reach a log.
#[derive(Debug, thiserror::Error)]
pub enum TokenError {
    #[error("{0}")]
    Unreadable(#[from] io::Error),
    #[error("it is empty")]
    Empty,
    #[error("it holds a line break, or another control character")]
    ControlCharacter,
}

/// The value of the `Authorization` header.
pub fn bearer(token: &str) -> Result<HeaderValue, TokenError> {
    let token = token.trim();
    if token.is_empty() {
        return Err(TokenError::Empty);
    }
    let header = HeaderValue::try_from(format!("Bearer {token}"));
    let mut header = header.map_err(|_| TokenError::ControlCharacter)?;
    header.set_sensitive(true);
    Ok(header)
}

#[derive(Clone)]
pub struct TokenFile {
    path: PathBuf,
    last_good: Arc<Mutex<HeaderValue>>,
}

impl TokenFile {
    /// The kubeconfig's own token, if it has one too, serves until the file can be read.
    pub fn open(path: PathBuf, inline: Option<HeaderValue>) -> Result<Self, TokenError> {
        let first = read(&path).or_else(|error| inline.ok_or(error))?;
        Ok(Self {
            path,
            last_good: Arc::new(Mutex::new(first)),
        })
    }

    /// Read for each request, since tokens are rotated. A file that is being rewritten, or has been
    /// taken away, leaves the last token in use.
    pub fn bearer(&self) -> HeaderValue {
        let mut last_good = lock(&self.last_good);
        if let Ok(header) = read(&self.path) {
            *last_good = header;
        }
        last_good.clone()
    }
}

fn read(path: &Path) -> Result<HeaderValue, TokenError> {
    bearer(&fs::read_to_string(path)?)
}
