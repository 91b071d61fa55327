//! The clouds behind one trait, and the batching and rate limits that they share.
//!
//! A cloud's module only translates IDs, states, errors and calls, and declares how the cloud
//! behaves. It decides nothing.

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
#[cfg(all(test, any(feature = "aws", feature = "rest")))]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

use async_trait::async_trait;

use crate::safety::{
    Capabilities, CloudFault, Detach, FaultKind, Instance, InstanceId, Lookup, MachineRef, Permit,
    Stop, Volume, VolumeId, printable,
};

pub use budget::{Budget, Rate};
pub use driver::{DriverCloud, Unusable};
pub use gateway::Gateway;
pub use provider::{Provider, Settings};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(7);

/// A cloud may write one device with or without `/dev/`.
fn device_name(path: &str) -> String {
    printable(path.strip_prefix("/dev/").unwrap_or(path))
}

#[async_trait]
pub trait Cloud: Send + Sync {
    fn limits(&self) -> Limits;

    fn capabilities(&self) -> Capabilities;

    fn behaviour(&self) -> DriverBehaviour {
        DriverBehaviour::default()
    }

    /// `None` for a handle that is not this cloud's, whose calls pass through untouched.
    fn volume_id(&self, handle: &str) -> Option<VolumeId>;

    /// `None` for a CSI node ID that is not this cloud's.
    fn instance_id(&self, node_id: &str) -> Option<InstanceId>;

    /// The machine that a Node's provider ID names.
    fn provider_id(&self, provider_id: &str) -> MachineRef {
        (self.instance_id(provider_id)).map_or(MachineRef::Foreign, MachineRef::Id)
    }

    /// A call's secret `cloud` has said which of several configured clouds these are in.
    fn locate(&self, _volume: &VolumeId, _instance: Option<&InstanceId>, _cloud: &str) {}

    /// A Node has been seen, and may tell where the cluster and its machine are.
    fn locate_node(&self, _provider_id: Option<&str>, _labels: &BTreeMap<String, String>) {}

    /// The machine's zone, while an outage of one zone may be failing every read that names a
    /// machine there. Each zone's machines are then read apart.
    fn zone_in_outage(&self, _instance: &InstanceId) -> Option<Zone> {
        None
    }

    /// Reads the configuration, and sends nothing.
    async fn check_config(&self) -> Result<(), CloudFault> {
        Ok(())
    }

    /// Tries the further read, if there is one, that tells a hibernated machine from a stopped one.
    async fn check_hibernation_reads(&self) -> Result<(), CloudFault> {
        Ok(())
    }

    async fn volumes(&self, ids: &[VolumeId]) -> Result<Answers<VolumeId, Volume>, CloudFault>;

    async fn instances(
        &self,
        ids: &[InstanceId],
    ) -> Result<Answers<InstanceId, Instance>, CloudFault>;

    /// Asks for the change once, and not after the permit has expired.
    async fn detach(&self, permit: Permit<Detach>) -> Result<(), CloudFault>;

    /// Cuts the machine's power, on the same terms as [`Cloud::detach`].
    async fn stop(&self, permit: Permit<Stop>) -> Result<(), CloudFault>;

    /// Whether stopping the machine would wipe a disk, where its record does not say.
    async fn has_local_disks(&self, _instance: &Instance) -> Result<bool, CloudFault> {
        Err(CloudFault::malformed("the machine's record"))
    }

    /// Asks whether a change would be allowed. It needs no permit, so it must never make one.
    async fn dry_run(&self, _change: DryRun<'_>) -> Result<DryRunResult, CloudFault> {
        Ok(DryRunResult::NoDryRun)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Zone(Box<str>);

/// What a read says of each ID. Not found is evidence, so it must be said: an ID that is left out
/// counts as a failed read.
#[derive(Debug)]
pub struct Answers<K, V>(BTreeMap<K, Lookup<V>>);

impl<K: Clone + Ord, V: Clone> Answers<K, V> {
    /// For an API whose answer is known to name every one of `asked` that exists.
    pub fn complete(asked: &[K], found: impl IntoIterator<Item = (K, V)>) -> Self {
        let missing = asked.iter().map(|id| (id.clone(), Lookup::NotFound));
        let found = found.into_iter().map(|(id, it)| (id, Lookup::Found(it)));
        missing.chain(found).collect()
    }

    pub fn of(&self, id: &K) -> Lookup<V> {
        self.0.get(id).cloned().unwrap_or_else(|| {
            Lookup::Failed(CloudFault::new(
                "the read",
                FaultKind::Unanswered,
                "the answer does not mention it",
            ))
        })
    }

    pub fn mentions(&self, id: &K) -> bool {
        self.0.contains_key(id)
    }

    pub fn found(&self) -> impl Iterator<Item = &V> {
        self.0.values().filter_map(Lookup::found)
    }
}

impl<K: Ord, V> FromIterator<(K, Lookup<V>)> for Answers<K, V> {
    fn from_iter<I: IntoIterator<Item = (K, Lookup<V>)>>(answers: I) -> Self {
        let mut all = BTreeMap::new();
        // Of two answers for one ID, the later counts.
        all.extend(answers);
        Self(all)
    }
}

/// The ways of a cloud's own CSI driver that we work around.
#[derive(Clone, Copy, Debug, Default)]
pub struct DriverBehaviour {
    /// It remembers attachments, so after our detach it is sent the Unpublish once more.
    pub remembers_attachments: bool,
    /// It gives up on a volume after so many failed detaches.
    pub counts_failures: bool,
    /// For minutes after a failure, it repeats that error without trying.
    pub replays_errors: bool,
    /// How long a healthy detach can take it, if that is longer than most drivers need. Only for
    /// a driver that goes on after its caller has given up, and answers retries with ABORTED.
    pub slow_detach: Option<Duration>,
}

#[derive(Clone, Copy, Debug)]
pub enum DryRun<'a> {
    Detach(&'a VolumeId, &'a InstanceId),
    Stop(&'a InstanceId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DryRunResult {
    Allowed,
    NoDryRun,
}

/// Our share of a cloud's request budget, which the driver draws on too.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The most IDs in a read that someone waits for.
    pub batch: usize,
    /// The most in one read of a sweep, which may take longer.
    pub sweep_batch: usize,
    pub reads: Rate,
    pub changes: Rate,
    /// How many volumes a second the driver can detach without being throttled, if that is known.
    pub detach_rate: Option<f64>,
    /// How often every volume is read, to find drift.
    pub sweep_period: Duration,
    /// The pauses between polls are this many times as long as usual.
    pub poll_multiplier: u32,
}
