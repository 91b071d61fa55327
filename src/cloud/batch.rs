//! Gathers reads that are wanted at about the same time into one request.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::sync::oneshot;

use super::budget::Budget;
use super::{Answers, Result};
use crate::runtime::{Runtime, lock};
use crate::safety::{CloudFault, FaultKind, Lookup};

/// How long a read waits for others to join its batch.
const GATHER_FOR: Duration = Duration::from_millis(10);

/// The most that a reader waits, queueing and retries included.
const READ_TIMEOUT: Duration = Duration::from_secs(8);

const ATTEMPTS: u32 = 3;
const RETRY_PAUSE: Duration = Duration::from_millis(200);

pub type Fetched<K, V> = BoxFuture<'static, Result<Answers<K, V>>>;
type Waiting<K, V> = BTreeMap<K, Vec<oneshot::Sender<Lookup<V>>>>;

pub struct Batcher<K, V> {
    runtime: Runtime,
    budget: Arc<Budget>,
    size: usize,
    fetch: Arc<dyn Fn(Vec<K>) -> Fetched<K, V> + Send + Sync>,
    /// Whether a batch that keeps failing is tried again in halves.
    halves: bool,
    /// The reads that are not yet sent. While it is `Some`, a `dispatch` task is running.
    waiting: Mutex<Option<Waiting<K, V>>>,
}

impl<K, V> Batcher<K, V>
where
    K: Clone + Ord + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
{
    pub fn new(
        runtime: Runtime,
        budget: Arc<Budget>,
        size: usize,
        fetch: impl Fn(Vec<K>) -> Fetched<K, V> + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self {
            runtime,
            budget,
            size,
            fetch: Arc::new(fetch),
            halves: true,
            waiting: Mutex::new(None),
        })
    }

    /// A second batcher on the same budget, for the machines of one zone. In an outage they all
    /// fail together, so it does not halve a failing batch.
    pub fn for_one_zone(&self) -> Arc<Self> {
        Arc::new(Self {
            runtime: self.runtime.clone(),
            budget: Arc::clone(&self.budget),
            size: self.size,
            fetch: Arc::clone(&self.fetch),
            halves: false,
            waiting: Mutex::new(None),
        })
    }

    /// The answer always comes from a request sent after this call began: nothing is cached.
    pub async fn get(self: &Arc<Self>, key: &K) -> Lookup<V> {
        let (sender, answer) = oneshot::channel();
        lock(&self.waiting)
            .get_or_insert_with(|| {
                self.runtime.spawn(Arc::clone(self).dispatch());
                Waiting::new()
            })
            .entry(key.clone())
            .or_default()
            .push(sender);
        match tokio::time::timeout(READ_TIMEOUT, answer).await {
            Ok(Ok(lookup)) => lookup,
            Ok(Err(_)) | Err(_) => Lookup::Failed(self.budget.throttling().unwrap_or_else(|| {
                CloudFault::new("the read", FaultKind::Unanswered, "no answer in time")
            })),
        }
    }

    async fn dispatch(self: Arc<Self>) {
        tokio::time::sleep(GATHER_FOR).await;
        loop {
            // Waiting first lets the batch grow while the budget is short.
            self.budget.spend().await;
            let mut waiting = lock(&self.waiting);
            let mut batch = waiting.take().unwrap_or_default();
            batch.retain(|_, readers| readers.iter().any(|it| !it.is_closed()));
            *waiting = split(&mut batch, self.size);
            self.runtime.spawn(Arc::clone(&self).answer(batch, 1));
            if waiting.is_none() {
                return;
            }
        }
    }

    fn answer(self: Arc<Self>, mut batch: Waiting<K, V>, attempt: u32) -> BoxFuture<'static, ()> {
        async move {
            if batch.is_empty() {
                return;
            }
            let result = (self.fetch)(batch.keys().cloned().collect()).await;
            self.budget.observe(&result);
            match result.as_ref().map_err(|fault| fault.kind) {
                // In a zone outage one ID can fail its whole batch, so look for the ones that work.
                // The first failure is more likely to be transient, and halving costs many
                // requests.
                Err(FaultKind::Unanswered) if self.halves && batch.len() > 1 && attempt > 1 => {
                    let half = batch.len() / 2;
                    let other = split(&mut batch, half).unwrap_or_default();
                    self.retry(batch, attempt, Duration::ZERO);
                    self.retry(other, attempt, Duration::ZERO);
                }
                Err(FaultKind::Unanswered | FaultKind::Throttled) if attempt < ATTEMPTS => {
                    self.retry(batch, attempt + 1, RETRY_PAUSE * attempt);
                }
                Ok(answers) => {
                    // A cloud may answer for only so many IDs at once.
                    let (answered, left): (Waiting<K, V>, Waiting<K, V>) = batch
                        .into_iter()
                        .partition(|(key, _)| answers.mentions(key));
                    if answered.is_empty() {
                        return deliver(left, &result);
                    }
                    deliver(answered, &result);
                    if !left.is_empty() {
                        self.retry(left, attempt, Duration::ZERO);
                    }
                }
                Err(_) => deliver(batch, &result),
            }
        }
        .boxed()
    }

    fn retry(self: &Arc<Self>, mut batch: Waiting<K, V>, attempt: u32, pause: Duration) {
        let this = Arc::clone(self);
        self.runtime.spawn(async move {
            tokio::time::sleep(pause).await;
            let abandoned =
                futures::future::join_all(batch.values_mut().flatten().map(|it| it.closed()));
            tokio::select! {
                biased;
                _ = abandoned => return,
                () = this.budget.spend() => {}
            }
            this.answer(batch, attempt).await;
        });
    }
}

/// Leaves `keep` entries in `map` and returns the rest, if there are any.
fn split<K: Clone + Ord, V>(map: &mut BTreeMap<K, V>, keep: usize) -> Option<BTreeMap<K, V>> {
    let first_of_rest = map.keys().nth(keep)?.clone();
    Some(map.split_off(&first_of_rest))
}

fn deliver<K: Clone + Ord, V: Clone>(batch: Waiting<K, V>, result: &Result<Answers<K, V>>) {
    for (key, readers) in batch {
        for reader in readers {
            let _ = reader.send(match result {
                Ok(answers) => answers.of(&key),
                Err(fault) => Lookup::Failed(fault.clone()),
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;

    use super::*;
    use crate::cloud::Rate;

    type Answer = Result<Answers<u8, u8>>;

    /// Reads 0 to 9 at once, and gives the answers and the size of each request.
    async fn read_ten(answer: fn(usize, Vec<u8>) -> Answer) -> (Vec<Lookup<u8>>, Vec<usize>) {
        read_ten_with(Arc::clone, answer).await
    }

    async fn read_ten_with(
        choose: impl Fn(&Arc<Batcher<u8, u8>>) -> Arc<Batcher<u8, u8>>,
        answer: fn(usize, Vec<u8>) -> Answer,
    ) -> (Vec<Lookup<u8>>, Vec<usize>) {
        let rate = Rate {
            burst: 100,
            every: Duration::from_millis(1),
        };
        let sizes = Arc::new(Mutex::new(Vec::new()));
        let seen = Arc::clone(&sizes);
        let batcher = Batcher::new(
            Runtime::system(),
            Arc::new(Budget::new(rate)),
            10,
            move |ids| {
                lock(&seen).push(ids.len());
                std::future::ready(answer(lock(&seen).len(), ids)).boxed()
            },
        );
        let batcher = choose(&batcher);
        let answers = join_all((0..10).map(async |id| batcher.get(&id).await)).await;
        (answers, lock(&sizes).clone())
    }

    fn found(ids: impl IntoIterator<Item = u8>) -> Answer {
        Ok(ids.into_iter().map(|id| (id, Lookup::Found(id))).collect())
    }

    #[tokio::test(start_paused = true)]
    async fn ids_that_an_answer_leaves_out_are_asked_for_again_while_that_helps() {
        let (answers, sizes) =
            read_ten(|_, ids| found(ids.into_iter().filter(|it| *it != 9).take(4))).await;
        assert_eq!(sizes, [10, 6, 2, 1]);
        assert!(answers[..9].iter().all(|it| it.found().is_some()));
        assert!(matches!(answers[9], Lookup::Failed(_)));
    }

    #[tokio::test(start_paused = true)]
    async fn a_batch_that_keeps_failing_is_halved_unless_it_is_of_one_zone() {
        let failing = |_, _| Err(CloudFault::malformed("the read"));
        let (_, sizes) = read_ten(failing).await;
        assert_eq!(sizes[..4], [10, 10, 5, 5]);
        let (_, sizes) = read_ten_with(|it| it.for_one_zone(), failing).await;
        assert_eq!(sizes, [10, 10, 10]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_passing_failure_costs_one_request() {
        let (answers, sizes) = read_ten(|number, ids| match number {
            1 => Err(CloudFault::malformed("the read")),
            _ => found(ids),
        })
        .await;
        assert_eq!(sizes, [10, 10]);
        assert!(answers.iter().all(|it| it.found().is_some()));
    }
}
