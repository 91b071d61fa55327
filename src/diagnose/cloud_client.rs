//! Asks one driver's cloud, and puts what it says to the controller's own rules.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use futures::future::join_all;
use tokio::sync::OnceCell;

use super::problem::{Finding, Problem};
use super::volume_info::VolumeInfo;
use crate::cloud::{Cloud, Gateway};
use crate::cluster::{Listing, Outcome, Read, Role};
use crate::repair::{About, Decision, HangAdvice, Observer, Request};
use crate::runtime::{Runtime, lock};
use crate::safety::{
    AccessMode, Cause, InstanceId, Lookup, NodeEvidence, NodeName, Now, Policy, Verdict, Volume,
    VolumeId, decide_detach, preview_drift, preview_release,
};

type NodeReading = Outcome<(NodeEvidence, Option<HangAdvice>)>;

pub struct CloudClient {
    pub cloud: Arc<Cloud>,
    pub observer: Observer,
    listed_at: Now,
    /// Why nothing that the cloud says can be used.
    pub fault: Option<String>,
    /// A node is read once, however many volumes it holds.
    nodes: Mutex<BTreeMap<NodeName, Arc<OnceCell<NodeReading>>>>,
    pub has_controller: OnceCell<bool>,
}

impl CloudClient {
    pub fn new(listing: &Listing, driver: &str, cloud: Arc<Cloud>, runtime: &Runtime) -> Self {
        let cluster = listing.cluster(driver, Arc::clone(&cloud), Role::read_only());
        let gateway = Gateway::for_command(Arc::clone(&cloud), runtime);
        Self {
            cloud,
            observer: Observer::new(runtime, gateway, Some(cluster)),
            listed_at: listing.read_at(),
            fault: None,
            nodes: Mutex::default(),
            has_controller: OnceCell::new(),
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
            // Silent nodes count too, since this computer's clock may make every node look silent.
            let machines: Vec<_> = observer.cached(|cache| {
                let machines = cache
                    .node_infos()
                    .filter_map(|it| it.registered.id().cloned());
                machines.take(limits.batch).collect()
            });
            if !observer.sees_any(&[], &machines).await {
                return Err("it shows none of this cluster's disks or machines, so the account, project or region may be wrong".to_owned());
            }
        }
        Ok(disks)
    }

    async fn read_node(&self, node: &NodeName) -> NodeReading {
        let evidence = self.observer.node_evidence(node, Read::Fresh).await?;
        let local_disks = self.observer.has_local_disks(&evidence).await;
        let advice = HangAdvice::new(&self.observer, (node, &evidence), local_disks, None);
        Ok((evidence, advice))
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
                let name = &info.attachment_on(node)?.details.name;
                let once = Arc::clone(lock(&self.nodes).entry(node.clone()).or_default());
                Some(match once.get_or_init(|| self.read_node(node)).await {
                    Ok((evidence, advice)) => {
                        let verdict = preview_release(evidence, name, policy, observer.now());
                        let mut decision = decision(Ok(verdict));
                        decision.about.advice = advice.clone().map(Box::new);
                        decision
                    }
                    Err(fault) => decision::<()>(Err(fault.clone())),
                })
            }
            Problem::DetachStuck(_) => {
                let published_to = info.attachment_on(node)?.instance.as_ref();
                detach(published_to.or(info.instance_of(node))?, Cause::Unfinished).await
            }
            Problem::HeldElsewhere(holder) => {
                detach(holder, Cause::Publish(AccessMode::SingleNode)).await
            }
            Problem::Drift(_) => {
                let name = &info.attachment_on(node)?.details.name;
                let attachment = observer.cached(|it| it.attachment(name).cloned())?;
                // As of the listing, or a slow cloud would make its heartbeat look overdue.
                let first =
                    observer.suspect_drift(&attachment, info.disk.as_ref()?, self.listed_at)?;
                let evidence = observer.drift_evidence(first).await;
                Some(decision(
                    evidence.map(|it| preview_drift(&it, policy, observer.now())),
                ))
            }
            _ => None,
        }
    }
}

fn decision<A>(verdict: Outcome<Verdict<A>>) -> Decision {
    let verdict = verdict.unwrap_or_else(|fault| Verdict::refuse(fault.into()));
    Decision::of(&verdict, About::default())
}
