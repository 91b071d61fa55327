//! What our controllers leave on other people's objects, and its removal.

use std::fmt;

use k8s_openapi::api::core::v1::{Node, ObjectReference, PersistentVolume};
use k8s_openapi::api::storage::v1::VolumeAttachment;
use kube::api::ListParams;
use kube::{Resource, ResourceExt};
use serde::Serialize;
use serde_json::{Value, json};

use super::{Upkeep, gather};
use crate::cluster::Outcome;
use crate::cluster::kube::annotations::{
    self, ATTACHED, DETACHING, FORCED, FOREIGN_TAINTS, LATE_DETACHES, LateDetaches, NUDGED,
    RELEASED, Released, WAITS,
};
use crate::cluster::kube::fault::call;
use crate::cluster::kube::in_tree;
use crate::cluster::kube::translate::is_our_taint;
use crate::cluster::kube::write::merge;
use crate::runtime::Runtime;
use crate::safety::limits::{INTENTS_EXPIRED, TAINT_GRACE};
use crate::safety::{ClusterFault, DetachIntent, Stamp, printable};

/// How often an object is read again because someone else wrote to it first.
const TRIES: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum ObjectKind {
    Node,
    PersistentVolume,
    VolumeAttachment,
}

/// All of ours on one object.
#[derive(Clone, Debug, Serialize)]
pub struct Leftover {
    kind: ObjectKind,
    name: String,
    /// Whether our taint is to go.
    taint: bool,
    /// Those that are to go.
    annotations: Vec<&'static str>,
    /// The record of a forced detach, in words.
    pub forced: Option<String>,
    /// What must stay for now, and why.
    pub kept: Option<String>,
    /// Holds only for the version that was judged.
    #[serde(skip)]
    patch: Value,
    #[serde(skip)]
    reference: ObjectReference,
}

impl Leftover {
    fn new(
        kind: ObjectKind,
        object: &impl Resource<DynamicType = ()>,
        keys: &[&'static str],
    ) -> Self {
        let meta = object.meta();
        let mut annotations = keys.to_vec();
        annotations.retain(|key| annotations::text(meta, key).is_some());
        let mut patch = json!({ "metadata": { "resourceVersion": meta.resource_version } });
        for key in &annotations {
            patch["metadata"]["annotations"][key] = Value::Null;
        }
        Self {
            kind,
            name: object.name_any(),
            taint: false,
            annotations,
            forced: None,
            kept: None,
            patch,
            reference: object.object_ref(&()),
        }
    }

    /// What is to go, in words.
    pub fn removable(&self) -> Option<String> {
        let taint = self.taint.then_some("the out-of-service taint");
        let parts: Vec<_> = taint.iter().chain(&self.annotations).copied().collect();
        (!parts.is_empty()).then(|| parts.join(", "))
    }

    fn if_any(self) -> Option<Self> {
        (self.removable().is_some() || self.kept.is_some()).then_some(self)
    }
}

impl fmt::Display for Leftover {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            ObjectKind::Node => "node",
            ObjectKind::PersistentVolume => "pv",
            ObjectKind::VolumeAttachment => "volumeattachment",
        };
        write!(f, "{kind}/{}", printable(&self.name))
    }
}

impl Upkeep {
    /// Those of `driver`'s controllers, or with `None` of any.
    pub async fn leftovers(&self, driver: Option<&str>) -> Outcome<Vec<Leftover>> {
        let all = ListParams::default;
        let marked = |it: Node| is_marked(&it, driver).then_some(it);
        let mut leftovers = Vec::new();
        for node in gather(self.access.all(), all(), marked).await? {
            leftovers.push(self.on_node(&node, driver).await?);
        }
        leftovers.extend(gather(self.access.all(), all(), |it| on_volume(&it, driver)).await?);
        leftovers.extend(gather(self.access.all(), all(), |it| on_attachment(&it, driver)).await?);
        Ok(leftovers)
    }

    /// Judges the object afresh, and returns what was removed and what was kept.
    pub async fn remove(
        &self,
        planned: &Leftover,
        driver: Option<&str>,
    ) -> Outcome<Option<Leftover>> {
        for _ in 0..TRIES {
            let leftover = self.read_again(planned, driver).await?;
            let Some((it, parts)) = leftover.as_ref().and_then(|it| Some((it, it.removable()?)))
            else {
                return Ok(leftover);
            };
            let (name, patch) = (&it.name, it.patch.clone());
            let written = match planned.kind {
                ObjectKind::Node => merge(&self.access.all::<Node>(), name, patch).await,
                ObjectKind::PersistentVolume => {
                    merge(&self.access.all::<PersistentVolume>(), name, patch).await
                }
                ObjectKind::VolumeAttachment => {
                    merge(&self.access.all::<VolumeAttachment>(), name, patch).await
                }
            };
            if written == Err(ClusterFault::Conflict) {
                continue;
            }
            written?;
            let message = format!("removed {parts}");
            self.record(it.reference.clone(), "cleanup", &message).await;
            return Ok(leftover);
        }
        Err(ClusterFault::Conflict)
    }

    async fn read_again(
        &self,
        leftover: &Leftover,
        driver: Option<&str>,
    ) -> Outcome<Option<Leftover>> {
        let name = &leftover.name;
        Ok(match leftover.kind {
            ObjectKind::Node => match call(self.access.all().get_opt(name)).await? {
                Some(node) if is_marked(&node, driver) => Some(self.on_node(&node, driver).await?),
                _ => None,
            },
            ObjectKind::PersistentVolume => {
                (call(self.access.all().get_opt(name)).await?).and_then(|it| on_volume(&it, driver))
            }
            ObjectKind::VolumeAttachment => (call(self.access.all().get_opt(name)).await?)
                .and_then(|it| on_attachment(&it, driver)),
        })
    }

    async fn on_node(&self, node: &Node, driver: Option<&str>) -> Outcome<Leftover> {
        let taints = node.spec.iter().flat_map(|it| it.taints.iter().flatten());
        let (ours, others): (Vec<_>, Vec<_>) = taints.partition(|it| is_our_taint(it));
        // The controllers of all drivers share the record of someone else's taint.
        let keys: &[_] = match driver {
            Some(_) => &[RELEASED],
            None => &[RELEASED, FOREIGN_TAINTS],
        };
        let mut leftover = Leftover::new(ObjectKind::Node, node, keys);
        if ours.is_empty() {
            return Ok(leftover);
        }
        // A pod that came back now would have to wait for that detach.
        if let Some(attachment) = self.still_detaching(node).await? {
            leftover.annotations.clear();
            leftover.kept = Some(format!(
                "the out-of-service taint, since volumeattachment/{attachment} is still being deleted"
            ));
        } else {
            leftover.taint = true;
            leftover.patch["spec"] = json!({ "taints": others });
        }
        Ok(leftover)
    }

    /// With no record of the release, any of the node's attachments may be part of it.
    async fn still_detaching(&self, node: &Node) -> Outcome<Option<String>> {
        let node_name = node.name_any();
        let deleting = |it: VolumeAttachment| {
            let deleted = it.metadata.deletion_timestamp.as_ref();
            let is_young =
                deleted.is_some_and(|at| Runtime::system().now().is_near(at.0, TAINT_GRACE));
            (it.spec.node_name == node_name && is_young).then(|| printable(&it.name_any()))
        };
        let Some(Released { release, .. }) = annotations::decode(&node.metadata, RELEASED) else {
            let found = gather(self.access.all(), ListParams::default(), deleting).await?;
            return Ok(found.into_iter().next());
        };
        for name in &release.attachments {
            let attachment = call(self.access.all().get_opt(name.as_str())).await?;
            if let Some(found) = attachment.and_then(deleting) {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }
}

/// A taint with no readable record is no driver's in particular.
fn is_marked(node: &Node, driver: Option<&str>) -> bool {
    if driver.is_some() {
        let released = annotations::decode::<Released>(&node.metadata, RELEASED);
        return released.is_some_and(|it| is_wanted(&it.driver, driver));
    }
    let mut taints = node.spec.iter().flat_map(|it| it.taints.iter().flatten());
    taints.any(is_our_taint)
        || [RELEASED, FOREIGN_TAINTS]
            .iter()
            .any(|it| node.annotations().contains_key(*it))
}

fn on_volume(pv: &PersistentVolume, driver: Option<&str>) -> Option<Leftover> {
    let owner = in_tree::source(pv).map(|it| it.driver);
    if !is_wanted(owner.unwrap_or_default(), driver) {
        return None;
    }
    let now = Runtime::system().now();
    let intent = annotations::decode::<DetachIntent>(&pv.metadata, DETACHING);
    let late = annotations::decode::<LateDetaches>(&pv.metadata, LATE_DETACHES).unwrap_or_default();
    let pending: Vec<_> = (intent
        .map(|it| (DETACHING, it.instance, it.expires))
        .into_iter())
    .chain(
        late.detaches
            .into_iter()
            .map(|it| (LATE_DETACHES, it.instance, it.expires)),
    )
    .filter(|(.., expires)| now.wall < *expires && now.is_near(*expires, INTENTS_EXPIRED))
    .collect();
    let mut keys = vec![FORCED, DETACHING, LATE_DETACHES];
    keys.retain(|key| pending.iter().all(|(kept, ..)| kept != key));
    let forced = annotations::text(&pv.metadata, FORCED).map(|text| {
        annotations::decode::<Stamp>(&pv.metadata, FORCED).map_or_else(
            || format!("has an unreadable record of a force: {}", printable(text)),
            |it| format!("was forced from {} at {:.0}", it.instance, it.at),
        )
    });
    let kept = pending.first().map(|(key, instance, expires)| {
        format!("{key}, since a detach from {instance} may land until {expires:.0}")
    });
    let leftover = Leftover {
        forced,
        kept,
        ..Leftover::new(ObjectKind::PersistentVolume, pv, &keys)
    };
    leftover.if_any()
}

fn on_attachment(attachment: &VolumeAttachment, driver: Option<&str>) -> Option<Leftover> {
    let leftover = Leftover::new(
        ObjectKind::VolumeAttachment,
        attachment,
        &[ATTACHED, NUDGED, WAITS],
    );
    (leftover.if_any()).filter(|_| is_wanted(&attachment.spec.attacher, driver))
}

fn is_wanted(owner: &str, driver: Option<&str>) -> bool {
    driver.is_none_or(|it| it.eq_ignore_ascii_case(owner))
}
