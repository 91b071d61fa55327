//! A read that the releases of many nodes all need, and that is made once for those that ask together.

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::Mutex;

use crate::cluster::Outcome;
use crate::runtime;

pub struct SharedRead<T>(Mutex<Option<(Instant, Arc<T>)>>);

impl<T> Default for SharedRead<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> SharedRead<T> {
    /// The answer to a read that began after `since`. `read` is run only if there is none.
    pub async fn after(
        &self,
        since: Instant,
        read: impl Future<Output = Outcome<T>>,
    ) -> Outcome<Arc<T>> {
        let mut last = self.0.lock().await;
        if let Some((_, answer)) = last.as_ref().filter(|(began, _)| *began > since) {
            return Ok(Arc::clone(answer));
        }
        let (began, answer) = (runtime::instant(), Arc::new(read.await?));
        *last = Some((began, Arc::clone(&answer)));
        Ok(answer)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::time::Duration;

    use futures::future::try_join_all;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn those_who_ask_together_share_a_read_but_never_one_that_began_before_they_asked() {
        let (shared, reads) = (SharedRead::default(), Cell::new(0));
        let ask = || {
            shared.after(runtime::instant(), async {
                reads.update(|it| it + 1);
                tokio::time::sleep(Duration::from_secs(1)).await;
                Ok(reads.get())
            })
        };
        let answers = try_join_all((0..4).map(|_| ask())).await.unwrap();
        assert_eq!(Vec::from_iter(answers.iter().map(|it| **it)), [1, 2, 2, 2]);
        assert_eq!(*ask().await.unwrap(), 3);
    }
}
