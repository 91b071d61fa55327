//! Tells pods what happened to their mounts, and evicts those that cannot see the repair.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::MountManager;
use super::affected::AffectedTarget;
use super::kubelet::volume_data;
use crate::cluster::{Event, NodePods, Outcome, PodClient, Subject};
use crate::runtime::before;
use crate::safety::{
    EVICTION_PAUSE, Pod, RestartDecision, TargetStatus, Uid, VolumeId, decide_restart,
};

const SHORTEST_PAUSE: Duration = Duration::from_secs(2);

/// A pod may wait for a person for days, on every node at once.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

#[derive(Default)]
struct RestartHistory {
    /// The last request for each pod, whatever the answer: one that timed out may still be granted.
    evictions: BTreeMap<(VolumeId, Uid), Timestamp>,
    /// Pods that the log has named as needing a restart.
    named: BTreeSet<Uid>,
}

impl RestartHistory {
    fn evictions_of_others(&self, volume: &VolumeId, pod: &Uid) -> Vec<Timestamp> {
        let all = self.evictions.iter();
        let others = all.filter(|((of, uid), _)| of == volume && uid != pod);
        others.map(|(_, at)| *at).collect()
    }
}

impl MountManager {
    pub(super) async fn watch_pods(self: Arc<Self>) {
        let Some(pod_client) = &self.context.pod_client else {
            return;
        };
        // An earlier process may have died between a repair and the eviction.
        for (volume, entry) in self.journal.entries().iter() {
            for (path, target) in &entry.targets {
                self.affected
                    .set(volume, path, target.repaired.map(TargetStatus::Repaired));
            }
        }
        let (mut history, mut last_news) = (RestartHistory::default(), Instant::now());
        loop {
            let open = self.affected.open();
            if let Err(fault) = self.visit_all(pod_client, &open, &mut history).await {
                tracing::warn!(%fault, "cannot tell which pods need a restart");
            }
            tokio::time::sleep(SHORTEST_PAUSE).await;
            let pause = (last_news.elapsed() / 8).min(LONGEST_PAUSE);
            let due = (!open.is_empty()).then(|| Instant::now() + pause);
            if before(due, self.affected.changed.notified())
                .await
                .is_some()
            {
                last_news = Instant::now();
            }
        }
    }

    async fn visit_all(
        &self,
        pod_client: &PodClient,
        open: &[(PathBuf, AffectedTarget)],
        history: &mut RestartHistory,
    ) -> Outcome<()> {
        let named_by_kubelet = || {
            open.iter()
                .find_map(|(path, _)| volume_data(path)?.node_name)
        };
        let node = self.context.node.clone().or_else(named_by_kubelet);
        let Some(node) = node.filter(|_| !open.is_empty()) else {
            return Ok(());
        };
        let node_pods = pod_client.on(&node).await?;
        history.named.retain(|it| node_pods.has(it));
        let now = self.context.runtime.now();
        history
            .evictions
            .retain(|_, at| now.age_of(*at) < EVICTION_PAUSE);
        let mut result = Ok(());
        for (target, affected) in open {
            let visited = self
                .visit((pod_client, &node_pods), target, affected, history)
                .await;
            if visited == Ok(true) {
                self.affected.settle(target, &affected.status);
            }
            result = result.and(visited.map(drop));
        }
        result
    }

    /// Whether the pod needs nothing more.
    async fn visit(
        &self,
        (pod_client, node_pods): (&PodClient, &NodePods),
        target: &Path,
        AffectedTarget { volume, status, .. }: &AffectedTarget,
        history: &mut RestartHistory,
    ) -> Outcome<bool> {
        let Some(owner) = self.context.kubelet.pod_volume(target) else {
            return Ok(true);
        };
        let Some(consumer) = pod_client.of(node_pods, &owner.pod, &owner.name).await? else {
            return Ok(true);
        };
        if !self.affected.is_current(target, status) {
            return Ok(false);
        }
        let (pod, policy) = (&consumer.pod, &self.context.policy);
        let tell = |code, text: &str| pod_client.event(event(pod, volume, code, text));
        let why = match status {
            TargetStatus::Repaired(_) => {
                tell(
                    "volume_mount_repaired",
                    "its mount was broken, and we mounted it again",
                );
                "a running container still has the broken mount".to_owned()
            }
            TargetStatus::Broken { error, .. } => {
                tell("volume_mount_dead", &error.to_string());
                error.to_string()
            }
        };
        let evictions = history.evictions_of_others(volume, &pod.uid);
        let blocked = match decide_restart(&consumer, status, &evictions, policy) {
            RestartDecision::Unneeded => return Ok(true),
            RestartDecision::NotYet => return Ok(false),
            RestartDecision::Needed => None,
            RestartDecision::Evict(permit) => {
                let key = (volume.clone(), pod.uid.clone());
                history.evictions.insert(key, consumer.read_at.wall);
                let result = pod_client.evict(permit).await;
                self.context
                    .metrics
                    .actions
                    .taken("evict_pod", result.is_ok());
                if result.is_ok() {
                    tracing::info!(%volume, %pod, reason = "evict_pod", detail = why, "evicted a pod");
                    tell("pod_evicted", &format!("evicted, because {why}"));
                    return Ok(true);
                }
                result.err()
            }
        };
        let blocked =
            blocked.map_or_else(String::new, |it| format!("; it cannot be evicted: {it}"));
        let detail = format!("the pod needs a restart, because {why}{blocked}");
        if history.named.insert(pod.uid.clone()) {
            tracing::warn!(%volume, %pod, reason = "pod_needs_restart", detail, "a pod is broken");
        }
        tell("pod_needs_restart", &detail);
        Ok(false)
    }
}

fn event(pod: &Pod, volume: &VolumeId, code: &'static str, text: &str) -> Event {
    Event {
        subject: Subject::from(pod),
        code,
        volume: Some(volume.clone()),
        message: format!("{volume}: {text}"),
        warning: matches!(code, "volume_mount_dead" | "pod_needs_restart"),
    }
}
