//! What a command can tell of a Node that we have released.

use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::storage::v1::VolumeAttachment;
use kube::ResourceExt;

use crate::cluster::kube::annotations::{self, RELEASED, Released};
use crate::cluster::kube::fields;
use crate::cluster::{Access, Outcome};
use crate::runtime::Runtime;
use crate::safety::printable;

/// The name of an attachment that the release of this node began to delete less than `grace` ago.
/// With no record of the release, any of the node's attachments may be part of it.
pub async fn still_detaching(
    access: &Access,
    node: &Node,
    grace: Duration,
) -> Outcome<Option<String>> {
    let (attachments, node_name) = (access.all(), node.name_any());
    let deleting = |it: VolumeAttachment| {
        let deleted = fields::deleted(&it.metadata)?;
        let is_recent = Runtime::system().now().is_near(deleted, grace);
        (it.spec.node_name == node_name && is_recent).then(|| printable(&it.name_any()))
    };
    let Some(Released { release, .. }) = annotations::decode(&node.metadata, RELEASED) else {
        return Ok(attachments.list(deleting).await?.into_iter().next());
    };
    for name in &release.attachments {
        if let Some(found) = attachments.get(name.as_str()).await?.and_then(deleting) {
            return Ok(Some(found));
        }
    }
    Ok(None)
}
