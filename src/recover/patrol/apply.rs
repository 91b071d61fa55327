//! Carries out a verdict that permits changes to the cluster.

use super::Reconciler;
use crate::cluster::{Outcome, Subject};
use crate::recover::report::Topic;
use crate::recover::{Phase, Status};
use crate::safety::{Change, ClusterFault, Next, Permit, Reason, Verdict};

pub(super) type Granted = Option<Permit<Vec<Change>>>;

impl Reconciler {
    /// What to report of a verdict, and its permit if we may use it.
    pub(super) fn weigh<A>(
        &self,
        Verdict { next, reason }: Verdict<A>,
    ) -> (Status, Option<Permit<A>>) {
        let (phase, permit) = match next {
            Next::Act(_) | Next::Prepare(_) if self.recovery.policy.dry_run => {
                return (
                    Status::new(Phase::Refused, Reason::DryRun(reason.into())),
                    None,
                );
            }
            Next::Act(permit) => (Phase::Acting, Some(permit)),
            Next::Prepare(_) | Next::Recheck => return (Status::reading(), None),
            Next::Wait(_) => (Phase::Waiting, None),
            Next::Done(_) => (Phase::Done, None),
            Next::Refuse => (Phase::Refused, None),
        };
        (Status::new(phase, reason), permit)
    }

    /// Makes each change, and gives the last failure. One failure does not stop the rest:
    /// none depends on another.
    pub(super) async fn apply<'a>(
        &self,
        granted: Granted,
        topic: impl Fn() -> Topic<'a>,
    ) -> Outcome<()> {
        let mut complete = Ok(());
        for permit in granted.into_iter().flat_map(Permit::split) {
            let (code, pod) = (
                permit.action().code(),
                permit.action().pod().map(Subject::from),
            );
            let result = self.cluster.api.change(permit).await;
            self.recovery.metrics.actions.taken(code, result.is_ok());
            complete = result.clone().and(complete);
            // A conflict means that someone was quicker, and the next look will show what they did.
            if let Some(fault) = result.err().filter(|it| *it != ClusterFault::Conflict) {
                let status = Status::new(
                    Phase::Refused,
                    Reason::ChangeFailed(format!("{code}: {fault}")),
                );
                let mut topic = topic();
                topic.subjects.extend(pod);
                self.recovery.tell(topic, &status);
            }
        }
        complete
    }

    /// Puts a decision on record, and counts the action that a dry run withheld.
    pub(super) fn tell(&self, topic: Topic<'_>, status: &Status) {
        if let Reason::DryRun(action) = &status.reason {
            self.recovery.metrics.actions.dry_run(action.code());
        }
        self.recovery.tell(topic, status);
    }
}
