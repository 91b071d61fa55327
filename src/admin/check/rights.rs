//! Whether a service account has the rights that we need in the cluster.

use super::findings::Finding;
use super::install::Component;
use crate::admin::{Caller, ServiceAccount, Upkeep};
use crate::cluster::LeaseName;
use crate::cluster::{Feature, NODE_RIGHTS, RIGHTS, Right, RightScope};
use crate::safety::ClusterFault;

const TEST: &str = "rights";

pub struct RequiredRights {
    pub account: ServiceAccount,
    pub component: Component,
    pub evicts: bool,
    pub driver: Option<String>,
    pub lease_namespace: String,
}

impl RequiredRights {
    pub async fn check(&self, api: &Upkeep, caller: &Caller) -> Vec<Finding> {
        let account = &self.account;
        let (rights, manifest) = match self.component {
            Component::Controller => (RIGHTS, "deploy/rbac.yaml"),
            Component::Node => (NODE_RIGHTS, "deploy/node-rbac.yaml"),
        };
        let mut rights = rights.to_vec();
        rights.retain(|it| self.evicts || it.feature != Feature::Evict);
        let lease = LeaseName::new(
            &self.lease_namespace,
            self.driver.as_deref().unwrap_or_default(),
        );
        let other = Some(account).filter(|it| caller.account.as_ref() != Some(it));
        match api.lacking(other, &rights, &lease).await {
            Ok(lacking) if lacking.is_empty() => {
                let message = format!("service account {account} has all {} rights", rights.len());
                vec![Finding::ok(TEST, message)]
            }
            Ok(lacking) => lacking
                .iter()
                .map(|it| self.missing(it, manifest))
                .collect(),
            Err(fault) => {
                let is_denied = matches!(fault, ClusterFault::Denied(_));
                let message = format!("the rights of {account} were not checked: {fault}");
                let remedy = if is_denied {
                    "run check in the pod, or as someone who may create SubjectAccessReviews"
                } else {
                    "run check again"
                };
                vec![Finding::failed(TEST, message, remedy).failing_if(!is_denied)]
            }
        }
    }

    fn missing(&self, right: &Right, manifest: &str) -> Finding {
        let lacks = format!("service account {} may not {}", self.account, right.text);
        if right.scope == RightScope::OwnLease && self.driver.is_none() {
            let remedy = "pass --driver-name, so that its own Lease can be asked about";
            return Finding::warning(TEST, format!("{lacks}, unless it is by name"), remedy);
        }
        // The node sidecar repairs mounts with no rights at all.
        let matters = right.feature != Feature::Events
            && (self.component == Component::Controller || self.evicts);
        let lost = match (self.component, right.feature) {
            (Component::Node, Feature::Pods) => "Events about pods, and --evict-pods",
            (_, feature) => feature.describe(),
        };
        let message = format!("{lacks}, which disables {lost}");
        Finding::failed(TEST, message, format!("bind the roles of {manifest} to it"))
            .failing_if(matters)
    }
}
