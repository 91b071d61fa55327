//! `--region` and `--profile` outrank the environment.

use testbed::ec2::InstanceState::Stopped;
use testbed::ec2::{OTHER_ACCOUNT_KEY, REGION, SIDECAR_KEY};
use testbed::sidecar::SECRET_ACCESS_KEY;

use crate::scene::{Checks, Scene, detach};

#[tokio::test]
async fn the_region_beats_the_variable_and_the_handle_and_must_be_one() {
    let scene = Scene::with_holder(Stopped).await;
    let scene = scene.adjust(|program| program.env("AWS_REGION", "eu-west-1"));
    for bad in ["us-east-1a", "us-east-1.example.com/"] {
        let output = scene.detach(&["--yes", "--region", bad]).await;
        output.complains(1, "is not an AWS region");
    }
    (scene.detach(&["--region", ""]).await).complains(2, "--region");
    scene.assert_untouched();

    let handle = format!("aws://eu-west-1a/{}", scene.volume);
    let output = detach(&scene.program, handle, &["--yes", "--region", REGION]).await;

    output.exits(0);
    scene.assert_detached_plainly();
}

#[tokio::test]
async fn the_profile_beats_the_keys_in_the_environment_and_must_exist() {
    let scene = Scene::with_holder(Stopped).await.adjust(|program| {
        let program = program.env("AWS_ACCESS_KEY_ID", OTHER_ACCOUNT_KEY);
        program
            .env("AWS_PROFILE", "other")
            .without_env("AWS_REGION")
    });
    let keys =
        format!("aws_access_key_id = {SIDECAR_KEY}\naws_secret_access_key = {SECRET_ACCESS_KEY}");
    let profiles =
        format!("[profile other]\nregion = eu-west-1\n[profile ours]\nregion = {REGION}\n{keys}\n");
    scene.program.write(".aws/config", profiles);
    let unknown = scene.detach(&["--yes", "--profile", "typo"]).await;
    unknown.complains(1, "there is no AWS profile typo");
    scene.assert_untouched();

    scene.detach(&["--yes", "--profile", "ours"]).await.exits(0);

    scene.assert_detached_plainly();
}
