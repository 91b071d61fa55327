//! Gathers the evidence for a decision.

use futures::future::{OptionFuture, join_all};

use super::{Recovery, Request};
use crate::safety::{
    Detach, DetachEvidence, InstanceId, MachineEvidence, Owner, Progress, Step, Verdict,
    decide_detach,
};

impl Recovery {
    /// What we would do first about `request`, without doing it.
    pub async fn examine(&self, request: &Request) -> (DetachEvidence, Verdict<Detach>) {
        let nobody = Owner(String::new());
        let evidence = self
            .observe(request, &mut Progress::default(), &nobody, None)
            .await;
        let verdict = decide_detach(&evidence, &self.policy, self.host.now());
        (evidence, verdict)
    }

    pub(super) async fn observe(
        &self,
        request: &Request,
        progress: &mut Progress,
        owner: &Owner,
        announced: Option<Step>,
    ) -> DetachEvidence {
        let case = &request.case;
        let read_at = self.host.now();
        let machine = OptionFuture::from(case.holder.as_ref().map(|it| self.machine(it)));
        let (volume, mut machine) = futures::join!(self.cloud.volume(&case.volume), machine);
        if let (Some(machine), Some(volume)) = (&mut machine, volume.found()) {
            machine.existed = volume.attachment_to(&machine.id).and_then(|it| it.since);
        }
        let in_scope = volume.found().is_some()
            || machine
                .as_ref()
                .is_some_and(|it| it.lookup.found().is_some())
            || self.sees_this_cluster().await;
        // Our own state is read last, so that it includes whatever happened during the reads.
        let mut evidence = DetachEvidence {
            case: case.clone(),
            read_at,
            volume,
            machine,
            in_scope,
            publish: self
                .traffic
                .activity(&case.volume, case.holder.as_ref(), request.asked_at),
            progress: *progress,
            owner: owner.clone(),
            note: self.note(&case.volume),
            announced,
        };
        let now = self.host.now().instant;
        match evidence.attachment() {
            Ok(Some(attachment)) => {
                progress.saw_attached(attachment, request.driver_asked_since, now)
            }
            Ok(None) => progress.saw_absent(now),
            Err(_) => progress.saw_doubt(),
        }
        evidence.progress = *progress;
        evidence
    }

    async fn machine(&self, id: &InstanceId) -> MachineEvidence {
        let lookup = self.cloud.instance(id).await;
        MachineEvidence {
            id: id.clone(),
            sighting: self.memory.sight(id, &lookup, self.host.now()),
            lookup,
            existed: None,
        }
    }

    /// Whether our credentials can see anything of this cluster's. If not, "not found" may only
    /// mean the wrong account or region.
    async fn sees_this_cluster(&self) -> bool {
        let (volumes, instances) = self.memory.witnesses();
        let (volumes, instances) = futures::join!(
            join_all(volumes.iter().map(|it| self.cloud.volume(it))),
            join_all(instances.iter().map(|it| self.cloud.instance(it))),
        );
        volumes.iter().any(|it| it.found().is_some())
            || instances.iter().any(|it| it.found().is_some())
    }
}
