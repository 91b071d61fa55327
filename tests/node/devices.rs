//! A disk is staged again only for a new pod, and only once no pod has its dead mount.

use std::{fs, os::unix::fs::FileTypeExt, path::PathBuf};

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use testbed::{
    Code,
    node::{Disk, Method, NodeBed, Order, Pod, mounts},
};

use crate::scene::*;

tests![
    a_pulled_disk_is_reported_and_cured_by_a_pod_restart,
    no_new_pod_is_given_a_pulled_disk,
    a_disk_whose_staging_mount_is_missing_is_not_staged_again,
    a_raw_block_volume_works_as_ever,
    a_file_system_that_has_stopped_is_staged_again_for_the_next_pod,
    a_reader_may_still_have_a_disk_that_has_turned_read_only,
    a_disk_that_is_meant_to_be_read_only_is_not_dead_for_its_old_errors,
    no_pod_is_given_another_file_system_in_the_place_of_its_own,
];

async fn pod_on_ext4(node: &NodeBed) -> (Disk, Pod) {
    let disk = Disk::create(scratch("disk"));
    let pod = node
        .kubelet
        .start_first_pod(&node.kubelet.volume("v", disk.as_ext4()))
        .await;
    write_synced(&pod.target.join("before")).unwrap();
    (disk, pod)
}

async fn a_pulled_disk_is_reported_and_cured_by_a_pod_restart() {
    let node = setup().start().await;
    let (disk, pod) = pod_on_ext4(&node).await;
    let before = node.mounts();
    node.let_the_watchdog_pass().await;
    assert!(!node.has_reported("dead_device", &pod.volume));

    disk.pull();
    node.until_reported("dead_device", &pod.volume).await;
    node.let_the_watchdog_pass().await;

    assert_eq!(node.mounts(), before);
    assert_eq!(node.driver.calls_of(Method::Stage, "v").len(), 1);
    node.kubelet.delete_last_pod(&pod).await;
    let restarted = node.kubelet.start_first_pod(&pod.volume).await;
    assert_eq!(
        fs::read_to_string(restarted.target.join("before")).unwrap(),
        SYNCED
    );
    write_synced(&restarted.target.join("after")).unwrap();
    assert_eq!(node.driver.times_formatted("v"), 1, "when it was new");
}

async fn assert_no_new_pod_and_no_stage(node: &NodeBed, pod: &Pod) {
    let newcomer = node.kubelet.pod(&pod.volume);
    let refusal = node.kubelet.publish(&newcomer).await.unwrap_err();
    node.let_the_watchdog_pass().await;

    assert_eq!(refusal.code(), Code::Unavailable);
    assert_eq!(layers(&newcomer.target), 0);
    assert_eq!(node.driver.calls_of(Method::Stage, "v").len(), 1);
    assert_eq!(node.driver.times_formatted("v"), 1, "when it was new");
}

async fn no_new_pod_is_given_a_pulled_disk() {
    let node = setup().start().await;
    let (disk, pod) = pod_on_ext4(&node).await;
    disk.pull();
    assert_no_new_pod_and_no_stage(&node, &pod).await;
}

async fn a_disk_whose_staging_mount_is_missing_is_not_staged_again() {
    let node = setup().start().await;
    let (_disk, pod) = pod_on_ext4(&node).await;
    umount2(&pod.volume.staging, MntFlags::MNT_DETACH).unwrap();
    assert_no_new_pod_and_no_stage(&node, &pod).await;
}

async fn a_raw_block_volume_works_as_ever() {
    let node = setup().start().await;
    let volume = node
        .kubelet
        .volume("v", Disk::create(scratch("disk")).as_raw_block());
    let pod = node.kubelet.start_first_pod(&volume).await;
    node.let_the_watchdog_pass().await;

    assert!(
        fs::metadata(&pod.target)
            .unwrap()
            .file_type()
            .is_block_device()
    );
    write_synced(&pod.target).unwrap();
    assert!(
        fs::read(scratch("disk"))
            .unwrap()
            .starts_with(SYNCED.as_bytes())
    );
    assert!(!node.journal_file(&volume).exists());
    node.kubelet.delete_last_pod(&pod).await;
    assert_eq!(node.mounts(), []);
    assert_eq!(
        node.driver
            .calls()
            .iter()
            .filter(|call| call.volume == "v")
            .count(),
        4
    );
}

async fn a_file_system_that_has_stopped_is_staged_again_for_the_next_pod() {
    let mut node = without_watchdog().await;
    let (ext4, xfs) = (Disk::create(scratch("ext4")), Disk::create(scratch("xfs")));
    for (id, disk, backend, cause) in [
        ("ext4", &ext4, ext4.as_ext4(), "read-only after errors"),
        ("xfs", &xfs, xfs.as_xfs(), "input/output error"),
    ] {
        let old = node
            .kubelet
            .start_first_pod(&node.kubelet.volume(id, backend))
            .await;
        write_synced(&old.target.join("before")).unwrap();
        interrupt(disk, &old);
        let new = node.kubelet.pod(&old.volume);

        let refusal = node.kubelet.publish(&new).await.unwrap_err();
        assert!(refusal.message().contains(cause), "{refusal}");
        assert_eq!(node.driver.calls_of(Method::Stage, id).len(), 1);
        node.kubelet.delete_pod(&old).await;
        // Neither a failure half-way nor a restart may leave the new pod a bare directory.
        node.driver.order(Method::Stage, Order::Fail);
        assert_eq!(
            node.kubelet.publish(&new).await.unwrap_err().code(),
            Code::Unavailable
        );
        node.driver.order(Method::Stage, Order::Work);
        node.sidecar.restart().await;
        node.kubelet.publish(&new).await.unwrap();

        assert_eq!(
            fs::read_to_string(new.target.join("before")).unwrap(),
            SYNCED
        );
        write_synced(&new.target.join("after")).unwrap();
        assert_eq!(node.driver.times_formatted(id), 1, "when it was new");
        node.kubelet.delete_last_pod(&new).await;
    }
    assert_eq!(node.mounts(), []);
}

async fn a_reader_may_still_have_a_disk_that_has_turned_read_only() {
    let node = without_watchdog().await;
    let (disk, pod) = pod_on_ext4(&node).await;
    interrupt(&disk, &pod);
    let mut reader = node.kubelet.pod(&pod.volume);
    reader.read_only = true;

    node.kubelet.publish(&reader).await.unwrap();

    assert_eq!(
        fs::read_to_string(reader.target.join("before")).unwrap(),
        SYNCED
    );
}

fn ext4_attribute(pod: &Pod, name: &str) -> PathBuf {
    let device = format!("/sys/dev/block/{}", mounts::stack(&pod.target)[0].device);
    let device = fs::canonicalize(device).unwrap();
    PathBuf::from("/sys/fs/ext4")
        .join(device.file_name().unwrap())
        .join(name)
}

async fn a_disk_that_is_meant_to_be_read_only_is_not_dead_for_its_old_errors() {
    let node = setup().start().await;
    let (_disk, pod) = pod_on_ext4(&node).await;
    // ext4 counts it and goes on, since it is mounted with `errors=continue`.
    fs::write(ext4_attribute(&pod, "trigger_fs_error"), "a test").unwrap();
    node.let_the_watchdog_pass().await;
    node.kubelet.delete_last_pod(&pod).await;
    let mut volume = pod.volume;
    volume.mount_flags = vec!["ro".to_owned()];

    let pod = node.kubelet.start_first_pod(&volume).await;
    // Kubernetes' mounter remounts each bind, which clears its `ro`.
    let (nothing, remount) = (None::<&str>, MsFlags::MS_BIND | MsFlags::MS_REMOUNT);
    mount(nothing, &pod.target, nothing, remount, nothing).unwrap();
    node.kubelet.publish(&pod).await.unwrap();
    node.let_the_watchdog_pass().await;

    assert_eq!(
        fs::read_to_string(ext4_attribute(&pod, "errors_count")).unwrap(),
        "1\n"
    );
    assert_read_only(&pod.target);
    assert!(!node.has_reported("dead_device", &volume));
}

/// With no serial to check, this is all that shows that the old device path now leads elsewhere.
async fn no_pod_is_given_another_file_system_in_the_place_of_its_own() {
    let node = without_watchdog().await;
    for (id, format) in [
        ("ext4", Disk::as_ext4 as fn(&Disk) -> _),
        ("xfs", Disk::as_xfs),
    ] {
        let disk = Disk::create(scratch(id));
        let old = node
            .kubelet
            .start_first_pod(&node.kubelet.volume(id, format(&disk)))
            .await;
        disk.pull();
        node.kubelet.delete_pod(&old).await;
        fs::rename(scratch(id), scratch("ours")).unwrap();
        format(&Disk::create(scratch(id)));
        let new = node.kubelet.pod(&old.volume);

        let refusal = node.kubelet.publish(&new).await.unwrap_err();

        assert!(
            refusal.message().contains("another file system"),
            "{refusal}"
        );
        assert_eq!((layers(&new.target), layers(&new.volume.staging)), (0, 0));
        fs::rename(scratch("ours"), scratch(id)).unwrap();
        node.kubelet.publish(&new).await.unwrap();
    }
}
