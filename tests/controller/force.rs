//! Plain detach first, force last, then confirmation and a second Unpublish.

use std::time::{Duration, Instant};

use testbed::{
    Code,
    client::EBS_DEADLINE,
    csi::ControllerUnpublishVolumeRequest,
    driver::{Call, Locking, Method, Outcome, Unpublish},
    ec2::{Action, ApiError, Detach, Fault, InstanceState},
    eventually,
};
use tokio::time::{sleep, sleep_until};

use crate::scene::{DRIVER_FAILS, GRACE, SHORT_DEADLINE, Scene, assert_waited, explanation};

async fn assert_forced_after_the_grace(scene: &Scene) {
    scene
        .attacher()
        .detach(scene.volume, scene.old)
        .await
        .unwrap();

    assert_eq!(scene.holders(), []);
    assert_waited(
        scene.time_of(scene.plain()).await,
        scene.time_of(scene.forced()).await,
        GRACE,
    );
}

#[tokio::test]
async fn a_stuck_detach_from_a_terminated_machine_is_forced_after_ten_seconds() {
    let scene = Scene::new().await.terminated().detach(Detach::NeedsForce);
    assert_forced_after_the_grace(&scene).await;
    scene.assert_sidecar_sent(&[scene.plain(), scene.forced()]);
}

#[tokio::test]
async fn a_busy_volume_on_a_stopped_machine_is_forced_after_ten_seconds() {
    let scene = Scene::new()
        .await
        .holder_is(InstanceState::Stopped)
        .detach(Detach::BusyUntilForced);
    assert_forced_after_the_grace(&scene).await;
    scene.assert_sidecar_sent(&[scene.plain(), scene.forced()]);
}

#[tokio::test]
async fn the_drivers_own_stuck_detach_counts_as_the_plain_one() {
    let scene = Scene::new()
        .await
        .holder_is(InstanceState::Stopped)
        .detach(Detach::NeedsForce);
    scene.driver.on_unpublish([Unpublish::Detach]);

    assert_forced_after_the_grace(&scene).await;

    scene.assert_sidecar_sent(&[scene.forced()]);
}

#[tokio::test]
async fn a_slow_plain_detach_that_finishes_in_time_is_not_forced() {
    let scene = Scene::new().await.terminated();
    scene
        .ec2
        .configure(|settings| settings.detach_latency = GRACE / 2);
    scene.assert_unpublish_cured().await;
}

#[tokio::test]
async fn a_dying_machine_is_forced_only_after_force_after() {
    let scene = Scene::with_flags(&["--force-after", "15s"]).await;
    let scene = scene
        .holder_is(InstanceState::Stopping)
        .detach(Detach::NeedsForce)
        .deadline(EBS_DEADLINE);
    let asked = Instant::now();

    scene
        .attacher()
        .detach(scene.volume, scene.old)
        .await
        .unwrap();

    scene.assert_sidecar_sent(&[scene.plain(), scene.forced()]);
    assert_waited(
        asked,
        scene.time_of(scene.forced()).await,
        Duration::from_secs(15),
    );
}

#[tokio::test]
async fn a_dying_machine_is_forced_sooner_once_it_is_dead() {
    let scene = Scene::new()
        .await
        .holder_is(InstanceState::ShuttingDown)
        .detach(Detach::NeedsForce);
    explanation(scene.unpublish_old().await);
    scene.assert_sidecar_sent(&[scene.plain()]);

    let scene = scene.terminated();

    assert_forced_after_the_grace(&scene).await;
    scene.assert_sidecar_sent(&[scene.plain(), scene.forced()]);
}

#[tokio::test]
async fn a_machine_that_starts_again_before_the_force_is_spared() {
    let scene = Scene::new()
        .await
        .holder_is(InstanceState::Stopped)
        .detach(Detach::NeedsForce);
    let call = scene.spawn_unpublish_old();
    let plain_sent = scene.time_of(scene.plain()).await;

    // Late in the grace period, so that only a fresh read can notice.
    sleep_until((plain_sent + GRACE - Duration::from_secs(2)).into()).await;
    scene.ec2.power_on(scene.old);

    explanation(call.await.unwrap());
    scene.decision("refuse", "holder_may_write").await;
    sleep(Duration::from_secs(4)).await;
    scene.assert_sidecar_sent(&[scene.plain()]);
}

#[tokio::test]
async fn nothing_is_forced_while_the_machine_cannot_be_read() {
    let scene = Scene::new()
        .await
        .holder_is(InstanceState::Stopped)
        .detach(Detach::NeedsForce);
    let call = scene.spawn_unpublish_old();
    scene.time_of(scene.plain()).await;
    scene
        .ec2
        .inject(Fault::error(ApiError::internal()).on(Action::DescribeInstances));

    explanation(call.await.unwrap());
    scene.assert_sidecar_sent(&[scene.plain()]);

    scene.ec2.clear_faults();
    assert_forced_after_the_grace(&scene).await;
}

#[tokio::test]
async fn a_force_that_does_not_work_is_not_ok() {
    let scene = Scene::new()
        .await
        .terminated()
        .detach(Detach::NeverFinishes);

    explanation(scene.unpublish_old().await);
    scene.decision("wait", "force_pending").await;

    assert_eq!(scene.holders(), [scene.old]);
    scene.assert_sidecar_sent(&[scene.plain(), scene.forced()]);
}

#[tokio::test]
async fn the_work_outlives_the_call_that_began_it() {
    let scene = Scene::new()
        .await
        .terminated()
        .detach(Detach::NeedsForce)
        .deadline(SHORT_DEADLINE);

    explanation(scene.unpublish_old().await);

    eventually("the volume is free", || scene.holders().is_empty()).await;
    scene.driver_receives(2, Method::Unpublish).await;
    scene.assert_sidecar_sent(&[scene.plain(), scene.forced()]);
}

#[tokio::test]
async fn the_work_outlives_a_caller_that_hangs_up() {
    let scene = Scene::new().await.terminated().detach(Detach::NeedsForce);
    let call = scene.spawn_unpublish_old();
    scene.time_of(scene.plain()).await;

    call.abort();

    eventually("the volume is free", || scene.holders().is_empty()).await;
    scene.assert_sidecar_sent(&[scene.plain(), scene.forced()]);
}

#[tokio::test]
async fn retries_and_duplicates_join_one_operation() {
    let scene = Scene::new()
        .await
        .terminated()
        .detach(Detach::NeedsForce)
        .deadline(Duration::from_secs(3));
    let attacher = scene.attacher();
    let detach = || attacher.detach(scene.volume, scene.old);

    tokio::try_join!(detach(), detach(), detach()).unwrap();

    assert!(
        attacher.attempts().len() > 3,
        "every first call should have run out of time"
    );
    scene.assert_sidecar_sent(&[scene.plain(), scene.forced()]);
}

#[tokio::test]
async fn a_hanging_driver_and_a_detach_under_way_give_aborted_before_the_deadline() {
    let scene = Scene::new().await.terminated().detach(Detach::NeedsForce);
    scene.driver.on_unpublish([Unpublish::Hang]);

    let status = scene.unpublish_old().await.unwrap_err();

    assert_eq!(status.code(), Code::Aborted, "{status:?}");
    assert_forced_after_the_grace(&scene).await;
    scene.assert_sidecar_sent(&[scene.plain(), scene.forced()]);
}

#[tokio::test]
async fn the_driver_gets_the_same_unpublish_again_after_the_detach() {
    let scene = Scene::new().await.terminated();
    scene.driver.on_unpublish([DRIVER_FAILS, Unpublish::Detach]);
    let mut request = ControllerUnpublishVolumeRequest::new(scene.volume, scene.old);
    request
        .secrets
        .insert("password".into(), "needed again".into());

    scene.client.send_unpublish(request).await.unwrap();

    let answered = |call: &Call| call.outcome == Outcome::Answered(Code::Ok);
    eventually("the second Unpublish succeeds", || {
        scene.driver.calls().iter().any(answered)
    })
    .await;
    let [first, second] = &scene.driver.calls()[..] else {
        panic!("expected two calls");
    };
    assert_eq!(second.request, first.request);
    assert!(second.at > scene.time_of(scene.plain()).await);
}

#[tokio::test]
async fn a_second_unpublish_that_hangs_does_not_hold_up_the_answer() {
    let scene = Scene::new().await.terminated();
    scene.driver.on_unpublish([DRIVER_FAILS, Unpublish::Hang]);

    scene.assert_unpublish_cured().await;
    scene.publish_new().await.unwrap();

    scene.driver_receives(2, Method::Unpublish).await;
    assert_eq!(
        scene.driver.calls_of(Method::Unpublish)[1].outcome,
        Outcome::Pending
    );
}

#[tokio::test]
async fn a_second_unpublish_that_fails_does_not_change_the_answer() {
    let scene = Scene::new().await.terminated();

    scene.assert_unpublish_cured().await;

    scene.driver_receives(2, Method::Unpublish).await;
}

#[tokio::test]
async fn a_detach_that_the_driver_never_notices_is_cancelled_and_sent_again() {
    let scene = Scene::new().await.terminated().deadline(EBS_DEADLINE);
    scene.driver.set_locking(Locking::PerPair);
    scene
        .driver
        .on_unpublish([Unpublish::Hang, Unpublish::Detach]);

    scene.assert_unpublish_cured().await;

    eventually("the driver has dropped its state", || {
        let calls = scene.driver.calls();
        calls[0].outcome == Outcome::Cancelled
            && calls[calls.len() - 1].outcome == Outcome::Answered(Code::Ok)
    })
    .await;
}
