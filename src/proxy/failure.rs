//! The ways in which a call can end with no gRPC status from the driver.

use std::error::Error;
use std::io;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// The call was never sent. After any other failure the driver may have acted on it.
    #[error("the driver is not reachable: {0}")]
    Unreachable(io::Error),
    #[error("the connection to the driver was lost")]
    Lost,
    #[error("the driver reset the call: {0}")]
    Reset(h2::Reason),
}

impl From<hyper::Error> for Failure {
    fn from(error: hyper::Error) -> Self {
        tracing::debug!(?error, "a call ended with no status");
        let cause = error.source().and_then(|it| it.downcast_ref::<h2::Error>());
        let reset = cause.filter(|it| it.is_reset() && it.is_remote());
        reset
            .and_then(h2::Error::reason)
            .map_or(Self::Lost, Self::Reset)
    }
}
