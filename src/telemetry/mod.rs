//! Logs, metrics and the HTTP endpoint that serves them.

mod actions;
mod calls;
mod endpoint;
mod logs;
mod metrics;
mod mounts;
mod stuck;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;

use actions::Actions;
use calls::Calls;
pub use calls::code_name;
pub use endpoint::serve;
pub use logs::{LogFormat, LogLevel, init_logs, log_actions};
pub use metrics::Metrics;
pub use mounts::MountMetrics;
pub use stuck::DeadMount;

/// Every label value is a `&'static str`, so their number is bounded.
type Counters<const N: usize> = Family<[(&'static str, &'static str); N], Counter>;
