//! Why a volume is stuck, for a person. It reads the cluster and the cloud, and changes nothing.

mod advice;
mod chain;
mod clients;
mod cloud_client;
mod diagnoser;
mod findings;
mod invocation;
mod problem;
#[cfg(test)]
mod tests;
mod volume_info;

pub use advice::Diagnosis;
pub use chain::{Row, RowKind, chain};
pub use diagnoser::{Diagnoser, VolumeKey};
pub use invocation::{Invocation, shell_word};
pub use volume_info::VolumeInfo;
