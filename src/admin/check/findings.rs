//! The lines of a check, printed as they are found.

use std::fmt::Display;

use serde::Serialize;

use crate::cli::Failure;
use crate::cli::person::{OutputFlag, Tone};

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

#[derive(Serialize)]
struct Row {
    subject: String,
    #[serde(flatten)]
    finding: Finding,
}

#[derive(Serialize)]
struct Report<'a> {
    ok: bool,
    checks: &'a [Row],
}

pub struct Findings {
    output: OutputFlag,
    rows: Vec<Row>,
}

impl Findings {
    pub fn new(output: OutputFlag) -> Self {
        let rows = Vec::new();
        Self { output, rows }
    }

    pub fn add(&mut self, subject: &str, finding: Finding) {
        let output = self.output;
        if self.rows.last().is_none_or(|it| it.subject != subject) {
            let gap = if self.rows.is_empty() { "" } else { "\n" };
            output.say(format_args!("{gap}{}", Tone::Heading.paint(subject)));
        }
        let mark = match finding.status {
            Status::Ok => Tone::Good.paint("ok  "),
            Status::Warning => Tone::Doubtful.paint("warn"),
            Status::Failed => Tone::Bad.paint("FAIL"),
        };
        output.say(format_args!("  {mark}  {}", finding.message));
        if let Some(remedy) = &finding.remedy {
            output.say(format_args!("        -> {remedy}"));
        }
        let subject = subject.to_owned();
        self.rows.push(Row { subject, finding });
    }

    pub fn conclude(self) -> Result<(), Failure> {
        let count = |status| {
            self.rows
                .iter()
                .filter(|it| it.finding.status == status)
                .count()
        };
        let [passed, warned, failed] = [Status::Ok, Status::Warning, Status::Failed].map(count);
        let summary = format!("{passed} passed, {warned} warned, {failed} failed");
        self.output.json(&Report {
            ok: failed == 0,
            checks: &self.rows,
        })?;
        self.output.say("");
        if failed > 0 {
            return Err(Failure::Failed(summary));
        }
        self.output.say(summary);
        Ok(())
    }
}
