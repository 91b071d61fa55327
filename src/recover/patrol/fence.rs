//! Stops a machine whose kubelet has long been silent, where `--fence` allows it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use futures::future::{OptionFuture, join_all};

use super::Reconciler;
use crate::cluster::{Cache, Entry, Outcome, Read};
use crate::recover::report::Topic;
use crate::recover::{Phase, Status};
use crate::runtime::{self, lock};
use crate::safety::limits::REFUSED_STOP_REPEAT;
use crate::safety::{
    CloudFault, FaultKind, FenceEvidence, InstanceId, Lookup, Next, NodeEvidence, NodeInfo,
    NodeName, Now, Permit, Reason, Stamp, Stop, Verdict, decide_fence, should_brake,
    was_not_stopped_by,
};

const ASK_AGAIN: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Brake {
    /// Since when we have led with the brake off.
    brake_off_since: Option<Instant>,
    has_braked: bool,
    /// The silent machines that were off when we last asked.
    off: BTreeSet<InstanceId>,
    asked_at: Option<Instant>,
    /// The stops that the cloud has lately refused.
    refusals: BTreeMap<InstanceId, (Instant, CloudFault)>,
}

/// A fence that we have put on record, and the one whose place it took.
pub(super) struct Announced {
    stamp: Stamp,
    replaced: Option<Stamp>,
}

impl Reconciler {
    pub(super) async fn consider_fence(
        &self,
        name: &NodeName,
        evidence: &NodeEvidence,
    ) -> (Status, Option<(Permit<Stop>, Announced)>) {
        self.explain_silence().await;
        let mut announced = None;
        let (status, permit) = match self.judge_twice(name, evidence, &mut announced).await {
            Ok(verdict) => self.weigh(verdict),
            Err(fault) => (
                Status::new(Phase::Refused, Reason::ClusterUnreadable(fault)),
                None,
            ),
        };
        if let Some(unused) = announced.take_if(|_| permit.is_none()) {
            self.withdraw_fence(unused).await;
        }
        (status, permit.zip(announced))
    }

    /// The fence goes on record first, by compare-and-swap, so that the cap holds across nodes,
    /// replicas and crashes. Then everything is read again.
    async fn judge_twice(
        &self,
        name: &NodeName,
        evidence: &NodeEvidence,
        announced: &mut Option<Announced>,
    ) -> Outcome<Verdict<Stop>> {
        let recovery = &self.recovery;
        let machine = evidence.machines.first();
        let instance = machine
            .and_then(|it| it.lookup.found())
            .filter(|_| evidence.fresh);
        let local_disks =
            OptionFuture::from(instance.map(|it| recovery.cloud.has_local_disks(it))).await;
        let (lease, brake_off_since) = (self.cluster.last_lease(), self.brake_off_since());
        let replaced = lease.as_ref().and_then(|it| it.last_fence.clone());
        let refusal = machine.and_then(|it| lock(&self.brake).refusals.get(&it.id).cloned());
        let now = recovery.runtime.now();
        let mut facts = FenceEvidence {
            brake_off_since,
            has_braked: lock(&self.brake).has_braked,
            last_fence: replaced.clone().map(|it| Stamp {
                at: recovery.memory.cap_stored_time(it.at, Duration::ZERO, now),
                ..it
            }),
            refusal,
            local_disks: local_disks.and_then(Result::ok),
            announced: None,
        };
        let verdict = decide_fence(evidence, &facts, &recovery.policy, now);
        if matches!(
            verdict.reason,
            Reason::FencePending { .. } | Reason::FenceBrake
        ) {
            let since = facts.silent_since(evidence, now);
            recovery
                .store_waits(evidence.silence_to_store(since, now))
                .await;
        }
        let (Next::Prepare(stop), Some(lease), false) =
            (&verdict.next, lease, recovery.policy.dry_run)
        else {
            return Ok(verdict);
        };
        recovery.cloud.reserve_change().await;
        let stamp = Stamp {
            instance: stop.0.clone(),
            at: recovery.runtime.now().wall,
        };
        // Before the write, which may take effect though its answer is lost.
        *announced = Some(Announced {
            stamp: stamp.clone(),
            replaced,
        });
        recovery
            .keep(Entry::Fenced(lease.version, Some(stamp.clone())))
            .await?;
        let evidence = self.observe_node(name, Read::Fresh).await?;
        facts = FenceEvidence {
            brake_off_since: self.brake_off_since(),
            last_fence: Some(stamp),
            announced: Some(stop.clone()),
            ..facts
        };
        Ok(decide_fence(
            &evidence,
            &facts,
            &recovery.policy,
            recovery.runtime.now(),
        ))
    }

    /// A machine that was not stopped must not keep another from being fenced.
    async fn withdraw_fence(&self, Announced { stamp, replaced }: Announced) {
        // Our own renewals of the Lease can come between the read and the write.
        const ATTEMPTS: usize = 5;
        for _ in 0..ATTEMPTS {
            match self.cluster.lease().await {
                Ok(Some(lease)) if lease.last_fence.as_ref() == Some(&stamp) => {
                    let entry = Entry::Fenced(lease.version, replaced.clone());
                    // The next read shows how it went, and brings our copy of the Lease up to date.
                    let _ = self.recovery.keep(entry).await;
                }
                Ok(_) => return,
                Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
            }
        }
    }

    fn brake_off_since(&self) -> Option<Instant> {
        if lock(&self.brake).brake_off_since.is_some() {
            self.check_brake(&self.cluster.view.read(), self.recovery.runtime.now());
        }
        lock(&self.brake).brake_off_since
    }

    pub(super) fn check_brake(&self, cache: &Cache, now: Now) {
        let mut brake = lock(&self.brake);
        let is_silent =
            |node_info: &NodeInfo| node_info.heartbeat.is_none_or(|it| it.is_overdue(now));
        // A machine that is off says nothing about the control plane. Nor do we count a node that
        // our driver is not on, since we could not ask whether it is off.
        let explained = |node_info: &NodeInfo| {
            let off_or_not_ours = node_info
                .registered
                .id()
                .is_none_or(|it| is_silent(node_info) && brake.off.contains(it));
            off_or_not_ours
                || node_info.node.tainted_by_us
                || node_info.node.foreign_taint.is_some()
        };
        let counted = cache.node_infos().filter(|it| !explained(it));
        let (silent, nodes) = counted.fold((0, 0), |(silent, nodes), it| {
            (silent + usize::from(is_silent(&it)), nodes + 1)
        });
        let braked = should_brake(silent, nodes);
        self.recovery.metrics.fence_brake.set(braked.into());
        brake.has_braked |= braked;
        brake.brake_off_since = brake
            .brake_off_since
            .or(Some(now.instant))
            .filter(|_| !braked);
    }

    /// Silent nodes that hold no volume are never asked about otherwise.
    async fn explain_silence(&self) {
        let now = self.recovery.runtime.now();
        {
            let mut brake = lock(&self.brake);
            if brake
                .asked_at
                .is_some_and(|it| now.instant < it + ASK_AGAIN)
            {
                return;
            }
            brake.asked_at = Some(now.instant);
        }
        let silent: Vec<InstanceId> = (self.cluster.view.read().node_infos())
            .filter(|it| it.heartbeat.is_some_and(|it| it.is_overdue(now)))
            .filter_map(|it| it.registered.id().cloned())
            .collect();
        let machines = join_all(silent.iter().map(|it| self.recovery.cloud.instance(it))).await;
        let off = machines
            .iter()
            .filter_map(Lookup::found)
            .filter(|it| it.state.cannot_write());
        lock(&self.brake).off = off.map(|it| it.id.clone()).collect();
        self.check_brake(&self.cluster.view.read(), self.recovery.runtime.now());
    }

    pub(super) async fn fence(
        &self,
        (permit, mut announced): (Permit<Stop>, Announced),
        topic: Topic<'_>,
    ) {
        let machine = permit.machine().cloned();
        let result = self.recovery.cloud.stop(permit).await;
        self.recovery.metrics.actions.taken("fence", result.is_ok());
        let Err(fault) = result else { return };
        let failed = Reason::ChangeFailed(fault.to_string());
        self.tell(topic, &Status::new(Phase::Refused, failed));
        // A stop that got no answer may still take effect, and so counts as a fence.
        if fault.kind == FaultKind::Unanswered {
            return;
        }
        if fault.kind == FaultKind::Rejected || fault.kind.is_lasting() {
            let (refusals, now) = (&mut lock(&self.brake).refusals, runtime::instant());
            refusals.retain(|_, (at, _)| now < *at + REFUSED_STOP_REPEAT);
            refusals.insert(announced.stamp.instance.clone(), (now, fault));
            // This may be the late answer to an earlier stop, which then does not count either.
            (announced.replaced)
                .take_if(|it| machine.is_some_and(|machine| was_not_stopped_by(&machine, it)));
        }
        self.withdraw_fence(announced).await;
    }
}
