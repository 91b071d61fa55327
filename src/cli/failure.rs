//! How a command fails: one line that names the cause, and an exit code.

use std::io::{Write, stderr};
use std::process::ExitCode;

use clap::error::ErrorKind;

use crate::cluster::AccessError;
use crate::safety::ClusterFault;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Failed(String),
    #[error("{0}")]
    Usage(String),
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Stuck(String),
}

impl From<ClusterFault> for Failure {
    fn from(fault: ClusterFault) -> Self {
        Self::Failed(fault.to_string())
    }
}

impl From<AccessError> for Failure {
    fn from(error: AccessError) -> Self {
        Self::Usage(error.to_string())
    }
}

impl Failure {
    /// Puts clap's message on one line. Exits at once if help or the version was asked for, which
    /// clap reports as an error too.
    pub fn from_parser(error: &clap::Error) -> Self {
        let has_no_command = error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand;
        if has_no_command || !error.use_stderr() {
            error.exit();
        }
        let text = error.render().to_string();
        let is_footer =
            |it: &&str| it.starts_with("Usage:") || it.starts_with("For more information");
        let paragraphs = text.trim_start_matches("error:").split("\n\n");
        let cause = paragraphs.take_while(|it| !is_footer(it));
        let words = Vec::from_iter(cause.flat_map(str::split_whitespace));
        Self::Usage(words.join(" ").replace(" tip:", ";"))
    }

    pub fn report(self) -> ExitCode {
        let (label, code) = match self {
            Self::Failed(_) => ("error", 1),
            Self::Usage(_) => ("error", 2),
            Self::Refused(_) => ("refused", 3),
            Self::Stuck(_) => ("stuck", 3),
        };
        let line = self.to_string().replace(char::is_control, "?");
        // With standard error closed, the exit code is all that we can give.
        let _ = writeln!(stderr(), "{label}: {line}");
        ExitCode::from(code)
    }
}
