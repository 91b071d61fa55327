//! Exit 3: unsafe, and the cloud was asked to change nothing.

use serde_json::json;
use testbed::ec2::InstanceState::{Other, Pending, Running, Stopped};

use crate::scene::{Checks, Scene};

async fn assert_refused(scene: &Scene, flags: &[&str], reason: &str, saying: &str) {
    scene.detach(flags).await.complains(3, saying);
    let json = scene.detach(&[flags, &["-o", "json"]].concat()).await;
    assert_eq!(json.reports(3, "refused", reason)["actions"], json!([]));
    scene.assert_untouched();
}

async fn assert_refused_even_with_force(scene: &Scene, reason: &str, saying: &str) {
    assert_refused(scene, &["--yes"], reason, saying).await;
    assert_refused(scene, &["--yes", "--force"], reason, saying).await;
}

#[tokio::test]
async fn a_live_holder_is_named_with_its_state() {
    for state in [Running, Pending] {
        let scene = Scene::with_holder(state).await;
        let saying = format!("{} is Live ({})", scene.holder, state.name());
        assert_refused(&scene, &["--yes"], "holder_may_write", &saying).await;
    }
}

#[tokio::test]
async fn a_refusal_is_the_same_in_a_dry_run_and_with_no_terminal() {
    let scene = Scene::with_holder(Running).await;
    assert_refused(&scene, &["--dry-run"], "holder_may_write", "--force").await;
    assert_refused(&scene, &[], "holder_may_write", "--force").await;
}

#[tokio::test]
async fn a_hibernated_holder_is_live() {
    let scene = Scene::with_holder(Running).await;
    scene.ec2.hibernate(scene.holder);
    assert_refused(&scene, &["--yes"], "holder_may_write", "hibernated").await;
}

#[tokio::test]
async fn a_variable_set_to_false_does_not_force() {
    let scene = Scene::with_holder(Running).await;
    let scene = scene.adjust(|program| program.env("CSI_UNSTICK_FORCE", "false"));
    assert_refused(&scene, &["--yes"], "holder_may_write", "--force").await;
}

#[tokio::test]
async fn force_never_takes_a_root_disk() {
    for state in [Running, Stopped] {
        let mut scene = Scene::with_holder(state).await;
        scene.volume = scene.ec2.root_volume(scene.holder);
        assert_refused_even_with_force(&scene, "root_disk", "root disk").await;
    }
}

#[tokio::test]
async fn force_never_takes_the_root_disk_of_a_vanished_machine() {
    let mut scene = Scene::with_holder(Running).await;
    scene.volume = scene.ec2.root_volume(scene.holder);
    scene.ec2.vanish(scene.holder);
    assert_refused_even_with_force(&scene, "root_disk", "root disk").await;
}

#[tokio::test]
async fn force_never_overrides_a_state_that_we_do_not_know() {
    let scene = Scene::with_holder(Other("migrating")).await;
    assert_refused_even_with_force(&scene, "holder_unknown", "Unknown (migrating)").await;
}

#[tokio::test]
async fn force_never_overrides_a_machine_that_may_be_too_new_to_be_listed() {
    let scene = Scene::with_holder(Running).await;
    (scene.ec2).edit_instance(scene.holder, |it| it.visible = false);
    scene.ec2.edit_volume(scene.volume, |it| {
        it.attachments[0].attached_at = jiff::Timestamp::now();
    });
    assert_refused_even_with_force(&scene, "holder_unknown", "too new").await;
}

#[tokio::test]
async fn force_never_takes_a_volume_from_a_service_of_the_cloud() {
    let scene = Scene::with_holder(Stopped).await;
    (scene.ec2).edit_volume(scene.volume, |it| it.attachments[0].instance = None);
    assert_refused_even_with_force(&scene, "managed_holder", "a service of the cloud").await;
}
