//! Prometheus metrics. Every label value is a `&'static str`, so their number is bounded.

use std::sync::Arc;
use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use tonic::Code;

use super::stuck::Stuck;
use crate::safety::{CloudFault, FaultKind};

type Counters<const N: usize> = Family<[(&'static str, &'static str); N], Counter>;

const RECOVERY_BUCKETS: [f64; 10] = [1., 2.5, 5., 10., 15., 30., 60., 120., 300., 600.];

pub struct Metrics {
    calls: Counters<2>,
    cloud_requests: Counters<2>,
    actions: Counters<2>,
    refusals: Counters<1>,
    recovery: Histogram,
    pub stuck: Arc<Stuck>,
    pub leader: Gauge,
    pub paused: Gauge,
    pub fence_brake: Gauge,
}

impl Default for Metrics {
    fn default() -> Self {
        Self {
            calls: Family::default(),
            cloud_requests: Family::default(),
            actions: Family::default(),
            refusals: Family::default(),
            recovery: Histogram::new(RECOVERY_BUCKETS),
            stuck: Arc::default(),
            leader: Gauge::default(),
            paused: Gauge::default(),
            fence_brake: Gauge::default(),
        }
    }
}

impl Metrics {
    pub fn registry(&self) -> Registry {
        let mut registry = Registry::with_prefix("csi_unstick");
        let help = "Intercepted calls, by the status that the caller got";
        registry.register("grpc_calls", help, self.calls.clone());
        registry.register(
            "cloud_requests",
            "Requests to the cloud",
            self.cloud_requests.clone(),
        );
        registry.register(
            "actions",
            "Changes that we made or tried to make",
            self.actions.clone(),
        );
        registry.register("refusals", "Decisions not to act", self.refusals.clone());
        let help = "Time from the first sign of a stuck volume to its confirmed detach";
        registry.register("recovery_seconds", help, self.recovery.clone());
        registry.register(
            "leader",
            "Whether this replica runs the cluster loop",
            self.leader.clone(),
        );
        registry.register(
            "paused",
            "Whether the pause switch is on",
            self.paused.clone(),
        );
        let help = "Whether so many nodes are silent that fencing has halted";
        registry.register("fence_brake", help, self.fence_brake.clone());
        registry.register_collector(Box::new(Arc::clone(&self.stuck)));
        registry
    }

    pub fn call(&self, method: &'static str, code: Code) {
        let labels = [("method", method), ("code", code_name(code))];
        self.calls.get_or_create(&labels).inc();
    }

    /// Counts a request and hands its result on.
    pub fn cloud_request<T>(
        &self,
        operation: &'static str,
        result: Result<T, CloudFault>,
    ) -> Result<T, CloudFault> {
        let outcome = match result.as_ref().map_err(|fault| fault.kind) {
            Ok(_) => "ok",
            Err(FaultKind::Unconfigured | FaultKind::Expired) => "not_sent",
            Err(FaultKind::Denied) => "denied",
            Err(FaultKind::Throttled) => "throttled",
            Err(FaultKind::Rejected) => "rejected",
            Err(FaultKind::Unanswered) => "unanswered",
        };
        let labels = [("operation", operation), ("outcome", outcome)];
        self.cloud_requests.get_or_create(&labels).inc();
        result
    }

    pub fn action(&self, action: &'static str, succeeded: bool) {
        self.count_action(action, if succeeded { "ok" } else { "failed" });
    }

    pub fn dry_run(&self, action: &'static str) {
        self.count_action(action, "dry_run");
    }

    fn count_action(&self, action: &'static str, outcome: &'static str) {
        self.actions
            .get_or_create(&[("action", action), ("outcome", outcome)])
            .inc();
    }

    pub fn refusal(&self, reason: &'static str) {
        self.refusals.get_or_create(&[("reason", reason)]).inc();
    }

    pub fn recovered(&self, after: Duration) {
        self.recovery.observe(after.as_secs_f64());
    }
}

fn code_name(code: Code) -> &'static str {
    match code {
        Code::Ok => "OK",
        Code::Cancelled => "CANCELLED",
        Code::Unknown => "UNKNOWN",
        Code::InvalidArgument => "INVALID_ARGUMENT",
        Code::DeadlineExceeded => "DEADLINE_EXCEEDED",
        Code::NotFound => "NOT_FOUND",
        Code::AlreadyExists => "ALREADY_EXISTS",
        Code::PermissionDenied => "PERMISSION_DENIED",
        Code::ResourceExhausted => "RESOURCE_EXHAUSTED",
        Code::FailedPrecondition => "FAILED_PRECONDITION",
        Code::Aborted => "ABORTED",
        Code::OutOfRange => "OUT_OF_RANGE",
        Code::Unimplemented => "UNIMPLEMENTED",
        Code::Internal => "INTERNAL",
        Code::Unavailable => "UNAVAILABLE",
        Code::DataLoss => "DATA_LOSS",
        Code::Unauthenticated => "UNAUTHENTICATED",
    }
}
