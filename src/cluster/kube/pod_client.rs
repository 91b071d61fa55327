//! All that the node sidecar asks of the cluster: its node's pods, Events, and evictions.

use std::time::Duration;

use k8s_openapi::api::core::v1::{self as core, PersistentVolumeClaim};

use super::events::Recorder;
use super::{Access, annotations, fields, pods_on, translate, write};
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

    /// How a pod uses `volume`, or `None` if the pod is gone. `volume` is the name of a
    /// PersistentVolume, or of one of the pod's inline volumes.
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
            .within::<PersistentVolumeClaim>(&summary.namespace);
        let (mut names, mut opted_out) = (Vec::new(), false);
        for used in fields::volumes(pod) {
            if let Some(claim) = translate::claim_name(&summary.name, used)
                && let Some(claim) = claims.get(&claim).await?
                && fields::bound_volume(&claim) == Some(volume)
            {
                opted_out |= annotations::is_set(&claim.metadata, annotations::OPT_OUT);
                names.push(used.name.as_str());
            } else if used.csi.is_some() && used.name == volume {
                names.push(volume);
            }
        }
        Ok(Some(VolumeConsumer {
            created: fields::created(&pod.metadata),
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
    let spec = pod.spec.as_ref()?;
    let running = |container: &core::Container| {
        let status = fields::container_statuses(pod).find(|it| it.name == container.name)?;
        let mut mounts = Vec::from_iter(container.volume_mounts.iter().flatten());
        mounts.retain(|it| volumes.contains(&it.name.as_str()));
        let probe = container.liveness_probe.as_ref();
        (!mounts.is_empty()).then_some(RunningContainer {
            started: fields::running_since(status)?,
            follows_host: mounts.into_iter().all(follows_host),
            liveness: probe.map(|it| time_to_restart(it, spec)),
        })
    };
    let containers = (spec.containers.iter()).chain(spec.init_containers.iter().flatten());
    Some(containers.filter_map(running).collect())
}

/// Whether the container sees what the host mounts there later.
fn follows_host(mount: &core::VolumeMount) -> bool {
    let propagation = mount.mount_propagation.as_deref();
    matches!(propagation, Some("HostToContainer" | "Bidirectional"))
}

/// How long kubelet can take to restart a container that fails `probe`. No defaults are needed
/// here, since the API server has filled them in.
fn time_to_restart(probe: &core::Probe, spec: &core::PodSpec) -> Duration {
    let number = |it: Option<i32>| it.map_or(0, |it| it.unsigned_abs().into());
    let each_try: u64 = number(probe.period_seconds).max(number(probe.timeout_seconds));
    let failing = each_try * (number(probe.failure_threshold) + 1);
    let grace = (probe.termination_grace_period_seconds).or(spec.termination_grace_period_seconds);
    // Kubelet gives a container at least 2 s to stop.
    let stopping = grace.unwrap_or_default().unsigned_abs().max(2);
    Duration::from_secs(failing.saturating_add(stopping).min(u32::MAX.into()))
}
