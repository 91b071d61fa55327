//! The files through which a test and the driver's process speak.

use std::{
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use tonic::Code;

use super::DriverSpec;

const RECORDS: &str = "records.jsonl";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Method {
    Stage,
    Unstage,
    Publish,
    Unpublish,
    Stats,
}

/// One call that reached the driver.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Call {
    pub method: Method,
    pub volume: String,
    /// Empty where the request has none, as is `target`.
    pub staging: PathBuf,
    pub target: PathBuf,
    pub read_only: bool,
    pub mount_flags: Vec<String>,
    /// The `devicePath` of a Stage.
    pub device: Option<PathBuf>,
    /// Whether the expected secret came.
    pub had_secret: bool,
    /// `None` while it runs, or if the driver died meanwhile.
    #[serde(skip)]
    pub answer: Option<Code>,
}

impl Call {
    /// The path that it mounts or unmounts.
    pub fn path(&self) -> &Path {
        match self.method {
            Method::Stage | Method::Unstage => &self.staging,
            Method::Publish | Method::Unpublish | Method::Stats => &self.target,
        }
    }
}

/// What the driver does with every call of one method.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Order {
    Work,
    /// Answers INTERNAL and does nothing.
    Fail,
    /// Answers FAILED_PRECONDITION and does nothing.
    Reject,
    /// Answers OK and does nothing.
    Pretend,
    /// Does the work and answers INTERNAL, as when a step after the unmount fails. One such step is
    /// the deletion of the Kerberos cache in kubernetes-csi/csi-driver-smb's Unstage.
    FailAfterwards,
    /// Does the work, and stops the volume's FUSE clients before it answers OK.
    FreezeClients,
    /// Holds the volume until the next order, which it then follows even if the caller has left.
    Block,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Record {
    Began { id: u64, call: Call },
    Answered { id: u64, code: i32 },
    Formatted { volume: String },
}

impl DriverSpec {
    /// Every call about a volume, in all the driver's lives, in order of arrival.
    pub fn calls(&self) -> Vec<Call> {
        let mut calls = Vec::new();
        for record in self.records() {
            match record {
                Record::Began { id, call } => calls.push((id, call)),
                Record::Answered { id, code } => {
                    let began = calls.iter_mut().rfind(|(began, _)| *began == id);
                    began.expect("it began").1.answer = Some(code.into());
                }
                Record::Formatted { .. } => {}
            }
        }
        calls.into_iter().map(|(_, call)| call).collect()
    }

    pub fn calls_of(&self, method: Method, volume: &str) -> Vec<Call> {
        let mut calls = self.calls();
        calls.retain(|call| call.method == method && call.volume == volume);
        calls
    }

    /// How often it has run mkfs on the volume.
    pub fn times_formatted(&self, volume: &str) -> usize {
        let is_mkfs =
            |record: &Record| matches!(record, Record::Formatted { volume: it } if it == volume);
        self.records().into_iter().filter(is_mkfs).count()
    }

    /// Holds until the next order for `method`, across restarts.
    pub fn order(&self, method: Method, order: Order) {
        let file = self.order_file(method);
        let draft = file.with_extension("draft");
        fs::write(&draft, serde_json::to_vec(&order).expect("JSON")).expect("a writable directory");
        fs::rename(draft, file).expect("a writable directory");
    }

    pub(super) fn order_for(&self, method: Method) -> Order {
        fs::read(self.order_file(method)).map_or(Order::Work, |json| {
            serde_json::from_slice(&json).expect("a well-formed order")
        })
    }

    fn order_file(&self, method: Method) -> PathBuf {
        self.dir.join(format!("{method:?}.order"))
    }

    pub(super) fn record(&self, record: &Record) {
        let line = serde_json::to_string(record).expect("paths are UTF-8") + "\n";
        let file = File::options()
            .create(true)
            .append(true)
            .open(self.dir.join(RECORDS));
        let written = file.and_then(|mut file| file.write_all(line.as_bytes()));
        written.expect("the records are writable");
    }

    fn records(&self) -> Vec<Record> {
        let text = fs::read_to_string(self.dir.join(RECORDS)).unwrap_or_default();
        let lines = text
            .split_inclusive('\n')
            .filter(|line| line.ends_with('\n'));
        lines
            .map(|line| serde_json::from_str(line).expect("a well-formed record"))
            .collect()
    }
}
