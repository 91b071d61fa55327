//! What a read costs. The tests of the binary cannot choose the size of a batch.

use std::fs;

use tempfile::TempDir;
use testbed::clouds::{Front, openstack};
use testbed::ec2::{self, Ec2};

use super::*;
use crate::safety::Lookup;

struct NodeInfo {
    model: Ec2,
    front: openstack::OpenStack,
    cloud: OpenStack,
    _files: TempDir,
}

impl NodeInfo {
    async fn with_pages_of(size: usize) -> Self {
        let model = Ec2::start().await;
        model.configure(|it| it.page_size = Some(size));
        let front = openstack::OpenStack::start(&model).await;
        let files = TempDir::new().unwrap();
        let path = files.path().join("cloud.conf");
        fs::write(&path, format!("[Global]\n{}", front.settings())).unwrap();
        let settings = Settings {
            config: vec![path],
            ..Settings::default()
        };
        Self {
            model,
            front,
            cloud: OpenStack::new(&Runtime::system(), &settings),
            _files: files,
        }
    }

    fn volume(&self, id: ec2::VolumeId) -> VolumeId {
        VolumeId::new(&self.front.handle(id))
    }

    fn server(&self, id: ec2::InstanceId) -> InstanceId {
        InstanceId::new(&self.front.node_id(id))
    }
}

#[tokio::test]
async fn a_sweep_takes_a_few_pages_and_misses_no_reservation() {
    let node_info = NodeInfo::with_pages_of(70).await;
    let servers = [(); 100].map(|()| node_info.model.launch());
    let volumes = servers.map(|server| {
        let volume = node_info.model.volume_on(server);
        node_info.model.edit_volume(volume, |it| {
            it.attachments[0].state = ec2::AttachmentState::Attaching;
        });
        node_info.volume(volume)
    });
    let servers = servers.map(|it| node_info.server(it));

    let disks = node_info.cloud.volumes(&volumes).await.unwrap();
    let machines = node_info.cloud.instances(&servers).await.unwrap();

    for (volume, server) in volumes.iter().zip(&servers) {
        let (disk, machine) = (disks.of(volume), machines.of(server));
        assert!(disk.found().unwrap().attachment_to(server).is_some());
        assert!(machine.found().unwrap().volumes.contains(volume));
    }
    let requests =
        ["/attachments", "/volumes", "/servers"].map(|it| node_info.front.exchanges(it).len());
    assert_eq!(requests, [4, 3, 2]);
}

#[tokio::test]
async fn what_a_list_leaves_out_is_not_found_only_once_it_is_asked_for() {
    let node_info = NodeInfo::with_pages_of(1000).await;
    let missing = [(); 100].map(|()| node_info.server(ec2::InstanceId::random()));

    let answers = node_info.cloud.instances(&missing).await.unwrap();

    for id in &missing {
        let was_asked_for = node_info.front.statuses(id.as_str()) == [404];
        assert_eq!(answers.of(id) == Lookup::NotFound, was_asked_for);
    }
    assert_eq!(node_info.front.exchanges("/servers").len(), 1 + 16);
}

#[tokio::test]
async fn a_list_without_end_is_a_failure() {
    let node_info = NodeInfo::with_pages_of(2).await;
    let servers = [(); 101].map(|()| node_info.server(node_info.model.launch()));

    let fault = node_info.cloud.instances(&servers).await.unwrap_err();

    assert_eq!(fault.detail, "the list is longer than 50 pages");
}
