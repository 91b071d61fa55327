//! Follows the volumes that are leaving a node, even with no more rights than its kubelet has.
//!
//! A Node's status cannot tell when a volume has left: Kubernetes drops it from `volumesAttached`
//! before it asks for the detach. Only the end of the VolumeAttachment can.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::storage::v1::{CSINode, VolumeAttachment};
use kube::ResourceExt;
use kube::api::ListParams;
use serde::Serialize;

use super::{Access, gather, in_turns};
use crate::cloud::{EBS_DRIVER, ebs_handle};
use crate::cluster::Outcome;
use crate::cluster::kube::fault::call;
use crate::cluster::kube::translate;
use crate::cluster::kube::{attachment_name, pods_on};
use crate::safety::{AttachmentName, ClusterFault, NodeName, PodStage, printable};

const MIRROR_POD: &str = "kubernetes.io/config.mirror";

/// One miss is not enough: an API server that is starting forbids everything for a moment.
const MISSES: u8 = 2;

pub struct NodeAttachments {
    api: Access,
    node: NodeName,
    /// The handles of the disks that the host has.
    disks: Vec<String>,
    /// Set once we find that we may not list.
    by_name: Option<ByName>,
}

struct ByName {
    is_kubelet: bool,
    /// Every attachment that may exist, and how many times running it was not found.
    misses: BTreeMap<AttachmentName, u8>,
}

#[derive(Clone, Debug, Default)]
pub struct Observation {
    pub held: Vec<AttachedVolume>,
    /// Whether an attachment that seems gone is yet to be asked for again.
    pub unconfirmed: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct AttachedVolume {
    pub attachment: String,
    /// The PersistentVolume's name, or an inline volume's handle.
    pub volume: String,
    pub state: VolumeState,
    /// The attacher's last error in detaching it.
    pub error: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum VolumeState {
    Attached,
    Detaching,
    /// A pod that a drain leaves is using it.
    Staying,
}

/// As much of a Node as the wait needs.
pub struct NodeSummary {
    pub cordoned: bool,
    /// Entries of its status: `kubernetes.io/csi/DRIVER^HANDLE`.
    volumes: Vec<String>,
}

impl NodeAttachments {
    pub fn new(api: Access, node: NodeName, disks: Vec<String>) -> Self {
        Self {
            api,
            node,
            disks,
            by_name: None,
        }
    }

    pub fn sees_all(&self) -> bool {
        self.by_name.is_none()
    }

    pub async fn node(&self) -> Outcome<Option<NodeSummary>> {
        let node = call(self.api.all::<core::Node>().get_opt(self.node.as_str())).await?;
        Ok(node.map(|node| {
            let status = node.status.unwrap_or_default();
            let attached = status.volumes_attached.into_iter().flatten();
            let in_use = status.volumes_in_use.into_iter().flatten();
            NodeSummary {
                cordoned: node.spec.and_then(|it| it.unschedulable) == Some(true),
                volumes: attached.map(|it| it.name).chain(in_use).collect(),
            }
        }))
    }

    pub async fn look(&mut self, node: Option<&NodeSummary>) -> Outcome<Observation> {
        let attachments = self.attachments(node).await?;
        let staying = if attachments.iter().all(is_deleting) {
            BTreeSet::new()
        } else {
            self.staying().await?
        };
        let mut misses = self.by_name.iter().flat_map(|it| it.misses.values());
        Ok(Observation {
            held: attachments.iter().map(|it| held(it, &staying)).collect(),
            unconfirmed: misses.any(|it| (1..MISSES).contains(it)),
        })
    }

    async fn attachments(&mut self, node: Option<&NodeSummary>) -> Outcome<Vec<VolumeAttachment>> {
        if !self.by_name.as_ref().is_some_and(|it| it.is_kubelet) {
            let here =
                |it: VolumeAttachment| (it.spec.node_name == self.node.as_str()).then_some(it);
            match gather(self.api.all(), ListParams::default(), here).await {
                Err(ClusterFault::Denied(_)) => {}
                listed => return listed.inspect(|_| self.by_name = None),
            }
        }
        let by_name = match &mut self.by_name {
            Some(by_name) => by_name,
            none => none.insert(ByName::new(&self.api, &self.node, &self.disks).await?),
        };
        let listed = node.iter().flat_map(|it| &it.volumes);
        let listed = (listed.filter_map(|it| translate::listed_handle(it)))
            .map(|(driver, handle)| attachment_name(handle, driver, &self.node));
        by_name.find(&self.api, listed.collect()).await
    }

    /// The volumes of the pods that a drain leaves, named as [`AttachedVolume::volume`] is.
    async fn staying(&self) -> Outcome<BTreeSet<String>> {
        let mut volumes = BTreeSet::new();
        for pod in pods_on(&self.api, &self.node).await? {
            let summary = translate::pod(&pod);
            let is_alive = matches!(summary.stage, PodStage::Waiting | PodStage::Running);
            if !is_alive || !outlasts_a_drain(&pod) {
                continue;
            }
            let claims = self
                .api
                .within::<core::PersistentVolumeClaim>(&summary.namespace);
            for claim in &summary.claims {
                let claim = call(claims.get_opt(claim)).await?;
                volumes.extend(claim.and_then(|it| it.spec?.volume_name));
            }
            let inline = pod.spec.iter().flat_map(|it| it.volumes.iter().flatten());
            let inline = inline.filter_map(|it| it.aws_elastic_block_store.as_ref());
            volumes.extend(inline.map(ebs_handle));
        }
        Ok(volumes)
    }
}

impl ByName {
    /// A disk does not say which driver attached it, so each of the node's drivers is tried.
    async fn new(api: &Access, node: &NodeName, disks: &[String]) -> Outcome<Self> {
        let is_kubelet = api.user().await?.username == Some(format!("system:node:{node}"));
        let mut drivers = vec![EBS_DRIVER.to_owned()];
        if !disks.is_empty() {
            let registered = call(api.all::<CSINode>().get_opt(node.as_str())).await?;
            let registered = registered.into_iter().flat_map(|it| it.spec.drivers);
            drivers.extend(registered.map(|it| it.name));
        }
        let names = (drivers.iter())
            .flat_map(|driver| disks.iter().map(|it| attachment_name(it, driver, node)));
        Ok(Self {
            is_kubelet,
            misses: names.map(|it| (it, 0)).collect(),
        })
    }

    /// Asks for those that the Node lists now, and for all others that are not known to be gone.
    async fn find(
        &mut self,
        api: &Access,
        listed: BTreeSet<AttachmentName>,
    ) -> Outcome<Vec<VolumeAttachment>> {
        for name in &listed {
            self.misses.entry(name.clone()).or_default();
        }
        let (attachments, is_kubelet) = (&api.all::<VolumeAttachment>(), self.is_kubelet);
        let open = self
            .misses
            .iter_mut()
            .filter(|(name, misses)| **misses < MISSES || listed.contains(name));
        let reads = open.map(|(name, misses)| async move {
            let found = match call(attachments.get_opt(name.as_str())).await {
                // A kubelet may read only those that exist and are its node's. To anyone else, a
                // refusal says nothing about the attachment.
                Err(ClusterFault::Denied(_)) if is_kubelet => None,
                other => other?,
            };
            *misses = if found.is_some() {
                0
            } else {
                misses.saturating_add(1)
            };
            Outcome::Ok(found)
        });
        Ok(in_turns(reads).await?.into_iter().flatten().collect())
    }
}

fn outlasts_a_drain(pod: &core::Pod) -> bool {
    let mut owners = pod.owner_references().iter();
    pod.annotations().contains_key(MIRROR_POD)
        || owners.any(|it| it.controller == Some(true) && it.kind == "DaemonSet")
}

fn is_deleting(attachment: &VolumeAttachment) -> bool {
    attachment.metadata.deletion_timestamp.is_some()
}

fn held(attachment: &VolumeAttachment, staying: &BTreeSet<String>) -> AttachedVolume {
    let source = &attachment.spec.source;
    let inline = || {
        Some(
            &source
                .inline_volume_spec
                .as_ref()?
                .csi
                .as_ref()?
                .volume_handle,
        )
    };
    let volume = source.persistent_volume_name.as_ref().or_else(inline);
    let error = || {
        attachment
            .status
            .as_ref()?
            .detach_error
            .as_ref()?
            .message
            .as_deref()
    };
    AttachedVolume {
        attachment: printable(&attachment.name_any()),
        volume: volume.map(|it| printable(it)).unwrap_or_default(),
        state: match volume {
            _ if is_deleting(attachment) => VolumeState::Detaching,
            Some(volume) if staying.contains(volume) => VolumeState::Staying,
            _ => VolumeState::Attached,
        },
        error: error().map(printable),
    }
}
