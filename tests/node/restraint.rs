//! Only a dead mount is ever unmounted.

use std::{
    fs::{self, File},
    io::ErrorKind,
    os::fd::AsRawFd,
};

use nix::mount::{MsFlags, mount};
use testbed::{
    eventually,
    node::{Backend, Method, NodeBed, Order, Pod},
    patiently,
};

use crate::scene::*;

tests![
    a_driver_that_repairs_its_own_mounts_gets_every_call_and_no_other,
    a_healthy_mount_is_left_alone,
    a_slow_mount_is_left_alone,
    a_hung_mount_is_reported_and_left_alone,
    a_hung_mount_costs_one_thread_and_delays_nobody,
    a_hung_mount_is_repaired_once_its_client_dies,
    a_blocked_repair_delays_no_other_volume,
    another_users_fuse_mount_is_left_alone,
];

const MOUNTS: &str = "csi_unstick_mounts";

/// Checks that neither the mounts nor the driver's calls about the pod's volume change meanwhile.
async fn undisturbed(node: &NodeBed, pod: &Pod, meanwhile: impl Future<Output = ()>) {
    let calls = || {
        node.driver
            .calls()
            .iter()
            .filter(|it| it.volume == pod.volume.id)
            .count()
    };
    let before = (node.mounts(), calls());
    meanwhile.await;
    assert_eq!((node.mounts(), calls()), before);
}

async fn a_healthy_mount_is_left_alone() {
    let node = setup().start().await;
    for (id, kind) in FUSE_KINDS {
        let pod = node.running(id, kind).await;
        undisturbed(&node, &pod, node.let_the_watchdog_pass()).await;
        let before = node.mounts();

        // As after a restart of kubelet.
        node.kubelet.stage(&pod.volume).await.unwrap();
        node.kubelet.publish(&pod).await.unwrap();

        assert_eq!(node.mounts(), before);
    }
}

/// Stops each kind of client until the sidecar counts its mount as `health`.
async fn stall_until(node: &NodeBed, health: &str) {
    for (id, kind) in FUSE_KINDS {
        let pod = node.running(id, kind).await;
        let client = node.driver.clients(id).remove(0);
        undisturbed(node, &pod, async {
            client.freeze();
            node.until_metric(MOUNTS, ("health", health), |count| count > 0.0)
                .await;
            node.let_the_watchdog_pass().await;
            client.thaw();
            node.until_metric(MOUNTS, ("health", health), |count| count == 0.0)
                .await;
        })
        .await;
        node.assert_reaches(&pod.target, &pod);
    }
}

async fn a_slow_mount_is_left_alone() {
    let node = setup().flags(&["--hung-after=1h"]).start().await;
    stall_until(&node, "slow").await;
    assert!(node.reports("hung").is_empty());
}

async fn a_hung_mount_is_reported_and_left_alone() {
    let node = setup().flags(&["--hung-after=1s"]).start().await;
    stall_until(&node, "hung").await;
    for (id, _) in FUSE_KINDS {
        assert!(node.reports("hung").iter().any(|line| line["volume"] == id));
    }
}

async fn a_hung_mount_costs_one_thread_and_delays_nobody() {
    let node = setup().flags(&["--hung-after=1s"]).start().await;
    let hung = node.running("hung", Backend::FuseAtStage).await;
    node.kubelet.start_pod(&hung.volume).await;
    fs::create_dir(hung.target.join("sub")).unwrap();
    hung.bind_sub_path("sub", 0);
    node.driver.clients("hung")[0].freeze();
    node.until_reported("hung", &hung.volume).await;

    // The client never resumes, so whatever waited for it would wait for ever.
    for _ in 0..3 {
        patiently(
            "another volume lives its life",
            node.let_the_watchdog_pass(),
        )
        .await;
    }
    node.driver.order(Method::Publish, Order::Fail);
    for _ in 0..3 {
        let pod = node.kubelet.pod(&hung.volume);
        let answer = patiently(
            "a call for the hung volume ends",
            node.kubelet.publish(&pod),
        );
        answer.await.unwrap_err();
    }

    assert_eq!(threads_waiting_for_fuse(&node), 1);
}

async fn a_hung_mount_is_repaired_once_its_client_dies() {
    let node = setup().flags(&["--hung-after=1s"]).start().await;
    let pod = node.running("v", Backend::FuseAtStage).await;
    node.driver.clients("v")[0].freeze();
    node.until_reported("hung", &pod.volume).await;

    node.kill_and_heal(&pod).await;

    node.assert_reaches(&pod.target, &pod);
}

async fn a_blocked_repair_delays_no_other_volume() {
    let node = setup().start().await;
    node.running("blocked", Backend::FuseAtPublish).await;
    let other = node.running("other", Backend::FuseAtStage).await;
    node.driver.order(Method::Publish, Order::Block);
    node.driver.kill_clients("blocked");
    let replay = || {
        node.driver
            .calls_of(Method::Publish, "blocked")
            .get(1)
            .cloned()
    };
    eventually("the replay reaches the driver", || replay().is_some()).await;

    node.kill_and_heal(&other).await;
    node.kubelet.delete_last_pod(&other).await;

    assert_eq!(replay().unwrap().answer, None);
    assert_eq!(node.driver.calls_of(Method::Publish, "blocked").len(), 2);
}

/// Without `allow_other`, the kernel refuses even root, with an error that kubelet takes for corruption.
async fn another_users_fuse_mount_is_left_alone() {
    let node = setup().start().await;
    let volume = node.volume("v", Backend::FuseAtStage);
    fs::create_dir_all(&volume.staging).unwrap();
    // No request of ours gets as far as a client, so holding the connection open is client enough.
    let connection = File::options()
        .read(true)
        .write(true)
        .open("/dev/fuse")
        .unwrap();
    let options = format!(
        "fd={},rootmode=40000,user_id=65534,group_id=65534",
        connection.as_raw_fd()
    );
    mount(
        Some("theirs"),
        &volume.staging,
        Some("fuse"),
        MsFlags::empty(),
        Some(&*options),
    )
    .unwrap();
    let pod = node.kubelet.start_first_pod(&volume).await;
    assert_eq!(
        fs::read_dir(&pod.target).unwrap_err().kind(),
        ErrorKind::PermissionDenied
    );

    undisturbed(&node, &pod, async {
        node.until_metric(MOUNTS, ("health", "forbidden"), |count| count > 0.0)
            .await;
        node.let_the_watchdog_pass().await;
    })
    .await;
}

async fn a_driver_that_repairs_its_own_mounts_gets_every_call_and_no_other() {
    let mut setup = setup();
    setup.driver.name = "seaweedfs-csi-driver".to_owned();
    let node = setup.start().await;
    let pod = node.running("v", Backend::FuseAtStage).await;
    let (mounts, calls) = (node.mounts(), node.driver.calls().len());

    node.driver.kill_clients("v");
    node.until_reported("left_to_driver", &pod.volume).await;
    some_probe_intervals().await;

    assert_eq!((node.mounts(), node.driver.calls().len()), (mounts, calls));
    assert!(!node.journal_file(&pod.volume).exists());
    let _ = node.kubelet.publish(&pod).await;
    assert_eq!(node.driver.calls().len(), calls + 1);
    node.kubelet.delete_last_pod(&pod).await;
}
