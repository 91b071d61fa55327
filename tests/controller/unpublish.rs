//! A failed or hanging Unpublish becomes OK once the cloud bears that out.

use std::time::{Duration, Instant};

use testbed::{
    Code,
    client::EBS_DEADLINE,
    driver::{Method, Unpublish},
    ec2::{Action, AttachmentState, InstanceState},
};

use crate::scene::{GRACE, Scene, assert_waited};

async fn assert_ok_without_a_detach(scene: &Scene) {
    scene.unpublish_old().await.unwrap();
    scene.assert_sidecar_changed_nothing();
}

#[tokio::test]
async fn a_terminated_holder_is_detached() {
    Scene::new()
        .await
        .terminated()
        .assert_unpublish_cured()
        .await;
}

#[tokio::test]
async fn a_stopped_holder_is_detached() {
    let scene = Scene::new().await.holder_is(InstanceState::Stopped);
    scene.assert_unpublish_cured().await;
}

#[tokio::test]
async fn a_vanished_holder_of_an_old_attachment_is_detached() {
    let scene = Scene::new().await;
    scene.ec2.vanish(scene.old);
    scene.assert_unpublish_cured().await;
}

#[tokio::test]
async fn a_vanished_holder_of_a_fresh_attachment_is_detached_if_it_was_seen_to_be_old() {
    let scene = Scene::new().await;
    scene.make_attachment_fresh();
    scene.assert_unpublish_refused("holder_may_write").await;

    scene.ec2.vanish(scene.old);

    scene.assert_unpublish_cured().await;
}

#[tokio::test]
async fn the_cure_does_not_depend_on_the_drivers_code() {
    for code in [Code::Internal, Code::FailedPrecondition, Code::Unknown] {
        let scene = Scene::new().await.terminated();
        scene.driver.on_unpublish([Unpublish::Fail(code, "no")]);
        scene.assert_unpublish_cured().await;
    }
}

#[tokio::test]
async fn eight_digit_ids_are_cured_too() {
    let mut scene = Scene::new().await;
    scene.old = scene.ec2.launch_as("i-0123abcd".parse().unwrap());
    scene.volume = scene.ec2.create_volume_as("vol-0123abcd".parse().unwrap());
    scene.ec2.attach(scene.volume, scene.old);
    scene.terminated().assert_unpublish_cured().await;
}

#[tokio::test]
async fn only_the_dead_holder_of_a_multi_attach_volume_is_detached() {
    let scene = Scene::new().await.terminated();
    scene
        .ec2
        .edit_volume(scene.volume, |volume| volume.multi_attach = true);
    scene.ec2.attach(scene.volume, scene.new);

    scene.unpublish_old().await.unwrap();

    assert_eq!(scene.holders(), [scene.new]);
    scene.assert_sidecar_sent(&[scene.plain()]);
}

#[tokio::test]
async fn a_volume_released_by_termination_is_ok() {
    let scene = Scene::new().await;
    scene.ec2.terminate(scene.old);
    assert_ok_without_a_detach(&scene).await;
}

#[tokio::test]
async fn a_volume_that_has_moved_is_ok_and_stays_where_it_is() {
    let scene = Scene::new().await;
    scene.ec2.release(scene.volume);
    scene.ec2.attach(scene.volume, scene.new);

    assert_ok_without_a_detach(&scene).await;
    assert_eq!(scene.holders(), [scene.new]);
}

#[tokio::test]
async fn an_attachment_still_listed_as_detached_is_ok() {
    let scene = Scene::new().await;
    scene.ec2.edit_volume(scene.volume, |volume| {
        volume.attachments[0].state = AttachmentState::Detached
    });
    assert_ok_without_a_detach(&scene).await;
}

#[tokio::test]
async fn a_deleted_volume_is_ok_when_its_instance_is_visible() {
    let scene = Scene::new().await;
    scene.ec2.delete_volume(scene.volume);

    assert_ok_without_a_detach(&scene).await;
    scene.decision("done", "volume_deleted").await;
}

#[tokio::test]
async fn a_deleted_volume_of_a_vanished_instance_is_ok_once_an_earlier_publish_proves_the_account()
{
    let scene = Scene::new().await;
    scene.ec2.delete_volume(scene.volume);
    scene.ec2.vanish(scene.old);
    scene.assert_unpublish_refused("scope_unproven").await;

    let witness = scene.ec2.create_volume();
    scene.client.publish(witness, scene.new).await.unwrap();

    assert_ok_without_a_detach(&scene).await;
}

#[tokio::test]
async fn an_empty_node_id_is_ok_when_the_volume_is_attached_nowhere() {
    let scene = Scene::new().await;
    scene.ec2.release(scene.volume);

    scene.client.unpublish(scene.volume, "").await.unwrap();

    scene.assert_sidecar_changed_nothing();
}

#[tokio::test]
async fn ok_rests_on_two_reads_a_second_apart() {
    let scene = Scene::new().await;
    scene.ec2.terminate(scene.old);

    scene.unpublish_old().await.unwrap();

    let mut reads = scene.ec2.sidecar_calls();
    reads.retain(|call| call.is(Action::DescribeVolumes) && call.params.names(scene.volume));
    assert!(reads.len() >= 2, "{reads:?}");
    assert_waited(
        reads[0].at,
        reads[reads.len() - 1].at,
        Duration::from_secs(1),
    );
}

#[tokio::test]
async fn a_hanging_driver_gets_ten_seconds_before_the_cloud_is_asked() {
    let scene = Scene::new().await.terminated().deadline(EBS_DEADLINE);
    scene.driver.on_unpublish([Unpublish::Hang]);
    let asked = Instant::now();

    scene
        .attacher()
        .giving_up_after(1)
        .detach(scene.volume, scene.old)
        .await
        .unwrap();

    assert_waited(asked, scene.ec2.sidecar_calls()[0].at, GRACE);
    scene.assert_sidecar_sent(&[scene.plain()]);
}

#[tokio::test]
async fn a_driver_that_is_merely_slow_on_a_live_machine_has_the_last_word() {
    let scene = Scene::new().await.deadline(EBS_DEADLINE);
    scene.driver.on_unpublish([Unpublish::Detach]);
    scene
        .ec2
        .configure(|settings| settings.detach_latency = GRACE + Duration::from_secs(5));

    scene.unpublish_old().await.unwrap();

    assert_eq!(scene.holders(), []);
    scene.decision("refuse", "holder_may_write").await;
    scene.assert_sidecar_changed_nothing();
}

#[tokio::test]
async fn calls_that_succeed_cost_no_cloud_call() {
    let scene = Scene::new().await;
    scene.driver.on_unpublish([Unpublish::Detach]);
    scene.ec2.configure(|settings| {
        settings.detach_latency = Duration::from_secs(2);
        settings.attach_latency = Duration::from_secs(2);
    });

    scene.unpublish_old().await.unwrap();
    scene.publish_new().await.unwrap();
    // Long enough for a timer left over from either call to fire.
    tokio::time::sleep(GRACE).await;

    assert_eq!(scene.holders(), [scene.new]);
    assert_eq!(scene.driver.calls_of(Method::Unpublish).len(), 1);
    assert_eq!(scene.ec2.sidecar_calls().len(), 0);
}
