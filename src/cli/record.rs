//! A command's writes leave the same record as a controller's: an Event and a log line. Both
//! name the person who ran it.

use super::person::warn;
use crate::cluster::Access;
use crate::telemetry;

/// Runs `work`, and then waits for its Events, which are written in the background.
pub async fn on_record<T>(access: &Access, work: impl Future<Output = T>) -> T {
    telemetry::log_actions(Some(access.user_name().await));
    let result = work.await;
    if let Err(fault) = access.events_sent().await {
        warn(format_args!("an Event is missing: {fault}"));
    }
    result
}
