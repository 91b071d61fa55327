//! NodeUnpublish and NodeUnstage leave nothing behind, and nothing comes back.

use std::{fs, time::Duration};

use nix::mount::{MntFlags, umount2};
use testbed::{
    Code, eventually,
    node::{Backend, Disk, Method, NodeBed, Order, Pod, Setup, Unmounting, mounts},
};

use crate::scene::*;

tests![
    a_repaired_volume_is_torn_down_at_the_first_attempt,
    a_dead_volume_is_torn_down_at_the_first_attempt,
    the_driver_is_told_to_unpublish_what_we_had_it_publish,
    ok_with_a_mount_left_becomes_internal,
    a_strict_driver_gets_to_unmount_its_own_dead_mounts,
    a_dead_mount_that_the_driver_cannot_unmount_is_cleared_for_it,
    a_plain_directory_left_by_a_crash_is_torn_down,
    a_failure_stands_while_anything_is_on_or_in_the_path,
    a_refusal_stands_although_the_path_is_clear,
    a_driver_that_fails_after_its_unmount_is_called_until_it_has_finished,
    a_disk_is_not_unstaged_against_its_drivers_word,
    a_disk_that_is_mounted_at_publish_is_not_unpublished_against_its_drivers_word,
    a_stage_that_we_never_saw_counts_as_a_disk_unless_it_is_from_an_earlier_boot,
    so_does_a_publish_that_we_never_saw,
    a_teardown_that_kubelet_repeats_succeeds_again,
    a_teardown_that_ends_without_us_leaves_no_journal,
    a_late_unstage_without_us_leaves_no_journal,
    a_driver_that_mounts_nothing_at_stage_is_believed_at_unstage,
    a_dry_run_passes_on_a_failure_for_a_clear_path,
    a_pod_whose_teardown_failed_is_not_repaired,
    a_pod_deleted_during_a_replay_stays_gone,
    a_pod_deleted_at_any_moment_of_a_repair_stays_gone,
];

async fn a_repaired_volume_is_torn_down_at_the_first_attempt() {
    let node = without_watchdog().await;
    for (id, kind) in FUSE_KINDS {
        let pod = node.running(id, kind).await;
        node.driver.kill_clients(id);
        node.kubelet.publish(&pod).await.unwrap();
        node.assert_reaches(&pod.target, &pod);

        node.kubelet.unpublish(&pod).await.unwrap();
        node.kubelet.unstage(&pod.volume).await.unwrap();

        assert_eq!(node.mounts(), []);
        assert!(!node.journal_file(&pod.volume).exists());
        assert!(
            node.storage(id).join("proof").exists(),
            "no file is deleted"
        );
        eventually("the clients end", || node.driver.clients(id).is_empty()).await;
    }
}

async fn a_dead_volume_is_torn_down_at_the_first_attempt() {
    let node = without_watchdog().await;
    for (id, kind) in FUSE_KINDS {
        let pod = node.running(id, kind).await;
        node.driver.kill_clients(id);
        node.kubelet.publish(&pod).await.unwrap();
        node.driver.kill_clients(id);

        node.kubelet.unpublish(&pod).await.unwrap();
        node.kubelet.unstage(&pod.volume).await.unwrap();

        assert_eq!(node.mounts(), []);
        assert!(!pod.target.exists());
        assert_eq!(node.driver.calls_of(Method::Unstage, id).len(), 1);
    }
}

async fn the_driver_is_told_to_unpublish_what_we_had_it_publish() {
    let node = setup().start().await;
    let pod = node.running("v", Backend::FuseAtPublish).await;
    node.kill_and_heal(&pod).await;
    node.kill_and_heal(&pod).await;
    let ours = pod.target.with_extension("unstick");
    eventually("the spare path goes", || !ours.exists()).await;
    node.driver.order(Method::Unpublish, Order::Block);

    let finds_its_mount = async {
        let waits = || {
            node.driver
                .calls()
                .last()
                .is_some_and(|it| it.answer.is_none())
        };
        eventually("the driver is called", waits).await;
        node.assert_reaches(&ours, &pod);
        node.driver.order(Method::Unpublish, Order::Work);
    };
    tokio::join!(node.kubelet.delete_last_pod(&pod), finds_its_mount);

    let calls = node
        .driver
        .calls()
        .into_iter()
        .filter(|call| call.target == ours);
    let methods = calls
        .map(|call| call.method)
        .skip_while(|it| *it == Method::Unpublish);
    let twice = [[Method::Publish, Method::Unpublish]; 2].concat();
    assert_eq!(methods.collect::<Vec<_>>(), twice);
}

/// OK would let Kubernetes detach a disk that is still mounted.
async fn ok_with_a_mount_left_becomes_internal() {
    let node = without_watchdog().await;
    let pod = node.running("v", Backend::FuseAtStage).await;
    node.driver.order(Method::Unpublish, Order::Pretend);
    node.driver.order(Method::Unstage, Order::Pretend);

    assert_eq!(
        node.kubelet.unpublish(&pod).await.unwrap_err().code(),
        Code::Internal
    );
    node.assert_reaches(&pod.target, &pod);
    node.driver.order(Method::Unpublish, Order::Work);
    node.kubelet.unpublish(&pod).await.unwrap();

    assert_eq!(
        node.kubelet.unstage(&pod.volume).await.unwrap_err().code(),
        Code::Internal
    );
    node.assert_reaches(&pod.volume.staging, &pod);
    node.driver.order(Method::Unstage, Order::Work);
    node.kubelet.unstage(&pod.volume).await.unwrap();
}

/// A driver that unmounts without a look, and no watchdog.
fn strict() -> Setup {
    let mut setup = Setup::new(BINARY).flags(&["--probe-interval=1h"]);
    setup.driver.habits.unmounting = Unmounting::Always;
    setup
}

fn answers(node: &NodeBed, method: Method) -> Vec<Code> {
    let calls = node.driver.calls_of(method, "v");
    calls.iter().filter_map(|it| it.answer).collect()
}

async fn pod_whose_mounts_are_gone(node: &NodeBed) -> Pod {
    let pod = node.running("v", Backend::FuseAtStage).await;
    node.assert_reaches(&pod.target, &pod);
    for path in [&pod.target, &pod.volume.staging] {
        umount2(path, MntFlags::MNT_DETACH).unwrap();
    }
    pod
}

/// Kubelet tries again after each failure, and the second answer must be no softer than the first.
async fn assert_teardown_keeps_failing(node: &NodeBed, pod: &Pod, code: Code) {
    for _ in 0..2 {
        assert_eq!(node.kubelet.unpublish(pod).await.unwrap_err().code(), code);
        let refusal = node.kubelet.unstage(&pod.volume).await.unwrap_err();
        assert_eq!(refusal.code(), code);
    }
}

fn order_teardown(node: &NodeBed, order: Order) {
    node.driver.order(Method::Unpublish, order);
    node.driver.order(Method::Unstage, order);
}

async fn a_strict_driver_gets_to_unmount_its_own_dead_mounts() {
    let node = strict().start().await;
    let pod = node.running("v", Backend::FuseAtStage).await;
    node.driver.kill_clients("v");

    node.kubelet.unpublish(&pod).await.unwrap();
    node.kubelet.unstage(&pod.volume).await.unwrap();

    assert_eq!(answers(&node, Method::Unpublish), [Code::Ok]);
    assert_eq!(answers(&node, Method::Unstage), [Code::Ok]);
    assert_eq!(node.mounts(), []);
}

async fn a_dead_mount_that_the_driver_cannot_unmount_is_cleared_for_it() {
    let node = strict().start().await;
    let pod = node.running("v", Backend::FuseAtStage).await;
    let _busy = [&pod.target, &pod.volume.staging].map(|it| fs::File::open(it).unwrap());
    node.driver.kill_clients("v");

    node.kubelet.delete_last_pod(&pod).await;

    assert_eq!(node.mounts(), []);
}

async fn a_plain_directory_left_by_a_crash_is_torn_down() {
    let node = strict().start().await;
    let pod = pod_whose_mounts_are_gone(&node).await;
    let alone = node.kubelet_without_sidecar();
    alone.unpublish(&pod).await.unwrap_err();

    // The second time, the target is not even a directory.
    for _ in 0..2 {
        node.kubelet.unpublish(&pod).await.unwrap();
    }
    node.kubelet.unstage(&pod.volume).await.unwrap();

    assert_eq!(answers(&node, Method::Unstage), [Code::Internal; 2]);
    assert!(node.has_reported("already_unmounted", &pod.volume));
    assert!(!pod.target.exists() && !node.journal_file(&pod.volume).exists());
    assert!(node.storage("v").join("proof").exists());
}

async fn a_failure_stands_while_anything_is_on_or_in_the_path() {
    let node = without_watchdog().await;
    order_teardown(&node, Order::Fail);
    let pod = node.running("v", Backend::FuseAtStage).await;
    let paths = [&pod.target, &pod.volume.staging];
    assert_teardown_keeps_failing(&node, &pod, Code::Internal).await;
    node.assert_reaches(&pod.target, &pod);

    for path in paths {
        umount2(path, MntFlags::MNT_DETACH).unwrap();
        fs::write(path.join("stray"), "data").unwrap();
    }
    assert_teardown_keeps_failing(&node, &pod, Code::Internal).await;

    assert!(paths.iter().all(|it| it.join("stray").exists()));
}

async fn a_refusal_stands_although_the_path_is_clear() {
    let mut node = without_watchdog().await;
    let pod = pod_whose_mounts_are_gone(&node).await;

    order_teardown(&node, Order::Reject);
    assert_teardown_keeps_failing(&node, &pod, Code::FailedPrecondition).await;

    // Another call holds the volume, and may yet mount it.
    node.driver.order(Method::Stage, Order::Block);
    let alone = node.kubelet_without_sidecar();
    tokio::select! {
        _ = alone.stage(&pod.volume) => panic!("the Stage is blocked"),
        () = async {
            let has_begun = || node.driver.calls_of(Method::Stage, "v").len() == 2;
            eventually("the Stage begins", has_begun).await;
            some_probe_intervals().await;
            assert_teardown_keeps_failing(&node, &pod, Code::Aborted).await;
        } => {}
    }

    node.driver.kill();
    assert_teardown_keeps_failing(&node, &pod, Code::Unavailable).await;
}

async fn a_driver_that_fails_after_its_unmount_is_called_until_it_has_finished() {
    let node = without_watchdog().await;
    let pod = node.running("v", Backend::FuseAtStage).await;
    order_teardown(&node, Order::FailAfterwards);

    assert_teardown_keeps_failing(&node, &pod, Code::Internal).await;

    assert_eq!(node.mounts(), []);
    order_teardown(&node, Order::Work);
    node.kubelet.delete_last_pod(&pod).await;
    assert_eq!(answers(&node, Method::Unstage).last(), Some(&Code::Ok));
}

/// The file system lives on elsewhere, so OK would have it detached with writes in its cache.
async fn a_disk_is_not_unstaged_against_its_drivers_word() {
    let mut node = without_watchdog().await;
    let disk = Disk::create(scratch("disk"));
    let volume = node.kubelet.volume("v", disk.as_ext4());
    node.kubelet_without_sidecar().stage(&volume).await.unwrap();
    fs::create_dir(scratch("elsewhere")).unwrap();
    mounts::bind(&volume.staging, &scratch("elsewhere"), false).unwrap();
    node.driver.order(Method::Unstage, Order::FailAfterwards);
    node.kubelet.unstage(&volume).await.unwrap_err();
    node.sidecar.restart().await;

    let refusal = node.kubelet.unstage(&volume).await.unwrap_err();

    assert_eq!(refusal.message(), "told to fail afterwards");
    assert_eq!(node.mounts(), []);
}

async fn a_disk_that_is_mounted_at_publish_is_not_unpublished_against_its_drivers_word() {
    let mut node = without_watchdog().await;
    let pod = node.running("v", Backend::HostDirectory).await;
    node.driver.order(Method::Unpublish, Order::FailAfterwards);
    node.kubelet.unpublish(&pod).await.unwrap_err();
    node.sidecar.restart().await;

    let refusal = node.kubelet.unpublish(&pod).await.unwrap_err();

    assert_eq!(refusal.message(), "told to fail afterwards");
    node.driver.order(Method::Unpublish, Order::Work);
    node.kubelet.delete_last_pod(&pod).await;
    assert!(!node.journal_file(&pod.volume).exists());
}

/// The journal does not outlive a crash of the machine, and neither does any use of a disk.
async fn a_stage_that_we_never_saw_counts_as_a_disk_unless_it_is_from_an_earlier_boot() {
    let node = strict().start().await;
    let volume = node.volume("v", Backend::FuseAtStage);
    node.kubelet_without_sidecar().stage(&volume).await.unwrap();
    umount2(&volume.staging, MntFlags::MNT_DETACH).unwrap();

    let refusal = node.kubelet.unstage(&volume).await.unwrap_err();
    assert_eq!(refusal.code(), Code::Internal);

    let data = fs::File::open(volume.staging.with_file_name("vol_data.json")).unwrap();
    data.set_modified(std::time::UNIX_EPOCH).unwrap();
    node.kubelet.unstage(&volume).await.unwrap();
}

async fn so_does_a_publish_that_we_never_saw() {
    let node = strict().start().await;
    let volume = node.volume("v", Backend::HostDirectory);
    let pod = node
        .kubelet_without_sidecar()
        .start_first_pod(&volume)
        .await;
    umount2(&pod.target, MntFlags::MNT_DETACH).unwrap();

    let refusal = node.kubelet.unpublish(&pod).await.unwrap_err();
    assert_eq!(refusal.code(), Code::Internal);

    let data = fs::File::open(pod.target.with_file_name("vol_data.json")).unwrap();
    data.set_modified(std::time::UNIX_EPOCH).unwrap();
    node.kubelet.unpublish(&pod).await.unwrap();
}

async fn a_teardown_that_kubelet_repeats_succeeds_again() {
    let node = strict().start().await;
    let published = node.running("p", Backend::FuseAtPublish).await;
    let staged = node.running("v", Backend::FuseAtStage).await;

    for _ in 0..2 {
        node.kubelet.unpublish(&published).await.unwrap();
        node.kubelet.unpublish(&staged).await.unwrap();
        node.kubelet.unstage(&staged.volume).await.unwrap();
    }

    assert_eq!(
        answers(&node, Method::Unstage)[..2],
        [Code::Ok, Code::Internal]
    );
}

async fn a_teardown_that_ends_without_us_leaves_no_journal() {
    let node = setup().start().await;
    let pod = node.running("v", Backend::HostDirectory).await;
    node.driver.order(Method::Unpublish, Order::Fail);
    node.kubelet.unpublish(&pod).await.unwrap_err();
    node.driver.order(Method::Unpublish, Order::Work);

    node.kubelet_without_sidecar().delete_last_pod(&pod).await;

    let journal = node.journal_file(&pod.volume);
    eventually("the journal forgets the volume", || !journal.exists()).await;
}

async fn a_late_unstage_without_us_leaves_no_journal() {
    let node = setup().start().await;
    let pod = node.running("v", Backend::HostDirectory).await;
    node.kubelet.delete_pod(&pod).await;
    let (volume, journal) = (&pod.volume, node.journal_file(&pod.volume));
    assert!(journal.exists());

    node.kubelet_without_sidecar()
        .unstage(volume)
        .await
        .unwrap();
    fs::remove_dir_all(volume.staging.parent().unwrap()).unwrap();

    eventually("the journal forgets the volume", || !journal.exists()).await;
}

async fn a_driver_that_mounts_nothing_at_stage_is_believed_at_unstage() {
    let node = without_watchdog().await;
    let volume = node.volume("v", Backend::FuseAtPublish);
    node.kubelet.stage(&volume).await.unwrap();
    node.driver.order(Method::Unstage, Order::Fail);

    let refusal = node.kubelet.unstage(&volume).await.unwrap_err();

    assert_eq!(refusal.message(), "told to fail");
}

async fn a_dry_run_passes_on_a_failure_for_a_clear_path() {
    let node = strict().flags(&["--dry-run"]).start().await;
    let pod = pod_whose_mounts_are_gone(&node).await;

    assert_teardown_keeps_failing(&node, &pod, Code::Internal).await;

    assert_eq!(answers(&node, Method::Unpublish).len(), 2);
    assert!(pod.target.exists());
}

async fn a_pod_whose_teardown_failed_is_not_repaired() {
    let mut node = setup().start().await;
    for (id, kind) in FUSE_KINDS {
        let stays = node.running(id, kind).await;
        let goes = node.kubelet.start_pod(&stays.volume).await;
        node.driver.order(Method::Unpublish, Order::Fail);
        node.kubelet.unpublish(&goes).await.unwrap_err();
        node.driver.order(Method::Unpublish, Order::Work);
        node.sidecar.restart().await;

        node.kill_and_heal(&stays).await;
        some_probe_intervals().await;

        assert_eq!(layers(&goes.target), 1);
        assert!(mounts::is_dead(&goes.target));
        node.kubelet.delete_pod(&goes).await;
    }
}

async fn a_pod_deleted_during_a_replay_stays_gone() {
    let node = setup().start().await;
    for ((id, kind), method) in FUSE_KINDS.into_iter().zip([Method::Stage, Method::Publish]) {
        let pod = node.running(id, kind).await;
        node.driver.order(method, Order::Block);
        node.driver.kill_clients(id);
        let replayed = || node.driver.calls_of(method, id).len() == 2;
        eventually("the replay reaches the driver", replayed).await;

        tokio::join!(node.kubelet.delete_last_pod(&pod), async {
            some_probe_intervals().await;
            node.driver.order(method, Order::Work);
        });
        node.let_the_watchdog_pass().await;

        assert_eq!(node.mounts(), []);
        assert!(!pod.dir.exists() && !pod.volume.staging.exists());
        assert!(!node.journal_file(&pod.volume).exists());
        assert!(node.driver.clients(id).is_empty());
    }
}

async fn a_pod_deleted_at_any_moment_of_a_repair_stays_gone() {
    let node = setup().start().await;
    let delays = (0..10).map(|step| Duration::from_millis(20 * step));
    let lives = delays.flat_map(|delay| FUSE_KINDS.map(|kind| (delay, kind)));
    let pods = futures::future::join_all(lives.map(async |(delay, (id, kind))| {
        let pod = node.running(&format!("{id}-{delay:?}"), kind).await;
        node.driver.kill_clients(&pod.volume.id);
        tokio::time::sleep(delay).await;
        node.kubelet.delete_last_pod(&pod).await;
        pod
    }))
    .await;
    node.let_the_watchdog_pass().await;

    assert_eq!(node.mounts(), []);
    for pod in pods {
        assert!(!pod.dir.exists() && !node.journal_file(&pod.volume).exists());
        assert!(node.driver.clients(&pod.volume.id).is_empty());
    }
}
