//! `kill -9` at each step of the story, then a restart, ends the same way.

use std::time::Duration;

use testbed::{
    client::DEFAULT_DEADLINE,
    driver::{Method, Unpublish},
    ec2::{Action, Detach, Fault},
    eventually,
};

use crate::{
    scene::{DRIVER_FAILS, GRACE, Scene, assert_waited},
    story::story,
};

async fn stuck() -> Scene {
    story(Detach::NeedsForce, DEFAULT_DEADLINE).await
}

/// The attacher exits when it loses its socket, so a fresh one repeats the calls.
async fn crash_and_finish(scene: &mut Scene) {
    scene.sidecar.kill();
    scene.ec2.clear_faults();
    scene.sidecar.restart().await;
    scene.client = scene.sidecar.client();

    scene
        .attacher()
        .move_volume(scene.volume, scene.old, scene.new)
        .await
        .unwrap();

    assert_eq!(scene.holders(), [scene.new]);
    scene.assert_sidecar_sent(&[scene.plain(), scene.forced()]);
    assert_waited(
        scene.time_of(scene.plain()).await,
        scene.time_of(scene.forced()).await,
        GRACE,
    );
}

#[tokio::test]
async fn before_the_plain_detach() {
    let mut scene = stuck().await;
    scene.ec2.inject(Fault::delay(Duration::from_secs(600)));
    scene.spawn_unpublish_old();
    eventually("the sidecar reads the cloud", || {
        !scene.ec2.sidecar_calls().is_empty()
    })
    .await;
    scene.assert_sidecar_changed_nothing();

    crash_and_finish(&mut scene).await;
}

#[tokio::test]
async fn after_the_plain_detach() {
    let mut scene = stuck().await;
    scene.spawn_unpublish_old();
    scene.time_of(scene.plain()).await;

    crash_and_finish(&mut scene).await;
}

#[tokio::test]
async fn after_the_force() {
    let mut scene = stuck().await;
    scene
        .ec2
        .configure(|settings| settings.detach_latency = Duration::from_secs(3));
    scene.spawn_unpublish_old();
    scene.time_of(scene.forced()).await;
    assert_eq!(scene.holders(), [scene.old]);

    crash_and_finish(&mut scene).await;
}

#[tokio::test]
async fn while_the_force_is_on_its_way_to_the_cloud() {
    let mut scene = stuck().await;
    scene.spawn_unpublish_old();
    scene.time_of(scene.plain()).await;
    scene
        .ec2
        .inject(Fault::delay(Duration::from_secs(3)).on(Action::DetachVolume));
    scene.time_of(scene.forced()).await;

    crash_and_finish(&mut scene).await;
}

#[tokio::test]
async fn after_the_confirmation() {
    let mut scene = stuck().await;
    scene
        .driver
        .on_unpublish([DRIVER_FAILS, Unpublish::Hang, DRIVER_FAILS]);
    scene.spawn_unpublish_old();
    scene.driver_receives(2, Method::Unpublish).await;

    crash_and_finish(&mut scene).await;
}

#[tokio::test]
async fn during_a_detach_that_a_publish_began() {
    let mut scene = stuck().await;
    scene.spawn_publish(scene.new);
    scene.time_of(scene.plain()).await;

    scene.sidecar.restart().await;
    scene
        .attacher()
        .attach(scene.volume, scene.new)
        .await
        .unwrap();

    assert_eq!(scene.holders(), [scene.new]);
    scene.assert_sidecar_sent(&[scene.plain(), scene.forced()]);
}
