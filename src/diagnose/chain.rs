//! The objects behind a volume in order, from the pod down to the disk, with those that disagree marked.

use std::collections::BTreeSet;

use serde::Serialize;

use super::problem::{Finding, Problem};
use super::volume_info::{NodeAttachment, VolumeInfo, is_waiting};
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

/// The objects that disagree with each other in a problem.
fn disagreeing(problem: &Problem) -> &'static [RowKind] {
    use RowKind::{Disk, Instance, Node, PersistentVolume, Pod, VolumeAttachment};
    match problem {
        Problem::VolumeMissing => &[PersistentVolume, Disk],
        Problem::TwoPods { .. } | Problem::DeadMount(_) => &[Pod],
        Problem::OrphanedPod(_) | Problem::MountStuck(_) | Problem::UnmountStuck(_) => &[Pod, Node],
        Problem::NoVolumeAttachment { .. } => &[Disk],
        Problem::WrongZone(_) => &[PersistentVolume, Node],
        Problem::DriverUnregistered(_) | Problem::NoFreeSlot(_) => &[Node],
        Problem::NodeIdMismatch { .. } => &[Node, Instance],
        Problem::NodeDown(_) => &[VolumeAttachment, Node, Instance],
        Problem::DetachStuck(_) | Problem::HeldElsewhere(_) | Problem::Drift(_) => {
            &[VolumeAttachment, Disk]
        }
        Problem::NotInNodeStatus | Problem::StillHeld(_) | Problem::Unwanted { .. } => {
            &[VolumeAttachment, Node]
        }
        Problem::AttachStuck(_) => &[VolumeAttachment],
        Problem::InTree(_) => &[],
    }
}

pub fn chain(info: &VolumeInfo, findings: &[&Finding], now: Now) -> Vec<Row> {
    use RowKind::{
        Disk, Instance, Node, PersistentVolume, PersistentVolumeClaim, Pod, VolumeAttachment,
    };
    let mut rows = Vec::new();
    let mut row = |kind, node: Option<&NodeName>, name: &dyn ToString, state| {
        let is_about = |it: &Finding| it.node.as_ref() == node || node.is_none();
        // A machine that is no node is never the one that a finding is about.
        let is_stray = kind == Instance && node.is_none();
        let concerns = |it: &&Finding| disagreeing(&it.problem).contains(&kind) && is_about(it);
        rows.push(Row {
            kind,
            name: name.to_string(),
            state,
            disagrees: !is_stray && findings.iter().any(concerns),
        });
    };
    for pod in &info.pods {
        row(Pod, None, &pod.pod, pod_state(pod, now));
    }
    if let Some(claim) = info.volume.as_ref().and_then(|it| it.claim.as_ref()) {
        let name = printable(&claim.to_string());
        row(PersistentVolumeClaim, None, &name, "bound".to_owned());
    }
    if let Some(released) = info.volume.as_ref().and_then(|it| it.released.as_ref()) {
        let name = printable(&released.claim.to_string());
        row(PersistentVolumeClaim, None, &name, "deleted".to_owned());
    }
    if let Some(name) = &info.name {
        row(PersistentVolume, None, name, volume_state(info));
    }
    for it in &info.attachments {
        let (details, state) = (&it.details, attachment_state(it, now));
        row(VolumeAttachment, Some(&details.node), &details.name, state);
    }
    for node in info.nodes.keys() {
        row(Node, Some(node), node, node_state(info, node, now));
    }
    for id in info.instances().collect::<BTreeSet<_>>() {
        let node = (info.nodes.keys()).find(|it| info.instance_of(it) == Some(id));
        let mut state = match info.machines.get(id) {
            Some(it) => format!("{:?} ({})", it.state, it.basis),
            None => NOT_ASKED.to_owned(),
        };
        state.extend(node.map(|it| format!(", node {it}")));
        row(Instance, node, id, state);
    }
    if let Some(id) = &info.id {
        let state = match &info.disk {
            Some(Lookup::Found(disk)) => disk.to_string().replacen(&format!("{id} is "), "", 1),
            Some(Lookup::NotFound) => "not found".to_owned(),
            Some(Lookup::Failed(_)) | None => NOT_ASKED.to_owned(),
        };
        row(Disk, None, id, state);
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
        PodStage::Waiting if is_waiting(pod) => format!("pending{}", lasting(pod.since, now)),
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
    let in_tree = volume.in_tree.map(|it| format!("in-tree {it}"));
    let source = in_tree.or(volume.driver.clone()).unwrap_or_default();
    let access = match volume.single_node {
        true => "for one node",
        false => "for many nodes",
    };
    let mut parts = vec![&source, &volume.handle, access];
    parts.retain(|it| !it.is_empty());
    printable(&parts.join(", "))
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
    let Some(node) = info.node(name) else {
        return "deleted".to_owned();
    };
    let mut state = match node.ready {
        Some(true) => "Ready",
        Some(false) => "NotReady",
        None => "unreachable",
    }
    .to_owned();
    if node.has_our_taint {
        state += ", tainted out of service";
    }
    if info.is_overdue(name, now) {
        state += &format!(", silent{}", lasting(node.heartbeat, now));
    }
    if let Some(entry) = &info.listed_as {
        state += match (node.attached.contains(entry), node.in_use.contains(entry)) {
            (true, true) => "; volume attached and in use",
            (true, false) => "; volume attached, not in use",
            (false, true) => "; volume wanted, not attached",
            (false, false) => "; volume not listed",
        };
    }
    state
}
