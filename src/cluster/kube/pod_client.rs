//! All that the node sidecar asks of the cluster: its node's pods, Events, and evictions.

use std::time::Duration;

use k8s_openapi::api::core::v1 as core;

use super::events::Recorder;
use super::fault::call;
use super::{Access, annotations, pods_on, translate, write};
use crate::cluster::{Event, Outcome};
use crate::runtime::Runtime;
use crate::safety::{Evict, NodeName, Now, Permit, RunningContainer, Uid, VolumeConsumer};

pub struct PodClient {
    access: Access,
    runtime: Runtime,
    events: Recorder,
}

/// The pods of one node.
pub struct NodePods {
    pods: Vec<core::Pod>,
    read_at: Now,
}

impl NodePods {
    pub fn has(&self, uid: &Uid) -> bool {
        self.find(uid).is_some()
    }

    fn find(&self, uid: &Uid) -> Option<&core::Pod> {
        let has_uid = |it: &&core::Pod| it.metadata.uid.as_deref() == Some(uid.as_str());
        self.pods.iter().find(has_uid)
    }
}

impl PodClient {
    pub fn new(access: &Access, runtime: &Runtime) -> Self {
        Self {
            access: access.clone(),
            runtime: runtime.clone(),
            events: Recorder::start(access.clone(), runtime, || true),
        }
    }

    pub async fn on(&self, node: &NodeName) -> Outcome<NodePods> {
        let read_at = self.runtime.now();
        let pods = pods_on(&self.access, node).await?;
        Ok(NodePods { pods, read_at })
    }

    /// `volume` is the name of a PersistentVolume, or of one of the pod's inline volumes.
    pub async fn of(
        &self,
        node_pods: &NodePods,
        uid: &Uid,
        volume: &str,
    ) -> Outcome<Option<VolumeConsumer>> {
        let Some(pod) = node_pods.find(uid) else {
            return Ok(None);
        };
        let summary = translate::pod(pod);
        let claims = self
            .access
            .within::<core::PersistentVolumeClaim>(&summary.namespace);
        let (mut names, mut opted_out) = (Vec::new(), false);
        for used in pod.spec.iter().flat_map(|it| it.volumes.iter().flatten()) {
            if let Some(claim) = translate::claim_name(&summary.name, used)
                && let Some(claim) = call(claims.get_opt(&claim)).await?
                && claim
                    .spec
                    .is_some_and(|it| it.volume_name.as_deref() == Some(volume))
            {
                opted_out |= annotations::is_set(&claim.metadata, annotations::OPT_OUT);
                names.push(used.name.as_str());
            } else if used.csi.is_some() && used.name == volume {
                names.push(volume);
            }
        }
        Ok(Some(VolumeConsumer {
            created: pod.metadata.creation_timestamp.as_ref().map(|it| it.0),
            containers: running_on(pod, &names).unwrap_or_default(),
            pod: summary,
            opted_out,
            read_at: node_pods.read_at,
        }))
    }

    pub async fn evict(&self, permit: Permit<Evict>) -> Outcome<()> {
        write::unexpired(&self.runtime, &permit)?;
        write::evict(&self.access, &permit.action().0).await
    }

    pub fn event(&self, event: Event) {
        self.events.record(event);
    }
}

/// The running containers that mount any of the pod's `volumes`.
fn running_on(pod: &core::Pod, volumes: &[&str]) -> Option<Vec<RunningContainer>> {
    let (spec, status) = (pod.spec.as_ref()?, pod.status.as_ref()?);
    let running = |container: &core::Container| {
        let statuses = status.container_statuses.iter();
        let mut statuses = statuses.chain(&status.init_container_statuses).flatten();
        let state = statuses
            .find(|it| it.name == container.name)?
            .state
            .as_ref()?;
        let mounts = container.volume_mounts.iter().flatten();
        let mut mounts = mounts
            .filter(|it| volumes.contains(&it.name.as_str()))
            .peekable();
        mounts.peek()?;
        Some(RunningContainer {
            started: state.running.as_ref()?.started_at.as_ref()?.0,
            follows_host: mounts.all(|it| {
                matches!(
                    it.mount_propagation.as_deref(),
                    Some("HostToContainer" | "Bidirectional")
                )
            }),
            liveness: container
                .liveness_probe
                .as_ref()
                .map(|it| time_to_restart(it, spec)),
        })
    };
    let containers = spec
        .containers
        .iter()
        .chain(spec.init_containers.iter().flatten());
    Some(containers.filter_map(running).collect())
}

/// The API server has filled in every default.
fn time_to_restart(probe: &core::Probe, spec: &core::PodSpec) -> Duration {
    let number = |it: Option<i32>| it.map_or(0, |it| it.unsigned_abs().into());
    let each_try: u64 = number(probe.period_seconds).max(number(probe.timeout_seconds));
    let grace = probe.termination_grace_period_seconds;
    let grace = grace
        .or(spec.termination_grace_period_seconds)
        .unwrap_or_default();
    let failing = each_try * (number(probe.failure_threshold) + 1);
    // Kubelet gives a container at least 2 s to stop.
    Duration::from_secs(
        failing
            .saturating_add(grace.unsigned_abs().max(2))
            .min(u32::MAX.into()),
    )
}
