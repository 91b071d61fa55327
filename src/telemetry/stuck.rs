//! The volumes that are stuck now, counted by reason when metrics are scraped.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType;

use crate::expiring_map::ExpiringMap;
use crate::runtime::{self, lock};
use crate::safety::{Reason, VolumeId};

/// An attacher retries at least every 5 minutes, so a volume not heard of for longer has been
/// dealt with by someone else.
const FORGET: Duration = Duration::from_secs(6 * 60);

#[derive(Default)]
pub struct Stuck {
    decided: Mutex<ExpiringMap<VolumeId, (&'static str, Instant)>>,
    /// How many [`DeadMount`]s each volume has.
    dead_mounts: Mutex<BTreeMap<VolumeId, usize>>,
}

/// Counts a volume as stuck until it is dropped, whatever else is decided about that volume.
pub struct DeadMount(Arc<Stuck>, VolumeId);

impl Drop for DeadMount {
    fn drop(&mut self) {
        let mut volumes = lock(&self.0.dead_mounts);
        if let Some(count @ 2..) = volumes.remove(&self.1) {
            volumes.insert(self.1.clone(), count - 1);
        }
    }
}

impl Stuck {
    pub fn set(&self, volume: &VolumeId, reason: &'static str) {
        let now = runtime::instant();
        let mut volumes = lock(&self.decided);
        volumes.expire(now, |(_, at)| now - *at < FORGET);
        volumes.entries.insert(volume.clone(), (reason, now));
    }

    pub fn clear(&self, volume: &VolumeId) {
        lock(&self.decided).entries.remove(volume);
    }

    pub fn dead_mount(self: &Arc<Self>, volume: &VolumeId) -> DeadMount {
        *lock(&self.dead_mounts).entry(volume.clone()).or_default() += 1;
        DeadMount(Arc::clone(self), volume.clone())
    }

    /// A volume counts once. A restart of its pod is of no use until any other cause has gone.
    fn counts(&self) -> BTreeMap<&'static str, i64> {
        let (now, decided) = (runtime::instant(), lock(&self.decided));
        let dead_mounts = lock(&self.dead_mounts);
        let needs_restart = Reason::PodNeedsRestart.code();
        let mut reasons = BTreeMap::from_iter(dead_mounts.keys().map(|it| (it, needs_restart)));
        let recent = (decided.entries.iter()).filter(|(_, (_, at))| now - *at < FORGET);
        reasons.extend(recent.map(|(volume, (reason, _))| (volume, *reason)));
        let mut counts = BTreeMap::new();
        for reason in reasons.into_values() {
            *counts.entry(reason).or_default() += 1;
        }
        counts
    }
}

impl fmt::Debug for Stuck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Stuck")
    }
}

impl Collector for Stuck {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let help = "Volumes that are stuck, by what we last decided about them.";
        let mut metric =
            encoder.encode_descriptor("stuck_volumes", help, None, MetricType::Gauge)?;
        self.counts().iter().try_for_each(|(reason, count)| {
            metric
                .encode_family(&[("reason", *reason)])?
                .encode_gauge(count)
        })
    }
}
