//! Has the controller's own rules judge what an inquiry has gathered.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::{StreamExt, stream};
use tokio::sync::OnceCell;

use super::Inquiry;
use crate::cluster::Role;
use crate::diagnose::advice::{Diagnosis, Invocation, Judgement, advice};
use crate::diagnose::dossier::Dossier;
use crate::diagnose::findings::findings;
use crate::diagnose::problem::{Finding, Problem};
use crate::host::lock;
use crate::recover::{ByHand, Phase, Recovery, Request};
use crate::safety::{Access, Case, Cause, InstanceId, NodeName, Reason};

/// A controller renews its Lease every 2 s; the rest is room for this computer's clock.
const ATTENDED_WITHIN: Duration = Duration::from_secs(30);

/// Each makes several requests, and dozens of new connections at once can time out.
const JUDGEMENTS_AT_ONCE: usize = 4;

impl Inquiry {
    /// For each dossier, in order.
    pub async fn diagnose(
        &self,
        dossiers: &[Dossier],
        patience: Duration,
        invocation: &Invocation,
    ) -> Vec<Vec<Diagnosis>> {
        let on_nodes = Mutex::default();
        let each = async |dossier: &Dossier| {
            let mut diagnoses = Vec::new();
            for finding in findings(dossier, patience, self.now()) {
                let judgement = self.judge(dossier, &finding, &on_nodes).await;
                // The cloud was read after the cluster, and the volume has moved on in between.
                if matches!(finding.problem, Problem::Drift(_))
                    && judgement.as_ref().is_some_and(|it| it.phase == Phase::Done)
                {
                    continue;
                }
                let attended = judgement.is_some() && self.is_attended(dossier).await;
                let next = advice(dossier, &finding, judgement.as_ref(), attended, invocation);
                diagnoses.push(Diagnosis {
                    finding,
                    judgement,
                    next,
                });
            }
            diagnoses
        };
        stream::iter(dossiers)
            .map(each)
            .buffered(JUDGEMENTS_AT_ONCE)
            .collect()
            .await
    }

    async fn is_attended(&self, dossier: &Dossier) -> bool {
        let Some((desk, driver)) = self.desk(dossier).zip(dossier.driver.as_ref()) else {
            return false;
        };
        let read = async || {
            let control = self.listing.control(driver).await.ok().flatten();
            let renewed = control
                .filter(|it| it.holder.is_some())
                .and_then(|it| it.renewed);
            renewed.is_some_and(|it| self.host.now().age_of(it) < ATTENDED_WITHIN)
        };
        *desk.attended.get_or_init(read).await
    }

    async fn judge(
        &self,
        dossier: &Dossier,
        finding: &Finding,
        on_nodes: &NodeJudgements,
    ) -> Option<Judgement> {
        let (desk, driver, node) = (
            self.desk(dossier)?,
            dossier.driver.as_ref()?,
            finding.node.as_ref()?,
        );
        let rules = || {
            let open = || {
                let link = self
                    .listing
                    .link(driver, Arc::clone(&desk.cloud), Role::onlooker());
                let policy = self.policy.clone();
                ByHand::new(&Recovery::new(
                    self.host.clone(),
                    Arc::clone(&desk.cloud),
                    Some(link),
                    policy,
                    Arc::default(),
                ))
            };
            desk.rules.get_or_init(open).as_ref()
        };
        let detach = async |holder: &InstanceId, cause| {
            let case = Case {
                volume: dossier.id.clone()?,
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
                let holder = dossier
                    .bond_on(node)?
                    .instance
                    .as_ref()
                    .or(dossier.instance_of(node));
                detach(holder?, Cause::Unfinished).await
            }
            Problem::HeldElsewhere(holder) => {
                detach(holder, Cause::Publish(Access::SingleNode)).await
            }
            Problem::Drift(_) => {
                let name = &dossier.bond_on(node)?.sheet.name;
                let verdict = rules()?.examine_drift(name, dossier.disk.as_ref()?).await;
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
