//! The volumes that are stuck now, counted by reason when metrics are scraped.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType;

use crate::expiring_map::ExpiringMap;
use crate::runtime::{self, lock};
use crate::safety::VolumeId;

/// An attacher retries at least every 5 minutes, so a volume not heard of for longer has been
/// dealt with by someone else.
const FORGET: Duration = Duration::from_secs(6 * 60);

#[derive(Default)]
pub struct Stuck(Mutex<ExpiringMap<VolumeId, (&'static str, Instant)>>);

impl Stuck {
    pub fn set(&self, volume: &VolumeId, reason: &'static str) {
        let now = runtime::instant();
        let mut volumes = lock(&self.0);
        volumes.expire(now, |(_, at)| now - *at < FORGET);
        volumes.entries.insert(volume.clone(), (reason, now));
    }

    pub fn clear(&self, volume: &VolumeId) {
        lock(&self.0).entries.remove(volume);
    }
}

impl fmt::Debug for Stuck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Stuck")
    }
}

impl Collector for Stuck {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let now = runtime::instant();
        let mut counts = BTreeMap::<&str, i64>::new();
        for (reason, _) in lock(&self.0)
            .entries
            .values()
            .filter(|(_, at)| now - *at < FORGET)
        {
            *counts.entry(reason).or_default() += 1;
        }
        let help = "Volumes that are stuck, by what we last decided about them.";
        let mut metric =
            encoder.encode_descriptor("stuck_volumes", help, None, MetricType::Gauge)?;
        counts.iter().try_for_each(|(reason, count)| {
            metric
                .encode_family(&[("reason", *reason)])?
                .encode_gauge(count)
        })
    }
}
