//! A node is deleted while its pod is stopping, and the cloud removes the machine.

use std::time::Duration;

use testbed::{
    Code,
    client::{Attacher, CsiClient, DEFAULT_DEADLINE, EBS_DEADLINE},
    driver::Unpublish,
    ec2::Detach,
};

use crate::scene::Scene;

pub async fn story(detach: Detach, deadline: Duration) -> Scene {
    let scene = Scene::new().await.detach(detach).deadline(deadline);
    scene
        .driver
        .on_unpublish([Unpublish::FailWhenGone(Code::NotFound)]);
    scene.ec2.vanish(scene.old);
    scene
}

async fn assert_volume_moves(scene: &Scene) {
    scene
        .attacher()
        .move_volume(scene.volume, scene.old, scene.new)
        .await
        .unwrap();
    assert_eq!(scene.holders(), [scene.new]);
}

#[tokio::test]
async fn without_the_sidecar_both_calls_keep_failing() {
    let scene = story(Detach::Works, DEFAULT_DEADLINE).await;
    let attacher = Attacher::new(CsiClient::new(scene.driver.socket())).giving_up_after(2);

    let detach = attacher.detach(scene.volume, scene.old).await.unwrap_err();
    let attach = attacher.attach(scene.volume, scene.new).await.unwrap_err();

    assert_eq!(
        (detach.code(), attach.code()),
        (Code::NotFound, Code::Internal)
    );
    assert_eq!(scene.holders(), [scene.old]);
}

#[tokio::test]
async fn a_plain_detach_moves_the_volume_with_a_15_second_deadline() {
    let scene = story(Detach::Works, DEFAULT_DEADLINE).await;
    assert_volume_moves(&scene).await;
    scene.assert_sidecar_sent(&[scene.plain()]);
}

#[tokio::test]
async fn a_plain_detach_moves_the_volume_with_a_6_minute_deadline() {
    let scene = story(Detach::Works, EBS_DEADLINE).await;
    assert_volume_moves(&scene).await;
    scene.assert_sidecar_sent(&[scene.plain()]);
}

#[tokio::test]
async fn a_forced_detach_moves_the_volume_with_a_15_second_deadline() {
    let scene = story(Detach::NeedsForce, DEFAULT_DEADLINE).await;
    assert_volume_moves(&scene).await;
    scene.assert_sidecar_sent(&[scene.plain(), scene.forced()]);
}

#[tokio::test]
async fn a_forced_detach_moves_the_volume_with_a_6_minute_deadline() {
    let scene = story(Detach::NeedsForce, EBS_DEADLINE).await;
    assert_volume_moves(&scene).await;
    scene.assert_sidecar_sent(&[scene.plain(), scene.forced()]);
}
