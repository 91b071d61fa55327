//! The loop's own steps, one at a time, for a command that a person runs.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::OptionFuture;

use super::Reconciler;
use super::node::NodeState;
use crate::cluster::{Outcome, Read, Subject, Update, unless_passing};
use crate::recover::report::{Deduplicator, Topic};
use crate::recover::{Phase, Recovery, Request, Status};
use crate::runtime;
use crate::safety::{
    AttachmentName, Change, ClusterFault, DetachEvidence, InstanceId, Lookup, NodeEvidence,
    NodeName, Pod, Reason, Stop, StopOrder, Verdict, Volume, VolumeAttachment, VolumeId,
    decide_release, decide_stop, decide_withdrawal, preview_drift,
};

pub struct ByHand {
    patrol: Reconciler,
    node_state: NodeState,
}

/// The node and the volume that a change concerns, and on which it is put on record.
type About<'a> = (Option<&'a NodeName>, Option<&'a VolumeId>);

pub struct Withdrawal {
    pub detach: DetachEvidence,
    pub node: Option<NodeEvidence>,
    pub verdict: Verdict<Vec<Change>>,
}

impl ByHand {
    /// `None` with no cluster.
    pub fn new(recovery: &Arc<Recovery>) -> Option<Self> {
        Some(Self {
            patrol: Reconciler::new(recovery, recovery.cluster.as_ref()?),
            node_state: NodeState::default(),
        })
    }

    pub fn recovery(&self) -> &Arc<Recovery> {
        &self.patrol.recovery
    }

    pub async fn examine_node(
        &self,
        name: &NodeName,
    ) -> Outcome<(NodeEvidence, Verdict<Vec<Change>>)> {
        let (recovery, evidence) = (
            self.recovery(),
            self.patrol.observe_node(name, Read::Fresh).await?,
        );
        let verdict = decide_release(&evidence, &recovery.policy, recovery.runtime.now());
        Ok((evidence, verdict))
    }

    /// What the loop would do about `disk`, had it seen the same on an earlier sweep. Done only if a
    /// second read shows that the volume has moved on.
    pub async fn examine_drift(
        &self,
        name: &AttachmentName,
        disk: &Lookup<Volume>,
    ) -> Outcome<Option<Verdict<()>>> {
        let attachment = self.patrol.cluster.view.read().attachment(name).cloned();
        let Some(first) = attachment.and_then(|it| self.patrol.suspect(&it, disk)) else {
            return Ok(None);
        };
        let (recovery, evidence) = (self.recovery(), self.patrol.observe_drift(first).await?);
        Ok(Some(preview_drift(
            &evidence,
            &recovery.policy,
            recovery.runtime.now(),
        )))
    }

    /// Takes the next step of the node's release.
    pub async fn release(&mut self, name: &NodeName) -> Status {
        let began = self.patrol.began;
        match self
            .patrol
            .look_at_node(name, Read::Fresh, &mut self.node_state, began)
            .await
        {
            (_, Some(Err(ClusterFault::Conflict))) => Status::reading(),
            (status, Some(Err(fault))) => Status::new(
                Phase::Refused,
                Reason::ChangeFailed(format!("{}: {fault}", status.reason.code())),
            ),
            (status, _) => status,
        }
    }

    pub async fn examine_stop(
        &self,
        name: &NodeName,
        mut order: StopOrder,
    ) -> Outcome<Verdict<Stop>> {
        let recovery = self.recovery();
        let evidence = self.patrol.observe_node(name, Read::Fresh).await?;
        let running = evidence
            .machines
            .iter()
            .find_map(|it| it.lookup.found().filter(|it| it.running));
        let local_disks =
            OptionFuture::from(running.map(|it| recovery.cloud.has_local_disks(it))).await;
        order.local_disks = local_disks.and_then(Result::ok);
        Ok(decide_stop(
            &evidence,
            &order,
            &recovery.policy,
            recovery.runtime.now(),
        ))
    }

    pub async fn stop(&self, name: &NodeName, order: StopOrder) -> Outcome<Status> {
        let (status, permit) = self.patrol.weigh(self.examine_stop(name, order).await?);
        let Some(permit) = permit else {
            return Ok(status);
        };
        let status = match self.recovery().cloud.stop(permit).await {
            Ok(()) => status,
            Err(fault) => Status::new(Phase::Refused, Reason::ChangeFailed(fault.to_string())),
        };
        self.patrol
            .tell(self.topic((Some(name), None), None), &status);
        Ok(status)
    }

    fn topic<'a>(&self, (node, volume): About<'a>, pod: Option<&Pod>) -> Topic<'a> {
        let mut subjects = Vec::from_iter(node.cloned().map(Subject::Node));
        subjects.extend(volume.iter().flat_map(|it| self.recovery().claims_of(it)));
        subjects.extend(pod.map(Subject::from));
        Topic {
            cause: "operator",
            node,
            volume,
            evidence: pod.map(|it| format!("the pod {it} uses the volume")),
            subjects,
            ..Topic::default()
        }
    }

    /// The one machine that Kubernetes has the volume on, or is taking it off.
    pub fn supposed_holder(&self, volume: &VolumeId) -> Option<InstanceId> {
        let mut attachments = self.patrol.cluster.view.read().attachments_of(volume);
        attachments.retain(|it| it.attached || it.deleting);
        match attachments.as_slice() {
            [only] => only.instance().cloned(),
            _ => None,
        }
    }

    pub async fn examine_withdrawal(&self, request: &Request) -> Outcome<Withdrawal> {
        let recovery = self.recovery();
        let attachments = self
            .patrol
            .cluster
            .view
            .read()
            .attachments_of(&request.case.volume);
        let on_holder = attachments
            .iter()
            .find(|it| it.instance() == request.case.holder.as_ref());
        let node = on_holder.map(|it| self.patrol.observe_node(&it.node, Read::Fresh));
        let node = OptionFuture::from(node).await.transpose()?;
        let (detach, _) = recovery.examine(request).await;
        let verdict = decide_withdrawal(
            &detach,
            node.as_ref(),
            &recovery.policy,
            recovery.runtime.now(),
        );
        Ok(Withdrawal {
            detach,
            node,
            verdict,
        })
    }

    /// Makes those of the permitted changes that are `agreed`, stopping at the first that fails.
    pub async fn carry_out(
        &self,
        verdict: Verdict<Vec<Change>>,
        about: About<'_>,
        agreed: impl Fn(&Change) -> bool,
        mut made: impl FnMut(&Change),
    ) -> Outcome<()> {
        let (status, Some(permit)) = self.patrol.weigh(verdict) else {
            return Ok(());
        };
        for permit in permit.split().filter(|it| agreed(it.action())) {
            let change = permit.action().clone();
            let result = self.patrol.cluster.api.change(permit).await;
            let told = match (&result, &status.reason) {
                // Someone was quicker, and nothing was written.
                (Err(ClusterFault::Conflict), _) => return result,
                (Err(fault), _) => {
                    let reason = Reason::ChangeFailed(format!("{}: {fault}", change.code()));
                    Status::new(Phase::Refused, reason)
                }
                (Ok(()), Reason::Withdraw(machine)) if change.pod().is_some() => {
                    Status::new(Phase::Acting, Reason::DeletePods(machine.clone()))
                }
                (Ok(()), _) => status.clone(),
            };
            self.patrol.tell(self.topic(about, change.pod()), &told);
            result?;
            made(&change);
        }
        Ok(())
    }

    /// Reads an attachment again. No watch does it for us, and a detach goes by the cache as it waits.
    pub async fn refresh(&self, name: &AttachmentName) -> Outcome<Option<Arc<VolumeAttachment>>> {
        let cluster = &self.patrol.cluster;
        let attachment = cluster.api.attachment(name).await?;
        cluster
            .view
            .apply(Update::Attachment(name.clone(), attachment.clone()));
        Ok(attachment.map(Arc::new))
    }

    /// Returns once `attachment` is gone, detaching it and dropping its finalizer from `from` on.
    pub async fn see_off(&self, attachment: &VolumeAttachment, from: Instant) -> Outcome<()> {
        let (since, mut deduplicator) = (runtime::instant(), Deduplicator::default());
        let gone = async {
            let is_it = |it: Arc<VolumeAttachment>| it.uid == attachment.uid;
            while unless_passing(self.refresh(&attachment.name).await)?
                .is_none_or(|it| it.is_some_and(is_it))
            {
                tokio::time::sleep(Duration::from_millis(500)).await;
            }
            Ok(())
        };
        let finish = async {
            let Some((volume, _)) = self.patrol.volume_of(attachment) else {
                return std::future::pending().await;
            };
            runtime::sleep_until(from).await;
            loop {
                let finish =
                    (self.patrol).finish_detach(attachment, &volume, since, &mut deduplicator);
                unless_passing(finish.await)?;
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        };
        tokio::select! {
            result = gone => result,
            result = finish => result,
        }
    }
}
