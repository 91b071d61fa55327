//! When the controller evicts a pod whose disk was detached from under it.

use super::*;

struct Returned {
    facts: EvictionEvidence,
    history: Vec<EvictionRecord>,
    policy: Policy,
}

const EVICT: Outcome = Act("evict_pod");
const OVER: Outcome = Done("watching");
const WAIT: Outcome = Wait(Duration::ZERO, "pod_needs_restart");

/// The disk is attached again, and its pod is on record.
fn returned() -> Returned {
    let drift = drift_evidence();
    let mut attachment = Arc::unwrap_or_clone(va());
    attachment.broken_pods = Some(Box::new(BrokenPods {
        boot: drift.node_info.as_ref().unwrap().node.boot.clone(),
        after_reboot: false,
        pods: vec![BrokenPod {
            uid: pod("pg-0").uid,
            running_since: Some(ago(HOUR).wall),
        }],
    }));
    Returned {
        facts: EvictionEvidence {
            read_at: now(),
            attachment,
            node_info: drift.node_info,
            pods: drift.pods.unwrap(),
            disk: Some(disk(&[1])),
            restraints: drift.restraints,
        },
        history: Vec::new(),
        policy: Policy {
            evict_pods: true,
            ..policy()
        },
    }
}

impl Returned {
    fn verdict(&self) -> Verdict<Vec<Change>> {
        decide_eviction(
            &self.facts.pods[0],
            &self.facts,
            &self.history,
            &self.policy,
        )
    }

    fn rebooted_before_the_drift(&mut self) {
        let record = self.facts.attachment.broken_pods.as_mut().unwrap();
        record.after_reboot = true;
    }
}

#[test]
fn only_the_same_pod_in_the_same_boot_is_still_broken() {
    assert_eq!(
        permit(returned().verdict()).action(),
        &[Change::EvictPod(pod("pg-0"))]
    );
    table! {
        let it = returned(); check outcome(it.verdict());
        it.facts.pods[0].stage = PodStage::Waiting => EVICT;
        it.facts.pods[0].stage = PodStage::Terminating => OVER;
        it.facts.pods[0].uid = Uid::new("replacement") => OVER;
        edit(&mut it.facts.node_info.as_mut().unwrap().node).boot = Some(BootId::new("second")) => OVER;
        it.facts.node_info = None => OVER;
        it.facts.attachment.broken_pods = None => OVER;
        it.rebooted_before_the_drift(), it.facts.pods[0].running_since = Some(ago(HOUR).wall) => EVICT;
        it.rebooted_before_the_drift(), it.facts.pods[0].running_since = Some(ago(SEC).wall) => OVER;
        it.rebooted_before_the_drift(), it.facts.pods[0].is_crashing = true => EVICT;
    }
}

#[test]
fn an_eviction_waits_for_the_disk_and_for_its_turn() {
    table! {
        let it = returned(); check outcome(it.verdict());
        it.facts.attachment.attached = false => WAIT;
        it.facts.disk = Some(disk(&[])) => WAIT;
        it.facts.disk = Some(disk(&[2])) => WAIT;
        it.facts.disk = Some(throttled()) => WAIT;
        it.facts.disk = None => WAIT;
        found(it.facts.disk.as_mut().unwrap()).attachments[0].state = AttachState::Attaching => WAIT;
        it.history.push(eviction_of("pg-1", "owner", SEC)) => WAIT;
        it.facts.restraints.paused = true => Refuse("paused");
        it.policy.evict_pods = false => Refuse("pod_needs_restart");
        it.facts.pods[0].owner = None => Refuse("pod_needs_restart");
    }
}
