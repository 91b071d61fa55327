//! The result of one test.

use std::fmt::Display;

use serde::Serialize;

use crate::safety::ClusterFault;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Ok,
    Warning,
    Failed,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    /// A stable name for what was tested.
    pub test: &'static str,
    pub status: Status,
    pub message: String,
    pub remedy: Option<String>,
}

impl Finding {
    pub fn ok(test: &'static str, message: impl Display) -> Self {
        Self {
            test,
            status: Status::Ok,
            message: message.to_string(),
            remedy: None,
        }
    }

    pub fn warning(test: &'static str, message: impl Display, remedy: impl Display) -> Self {
        Self::failed(test, message, remedy).failing_if(false)
    }

    pub fn failed(test: &'static str, message: impl Display, remedy: impl Display) -> Self {
        Self {
            test,
            status: Status::Failed,
            message: message.to_string(),
            remedy: Some(remedy.to_string()),
        }
    }

    /// For a test that could not be made. A right that the caller lacks is no fault of the installation.
    pub fn unread(test: &'static str, what: impl Display, fault: &ClusterFault) -> Self {
        let message = format!("cannot tell {what}: {fault}");
        match fault {
            ClusterFault::Denied(_) => {
                let remedy = "run check with the read-only role of deploy/people-rbac.yaml";
                Self::warning(test, message, remedy)
            }
            _ => Self::failed(test, message, "mend that, and run check again"),
        }
    }

    /// Turns a failure into a warning unless it `matters`.
    pub fn failing_if(mut self, matters: bool) -> Self {
        if self.status == Status::Failed && !matters {
            self.status = Status::Warning;
        }
        self
    }
}
