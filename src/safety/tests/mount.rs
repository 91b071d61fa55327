//! Which mounts may be taken away, made again or given a layer.

use super::*;
use Expected::*;

const DEAD: MountFault = MountFault::Dead(DeadCause::Disconnected);

struct Mounted {
    state: PathState,
    recorded: Option<Recorded>,
    shared: bool,
    policy: Policy,
}

#[derive(Debug, PartialEq)]
enum Expected {
    Leave,
    Remove(u64),
    Remount,
    Decline(RepairError),
}

pub(super) fn mount(id: u64) -> Mount {
    Mount {
        id: MountId(id),
        path: "/target".into(),
        device: Device { major: 0, minor: 7 },
        root: Some("/".into()),
        is_nfs: false,
        medium: Medium::Remote,
        restrictions: Restrictions::default(),
        peer_group: None,
    }
}

/// One dead FUSE mount that the journal can make again.
fn dead() -> Mounted {
    Mounted {
        state: PathState {
            path: "/target".into(),
            stack: vec![mount(1)],
            health: Some(Health::Dead(DeadCause::Disconnected)),
            has_stuck_probe: false,
            read_at: now(),
        },
        recorded: Some(Recorded {
            medium: Medium::Remote,
            replayable: true,
        }),
        shared: false,
        policy: policy(),
    }
}

impl Mounted {
    fn recorded(&mut self) -> &mut Recorded {
        self.recorded.as_mut().unwrap()
    }

    fn bare(&mut self) {
        (self.state.stack, self.state.health) = (Vec::new(), None);
    }

    fn target(&self) -> Result<RepairStep<AddLayer>, RepairError> {
        decide_target(&self.state, self.recorded, self.shared, &self.policy)
    }
}

fn step<A>(decision: Result<RepairStep<A>, RepairError>) -> Expected {
    match decision {
        Ok(RepairStep::Unneeded) => Leave,
        Ok(RepairStep::Unmount(permit)) => Remove(permit.action().0.id.0),
        Ok(RepairStep::Mount(_)) => Remount,
        Err(error) => Decline(error),
    }
}

fn unmounted(permit: Option<Permit<Unmount>>) -> Option<u64> {
    permit.map(|it| it.action().0.id.0)
}

#[test]
fn a_mount_that_is_not_dead_is_never_touched() {
    use Health::{Forbidden, Healthy, Hung, Slow};
    for health in [Some(Healthy), Some(Slow), Some(Forbidden), Some(Hung), None] {
        let mut it = dead();
        it.state.stack.push(mount(2));
        it.state.health = health;
        assert_eq!(
            step(decide_staging(&it.state, it.recorded, &it.policy)),
            Leave
        );
        assert_eq!(step(it.target()), Leave);
        assert_eq!(unmounted(decide_unmount_dead(&it.state, &it.policy)), None);
    }
}

#[test]
fn staging_is_cleared_and_replayed_only_for_a_remote_volume_that_we_can_mount_again() {
    table! {
        let it = dead(); check step(decide_staging(&it.state, it.recorded, &it.policy));
        => Remove(1);
        it.state.stack.push(mount(2)) => Remove(2);
        it.bare() => Remount;
        it.bare(), it.state.has_stuck_probe = true => Decline(RepairError::Unanswered);
        it.bare(), it.recorded = None => Leave;
        it.recorded = None => Decline(RepairError::NoEntry(DEAD));
        it.recorded().replayable = false => Decline(RepairError::NoEntry(DEAD));
        it.bare(), it.recorded().replayable = false => Decline(RepairError::NoEntry(MountFault::Missing));
        it.state.stack[0].medium = Medium::Local => Decline(RepairError::DeadDevice(DEAD));
        it.recorded().medium = Medium::Local => Decline(RepairError::DeadDevice(DEAD));
        it.bare(), it.recorded().medium = Medium::Local => Decline(RepairError::DeadDevice(MountFault::Missing));
        it.policy.dry_run = true => Decline(RepairError::DryRun(DEAD));
    }
}

#[test]
fn a_live_pods_dead_mount_stays_as_a_floor_with_at_most_one_layer() {
    table! {
        let it = dead(); check step(it.target());
        => Remount;
        it.bare() => Remount;
        it.state.stack.push(mount(2)) => Remove(2);
        it.state.stack.push(mount(2)), it.state.stack[0].medium = Medium::Local => Remount;
        it.state.stack.push(mount(2)), it.state.stack[1].root = None => Remove(2);
        it.state.stack[0].root = None => Decline(RepairError::LostDirectory);
        it.shared = true => Decline(RepairError::SharedFloor);
        it.shared = true, it.state.stack.push(mount(2)) => Decline(RepairError::SharedFloor);
        it.recorded = None => Decline(RepairError::NoEntry(DEAD));
        it.recorded().medium = Medium::Local => Decline(RepairError::DeadDevice(DEAD));
        it.bare(), it.recorded().medium = Medium::Local => Leave;
        it.policy.dry_run = true => Decline(RepairError::DryRun(DEAD));
    }
}

#[test]
fn a_layer_names_its_floor_and_expires() {
    let Ok(RepairStep::Mount(permit)) = dead().target() else {
        panic!("no permit");
    };
    let (path, floor) = ("/target".into(), Some(mount(1)));
    assert_eq!(permit.action(), &AddLayer { path, floor });
    assert_eq!(permit.expires(), ahead(10 * SEC));
}

#[test]
fn a_teardown_takes_away_dead_mounts_and_our_layer() {
    table! {
        let it = dead(); check unmounted(decide_unmount_dead(&it.state, &it.policy));
        => Some(1);
        it.state.stack[0].medium = Medium::Local => Some(1);
        it.bare() => None;
        it.policy.dry_run = true => None;
    }
    table! {
        let it = dead(); check unmounted(decide_remove_layer(&it.state));
        it.state.stack.push(mount(2)) => Some(2);
        => None;
        it.state.stack.push(mount(2)), it.policy.dry_run = true => Some(2);
    }
}

#[test]
fn a_layer_is_removed_from_within_a_floor_that_kubelet_is_unmounting() {
    let layered = || {
        let mut it = dead();
        it.state.stack.push(mount(2));
        it.state.stack[0].root = Some("/a/b".into());
        (it, mount(3))
    };
    table! {
        let it = layered(); check unmounted(decide_remove_inner_layer(&it.0.state, &it.1));
        it.1.root = Some("/a".into()) => Some(2);
        it.1.root = Some("/c".into()) => None;
        it.1.root = None => None;
        it.0.state.stack.pop() => None;
    }
}

#[test]
fn the_spare_path_is_published_again_unless_it_lives_or_a_probe_is_stuck() {
    table! {
        let it = dead(); check should_publish_spare(&it.state);
        => Ok(true);
        it.bare() => Ok(true);
        it.state.health = Some(Health::Hung) => Ok(false);
        it.state.health = Some(Health::Healthy), it.state.stack[0].medium = Medium::Local => Ok(true);
        it.bare(), it.state.has_stuck_probe = true => Err(RepairError::Unanswered);
    }
}

#[test]
fn only_fuse_and_network_mounts_with_no_disk_behind_them_are_remote_and_unmounted_lazily() {
    for (fs_type, source, medium) in [
        ("fuse.glusterfs", "host:/volume", Medium::Remote),
        ("fuse", "/dev/fuse", Medium::Remote),
        ("nfs4", "host:/export", Medium::Remote),
        ("fuse.ext4", "/dev/sdb", Medium::Local),
        ("fusectl", "none", Medium::Local),
    ] {
        assert_eq!(Medium::of(fs_type, source.as_bytes()), medium, "{fs_type}");
        let unmount = Unmount(Mount { medium, ..mount(1) });
        assert_eq!(unmount.is_lazy(), medium == Medium::Remote);
    }
}

#[test]
fn only_a_lone_remote_bind_with_a_peer_is_bound_again() {
    table! {
        let it = Mounted { shared: true, ..dead() };
        check decide_rebind(&it.state, it.shared, &it.policy).is_some();
        => true;
        it.shared = false => false;
        it.state.stack.push(mount(2)) => false;
        it.state.stack[0].medium = Medium::Local => false;
        it.policy.dry_run = true => false;
    }
}

#[test]
fn a_pod_is_given_only_a_remote_mount_that_has_answered() {
    table! {
        let it = dead(); check require_usable(&it.state).map(|it| it.id.0).map_err(|it| it.code());
        it.state.health = Some(Health::Healthy) => Ok(1);
        it.state.health = Some(Health::Forbidden) => Ok(1);
        it.state.health = Some(Health::Slow) => Err("repair_failed");
        it.state.health = None => Err("repair_failed");
        it.state.health = Some(Health::Hung) => Err("repair_unanswered");
        => Err("repair_failed");
        it.bare() => Err("repair_failed");
        it.state.health = Some(Health::Healthy), it.state.stack[0].medium = Medium::Local => Err("repair_rejected");
    }
}

#[test]
fn only_a_silent_remote_mount_that_no_pod_has_is_withdrawn() {
    let hung = || {
        let mut it = dead();
        it.state.health = Some(Health::Hung);
        it
    };
    table! {
        let it = hung(); check unmounted(decide_unmount_silent(&it.state, it.shared, &it.policy));
        => Some(1);
        it.state.health = Some(Health::Slow) => Some(1);
        it.state.health = Some(Health::Healthy) => None;
        it.state.health = Some(Health::Forbidden) => None;
        it.shared = true => None;
        it.state.stack[0].medium = Medium::Local => None;
        it.policy.dry_run = true => None;
    }
}

#[test]
fn a_publish_is_refused_only_where_the_driver_could_not_give_the_pod_its_volume() {
    use PublishDecision::{Forward, Refuse, Try};
    table! {
        let it = (dead(), false, RepairError::NoEntry(DEAD));
        check decide_publish(&it.0.state, it.1, &it.2, &it.0.policy);
        => Refuse;
        it.0.policy.dry_run = true => Forward;
        it.0.state.health = Some(Health::Healthy) => Forward;
        it.0.state.health = Some(Health::Hung) => Forward;
        it.0.state.health = Some(Health::Healthy), it.1 = true => Refuse;
        it.0.bare() => Try;
        it.0.bare(), it.2 = RepairError::Rejected(String::new()) => Try;
        it.0.bare(), it.2 = RepairError::DeadDevice(DEAD) => Refuse;
        it.0.bare(), it.2 = RepairError::Unanswered => Refuse;
        it.0.bare(), it.2 = RepairError::Failed(String::new()) => Refuse;
    }
}

#[test]
fn a_bind_of_an_empty_staging_directory_is_undone_only_if_no_pod_has_it_yet() {
    table! {
        let it = (false, policy()); check decide_bare_bind(it.0, &it.1);
        => BareBindDecision::UnpublishAndRefuse;
        it.0 = true => BareBindDecision::Refuse;
        it.1.dry_run = true => BareBindDecision::Report;
    }
}

#[test]
fn a_failed_teardown_becomes_ok_only_for_a_path_that_is_proved_clear() {
    let clear = TeardownEvidence {
        has_mounts: false,
        is_empty: true,
        sees_host_mounts: true,
        last_use: LastUse::Target { is_disk: false },
        last_teardown: None,
        read_at: now(),
    };
    let staged = |medium, under_repair| LastUse::Staging {
        medium,
        under_repair,
    };
    let unknown = |before_this_boot| LastUse::Unknown { before_this_boot };
    let ended = |is_finished| {
        Some(LastTeardown {
            at: now(),
            is_finished,
        })
    };
    table! {
        let it = (clear, policy()); check is_torn_down(&it.0, &it.1);
        => true;
        it.0.has_mounts = true => false;
        it.0.is_empty = false => false;
        it.0.sees_host_mounts = false => false;
        it.0.last_use = staged(Some(Medium::Remote), false) => true;
        it.0.last_use = staged(Some(Medium::Local), false) => false;
        it.0.last_use = staged(Some(Medium::Local), true) => true;
        it.0.last_use = staged(None, false) => false;
        it.0.last_use = LastUse::Target { is_disk: true } => false;
        it.0.last_use = unknown(false) => false;
        it.0.last_use = unknown(true) => true;
        it.0.last_use = unknown(false), it.0.last_teardown = ended(true), it.0.read_at = ahead(299 * SEC) => true;
        it.0.last_use = unknown(false), it.0.last_teardown = ended(true), it.0.read_at = ahead(300 * SEC) => false;
        it.0.last_teardown = ended(false), it.0.read_at = ahead(299 * SEC) => false;
        it.0.last_teardown = ended(false), it.0.read_at = ahead(300 * SEC) => true;
        it.1.dry_run = true => false;
    }
}

#[test]
fn each_error_has_a_code_and_says_whether_a_restart_cures_it() {
    for (error, code, needs_restart, words) in [
        (
            RepairError::NoEntry(DEAD),
            "no_entry",
            true,
            "dead (transport endpoint is not",
        ),
        (
            RepairError::DeadDevice(MountFault::Missing),
            "dead_device",
            true,
            "is missing",
        ),
        (
            RepairError::SharedFloor,
            "shared_floor",
            true,
            "another pod",
        ),
        (
            RepairError::LostDirectory,
            "lost_directory",
            true,
            "no longer there",
        ),
        (RepairError::DryRun(DEAD), "would_repair", false, "dry run"),
        (
            RepairError::Failed("why".to_owned()),
            "repair_failed",
            false,
            "why",
        ),
        (
            RepairError::Rejected("why".to_owned()),
            "repair_rejected",
            true,
            "why",
        ),
        (
            RepairError::Unanswered,
            "repair_unanswered",
            true,
            "not answer",
        ),
        (
            RepairError::DriverDown,
            "driver_down",
            false,
            "not reachable",
        ),
    ] {
        assert_eq!((error.code(), error.needs_restart()), (code, needs_restart));
        assert!(error.to_string().contains(words), "{error}");
        assert_eq!(error.is_failure(), code.starts_with("repair_"));
    }
    assert_eq!(Health::Dead(DeadCause::Stale).code(), "dead");
    let failed = RepairError::Failed("cannot act: why".to_owned());
    assert_eq!(RepairError::cannot("act", "why"), failed);
}

#[test]
fn the_spare_path_goes_only_when_the_pod_has_its_file_system() {
    table! {
        let it = (dead(), Some(mount(2))); check unmounted(decide_release_spare(&it.0.state, it.1.as_ref(), &it.0.policy));
        => Some(1);
        it.1 = None => None;
        it.1.as_mut().unwrap().device.minor = 8 => None;
        it.0.state.stack[0].medium = Medium::Local => None;
        it.0.policy.dry_run = true => None;
        it.0.bare() => None;
    }
}

#[test]
fn a_disk_is_staged_again_only_when_it_is_back_and_no_pod_has_it() {
    let evidence = DiskRestageEvidence {
        is_in_use: false,
        has_request: true,
        disk: DiskState::Readable,
        may_name_old_slot: true,
        is_under_way: false,
    };
    let not_back = || Err(DiskFault::NotBack.into());
    table! {
        let it = (dead(), evidence); check decide_disk_restage(&it.0.state, &it.1).map(|it| it.is_some());
        => Ok(true);
        it.0.bare() => Ok(true);
        it.1.is_in_use = true => Err(RepairError::DeadDevice(DEAD));
        it.0.bare(), it.1.is_in_use = true => Err(RepairError::DeadDevice(MountFault::Missing));
        it.1.has_request = false => Err(RepairError::NoEntry(DEAD));
        it.0.state.health = Some(Health::Healthy) => Ok(false);
        it.0.state.health = Some(Health::Hung) => Ok(false);
        it.1.disk = DiskState::Unknown => not_back();
        it.1.disk = DiskState::Unknown, it.1.may_name_old_slot = false => Ok(true);
        it.1.disk = DiskState::Unknown, it.1.is_under_way = true => Ok(true);
        it.1.disk = DiskState::Absent, it.1.is_under_way = true => not_back();
        it.1.disk = DiskState::Unreadable, it.1.may_name_old_slot = false => not_back();
    }
}
