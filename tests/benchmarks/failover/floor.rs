//! The platform's floor: a script that knows the truth, and takes each step at the first moment
//! at which there is evidence for it and our rules allow it.

use std::time::{Duration, Instant};

use futures::future::join_all;
use k8s_openapi::api::{
    core::v1::{Node, Pod},
    storage::v1::VolumeAttachment,
};
use kube::ResourceExt;
use serde_json::json;
use testbed::{
    cluster::{JsonApi, Machine, Workload},
    ec2::{Action, AttachmentState, Caller, InstanceState, Params},
};
use tokio::time::{sleep, sleep_until};

use super::{failure::Failure, run::Scene};

/// A kubelet renews its Lease every 10 to 10.4 s, so no heartbeat is known to be missed any sooner.
const MISSED_HEARTBEAT: Duration = Duration::from_millis(10_400);

// The least that our rules and default flags allow.
const IMPAIRED_AFTER: Duration = Duration::from_secs(30);
const FENCE_AFTER: Duration = Duration::from_secs(300);
const FORCE_AFTER: Duration = Duration::from_secs(120);

impl Scene {
    pub async fn act_as_floor(&self) {
        join_all(self.victims.iter().map(|(it, db)| self.free(it, db))).await;
    }

    async fn free(&self, machine: &Machine, workload: &Workload) {
        let instance = || {
            self.cluster
                .ec2
                .instance(machine.instance)
                .expect("a machine")
        };
        let silent_for =
            |time: Duration| sleep_until((machine.last_heartbeat().expect("one") + time).into());
        let stop = Params::new(Action::StopInstances).with("InstanceId.1", machine.instance);
        match self.failure {
            Failure::RebootInMidDetach => return self.force(machine, workload).await,
            Failure::SpotInterruption | Failure::ScaleIn | Failure::NodeDeleted => {}
            Failure::Stop | Failure::Terminate | Failure::StopWithOurLeader => {
                silent_for(MISSED_HEARTBEAT).await
            }
            Failure::KernelHang | Failure::FailedHost => {
                silent_for(IMPAIRED_AFTER).await;
                self.cloud_shows(|| instance().impairment.is_some()).await;
                self.ask(stop).await;
            }
            Failure::Partition => {
                silent_for(FENCE_AFTER).await;
                self.ask(stop).await;
            }
        }
        let is_down =
            || [InstanceState::Stopped, InstanceState::Terminated].contains(&instance().state);
        self.cloud_shows(is_down).await;
        self.release(machine, workload).await;
    }

    async fn release(&self, machine: &Machine, workload: &Workload) {
        let (cluster, unmounted) = (&self.cluster, json!({"volumesInUse": []}));
        if self.failure == Failure::NodeDeleted {
            when(|| cluster.nodes.get(&machine.name).is_none()).await;
        }
        cluster
            .taint(machine, "node.kubernetes.io/out-of-service")
            .await;
        let marked = cluster
            .api::<Node>()
            .merge_status(&machine.name, unmounted)
            .await;
        let deleted = cluster.local::<Pod>().remove(&workload.pod).await;
        deleted.expect("the pod is deleted");
        if let Some(attachment) = cluster
            .attachment(workload, machine)
            .filter(|_| marked.is_err())
        {
            let deleted = cluster
                .api::<VolumeAttachment>()
                .remove(&attachment.name_any())
                .await;
            deleted.expect("the attachment is deleted");
        }
    }

    async fn force(&self, machine: &Machine, workload: &Workload) {
        let state = || {
            (self
                .cluster
                .ec2
                .attachment(workload.volume, machine.instance))
            .map(|it| it.state)
        };
        let asked = when(|| state() == Some(AttachmentState::Detaching)).await;
        sleep_until((asked + FORCE_AFTER).into()).await;
        let force = Params::new(Action::DetachVolume)
            .with("VolumeId", workload.volume)
            .with("InstanceId", machine.instance);
        self.ask(force.with("Force", true)).await;
        self.cloud_shows(|| state().is_none()).await;
        // Any change to an attachment ends the attacher's back-off.
        let attachments = self.cluster.api::<VolumeAttachment>();
        for it in self.cluster.attachments.all() {
            let _ = attachments
                .annotate(&it.name_any(), "retry", Some("now"))
                .await;
        }
    }

    /// Even the script needs one read to see it.
    async fn cloud_shows(&self, condition: impl Fn() -> bool) {
        when(condition).await;
        sleep(self.latencies.call).await;
    }

    async fn ask(&self, params: Params) {
        let answer = self.cluster.ec2.call(Caller::driver(), params).await;
        answer.expect("the cloud agrees");
    }
}

async fn when(condition: impl Fn() -> bool) -> Instant {
    while !condition() {
        sleep(Duration::from_millis(50)).await;
    }
    Instant::now()
}
