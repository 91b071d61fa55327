//! Logs, metrics and the HTTP endpoint that serves them.

mod endpoint;
mod logs;
mod metrics;
mod stuck;

pub use endpoint::serve;
pub use logs::{LogFormat, LogLevel, init_logs};
pub use metrics::Metrics;
