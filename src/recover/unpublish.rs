//! ControllerUnpublishVolume: the driver first, and the cloud if it fails or hangs.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use tonic::Code;

use super::call::{Answer, Call, Ending, answer_by};
use super::operation::Replay;
use super::{Phase, Recovery, Request, Status};
use crate::host::{self, before, sleep_until};
use crate::safety::limits::PLAIN_GRACE;
use crate::safety::{Case, Cause, InstanceId, Reason, VolumeId, Witness};

/// While the driver hangs and we may not act, we look again: the machine may die meanwhile.
const LOOK_AGAIN: Duration = Duration::from_secs(10);

/// By this time an attacher's retries are minutes apart, and the driver can afford them.
const SPARED_FOR: Duration = Duration::from_secs(10 * 60);

impl Recovery {
    pub async fn unpublish<C: Call>(
        self: &Arc<Self>,
        volume: VolumeId,
        holder: Option<InstanceId>,
        call: Arc<C>,
        deadline: Option<Instant>,
    ) -> Answer<C::Reply> {
        let pair = (volume.clone(), holder.clone());
        let request = Request {
            driver_asked_since: Some(self.traffic.unpublish_arrived(pair.clone())),
            ..Request::new(Case {
                volume,
                holder,
                cause: Cause::Unpublish,
            })
        };
        let answer_by = answer_by(deadline);
        let answer = match self.spare_driver(&request, answer_by).await {
            Some(reason) => Ok(Answer::Busy(reason)),
            None => tokio::select! {
                biased;
                (ending, reply) = call.send(deadline) => Err((ending, reply)),
                // A driver's listing cannot speak against a call that it is still working on.
                answer = self.outrun_driver(&request, &call, answer_by),
                    if self.cloud.conduct().witness == Witness::Cloud => Ok(answer),
            },
        };
        let answer = match answer {
            Ok(answer) => answer,
            Err((Ending::Answered(Code::Ok), reply)) => {
                self.traffic.unpublish_succeeded(pair);
                self.operations.forget_replay(&request.case);
                self.metrics.stuck.clear(&request.case.volume);
                return Answer::Driver(reply);
            }
            Err((ending, reply)) if ending.is_failure() => {
                self.after_failure(request, &call, reply, answer_by).await
            }
            Err((ending, reply)) => {
                // The driver is stuck in an earlier call, and a forced detach may free it.
                if ending == Ending::Answered(Code::Aborted)
                    && is_overdue(&request, host::instant())
                {
                    self.pursue_unless_occupied(request, Some(replay(&call)));
                }
                Answer::Driver(reply)
            }
        };
        if matches!(answer, Answer::Detached) {
            self.traffic.unpublish_succeeded(pair);
        }
        answer
    }

    /// A driver that counts its failures gets no retry while our own detach is under way. Returns
    /// why, if that outlasts the call.
    async fn spare_driver(
        self: &Arc<Self>,
        request: &Request,
        answer_by: Option<Instant>,
    ) -> Option<Reason> {
        let is_recent =
            (request.driver_asked_since).is_some_and(|it| request.asked_at < it + SPARED_FOR);
        let spares = self.cloud.quirks().counts_failures && !self.policy.dry_run;
        if !(spares && is_recent && self.is_under_way(request)) {
            return None;
        }
        // The driver may see what we cannot.
        let is_blind = |it: &Status| {
            matches!(
                it.reason,
                Reason::CloudUnreadable(_) | Reason::ClusterUnreadable(_)
            )
        };
        let mut latest = Status::reading();
        let followed = self.follow_until(request.clone(), None, &mut latest, is_blind);
        before(answer_by, followed)
            .await
            .is_none()
            .then_some(latest.reason)
    }

    fn is_under_way(&self, Request { case, .. }: &Request) -> bool {
        case.holder.is_some() && self.operations.holder(&case.volume) == case.holder
    }

    async fn after_failure<C: Call>(
        self: &Arc<Self>,
        request: Request,
        call: &Arc<C>,
        reply: C::Reply,
        answer_by: Option<Instant>,
    ) -> Answer<C::Reply> {
        let mut latest = Status::reading();
        before(
            answer_by,
            self.follow(request, Some(replay(call)), &mut latest),
        )
        .await;
        match latest.phase {
            Phase::Done if self.policy.dry_run => {
                Answer::Explained(reply, Reason::DryRun(latest.reason.into()))
            }
            Phase::Done => Answer::Detached,
            _ => Answer::Explained(reply, latest.reason),
        }
    }

    /// Runs beside a pending call, and ends only if we have a better answer than waiting for it.
    async fn outrun_driver<C: Call>(
        self: &Arc<Self>,
        request: &Request,
        call: &Arc<C>,
        answer_by: Option<Instant>,
    ) -> Answer<C::Reply> {
        let mut look_at = match answer_by {
            _ if self.is_under_way(request) => request.asked_at,
            // Calls too short to be pending for long themselves count together.
            Some(at) if is_overdue(request, at) => at.min(request.asked_at + PLAIN_GRACE),
            _ => request.asked_at + PLAIN_GRACE,
        };
        loop {
            sleep_until(look_at).await;
            let mut latest = Status::reading();
            before(
                answer_by,
                self.follow(request.clone(), Some(replay(call)), &mut latest),
            )
            .await;
            match latest.phase {
                _ if self.policy.dry_run => {}
                Phase::Done => return Answer::Detached,
                Phase::Acting | Phase::Waiting => return Answer::Busy(latest.reason),
                Phase::Refused => {}
            }
            look_at = host::instant() + LOOK_AGAIN;
            if answer_by.is_some_and(|at| look_at + LOOK_AGAIN / 5 > at) {
                return std::future::pending().await;
            }
        }
    }
}

fn is_overdue(request: &Request, at: Instant) -> bool {
    request
        .driver_asked_since
        .is_some_and(|since| at >= since + PLAIN_GRACE)
}

fn replay<C: Call>(call: &Arc<C>) -> Replay {
    let call = Arc::clone(call);
    Box::new(move |deadline| async move { call.send(Some(deadline)).await.0 }.boxed())
}
