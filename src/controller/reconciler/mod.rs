//! The reconciler: finds in the cluster and the cloud what no CSI call tells us, and runs a workflow
//! for each finding. It runs in the leader. A new leader finds it all again, except stops that were
//! refused.

mod attachment;
mod node;
mod pace;
mod schedule;
mod sweep;

use std::collections::BTreeSet;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::stream::FuturesUnordered;

use crate::cluster::{ClusterClient, Feature, Outcome};
use crate::repair::{Evictions, Leader, Repair};
use crate::runtime::{self, before};
use crate::safety::{
    AttachmentName, Heartbeat, NodeName, StateSource, Uid, has_wrong_record, lacks_record,
};
use pace::Pace;

/// Changes that come within this time of each other are looked at together.
const SETTLE: Duration = Duration::from_millis(100);

/// A job is not started again for this long, since the cache may still show what it has dealt with.
const COOL_DOWN: Duration = Duration::from_secs(1);

/// Contends for the Lease, and reconciles whenever we hold it. With a cluster, it never ends.
pub async fn reconcile(repair: Arc<Repair>) {
    let (Some(cluster), metrics) = (&repair.observer.cluster, &repair.executor.metrics) else {
        return;
    };
    let on_tick = |leading: bool, paused: bool| {
        metrics.leader.set(&cluster.role.identity, leading);
        let paused = paused || leading && !cluster.paused_drivers().is_empty();
        metrics.paused.set(&cluster.role.identity, paused);
    };
    let lead = async || {
        let reconciler = Reconciler {
            repair: &repair,
            cluster,
            leader: Leader::new(&repair),
            evictions: Evictions::new(&repair),
            pace: Pace::new(repair.observer.cloud.limits()),
        };
        cluster.read_all_driver_leases().await;
        futures::join!(
            reconciler.dispatch(),
            reconciler.sweep(),
            reconciler.check_provider_ids(),
            cluster.follow_driver_leases(),
        );
    };
    cluster.while_leading(on_tick, lead).await;
}

/// One term of leadership.
struct Reconciler<'a> {
    repair: &'a Arc<Repair>,
    cluster: &'a ClusterClient,
    leader: Leader,
    evictions: Evictions<'a>,
    pace: Pace,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Job {
    /// A node that is silent, deleted, tainted by us, or has notice that its machine is to end.
    Node(NodeName),
    /// An attachment that lacks our record of its machine and boot.
    Record(AttachmentName),
    /// An attachment whose record comes of a provider ID that has turned out to be wrong.
    WrongRecord(AttachmentName),
    /// A Node whose record of its out-of-service and shutdown taints is out of date.
    Taints(NodeName),
    /// An attachment that is on its way in or out, and may get stuck.
    PendingAttachment(AttachmentName, Uid),
    /// An attachment that is being deleted, and whose machine may reboot before that ends.
    MountBoot(AttachmentName, Uid),
    /// An attachment whose pods have had a dead mount since a drift.
    Evictions(AttachmentName),
}

impl Reconciler<'_> {
    /// Keeps one job running for everything that needs one.
    async fn dispatch(&self) {
        let mut jobs = FuturesUnordered::new();
        let mut running = BTreeSet::new();
        loop {
            let (wanted, look_again) = self.wanted_jobs();
            for job in wanted {
                if running.insert(job.clone()) {
                    jobs.push(self.perform(job));
                }
            }
            let mut news = pin!(async {
                if (before(Some(look_again), self.cluster.view.changed()).await).is_some() {
                    tokio::time::sleep(SETTLE).await;
                }
            });
            // Finding the jobs reads the whole cache, so jobs that end together share one pass.
            let mut settled = None;
            loop {
                tokio::select! {
                    biased;
                    Some(job) = jobs.next() => running.remove(&job),
                    _ = before(settled, &mut news) => break,
                };
                settled.get_or_insert(runtime::instant() + SETTLE);
            }
        }
    }

    async fn perform(&self, job: Job) -> Job {
        // Boxed, so that each takes only its own room: a first install records every attachment.
        let mut outcome = Ok(());
        match &job {
            Job::Node(name) => Box::pin(self.watch_node(name)).await,
            Job::Record(name) => outcome = Box::pin(self.repair.record_attach(name)).await,
            Job::WrongRecord(name) => {
                outcome = Box::pin(self.repair.remove_wrong_record(name)).await
            }
            Job::Taints(name) => outcome = Box::pin(self.repair.record_taints(name)).await,
            Job::PendingAttachment(name, uid) => Box::pin(self.follow_attachment(name, uid)).await,
            Job::Evictions(name) => Box::pin(self.evictions.run(name)).await,
            Job::MountBoot(name, uid) => Box::pin(self.record_mount_boot(name, uid)).await,
        }
        if let Err(fault) = &outcome {
            tracing::debug!(?job, %fault, "cannot write our record yet");
            tokio::time::sleep(pause_after(&outcome)).await;
        }
        tokio::time::sleep(COOL_DOWN).await;
        job
    }

    /// The jobs that are called for, and when the next Lease would be overdue.
    fn wanted_jobs(&self) -> (Vec<Job>, Instant) {
        let (repair, now) = (self.repair, self.repair.now());
        let mut look_again = Heartbeat::next_due_by(now.instant);
        if self.cluster.view.read().ready().is_err() {
            return (Vec::new(), look_again);
        }
        self.leader.fencer.as_ref().inspect(|it| it.update_brake());
        let may_record = repair.executor.may_annotate();
        let records_taints = repair.observer.cloud.capabilities().state_source
            != StateSource::Cloud
            && !repair.policy.dry_run
            && self.cluster.can(Feature::Taint);
        let cache = self.cluster.view.read();
        // Where we cover every driver, the cache also has the nodes of other platforms.
        let covers_all = self.cluster.covers_all();
        let held_by = |node: &NodeName| cache.attachments_on(node).filter(|it| cache.covers(it));
        let is_ours =
            |node: &&NodeName| held_by(node).any(|it| !covers_all || it.instance().is_some());
        let deleted = cache.deleted_nodes_with_attachments().filter(is_ours);
        let mut jobs: Vec<Job> = deleted.cloned().map(Job::Node).collect();
        for it in (cache.node_infos()).filter(|it| !covers_all || it.is_on_platform()) {
            let (name, Some(heartbeat)) = (&it.node.name, it.heartbeat) else {
                continue;
            };
            if records_taints && it.wanted_taint_record() != it.node.taint_record {
                jobs.push(Job::Taints(name.clone()));
            }
            if it.is_released()
                || it.is_suspect(now) && held_by(name).next().is_some()
                || repair.observer.may_have_unattached(&cache, &it, now)
            {
                jobs.push(Job::Node(name.clone()));
            } else if !heartbeat.is_overdue(now) {
                look_again = look_again.min(heartbeat.overdue_at());
            }
        }
        for it in cache.attachments().filter(|it| !cache.is_ceded(&it.driver)) {
            if may_record && has_wrong_record(it, || cache.node_info(&it.node)) {
                jobs.push(Job::WrongRecord(it.name.clone()));
            }
            if !it.has_volume_source && !it.is_established() {
                continue;
            }
            if it.deleting && may_record {
                jobs.push(Job::MountBoot(it.name.clone(), it.uid.clone()));
            }
            if self.evictions.has_broken_pods(it) {
                jobs.push(Job::Evictions(it.name.clone()));
            }
            if !it.is_established() {
                jobs.push(Job::PendingAttachment(it.name.clone(), it.uid.clone()));
            } else if may_record
                && lacks_record(it, || cache.node_info(&it.node), now)
                && it.pv.iter().any(|it| cache.volume(it).is_some())
                && cache.covers(it)
            {
                jobs.push(Job::Record(it.name.clone()));
            }
        }
        (jobs, look_again)
    }
}

/// A write that was denied will be denied again until a person grants the right.
fn pause_after(outcome: &Outcome<()>) -> Duration {
    let is_denied = outcome.as_ref().is_err_and(|it| it.is_lasting());
    Duration::from_secs(if is_denied { 30 } else { 1 })
}
