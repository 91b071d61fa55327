//! Tells pods what happened to their mounts, and evicts those that cannot see the repair.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::MountManager;
use super::affected::AffectedTarget;
use super::kubelet::volume_data;
use crate::cluster::{Event, EventSubject, NodePods, Outcome, PodClient};
use crate::runtime::before;
use crate::safety::{
    EVICTION_PAUSE, Pod, RestartDecision, TargetStatus, Uid, VolumeId, decide_restart,
};

const SHORTEST_PAUSE: Duration = Duration::from_secs(2);

/// A pod may wait for a person for days, on every node at once, so we list the pods ever more seldom.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

struct PodChecker<'a> {
    manager: &'a MountManager,
    client: &'a PodClient,
    /// The last request for each pod, whatever the answer: one that timed out may still be granted.
    evictions: BTreeMap<(VolumeId, Uid), Timestamp>,
    /// Pods that the log has named as needing a restart.
    logged: BTreeSet<Uid>,
}

pub(super) async fn run(manager: Arc<MountManager>) {
    let (affected, Some(client)) = (&manager.affected, &manager.context.pod_client) else {
        return;
    };
    // An earlier process may have died between a repair and the eviction.
    for (volume, entry) in manager.journal.entries().iter() {
        for (path, target) in &entry.targets {
            affected.set(volume, path, target.repaired.map(TargetStatus::Repaired));
        }
    }
    let mut checker = PodChecker {
        manager: &manager,
        client,
        evictions: BTreeMap::new(),
        logged: BTreeSet::new(),
    };
    let mut last_change = Instant::now();
    loop {
        let targets = affected.unsettled();
        if let Err(fault) = checker.check_all(&targets).await {
            tracing::warn!(%fault, "cannot tell which pods need a restart");
        }
        tokio::time::sleep(SHORTEST_PAUSE).await;
        let pause = (last_change.elapsed() / 8).min(LONGEST_PAUSE);
        let due = (!targets.is_empty()).then(|| Instant::now() + pause);
        if before(due, affected.changed.notified()).await.is_some() {
            last_change = Instant::now();
        }
    }
}

impl PodChecker<'_> {
    async fn check_all(&mut self, targets: &[AffectedTarget]) -> Outcome<()> {
        let context = &self.manager.context;
        let from_kubelet = |it: &AffectedTarget| volume_data(&it.path)?.node_name;
        let node = context.node.clone();
        let node = node.or_else(|| targets.iter().find_map(from_kubelet));
        let Some(node) = node.filter(|_| !targets.is_empty()) else {
            return Ok(());
        };
        let (pods, now) = (self.client.on(&node).await?, context.runtime.now());
        self.logged.retain(|it| pods.has(it));
        self.evictions
            .retain(|_, at| now.age_of(*at) < EVICTION_PAUSE);
        let mut result = Ok(());
        for target in targets {
            match self.check(&pods, target).await {
                Ok(true) => self.manager.affected.settle(target),
                other => result = result.and(other.map(drop)),
            }
        }
        result
    }

    /// Says whether the target's pod needs nothing more.
    async fn check(&mut self, pods: &NodePods, target: &AffectedTarget) -> Outcome<bool> {
        let (context, pod_client) = (&self.manager.context, self.client);
        let AffectedTarget { volume, status, .. } = target;
        let Some(owner) = context.kubelet.pod_volume(&target.path) else {
            return Ok(true);
        };
        let Some(consumer) = pod_client.of(pods, &owner.pod, &owner.name).await? else {
            return Ok(true);
        };
        if !self.manager.affected.is_current(target) {
            return Ok(false);
        }
        let (pod, policy) = (&consumer.pod, &context.policy);
        let tell = |code, text: &str| pod_client.event(event(pod, volume, code, text));
        let why = match status {
            TargetStatus::Repaired(_) => {
                let text = "its mount was broken, and we mounted it again";
                tell("volume_mount_repaired", text);
                "a running container still has the broken mount".to_owned()
            }
            TargetStatus::Broken { error, .. } => {
                tell("volume_mount_dead", &error.to_string());
                error.to_string()
            }
        };
        let all = self.evictions.iter();
        let others = all.filter(|((of, uid), _)| of == volume && *uid != pod.uid);
        let evictions: Vec<_> = others.map(|(_, at)| *at).collect();
        let blocked = match decide_restart(&consumer, status, &evictions, policy) {
            RestartDecision::Unneeded => return Ok(true),
            RestartDecision::NotYet => return Ok(false),
            RestartDecision::Needed => String::new(),
            RestartDecision::Evict(permit) => {
                let key = (volume.clone(), pod.uid.clone());
                self.evictions.insert(key, consumer.read_at.wall);
                let result = pod_client.evict(permit).await;
                context.metrics.actions.taken("evict_pod", result.is_ok());
                let Err(fault) = result else {
                    tracing::info!(%volume, %pod, reason = "evict_pod", detail = why, "evicted a pod");
                    tell("pod_evicted", &format!("evicted, because {why}"));
                    return Ok(true);
                };
                format!("; it cannot be evicted: {fault}")
            }
        };
        let detail = format!("the pod needs a restart, because {why}{blocked}");
        if self.logged.insert(pod.uid.clone()) {
            tracing::warn!(%volume, %pod, reason = "pod_needs_restart", detail, "a pod is broken");
        }
        tell("pod_needs_restart", &detail);
        Ok(false)
    }
}

fn event(pod: &Pod, volume: &VolumeId, code: &'static str, text: &str) -> Event {
    Event {
        subject: EventSubject::from(pod),
        code,
        volume: Some(volume.clone()),
        message: format!("{volume}: {text}"),
        warning: matches!(code, "volume_mount_dead" | "pod_needs_restart"),
    }
}
