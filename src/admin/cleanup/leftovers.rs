//! Finds and removes the taints and annotations that our controllers leave on other objects.

use std::fmt;

use k8s_openapi::api::core::v1::{Node, ObjectReference, PersistentVolume};
use k8s_openapi::api::storage::v1::VolumeAttachment;
use kube::ResourceExt;
use serde::Serialize;
use serde_json::{Value, json};

use super::{Cleanup, is_wanted};
use crate::admin::record;
use crate::admin::released::still_detaching;
use crate::cluster::Outcome;
use crate::cluster::kube::annotations::{
    self, ATTACHED, BROKEN_PODS, DETACHING, FORCED, FOREIGN_TAINTS, LATE_DETACHES, LateDetaches,
    MACHINE, MACHINE_WAITS, NUDGED, RELEASED, Released, WAITS, WRONG_PROVIDER_ID,
};
use crate::cluster::kube::objects::Object;
use crate::cluster::kube::translate::is_our_taint;
use crate::cluster::kube::{fields, in_tree};
use crate::runtime::Runtime;
use crate::safety::limits::{INTENTS_EXPIRED, TAINT_GRACE};
use crate::safety::{ClusterFault, DetachIntent, Stamp, printable};

/// How often an object is read again because someone else wrote to it first.
const TRIES: usize = 5;

#[derive(Clone, Copy, Serialize)]
enum ObjectKind {
    Node,
    PersistentVolume,
    VolumeAttachment,
}

/// Everything of ours on one object.
#[derive(Serialize)]
pub struct Leftover {
    kind: ObjectKind,
    name: String,
    /// Whether our taint is to be removed.
    taint: bool,
    /// The annotations that are to be removed.
    annotations: Vec<&'static str>,
    /// The record of a forced detach, in words.
    forced: Option<String>,
    /// What must stay for now, and why.
    pub kept: Option<String>,
    /// Applies only to the version of the object that was read.
    #[serde(skip)]
    patch: Value,
    #[serde(skip)]
    reference: ObjectReference,
}

impl Leftover {
    /// Marks for removal those of the annotations `keys` that the object has.
    fn new(kind: ObjectKind, object: &impl Object, keys: &[&'static str]) -> Self {
        let mut annotations = keys.to_vec();
        annotations.retain(|key| object.annotations().contains_key(*key));
        let mut patch = json!({ "metadata": { "resourceVersion": object.resource_version() } });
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

    /// What is to be removed, in words.
    pub fn removable(&self) -> Option<String> {
        let taint = self.taint.then_some("the out-of-service taint");
        let parts: Vec<_> = taint.iter().chain(&self.annotations).copied().collect();
        (!parts.is_empty()).then(|| parts.join(", "))
    }

    /// For a person. The caller gives the verbs, since a plan and a result differ in tense.
    pub fn lines(&self, remove: &str, keep: &str) -> impl Iterator<Item = String> + use<> {
        let advice = "check its file system if nobody has";
        let removed = (self.removable()).map(|it| format!("{remove} from {self}: {it}"));
        let forced = (self.forced.as_ref()).map(|it| format!("    {self} {it}; {advice}"));
        let kept = (self.kept.as_ref()).map(|it| format!("{keep} on {self}: {it}"));
        [removed, forced, kept].into_iter().flatten()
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

impl Cleanup<'_> {
    pub(super) async fn leftovers(&self) -> Outcome<Vec<Leftover>> {
        let (access, mut found) = (self.access, Vec::new());
        for node in access.all().list(|it| self.if_marked(it)).await? {
            found.push(self.on_node(&node).await?);
        }
        found.extend(access.all().list(|it| self.on_volume(it)).await?);
        found.extend(access.all().list(|it| self.on_attachment(it)).await?);
        Ok(found)
    }

    /// Reads the object again, since the plan may be old, and returns what was removed and kept.
    pub(super) async fn remove(&self, planned: &Leftover) -> Outcome<Option<Leftover>> {
        let name = &planned.name;
        let (nodes, volumes) = (self.access.all(), self.access.all());
        let attachments = self.access.all();
        for _ in 0..TRIES {
            let current = match planned.kind {
                ObjectKind::Node => {
                    match nodes.get(name).await?.and_then(|it| self.if_marked(it)) {
                        Some(node) => Some(self.on_node(&node).await?),
                        None => None,
                    }
                }
                ObjectKind::PersistentVolume => {
                    volumes.get(name).await?.and_then(|it| self.on_volume(it))
                }
                ObjectKind::VolumeAttachment => {
                    (attachments.get(name).await?).and_then(|it| self.on_attachment(it))
                }
            };
            let Some((it, parts)) = current.as_ref().and_then(|it| Some((it, it.removable()?)))
            else {
                return Ok(current);
            };
            let written = match planned.kind {
                ObjectKind::Node => nodes.patch(name, it.patch.clone()).await,
                ObjectKind::PersistentVolume => volumes.patch(name, it.patch.clone()).await,
                ObjectKind::VolumeAttachment => attachments.patch(name, it.patch.clone()).await,
            };
            if written != Err(ClusterFault::Conflict) {
                written?;
                let message = format!("removed {parts}");
                record(self.access, &it.reference, "cleanup", &message).await;
                return Ok(current);
            }
        }
        Err(ClusterFault::Conflict)
    }

    /// Only the record of the release says which driver's a taint is. One with no readable record is
    /// therefore cleaned only when no driver is named.
    fn if_marked(&self, node: Node) -> Option<Node> {
        let has = |key| node.annotations().contains_key(key);
        let is_marked = match self.driver {
            Some(_) => annotations::decode::<Released>(&node.metadata, RELEASED)
                .is_some_and(|it| is_wanted(&it.driver, self.driver)),
            None => {
                fields::taints(&node).any(is_our_taint)
                    || [RELEASED, FOREIGN_TAINTS, WRONG_PROVIDER_ID]
                        .into_iter()
                        .any(has)
            }
        };
        is_marked.then_some(node)
    }

    async fn on_node(&self, node: &Node) -> Outcome<Leftover> {
        // The controllers of all drivers share the records of someone else's taint and of a wrong provider ID.
        let keys: &[_] = match self.driver {
            Some(_) => &[RELEASED],
            None => &[RELEASED, FOREIGN_TAINTS, WRONG_PROVIDER_ID],
        };
        let mut leftover = Leftover::new(ObjectKind::Node, node, keys);
        let (ours, others): (Vec<_>, Vec<_>) =
            fields::taints(node).partition(|it| is_our_taint(it));
        if ours.is_empty() {
            return Ok(leftover);
        }
        // Without the taint a pod could come back to the node, and would have to wait for that detach.
        if let Some(attachment) = still_detaching(self.access, node, TAINT_GRACE).await? {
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

    /// The record of a detach that may still land is kept, so that a controller that is installed
    /// next holds the attach that it could hit.
    fn on_volume(&self, pv: PersistentVolume) -> Option<Leftover> {
        let owner = in_tree::source(&pv).map(|it| it.driver);
        if !is_wanted(owner.unwrap_or_default(), self.driver) {
            return None;
        }
        let (meta, now) = (&pv.metadata, Runtime::system().now());
        let intent = annotations::decode::<DetachIntent>(meta, DETACHING);
        let late = annotations::decode::<LateDetaches>(meta, LATE_DETACHES).unwrap_or_default();
        let mut pending = Vec::from_iter(intent.map(|it| (DETACHING, it.instance, it.expires)));
        let late = late.detaches.into_iter();
        pending.extend(late.map(|it| (LATE_DETACHES, it.instance, it.expires)));
        pending.retain(|(.., until)| now.wall < *until && now.is_near(*until, INTENTS_EXPIRED));
        let mut keys = vec![FORCED, DETACHING, LATE_DETACHES];
        keys.retain(|key| pending.iter().all(|(kept, ..)| kept != key));
        let mut leftover = Leftover::new(ObjectKind::PersistentVolume, &pv, &keys);
        leftover.forced = annotations::text(meta, FORCED).map(|text| {
            annotations::decode::<Stamp>(meta, FORCED).map_or_else(
                || format!("has an unreadable record of a force: {}", printable(text)),
                |it| format!("was forced from {} at {:.0}", it.instance, it.at),
            )
        });
        leftover.kept = pending.first().map(|(key, instance, until)| {
            format!("{key}, since a detach from {instance} may land until {until:.0}")
        });
        leftover.if_any()
    }

    fn on_attachment(&self, attachment: VolumeAttachment) -> Option<Leftover> {
        let keys = [ATTACHED, BROKEN_PODS, MACHINE, MACHINE_WAITS, NUDGED, WAITS];
        let leftover = Leftover::new(ObjectKind::VolumeAttachment, &attachment, &keys);
        (leftover.if_any()).filter(|_| is_wanted(&attachment.spec.attacher, self.driver))
    }
}
