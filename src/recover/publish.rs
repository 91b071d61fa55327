//! ControllerPublishVolume: held while a detach of the pair may land, and sent again once a dead
//! holder is off the volume. Only the driver ever attaches.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tonic::Code;

use super::call::{Answer, Call, Ending, answer_by, first_verdict_by};
use super::hold::HOLD_POLL;
use super::report::{Deduplicator, Topic};
use super::{Phase, Recovery, Request, Status};
use crate::runtime::{self, before};
use crate::safety::{
    Access, Cause, ClusterFault, DetachCase, InstanceId, Lookup, Reason, VolumeId,
};

impl Recovery {
    pub async fn publish<C: Call>(
        self: &Arc<Self>,
        (volume, target): (VolumeId, InstanceId),
        access: Access,
        call: &C,
        deadline: Option<Instant>,
    ) -> Answer<C::Reply> {
        let answer_by = answer_by(deadline);
        let send = || self.send_when_clear(&volume, &target, call, deadline, answer_by);
        let reply = match send().await {
            Ok((ending, reply)) if ending.is_failure() => reply,
            Ok((_, reply)) => return Answer::Driver(reply),
            Err(reason) => return Answer::Busy(reason),
        };
        let failing_for = self.traffic.publish_failed(&volume, &target);
        match self
            .remove_other_holder((&volume, &target), access, failing_for, answer_by)
            .await
        {
            Ok(true) => match send().await {
                Ok((ending, reply))
                    if ending.is_failure() && self.cloud.behaviour().replays_errors =>
                {
                    Answer::Explained(reply, Reason::DriverReplays)
                }
                Ok((_, reply)) => Answer::Driver(reply),
                Err(reason) => Answer::Busy(reason),
            },
            Ok(false) => Answer::Driver(reply),
            Err(reason) => Answer::Explained(reply, reason),
        }
    }

    /// Whether another machine stood in the way of attaching to `target`, and no longer does.
    pub(super) async fn remove_other_holder(
        self: &Arc<Self>,
        (volume, target): (&VolumeId, &InstanceId),
        access: Access,
        failing_for: Duration,
        answer_by: Option<Instant>,
    ) -> Result<bool, Reason> {
        let cause = Cause::Publish(access);
        let read_by = answer_by
            .into_iter()
            .chain([first_verdict_by(failing_for)])
            .min();
        let holder = before(read_by, self.other_holder(volume, target))
            .await
            .unwrap_or(Ok(None));
        let Some(holder) =
            holder.inspect_err(|reason| self.report_refusal(volume, cause, reason))?
        else {
            return Ok(false);
        };
        let request = Request::new(DetachCase {
            volume: volume.clone(),
            holder: Some(holder),
            cause,
        });
        let latest = self
            .follow_for_failed_call(request, None, failing_for, answer_by)
            .await;
        match latest.phase {
            Phase::Done => Ok(!self.policy.dry_run),
            _ => Err(latest.reason),
        }
    }

    async fn send_when_clear<C: Call>(
        &self,
        volume: &VolumeId,
        target: &InstanceId,
        call: &C,
        deadline: Option<Instant>,
        answer_by: Option<Instant>,
    ) -> Result<(Ending, C::Reply), Reason> {
        let (mut deduplicator, mut latest) = (Deduplicator::default(), None);
        loop {
            // We mark, then look for a note; a detach notes, then looks for a mark. So at least
            // one of the two sees the other.
            let mut flight = self.traffic.publish_arrived(volume, target);
            let held = before(answer_by, self.hold(volume, target, &flight)).await;
            // The last look may be cut short, and then the one before it gives the reason.
            let unread = Reason::ClusterUnreadable(ClusterFault::NotSynced);
            let Some(reason) = held.unwrap_or_else(|| latest.take().or(Some(unread))) else {
                flight.ending = Ending::Lost;
                let (ending, reply) = call.send(deadline).await;
                flight.ending = ending;
                if ending == Ending::Answered(Code::Ok) {
                    flight.record_blindness(false);
                    self.memory.add_witness(volume, target);
                    self.metrics.stuck.clear(volume);
                }
                return Ok((ending, reply));
            };
            drop(flight);
            let status = Status::new(Phase::Waiting, reason.clone());
            if deduplicator.is_news(&status) {
                let topic = Topic {
                    cause: "publish",
                    volume: Some(volume),
                    instance: Some(target),
                    ..Topic::default()
                };
                self.tell(topic, &status);
            }
            if answer_by.is_some_and(|at| runtime::instant() + HOLD_POLL >= at) {
                return Err(reason);
            }
            latest = Some(reason);
            tokio::time::sleep(HOLD_POLL).await;
        }
    }

    /// The machine that stands, or just stood, in the way of attaching to `target`.
    async fn other_holder(
        &self,
        volume: &VolumeId,
        target: &InstanceId,
    ) -> Result<Option<InstanceId>, Reason> {
        let leaving = self.operations.holder(volume).filter(|it| it != target);
        let found = match self.cloud.volume(volume).await {
            Lookup::Found(found) => found,
            Lookup::NotFound => return Ok(None),
            Lookup::Failed(fault) => return Err(Reason::CloudUnreadable(fault)),
        };
        match found
            .attachments
            .into_iter()
            .find(|it| it.instance.as_ref() != Some(target))
        {
            Some(held) if held.instance.is_none() => Err(Reason::ManagedHolder(held)),
            Some(held) => Ok(held.instance),
            None => Ok(leaving),
        }
    }
}
