//! The stories that are particular to OpenStack.

use testbed::{
    Code,
    clouds::openstack::{OpenStack, Shelving},
    cluster::Mode,
    driver::Unpublish,
    ec2::{AttachmentState, Detach, InstanceState, StatusCheck},
};

use crate::{
    runner::once,
    scene::{SHORTEST_GRACE, Scene, assert_mentions, cluster_in},
};

#[test]
fn a_server_that_rebooted_in_mid_detach_is_detached_once_nova_allows_it() {
    once(async {
        let (cluster, front) = cluster_in::<OpenStack>().await;
        let scene = Scene::in_cluster(cluster, Mode::Sidecar, &[]).await;
        scene.ec2.set_detach(scene.db.volume, Detach::NeverFinishes);
        scene.drain(&scene.db, &scene.old).await;
        scene.time_of(scene.plain()).await;
        let gives_up = Unpublish::Fail(Code::Internal, "failed to detach");
        scene.driver.on_unpublish([gives_up]);
        scene.assert_held_back("holder_may_write").await;
        assert_eq!(front.exchanges("DELETE").len(), 0);

        scene.ec2.reboot(scene.old.instance);

        let refused = scene.decision("detach_refused").await;
        assert_mentions(&refused.detail, "only a volume that is in-use");
        assert_eq!(scene.ec2.holders(scene.db.volume), [scene.old.instance]);

        // Nova gives up on the first detach, and rolls the volume back.
        scene.ec2.edit_volume(scene.db.volume, |volume| {
            volume.attachments[0].state = AttachmentState::Attached;
            volume.detach = Detach::Works;
        });

        scene.runs_on(&scene.db, &scene.new).await;
        assert_eq!(scene.ec2.sidecar_mutations(), [scene.plain()]);
        assert_eq!(front.statuses("/os-volume_attachments/").pop(), Some(202));
        assert_eq!(front.exchanges("/action").len(), 0);
    });
}

#[test]
fn a_dying_server_keeps_its_pod_and_its_volume_until_it_is_off() {
    once(async {
        let (cluster, front) = cluster_in::<OpenStack>().await;
        let scene = Scene::in_cluster(cluster, Mode::Sidecar, &SHORTEST_GRACE).await;

        scene.old_becomes(InstanceState::Stopping);

        let refused = scene.decision("detach_refused").await;
        assert_mentions(&refused.detail, "Nova refuses until the server's task ends");
        assert!(front.statuses("DELETE").iter().all(|it| *it == 409));
        scene.assert_untouched();

        scene.stop_old();
        scene.assert_fails_over().await;
    });
}

#[test]
fn a_shelved_server_is_released_only_once_its_volume_would_survive_the_detach() {
    once(async {
        let (cluster, front) = cluster_in::<OpenStack>().await;
        let scene = Scene::in_cluster(cluster, Mode::Sidecar, &[]).await;
        // Cinder's driver asks with a microversion in which Nova refuses a shelved server.
        (scene.driver).on_unpublish([Unpublish::Fail(Code::Internal, "can not detach volume")]);
        let delete_on_termination = |flag| {
            (scene.ec2).edit_volume(scene.db.volume, |it| {
                it.attachments[0].delete_on_termination = flag
            });
        };
        delete_on_termination(true);

        front.shelve(scene.old.instance, Shelving::Offloaded);

        scene.assert_held_back("detach_deletes").await;
        assert_eq!(front.exchanges("DELETE").len(), 0);

        delete_on_termination(false);
        scene.assert_fails_over().await;
    });
}

#[test]
fn a_server_whose_host_is_down_gets_no_stop_which_would_land_when_the_host_is_back() {
    once(async {
        let (cluster, front) = cluster_in::<OpenStack>().await;
        let scene = Scene::in_cluster(cluster, Mode::Standalone, &["--fence"]).await;

        scene.hang_old(StatusCheck::System);
        scene
            .event_saying("needs the right os_compute_api:servers:show:host_status")
            .await;
        front.show_host_status();

        let message = scene.event_saying("its host has stopped reporting").await;
        assert_mentions(&message, "run: openstack server evacuate ");
        scene.assert_held_back("fence_host_down").await;
    });
}
