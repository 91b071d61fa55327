//! Has the controller's own rules judge what an inquiry has gathered.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::{StreamExt, stream};
use tokio::sync::OnceCell;

use super::Diagnoser;
use crate::cluster::Role;
use crate::diagnose::advice::{Diagnosis, Invocation, Judgement, advice};
use crate::diagnose::findings::findings;
use crate::diagnose::problem::{Finding, Problem};
use crate::diagnose::volume_info::VolumeInfo;
use crate::recover::{ByHand, Phase, Recovery, Request};
use crate::runtime::lock;
use crate::safety::{Access, Cause, DetachCase, InstanceId, NodeName, Reason};

/// A controller renews its Lease every 2 s; the rest is room for this computer's clock.
const LEASE_RENEWED_WITHIN: Duration = Duration::from_secs(30);

/// Each makes several requests, and dozens of new connections at once can time out.
const JUDGEMENTS_AT_ONCE: usize = 4;

impl Diagnoser {
    /// For each dossier, in order.
    pub async fn diagnose(
        &self,
        volume_infos: &[VolumeInfo],
        patience: Duration,
        invocation: &Invocation,
    ) -> Vec<Vec<Diagnosis>> {
        let on_nodes = Mutex::default();
        let each = async |info: &VolumeInfo| {
            let mut diagnoses = Vec::new();
            for finding in findings(info, patience, self.now()) {
                let judgement = self.judge(info, &finding, &on_nodes).await;
                // The cloud was read after the cluster, and the volume has moved on in between.
                if matches!(finding.problem, Problem::Drift(_))
                    && judgement.as_ref().is_some_and(|it| it.phase == Phase::Done)
                {
                    continue;
                }
                let has_controller = judgement.is_some() && self.has_controller(info).await;
                let next = advice(
                    info,
                    &finding,
                    judgement.as_ref(),
                    has_controller,
                    invocation,
                );
                diagnoses.push(Diagnosis {
                    finding,
                    judgement,
                    next,
                });
            }
            diagnoses
        };
        stream::iter(volume_infos)
            .map(each)
            .buffered(JUDGEMENTS_AT_ONCE)
            .collect()
            .await
    }

    async fn has_controller(&self, info: &VolumeInfo) -> bool {
        let Some((cloud_client, driver)) = self.cloud_client(info).zip(info.driver.as_ref()) else {
            return false;
        };
        let read = async || {
            let control = self.listing.lease(driver).await.ok().flatten();
            let renewed = control
                .filter(|it| it.holder.is_some())
                .and_then(|it| it.renewed);
            renewed.is_some_and(|it| self.runtime.now().age_of(it) < LEASE_RENEWED_WITHIN)
        };
        *cloud_client.has_controller.get_or_init(read).await
    }

    async fn judge(
        &self,
        info: &VolumeInfo,
        finding: &Finding,
        on_nodes: &NodeJudgements,
    ) -> Option<Judgement> {
        let (cloud_client, driver, node) = (
            self.cloud_client(info)?,
            info.driver.as_ref()?,
            finding.node.as_ref()?,
        );
        let rules = || {
            let open = || {
                let cluster =
                    self.listing
                        .cluster(driver, Arc::clone(&cloud_client.cloud), Role::onlooker());
                let policy = self.policy.clone();
                ByHand::new(&Recovery::new(
                    self.runtime.clone(),
                    Arc::clone(&cloud_client.cloud),
                    Some(cluster),
                    policy,
                    Arc::default(),
                ))
            };
            cloud_client.rules.get_or_init(open).as_ref()
        };
        let detach = async |holder: &InstanceId, cause| {
            let case = DetachCase {
                volume: info.id.clone()?,
                holder: Some(holder.clone()),
                cause,
            };
            Some(
                rules()?
                    .recovery()
                    .examine(&Request::new(case))
                    .await
                    .1
                    .into(),
            )
        };
        let unreadable = |fault| Judgement {
            phase: Phase::Refused,
            reason: Reason::ClusterUnreadable(fault),
        };
        match &finding.problem {
            Problem::NodeDown(_) => {
                let rules = rules()?;
                let shared = Arc::clone(
                    lock(on_nodes)
                        .entry((driver.clone(), node.clone()))
                        .or_default(),
                );
                let examine = async || {
                    rules
                        .examine_node(node)
                        .await
                        .map_or_else(unreadable, |it| it.1.into())
                };
                Some(shared.get_or_init(examine).await.clone())
            }
            Problem::DetachStuck(_) => {
                let holder = info
                    .attachment_on(node)?
                    .instance
                    .as_ref()
                    .or(info.instance_of(node));
                detach(holder?, Cause::Unfinished).await
            }
            Problem::HeldElsewhere(holder) => {
                detach(holder, Cause::Publish(Access::SingleNode)).await
            }
            Problem::Drift(_) => {
                let name = &info.attachment_on(node)?.details.name;
                let verdict = rules()?.examine_drift(name, info.disk.as_ref()?).await;
                verdict.map_or_else(
                    |fault| Some(unreadable(fault)),
                    |it| it.map(Judgement::from),
                )
            }
            _ => None,
        }
    }
}

/// A node is judged once, however many volumes it holds.
type NodeJudgements = Mutex<BTreeMap<(String, NodeName), Arc<OnceCell<Judgement>>>>;
