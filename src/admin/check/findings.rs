//! The result of one test.

use std::fmt::Display;

use serde::Serialize;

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

    /// Turns a failure into a warning unless it `matters`.
    pub fn failing_if(mut self, matters: bool) -> Self {
        if self.status == Status::Failed && !matters {
            self.status = Status::Warning;
        }
        self
    }
}
