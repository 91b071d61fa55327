//! ControllerPublishVolume: held while a detach of the pair may land, and sent again once a dead
//! holder is off the volume. Only the driver ever attaches.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tonic::Code;

use super::call::{Answer, Call, Ending, answer_by};
use super::report::{Narrator, Topic};
use super::traffic::Flight;
use super::{Phase, Recovery, Request, Status};
use crate::cluster::Feature;
use crate::host::{self, before};
use crate::safety::limits::{CLOCK_SKEW, NOTE_LIFE};
use crate::safety::{Access, Case, Cause, ClusterFault, InstanceId, Lookup, Reason, VolumeId};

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
        match self
            .remove_other_holder(&volume, &target, access, answer_by)
            .await
        {
            Ok(true) => match send().await {
                Ok((ending, reply))
                    if ending.is_failure() && self.cloud.quirks().replays_errors =>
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
        volume: &VolumeId,
        target: &InstanceId,
        access: Access,
        answer_by: Option<Instant>,
    ) -> Result<bool, Reason> {
        let cause = Cause::Publish(access);
        let holder = before(answer_by, self.other_holder(volume, target))
            .await
            .unwrap_or(Ok(None));
        let Some(holder) =
            holder.inspect_err(|reason| self.report_refusal(volume, cause, reason))?
        else {
            return Ok(false);
        };
        let request = Request::new(Case {
            volume: volume.clone(),
            holder: Some(holder),
            cause,
        });
        let mut latest = Status::reading();
        before(answer_by, self.follow(request, None, &mut latest)).await;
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
        let (mut narrator, mut latest) = (Narrator::default(), None);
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
                    flight.blind_for(false);
                    self.memory.add_witness(volume, target);
                    self.metrics.stuck.clear(volume);
                }
                return Ok((ending, reply));
            };
            drop(flight);
            let status = Status::new(Phase::Waiting, reason.clone());
            if narrator.is_news(&status) {
                let topic = Topic {
                    cause: "publish",
                    volume: Some(volume),
                    instance: Some(target),
                    ..Topic::default()
                };
                self.tell(topic, &status);
            }
            if answer_by.is_some_and(|at| host::instant() + HOLD_POLL >= at) {
                return Err(reason);
            }
            latest = Some(reason);
            tokio::time::sleep(HOLD_POLL).await;
        }
    }

    /// Why this Publish must wait, if it must.
    async fn hold(
        &self,
        volume: &VolumeId,
        target: &InstanceId,
        flight: &Flight<'_>,
    ) -> Option<Reason> {
        let stored = self.stored_note(volume).await;
        let blind_for = flight.blind_for(stored.is_err());
        let own = self.own_note(volume);
        let mut notes = own.iter().chain(stored.iter().flatten());
        if let Some(note) = notes.find(|it| it.holds(target, self.host.now())) {
            return Some(note.reason());
        }
        match stored {
            Ok(_) => None,
            // Replicas share their rights, and one that may not read PVs writes no notes either.
            // A single refusal does not show that: the roles may be being replaced.
            Err(_) if (self.cluster.as_ref()).is_some_and(|it| !it.can(Feature::Observe)) => None,
            // A note from before this Publish has expired, and the VolumeAttachment behind the
            // Publish stops any later detach. So our own trouble cannot block attaches for ever.
            Err(_) if blind_for >= NOTE_LIFE + CLOCK_SKEW => None,
            Err(fault) => Some(Reason::ClusterUnreadable(fault)),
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
