//! Asks one cloud, and puts what it says to the controller's own rules.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use futures::future::join_all;
use tokio::sync::OnceCell;

use super::problem::{Finding, Problem};
use super::volume_info::VolumeInfo;
use crate::cloud::{Cloud, Gateway, Provider};
use crate::cluster::{ClusterClient, Outcome, Read};
use crate::repair::{About, Decision, HangAdvice, Observer, Request};
use crate::runtime::{Runtime, lock};
use crate::safety::{
    AccessMode, Cause, DriftEvidence, InstanceId, Lookup, NodeEvidence, NodeName, Now, Policy,
    Reason, Verdict, Volume, VolumeId, decide_detach, preview_drift, preview_release,
};

type NodeReading = Outcome<(NodeEvidence, Option<HangAdvice>)>;

pub struct CloudClient {
    pub cloud: Arc<Cloud>,
    pub observer: Observer,
    listed_at: Now,
    /// Why nothing that the cloud says can be used.
    pub fault: Option<String>,
    /// A node is read once, however many volumes it holds.
    nodes: Mutex<BTreeMap<NodeName, Arc<OnceCell<Arc<NodeReading>>>>>,
    pub platform: Option<&'static Provider>,
}

impl CloudClient {
    /// `cluster` must heed no pause, since the advice depends on what a person's command would do.
    pub fn new(
        (cluster, listed_at): (Arc<ClusterClient>, Now),
        platform: Option<&'static Provider>,
        cloud: Arc<Cloud>,
        runtime: &Runtime,
    ) -> Self {
        let gateway = Gateway::for_command(Arc::clone(&cloud), runtime);
        Self {
            cloud,
            observer: Observer::new(runtime, gateway, Some(cluster), Policy::default()),
            listed_at,
            fault: None,
            nodes: Mutex::default(),
            platform,
        }
    }

    /// The error is for a person.
    pub async fn read_disks(&self, ids: &[VolumeId]) -> Result<Vec<Lookup<Volume>>, String> {
        let (observer, limits) = (&self.observer, self.observer.cloud.limits());
        let read = async |batch: &[VolumeId]| match observer.cloud.read_volumes_once(batch).await {
            Ok(answers) => Ok(Vec::from_iter(batch.iter().map(|it| answers.of(it)))),
            Err(fault) => Err(fault.to_string()),
        };
        let mut batches = ids.chunks(limits.sweep_batch);
        let Some(first) = batches.next() else {
            return Ok(Vec::new());
        };
        // The first goes alone, so that missing credentials cost one failure.
        let mut disks = read(first).await?;
        for batch in join_all(batches.map(read)).await {
            disks.extend(batch?);
        }
        if disks.iter().all(|it| it.found().is_none()) {
            self.require_cluster_visible().await?;
        }
        Ok(disks)
    }

    /// The error is for a person.
    pub async fn require_cluster_visible(&self) -> Result<(), String> {
        // Silent nodes count too, since this computer's clock may make every node look silent.
        let machines: Vec<_> = self.observer.cached(|cache| {
            let machines = (cache.node_infos()).filter_map(|it| it.covered_machine().cloned());
            machines.take(self.observer.cloud.limits().batch).collect()
        });
        match self.observer.sees_any(&[], &machines).await {
            true => Ok(()),
            false => Err("it shows none of this cluster's disks or machines, so the account, project or region may be wrong".to_owned()),
        }
    }

    async fn read_node(&self, node: &NodeName) -> Arc<NodeReading> {
        let once = Arc::clone(lock(&self.nodes).entry(node.clone()).or_default());
        let read = async {
            let evidence = self.observer.node_evidence(node, Read::Fresh).await?;
            let local_disks = self.observer.has_local_disks(&evidence).await;
            let advice = HangAdvice::new(&self.observer, (node, &evidence), local_disks, None);
            Ok((evidence, advice))
        };
        Arc::clone(once.get_or_init(async || Arc::new(read.await)).await)
    }

    /// What the controller would decide about a finding. `None` for one that it does not cure.
    pub async fn decide(
        &self,
        info: &VolumeInfo,
        finding: &Finding,
        policy: &Policy,
    ) -> Option<Decision> {
        let (observer, node) = (&self.observer, finding.node.as_ref()?);
        let detach = async |holder: &InstanceId, cause| {
            let request = Request::new(info.id.as_ref()?, Some(holder), cause);
            let evidence = observer.first_detach_evidence(&request).await;
            Some(decision(Ok(decide_detach(
                &evidence,
                policy,
                observer.now(),
            ))))
        };
        match &finding.problem {
            Problem::NodeDown(_) => {
                let name = info.attachment_on(node).map(|it| &it.details.name);
                Some(match &*self.read_node(node).await {
                    Ok((evidence, advice)) => {
                        let verdict = preview_release(evidence, name, policy, observer.now());
                        let mut decision = decision(Ok(verdict));
                        let may_hang = matches!(decision.reason, Reason::NodeSilent(_));
                        decision.about.advice = advice.clone().filter(|_| may_hang).map(Box::new);
                        decision
                    }
                    Err(fault) => decision::<()>(Err(fault.clone())),
                })
            }
            Problem::DetachStuck(_) => {
                let published_to = info.attachment_on(node)?.instance.as_ref();
                let holder = published_to.or(info.instance_of(node))?;
                let mut decision = detach(holder, Cause::Unfinished).await?;
                if matches!(decision.reason, Reason::HolderMayWrite(_))
                    && info.is_overdue(node, self.listed_at)
                    && info.instance_of(node) == Some(holder)
                    && let Ok((_, advice)) = &*self.read_node(node).await
                {
                    decision.about.advice = advice.clone().map(Box::new);
                }
                Some(decision)
            }
            Problem::HeldElsewhere(holder) => {
                detach(&holder.instance, Cause::Publish(AccessMode::SingleNode)).await
            }
            Problem::Drift(_) | Problem::Unwanted { .. } if info.is_off(node) => {
                let name = &info.attachment_on(node)?.details.name;
                let attachment = observer.cached(|it| it.attachment(name).cloned())?;
                // As of the listing, or a slow cloud would make its heartbeat look overdue.
                let first =
                    observer.suspect_drift(&attachment, info.disk.as_ref()?, self.listed_at)?;
                let evidence = observer.drift_evidence(first).await;
                let preview = |it: DriftEvidence| {
                    preview_drift(&it.with_second_read_only(), policy, observer.now())
                };
                Some(decision(evidence.map(preview)))
            }
            _ => None,
        }
    }
}

fn decision<A>(verdict: Outcome<Verdict<A>>) -> Decision {
    let verdict = verdict.unwrap_or_else(|fault| Verdict::refuse(fault.into()));
    Decision::of(&verdict, About::default())
}
