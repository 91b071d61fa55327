//! When to look at one suspect node again.

use std::time::{Duration, Instant};

use super::pace::{ClosePoll, Pace};
use crate::repair::Phase;
use crate::runtime;
use crate::safety::WaitFor;

/// A drain can be blocked for days, and maintenance announced weeks ahead. After this long we poll
/// more slowly, and still notice a death by the kubelet's silence.
const CLOSE_POLLS_LAST: Duration = Duration::from_secs(10 * 60);

/// What one step showed, as far as the time of the next depends on it.
pub struct Look {
    pub phase: Phase,
    /// The end of the wait, unless that was before the step began.
    pub until: Option<Instant>,
    pub has_changed_cluster: bool,
    pub is_dying: bool,
    /// The notices on the Node, while its kubelet is not silent.
    pub notices: Vec<&'static str>,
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

pub struct Schedule<'a> {
    pace: &'a Pace,
    last_news: Instant,
    previous: Option<Look>,
    close_poll: Option<ClosePoll<'a>>,
}

impl<'a> Schedule<'a> {
    pub fn new(pace: &'a Pace) -> Self {
        Self {
            pace,
            last_news: runtime::instant(),
            previous: None,
            close_poll: None,
        }
    }

    /// The time between two looks where nothing calls for close polls.
    pub fn backed_off(&self) -> Duration {
        self.pace.backed_off(runtime::instant() - self.last_news)
    }

    /// When the look after this one is due.
    pub fn next_after(&mut self, look: Look) -> Instant {
        let (pace, now) = (self.pace, runtime::instant());
        if (self.previous.as_ref()).is_some_and(|it| look.is_news_after(it)) {
            self.last_news = now;
        }
        let is_recent = now - self.last_news < CLOSE_POLLS_LAST;
        // A step that acts without changing the cluster has stopped the machine.
        let awaits_fence = matches!(look.phase, Phase::Waiting(WaitFor::Silence) | Phase::Acting);
        // First, so that this node is not counted twice.
        self.close_poll = None;
        if look.is_dying && is_recent {
            self.close_poll = Some(pace.dying());
        } else if look.is_dying || is_recent && (awaits_fence || !look.notices.is_empty()) {
            self.close_poll = Some(pace.suspect());
        }
        let due = pace.next_poll(match &self.close_poll {
            Some(it) if awaits_fence => it.every.min(self.backed_off()),
            Some(it) => it.every,
            None => self.backed_off(),
        });
        let wait_ends = look.until.filter(|_| awaits_fence);
        self.previous = Some(look);
        wait_ends.map_or(due, |it| it.min(due))
    }
}
