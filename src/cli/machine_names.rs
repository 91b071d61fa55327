//! Finds the node behind a machine's ID.

use std::collections::BTreeSet;

use crate::cluster::{NodeDetails, Snapshot};
use crate::diagnose::Clouds;
use crate::safety::{InstanceId, NodeName};

/// `id`: as we print it, as a driver or a Node's providerID gives it, or the last part of one of those.
pub fn nodes_of(id: &str, snapshot: &Snapshot, clouds: &Clouds) -> BTreeSet<NodeName> {
    let is_it = |it: &str| {
        [Some(it), it.rsplit('/').next()]
            .into_iter()
            .flatten()
            .any(|it| it.eq_ignore_ascii_case(id))
    };
    let nodes = (snapshot.nodes.iter()).filter(|(name, node)| {
        names(name, node, snapshot, clouds)
            .iter()
            .any(|it| is_it(it))
    });
    // While a Node exists, an attachment may name a machine that is no longer that node.
    let attached = snapshot.attachments.iter().filter(|it| {
        let recorded = it.recorded_machine.as_ref().map(InstanceId::as_str);
        !snapshot.nodes.contains_key(&it.node)
            && it.node_id.as_deref().into_iter().chain(recorded).any(is_it)
    });
    nodes
        .map(|it| it.0)
        .chain(attached.map(|it| &it.node))
        .cloned()
        .collect()
}

/// The names of the machine that the node is now. A Node keeps its first providerID for good.
fn names(name: &NodeName, node: &NodeDetails, snapshot: &Snapshot, clouds: &Clouds) -> Vec<String> {
    let Some(platform) = snapshot.platform_of(name, clouds.flags) else {
        return Vec::from_iter(node.provider_id.clone());
    };
    let cloud = clouds.of(platform);
    let provider =
        (cloud.machines).machine_of_node(node.provider_id.as_deref(), node.system_uuid.as_deref());
    let mut registered = node.drivers.values().map(|it| &it.node_id);
    let registered = registered.find_map(|it| Some((cloud.volumes.instance_id(it)?, it.clone())));
    let by_provider = provider
        .id()
        .filter(|it| registered.iter().all(|(id, _)| id == *it));
    let by_provider = by_provider
        .into_iter()
        .flat_map(|it| node.provider_id.clone().into_iter().chain([it.to_string()]));
    let by_driver = registered
        .iter()
        .flat_map(|(id, text)| [id.to_string(), text.clone()]);
    by_provider.chain(by_driver).collect()
}
