//! Whether our out-of-service taint has stayed on a node that is back.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use super::findings::Finding;
use crate::admin::released::still_detaching;
use crate::cluster::kube::annotations::{self, RELEASED, Released};
use crate::cluster::kube::translate::is_our_taint;
use crate::cluster::kube::{NODE_LEASES, fields};
use crate::cluster::{Access, Outcome};
use crate::diagnose::{Invocation, shell_word};
use crate::safety::limits::TAINT_GRACE;
use crate::safety::printable;

const TEST: &str = "taints";

/// A kubelet renews its Lease in this time, and a controller removes a taint in much less.
const WATCH: Duration = Duration::from_secs(12);

/// The driver that the caller has named, and the nodes that it is registered on.
type OneDriver<'a> = (&'a String, &'a BTreeSet<String>);

/// Returns the subject, and what was found.
pub async fn check(
    access: &Access,
    only: Option<OneDriver<'_>>,
    invocation: &Invocation,
) -> (String, Vec<Finding>) {
    let what = "whether our taint is on a node that is back";
    let found = match left_behind(access, only, invocation).await {
        Ok(found) if found.is_empty() => {
            vec![Finding::ok(TEST, "our taint is on no node that is back")]
        }
        Ok(found) => found,
        Err(fault) => vec![Finding::unread(TEST, what, &fault)],
    };
    ("nodes".to_owned(), found)
}

async fn left_behind(
    access: &Access,
    only: Option<OneDriver<'_>>,
    invocation: &Invocation,
) -> Outcome<Vec<Finding>> {
    let nodes = access.all::<Node>();
    let record = |node: &Node| annotations::decode::<Released>(&node.metadata, RELEASED);
    // The taint may be what keeps the driver's pod off the node.
    let is_wanted = |node: &Node| {
        only.is_none_or(|(driver, nodes)| {
            nodes.contains(&node.name_any()) || record(node).is_some_and(|it| it.driver == *driver)
        })
    };
    let tainted = |it| Some(it).filter(is_tainted).filter(is_wanted);
    let mut suspects = nodes.list(tainted).await?;
    if suspects.is_empty() {
        return Ok(Vec::new());
    }
    let before = heartbeats(access).await?;
    suspects.retain(|node| {
        let at_release = record(node).and_then(|it| it.release.heartbeat);
        (before.get(&node.name_any())).is_some_and(|it| Some(*it) != at_release)
    });
    if suspects.is_empty() {
        return Ok(Vec::new());
    }
    // The node may have died again, and the time in its Lease is by a clock that need not agree with ours.
    tokio::time::sleep(WATCH).await;
    let (after, mut found) = (heartbeats(access).await?, Vec::new());
    for name in suspects.iter().map(ResourceExt::name_any) {
        if after.get(&name) > before.get(&name)
            && let Some(node) = nodes.get(&name).await?.filter(is_tainted)
        {
            let detaching = still_detaching(access, &node, TAINT_GRACE + WATCH).await?;
            found.push(finding(&name, detaching, invocation));
        }
    }
    Ok(found)
}

fn is_tainted(node: &Node) -> bool {
    fields::taints(node).any(is_our_taint)
}

async fn heartbeats(access: &Access) -> Outcome<BTreeMap<String, Timestamp>> {
    let renewal = |it: Lease| Some((it.name_any(), fields::renewed(&it)?));
    let renewals = access.within(NODE_LEASES).list(renewal).await?;
    Ok(BTreeMap::from_iter(renewals))
}

/// `detaching`: an attachment that a controller would keep the taint for.
fn finding(node: &str, detaching: Option<String>, invocation: &Invocation) -> Finding {
    let command = invocation.line(&format!("release {}", shell_word(&format!("node/{node}"))));
    let fault = format!(
        "node/{} is back, but has our out-of-service taint",
        printable(node)
    );
    match detaching {
        None => Finding::failed(
            TEST,
            format!("{fault}, which keeps pods off it, and no controller is removing that"),
            command,
        ),
        Some(attachment) => Finding::warning(
            TEST,
            format!(
                "{fault}, which stays for up to a minute while volumeattachment/{attachment} is being deleted"
            ),
            format!("if no controller has removed it by then, run {command}"),
        ),
    }
}
