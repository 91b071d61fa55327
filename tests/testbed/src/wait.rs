use std::time::Duration;

use tokio::time::{Instant, sleep};

/// Generous, because only a failing test waits this long.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);
pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Waits until `condition` holds, or panics naming `what`.
pub async fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    eventually_some(what, || condition().then_some(())).await;
}

/// Waits until `probe` finds something and returns it, or panics naming `what`.
pub async fn eventually_some<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let give_up = Instant::now() + PATIENCE;
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(Instant::now() < give_up, "timed out waiting until {what}");
        sleep(POLL_INTERVAL).await;
    }
}

/// Waits for `future`, or panics naming `what`.
pub async fn patiently<T>(what: &str, future: impl Future<Output = T>) -> T {
    let ended = tokio::time::timeout(PATIENCE, future).await;
    ended.unwrap_or_else(|_| panic!("timed out waiting until {what}"))
}
