//! The platforms that we can ask about volumes and machines, and the batching and rate limits that
//! they share.

mod answers;
#[cfg(feature = "aws")]
mod aws;
/// Its IDs need no SDK, so they are fuzzed without one.
#[cfg(all(any(test, fuzzing), not(feature = "aws")))]
mod aws {
    pub mod ids;
}
mod batch;
mod budget;
mod driver;
mod gateway;
#[cfg(any(feature = "gcp", feature = "openstack"))]
mod gcfg;
#[cfg(feature = "gcp")]
mod gcp;
#[cfg(feature = "openstack")]
mod openstack;
#[cfg(any(test, fuzzing))]
pub mod properties;
mod provider;
#[cfg(feature = "qingcloud")]
mod qingcloud;
#[cfg(feature = "rest")]
mod rest;
mod source;
mod taints;
#[cfg(all(test, any(feature = "aws", feature = "rest")))]
mod tests;

use std::time::Duration;

use crate::safety::printable;

pub use answers::Answers;
pub use budget::{Budget, Rate};
pub use driver::{DriverVolumes, Unusable};
pub use gateway::Gateway;
pub use provider::{Provider, Settings};
pub use source::{
    Cloud, DriverBehaviour, DryRunResult, Limits, MachineSource, Source, VolumeSource, Zone,
};
pub use taints::NodeTaints;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(7);

/// A cloud may write one device with or without `/dev/`.
fn device_name(path: &str) -> String {
    printable(path.strip_prefix("/dev/").unwrap_or(path))
}
