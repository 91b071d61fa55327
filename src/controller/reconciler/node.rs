//! Follows one suspect node until it is well again or its volumes have left.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Reconciler;
use crate::cluster::Read;
use crate::repair::{NodeRelease, Phase};
use crate::runtime::{self, sleep_until};
use crate::safety::{NodeName, WaitFor};

const FASTEST_POLL: Duration = Duration::from_secs(1);
const SLOWEST_POLL: Duration = Duration::from_secs(16);

/// A machine that is going down will be Off soon, and every second after that is outage.
const DYING_POLL: Duration = Duration::from_secs(2);

impl<'a> Reconciler<'a> {
    pub(super) async fn watch_node(&self, name: &NodeName) {
        let (observer, since) = (&self.repair.observer, runtime::instant());
        let mut release = NodeRelease::new(self.repair, name, Some(&self.leader));
        let mut read = Read::Cached;
        loop {
            let seen = self.fingerprint(name);
            // Boxed, since a stalled control plane has us follow every node, mostly asleep.
            let step = async {
                let evidence = observer.node_evidence(name, read).await;
                let decision = Box::pin(release.step(evidence)).await;
                (decision.phase, !decision.changes.is_empty())
            };
            let slowest = match Box::pin(step).await {
                (Phase::Done, _) => return,
                // The step after a change, and a verdict that needs a recheck, take fresh reads at once.
                (Phase::Acting, true) => None,
                (Phase::Waiting(WaitFor::Evidence), _) if read == Read::Cached => None,
                (Phase::Waiting(WaitFor::Grace), _) => Some(DYING_POLL),
                _ => Some(SLOWEST_POLL),
            };
            let Some(slowest) = slowest else {
                read = Read::Fresh;
                continue;
            };
            read = Read::Cached;
            let usual = ((runtime::instant() - since) / 8).clamp(FASTEST_POLL, slowest);
            let due = self.next_poll(usual * observer.cloud.limits().poll_multiplier);
            loop {
                sleep_until(self.next_poll(FASTEST_POLL)).await;
                if runtime::instant() >= due || self.fingerprint(name) != seen {
                    break;
                }
            }
        }
    }

    /// Whatever in the cache could change the verdict.
    fn fingerprint(&self, name: &NodeName) -> impl PartialEq + use<'a> {
        let cache = self.cluster.view.read();
        let attachments: Vec<_> = cache.attachments_on(name).map(Arc::clone).collect();
        let paused = self.cluster.last_lease().map(|it| it.paused);
        (cache.node_info(name), attachments, paused)
    }

    /// Polls fall on a common grid of doubling steps, so that many nodes share each request.
    fn next_poll(&self, about: Duration) -> Instant {
        let step = 1 << about.as_secs().max(1).ilog2();
        let elapsed = (runtime::instant() - self.began).as_secs();
        self.began + Duration::from_secs((elapsed / step + 1) * step)
    }
}
