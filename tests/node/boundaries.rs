//! Mounts that are not ours to touch.

use std::{fs, os::unix::fs::symlink};

use testbed::{
    Code,
    node::{Backend, DriverSpec, FakeKubelet, NodeBed, NodeDriver, mounts},
};

use crate::scene::*;

tests![
    paths_outside_the_kubelet_directory_are_forwarded_untouched,
    a_directory_whose_name_only_begins_alike_is_outside,
    dot_dot_does_not_lead_out_of_the_kubelet_directory,
    symlinks_do_not_lead_out_of_the_kubelet_directory,
    a_target_swapped_for_a_symlink_is_not_followed,
    another_drivers_dead_mount_is_left_alone,
];

/// Runs a pod through the sidecar with `kubelet`'s paths, and checks that only the driver acts.
async fn assert_only_forwards(node: &NodeBed, kubelet: &FakeKubelet) {
    let volume = kubelet.volume("v", node.volume("v", Backend::FuseAtStage).backend);
    let pod = kubelet.start_first_pod(&volume).await;
    node.assert_reaches(&pod.target, &pod);
    let table = || mounts::Table::ours().under(&scratch(""));
    let before = table();

    node.driver.kill_clients("v");
    node.let_the_watchdog_pass().await;

    let refusal = kubelet.stage(&volume).await.unwrap_err();
    assert_eq!(
        (refusal.code(), refusal.message()),
        (Code::Internal, "the mount point is corrupted")
    );
    assert_eq!(table(), before);
    assert!(!node.journal_file(&volume).exists());
    assert_eq!(
        node.driver
            .calls()
            .iter()
            .filter(|call| call.volume == "v")
            .count(),
        3
    );
}

async fn only_forwards_under(root: &str) {
    let node = setup().start().await;
    let mut kubelet = node.kubelet.clone();
    kubelet.root = scratch(root);
    assert_only_forwards(&node, &kubelet).await;
}

async fn paths_outside_the_kubelet_directory_are_forwarded_untouched() {
    only_forwards_under("elsewhere").await;
}

async fn a_directory_whose_name_only_begins_alike_is_outside() {
    only_forwards_under("kubelet-2").await;
}

async fn dot_dot_does_not_lead_out_of_the_kubelet_directory() {
    only_forwards_under("kubelet/../elsewhere").await;
}

async fn symlinks_do_not_lead_out_of_the_kubelet_directory() {
    let node = setup().start().await;
    let driver_dir = node
        .kubelet
        .root
        .join("plugins/kubernetes.io/csi")
        .join(&node.driver.name);
    let volume = node.volume("v", Backend::FuseAtStage);
    fs::create_dir_all(&driver_dir).unwrap();
    fs::create_dir(scratch("elsewhere")).unwrap();
    symlink(scratch("elsewhere"), driver_dir.join(volume.digest())).unwrap();

    assert_only_forwards(&node, &node.kubelet).await;
}

async fn a_target_swapped_for_a_symlink_is_not_followed() {
    let node = setup().start().await;
    let pod = node.running("v", Backend::FuseAtStage).await;
    let bystander = node.kubelet.start_pod(&pod.volume).await;
    // The mount moves with its parent, so the recorded path now leads to a mount outside.
    let (parent, moved) = (pod.target.parent().unwrap(), scratch("elsewhere"));
    fs::rename(parent, &moved).unwrap();
    symlink(&moved, parent).unwrap();
    let outside = mounts::stack(&moved.join("mount"));
    assert_eq!(outside.len(), 1);

    node.kill_and_heal(&bystander).await;
    node.let_the_watchdog_pass().await;

    assert_eq!(mounts::stack(&moved.join("mount")), outside);
}

async fn another_drivers_dead_mount_is_left_alone() {
    let node = setup().start().await;
    let other = NodeDriver::start(DriverSpec {
        name: "other.testbed.example".to_owned(),
        ..DriverSpec::new(scratch("other driver"))
    })
    .await;
    let kubelet = FakeKubelet {
        driver: other.clone(),
        socket: other.socket.clone(),
        ..node.kubelet.clone()
    };
    // Volume IDs are unique only within a driver.
    let ours = node.running("v", Backend::FuseAtStage).await;
    let theirs = kubelet
        .start_first_pod(&kubelet.volume("v", ours.volume.backend.clone()))
        .await;
    let before = node.mounts();

    other.kill_clients("v");
    node.let_the_watchdog_pass().await;

    assert_eq!(node.mounts(), before);
    assert!(node.reports("no_entry").is_empty());
    assert_eq!(
        node.sidecar
            .metrics()
            .await
            .sum("csi_unstick_mounts", &[("health", "dead")]),
        0.0
    );
    node.kill_and_heal(&ours).await;
    some_probe_intervals().await;
    assert!(mounts::is_dead(&theirs.target) && mounts::is_dead(&theirs.volume.staging));
}
