//! What happens with no sidecar. If these failures went away, the other tests would prove nothing.

use std::fs;

use nix::mount::{MntFlags, umount2};
use testbed::{
    Code,
    node::{
        Backend, Container, Disk, DriverSpec, FakeKubelet, Gluster, NodeDriver, Propagation, mounts,
    },
};

use crate::scene::*;

tests![
    a_killed_driver_leaves_dead_mounts_that_it_cannot_stage_again,
    a_pulled_disk_fails_its_writes_and_keeps_its_data,
    a_pod_writes_to_the_hosts_disk_once_staging_is_unmounted,
];

async fn driver_alone() -> (NodeDriver, FakeKubelet) {
    let driver = NodeDriver::start(DriverSpec::new(scratch("driver"))).await;
    let kubelet = FakeKubelet {
        root: scratch("kubelet"),
        driver: driver.clone(),
        socket: driver.socket.clone(),
        deadline: FakeKubelet::DEADLINE,
    };
    (driver, kubelet)
}

async fn a_killed_driver_leaves_dead_mounts_that_it_cannot_stage_again() {
    let gluster = Gluster::start();
    let (mut driver, kubelet) = driver_alone().await;
    let volume = kubelet.volume("v", gluster.backend());
    let pod = kubelet.start_first_pod(&volume).await;
    let container = Container::start(&pod.target, Propagation::HostToContainer);
    assert_stored(&container.volume(), &gluster.brick());
    assert_eq!(driver.clients("v").len(), 1);

    driver.restart().await;

    testbed::eventually("the mount dies", || mounts::is_dead(&container.volume())).await;
    assert_eq!(
        kubelet.stage(&volume).await.unwrap_err().code(),
        Code::Internal
    );
}

async fn a_pulled_disk_fails_its_writes_and_keeps_its_data() {
    let (driver, kubelet) = driver_alone().await;
    let disk = Disk::create(scratch("disk"));
    let volume = kubelet.volume("v", disk.as_ext4());
    let pod = kubelet.start_first_pod(&volume).await;
    write_synced(&pod.target.join("before")).unwrap();

    disk.pull();

    let device = &mounts::stack(&pod.target)[0].device;
    let size = fs::read_to_string(format!("/sys/dev/block/{device}/size")).unwrap();
    assert_eq!(size, "0\n");
    write_synced(&pod.target.join("after")).unwrap_err();
    kubelet.delete_last_pod(&pod).await;
    let pod = kubelet.start_first_pod(&volume).await;
    assert_eq!(
        fs::read_to_string(pod.target.join("before")).unwrap(),
        SYNCED
    );
    assert_eq!(driver.times_formatted("v"), 1);
}

async fn a_pod_writes_to_the_hosts_disk_once_staging_is_unmounted() {
    let node = without_watchdog().await;
    let kubelet = node.kubelet_without_sidecar();
    let volume = node.volume("v", Backend::FuseAtStage);
    kubelet.stage(&volume).await.unwrap();
    umount2(&volume.staging, MntFlags::MNT_DETACH).unwrap();

    let pod = kubelet.start_pod(&volume).await;
    fs::write(pod.target.join("lost"), "data").unwrap();
    mounts::tmpfs(&volume.staging);

    assert_eq!(
        node.files_on_the_hosts_disk(),
        [volume.staging.join("lost")]
    );
}
