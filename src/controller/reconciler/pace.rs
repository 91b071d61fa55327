//! How often the cloud is asked about the nodes that we follow.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::cloud::Limits;
use crate::runtime;

pub const FASTEST_POLL: Duration = Duration::from_secs(1);
const SLOWEST_POLL: Duration = Duration::from_secs(16);

pub struct Pace {
    began: Instant,
    limits: Limits,
    /// How many nodes are polled closely, for each of the two causes.
    dying: AtomicUsize,
    suspects: AtomicUsize,
}

/// Counts a node among those that are polled closely, until it is dropped.
pub struct ClosePoll<'a> {
    pub every: Duration,
    count: &'a AtomicUsize,
}

impl Drop for ClosePoll<'_> {
    fn drop(&mut self) {
        self.count.fetch_sub(1, Relaxed);
    }
}

impl Pace {
    pub fn new(limits: Limits) -> Self {
        Self {
            began: runtime::instant(),
            limits,
            dying: AtomicUsize::default(),
            suspects: AtomicUsize::default(),
        }
    }

    /// For a node that has been as it is for `unchanged`: the longer, the less likely a change is.
    pub fn backed_off(&self, unchanged: Duration) -> Duration {
        (unchanged / 8).clamp(FASTEST_POLL, SLOWEST_POLL) * self.limits.poll_multiplier
    }

    /// A machine that is going down will be Off soon, and every second after that is outage.
    pub fn dying(&self) -> ClosePoll<'_> {
        let mut poll = self.share(&self.dying, FASTEST_POLL * self.limits.poll_multiplier);
        poll.every = poll.every.min(self.backed_off(Duration::MAX));
        poll
    }

    /// For a machine that may go down or be called impaired at any moment, or not for hours.
    pub fn suspect(&self) -> ClosePoll<'_> {
        self.share(&self.suspects, self.limits.lasting_poll())
    }

    /// Together, the nodes of one cause cost one request in `per_request`, however many they are.
    fn share<'a>(&self, count: &'a AtomicUsize, per_request: Duration) -> ClosePoll<'a> {
        let requests = (count.fetch_add(1, Relaxed) + 1).div_ceil(self.limits.batch);
        let seconds = per_request.as_secs().saturating_mul(requests as u64);
        ClosePoll {
            // Or `next_poll` would round it down.
            every: Duration::from_secs(seconds.next_power_of_two()),
            count,
        }
    }

    /// Polls fall on a common grid of doubling steps, so that many nodes share each request.
    pub fn next_poll(&self, about: Duration) -> Instant {
        let step = 1 << about.as_secs().max(1).ilog2();
        let elapsed = (runtime::instant() - self.began).as_secs();
        self.began + Duration::from_secs((elapsed / step + 1) * step)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cloud::Rate;

    fn pace(batch: usize, read_every: Duration) -> Pace {
        let reads = Rate::new(1, read_every);
        Pace::new(Limits {
            batch,
            sweep_batch: batch,
            reads,
            changes: reads,
            detach_rate: None,
            sweep_period: Duration::ZERO,
            poll_multiplier: 1,
        })
    }

    #[test]
    fn close_polls_slow_down_when_they_would_take_more_than_a_request_a_second() {
        let pace = pace(200, Duration::from_millis(125));
        let polls: Vec<_> = (0..500).map(|_| pace.suspect()).collect();
        let seconds = [0, 199, 200, 499].map(|it| polls[it].every.as_secs());
        assert_eq!(seconds, [1, 1, 2, 4]);
        assert_eq!(pace.dying().every, FASTEST_POLL);
        drop(polls);
        assert_eq!(pace.suspect().every, FASTEST_POLL);
    }

    #[test]
    fn a_small_budget_is_not_spent_on_machines_that_are_up() {
        let pace = pace(100, Duration::from_secs(3));
        assert_eq!(pace.suspect().every, Duration::from_secs(16));
    }
}
