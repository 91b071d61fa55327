//! Whether `csi-unstick pause` holds back the watchdog's repairs.

use std::time::{Duration, Instant};

use tokio::sync::Mutex;

use crate::cluster::NodeControls;
use crate::runtime::before;

/// A repair needs no cluster, so it waits no longer than this for one, and then goes by the last answer.
const READ_TIMEOUT: Duration = Duration::from_secs(1);

/// Mounts that die together share one read.
const KEEP_RUNNING: Duration = Duration::from_secs(1);

/// Every node with a dead mount asks for as long as the pause lasts.
const KEEP_PAUSED: Duration = Duration::from_secs(10);

/// The last answer, and until when it holds.
#[derive(Default)]
pub struct Pause(Mutex<(bool, Option<Instant>)>);

impl Pause {
    pub async fn is_on(&self, controls: &NodeControls) -> bool {
        let (is_on, until) = &mut *self.0.lock().await;
        if until.is_none_or(|it| it <= Instant::now()) {
            let read = before(Some(Instant::now() + READ_TIMEOUT), controls.is_paused()).await;
            *is_on = read.and_then(Result::ok).unwrap_or(*is_on);
            *until = Some(Instant::now() + if *is_on { KEEP_PAUSED } else { KEEP_RUNNING });
        }
        *is_on
    }
}
