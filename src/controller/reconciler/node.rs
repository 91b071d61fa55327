//! Follows one suspect node until it is well again or its volumes have left.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Reconciler;
use super::pace::FASTEST_POLL;
use crate::cluster::Read;
use crate::repair::{NodeRelease, Phase};
use crate::runtime::{self, sleep_until};
use crate::safety::{NodeEvidence, NodeName, State, WaitFor};

/// A drain can be blocked for days, and maintenance announced weeks ahead. After this long we poll
/// more slowly, and still notice a death by the kubelet's silence.
const CLOSE_POLLS_LAST: Duration = Duration::from_secs(10 * 60);

/// What one step showed, as far as the time of the next depends on it.
struct Look {
    phase: Phase,
    until: Option<Instant>,
    has_changed_cluster: bool,
    is_dying: bool,
    /// The notices on the Node, while its kubelet is not silent.
    notices: Vec<&'static str>,
}

impl<'a> Reconciler<'a> {
    pub(super) async fn watch_node(&self, name: &NodeName) {
        let (pace, mut since) = (&self.pace, runtime::instant());
        let mut release = NodeRelease::new(self.repair, name, Some(&self.leader));
        let (mut read, mut previous, mut last_fresh) = (Read::Cached, None::<Look>, None);
        let mut close_poll = None;
        loop {
            let seen = self.fingerprint(name);
            // Boxed, since a stalled control plane has us follow every node, mostly asleep.
            let look = Box::pin(self.look(name, read, &mut release)).await;
            let now = runtime::instant();
            let needs_recheck = look.phase == Phase::Waiting(WaitFor::Evidence);
            // A machine can be stuck in Dying for hours. We go on asking the cloud about it, but do
            // not read all of its node afresh each time.
            let is_unchanged = look.is_dying
                && (last_fresh.as_ref()).is_some_and(|(it, due)| *it == seen && now < *due);
            if look.phase == Phase::Done {
                return;
            } else if look.has_changed_cluster
                || needs_recheck && read == Read::Cached && !is_unchanged
            {
                read = Read::Fresh;
                continue;
            }
            if previous.is_some_and(|it| look.is_news_after(&it)) {
                since = now;
            }
            let usual = pace.backed_off(now - since);
            if read == Read::Fresh {
                last_fresh =
                    (look.is_dying).then(|| (self.fingerprint(name), pace.next_poll(usual)));
            }
            let is_recent = now - since < CLOSE_POLLS_LAST;
            // A step that acts without changing the cluster has stopped the machine.
            let awaits_fence =
                matches!(look.phase, Phase::Waiting(WaitFor::Silence) | Phase::Acting);
            drop(close_poll.take());
            close_poll = match () {
                () if look.is_dying && is_recent => Some(pace.dying()),
                () if look.is_dying => Some(pace.suspect()),
                () if is_recent && (awaits_fence || !look.notices.is_empty()) => {
                    Some(pace.suspect())
                }
                () => None,
            };
            let every = match &close_poll {
                Some(it) if awaits_fence => it.every.min(usual),
                Some(it) => it.every,
                None => usual,
            };
            let ends = look.until.filter(|it| awaits_fence && *it > now);
            let due = pace.next_poll(every);
            let due = ends.map_or(due, |it| it.min(due));
            (read, previous) = (Read::Cached, Some(look));
            loop {
                sleep_until(pace.next_poll(FASTEST_POLL).min(due)).await;
                if runtime::instant() >= due || self.fingerprint(name) != seen {
                    break;
                }
            }
        }
    }

    async fn look(&self, name: &NodeName, read: Read, release: &mut NodeRelease<'_>) -> Look {
        let evidence = self.repair.observer.node_evidence(name, read).await;
        let machines = evidence.iter().flat_map(|it| &it.machines);
        let mut states = machines.filter_map(|it| Some(it.lookup.found()?.state));
        let is_dying = states.any(|it| it == State::Dying);
        let is_heard = |it: &&NodeEvidence| !it.is_silent(self.repair.now()) && !it.held.is_empty();
        let heard = evidence
            .iter()
            .filter(is_heard)
            .flat_map(|it| &it.node_info);
        let notices = heard.flat_map(|it| it.node.notices.clone()).collect();
        let decision = Box::pin(release.step(evidence)).await;
        Look {
            phase: decision.phase,
            until: decision.until,
            has_changed_cluster: !decision.changes.is_empty(),
            is_dying,
            notices,
        }
    }

    /// Whatever in the cache could change the verdict. Each heartbeat of a node that is being
    /// drained would otherwise cost a request to the cloud.
    fn fingerprint(&self, name: &NodeName) -> impl PartialEq + use<'a> {
        let (cache, now) = (self.cluster.view.read(), self.repair.now());
        let attachments: Vec<_> = cache.attachments_on(name).map(Arc::clone).collect();
        let paused = self.cluster.last_lease().map(|it| it.paused);
        let node = cache.node_info(name).map(|mut it| {
            let is_overdue = it.heartbeat.map(|it| it.is_overdue(now));
            it.heartbeat = it.heartbeat.filter(|_| it.is_released());
            (it, is_overdue)
        });
        (node, attachments, paused)
    }
}

impl Look {
    /// Whether something has begun whose end we want to see soon: a notice, a silence after a
    /// notice, a shutdown, a stop of ours, or the detaches from a machine that has had its grace.
    fn is_news_after(&self, earlier: &Self) -> bool {
        let had_grace = Phase::Waiting(WaitFor::Grace);
        self.notices != earlier.notices
            || self.is_dying && !earlier.is_dying
            || self.phase == Phase::Acting
            || earlier.phase == had_grace && self.phase == Phase::Waiting(WaitFor::NextTry)
    }
}
