//! A client-side rate limit that also backs off while the cloud throttles us.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::Result;
use crate::runtime::{self, lock};
use crate::safety::{CloudFault, FaultKind};

const FIRST_BACKOFF: Duration = Duration::from_millis(200);
const LONGEST_BACKOFF: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug)]
pub struct Rate {
    pub burst: u32,
    /// After the burst, one request in this time.
    pub every: Duration,
}

impl Rate {
    pub const fn new(burst: u32, every: Duration) -> Self {
        Self { burst, every }
    }

    /// So many a second, after a burst that is worth `ahead`.
    pub fn per_second(count: f64, ahead: Duration) -> Self {
        Self {
            burst: ((count * ahead.as_secs_f64()) as u32).max(1),
            every: Duration::from_secs(1).div_f64(count),
        }
    }
}

pub struct Budget {
    rate: Rate,
    /// Tokio's mutex is fair, so callers are served in order, and a cancelled one spends nothing.
    queue: tokio::sync::Mutex<()>,
    state: Mutex<State>,
}

struct State {
    /// When the bucket will be full again.
    full_at: Instant,
    paused_until: Instant,
    backoff: Duration,
    /// How the last request ended, if it was throttled.
    throttling: Option<CloudFault>,
}

impl Budget {
    pub fn new(rate: Rate) -> Self {
        let now = runtime::instant();
        Self {
            rate,
            queue: tokio::sync::Mutex::new(()),
            state: Mutex::new(State {
                full_at: now,
                paused_until: now,
                backoff: FIRST_BACKOFF,
                throttling: None,
            }),
        }
    }

    /// Waits until one more request may be sent.
    pub async fn spend(&self) {
        self.spend_on(1).await;
    }

    /// Spends several requests at once. It waits only for the first, and later callers wait for the
    /// rest.
    pub async fn spend_on(&self, requests: u32) {
        let _turn = self.queue.lock().await;
        while let Err(wait) = self.try_spend(runtime::instant()) {
            tokio::time::sleep(wait).await;
        }
        lock(&self.state).full_at += self.rate.every * requests.saturating_sub(1);
    }

    fn try_spend(&self, now: Instant) -> Result<(), Duration> {
        let cost = self.rate.every;
        let mut state = lock(&self.state);
        let full_at = state.full_at.max(now) + cost;
        let overdrawn = (full_at - now).saturating_sub(cost * self.rate.burst);
        let wait = overdrawn.max(state.paused_until.saturating_duration_since(now));
        if !wait.is_zero() {
            return Err(wait);
        }
        state.full_at = full_at;
        Ok(())
    }

    /// Pauses all requests after one that was throttled, for longer each time.
    pub fn observe<T>(&self, result: &Result<T>) {
        let mut state = lock(&self.state);
        match result {
            Ok(_) => (state.backoff, state.throttling) = (FIRST_BACKOFF, None),
            Err(fault) if fault.kind == FaultKind::Throttled => {
                // Jitter keeps replicas from retrying in step.
                let pause = state.backoff.mul_f64(0.5 + fastrand::f64() / 2.0);
                state.paused_until = runtime::instant() + pause;
                state.backoff = (state.backoff * 2).min(LONGEST_BACKOFF);
                state.throttling = Some(fault.clone());
            }
            Err(_) => state.throttling = None,
        }
    }

    /// The fault of the last request, if the cloud throttled it. It explains why others must wait.
    pub fn throttling(&self) -> Option<CloudFault> {
        lock(&self.state).throttling.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RATE: Rate = Rate {
        burst: 3,
        every: Duration::from_millis(500),
    };

    async fn time_to_spend(budget: &Budget, count: u32) -> Duration {
        let start = runtime::instant();
        for _ in 0..count {
            budget.spend().await;
        }
        runtime::instant() - start
    }

    #[tokio::test(start_paused = true)]
    async fn allows_a_burst_and_then_the_steady_rate() {
        let budget = Budget::new(RATE);
        assert_eq!(time_to_spend(&budget, 3).await, Duration::ZERO);
        assert_eq!(time_to_spend(&budget, 10).await, Duration::from_secs(5));
    }

    #[tokio::test(start_paused = true)]
    async fn more_than_the_burst_goes_at_once_and_delays_the_next() {
        let (budget, start) = (Budget::new(RATE), runtime::instant());
        budget.spend_on(12).await;
        assert_eq!(runtime::instant(), start);
        assert_eq!(time_to_spend(&budget, 1).await, Duration::from_secs(5));
    }

    #[tokio::test(start_paused = true)]
    async fn backs_off_further_with_each_throttled_request() {
        let budget = Budget::new(RATE);
        let throttled = Err::<(), _>(CloudFault {
            action: "test",
            kind: FaultKind::Throttled,
            detail: String::new(),
        });
        (0..10).for_each(|_| budget.observe(&throttled));
        assert!(time_to_spend(&budget, 1).await >= LONGEST_BACKOFF / 2);
        budget.observe(&Ok(()));
        budget.observe(&throttled);
        assert!(time_to_spend(&budget, 1).await <= FIRST_BACKOFF);
    }
}
