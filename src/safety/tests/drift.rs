//! When Kubernetes is told that a volume is no longer attached.

use super::*;

type Drifting = Scene<DriftEvidence>;

const MARK: Outcome = Act("mark_detached");
const DELETE: Outcome = Act("delete_unwanted");
const WATCHING: Outcome = Done("watching");

impl Drifting {
    fn verdict(&self) -> Verdict<Vec<Change>> {
        decide_drift(&self.facts, &self.policy, now())
    }

    fn node_info(&mut self) -> &mut NodeInfo {
        self.facts.node_info.as_mut().unwrap()
    }

    fn va(&mut self) -> &mut VolumeAttachment {
        edit(self.facts.attachment.as_mut().unwrap())
    }

    fn pods(&mut self) -> &mut Vec<Pod> {
        self.facts.pods.as_mut().unwrap()
    }

    fn pv(&mut self) -> &mut PersistentVolume {
        edit(&mut self.facts.pvs[0])
    }

    fn by_listing(&mut self) {
        self.facts.state_source = StateSource::Driver {
            trusts_shutdown_taint: false,
        };
    }

    fn drift(&self) -> Option<Drift> {
        let facts = &self.facts;
        let (attachment, node_info) = (facts.attachment.as_ref()?, facts.node_info.as_ref()?);
        Drift::of(attachment, &facts.first.pv, node_info, &facts.disk)
    }

    fn both_reads(&mut self, disk: Lookup<Volume>) {
        self.facts.disk = disk;
        self.facts.first.drift = self.drift().unwrap();
    }

    /// `i-2` has taken the node's name from `i-1`, which still holds the disk.
    fn replaced(&mut self, old: State) {
        self.node_info().registered = named(2);
        self.facts.machines = vec![machine(2, Live), machine(1, old)];
        self.both_reads(disk(&[1]));
    }
}

fn detached() -> Drifting {
    Scene::of(drift_evidence())
}

#[test]
fn one_read_shows_where_the_disk_is_instead() {
    table! {
        let it = detached(); check it.drift();
        => Some(Drift::Detached);
        it.facts.disk = Lookup::NotFound => Some(Drift::Deleted);
        it.facts.disk = disk(&[2]) => Some(Drift::Elsewhere(attachment(2)));
        it.facts.disk = disk(&[2]), edit(&mut it.facts.first.pv).access = AccessMode::MultiNode => Some(Drift::Detached);
        it.facts.disk = disk(&[1]), it.node_info().registered = named(2) => Some(Drift::LeftBehind(id(1)));
        it.facts.disk = disk(&[2, 1]) => None;
        it.facts.disk = throttled() => None;
        found(&mut it.facts.disk).in_use_by_nobody = true => None;
        it.va().attached = false => None;
        it.va().deleting = true => None;
        it.node_info().registered = MachineRef::Foreign => None;
    }
}

#[test]
fn two_reads_five_seconds_apart_must_agree_about_an_unchanged_attachment() {
    table! {
        let it = detached(); check outcome(it.verdict());
        it.facts.first.seen_at = ago(5 * SEC).instant => MARK;
        it.facts.first.seen_at = ago(5 * SEC - MS).instant => WATCHING;
        it.facts.first.seen_at = ago(5 * SEC).instant, it.facts.read_at = ago(MS) => WATCHING;
        it.facts.disk = disk(&[1]) => WATCHING;
        it.facts.disk = disk(&[2]) => WATCHING;
        it.facts.disk = throttled() => WATCHING;
        it.va().version = Version::new("2") => WATCHING;
        it.facts.attachment = None => WATCHING;
    }
}

#[test]
fn a_person_is_told_what_would_follow_and_that_it_is_over_only_if_a_read_shows_that() {
    let foreseen = |it: &Drifting| {
        let Verdict { next, reason, .. } = preview_drift(&it.facts, &it.policy, now());
        let next = match next {
            Next::Prepare(()) => "would",
            Next::Done(_) => "over",
            Next::Refuse => "refuse",
            other => panic!("{other:?}"),
        };
        (next, reason.code())
    };
    table! {
        let it = detached(); check foreseen(&it);
        it.facts.first.seen_at = now().instant => ("would", "mark_detached");
        it.facts.disk = disk(&[1]) => ("over", "watching");
        it.va().version = Version::new("2") => ("over", "watching");
        it.facts.disk = throttled() => ("refuse", "cloud_unreadable");
        it.facts.machines = vec![machine(1, State::Unknown)] => ("refuse", "holder_unknown");
        it.facts.restraints.paused = true => ("refuse", "paused");
        it.pods().clear() => ("would", "delete_unwanted");
        it.pods().clear(), it.both_reads(Lookup::NotFound) => ("would", "delete_unwanted");
    }
}

#[test]
fn the_node_must_be_alive_and_ours_to_touch() {
    table! {
        let it = detached(); check outcome(it.verdict());
        it.facts.node_info = None => WATCHING;
        it.node_info().heartbeat = Some(heartbeat(12 * SEC)) => WATCHING;
        it.facts.machines = vec![machine(1, Dying)] => WATCHING;
        it.facts.machines = vec![machine(1, State::Unknown)] => WATCHING;
        it.facts.machines = vec![machine(2, Live)] => WATCHING;
        it.facts.restraints.paused = true => Refuse("paused");
    }
}

#[test]
fn a_disk_that_is_deleted_or_held_by_a_possible_writer_is_only_reported() {
    table! {
        let it = detached(); check outcome(it.verdict());
        it.both_reads(Lookup::NotFound) => Refuse("volume_missing");
        it.both_reads(disk(&[2])) => Refuse("attached_elsewhere");
        it.replaced(Gone) => MARK;
        it.replaced(Off) => MARK;
        it.replaced(Dying) => Refuse("holder_may_write");
        it.replaced(Live) => Refuse("holder_may_write");
        it.replaced(State::Unknown) => Refuse("holder_may_write");
        it.replaced(Off), it.facts.machines.pop() => Refuse("unidentified");
    }
}

#[test]
fn every_pod_that_ran_on_the_disk_is_recorded() {
    let evicting = || {
        let mut it = detached();
        it.policy.evict_pods = true;
        it.pods()[0].running_since = Some(ago(MIN).wall);
        it
    };
    let recorded = |it: &Drifting| match &permit(it.verdict()).action()[..] {
        [Change::MarkDetached(_, broken)] => broken.clone(),
        other => panic!("{other:?}"),
    };
    let in_boot = |boot: Option<BootId>, after_reboot| {
        let (uid, running_since) = (pod("pg-0").uid, Some(ago(MIN).wall));
        Some(BrokenPods {
            boot,
            after_reboot,
            pods: vec![BrokenPod { uid, running_since }],
        })
    };
    let listed = in_boot(detached().node_info().node.boot.clone(), false);
    let second = Some(BootId::new("second"));
    table! {
        let it = evicting(); check (it.facts.broken_pods().count(), recorded(&it));
        => (1, listed.clone());
        edit(&mut it.node_info().node).boot = second.clone() => (1, in_boot(second.clone(), true));
        it.policy.evict_pods = false => (1, listed.clone());
        it.facts.may_evict = false => (1, listed.clone());
        it.pods()[0].owner = None => (1, listed.clone());
        it.pods()[0].stage = PodStage::Waiting => (0, None);
        it.pods()[0].stage = PodStage::Waiting, it.pods()[0].is_crashing = true => (1, listed.clone());
        it.pods()[0].stage = PodStage::Terminating, it.pods()[0].is_crashing = true => (0, None);
        it.facts.pods = None => (0, None);
        it.replaced(Off) => (0, None);
        // The attach is on record from an hour ago, and a new machine has the old one's ID.
        it.facts.created = Some(ago(HOUR).wall) => (0, None);
        it.facts.created = Some(ago(HOUR + MS).wall) => (1, listed.clone());
    }
}

#[test]
fn a_drivers_listing_shows_a_shared_volume_adrift_only_if_it_is_published_nowhere() {
    let shared = || {
        let mut it = detached();
        edit(&mut it.facts.first.pv).access = AccessMode::MultiNode;
        it.by_listing();
        it
    };
    table! {
        let it = shared(); check outcome(it.verdict());
        => Act("mark_detached");
        it.facts.disk = disk(&[2]) => Refuse("listed_elsewhere");
        it.facts.disk = disk(&[2]), it.facts.state_source = StateSource::Cloud => Act("mark_detached");
    }
}

#[test]
fn a_refused_repair_has_the_pods_recorded_only_if_the_disk_is_proved_to_be_gone() {
    let records = |it: &Drifting| it.verdict().follow_up == Some(FollowUp::RecordBrokenPods);
    table! {
        let it = detached(); check records(&it);
        it.facts.restraints.paused = true => true;
        it.facts.restraints.opted_out_claims.push(claim("data")) => true;
        it.facts.restraints.paused = true, it.facts.disk = disk(&[1]) => false;
        it.both_reads(disk(&[2])) => true;
        it.both_reads(disk(&[2])), it.by_listing() => false;
        it.both_reads(disk(&[2])), it.facts.machines = vec![machine(1, Dying)] => false;
        it.both_reads(Lookup::NotFound) => false;
    }
}

#[test]
fn a_record_is_written_only_to_add_a_pod_and_keeps_those_that_are_still_there() {
    let on_record = |it: &mut Drifting, names: &[&str]| {
        let entry = |name: &&str| BrokenPod {
            uid: Uid::new(name),
            running_since: None,
        };
        let record = BrokenPods {
            boot: it.node_info().node.boot.clone(),
            after_reboot: false,
            pods: names.iter().map(entry).collect(),
        };
        edit(&mut it.facts.first.attachment).broken_pods = Some(Box::new(record));
    };
    // `waiting` has no container now, so that only the old record shows its mount to be dead.
    let two_pods = || {
        let mut it = detached();
        let named = |name, stage| Pod {
            uid: Uid::new(name),
            stage,
            ..pod(name)
        };
        *it.pods() = vec![
            named("running", PodStage::Running),
            named("waiting", PodStage::Waiting),
        ];
        it
    };
    let written = |it: &Drifting| {
        let record = it.facts.new_record()?;
        let uids = Vec::from_iter(record.pods.iter().map(|it| it.uid.as_str()));
        Some((uids.join(" "), record.after_reboot))
    };
    let is = |uids: &str, after_reboot| Some((uids.to_owned(), after_reboot));
    table! {
        let it = two_pods(); check written(&it);
        => is("running", false);
        on_record(&mut it, &["running"]) => None;
        on_record(&mut it, &["waiting", "gone"]) => is("waiting running", false);
        on_record(&mut it, &["waiting"]), edit(&mut it.facts.first.attachment).record = None => is("waiting running", false);
        on_record(&mut it, &["waiting"]), edit(&mut it.node_info().node).boot = Some(BootId::new("second")) => is("running", true);
        // They belong to a new claim that has the old one's name.
        it.pv().is_released = true => None;
    }
}

#[test]
fn an_attachment_is_unwanted_only_if_no_pod_of_its_node_can_have_a_use_for_it() {
    table! {
        let it = detached(); check outcome(it.verdict());
        it.pods().clear() => DELETE;
        it.pods()[0].claims.clear() => DELETE;
        it.pods()[0].stage = PodStage::Finished => DELETE;
        it.pods()[0].stage = PodStage::Waiting => MARK;
        it.pods()[0].stage = PodStage::Terminating => MARK;
        it.facts.pods = None => MARK;
        it.pv().is_released = true => DELETE;
        it.pv().is_released = true, it.facts.pods = None => DELETE;
        // Someone has made a second PV for the same disk.
        it.pv().is_released = true, it.facts.pvs.push(pv()) => MARK;
        it.pv().is_released = true, it.facts.pvs.push(pv()), it.facts.pods = None => MARK;
        it.facts.pvs.clear() => MARK;
    }
}

#[test]
fn an_unwanted_attachment_is_deleted_only_with_proof_that_it_holds_nothing() {
    let unwanted = || {
        let mut it = detached();
        it.pods().clear();
        it
    };
    assert_eq!(
        permit(unwanted().verdict()).action(),
        &[Change::DeleteAttachment(va())]
    );
    let unseen = || vec![machine(1, State::Unknown)];
    table! {
        let it = unwanted(); check outcome(it.verdict());
        it.facts.disk = disk(&[1]) => WATCHING;
        it.facts.disk = throttled() => WATCHING;
        it.facts.first.seen_at = ago(5 * SEC - MS).instant => WATCHING;
        it.va().version = Version::new("2") => WATCHING;
        it.facts.machines = unseen() => WATCHING;
        it.by_listing() => MARK;
        it.facts.machine_lists_disk = true => Refuse("contradiction");
        it.facts.restraints.paused = true => Refuse("paused");
        it.facts.restraints.opted_out_claims.push(claim("data")) => Refuse("opted_out");
        it.both_reads(Lookup::NotFound) => DELETE;
        it.both_reads(Lookup::NotFound), it.facts.machines = unseen() => Refuse("volume_missing");
        it.both_reads(Lookup::NotFound), it.by_listing() => Refuse("volume_missing");
        it.both_reads(Lookup::NotFound), it.facts.restraints.paused = true => Refuse("paused");
        it.both_reads(disk(&[2])) => DELETE;
        it.both_reads(disk(&[2])), it.by_listing() => Refuse("attached_elsewhere");
        it.replaced(Off) => DELETE;
        it.replaced(Live) => Refuse("holder_may_write");
    }
}
