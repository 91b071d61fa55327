//! Sorts the SDK's errors by what they mean for us.
//!
//! Only error codes are kept. AWS's messages can quote the signed request, session token and all.

use std::error::Error;
use std::{io, iter};

use aws_credential_types::provider::error::CredentialsError;
use aws_sdk_ec2::error::{ProvideErrorMetadata, SdkError};

use super::permit_check::PermitExpired;
use crate::safety::{CloudFault, FaultKind, printable};

const NO_CREDENTIALS: &str = "no AWS credentials could be loaded \
    (from the environment, a profile, a web identity token, the container or the instance)";

pub fn of<E: ProvideErrorMetadata + Error + 'static>(
    action: &'static str,
    error: &SdkError<E>,
) -> CloudFault {
    let causes = || iter::successors(Some(error as &dyn Error), |&it| it.source());
    let (kind, detail) = match error {
        SdkError::ServiceError(answer) => {
            let status = answer.raw().status();
            let code = answer.err().code();
            let kind = match code {
                Some("RequestLimitExceeded" | "Throttling" | "ThrottlingException") => {
                    FaultKind::Throttled
                }
                Some("UnauthorizedOperation" | "AuthFailure" | "Blocked" | "OptInRequired") => {
                    FaultKind::Denied
                }
                _ if matches!(status.as_u16(), 401 | 403) => FaultKind::Denied,
                _ if status.as_u16() == 429 => FaultKind::Throttled,
                Some(_) if status.is_client_error() => FaultKind::Rejected,
                _ => FaultKind::Unanswered,
            };
            let detail = match code {
                Some("AuthFailure") => {
                    "AuthFailure (AWS did not accept the credentials)".to_owned()
                }
                Some(code) => printable(code),
                None => format!("HTTP {status}"),
            };
            (kind, detail)
        }
        _ if causes().any(|it| it.is::<PermitExpired>()) => return CloudFault::expired(action),
        _ if causes().any(|it| it.is::<CredentialsError>()) => {
            (FaultKind::Unconfigured, NO_CREDENTIALS.to_owned())
        }
        SdkError::TimeoutError(_) => (FaultKind::Unanswered, "no answer in time".to_owned()),
        SdkError::ResponseError(_) => return CloudFault::malformed(action),
        _ => {
            let network = causes()
                .filter_map(|it| it.downcast_ref::<io::Error>())
                .last();
            let detail = network.map_or_else(
                || "the endpoint gave no answer, or is not a usable URL".to_owned(),
                |it| printable(&it.to_string()),
            );
            (FaultKind::Unanswered, detail)
        }
    };
    CloudFault::new(action, kind, detail)
}
