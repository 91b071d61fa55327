//! What a person may have done: stop a hung machine, and take a volume off a node.

use super::*;

struct Stopping {
    facts: NodeEvidence,
    order: StopOrder,
}

/// The kubelet has been silent for a minute while `i-1` runs, and the person has agreed to stop it.
fn hung() -> Stopping {
    let mut facts = node_evidence();
    facts.node_info.as_mut().unwrap().heartbeat = Some(heartbeat(MIN));
    let order = StopOrder {
        watched_since: ago(12 * SEC).instant,
        local_disks: Some(false),
        may_wipe: false,
        is_braked: false,
        agreed: Some(id(1)),
    };
    Stopping { facts, order }
}

impl Stopping {
    fn node_info(&mut self) -> &mut NodeInfo {
        self.facts.node_info.as_mut().unwrap()
    }

    fn verdict(&self) -> Verdict<Stop> {
        decide_stop(&self.facts, &self.order, &policy(), now())
    }

    fn disk_moves_to_another(&mut self, own: State) {
        self.facts.held[0].disk = Some(disk(&[2]));
        self.facts.machines = vec![seen(1, own), seen(2, Live)];
    }
}

#[test]
fn only_the_agreed_machine_of_a_silent_node_is_stopped() {
    const STOP: Outcome = Act("fence");
    assert_eq!(permit(hung().verdict()).action(), &Stop(id(1)));
    table! {
        let it = hung(); check outcome(it.verdict());
        it.order.agreed = None => Prepare("fence");
        it.facts.fresh = false => Prepare("fence");
        it.order.agreed = Some(id(2)) => Refuse("unidentified");
        it.node_info().heartbeat = Some(heartbeat(12 * SEC - MS)) => Refuse("node_alive");
        it.node_info().heartbeat = None => Refuse("node_alive");
        // It may have been renewed since it was read.
        it.node_info().heartbeat = Some(heartbeat(12 * SEC)), it.facts.read_at = ago(MS) => Refuse("node_alive");
        it.order.watched_since = ago(11 * SEC).instant => Wait(SEC, "watching");
        it.order.watched_since = now().instant, edit(&mut it.node_info().node).ready = false => Wait(12 * SEC, "watching");
        it.facts.machines = vec![seen(1, Off)] => Done("watching");
        it.facts.machines[0].lookup = throttled() => Refuse("cloud_unreadable");
        found(&mut it.facts.machines[0].lookup).running = false => Refuse("holder_may_write");
        // The machine that has its disk is never the one that is stopped.
        it.disk_moves_to_another(Live) => STOP;
        it.disk_moves_to_another(Live), it.order.agreed = Some(id(2)) => Refuse("unidentified");
        it.disk_moves_to_another(Off) => Done("watching");
        it.order.is_braked = true => Refuse("fence_brake");
        found(&mut it.facts.machines[0].lookup).health = Some(host_is_down()) => Refuse("fence_host_down");
        it.facts.node_info = None => Refuse("holder_may_write");
        it.facts.node_info = None, it.facts.machines = vec![seen(1, Off)] => Done("watching");
        edit(&mut it.node_info().node).control_plane = true => Refuse("fence_control_plane");
        it.facts.restraints.opted_out_claims.push(claim("data")) => Refuse("opted_out");
        it.order.local_disks = None => Refuse("fence_local_disks");
        it.order.local_disks = Some(true) => Refuse("fence_local_disks");
        it.order.local_disks = Some(true), it.order.may_wipe = true => STOP;
        found(&mut it.facts.machines[0].lookup).deleted_with_machine = vec![vol(1)] => Refuse("fence_deletes");
    }
}

struct Withdrawing {
    detach: DetachEvidence,
    node: Option<NodeEvidence>,
}

/// Kubernetes has the volume and its pod on `i-1`, which is in `state`.
fn attached_to(state: State) -> Withdrawing {
    let (mut detach, mut node) = (detach_evidence(), node_evidence());
    detach.case.cause = Cause::Operator {
        overrides_live: false,
    };
    detach.context.as_mut().unwrap().attachments = vec![va()];
    node.node_info.as_mut().unwrap().heartbeat = Some(heartbeat(MIN));
    (detach.machine, node.machines) = (Some(seen(1, state)), vec![seen(1, state)]);
    Withdrawing {
        detach,
        node: Some(node),
    }
}

impl Withdrawing {
    fn node(&mut self) -> &mut NodeEvidence {
        self.node.as_mut().unwrap()
    }

    fn rebooted(&mut self) {
        let node = edit(
            &mut self
                .detach
                .context
                .as_mut()
                .unwrap()
                .node_info
                .as_mut()
                .unwrap()
                .node,
        );
        (node.boot, node.in_use) = (Some(BootId::new("second")), Vec::new());
    }

    fn force(&mut self) {
        self.detach.case.cause = Cause::Operator {
            overrides_live: true,
        };
    }

    /// The changes' codes, or else the reason's.
    fn changes(&self) -> Vec<&'static str> {
        let verdict =
            decide_delete_attachment(&self.detach, self.node.as_ref(), |_| true, &policy(), now());
        match verdict.next {
            Next::Act(permit) => permit.action().iter().map(Change::code).collect(),
            _ => vec![verdict.reason.code()],
        }
    }
}

#[test]
fn a_pod_is_deleted_with_its_attachment_only_if_every_machine_of_the_node_is_dead() {
    table! {
        let it = attached_to(Off); check it.changes();
        => ["delete_pod", "delete_attachment"];
        it.node = None => ["delete_attachment"];
        it.node().fresh = false => ["delete_attachment"];
        it.node().node_info = Some(node_info()) => ["delete_attachment"];
        it.node().machines = vec![seen(1, Live)] => ["delete_attachment"];
        it.detach.machine = Some(seen(1, Dying)) => ["delete_attachment"];
        it.node().pods[0].owner = None => ["delete_attachment"];
        it.node().pods[0].claims.clear() => ["delete_attachment"];
        it.node().pods[0].stage = PodStage::ForceDeleted => ["delete_attachment"];
        it.detach.context.as_mut().unwrap().attachments = vec![deleting_va()] => ["detach"];
        it.node().node_info.as_mut().unwrap().registered = named(2) => ["delete_attachment"];
        it.node().node_info.as_mut().unwrap().registered = named(2), it.detach.volume = disk(&[1, 2]) => ["attached_elsewhere"];
        it.detach.volume = throttled() => ["cloud_unreadable"];
        found(&mut it.detach.volume).attachments[0].reserved_for_root = true => ["root_disk"];
    }
}

#[test]
fn a_plan_waits_for_a_read_of_the_node_that_began_after_its_lease_was_overdue() {
    let (asked, last) = (ago(15 * SEC).instant, |it: &mut Withdrawing, silence| {
        it.node().node_info.as_mut().unwrap().heartbeat = Some(heartbeat(silence));
    });
    table! {
        let it = attached_to(Off); check pods_may_soon_go(&it.detach, it.node.as_ref(), asked, now());
        last(&mut it, 12 * SEC) => false;
        last(&mut it, 12 * SEC - MS) => true;
        last(&mut it, 12 * SEC), it.node().read_at = ago(MS) => true;
        // Heartbeats that go on are another machine's.
        last(&mut it, SEC), it.node().read_at = ahead(MS) => false;
        last(&mut it, SEC), it.detach.machine = Some(seen(1, Live)) => false;
        it.node = None => false;
    }
}

#[test]
fn a_plan_waits_while_a_clock_that_is_ahead_could_explain_the_silence() {
    let waits = |silence, watched| {
        let mut it = attached_to(Off);
        it.node().node_info.as_mut().unwrap().heartbeat = Some(heartbeat(silence));
        pods_may_soon_go(&it.detach, it.node.as_ref(), ago(watched).instant, now())
    };
    assert!(waits(21 * SEC, 11 * SEC));
    assert!(!waits(22 * SEC, SEC));
    assert!(!waits(13 * SEC, 12 * SEC));
}

#[test]
fn where_a_detach_is_abrupt_a_dying_machine_keeps_its_attachment_for_its_grace() {
    table! {
        let it = attached_to(Dying); check { it.detach.capabilities.detaching = Detaching::Abrupt; it.changes() };
        it.detach.machine = Some(watched(1, Dying, 2 * MIN - MS)) => ["still_dying"];
        it.detach.machine = Some(watched(1, Dying, MIN)), it.detach.volume = disk(&[]) => ["still_dying"];
        it.detach.machine = Some(watched(1, Dying, MIN)), it.force() => ["still_dying"];
        it.detach.machine = Some(watched(1, Dying, 2 * MIN)) => ["delete_attachment"];
        it.detach.machine = Some(seen(1, Off)) => ["delete_attachment"];
    }
}

#[test]
fn a_live_machine_keeps_its_attachment_unless_the_person_overrides_it() {
    table! {
        let it = attached_to(Live); check it.changes();
        => ["holder_may_write"];
        it.detach.volume = disk(&[]) => ["holder_may_write"];
        it.force() => ["delete_attachment"];
        it.rebooted() => ["holder_may_write"];
        it.rebooted(), it.detach.context.as_mut().unwrap().attachments = vec![deleting_va()] => ["detach"];
        it.force(), it.detach.volume = disk(&[]) => ["delete_attachment"];
        it.force(), it.detach.volume = disk(&[]), it.detach.machine = Some(seen(1, State::Unknown)) => ["holder_unknown"];
    }
}

#[test]
fn a_dated_lease_is_as_old_as_it_says_and_a_missing_one_is_overdue() {
    let dated = |age| Heartbeat::dated(Some(ago(age).wall), now());
    assert!(dated(12 * SEC - MS).is_alive(now()));
    assert_eq!(dated(MIN).silence(now()), MIN);
    assert!(Heartbeat::dated(None, now()).is_overdue(now()));
}

#[test]
fn a_span_for_a_person_has_at_most_two_units() {
    let shown =
        [MS, 3599 * SEC + MS, HOUR + SEC, HOUR + MIN + SEC].map(|it| Span::rounded(it).to_string());
    assert_eq!(shown, ["1s", "59m59s", "1h", "1h1m"]);
}

#[test]
fn a_release_is_proposed_only_for_a_silent_node_whose_machine_is_down_or_may_be_stopped() {
    let plan = |it: &Stopping, stop| {
        let first = it.facts.heartbeat().and_then(|it| it.renewed);
        let verdict = plan_release(&it.facts, (&it.order, stop), first, &policy(), now());
        match verdict.next {
            Next::Prepare(plan) => Ok(plan),
            _ => Err(verdict.reason.code()),
        }
    };
    table! {
        let it = hung(); check plan(&it, false);
        => Err("node_silent");
        it.node_info().heartbeat = Some(heartbeat(20 * SEC)) => Err("node_silent");
        it.facts.machines = vec![seen(1, Off)] => Ok(ReleasePlan::Release);
        it.facts.machines = vec![watched(1, Dying, SEC)] => Ok(ReleasePlan::AwaitShutdown);
        it.facts.machines = vec![seen(1, Dying)] => Ok(ReleasePlan::AwaitShutdown);
        it.facts.held.clear() => Err("released");
        edit(&mut it.node_info().node).tainted_by_us = true => Ok(ReleasePlan::Untaint);
        it.node_info().heartbeat = Some(heartbeat(SEC)) => Err("watching");
        it.node_info().heartbeat = Some(heartbeat(12 * SEC)), it.facts.read_at = ago(MS) => Err("watching");
        it.node_info().heartbeat = Some(heartbeat(SEC)), it.order.watched_since = ago(25 * SEC).instant => Err("node_alive");
    }
    let off_for = |silence, watched| {
        let mut it = hung();
        it.facts.machines = vec![seen(1, Off)];
        it.node_info().heartbeat = Some(heartbeat(silence));
        it.order.watched_since = ago(watched).instant;
        plan(&it, false)
    };
    assert_eq!(off_for(21 * SEC, 11 * SEC), Err("watching"));
    assert_eq!(off_for(22 * SEC, SEC), Ok(ReleasePlan::Release));
    assert_eq!(off_for(13 * SEC, 12 * SEC), Ok(ReleasePlan::Release));
    let unasked = || {
        let mut it = hung();
        it.order.agreed = None;
        it
    };
    table! {
        let it = unasked(); check plan(&it, true);
        => Ok(ReleasePlan::Stop(id(1)));
        edit(&mut it.node_info().node).tainted_by_us = true => Ok(ReleasePlan::Stop(id(1)));
        it.order.watched_since = now().instant => Err("watching");
        it.order.local_disks = None => Err("fence_local_disks");
        it.facts.machines = vec![seen(1, Off)] => Ok(ReleasePlan::Release);
    }
}

#[test]
fn an_attachment_is_kept_if_its_pod_could_not_be_deleted() {
    let (deletion, eviction) = (
        Change::DeletePod(pod("pg-0")),
        Change::EvictPod(pod("pg-0")),
    );
    assert!(Change::DeleteAttachment(va()).is_blocked_by(&deletion, &ClusterFault::Conflict));
    assert!(!deletion.is_blocked_by(&deletion, &ClusterFault::Conflict));
    assert!(!Change::MarkDetached(va(), None).is_blocked_by(&eviction, &ClusterFault::Conflict));
}
