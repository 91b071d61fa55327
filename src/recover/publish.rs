//! ControllerPublishVolume: held while a detach of the pair may land, and sent again once a dead
//! holder is off the volume. Only the driver ever attaches.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tonic::Code;

use super::call::{Answer, Call, Ending, answer_by};
use super::{Phase, Recovery, Request, Status};
use crate::host::{self, before};
use crate::safety::{Access, Case, Cause, InstanceId, Lookup, Reason, VolumeId};

const HOLD_POLL: Duration = Duration::from_millis(500);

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
        let holder = match before(answer_by, self.other_holder(&volume, &target)).await {
            Some(Ok(Some(holder))) => holder,
            Some(Ok(None)) | None => return Answer::Driver(reply),
            Some(Err(reason)) => {
                self.report_refusal(&volume, Cause::Publish(access), &reason);
                return Answer::Explained(reply, reason);
            }
        };
        let case = Case {
            volume: volume.clone(),
            holder: Some(holder),
            cause: Cause::Publish(access),
        };
        let mut latest = Status::reading();
        before(
            answer_by,
            self.follow(Request::new(case), None, &mut latest),
        )
        .await;
        match latest.phase {
            Phase::Done if self.policy.dry_run => Answer::Driver(reply),
            Phase::Done => send()
                .await
                .map_or_else(Answer::Busy, |(_, reply)| Answer::Driver(reply)),
            _ => Answer::Explained(reply, latest.reason),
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
        loop {
            // We mark, then look for a note; a detach notes, then looks for a mark. So at least
            // one of the two sees the other.
            let mut flight = self.traffic.publish_arrived(volume, target);
            let Some(note) = self
                .note(volume)
                .filter(|it| it.holds(target, self.host.now()))
            else {
                flight.ending = Ending::Lost;
                let (ending, reply) = call.send(deadline).await;
                flight.ending = ending;
                if ending == Ending::Answered(Code::Ok) {
                    self.memory.add_witness(volume, target);
                }
                return Ok((ending, reply));
            };
            drop(flight);
            if answer_by.is_some_and(|at| host::instant() + HOLD_POLL >= at) {
                return Err(note.reason());
            }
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
