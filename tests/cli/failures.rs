//! Exit 1: it could not be done, and the cause is named.

use std::time::Duration;

use serde_json::json;
use testbed::ec2::InstanceState::Stopped;
use testbed::ec2::{Action, ApiError, Detach, Fault, OTHER_ACCOUNT_KEY, VolumeId};
use testbed::sidecar::Program;
use tokio::net::TcpListener;

use crate::scene::{Checks, Scene};

async fn assert_fails_untouched(scene: &Scene, reason: &str, cause: &str) {
    scene.detach(&["-y", "--force"]).await.complains(1, cause);
    let json = scene.detach(&["-y", "-ojson"]).await;
    let message = json.reports(1, "failed", reason)["message"].to_string();
    assert!(message.contains(cause), "{message}");
    scene.assert_untouched();
}

#[tokio::test]
async fn a_missing_region_is_named() {
    let scene = Scene::with_holder(Stopped).await;
    let scene = scene.adjust(|program| program.without_env("AWS_REGION"));
    assert_fails_untouched(&scene, "cloud_unreadable", "set AWS_REGION").await;
}

#[tokio::test]
async fn missing_credentials_are_named() {
    let scene = Scene::with_holder(Stopped).await;
    let scene = scene.adjust(Program::without_keys);
    assert_fails_untouched(&scene, "cloud_unreadable", "no AWS credentials").await;
}

#[tokio::test]
async fn a_missing_right_to_read_is_named() {
    for action in [Action::DescribeVolumes, Action::DescribeInstances] {
        let scene = Scene::with_holder(Stopped).await;
        let denied = Fault::error(ApiError::unauthorized());
        scene.ec2.inject(denied.on(action));
        let cause = format!("ec2:{action:?} was denied: UnauthorizedOperation");
        assert_fails_untouched(&scene, "cloud_unreadable", &cause).await;
    }
}

#[tokio::test]
async fn a_missing_right_to_detach_is_named_and_not_retried() {
    let scene = Scene::with_holder(Stopped).await;
    let denied = Fault::error(ApiError::unauthorized());
    scene.ec2.inject(denied.on(Action::DetachVolume));
    let output = scene.detach(&["--yes"]).await;
    output.complains(1, "ec2:DetachVolume was denied");
    assert_eq!(scene.ec2.sidecar_mutations(), [scene.plain()]);
}

#[tokio::test]
async fn an_endpoint_that_hangs_up_is_no_evidence() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move { while listener.accept().await.is_ok() {} });
    let scene = Scene::with_holder(Stopped).await;
    let output = (scene.adjust(|program| program.env("AWS_ENDPOINT_URL", url)))
        .detach(&["--yes"])
        .await;
    output.complains(1, "ec2:DescribeVolumes failed");
}

#[tokio::test]
async fn a_volume_that_cannot_be_seen_is_not_called_detached() {
    let mut mistyped = Scene::with_holder(Stopped).await;
    mistyped.volume = VolumeId::random();
    let mut scenes = vec![mistyped];
    for (name, value) in [
        ("AWS_REGION", "eu-west-1"),
        ("AWS_ACCESS_KEY_ID", OTHER_ACCOUNT_KEY),
    ] {
        let scene = Scene::with_holder(Stopped).await;
        scenes.push(scene.adjust(|program| program.env(name, value)));
    }
    for scene in scenes {
        let cause = "check the ID, the account and the region";
        assert_fails_untouched(&scene, "volume_not_found", cause).await;
    }
}

#[tokio::test]
async fn a_detach_that_outlasts_the_timeout_fails_and_a_second_run_takes_it_up() {
    let scene = Scene::with_holder(Stopped).await;
    scene.ec2.set_detach(scene.volume, Detach::NeedsForce);

    let first = scene.detach(&["-y", "-ojson", "--timeout", "8s"]).await;

    let report = first.reports(1, "timed_out", "plain_pending");
    assert_eq!(report["actions"], json!(["detach"]));
    assert!(first.stderr.contains("may still finish"), "{first:#?}");
    assert_eq!(scene.ec2.sidecar_mutations(), [scene.plain()]);

    let second = scene.detach(&["--yes"]).await;

    second.exits(0).prints("wait for the detach under way");
    let mutations = scene.ec2.sidecar_mutations();
    assert_eq!(mutations, [scene.plain(), scene.forced()]);
}

#[tokio::test]
async fn the_timeout_also_limits_the_first_reads() {
    for action in [Action::DescribeVolumes, Action::DescribeInstances] {
        let scene = Scene::with_holder(Stopped).await;
        let scene = scene.adjust(|program| program.env("CSI_UNSTICK_TIMEOUT", "2s"));
        let hang = Fault::delay(Duration::from_secs(600));
        scene.ec2.inject(hang.on(action));
        let output = scene.detach(&["--yes", "-ojson"]).await;
        output.reports(1, "timed_out", "reading");
        assert!(output.stderr.contains("nothing was changed"), "{output:#?}");
        scene.assert_untouched();
    }
}
