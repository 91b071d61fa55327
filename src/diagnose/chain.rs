//! A volume's accounts in order, from the pod down to the disk, with those that disagree marked.

use std::collections::BTreeSet;

use serde::Serialize;

use super::findings::is_waiting;
use super::problem::{Finding, Problem};
use super::volume_info::{NodeAttachment, VolumeInfo};
use crate::cluster::{AttachmentStage, PodDetails};
use crate::safety::{Lookup, NodeName, Now, PodStage, Span, printable};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum RowKind {
    Pod,
    PersistentVolumeClaim,
    PersistentVolume,
    VolumeAttachment,
    Node,
    Instance,
    Disk,
}

#[derive(Debug, Serialize)]
pub struct Row {
    pub kind: RowKind,
    pub name: String,
    pub state: String,
    pub disagrees: bool,
}

/// The accounts that a problem sets against each other.
fn parties(problem: &Problem) -> &'static [RowKind] {
    use RowKind::{Disk, Instance, Node, PersistentVolume, Pod, VolumeAttachment};
    match problem {
        Problem::VolumeMissing => &[PersistentVolume, Disk],
        Problem::TwoPods { .. } | Problem::DeadMount(_) => &[Pod],
        Problem::WrongZone(_) => &[PersistentVolume, Node],
        Problem::Unregistered(_) | Problem::NoSlot(_) => &[Node],
        Problem::IdMismatch { .. } => &[Node, Instance],
        Problem::NodeDown(_) => &[VolumeAttachment, Node, Instance],
        Problem::DetachStuck(_) | Problem::HeldElsewhere(_) | Problem::Drift(_) => {
            &[VolumeAttachment, Disk]
        }
        Problem::NotListed | Problem::StillHeld(_) => &[VolumeAttachment, Node],
        Problem::AttachStuck(_) => &[VolumeAttachment],
        Problem::InTree(_) => &[],
    }
}

pub fn chain(info: &VolumeInfo, findings: &[&Finding], now: Now) -> Vec<Row> {
    let row = |kind, node: Option<&NodeName>, name: &dyn ToString, state| Row {
        kind,
        name: name.to_string(),
        state,
        disagrees: findings.iter().any(|it| {
            parties(&it.problem).contains(&kind) && (node.is_none() || it.node.as_ref() == node)
        }),
    };
    let mut rows = Vec::new();
    for pod in &info.pods {
        rows.push(row(RowKind::Pod, None, &pod.pod, pod_state(pod, now)));
    }
    if let Some(claim) = info.volume.as_ref().and_then(|it| it.claim.as_ref()) {
        rows.push(row(
            RowKind::PersistentVolumeClaim,
            None,
            &printable(&claim.to_string()),
            "bound".to_owned(),
        ));
    }
    if let Some(name) = &info.name {
        rows.push(row(
            RowKind::PersistentVolume,
            None,
            name,
            volume_state(info),
        ));
    }
    for attachment in &info.attachments {
        rows.push(row(
            RowKind::VolumeAttachment,
            Some(&attachment.details.node),
            &attachment.details.name,
            attachment_state(attachment, now),
        ));
    }
    for node in info.nodes.keys() {
        rows.push(row(
            RowKind::Node,
            Some(node),
            node,
            node_state(info, node, now),
        ));
    }
    for id in info.instances().collect::<BTreeSet<_>>() {
        let node = info
            .nodes
            .keys()
            .find(|it| info.instance_of(it) == Some(id));
        let state = info
            .machines
            .get(id)
            .map(|it| format!("{:?} ({})", it.state, it.basis));
        let state = state.unwrap_or_else(|| NOT_ASKED.to_owned());
        let state = node.map_or_else(|| state.clone(), |node| format!("{state}, node {node}"));
        let mut row = row(RowKind::Instance, node, id, state);
        row.disagrees &= node.is_some();
        rows.push(row);
    }
    if let Some(id) = &info.id {
        let state = match &info.disk {
            Some(Lookup::Found(disk)) => disk.to_string().replacen(&format!("{id} is "), "", 1),
            Some(Lookup::NotFound) => "not found".to_owned(),
            Some(Lookup::Failed(_)) | None => NOT_ASKED.to_owned(),
        };
        rows.push(row(RowKind::Disk, None, id, state));
    }
    rows
}

const NOT_ASKED: &str = "no word from the cloud";

fn lasting(since: Option<jiff::Timestamp>, now: Now) -> String {
    since.map_or_else(String::new, |it| {
        format!(" for {}", Span::rounded(now.age_of(it)))
    })
}

fn pod_state(pod: &PodDetails, now: Now) -> String {
    let stage = match pod.pod.stage {
        PodStage::Waiting if is_waiting(pod) => format!("pending{}", lasting(pod.created, now)),
        PodStage::Waiting => "not running".to_owned(),
        PodStage::Running => "running".to_owned(),
        PodStage::Terminating | PodStage::ForceDeleted => "terminating".to_owned(),
        PodStage::Finished => "finished".to_owned(),
    };
    match &pod.node {
        Some(node) => format!("{stage} on {node}"),
        None => format!("{stage}, on no node yet"),
    }
}

fn volume_state(info: &VolumeInfo) -> String {
    let Some(volume) = &info.volume else {
        return "deleted".to_owned();
    };
    let access = if volume.single_node {
        "for one node"
    } else {
        "for many nodes"
    };
    let source = volume
        .in_tree
        .map(|it| format!("in-tree {it}"))
        .or(volume.driver.clone());
    let parts = [
        source.as_deref().unwrap_or_default(),
        &volume.handle,
        access,
    ];
    printable(
        &parts
            .into_iter()
            .filter(|it| !it.is_empty())
            .collect::<Vec<_>>()
            .join(", "),
    )
}

fn attachment_state(NodeAttachment { details, .. }: &NodeAttachment, now: Now) -> String {
    let (node, lasting) = (&details.node, lasting(details.since, now));
    match details.stage {
        AttachmentStage::Attaching => format!("attaching to {node}{lasting}"),
        AttachmentStage::Attached => format!("attached to {node}"),
        AttachmentStage::Detaching => format!("detaching from {node}{lasting}"),
    }
}

fn node_state(info: &VolumeInfo, name: &NodeName, now: Now) -> String {
    let Some((summary, node)) = info
        .nodes
        .get(name)
        .and_then(|it| Some((it, it.node.as_ref()?)))
    else {
        return "deleted".to_owned();
    };
    let mut state = match node.ready {
        Some(true) => "Ready",
        Some(false) => "NotReady",
        None => "unreachable",
    }
    .to_owned();
    if let Some(silence) = summary.silence(now).filter(|_| info.is_overdue(name, now)) {
        state += &format!(", silent for {}", Span::rounded(silence));
    }
    if let Some(entry) = info.volume.as_ref().and_then(|it| it.listed_as.as_ref()) {
        state += match (node.attached.contains(entry), node.in_use.contains(entry)) {
            (true, true) => "; volume attached and in use",
            (true, false) => "; volume attached, not in use",
            (false, true) => "; volume wanted, not attached",
            (false, false) => "; volume not listed",
        };
    }
    state
}
