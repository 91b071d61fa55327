//! The node sidecar's metrics.

use std::time::Duration;

use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use super::{Actions, Calls, Counters};
use crate::safety::Health;

const HEALTHS: [&str; 5] = ["healthy", "slow", "forbidden", "hung", "dead"];
const REPAIR_BUCKETS: [f64; 8] = [0.25, 0.5, 1., 2.5, 5., 10., 30., 60.];

pub struct MountMetrics {
    pub calls: Calls,
    pub actions: Actions,
    mounts: Family<[(&'static str, &'static str); 1], Gauge>,
    pods_needing_restart: Gauge,
    repairs: Counters<1>,
    repair_time: Histogram,
}

impl Default for MountMetrics {
    fn default() -> Self {
        Self {
            calls: Calls::default(),
            actions: Actions::default(),
            mounts: Family::default(),
            pods_needing_restart: Gauge::default(),
            repairs: Family::default(),
            repair_time: Histogram::new(REPAIR_BUCKETS),
        }
    }
}

impl MountMetrics {
    pub fn registry(&self) -> Registry {
        let mut registry = Registry::with_prefix("csi_unstick");
        self.calls.register(&mut registry);
        self.actions.register(&mut registry);
        let help = "The driver's staging and target mounts, by their last probe";
        registry.register("mounts", help, self.mounts.clone());
        let help = "Pods that are left on a broken mount, and could not be evicted";
        registry.register(
            "pods_needing_restart",
            help,
            self.pods_needing_restart.clone(),
        );
        let help = "Tries to repair a volume's mounts";
        registry.register("mount_repairs", help, self.repairs.clone());
        let help = "Time that a successful repair took";
        registry.register("mount_repair_seconds", help, self.repair_time.clone());
        registry
    }

    pub fn set_mounts(&self, healths: &[Health]) {
        for code in HEALTHS {
            let count = healths.iter().filter(|it| it.code() == code).count();
            let gauge = self.mounts.get_or_create(&[("health", code)]);
            gauge.set(count.try_into().unwrap_or(i64::MAX));
        }
    }

    pub fn set_pods_needing_restart(&self, count: usize) {
        self.pods_needing_restart
            .set(count.try_into().unwrap_or(i64::MAX));
    }

    pub fn repaired(&self, took: Duration) {
        self.repairs.get_or_create(&[("result", "ok")]).inc();
        self.repair_time.observe(took.as_secs_f64());
    }

    pub fn repair_failed(&self) {
        self.repairs.get_or_create(&[("result", "failed")]).inc();
    }
}
