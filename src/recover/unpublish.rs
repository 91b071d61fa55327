//! ControllerUnpublishVolume: the driver first, and the cloud if it fails or hangs.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use tonic::Code;

use super::call::{Answer, Call, Ending, answer_by};
use super::operation::Replay;
use super::traffic::Pair;
use super::{Phase, Recovery, Request, Status};
use crate::runtime::{self, before, sleep_until};
use crate::safety::limits::{LATE_LANDING, PLAIN_GRACE};
use crate::safety::{Cause, DetachCase, InstanceId, Reason, StateSource, VolumeId};

/// While the driver hangs and we may not act, we look again: the machine may die meanwhile.
const LOOK_AGAIN: Duration = Duration::from_secs(10);

/// By this time an attacher's retries are minutes apart, and the driver can afford them.
const SPARED_FOR: Duration = Duration::from_secs(10 * 60);

/// From a driver whose detaches are slow, an OK sooner than this means that it was already done.
const TOO_QUICK_TO_DETACH: Duration = Duration::from_secs(5);

/// Kept back from a call's time, for the note that must come before our own OK.
const TIME_TO_NOTE: Duration = Duration::from_secs(1);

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
            ..Request::new(DetachCase {
                volume,
                holder,
                cause: Cause::Unpublish,
            })
        };
        self.look_for_unseen_call(&pair);
        let answer_by = answer_by(deadline);
        let answer = match self.spare_driver(&request, answer_by).await {
            Some(reason) => Ok(Answer::Busy(reason)),
            None => tokio::select! {
                biased;
                (ending, reply) = self.send_unpublish(pair.clone(), &*call, deadline) => Err((ending, reply)),
                // A driver's listing cannot speak against a call that it is still working on.
                answer = self.outrun_driver(&request, &call, answer_by),
                    if self.cloud.capabilities().state_source == StateSource::Cloud => Ok(answer),
            },
        };
        let answer = match answer {
            Ok(answer) => answer,
            Err((Ending::Answered(Code::Ok), reply)) => {
                let found_it_done = self.cloud.behaviour().slow_detach.is_some()
                    && runtime::instant() < request.asked_at + TOO_QUICK_TO_DETACH;
                self.traffic.driver_detached(pair.clone(), found_it_done);
                self.operations.forget_replay(&request.case);
                self.metrics.stuck.clear(&request.case.volume);
                return self.say_ok(pair, Answer::Driver(reply), deadline).await;
            }
            Err((ending, reply)) if ending.is_failure() => {
                self.after_failure(request, &call, reply, answer_by).await
            }
            Err((ending, reply)) => {
                // The driver is stuck in an earlier call, and a forced detach may free it.
                if ending == Ending::Answered(Code::Aborted)
                    && runtime::instant() >= self.overdue_at(&request)
                {
                    self.pursue_unless_occupied(request, Some(replay(&call)));
                }
                Answer::Driver(reply)
            }
        };
        match answer {
            Answer::Detached => self.say_ok(pair, answer, deadline).await,
            _ => answer,
        }
    }

    async fn send_unpublish<C: Call>(
        &self,
        pair: Pair,
        call: &C,
        deadline: Option<Instant>,
    ) -> (Ending, C::Reply) {
        let mut flight = self.traffic.unpublish_sent(pair);
        let (ending, reply) = call.send(deadline).await;
        flight.ending = ending;
        (ending, reply)
    }

    async fn say_ok<R>(&self, pair: Pair, ok: Answer<R>, deadline: Option<Instant>) -> Answer<R> {
        let is_checked = self.await_first_listing(&pair, deadline).await;
        if let (volume, Some(holder)) = &pair
            && let Err(reason) = self.record_late_detach(volume, holder, deadline).await
        {
            return Answer::Busy(reason);
        }
        // A call that died with the last sidecar cannot be ruled out, so we act as if there was one.
        let unseen_lands_by = (!is_checked).then_some(self.started + LATE_LANDING);
        self.traffic.unpublish_succeeded(pair, unseen_lands_by);
        ok
    }

    /// When the driver has had its time for this detach, over all of its calls.
    fn overdue_at(&self, request: &Request) -> Instant {
        request.driver_asked_since.unwrap_or(request.asked_at) + self.driver_patience()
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
        let spares = self.cloud.behaviour().counts_failures && !self.policy.dry_run;
        if !(spares && is_recent && self.operations.is_detaching(&request.case)) {
            return None;
        }
        // The driver may see what we cannot, or succeed where we have failed.
        let is_stalled =
            |it: &Status| it.reason.is_fault() || matches!(it.reason, Reason::DetachRefused(_));
        let mut latest = Status::reading();
        let followed = self.follow_until(request.clone(), None, &mut latest, None, is_stalled);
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
        let since = request.driver_asked_since.unwrap_or(request.asked_at);
        let failing_for = runtime::instant() - since;
        let latest = self
            .follow_for_failed_call(request, Some(replay(call)), failing_for, answer_by)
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
        let (overdue, pending_long) = (self.overdue_at(request), request.asked_at + PLAIN_GRACE);
        let mut look_at = match answer_by {
            _ if self.is_under_way(request) => request.asked_at,
            // Calls too short to be pending for long themselves count together.
            Some(at) => at.min(pending_long).max(overdue),
            None => pending_long.max(overdue),
        };
        if answer_by.is_some_and(|at| look_at > at) {
            return std::future::pending().await;
        }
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
                Phase::Done => {
                    self.let_driver_finish(request, &latest, answer_by).await;
                    return Answer::Detached;
                }
                Phase::Acting | Phase::Waiting if self.is_worth_telling(request, &latest) => {
                    return Answer::Busy(latest.reason);
                }
                Phase::Acting | Phase::Waiting | Phase::Refused => {}
            }
            look_at = runtime::instant() + LOOK_AGAIN;
            if answer_by.is_some_and(|at| look_at + LOOK_AGAIN / 5 > at) {
                return std::future::pending().await;
            }
        }
    }

    /// Gives a driver time to notice that its detach is done, where cutting its call short would
    /// only hold up the next attach.
    async fn let_driver_finish(
        &self,
        request: &Request,
        done: &Status,
        answer_by: Option<Instant>,
    ) {
        let (DetachCase { volume, holder, .. }, now) = (&request.case, runtime::instant());
        let lands_by = |it| self.traffic.detach_lands_by(volume, it);
        let is_held_anyway = holder.as_ref().and_then(lands_by).is_some();
        // We would hold an attach to this machine, in case the call's detach lands late. The driver
        // gets as long again as it has had, since drivers poll ever more slowly.
        let for_hold =
            (done.was_healthy && !is_held_anyway).then(|| now + (now - request.asked_at));
        // This kind of driver keeps the volume locked until its next poll, even if it is cancelled.
        let for_lock = (self.cloud.behaviour().slow_detach).map(|it| request.asked_at + it);
        if let Some(until) = for_hold.max(for_lock) {
            sleep_until(answer_by.map_or(until, |at| until.min(at - TIME_TO_NOTE))).await;
        }
    }

    /// Whether to end the driver's call just before its deadline, to say what we are doing. While
    /// we only look on, the driver keeps its last moments.
    fn is_worth_telling(&self, request: &Request, latest: &Status) -> bool {
        let looks_on = matches!(
            latest.reason,
            Reason::Reading
                | Reason::Occupied
                | Reason::Confirming
                | Reason::PublishInFlight
                | Reason::DetachRunning(_)
        );
        !looks_on || self.operations.is_detaching(&request.case)
    }
}

fn replay<C: Call>(call: &Arc<C>) -> Replay {
    let call = Arc::clone(call);
    Box::new(move |deadline| async move { call.send(Some(deadline)).await.0 }.boxed())
}
