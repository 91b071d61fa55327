//! Waiting on the scale of Kubernetes' timers, gently enough for dozens of scenarios at once.

use std::time::Duration;

use tokio::time::{Instant, sleep};

/// Longer than any chain of default timers that a scenario goes through.
const PATIENCE: Duration = Duration::from_secs(180);
const INTERVAL: Duration = Duration::from_millis(250);

/// Waits until `condition` holds, or panics naming `what`.
pub async fn until(what: &str, mut condition: impl FnMut() -> bool) {
    until_some(what, || condition().then_some(())).await;
}

/// Waits until `probe` finds something and returns it, or panics naming `what`.
pub async fn until_some<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    poll(what, || std::future::ready(probe())).await
}

/// As [`until_some`], for a probe that has to ask someone.
pub async fn poll<T, F>(what: &str, mut probe: impl FnMut() -> F) -> T
where
    F: Future<Output = Option<T>>,
{
    let give_up = Instant::now() + PATIENCE;
    loop {
        if let Some(found) = probe().await {
            return found;
        }
        assert!(Instant::now() < give_up, "timed out waiting until {what}");
        sleep(INTERVAL).await;
    }
}
