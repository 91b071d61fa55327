//! What the recovery code needs from the process around it: the time, and tasks.
//!
//! Both go through here so that the same code can run on virtual time and be killed at any await.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

use crate::safety::Now;

#[derive(Clone)]
pub struct Runtime {
    wall_clock: Arc<dyn Fn() -> Timestamp + Send + Sync>,
    stopped: CancellationToken,
}

impl Runtime {
    pub fn system() -> Self {
        Self::with_wall_clock(Timestamp::now)
    }

    pub fn with_wall_clock(clock: impl Fn() -> Timestamp + Send + Sync + 'static) -> Self {
        Self {
            wall_clock: Arc::new(clock),
            stopped: CancellationToken::new(),
        }
    }

    pub fn now(&self) -> Now {
        Now {
            instant: instant(),
            wall: (self.wall_clock)(),
        }
    }

    /// Runs `task` until it ends or the host is stopped.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let stopped = self.stopped.clone();
        tokio::spawn(async move {
            tokio::select! {
                biased;
                () = stopped.cancelled() => {}
                () = task => {}
            }
        });
    }

    /// Drops every task at its current await.
    pub fn stop(&self) {
        self.stopped.cancel();
    }
}

/// The runtime's monotonic clock, which tests can pause and advance.
pub fn instant() -> Instant {
    tokio::time::Instant::now().into_std()
}

pub async fn sleep_until(at: Instant) {
    tokio::time::sleep_until(at.into()).await;
}

/// The output of `future`, or `None` if `deadline` comes first.
pub async fn before<T>(deadline: Option<Instant>, future: impl Future<Output = T>) -> Option<T> {
    match deadline {
        Some(at) => tokio::time::timeout_at(at.into(), future).await.ok(),
        None => Some(future.await),
    }
}

/// Locks through poison: our critical sections leave no half-made state, and one panicked task
/// must not take the proxy down with it.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
