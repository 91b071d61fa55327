//! Without proof, the driver's failure stands and the cloud is left alone.

use jiff::Timestamp;
use testbed::{
    Code,
    driver::Unpublish,
    ec2::{Action, ApiError, Detach, Fault, InstanceState, OTHER_ACCOUNT_KEY},
};

use crate::scene::{DRIVER_CODE, DRIVER_MESSAGE, Scene, assert_mentions};

#[tokio::test]
async fn a_live_holder_is_named_and_left_alone() {
    for state in [InstanceState::Running, InstanceState::Pending] {
        let scene = Scene::new().await.holder_is(state);

        let reason = scene.assert_unpublish_refused("holder_may_write").await;

        assert_mentions(&reason, scene.old);
        assert_mentions(&reason, state.name());
    }
}

#[tokio::test]
async fn a_hibernated_holder_is_left_alone() {
    let scene = Scene::new().await;
    scene.ec2.hibernate(scene.old);

    assert_mentions(
        &scene.assert_unpublish_refused("holder_may_write").await,
        "hibernat",
    );
}

#[tokio::test]
async fn a_holder_on_its_way_into_hibernation_is_left_alone() {
    let scene = Scene::new().await;
    scene.ec2.hibernate(scene.old);
    scene.ec2.edit_instance(scene.old, |instance| {
        instance.state = InstanceState::Stopping
    });

    scene.assert_unpublish_refused("holder_may_write").await;
}

#[tokio::test]
async fn a_stopped_spot_instance_that_may_have_hibernated_is_left_alone() {
    let scene = Scene::new().await;
    scene.ec2.hibernate(scene.old);
    scene.ec2.edit_instance(scene.old, |instance| {
        instance.state_reason = Some("Server.SpotInstanceShutdown")
    });

    scene.assert_unpublish_refused("holder_may_write").await;
}

#[tokio::test]
async fn a_holder_in_a_state_that_we_do_not_know_is_left_alone() {
    let scene = Scene::new()
        .await
        .holder_is(InstanceState::Other("migrating"));

    assert_mentions(
        &scene.assert_unpublish_refused("holder_unknown").await,
        "migrating",
    );
}

#[tokio::test]
async fn a_holder_that_may_be_too_new_to_be_visible_is_left_alone() {
    let scene = Scene::new().await;
    scene.make_attachment_fresh();
    scene
        .ec2
        .edit_instance(scene.old, |instance| instance.visible = false);

    scene.assert_unpublish_refused("holder_unknown").await;
}

#[tokio::test]
async fn a_new_holder_that_flickers_out_of_sight_is_left_alone() {
    let scene = Scene::new().await;
    scene.make_attachment_fresh();
    scene.ec2.edit_instance(scene.old, |instance| {
        instance.launched_at = Timestamp::now()
    });
    scene.assert_unpublish_refused("holder_may_write").await;

    scene
        .ec2
        .edit_instance(scene.old, |instance| instance.visible = false);

    scene.assert_unpublish_refused("holder_unknown").await;
}

#[tokio::test]
async fn a_root_disk_is_never_detached() {
    let mut scene = Scene::new().await.holder_is(InstanceState::Stopped);
    scene.volume = scene.ec2.root_volume(scene.old);

    scene.assert_unpublish_refused("root_disk").await;
}

#[tokio::test]
async fn the_root_disk_of_a_vanished_instance_is_never_detached() {
    let mut scene = Scene::new().await;
    scene.volume = scene.ec2.root_volume(scene.old);
    scene.ec2.vanish(scene.old);

    scene.assert_unpublish_refused("root_disk").await;
}

#[tokio::test]
async fn an_empty_node_id_detaches_nothing_even_from_a_dead_holder() {
    let scene = Scene::new().await.terminated();

    let answer = scene.client.unpublish(scene.volume, "").await;

    assert_mentions(
        &scene.assert_refused(answer, "holder_unnamed").await,
        scene.old,
    );
}

#[tokio::test]
async fn an_empty_node_id_is_not_ok_while_a_managed_resource_holds_the_volume() {
    let scene = Scene::new().await;
    scene
        .ec2
        .edit_volume(scene.volume, |volume| volume.attachments[0].instance = None);

    let answer = scene.client.unpublish(scene.volume, "").await;

    scene.assert_refused(answer, "holder_unnamed").await;
}

#[tokio::test]
async fn finding_nothing_in_the_wrong_region_is_not_ok() {
    let scene = Scene::with(|program, _| program.env("AWS_REGION", "eu-west-1")).await;
    scene
        .client
        .publish(scene.ec2.create_volume(), scene.new)
        .await
        .unwrap();

    assert_mentions(
        &scene.assert_unpublish_refused("scope_unproven").await,
        "region",
    );
}

#[tokio::test]
async fn finding_nothing_in_the_wrong_account_is_not_ok() {
    let scene = Scene::with(|program, _| program.env("AWS_ACCESS_KEY_ID", OTHER_ACCOUNT_KEY)).await;

    assert_mentions(
        &scene.assert_unpublish_refused("scope_unproven").await,
        "account",
    );
}

#[tokio::test]
async fn a_read_that_fails_is_no_evidence() {
    for action in [Action::DescribeInstances, Action::DescribeVolumes] {
        let scene = Scene::new().await.terminated();
        scene
            .ec2
            .inject(Fault::error(ApiError::internal()).on(action));

        scene.assert_unpublish_refused("cloud_unreadable").await;
    }
}

#[tokio::test]
async fn a_detach_that_hangs_on_a_live_machine_is_the_drivers_business() {
    let scene = Scene::new().await.detach(Detach::BusyUntilForced);
    scene.driver.on_unpublish([Unpublish::Detach]);
    let attacher = scene.attacher().giving_up_after(2);

    let status = attacher.detach(scene.volume, scene.old).await.unwrap_err();

    assert_eq!(status.code(), Code::DeadlineExceeded, "{status:?}");
    scene.decision("refuse", "holder_may_write").await;
    scene.assert_sidecar_changed_nothing();
}

#[tokio::test]
async fn foreign_ids_pass_through_untouched() {
    let scene = Scene::new().await.terminated();
    let (volume, old) = (scene.volume.to_string(), scene.old.to_string());
    let pairs = [
        ("local-ebs://dev/xvdba", old.as_str()),
        ("vol-123", &old),
        ("", &old),
        (&volume, &format!("hyperpod-abc123-{old}")),
        (&volume, "ip-10-0-0-1.ec2.internal"),
    ];

    for (volume, node) in pairs {
        let status = scene.client.unpublish(volume, node).await.unwrap_err();
        assert_eq!(
            (status.code(), status.message()),
            (DRIVER_CODE, DRIVER_MESSAGE),
            "{volume} {node}"
        );
    }

    assert_eq!(scene.ec2.sidecar_calls().len(), 0);
}
