//! Holds calls back once the account's quota is spent, since it may not return for hours.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::runtime::{self, lock};

const FIRST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct QuotaPause(Mutex<Option<Pause>>);

#[derive(Clone, Copy)]
struct Pause {
    length: Duration,
    until: Instant,
}

impl QuotaPause {
    pub fn is_spent(&self) -> bool {
        lock(&self.0).is_some_and(|it| runtime::instant() < it.until)
    }

    pub fn ran_out(&self) {
        let (mut pause, now) = (lock(&self.0), runtime::instant());
        let length = match *pause {
            None => FIRST_PAUSE,
            // This call was sent before the pause began, so it must not lengthen the next one.
            Some(running) if now < running.until => return,
            Some(ended) => (ended.length * 2).min(LONGEST_PAUSE),
        };
        let until = now + length;
        *pause = Some(Pause { length, until });
    }

    pub fn served_a_call(&self) {
        lock(&self.0).take_if(|it| runtime::instant() >= it.until);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn seconds_paused(quota: &QuotaPause) -> u64 {
        quota.ran_out();
        quota.ran_out();
        let start = runtime::instant();
        while quota.is_spent() {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        (runtime::instant() - start).as_secs()
    }

    #[tokio::test(start_paused = true)]
    async fn the_pause_doubles_up_to_a_limit_until_a_call_is_served() {
        let quota = QuotaPause::default();
        for expected in [5, 10, 20, 40, 80, 120, 120] {
            assert_eq!(seconds_paused(&quota).await, expected);
        }
        quota.served_a_call();
        assert_eq!(seconds_paused(&quota).await, 5);
    }
}
