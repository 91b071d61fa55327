//! Finding EC2 and signing in, and what is said when that fails.

use std::fs;

use testbed::{
    credentials::{TEMPORARY_KEY, pod_identity_agent, sts},
    ec2::{Action, ApiError, Ec2, Fault},
    sidecar::Program,
};

use crate::scene::{Scene, assert_mentions, explanation};

const TOKEN: &str = "service-account-token";

/// Takes away the static keys, and names a file with the token in `variable`.
fn with_token_file(program: Program, variable: &str) -> Program {
    let file = program.home().join("token");
    fs::write(&file, TOKEN).unwrap();
    program.without_keys().env(variable, file)
}

async fn assert_cured_with_temporary_keys(scene: Scene) {
    let scene = scene.terminated();
    scene.assert_unpublish_cured().await;
    for call in scene.ec2.sidecar_calls() {
        assert_eq!(call.caller.access_key, TEMPORARY_KEY);
    }
}

async fn assert_still_forwards(scene: &Scene) {
    let volume = scene.ec2.create_volume();
    scene.client.publish(volume, scene.new).await.unwrap();
    assert_eq!(scene.ec2.holders(volume), [scene.new]);
}

#[tokio::test]
async fn either_ec2_endpoint_variable_overrides_the_general_one() {
    for variable in ["AWS_EC2_ENDPOINT", "AWS_ENDPOINT_URL_EC2"] {
        let decoy = Ec2::start().await;
        let scene = Scene::with(|program, bed| {
            program
                .env("AWS_ENDPOINT_URL", decoy.url())
                .env(variable, bed.ec2.url())
        })
        .await;

        scene.terminated().assert_unpublish_cured().await;

        assert_eq!(decoy.calls().len(), 0, "{variable}");
    }
}

#[tokio::test]
async fn pod_identity_credentials_are_used() {
    let agent = pod_identity_agent(TOKEN).await;
    let scene = Scene::with(|program, _| {
        with_token_file(program, "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE").env(
            "AWS_CONTAINER_CREDENTIALS_FULL_URI",
            format!("{agent}/v1/credentials"),
        )
    });
    assert_cured_with_temporary_keys(scene.await).await;
}

#[tokio::test]
async fn web_identity_credentials_are_used() {
    let sts = sts(TOKEN).await;
    let scene = Scene::with(|program, bed| {
        with_token_file(program, "AWS_WEB_IDENTITY_TOKEN_FILE")
            .env("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/ebs-csi")
            .env("AWS_ENDPOINT_URL", sts)
            .env("AWS_EC2_ENDPOINT", bed.ec2.url())
    });
    assert_cured_with_temporary_keys(scene.await).await;
}

#[tokio::test]
async fn missing_credentials_are_named_and_calls_are_still_forwarded() {
    let scene = Scene::with(|program, _| program.without_keys())
        .await
        .terminated();

    assert_mentions(
        &scene.assert_unpublish_refused("cloud_unreadable").await,
        "credentials",
    );

    assert_still_forwards(&scene).await;
}

#[tokio::test]
async fn a_missing_region_is_named_and_calls_are_still_forwarded() {
    let scene = Scene::with(|program, _| program.without_env("AWS_REGION"))
        .await
        .terminated();

    assert_mentions(
        &scene.assert_unpublish_refused("cloud_unreadable").await,
        "region",
    );

    assert_still_forwards(&scene).await;
}

#[tokio::test]
async fn rejected_credentials_are_named_and_calls_are_still_forwarded() {
    let scene = Scene::new().await.terminated();
    scene.ec2.inject(Fault::error(ApiError::auth_failure()));

    assert_mentions(
        &scene.assert_unpublish_refused("cloud_unreadable").await,
        "AuthFailure",
    );

    assert_still_forwards(&scene).await;
}

#[tokio::test]
async fn a_denied_read_is_named_and_calls_are_still_forwarded() {
    for action in [Action::DescribeInstances, Action::DescribeVolumes] {
        let scene = Scene::new().await.terminated();
        scene
            .ec2
            .inject(Fault::error(ApiError::unauthorized()).on(action));

        let reason = scene.assert_unpublish_refused("cloud_unreadable").await;

        assert_mentions(&reason, format!("{action:?}"));
        assert_still_forwards(&scene).await;
    }
}

#[tokio::test]
async fn a_denied_detach_is_named_and_works_once_the_right_is_granted() {
    let scene = Scene::new().await.terminated();
    scene
        .ec2
        .inject(Fault::error(ApiError::unauthorized()).on(Action::DetachVolume));

    assert_mentions(&explanation(scene.unpublish_old().await), "DetachVolume");
    scene.assert_sidecar_sent(&[scene.plain()]);
    assert_still_forwards(&scene).await;

    scene.ec2.clear_faults();
    scene.unpublish_old().await.unwrap();
    scene.assert_sidecar_sent(&[scene.plain(), scene.plain()]);
}
