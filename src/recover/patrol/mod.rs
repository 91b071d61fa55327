//! The cluster loop: what no CSI call tells us. It runs in the leader. A successor finds it all
//! again in the cluster and the cloud, except evictions and stops that were refused.

mod apply;
mod attachment;
mod by_hand;
mod drift;
mod eviction;
mod fence;
mod node;
mod records;

use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::sync::Semaphore;

use super::Recovery;
use crate::cloud::{Budget, Rate};
use crate::cluster::{ClusterClient, Entry, Feature};
use crate::runtime::{self, before};
use crate::safety::limits::OVERDUE;
use crate::safety::{AttachmentName, NodeName, Pod, StateSource, SuspectedDrift, Uid, VolumeId};

pub use by_hand::{ByHand, Withdrawal};

/// Changes that come together are looked at together.
const SETTLE: Duration = Duration::from_millis(100);

/// The cache may still show what a job has just dealt with.
const COOL_DOWN: Duration = Duration::from_secs(1);

/// On first install every attachment needs its record; that must not flood the API server.
const RECORDS_AT_ONCE: usize = 4;

/// Reading a node takes a request for each volume and claim, and each needs a connection.
const NODE_READS_AT_ONCE: usize = 8;

/// Releases may run this far ahead of their rate. A volume that moves costs the attacher four
/// writes, and a burst of more than its 100 leaves a queue that healthy attaches must join.
const RELEASE_BURST: Duration = Duration::from_secs(4);

struct Reconciler {
    recovery: Arc<Recovery>,
    cluster: Arc<ClusterClient>,
    began: Instant,
    brake: Mutex<fence::Brake>,
    /// Pods that we have tried to evict, until they are seen to go.
    evictions: Mutex<BTreeMap<Uid, (Pod, SuspectedDrift)>>,
    recording: Semaphore,
    reading: Semaphore,
    /// Counts the volumes that we release.
    releases: Option<Budget>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Job {
    Node(NodeName),
    Record(AttachmentName),
    /// A Node whose record of its out-of-service and shutdown taints is out of date.
    Taints(NodeName),
    /// An attachment that is on its way in or out, and may get stuck.
    PendingAttachment(AttachmentName, Uid),
    /// An attachment that is being deleted, and whose machine may reboot before that ends.
    MountBoot(AttachmentName, Uid),
}

impl Recovery {
    /// Contends for the Lease, and runs the loop whenever we hold it. Never ends.
    pub async fn patrol(self: Arc<Self>) {
        let Some(cluster) = &self.cluster else { return };
        let on_tick = |leading: bool, paused: bool| {
            self.metrics.leader.set(leading.into());
            self.metrics.paused.set(paused.into());
        };
        let lead = async || {
            let patrol = Reconciler::new(&self, cluster);
            futures::join!(patrol.dispatch(), patrol.sweep());
        };
        cluster.while_leading(on_tick, lead).await;
    }

    /// We have cleared a cause, and the attacher may be minutes from its next try.
    pub(super) async fn wake_attacher(&self, volume: &VolumeId) {
        let Some(cluster) = self.cluster.as_ref().filter(|it| it.can(Feature::Annotate)) else {
            return;
        };
        let attachments = cluster.view.read().attachments_of(volume);
        for attachment in attachments
            .iter()
            .filter(|it| it.is_failing() && !self.policy.dry_run)
        {
            if let Err(fault) = self.keep(Entry::Nudge(attachment.name.clone())).await {
                tracing::debug!(attachment = %attachment.name, %fault, "cannot wake the attacher");
            }
        }
    }
}

impl Reconciler {
    fn new(recovery: &Arc<Recovery>, cluster: &Arc<ClusterClient>) -> Self {
        let rate = (recovery.policy.release_rate).or(recovery.cloud.limits().detach_rate);
        Self {
            recovery: Arc::clone(recovery),
            cluster: Arc::clone(cluster),
            began: runtime::instant(),
            brake: Mutex::default(),
            evictions: Mutex::default(),
            recording: Semaphore::new(RECORDS_AT_ONCE),
            reading: Semaphore::new(NODE_READS_AT_ONCE),
            releases: rate.map(|it| Budget::new(Rate::per_second(it, RELEASE_BURST))),
        }
    }

    /// Keeps one job running for everything that needs one.
    async fn dispatch(&self) {
        let mut jobs = FuturesUnordered::new();
        let mut running = BTreeSet::new();
        loop {
            let (wanted, look_again) = self.survey();
            for job in wanted {
                if running.insert(job.clone()) {
                    jobs.push(self.perform(job));
                }
            }
            let mut news = pin!(async {
                if before(Some(look_again), self.cluster.view.changed())
                    .await
                    .is_some()
                {
                    tokio::time::sleep(SETTLE).await;
                }
            });
            // A survey reads everything, so the jobs that end together share one.
            let mut settled = None;
            while let Some(Some(job)) = before(settled, async {
                tokio::select! {
                    biased;
                    Some(job) = jobs.next() => Some(job),
                    () = &mut news => None,
                }
            })
            .await
            {
                running.remove(&job);
                settled.get_or_insert(runtime::instant() + SETTLE);
            }
        }
    }

    async fn perform(&self, job: Job) -> Job {
        // Boxed, so that each takes only its own room: a first install records every attachment.
        match &job {
            Job::Node(name) => Box::pin(self.watch_node(name)).await,
            Job::Record(name) => Box::pin(self.record(name)).await,
            Job::Taints(name) => Box::pin(self.record_taints(name)).await,
            Job::PendingAttachment(name, uid) => Box::pin(self.follow_attachment(name, uid)).await,
            Job::MountBoot(name, uid) => Box::pin(self.record_mount_boot(name, uid)).await,
        }
        tokio::time::sleep(COOL_DOWN).await;
        job
    }

    /// The jobs that are called for, and when the next Lease would be overdue.
    fn survey(&self) -> (Vec<Job>, Instant) {
        let (cache, now) = (self.cluster.view.read(), self.recovery.runtime.now());
        let mut look_again = now.instant + OVERDUE;
        if cache.ready().is_err() {
            return (Vec::new(), look_again);
        }
        let mut nodes: Vec<NodeName> = cache.deleted_nodes_with_attachments().cloned().collect();
        let mut tainted = Vec::new();
        let records_taints = self.recovery.cloud.capabilities().state_source != StateSource::Cloud
            && !self.recovery.policy.dry_run
            && cache.lacks(&[Feature::Taint]).is_none();
        for node_info in cache.node_infos() {
            let Some(heartbeat) = node_info.heartbeat else {
                continue;
            };
            if records_taints && node_info.wanted_taint_record() != node_info.node.taint_record {
                tainted.push(Job::Taints(node_info.node.name.clone()));
            }
            let holds_volumes = || cache.attachments_on(&node_info.node.name).next().is_some();
            if node_info.node.tainted_by_us
                || node_info.node.release.is_some()
                || (node_info.is_suspect(now) && holds_volumes())
            {
                nodes.push(node_info.node.name.clone());
            } else if !heartbeat.is_overdue(now) {
                look_again = look_again.min(heartbeat.changed_at + OVERDUE);
            }
        }
        if self.recovery.policy.fencing.is_some() {
            self.check_brake(&cache, now);
        }
        let may_record =
            !self.recovery.policy.dry_run && cache.lacks(&[Feature::Annotate]).is_none();
        let leaving = (cache.attachments())
            .filter(|it| it.deleting && may_record)
            .map(|it| Job::MountBoot(it.name.clone(), it.uid.clone()));
        let attachments = cache
            .attachments()
            .filter_map(|it| match it.is_established() {
                true => (may_record && attachment::lacks_record(it, &cache, now))
                    .then(|| Job::Record(it.name.clone())),
                false => Some(Job::PendingAttachment(it.name.clone(), it.uid.clone())),
            });
        (
            nodes
                .into_iter()
                .map(Job::Node)
                .chain(tainted)
                .chain(leaving)
                .chain(attachments)
                .collect(),
            look_again,
        )
    }
}
