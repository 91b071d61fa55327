//! A Publish takes a volume from another holder only if that holder cannot write.

use testbed::{
    Code,
    client::EBS_DEADLINE,
    csi::{ControllerPublishVolumeRequest, Mode},
    driver::{Method, Publish},
    ec2::{Detach, InstanceState},
};

use crate::scene::{
    DRIVER_CODE, DRIVER_MESSAGE, GRACE, SHORT_DEADLINE, Scene, assert_mentions, assert_waited,
    split,
};

fn request(scene: &Scene) -> ControllerPublishVolumeRequest {
    ControllerPublishVolumeRequest::new(scene.volume, scene.new)
}

async fn assert_taken_in_one_call(scene: &Scene, request: ControllerPublishVolumeRequest) {
    let response = scene.client.send_publish(request).await.unwrap();

    assert_eq!(scene.holders(), [scene.new]);
    let attachment = scene.ec2.attachment(scene.volume, scene.new).unwrap();
    assert_eq!(response.publish_context["devicePath"], attachment.device);
    scene.assert_sidecar_sent(&[scene.plain()]);
}

/// Returns our part of the message.
async fn assert_refused(
    scene: &Scene,
    request: ControllerPublishVolumeRequest,
    reason: &str,
) -> String {
    scene
        .driver
        .on_publish([Publish::Fail(DRIVER_CODE, DRIVER_MESSAGE)]);
    let answer = scene.client.send_publish(request).await.map(drop);
    scene.assert_refused(answer, reason).await
}

#[tokio::test]
async fn the_volume_is_taken_from_a_terminated_or_stopped_holder() {
    for state in [InstanceState::Terminated, InstanceState::Stopped] {
        let scene = Scene::new().await.holder_is(state);
        assert_taken_in_one_call(&scene, request(&scene)).await;
    }
}

#[tokio::test]
async fn the_volume_is_taken_from_a_vanished_holder() {
    let scene = Scene::new().await;
    scene.ec2.vanish(scene.old);
    assert_taken_in_one_call(&scene, request(&scene)).await;
}

#[tokio::test]
async fn failed_precondition_is_cured_like_internal() {
    let scene = Scene::new().await.terminated();
    scene.driver.on_publish([Publish::Attach {
        when_in_use: Code::FailedPrecondition,
    }]);
    assert_taken_in_one_call(&scene, request(&scene)).await;
}

#[tokio::test]
async fn every_single_node_access_mode_is_cured() {
    for mode in [
        Mode::SingleNodeReaderOnly,
        Mode::SingleNodeSingleWriter,
        Mode::SingleNodeMultiWriter,
    ] {
        let scene = Scene::new().await.terminated();
        assert_taken_in_one_call(&scene, request(&scene).with_mode(Some(mode))).await;
    }
}

#[tokio::test]
async fn the_driver_gets_the_original_publish_again() {
    let scene = Scene::new().await.terminated();
    let mut request = request(&scene);
    request
        .secrets
        .insert("password".into(), "needed again".into());
    request
        .volume_context
        .insert("partition".into(), "1".into());

    assert_taken_in_one_call(&scene, request).await;

    let [first, second] = &scene.driver.calls_of(Method::Publish)[..] else {
        panic!("expected two calls");
    };
    assert_eq!(second.request, first.request);
}

#[tokio::test]
async fn a_stuck_holder_is_forced_within_one_long_call() {
    let scene = Scene::new()
        .await
        .terminated()
        .detach(Detach::NeedsForce)
        .deadline(EBS_DEADLINE);

    scene.publish_new().await.unwrap();

    assert_eq!(scene.holders(), [scene.new]);
    scene.assert_sidecar_sent(&[scene.plain(), scene.forced()]);
    assert_waited(
        scene.time_of(scene.plain()).await,
        scene.time_of(scene.forced()).await,
        GRACE,
    );
}

#[tokio::test]
async fn a_call_too_short_for_the_force_names_the_holder_and_a_retry_succeeds() {
    let scene = Scene::new()
        .await
        .terminated()
        .detach(Detach::NeedsForce)
        .deadline(SHORT_DEADLINE);

    let status = scene.publish_new().await.unwrap_err();

    assert_eq!(status.code(), Code::Internal, "{status:?}");
    let (drivers, ours) = split(&status);
    assert_mentions(drivers, "VolumeInUse");
    assert_mentions(ours, scene.old);
    scene
        .attacher()
        .attach(scene.volume, scene.new)
        .await
        .unwrap();
    scene.assert_sidecar_sent(&[scene.plain(), scene.forced()]);
}

#[tokio::test]
async fn success_is_never_invented_when_the_second_publish_fails() {
    let scene = Scene::new().await.terminated();
    scene.driver.on_publish([
        Publish::Attach {
            when_in_use: Code::Internal,
        },
        Publish::Fail(Code::ResourceExhausted, "no free slot"),
    ]);

    let status = scene.publish_new().await.unwrap_err();

    assert_eq!(status.code(), Code::ResourceExhausted, "{status:?}");
    assert_mentions(status.message(), "no free slot");
    scene.assert_sidecar_sent(&[scene.plain()]);
}

#[tokio::test]
async fn a_failure_with_no_other_holder_is_the_drivers_own() {
    let scene = Scene::new().await.terminated();
    scene
        .driver
        .on_publish([Publish::Fail(DRIVER_CODE, DRIVER_MESSAGE)]);

    // One volume is free; the other is held by the very node that asks.
    for (volume, node) in [
        (scene.ec2.create_volume(), scene.new),
        (scene.volume, scene.old),
    ] {
        let status = scene.client.publish(volume, node).await.unwrap_err();
        assert_eq!(
            (status.code(), status.message()),
            (DRIVER_CODE, DRIVER_MESSAGE)
        );
    }

    assert_eq!(scene.driver.calls().len(), 2);
    scene.assert_sidecar_changed_nothing();
}

#[tokio::test]
async fn a_live_or_dying_holder_is_named_and_left_alone() {
    for state in [
        InstanceState::Running,
        InstanceState::Stopping,
        InstanceState::ShuttingDown,
    ] {
        let scene = Scene::new().await.holder_is(state);

        let reason = assert_refused(&scene, request(&scene), "holder_may_write").await;

        assert_mentions(&reason, scene.old);
        assert_mentions(&reason, state.name());
    }
}

#[tokio::test]
async fn a_hibernated_holder_is_left_alone() {
    let scene = Scene::new().await;
    scene.ec2.hibernate(scene.old);

    assert_mentions(
        &assert_refused(&scene, request(&scene), "holder_may_write").await,
        scene.old,
    );
}

#[tokio::test]
async fn a_multi_node_or_missing_access_mode_takes_nothing() {
    for mode in [
        Some(Mode::MultiNodeReaderOnly),
        Some(Mode::MultiNodeSingleWriter),
        Some(Mode::MultiNodeMultiWriter),
        Some(Mode::Unknown),
        None,
    ] {
        let scene = Scene::new().await.terminated();

        let reason = assert_refused(&scene, request(&scene).with_mode(mode), "shared_volume").await;

        assert_mentions(&reason, scene.old);
    }
}

#[tokio::test]
async fn a_multi_attach_volume_is_not_taken() {
    let scene = Scene::new().await.terminated();
    scene
        .ec2
        .edit_volume(scene.volume, |volume| volume.multi_attach = true);

    assert_refused(&scene, request(&scene), "shared_volume").await;
}

#[tokio::test]
async fn a_root_disk_is_not_taken() {
    let mut scene = Scene::new().await.holder_is(InstanceState::Stopped);
    scene.volume = scene.ec2.root_volume(scene.old);

    assert_mentions(
        &assert_refused(&scene, request(&scene), "root_disk").await,
        scene.old,
    );
}

#[tokio::test]
async fn a_volume_held_by_a_managed_resource_is_not_taken() {
    let scene = Scene::new().await;
    scene
        .ec2
        .edit_volume(scene.volume, |volume| volume.attachments[0].instance = None);

    assert_refused(&scene, request(&scene), "managed_holder").await;
}

#[tokio::test]
async fn a_publish_to_a_foreign_node_passes_through_untouched() {
    let scene = Scene::new().await.terminated();
    scene
        .driver
        .on_publish([Publish::Fail(DRIVER_CODE, DRIVER_MESSAGE)]);

    let status = scene
        .client
        .publish(scene.volume, format!("hyperpod-abc123-{}", scene.new))
        .await
        .unwrap_err();

    assert_eq!(
        (status.code(), status.message()),
        (DRIVER_CODE, DRIVER_MESSAGE)
    );
    assert_eq!(scene.ec2.sidecar_calls().len(), 0);
}
