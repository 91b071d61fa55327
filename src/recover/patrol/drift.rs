//! Sweeps every volume in the cloud, to find where Kubernetes and the cloud disagree.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::future::join_all;

use super::Reconciler;
use crate::cluster::{Affected, Entry, Feature, Outcome, Read, Subject};
use crate::recover::report::{Deduplicator, Topic};
use crate::recover::{Phase, Status};
use crate::runtime::{self, lock, sleep_until};
use crate::safety::limits::READ_LAG;
use crate::safety::{
    Drift, DriftEvidence, Lookup, Reason, SuspectedDrift, Volume, VolumeAttachment, VolumeId,
    decide_drift,
};

/// An expired note is cleared once no replica's clock can still take it to stand.
const STALE_INTENT: Duration = Duration::from_secs(20);

/// Keeps a sweep under 2 requests a second, a tenth of what EC2 allows an account. With 200
/// volumes in each, 5,000 fit in one period.
const BATCH_GAP: Duration = Duration::from_millis(600);

/// What we last said of each volume that is adrift.
type Findings = Mutex<BTreeMap<VolumeId, Deduplicator>>;

impl Reconciler {
    pub(super) async fn sweep(&self) {
        let (findings, limits) = (Findings::default(), self.recovery.cloud.limits());
        loop {
            while self.cluster.view.read().ready().is_err() {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
            let began = runtime::instant();
            let volumes: Vec<VolumeId> = self.cluster.view.read().volume_ids().cloned().collect();
            lock(&findings).retain(|volume, _| volumes.binary_search(volume).is_ok());
            let batches = volumes.chunks(limits.sweep_batch).zip(0..);
            join_all(batches.map(async |(batch, number)| {
                sleep_until(began + BATCH_GAP.max(limits.reads.every * 2) * number).await;
                self.check_batch(batch, &findings).await;
            }))
            .await;
            self.retry_evictions().await;
            sleep_until(began + limits.sweep_period).await;
        }
    }

    async fn check_batch(&self, batch: &[VolumeId], findings: &Findings) {
        // Before the cloud is read, so that "attached" is older than what contradicts it.
        let attachments: Vec<_> = batch
            .iter()
            .map(|it| self.cluster.view.read().attachments_of(it))
            .collect();
        let disks = match self.recovery.cloud.survey(batch).await {
            Ok(disks) => disks,
            Err(fault) => {
                return tracing::warn!(%fault, volumes = batch.len(), "cannot look for drift");
            }
        };
        let all_missing = batch.iter().all(|it| disks.of(it) == Lookup::NotFound);
        if all_missing && !self.recovery.sees_this_cluster().await {
            return tracing::warn!(
                "none of the cluster's volumes or machines is visible: the account, project or region may be wrong"
            );
        }
        let checks = batch.iter().zip(attachments).map(|(volume, attachments)| {
            self.check_volume(volume, attachments, disks.of(volume), findings)
        });
        join_all(checks).await;
    }

    async fn check_volume(
        &self,
        volume: &VolumeId,
        attachments: Vec<Arc<VolumeAttachment>>,
        disk: Lookup<Volume>,
        findings: &Findings,
    ) {
        self.clear_expired_intents(volume).await;
        let suspicions: Vec<SuspectedDrift> = attachments
            .iter()
            .filter_map(|it| self.suspect(it, &disk))
            .collect();
        let orphaned =
            attachments.is_empty() && disk.found().is_some_and(|it| !it.attachments.is_empty());
        if suspicions.is_empty() && !orphaned {
            if lock(findings).remove(volume).is_some() {
                self.recovery.metrics.stuck.clear(volume);
            }
            return;
        }
        tokio::time::sleep(READ_LAG).await;
        // Boxed, because thousands of these futures exist at once and nearly none gets this far.
        if orphaned {
            Box::pin(self.report_orphan(volume, findings)).await;
        }
        for suspicion in suspicions {
            if let Err(fault) = Box::pin(self.confirm_drift(suspicion, findings)).await {
                tracing::debug!(%volume, %fault, "cannot confirm the drift");
            }
        }
    }

    pub(super) fn suspect(
        &self,
        attachment: &Arc<VolumeAttachment>,
        disk: &Lookup<Volume>,
    ) -> Option<SuspectedDrift> {
        let cache = self.cluster.view.read();
        let pv = Arc::clone(cache.volume(attachment.pv.as_ref()?)?);
        let node_info = cache.node_info(&attachment.node).filter(|it| {
            it.heartbeat
                .is_some_and(|it| !it.is_overdue(self.recovery.runtime.now()))
        })?;
        let drift = Drift::of(attachment, &pv, &node_info, disk)?;
        Some(SuspectedDrift {
            attachment: Arc::clone(attachment),
            pv,
            drift,
            seen_at: runtime::instant(),
        })
    }

    async fn confirm_drift(&self, first: SuspectedDrift, findings: &Findings) -> Outcome<()> {
        let recovery = &self.recovery;
        let evidence = self.observe_drift(first).await?;
        let (first, now) = (&evidence.first, recovery.runtime.now());
        let (volume, node) = (&first.pv.volume, &first.attachment.node);
        let (status, granted) = self.weigh(decide_drift(&evidence, &recovery.policy, now));
        let topic = || Topic {
            cause: "drift",
            node: Some(node),
            volume: Some(volume),
            evidence: evidence.disk.found().map(ToString::to_string),
            subjects: recovery.claims_of(volume),
            ..Topic::default()
        };
        self.tell_finding(volume, findings, topic(), &status);
        if granted.is_none() {
            return Ok(());
        }
        for pod in evidence.broken_pods() {
            let status = match evidence.evicts(pod, &recovery.policy) {
                true => Status::new(Phase::Acting, Reason::EvictPod),
                false => Status::new(Phase::Refused, Reason::PodNeedsRestart),
            };
            if status.phase == Phase::Acting {
                self.owe_eviction(pod, first);
            }
            self.tell(
                Topic {
                    subjects: vec![Subject::from(pod)],
                    ..topic()
                },
                &status,
            );
        }
        if self.apply(granted, topic).await.is_ok() {
            recovery
                .metrics
                .recovered(runtime::instant() - first.seen_at);
        }
        Ok(())
    }

    pub(super) async fn observe_drift(&self, first: SuspectedDrift) -> Outcome<DriftEvidence> {
        let (recovery, cluster) = (&self.recovery, &self.cluster);
        let (read_at, node) = (recovery.runtime.now(), &first.attachment.node);
        let curable = matches!(first.drift, Drift::Detached | Drift::LeftBehind(_));
        let pods = async {
            if curable && cluster.can(Feature::Pods) {
                cluster.api.pods(node).await
            } else {
                Ok(Vec::new())
            }
        };
        let (attachment, node_info, pods) = futures::try_join!(
            cluster.attachment(&first.attachment.name),
            cluster.node_info(node, Read::Fresh),
            pods
        )?;
        let affected = Affected {
            node_info: node_info.as_ref(),
            volumes: vec![Some(Arc::clone(&first.pv))],
            pods: &[],
        };
        let restraints = cluster
            .restraints(
                &[Feature::Lead, Feature::Annotate, Feature::Reattach],
                affected,
                Read::Fresh,
            )
            .await?;
        let old = first
            .attachment
            .instance()
            .filter(|_| matches!(first.drift, Drift::LeftBehind(_)));
        let recorded = first.attachment.current_record().map(|it| it.at);
        let current = node_info
            .as_ref()
            .and_then(|it| it.instance())
            .filter(|_| curable);
        let machines = (current
            .map(|it| (it, None))
            .into_iter()
            .chain(old.map(|it| (it, recorded))))
        .map(|(id, existed)| recovery.machine(id, existed));
        let (disk, machines) =
            futures::join!(recovery.cloud.volume(&first.pv.volume), join_all(machines));
        let node_machine = machines.iter().find(|it| Some(&it.id) == current);
        let created = node_machine.and_then(|it| Some(it.lookup.found()?.incarnation?.created));
        let machines = machines
            .iter()
            .map(|it| it.judge(disk.found().is_some(), recovery.runtime.now()))
            .collect();
        Ok(DriftEvidence {
            first,
            read_at,
            attachment,
            node_info,
            disk,
            machines,
            created,
            state_source: recovery.cloud.capabilities().state_source,
            pods,
            may_evict: cluster.can(Feature::Evict),
            restraints,
        })
    }

    /// It may be someone's repair in progress, so we only say that it is there.
    async fn report_orphan(&self, volume: &VolumeId, findings: &Findings) {
        let disk = self.recovery.cloud.volume(volume).await;
        let still_orphaned = self.cluster.view.read().attachments_of(volume).is_empty();
        if let Some(holder) = disk
            .found()
            .and_then(|it| it.attachments.first())
            .filter(|_| still_orphaned)
        {
            let topic = Topic {
                cause: "drift",
                volume: Some(volume),
                subjects: self.recovery.claims_of(volume),
                ..Topic::default()
            };
            self.tell_finding(
                volume,
                findings,
                topic,
                &Status::new(Phase::Refused, Reason::NoVolumeAttachment(holder.clone())),
            );
        }
    }

    fn tell_finding(
        &self,
        volume: &VolumeId,
        findings: &Findings,
        topic: Topic<'_>,
        status: &Status,
    ) {
        if status.phase == Phase::Done {
            return;
        }
        self.recovery.mark_stuck(volume, status);
        if lock(findings)
            .entry(volume.clone())
            .or_default()
            .is_news(status)
        {
            self.tell(topic, status);
        }
    }

    /// They hold nothing any more, but would puzzle a reader.
    async fn clear_expired_intents(&self, volume: &VolumeId) {
        let recovery = &self.recovery;
        let Some(pv) = self.cluster.view.read().volumes_of(volume).next().cloned() else {
            return;
        };
        let expired = |expires| recovery.runtime.now().age_of(expires) > STALE_INTENT;
        let (late, name, version) = (
            recovery.late_detaches_on(&pv),
            pv.name.clone(),
            pv.version.clone(),
        );
        // One at a time, since each write changes the version that the next would need.
        let entry = if recovery
            .intent_on(&pv)
            .is_some_and(|it| expired(it.expires))
        {
            Entry::DetachIntent(name, version, None)
        } else if !late.is_empty() && late.iter().all(|it| expired(it.expires)) {
            Entry::LateDetaches(name, version, Vec::new())
        } else {
            return;
        };
        let _ = recovery.keep(entry).await;
    }
}
