//! Gives each API call a time limit, and turns its errors into a `ClusterFault`.

use std::error::Error;
use std::time::Duration;
use std::{io, iter};

use crate::cluster::Outcome;
use crate::safety::{ClusterFault, printable};

const TIMEOUT: Duration = Duration::from_secs(5);

pub async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Outcome<T> {
    call_within(TIMEOUT, request).await
}

pub async fn call_within<T>(
    limit: Duration,
    request: impl Future<Output = kube::Result<T>>,
) -> Outcome<T> {
    let late = |_| ClusterFault::Failed("the API server did not answer in time".to_owned());
    let answer = tokio::time::timeout(limit, request).await.map_err(late)?;
    answer.map_err(|error| of(&error))
}

/// Quotes only the API server's message or an I/O error. The text of any other error can hold a
/// credential plugin's output, or a PV's attributes.
pub fn of(error: &kube::Error) -> ClusterFault {
    if let kube::Error::Api(status) = error {
        let message = printable(&status.message);
        return match status.code {
            404 | 409 => ClusterFault::Conflict,
            403 => ClusterFault::Denied(message),
            code => ClusterFault::Failed(format!("the API server answered {code}: {message}")),
        };
    }
    let causes = iter::successors(Some(error as &dyn Error), |&it| it.source());
    let io_errors = causes.filter_map(|it| it.downcast_ref::<io::Error>());
    ClusterFault::Failed(
        match io_errors.last().map(|it| printable(&it.to_string())) {
            Some(cause) => format!("cannot reach the API server: {cause}"),
            None => "no usable answer from the API server, or no credentials for it".to_owned(),
        },
    )
}
