//! Which drivers to test, and whether they are registered on any node.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::storage::v1::CSINode;
use kube::ResourceExt;

use super::findings::Finding;
use super::install::{Install, is_node_only};
use super::{CLUSTER, Check, DRIVERS, Report};
use crate::cloud::Provider;
use crate::safety::{ClusterFault, printable};

/// The drivers to test, each with the nodes that it is registered on.
pub type Drivers = BTreeMap<String, BTreeSet<String>>;

impl Check {
    /// The one that the caller names. Or else those that an install names, and those that are
    /// registered on some node.
    pub(super) async fn drivers(&self, installs: &[Install<'_>], report: Report<'_>) -> Drivers {
        let named = (installs.iter().filter_map(|it| it.driver())).chain(self.driver.clone());
        let mut drivers = Drivers::from_iter(named.map(|it| (it, BTreeSet::new())));
        let csi_nodes = self.access.all::<CSINode>();
        let listed = csi_nodes.list(|it| Some((it.name_any(), it.spec.drivers)));
        match listed.await {
            Ok(nodes) => {
                for (node, registered) in nodes {
                    for driver in registered {
                        drivers.entry(driver.name).or_default().insert(node.clone());
                    }
                }
                drivers.retain(|name, _| self.driver.as_ref().is_none_or(|it| it == name));
                unregistered(&drivers).for_each(|it| report(CLUSTER, it));
            }
            // The node sidecar's own account may not list them, and has no need to.
            Err(ClusterFault::Denied(_)) if is_node_only(installs) => {}
            Err(fault) if self.driver.is_some() => {
                let what = "whether the driver is registered";
                report(CLUSTER, Finding::unread(DRIVERS, what, &fault));
            }
            Err(fault) => {
                let message = format!("the drivers cannot be listed: {fault}");
                let finding = Finding::failed(DRIVERS, message, "pass --driver-name");
                report(CLUSTER, finding);
            }
        }
        drivers
    }
}

fn unregistered(drivers: &Drivers) -> impl Iterator<Item = Finding> {
    let none = drivers.is_empty().then(|| {
        let message = "no CSI driver is registered on any node";
        Finding::failed(DRIVERS, message, "install the driver first")
    });
    let each = drivers.iter().filter(|(_, nodes)| nodes.is_empty());
    none.into_iter().chain(each.map(|(name, _)| {
        let message = format!("the driver {} is registered on no node", printable(name));
        let remedy =
            "compare its name with those in kubectl get csidrivers, and see that its node pods run";
        Finding::failed(DRIVERS, message, remedy)
    }))
}

/// The driver that an install is taken to serve if its manifest names none, as a sidecar's need
/// not: the cluster's only driver, or else the only one whose cloud we know.
pub fn presumed_driver(drivers: &Drivers) -> Option<&String> {
    let may_be_meant = |it: &&String| {
        drivers.len() == 1 || Provider::of_driver(it).is_some_and(|it| it.has_volume_source)
    };
    let mut candidates = drivers.keys().filter(may_be_meant);
    candidates.next().filter(|_| candidates.next().is_none())
}
