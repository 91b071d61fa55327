//! What a read costs. The tests of the binary cannot choose the size of a batch.

use std::fs;

use tempfile::TempDir;
use testbed::clouds::{Front, openstack};
use testbed::ec2::{self, Ec2};

use super::*;
use crate::safety::Lookup;

struct Project {
    model: Ec2,
    front: openstack::OpenStack,
    cloud: OpenStack,
    _files: TempDir,
}

impl Project {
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
    let project = Project::with_pages_of(70).await;
    let servers = [(); 100].map(|()| project.model.launch());
    let volumes = servers.map(|server| {
        let volume = project.model.volume_on(server);
        project.model.edit_volume(volume, |it| {
            it.attachments[0].state = ec2::AttachmentState::Attaching;
        });
        project.volume(volume)
    });
    let servers = servers.map(|it| project.server(it));

    let disks = project.cloud.volumes(&volumes).await.unwrap();
    let machines = project.cloud.instances(&servers).await.unwrap();

    for (volume, server) in volumes.iter().zip(&servers) {
        let (disk, machine) = (disks.of(volume), machines.of(server));
        assert!(disk.found().unwrap().attachment_to(server).is_some());
        assert!(machine.found().unwrap().volumes.contains(volume));
    }
    let requests =
        ["/attachments", "/volumes", "/servers"].map(|it| project.front.exchanges(it).len());
    assert_eq!(requests, [4, 3, 2]);
}

#[tokio::test]
async fn what_a_list_leaves_out_is_not_found_only_once_it_is_asked_for() {
    let project = Project::with_pages_of(1000).await;
    let missing = [(); 100].map(|()| project.server(ec2::InstanceId::random()));

    let answers = project.cloud.instances(&missing).await.unwrap();

    for id in &missing {
        let was_asked_for = project.front.statuses(id.as_str()) == [404];
        assert_eq!(answers.of(id) == Lookup::NotFound, was_asked_for);
    }
    assert_eq!(project.front.exchanges("/servers").len(), 1 + 16);
}

#[tokio::test]
async fn a_list_without_end_is_a_failure() {
    let project = Project::with_pages_of(2).await;
    let servers = [(); 101].map(|()| project.server(project.model.launch()));

    let fault = project.cloud.instances(&servers).await.unwrap_err();

    assert_eq!(fault.detail, "the list is longer than 50 pages");
}
