//! When a node's pods and volumes may move, and when our taint goes.

use super::*;

type Releasing = Scene<NodeEvidence>;

const TAINT: Outcome = Act("taint");
const UNTAINT: Outcome = Act("untaint");
const DELETE_PODS: Outcome = Act("delete_pods");
const LEAVING: Outcome = Wait(SEC, "leaving");
const RELEASED: Outcome = Wait(SEC, "released");
const UNIDENTIFIED: Outcome = Refuse("unidentified");

impl Releasing {
    pub(super) fn verdict(&self) -> Verdict<Vec<Change>> {
        decide_release(&self.facts, &self.policy, now())
    }

    pub(super) fn changes(&self) -> Vec<Change> {
        permit(self.verdict()).action().clone()
    }

    pub(super) fn node_info(&mut self) -> &mut NodeInfo {
        self.facts.node_info.as_mut().unwrap()
    }

    pub(super) fn node(&mut self) -> &mut Node {
        edit(&mut self.node_info().node)
    }

    pub(super) fn va(&mut self) -> &mut VolumeAttachment {
        edit(&mut self.facts.held[0].attachment)
    }

    pub(super) fn pv(&mut self) -> &mut PersistentVolume {
        edit(self.facts.held[0].pv.as_mut().unwrap())
    }

    pub(super) fn disk(&mut self) -> &mut Lookup<Volume> {
        self.facts.held[0].disk.as_mut().unwrap()
    }

    pub(super) fn instance(&mut self) -> &mut Instance {
        found(&mut self.facts.machines[0].lookup)
    }

    pub(super) fn silent_for(&mut self, span: Duration) {
        self.node_info().heartbeat = Some(heartbeat(span));
    }

    /// We have just started, and find the Lease last renewed `age` ago.
    fn restarted(&mut self, age: Duration) {
        self.node_info().heartbeat =
            Some(Heartbeat::first_seen(Some(ago(age).wall), now().instant));
    }

    fn add_share_user(&mut self, stage: PodStage) {
        let claims = vec!["share".to_owned()];
        self.facts.pods.push(Pod {
            claims,
            stage,
            ..pod("web")
        });
    }

    fn deleted_for(&mut self, span: Duration) {
        (self.va().deleting, self.va().deleted_at) = (true, Some(ago(span).wall));
    }

    fn also_holds(&mut self, mut attachment: Arc<VolumeAttachment>) {
        edit(&mut attachment).name = AttachmentName::new("va-2");
        self.facts.held.push(HeldVolume {
            attachment,
            ..held()
        });
    }
}

pub(super) fn stopped() -> Releasing {
    let mut it = Scene::of(node_evidence());
    it.silent_for(MIN);
    it.facts.machines = vec![seen(1, Off)];
    it
}

fn tainted() -> Releasing {
    let mut it = stopped();
    it.node().tainted_by_us = true;
    it.node().release = Some(release());
    it
}

fn deleted() -> Releasing {
    let mut it = stopped();
    it.facts.node_info = None;
    it.facts.pods.clear();
    it
}

/// Stuck dying, with its volume already taken off it.
fn emptied() -> Releasing {
    let mut it = stopped();
    it.facts.machines = vec![watched(1, Dying, 2 * MIN)];
    *it.disk() = disk(&[]);
    it
}

#[test]
fn the_cloud_is_asked_only_about_a_suspect_node_that_holds_volumes() {
    table! {
        let it = Scene::of(node_evidence()); check it.facts.needs_cloud(now());
        it.silent_for(12 * SEC - MS) => false;
        it.silent_for(12 * SEC) => true;
        it.node().notices.push("a taint") => true;
        it.facts.node_info = None => true;
        it.node_info().heartbeat = None => false;
        it.silent_for(HOUR), it.facts.held.clear() => false;
    }
}

#[test]
fn a_node_is_tainted_once_its_lease_is_overdue_and_its_machine_cannot_write() {
    table! {
        let it = stopped(); check outcome(it.verdict());
        => TAINT;
        it.facts.machines = vec![seen(1, Gone)] => TAINT;
        it.facts.machines[0].lookup = Lookup::NotFound => TAINT;
        it.silent_for(12 * SEC) => TAINT;
        it.silent_for(12 * SEC - MS) => Done("watching");
        it.silent_for(12 * SEC), it.facts.read_at = ago(MS) => Wait(SEC, "watching");
        it.silent_for(SEC), it.node().notices.push("a taint") => Wait(SEC, "watching");
        it.facts.held.clear() => Done("released");
        it.va().deleting = true => LEAVING;
        it.also_holds(deleting_va()) => TAINT;
        it.facts.fresh = false => Recheck;
    }
}

#[test]
fn after_a_notice_a_machine_that_we_saw_go_down_is_released_before_its_lease_is_overdue() {
    let went = |state, last_up| {
        let live = Sighting::after(None, &instance(1, Live), ago(MIN));
        let up = Sighting::after(Some(live), &instance(1, Dying), ago(last_up));
        let sighting = Some(Sighting::after(Some(up), &instance(1, state), now()));
        vec![MachineEvidence {
            sighting,
            ..seen(1, state)
        }]
    };
    let noticed = || {
        let mut it = stopped();
        it.silent_for(2 * SEC);
        it.node().notices.push("a taint");
        it.facts.machines = went(Gone, SEC);
        it
    };
    let watching = Wait(SEC, "watching");
    table! {
        let it = noticed(); check outcome(it.verdict());
        => TAINT;
        it.facts.machines = went(Off, 5 * SEC) => TAINT;
        it.facts.machines[0].lookup = Lookup::NotFound => TAINT;
        it.va().record = Some(record(1, MIN)) => TAINT;
        it.node().tainted_by_us = true, it.node().release = Some(Release { heartbeat: Some(ago(2 * SEC).wall), ..release() }) => DELETE_PODS;
        // A notice is no proof.
        it.facts.machines = went(Live, SEC) => watching;
        it.facts.machines = went(Dying, SEC) => watching;
        it.facts.machines[0].lookup = throttled() => watching;
        it.facts.machines = went(Live, SEC), it.facts.machines[0].lookup = Lookup::NotFound => watching;
        // In each of these, the kubelet may be on another machine.
        it.facts.machines = went(Off, 5 * SEC + MS) => watching;
        it.facts.machines = vec![seen(1, Gone)] => watching;
        it.node().boot = Some(BootId::new("second")) => watching;
        it.va().record = None => watching;
        it.va().record = Some(record(1, MIN - MS)) => watching;
        it.va().record.as_mut().unwrap().boot = None, it.node().boot = None => watching;
        it.node().provider = named(2) => watching;
    }
}

#[test]
fn the_volumes_are_marked_as_unmounted_with_the_taint_and_not_without_it() {
    let mut it = stopped();
    it.facts.may_mark_unmounted = true;
    it.node().in_use.push(vol(9));
    let node = Arc::clone(&it.node_info().node);
    let taint = Change::Taint(Arc::clone(&node), release());
    let mark = Change::MarkUnmounted(node, vec![vol(1)]);
    let deletion = Change::DeletePod(pod("pg-0"));
    assert!(mark.is_blocked_by(&taint, &ClusterFault::Conflict));
    assert!(deletion.is_blocked_by(&mark, &ClusterFault::Conflict));
    assert!(!deletion.is_blocked_by(&mark, &ClusterFault::Denied(String::new())));
    assert_eq!(it.changes(), [taint, mark]);

    it.node().in_use.clear();
    assert_eq!(it.changes().len(), 1);
}

#[test]
fn one_doubt_stops_a_release() {
    table! {
        let it = stopped(); check outcome(it.verdict());
        it.node_info().heartbeat = None => Refuse("missing_right");
        it.facts.machines.clear() => Refuse("reading");
        it.facts.machines = vec![seen(2, Off)] => Refuse("reading");
        it.facts.machines[0].lookup = throttled() => Refuse("cloud_unreadable");
        *it.disk() = throttled() => Refuse("cloud_unreadable");
        it.instance().state = State::Unknown => Refuse("holder_unknown");
        it.facts.machines[0].lookup = Lookup::NotFound, it.facts.not_found_counts = false => Refuse("holder_unknown");
        it.instance().deleted_by_detach = vec![vol(1)] => Refuse("detach_deletes");
        it.instance().deleted_by_detach = vec![vol(9)] => TAINT;
        it.instance().state = Live => Refuse("node_silent");
        it.instance().state = Live, it.silent_for(30 * SEC) => Refuse("node_silent");
        it.instance().state = Live, it.silent_for(30 * SEC - MS) => Wait(MS, "watching");
        // The platform's checks were not among those reads.
        it.instance().state = Live, it.silent_for(30 * SEC), it.facts.read_at = ago(MS) => Wait(Duration::ZERO, "watching");
        it.facts.restraints.opted_out_claims.push(claim("data")) => Refuse("opted_out");
        it.facts.restraints.opted_out_node = Some(NodeName::new("node-1")) => Refuse("opted_out");
        it.node().foreign_taint = Some(TaintEffect::NoExecute) => Refuse("foreign_taint");
    }
}

#[test]
fn every_identity_of_the_node_must_be_dead() {
    for (state, expected) in [(Gone, TAINT), (Live, Refuse("holder_may_write"))] {
        table! {
            let it = stopped(); check { it.facts.machines.push(seen(2, state)); outcome(it.verdict()) };
            it.node().provider = named(2) => expected;
            it.va().published_to = named(2) => expected;
            it.va().record = Some(record(2, HOUR)) => expected;
            *it.disk() = disk(&[2]) => expected;
        }
    }
    table! {
        let it = stopped(); check { it.facts.machines.push(seen(2, Live)); outcome(it.verdict()) };
        it.node_info().registered = named(2) => Refuse("node_silent");
        it.node().provider = MachineRef::Foreign => UNIDENTIFIED;
        it.node().provider = MachineRef::Absent => TAINT;
        it.node().provider = MachineRef::Absent, it.node_info().registered = MachineRef::Absent => UNIDENTIFIED;
        found(it.disk()).attachments[0].instance = None => Refuse("managed_holder");
        // Another holder of a shared disk is not this node.
        *it.disk() = disk(&[1, 2]), found(it.disk()).shared = true => TAINT;
        *it.disk() = disk(&[1, 2]), it.pv().access = AccessMode::MultiNode => TAINT;
        *it.disk() = disk(&[2]), it.va().attached = false => TAINT;
    }
}

#[test]
fn an_identity_dates_from_the_oldest_object_that_names_it() {
    let since = |age| Ok(Identities::from([(id(1), Some(ago(age).wall))]));
    table! {
        let it = stopped(); check it.facts.identities();
        => since(2 * HOUR);
        it.va().record = Some(record(1, 3 * HOUR)) => since(3 * HOUR);
        it.facts.node_info = None, it.va().record = None => since(HOUR);
        it.facts.node_info = None, it.facts.held.clear() => Err(Reason::Unidentified);
    }
}

#[test]
fn a_dying_machine_is_released_only_once_stuck_and_rid_of_its_volumes() {
    let stuck = Wait(SEC, "stuck_dying");
    table! {
        let it = emptied(); check outcome(it.verdict());
        => TAINT;
        *it.disk() = Lookup::NotFound => TAINT;
        it.facts.held[0].pv = None, it.facts.pods.clear() => TAINT;
        it.facts.held[0].pv = None => Refuse("other_volumes");
        it.instance().volumes = vec![vol(9)] => TAINT;
        it.facts.machines = vec![watched(1, Dying, 2 * MIN - MS)] => Wait(SEC, "still_dying");
        *it.disk() = disk(&[1]) => stuck;
        it.also_holds(va()) => stuck;
        it.facts.held[0].disk = None => stuck;
        found(it.disk()).in_use_by_nobody = true => stuck;
        it.instance().volumes = vec![vol(1)], it.facts.node_info = None => stuck;
        it.instance().volumes = vec![vol(9)], it.node().attached.push(vol(9)) => stuck;
        it.instance().volumes = vec![vol(9)], it.node().in_use.push(vol(9)) => stuck;
        // Its disks are not pulled for a pod that could not then move.
        *it.disk() = disk(&[1]), it.facts.pods[0].owner = None => Refuse("pods_left");
        it.node().has_other_volumes = true => Refuse("other_volumes");
        it.facts.pods[0].claims.push("other".into()) => Refuse("other_volumes");
        it.facts.pods[0].has_inline_storage = true => Refuse("other_volumes");
        it.facts.pods[0].has_inline_storage = true, it.facts.machines = vec![seen(1, Off)] => TAINT;
        // With our taint, Kubernetes would replace a pod that has only a file share too.
        it.add_share_user(PodStage::Running) => Refuse("other_volumes");
        it.add_share_user(PodStage::Finished) => TAINT;
        it.add_share_user(PodStage::Running), it.facts.pods[1].is_daemon = true => TAINT;
        it.add_share_user(PodStage::Running), it.facts.pods[1].owner = None => TAINT;
        it.add_share_user(PodStage::Running), it.facts.node_info = None => DELETE_PODS;
        it.facts.node_info = None => DELETE_PODS;
        it.facts.node_info = None, it.facts.pods[0].claims.push("other".into()) => Refuse("other_volumes");
        it.facts.held[0].pv = None, it.va().record = None => Refuse("other_volumes");
        it.node().provider = named(0), it.facts.machines.push(seen(0, Off)), *it.disk() = disk(&[1]) => stuck;
    }
}

#[test]
fn the_taint_records_the_attachments_and_the_last_heartbeat() {
    let mut it = stopped();
    let node = Arc::clone(&it.node_info().node);
    assert_eq!(it.changes(), [Change::Taint(node, release())]);
}

#[test]
fn pods_are_deleted_after_the_taint_on_fresh_proof_of_death() {
    table! {
        let it = tainted(); check outcome(it.verdict());
        => DELETE_PODS;
        it.facts.node_info = None => DELETE_PODS;
        it.node().tainted_by_us = false, it.node().foreign_taint = Some(TaintEffect::Other) => DELETE_PODS;
        it.facts.pods[0].stage = PodStage::Terminating => DELETE_PODS;
        it.facts.fresh = false => Recheck;
        it.facts.restraints.paused = true => Refuse("paused");
        it.facts.machines[0].lookup = throttled() => Refuse("cloud_unreadable");
        it.facts.pods[0].owner = None => Refuse("pods_left");
        it.facts.pods[0].means_to_stay = true => Refuse("pods_left");
        it.facts.pods[0].stage = PodStage::ForceDeleted => LEAVING;
        it.facts.pods.clear() => LEAVING;
        it.facts.held.clear() => RELEASED;
    }
}

#[test]
fn only_replaceable_pods_with_our_volumes_are_deleted_and_the_rest_are_named() {
    let mut it = tainted();
    it.facts.pods = ["bare", "tolerant", "diskless", "pg-0"].map(pod).into();
    it.facts.pods[0].owner = None;
    it.facts.pods[1].means_to_stay = true;
    it.facts.pods[2].claims.clear();
    assert_eq!(it.changes(), [Change::DeletePod(pod("pg-0"))]);

    it.facts.pods.pop();
    let left = Reason::PodsLeft {
        machine: machine(1, Off),
        pods: "db/bare, db/tolerant".to_owned(),
    };
    assert_eq!(it.verdict().reason, left);
}

#[test]
fn a_deleted_nodes_attachments_are_deleted_once_no_pod_uses_them() {
    let mut it = deleted();
    it.also_holds(deleting_va());
    assert_eq!(it.changes(), [Change::DeleteAttachment(va())]);
    table! {
        let it = deleted(); check outcome(it.verdict());
        => Act("delete_attachments");
        it.instance().state = Live => Refuse("holder_may_write");
        it.facts.pods = vec![pod("bare")], it.facts.pods[0].owner = None => Refuse("pods_left");
        it.facts.pods = vec![pod("kept")], it.facts.pods[0].stage = PodStage::ForceDeleted => LEAVING;
        it.facts.pods = vec![pod("web")], it.facts.pods[0].claims.clear() => Act("delete_attachments");
        // With no PV, any pod may be using it.
        it.facts.pods = vec![pod("web")], it.facts.held[0].pv = None => LEAVING;
        it.facts.held[0].pv = None => Act("delete_attachments");
        it.facts.held.clear() => Done("released");
    }
}

#[test]
fn our_taint_goes_when_the_node_is_back() {
    table! {
        let it = tainted(); check outcome(it.verdict());
        it.silent_for(SEC) => UNTAINT;
        it.instance().state = Live => UNTAINT;
        it.restarted(SEC) => UNTAINT;
        it.restarted(MIN) => RELEASED;
        it.node_info().heartbeat = Some(Heartbeat::first_seen(None, now().instant)) => RELEASED;
        it.silent_for(12 * SEC) => DELETE_PODS;
        // With no record of the last heartbeat, only one that we saw counts.
        it.node().release = None, it.silent_for(SEC) => UNTAINT;
        it.node().release = None, it.restarted(SEC) => RELEASED;
        // Someone removed the taint, and left our record.
        it.node().tainted_by_us = false, it.silent_for(SEC) => UNTAINT;
    }
    table! {
        let it = stopped(); check outcome(it.verdict());
        it.node().foreign_taint = Some(TaintEffect::Other), it.silent_for(SEC) => Done("watching");
    }
}

#[test]
fn our_taint_waits_a_minute_for_the_detaches_that_it_caused_and_not_for_a_pause() {
    let kept = Wait(SEC, "taint_kept");
    table! {
        let it = tainted(); check { it.silent_for(SEC); outcome(it.verdict()) };
        it.deleted_for(MIN - MS) => kept;
        it.deleted_for(MIN) => UNTAINT;
        it.deleted_for(SEC), it.va().deleted_at = Some(ahead(HOUR).wall) => UNTAINT;
        it.deleted_for(SEC), it.node().release = None => kept;
        it.deleted_for(SEC), it.node().tainted_by_us = false => UNTAINT;
        it.also_holds(deleting_va()) => UNTAINT;
        it.facts.restraints.paused = true => UNTAINT;
        it.facts.restraints.opted_out_node = Some(NodeName::new("node-1")) => UNTAINT;
        it.facts.restraints.lost_leadership = true => Refuse("not_leading");
        it.facts.fresh = false => Recheck;
    }
    // Only a kubelet that we have heard can tell us that the volume is not mounted.
    table! {
        let it = tainted(); check { it.deleted_for(HOUR); outcome(it.verdict()) };
        it.restarted(SEC) => kept;
        // Its clock does not matter.
        it.silent_for(SEC), it.node_info().heartbeat.as_mut().unwrap().renewed = Some(ago(30 * SEC).wall), it.node().release = None => UNTAINT;
        it.instance().state = Live => kept;
    }
}

#[test]
fn a_permit_splits_in_order_and_each_part_ends_ten_seconds_after_the_reads_began() {
    let mut it = tainted();
    it.facts.pods.push(pod("pg-1"));
    it.facts.read_at = ago(3 * SEC);
    let parts = permit(it.verdict()).split();
    let parts: Vec<_> = parts
        .map(|it| (it.action().clone(), it.expires()))
        .collect();
    let expected = ["pg-0", "pg-1"].map(|name| (Change::DeletePod(pod(name)), ahead(7 * SEC)));
    assert_eq!(parts, expected);
}

#[test]
fn a_machine_that_stopped_before_its_boot_was_recorded_gets_the_last_one() {
    let unrecorded = || {
        let mut it = stopped();
        it.va().record = None;
        it
    };
    let written = |it: &Releasing| it.facts.missing_records(now()).pop().map(|it| it.1);
    let bootless = |holder| {
        Some(AttachRecord {
            boot: None,
            ..record(holder, HOUR)
        })
    };
    let new = Some(record(1, Duration::ZERO));
    table! {
        let it = unrecorded(); check written(&it);
        => new;
        it.va().deleting = true => new;
        it.va().record = Some(record(2, HOUR)) => new;
        it.va().record = bootless(1) => Some(record(1, HOUR));
        it.va().record = Some(record(1, HOUR)) => None;
        it.va().attached = false => None;
        it.node().boot = None => None;
        // The boot may be that of a machine which has taken the node's name.
        it.silent_for(SEC) => None;
        it.facts.machines = vec![seen(1, Live)] => None;
        it.facts.machines = vec![seen(1, Dying)] => None;
        it.facts.machines = vec![seen(2, Off)] => None;
    }
}

#[test]
fn a_verdict_names_the_work_that_goes_with_it() {
    let start = || {
        let mut it = Scene::of(node_evidence());
        it.silent_for(MIN);
        it
    };
    table! {
        let it = start(); check it.verdict().follow_up;
        => Some(FollowUp::ConsiderFence);
        it.silent_for(20 * SEC) => None;
        it.facts.machines = vec![seen(1, Off)] => None;
        it.facts.machines = vec![seen(1, Off)], it.deleted_for(SEC) => Some(FollowUp::WakeAttacher(Off));
        it.facts.machines = vec![watched(1, Dying, SEC)] => Some(FollowUp::WakeAttacher(Dying));
        it.facts.machines = vec![seen(1, Dying)] => Some(FollowUp::DetachFrom(id(1)));
        it.node().tainted_by_us = true => Some(FollowUp::RecordMountBoots);
    }
}
