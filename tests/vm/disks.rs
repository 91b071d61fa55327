//! Disks with serials, which come and go as a cloud's do.

use std::fs;

use testbed::{
    Code,
    node::{Backend, Container, Disk, FileSystem, Method, NodeBed, Propagation, Volume},
};

use crate::{
    machine::{Bus, Monitor, sh},
    scene::*,
};

/// A volume, another of the same platform, and the serials of their disks.
struct Platform {
    driver: &'static str,
    bus: Bus,
    volume: &'static str,
    serials: [&'static str; 2],
}

const EBS: Platform = Platform {
    driver: "ebs.csi.aws.com",
    bus: Bus::Nvme,
    volume: "vol-0123456789abcdef0",
    serials: ["vol0123456789abcdef0", "vol0fedcba9876543210"],
};

const CINDER: Platform = Platform {
    driver: "cinder.csi.openstack.org",
    bus: Bus::Virtio,
    volume: "11111111-2222-3333-4444-555555555555",
    serials: [
        "11111111-2222-3333-4444-555555555555",
        "99999999-2222-3333-4444-555555555555",
    ],
};

const GOOGLE: Platform = Platform {
    driver: "pd.csi.storage.gke.io",
    bus: Bus::GoogleScsi,
    volume: "projects/p/zones/z/disks/pvc-1",
    serials: ["pvc-1", "pvc-2"],
};

impl Platform {
    async fn node(&self) -> NodeBed {
        let mut setup = setup();
        setup.driver.name = self.driver.to_owned();
        setup.start().await
    }

    /// The driver stages `device`, whatever it is.
    fn volume_at(&self, node: &NodeBed, device: &str, file_system: FileSystem) -> Volume {
        let mut volume = node
            .kubelet
            .volume(self.volume, Backend::NamedDevice(file_system));
        volume.pv = "pv".to_owned();
        volume.publish_context = [("devicePath".to_owned(), device.to_owned())].into();
        volume
    }
}

async fn assert_refused(node: &NodeBed, volume: &Volume, cause: &str) {
    let refusal = node.kubelet.stage(volume).await.unwrap_err();
    assert_eq!(refusal.code(), Code::Unavailable);
    assert!(refusal.message().contains(cause), "{refusal}");
    assert!(node.driver.calls_of(Method::Stage, &volume.id).is_empty());
}

pub async fn an_nvme_disk_that_returns_under_another_name_is_staged_for_the_next_pod() {
    returns_under_another_name(EBS, FileSystem::Xfs).await;
}

pub async fn a_virtio_disk_that_returns_under_another_name_is_staged_for_the_next_pod() {
    returns_under_another_name(CINDER, FileSystem::Ext4).await;
}

async fn returns_under_another_name(platform: Platform, file_system: FileSystem) {
    let (mut monitor, node) = (Monitor::open(), platform.node().await);
    let disk = monitor
        .plug(platform.bus, "ours", platform.serials[0])
        .await;
    let (first_name, volume) = (
        disk.path.clone(),
        platform.volume_at(&node, &disk.path, file_system),
    );
    let old = node.kubelet.start_first_pod(&volume).await;
    let container = Container::start(&old.target, Propagation::None);
    write_synced(&container.volume().join("before")).unwrap();

    monitor.unplug(disk).await;
    node.until_reported("dead_device", &volume).await;
    let other = monitor
        .plug(platform.bus, "other", platform.serials[1])
        .await;

    // The replacement comes while the old pod is still there, and then with an outdated path.
    let stale = node
        .kubelet
        .pod(&platform.volume_at(&node, &other.path, file_system));
    assert_eq!(
        node.kubelet.publish(&stale).await.unwrap_err().code(),
        Code::Unavailable
    );
    drop(container);
    node.kubelet.delete_pod(&old).await;
    let refusal = node.kubelet.publish(&stale).await.unwrap_err();
    assert!(
        refusal.message().contains("not been seen to come back"),
        "{refusal}"
    );

    let disk = monitor
        .plug(platform.bus, "ours", platform.serials[0])
        .await;
    assert_ne!(disk.path, first_name);
    if platform.driver == EBS.driver {
        let refusal = node.kubelet.publish(&stale).await.unwrap_err();
        assert!(refusal.message().contains("another volume's"), "{refusal}");
    }
    let new = node
        .kubelet
        .start_pod(&platform.volume_at(&node, &disk.path, file_system))
        .await;

    assert_eq!(
        fs::read_to_string(new.target.join("before")).unwrap(),
        SYNCED
    );
    write_synced(&new.target.join("after")).unwrap();
    assert_eq!(
        node.driver.times_formatted(&volume.id),
        1,
        "when it was new"
    );
    node.kubelet.delete_last_pod(&new).await;
    assert_eq!(node.mounts(), []);
}

/// With no serial to go by, the disk is known by its file system.
pub async fn an_unknown_platforms_disk_is_not_staged_again_while_another_has_its_name() {
    let platform = Platform {
        driver: "disk.example",
        volume: "v",
        ..CINDER
    };
    let (mut monitor, node) = (Monitor::open(), platform.node().await);
    let disk = monitor.plug(platform.bus, "ours", "none").await;
    let volume = platform.volume_at(&node, "/dev/lun0", FileSystem::Ext4);
    sh(&format!("ln -s {} /dev/lun0", disk.path));
    let old = node.kubelet.start_first_pod(&volume).await;
    write_synced(&old.target.join("before")).unwrap();
    monitor.unplug(disk).await;
    let other = monitor.plug(platform.bus, "other", "none").await;
    sh(&format!("ln -sf {} /dev/lun0", other.path));
    node.kubelet.delete_pod(&old).await;
    let new = node.kubelet.pod(&volume);

    let refusal = node.kubelet.publish(&new).await.unwrap_err();

    assert!(
        refusal.message().contains("not been seen to come back"),
        "{refusal}"
    );
    monitor.unplug(other).await;
    let disk = monitor.plug(platform.bus, "ours", "none").await;
    sh(&format!("ln -sf {} /dev/lun0", disk.path));
    node.kubelet.publish(&new).await.unwrap();
    assert_eq!(
        fs::read_to_string(new.target.join("before")).unwrap(),
        SYNCED
    );
    assert_eq!(node.driver.times_formatted("v"), 1, "when it was new");
}

pub async fn a_stage_waits_while_its_device_is_another_volume() {
    let (mut monitor, node) = (Monitor::open(), EBS.node().await);
    let other = monitor.plug(EBS.bus, "other", EBS.serials[1]).await;
    let ours = monitor.plug(EBS.bus, "ours", EBS.serials[0]).await;
    // As udev names it on Amazon Linux.
    let volume = EBS.volume_at(&node, "/dev/xvdaa", FileSystem::Ext4);
    sh(&format!("ln -s {} /dev/xvdaa", other.path));

    assert_refused(&node, &volume, EBS.serials[1]).await;

    // Alone, the driver formats the other volume.
    let alone = node.kubelet_without_sidecar();
    alone.stage(&volume).await.unwrap();
    assert_eq!(node.driver.times_formatted(&volume.id), 1);
    alone.unstage(&volume).await.unwrap();

    sh(&format!("ln -sf {} /dev/xvdaa", ours.path));
    let pod = node.kubelet.start_first_pod(&volume).await;
    write_synced(&pod.target.join("file")).unwrap();
}

pub async fn a_stage_waits_while_its_disk_cannot_be_read() {
    let mut monitor = Monitor::open();
    for platform in [EBS, CINDER, GOOGLE] {
        let node = platform.node().await;
        let disk = monitor
            .plug(platform.bus, "ours", platform.serials[0])
            .await;
        let volume = platform.volume_at(&node, &disk.path, FileSystem::Ext4);
        monitor.cut_off(&disk).await;

        assert_refused(&node, &volume, "cannot be read").await;

        // Alone, the driver takes it for a blank disk.
        node.kubelet_without_sidecar()
            .stage(&volume)
            .await
            .unwrap_err();
        assert_eq!(node.driver.times_formatted(&volume.id), 1);

        monitor.unplug(disk).await;
        let disk = monitor
            .plug(platform.bus, "ours", platform.serials[0])
            .await;
        let volume = platform.volume_at(&node, &disk.path, FileSystem::Ext4);
        let pod = node.kubelet.start_first_pod(&volume).await;
        node.kubelet.delete_last_pod(&pod).await;
        monitor.unplug(disk).await;
    }
}

pub async fn a_driver_that_finds_the_disk_itself_is_not_held_to_the_named_device() {
    let (mut monitor, node) = (Monitor::open(), CINDER.node().await);
    let other = monitor.plug(CINDER.bus, "other", CINDER.serials[1]).await;
    let ours = monitor.plug(CINDER.bus, "ours", CINDER.serials[0]).await;
    let mut volume = CINDER.volume_at(&node, &ours.path, FileSystem::Ext4);
    // Nova's guess, which the driver never reads.
    volume.publish_context = [("DevicePath".to_owned(), other.path)].into();
    volume.context = Backend::FoundDevice(ours.path.into()).volume_context();

    let pod = node.kubelet.start_first_pod(&volume).await;

    write_synced(&pod.target.join("file")).unwrap();
}

/// Debian's kernel goes on showing `rw`, where the latest ones have a flag for this.
pub async fn a_disk_that_the_kernel_remounts_read_only_is_dead() {
    sh("modprobe loop");
    let (node, disk) = (setup().start().await, Disk::create(scratch("disk")));
    let old = node
        .kubelet
        .start_first_pod(&node.kubelet.volume("v", disk.as_ext4()))
        .await;
    write_synced(&old.target.join("before")).unwrap();

    interrupt(&disk, &old);

    let new = node.kubelet.pod(&old.volume);
    let refusal = node.kubelet.publish(&new).await.unwrap_err();
    assert!(
        refusal.message().contains("read-only after errors"),
        "{refusal}"
    );
    node.kubelet.delete_pod(&old).await;
    node.kubelet.publish(&new).await.unwrap();
    assert_eq!(
        fs::read_to_string(new.target.join("before")).unwrap(),
        SYNCED
    );
    write_synced(&new.target.join("after")).unwrap();
}
