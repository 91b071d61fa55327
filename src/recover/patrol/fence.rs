//! Stops a machine whose kubelet has long been silent, where `--fence` allows it.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use futures::future::{OptionFuture, join_all};

use super::Patrol;
use crate::cluster::{Cache, Entry, Outcome, Read};
use crate::host::lock;
use crate::recover::report::Topic;
use crate::recover::{Phase, Status};
use crate::safety::{
    FenceEvidence, InstanceId, Lookup, Next, NodeEvidence, NodeName, Now, Permit, Reason, Site,
    Stamp, Stop, Verdict, brakes, decide_fence,
};

const ASK_AGAIN: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Brake {
    /// Since when we have led with the brake off.
    calm_since: Option<Instant>,
    /// The silent machines that were off when we last asked.
    off: BTreeSet<InstanceId>,
    asked_at: Option<Instant>,
}

impl Patrol {
    pub(super) async fn consider_fence(
        &self,
        name: &NodeName,
        evidence: &NodeEvidence,
    ) -> (Status, Option<Permit<Stop>>) {
        self.explain_silence().await;
        match self.judge_twice(name, evidence).await {
            Ok(verdict) => self.weigh(verdict),
            Err(fault) => (
                Status::new(Phase::Refused, Reason::ClusterUnreadable(fault)),
                None,
            ),
        }
    }

    /// The fence goes on record first, by compare-and-swap, so that the cap holds across nodes,
    /// replicas and crashes. Then everything is read again.
    async fn judge_twice(
        &self,
        name: &NodeName,
        evidence: &NodeEvidence,
    ) -> Outcome<Verdict<Stop>> {
        let recovery = &self.recovery;
        let instance = evidence
            .machines
            .first()
            .and_then(|it| it.lookup.found())
            .filter(|_| evidence.fresh);
        let local_disks =
            OptionFuture::from(instance.map(|it| recovery.cloud.has_local_disks(it))).await;
        let control = self.link.last_control();
        let mut facts = FenceEvidence {
            calm_since: self.calm_since(),
            last_fence: control.as_ref().and_then(|it| it.last_fence.clone()),
            local_disks: local_disks.and_then(Result::ok),
            announced: None,
        };
        let verdict = decide_fence(evidence, &facts, &recovery.policy, recovery.host.now());
        let (Next::Prepare(stop), Some(control), false) =
            (&verdict.next, control, recovery.policy.dry_run)
        else {
            return Ok(verdict);
        };
        recovery.cloud.reserve_change().await;
        let stamp = Stamp {
            instance: stop.0.clone(),
            at: recovery.host.now().wall,
        };
        recovery
            .keep(Entry::Fenced(control.version, stamp.clone()))
            .await?;
        let evidence = self.observe_node(name, Read::Fresh).await?;
        facts = FenceEvidence {
            calm_since: self.calm_since(),
            last_fence: Some(stamp),
            announced: Some(stop.clone()),
            ..facts
        };
        Ok(decide_fence(
            &evidence,
            &facts,
            &recovery.policy,
            recovery.host.now(),
        ))
    }

    fn calm_since(&self) -> Option<Instant> {
        if lock(&self.brake).calm_since.is_some() {
            self.check_brake(&self.link.view.read(), self.recovery.host.now());
        }
        lock(&self.brake).calm_since
    }

    pub(super) fn check_brake(&self, cache: &Cache, now: Now) {
        let mut brake = lock(&self.brake);
        let is_silent = |site: &Site| site.pulse.is_none_or(|it| it.is_overdue(now));
        // A machine that is off says nothing about the control plane. Nor do we count a node that
        // our driver is not on, since we could not ask whether it is off.
        let explained = |site: &Site| {
            let off_or_not_ours = site
                .registered
                .id()
                .is_none_or(|it| is_silent(site) && brake.off.contains(it));
            off_or_not_ours || site.node.tainted_by_us || site.node.foreign_taint.is_some()
        };
        let counted = cache.sites().filter(|it| !explained(it));
        let (silent, nodes) = counted.fold((0, 0), |(silent, nodes), it| {
            (silent + usize::from(is_silent(&it)), nodes + 1)
        });
        let braked = brakes(silent, nodes);
        self.recovery.metrics.fence_brake.set(braked.into());
        brake.calm_since = brake.calm_since.or(Some(now.instant)).filter(|_| !braked);
    }

    /// Silent nodes that hold no volume are never asked about otherwise.
    async fn explain_silence(&self) {
        let now = self.recovery.host.now();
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
        let silent: Vec<InstanceId> = (self.link.view.read().sites())
            .filter(|it| it.pulse.is_some_and(|it| it.is_overdue(now)))
            .filter_map(|it| it.registered.id().cloned())
            .collect();
        let machines = join_all(silent.iter().map(|it| self.recovery.cloud.instance(it))).await;
        let off = machines
            .iter()
            .filter_map(Lookup::found)
            .filter(|it| it.state.cannot_write());
        lock(&self.brake).off = off.map(|it| it.id.clone()).collect();
        self.check_brake(&self.link.view.read(), self.recovery.host.now());
    }

    pub(super) async fn fence(&self, permit: Permit<Stop>, topic: Topic<'_>) {
        let result = self.recovery.cloud.stop(permit).await;
        self.recovery.metrics.actions.taken("fence", result.is_ok());
        if let Err(fault) = result {
            self.tell(
                topic,
                &Status::new(Phase::Refused, Reason::ChangeFailed(fault.to_string())),
            );
        }
    }
}
