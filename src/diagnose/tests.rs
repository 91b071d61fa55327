//! Each way of being stuck, made by one change to a sound volume.

use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::findings::findings;
use super::volume_info::{NodeAttachment, NodeSummary, VolumeInfo};
use crate::cluster::*;
use crate::safety::{
    AttachState, Attachment, AttachmentName, BootId, BrokenPod, BrokenPods, ClaimName, InstanceId,
    Lookup, Machine, NodeName, Now, Pod, PodStage, PvName, State, Uid, Volume, VolumeId,
};
use AttachmentStage::{Attaching, Detaching};

const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);
const LISTED: &str = "kubernetes.io/csi/d^vol";

fn ago(seconds: u64) -> Option<Timestamp> {
    Some(NOW - Duration::from_secs(seconds))
}

fn instance(node: &str) -> Option<InstanceId> {
    Some(InstanceId::new(&format!("i-{node}")))
}

/// The pod `old` runs on the node `a`, which has the volume. The node `b` is idle.
fn sound() -> VolumeInfo {
    let summary = |name: &str| {
        let registration = Registration {
            node_id: name.to_owned(),
            slots: Some(2),
        };
        let node = NodeDetails {
            ready: Some(true),
            heartbeat: ago(1),
            labels: [("zone".to_owned(), "1".to_owned())].into(),
            attached: [LISTED.to_owned()].into(),
            drivers: [("d".to_owned(), registration)].into(),
            ..NodeDetails::default()
        };
        let summary = NodeSummary {
            node: Some(Arc::new(node)),
            registered: instance(name),
            provider: instance(name),
            slots_used: 1,
        };
        (NodeName::new(name), summary)
    };
    let details = AttachmentDetails {
        name: AttachmentName::new("va"),
        driver: "d".to_owned(),
        node: NodeName::new("a"),
        pv: Some(PvName::new("pv")),
        node_id: None,
        recorded: None,
        recorded_machine: None,
        broken_pods: None,
        platform: None,
        stage: AttachmentStage::Attached,
        since: ago(3600),
        error: None,
    };
    let mut it = VolumeInfo {
        volume: Some(Arc::new(VolumeDetails {
            single_node: true,
            affinity: vec![vec![Requirement {
                key: "zone".to_owned(),
                values: vec!["1".to_owned()],
            }]],
            ..VolumeDetails::default()
        })),
        driver: Some("d".to_owned()),
        listed_as: Some(LISTED.to_owned()),
        needs_attach: true,
        attachments: vec![NodeAttachment {
            details: Arc::new(details),
            instance: instance("a"),
        }],
        nodes: ["a", "b"].map(summary).into(),
        ..VolumeInfo::default()
    };
    it.held_by(&["a"]);
    it.add_pod("old", Some("a"), PodStage::Running);
    it
}

impl VolumeInfo {
    fn va(&mut self) -> &mut AttachmentDetails {
        Arc::make_mut(&mut self.attachments[0].details)
    }

    fn pv(&mut self) -> &mut VolumeDetails {
        Arc::make_mut(self.volume.as_mut().unwrap())
    }

    fn summary(&mut self, name: &str) -> &mut NodeSummary {
        self.nodes.get_mut(&NodeName::new(name)).unwrap()
    }

    fn edit_node(&mut self, name: &str) -> &mut NodeDetails {
        Arc::make_mut(self.summary(name).node.as_mut().unwrap())
    }

    fn pod(&mut self, index: usize) -> &mut PodDetails {
        Arc::make_mut(&mut self.pods[index])
    }

    fn held_by(&mut self, nodes: &[&str]) {
        let attachment = |node: &&str| Attachment {
            instance: instance(node),
            state: AttachState::Attached,
            device: None,
            reserved_for_root: false,
            since: None,
        };
        let attachments = nodes.iter().map(attachment).collect();
        self.disk = Some(Lookup::Found(Volume {
            id: VolumeId::new("vol"),
            shared: false,
            attachments,
            in_use_by_nobody: false,
        }));
    }

    fn machine_is(&mut self, state: State) {
        let id = instance("a").unwrap();
        self.machines.insert(
            id.clone(),
            Machine {
                id,
                state,
                basis: String::new(),
            },
        );
    }

    fn add_pod(&mut self, name: &str, node: Option<&str>, stage: PodStage) {
        let pod = Pod {
            namespace: "db".to_owned(),
            name: name.to_owned(),
            uid: Uid::new(name),
            claims: Vec::new(),
            has_inline_storage: false,
            owner: Some(Uid::new("owner")),
            running_since: None,
            is_crashing: false,
            is_daemon: false,
            means_to_stay: false,
            tolerates_not_ready: false,
            stage,
        };
        let (node, pending) = (node.map(NodeName::new), stage == PodStage::Waiting);
        self.pods.push(Arc::new(PodDetails {
            pod,
            node,
            pending,
            awaits_mounts: ago(60).filter(|_| pending),
            ended_at: None,
            workload: None,
            since: ago(60),
            running_since: ago(60),
            unschedulable: None,
        }));
    }

    /// A new pod has waited on `a` for a minute, and the attach is under way.
    fn attaching(&mut self) {
        self.pods.clear();
        self.add_pod("new", Some("a"), PodStage::Waiting);
        (self.va().stage, self.va().since) = (Attaching, ago(29));
        self.held_by(&[]);
    }

    fn unplaced(&mut self, words: &str) {
        self.add_pod("new", None, PodStage::Waiting);
        self.pod(1).unschedulable = Some(words.to_owned());
    }

    fn release(&mut self, age: u64) {
        self.pods.clear();
        let (namespace, name) = Default::default();
        let (claim, since) = (ClaimName { namespace, name }, ago(age));
        self.pv().released = Some(ReleasedClaim { claim, since });
    }

    fn use_on(&mut self, node: &str) {
        self.edit_node(node).in_use.insert(LISTED.to_owned());
    }

    fn record_broken(&mut self, pod: &str, boot: Option<&str>) {
        let (uid, running_since) = (Uid::new(pod), None);
        self.va().broken_pods = Some(BrokenPods {
            boot: boot.map(BootId::new),
            after_reboot: false,
            pods: vec![BrokenPod { uid, running_since }],
        });
    }

    fn attached_ago(&mut self, age: u64) {
        self.dates_attaches = true;
        if let Some(Lookup::Found(disk)) = &mut self.disk {
            disk.attachments[0].since = ago(age);
        }
    }

    /// The volume is on `a`, where a new pod has waited for a minute.
    fn mounting(&mut self, error_of: Option<&str>) {
        self.pods.clear();
        self.add_pod("new", Some("a"), PodStage::Waiting);
        self.mount_failures.extend(error_of.map(|pod| MountFailure {
            pod: Uid::new(pod),
            volume: PvName::new("pv"),
            error: String::new(),
            last: NOW,
        }));
    }

    /// The pod is deleted, and its containers ended so long ago.
    fn unmounting(&mut self, age: u64) {
        self.use_on("a");
        (self.pod(0).pod.stage, self.pod(0).ended_at) = (PodStage::Finished, ago(age));
    }

    fn restart_event(&mut self, age: u64) {
        let (volume, message) = Default::default();
        self.restart_events.push(RestartEvent {
            pod: Uid::new("old"),
            volume,
            message,
            first: ago(age).unwrap(),
            last: ago(age).unwrap(),
        });
    }
}

macro_rules! table {
    ($it:ident: $($($change:expr),* => $expected:literal;)+) => {$({
        #[allow(unused_mut)]
        let mut $it = sound();
        $($change;)*
        let now = Now { instant: Instant::now(), wall: NOW };
        let code = |it: &super::problem::Finding| format!("{}{}", it.problem.code(), if it.is_note { "?" } else { "" });
        let found: Vec<_> = findings(&$it, Duration::from_secs(30), now).iter().map(code).collect();
        assert_eq!(found.join(" "), $expected, "after [{}]", stringify!($($change),*));
    })+};
}

#[test]
fn a_node_is_down_by_its_silence_its_deletion_or_the_clouds_word() {
    table! { it:
        => "";
        it.edit_node("a").heartbeat = ago(29) => "";
        it.edit_node("a").heartbeat = ago(30) => "node_down";
        it.edit_node("a").ready = Some(false) => "";
        it.machine_is(State::Unknown) => "";
        it.edit_node("a").heartbeat = ago(40) => "node_down";
        it.edit_node("a").ready = None => "node_down";
        it.summary("a").node = None => "node_down";
        it.summary("a").node = None, it.attachments.clear() => "orphaned_pod";
        it.machine_is(State::Off) => "node_down";
        it.machine_is(State::Gone), it.held_by(&[]) => "node_down";
    }
}

#[test]
fn a_step_is_stuck_once_it_fails_or_lasts() {
    table! { it:
        it.va().stage = Detaching => "detach_stuck";
        it.va().stage = Detaching, it.va().since = ago(29) => "";
        it.va().stage = Detaching, it.va().since = ago(1), it.va().error = Some("no".into()) => "detach_stuck";
        it.attaching() => "";
        it.attaching(), it.va().since = ago(30) => "attach_stuck";
        it.attaching(), it.va().since = ago(30), it.held_by(&["b"]) => "held_elsewhere";
        it.attaching(), it.va().since = ago(30), it.held_by(&["b"]), it.pv().single_node = false => "attach_stuck";
        it.attaching(), it.attachments.clear() => "attach_stuck";
        it.attaching(), it.attachments.clear(), it.needs_attach = false => "mount_stuck?";
    }
}

#[test]
fn the_cloud_may_disagree_with_kubernetes() {
    table! { it:
        it.held_by(&[]) => "drift";
        it.held_by(&["b"]) => "drift";
        it.disk = Some(Lookup::NotFound) => "volume_missing";
        it.disk = None => "";
    }
}

#[test]
fn what_we_do_not_cure_is_named() {
    table! { it:
        it.add_pod("new", Some("b"), PodStage::Waiting) => "two_pods";
        it.add_pod("new", Some("b"), PodStage::Waiting), it.pv().single_node = false => "attach_stuck";
        it.add_pod("new", Some("b"), PodStage::Waiting), it.pod(0).pod.stage = PodStage::Terminating => "still_held";
        it.add_pod("new", Some("b"), PodStage::Waiting), it.machine_is(State::Off) => "node_down";
        it.unplaced("1 node has pod using PersistentVolumeClaim with the same name and ReadWriteOncePod") => "two_pods";
        it.unplaced("2 node(s) exceed max volume count") => "no_free_slot";
        it.unplaced("2 node(s) didn't match PersistentVolume's node affinity") => "wrong_zone";
        it.unplaced("2 Insufficient cpu") => "";
        it.attaching(), it.summary("a").slots_used = 2 => "no_free_slot";
        it.attaching(), it.edit_node("a").labels.clear() => "wrong_zone";
        it.attaching(), it.edit_node("a").drivers.clear(), it.pod(0).since = ago(29) => "driver_unregistered?";
        it.attaching(), it.edit_node("a").drivers.clear() => "driver_unregistered";
        it.attaching(), it.summary("a").provider = instance("b") => "node_id_mismatch";
        it.summary("a").provider = instance("b") => "node_id_mismatch?";
        it.edit_node("a").attached.clear() => "";
        it.edit_node("a").attached.clear(), it.add_pod("new", Some("a"), PodStage::Waiting) => "not_in_node_status mount_stuck?";
        it.pv().in_tree = Some("cinder") => "in_tree?";
        it.restart_event(30) => "dead_mount";
        it.restart_event(90) => "";
        it.restart_event(90), it.restart_events[0].last = ago(30).unwrap() => "dead_mount";
    }
}

#[test]
fn a_volume_that_no_pod_uses_is_stuck_once_something_has_waited_for_it_to_go() {
    table! { it:
        it.pods.clear() => "unwanted?";
        it.pods.clear(), it.is_inline = true => "";
        it.release(29) => "unwanted?";
        it.release(30) => "unwanted";
        it.release(30), it.held_by(&[]) => "unwanted";
        it.release(30), it.disk = Some(Lookup::NotFound) => "unwanted";
        it.release(30), it.machine_is(State::Off) => "node_down";
        it.pods.clear(), it.pv().deleted_at = ago(30) => "unwanted";
        it.release(1), it.edit_node("a").deleted_at = ago(30) => "unwanted";
        it.pods.clear(), it.volume = None => "unwanted";
        it.pods.clear(), it.add_pod("new", Some("b"), PodStage::Waiting) => "still_held";
        it.pods.clear(), it.add_pod("new", Some("b"), PodStage::Waiting), it.held_by(&[]) => "unwanted";
        it.use_on("b") => "unwanted?";
        it.release(30), it.used_as_another_on.insert(NodeName::new("a")) => "";
        it.release(30), it.attachments.clear(), it.is_attached_as_another = true => "";
        it.release(30), it.attachments.clear(), it.held_by(&["outside"]) => "no_volume_attachment?";
        it.edit_node("a").deleted_at = ago(90), it.pod(0).node = None, it.pod(0).since = ago(29) => "unwanted?";
        it.pods.clear(), it.attachments.clear() => "no_volume_attachment?";
        it.release(30), it.attachments.clear() => "no_volume_attachment";
        it.release(30), it.attachments.clear(), it.held_by(&[]) => "";
    }
}

#[test]
fn a_mount_may_be_dead_or_never_begin_or_end() {
    table! { it:
        it.record_broken("old", None) => "dead_mount";
        it.record_broken("another", None) => "";
        it.record_broken("old", Some("an earlier boot")) => "";
        it.attached_ago(29) => "dead_mount";
        it.attached_ago(30) => "";
        it.attached_ago(29), it.dates_attaches = false => "";
        it.attached_ago(29), it.va().since = ago(29) => "dead_mount";
        it.attached_ago(29), it.edit_node("a").heartbeat = ago(20) => "";
        it.mounting(Some("new")) => "mount_stuck";
        it.mounting(Some("new")), it.va().since = ago(29) => "mount_stuck?";
        it.mounting(Some("new")), it.pod(0).awaits_mounts = None => "";
        it.mounting(Some("new")), it.mount_failures[0].last = ago(61).unwrap() => "mount_stuck?";
        it.mounting(Some("another")) => "mount_stuck?";
        it.mounting(None), it.va().since = ago(29) => "";
        it.unmounting(30) => "unmount_stuck";
        it.unmounting(29) => "";
        it.unmounting(30), it.edit_node("a").in_use.clear() => "";
        it.unmounting(30), it.edit_node("a").in_use.clear(), it.needs_attach = false => "unmount_stuck";
    }
}
