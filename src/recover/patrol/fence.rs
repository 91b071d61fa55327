//! Stops a machine whose kubelet has long been silent, where `--fence` allows it.

use std::time::Instant;

use futures::future::OptionFuture;

use super::Patrol;
use crate::cluster::{Entry, Outcome, Read};
use crate::host::lock;
use crate::recover::report::Topic;
use crate::recover::{Phase, Status};
use crate::safety::{
    FenceEvidence, Next, NodeEvidence, NodeName, Permit, Reason, Stamp, Stop, Verdict, decide_fence,
};

impl Patrol {
    pub(super) async fn consider_fence(
        &self,
        name: &NodeName,
        evidence: &NodeEvidence,
    ) -> (Status, Option<Permit<Stop>>) {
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
        self.check_brake(&self.link.view.read(), self.recovery.host.now());
        *lock(&self.calm_since)
    }

    pub(super) async fn fence(&self, permit: Permit<Stop>, topic: Topic<'_>) {
        let result = self.recovery.cloud.stop(permit).await;
        self.recovery.metrics.action("fence", result.is_ok());
        if let Err(fault) = result {
            self.tell(
                topic,
                &Status::new(Phase::Refused, Reason::ChangeFailed(fault.to_string())),
            );
        }
    }
}
