//! Detaches that go ahead, and what they print.

use std::time::Duration;

use serde_json::json;
use testbed::ec2::InstanceState::{Running, Stopped, Stopping, Terminated};
use testbed::ec2::{Action, ApiError, Detach, Fault, Mutation, ZONE};

use crate::scene::{Checks, Scene, detach};

const JSON: [&str; 3] = ["--yes", "-o", "json"];

#[track_caller]
fn assert_forced_no_sooner_than(scene: &Scene, grace: Duration) {
    let mutations = scene.ec2.sidecar_mutations();
    assert_eq!(mutations, [scene.plain(), scene.forced()]);
    let mut calls = scene.ec2.calls();
    calls.retain(|call| call.is_mutation());
    assert!(calls[1].at - calls[0].at >= grace);
    assert_eq!(scene.ec2.holders(scene.volume), []);
}

#[tokio::test]
async fn it_prints_the_evidence_the_plan_the_progress_and_the_result() {
    let scene = Scene::with_holder(Stopped).await;
    let (volume, holder) = (scene.volume, scene.holder);

    let output = scene.detach(&["--yes"]).await;

    let log = Vec::from_iter(output.exits(0).stderr.lines());
    assert!(matches!(log[..], [line] if line.contains(r#"verdict="act" reason="detach""#)));
    let mut rest = output.stdout.as_str();
    for part in [
        format!("Volume   {volume}"),
        format!("Machine  {holder} is Off (stopped)"),
        format!("Plan     detach from {holder}; force it if it has not finished after 10s"),
        "plain detach, because".to_owned(),
        "Result   detached: two reads".to_owned(),
    ] {
        let found = rest.split_once(&part);
        (_, rest) = found.unwrap_or_else(|| panic!("no {part:?} in order: {output:#?}"));
    }
    scene.assert_detached_plainly();
}

#[tokio::test]
async fn json_is_one_object_on_stdout_with_the_progress_on_stderr() {
    let scene = Scene::with_holder(Terminated).await;
    let output = scene.detach(&["-y", "--output=json", "--cloud=aws"]).await;
    let (volume, holder) = (scene.volume.to_string(), scene.holder.to_string());
    let expected = json!({
        "volume": volume,
        "attachments": [{ "instance": holder, "state": "attached" }],
        "instance": { "id": holder, "state": "gone", "basis": "terminated" },
        "actions": ["detach"],
        "result": "detached",
        "reason": "not_attached",
        "pods_to_delete": [],
        "pods_kept": [],
        "message": "detached: two reads show that the volume is not attached there",
    });
    assert_eq!(output.reports(0, "detached", "not_attached"), expected);
    assert!(output.stderr.contains("Plan "), "{output:#?}");
    scene.assert_detached_plainly();
}

#[tokio::test]
async fn a_holder_that_has_long_vanished_counts_as_gone() {
    let scene = Scene::with_holder(Running).await;
    scene.ec2.vanish(scene.holder);
    let output = scene.detach(&["--yes"]).await;
    output.exits(0).prints("is Gone (not found)");
    scene.assert_detached_plainly();
}

#[tokio::test]
async fn a_second_run_is_harmless() {
    let scene = Scene::with_holder(Stopped).await;
    let holder = scene.holder.to_string();
    scene.detach(&["--yes"]).await.exits(0);
    let again = scene.detach(&JSON).await;
    let report = again.reports(0, "nothing_to_do", "not_attached");
    assert_eq!(report["actions"], json!([]));
    // With nothing to do there is nothing to ask, so no terminal is needed.
    let named = scene.detach(&["--instance", &holder]).await;
    named.exits(0).prints("nothing to do");
    scene.assert_detached_plainly();
}

#[tokio::test]
async fn a_second_run_leaves_the_volumes_new_holder_alone() {
    let scene = Scene::with_holder(Stopped).await;
    let named = ["--yes", "--force", "--instance", &scene.holder.to_string()];
    scene.detach(&named).await.exits(0);
    let successor = scene.ec2.launch();
    scene.ec2.attach(scene.volume, successor);

    scene.detach(&named).await.exits(0).prints("nothing to do");
    let unnamed = scene.detach(&["--yes"]).await;

    unnamed.complains(3, &successor.to_string());
    assert_eq!(scene.ec2.sidecar_mutations(), [scene.plain()]);
}

#[tokio::test]
async fn a_dry_run_shows_the_plan_and_changes_nothing() {
    let scene = Scene::with_holder(Stopped).await;
    let text = scene.detach(&["--dry-run"]).await;
    text.exits(0).prints("Plan ").prints("nothing was changed");
    let json = scene.detach(&["--dry-run", "--yes", "-ojson"]).await;
    assert_eq!(json.reports(0, "dry_run", "detach")["actions"], json!([]));
    scene.assert_untouched();
}

#[tokio::test]
async fn the_zone_in_a_handle_beats_the_configured_region() {
    let scene = Scene::with_holder(Stopped).await;
    let handle = format!("aws://{ZONE}/{}", scene.volume);
    let nowhere = scene.program.clone().without_env("AWS_REGION");
    detach(&nowhere, &handle, &["--dry-run"]).await.exits(0);
    let elsewhere = nowhere.env("AWS_REGION", "eu-west-1");
    detach(&elsewhere, &handle, &["--yes"]).await.exits(0);
    scene.assert_detached_plainly();
}

#[tokio::test]
async fn variables_stand_in_for_flags() {
    let scene = Scene::with_holder(Running).await;
    let holder = scene.holder.to_string();
    let other = scene.ec2.launch();
    scene.ec2.attach(scene.volume, other);
    let scene = scene.adjust(|program| {
        (program.env("CSI_UNSTICK_YES", "1"))
            .env("CSI_UNSTICK_FORCE", "true")
            .env("CSI_UNSTICK_FORCE_AFTER", "1h30m")
            .env("CSI_UNSTICK_INSTANCE", holder)
            .env("CSI_UNSTICK_OUTPUT", "json")
    });
    let output = scene.detach(&[]).await;
    output.reports(0, "detached", "not_attached");
    assert!(output.stderr.contains("after 1h30m"), "{output:#?}");
    assert_eq!(scene.ec2.sidecar_mutations(), [scene.plain()]);
}

#[tokio::test]
async fn a_stuck_detach_from_a_stopped_machine_is_forced_after_ten_seconds() {
    let scene = Scene::with_holder(Stopped).await;
    scene.ec2.set_detach(scene.volume, Detach::NeedsForce);
    let output = scene.detach(&JSON).await;
    let report = output.reports(0, "detached", "not_attached");
    assert_eq!(report["actions"], json!(["detach", "force_detach"]));
    assert_forced_no_sooner_than(&scene, Duration::from_secs(10));
}

#[tokio::test]
async fn a_dying_machine_gets_the_whole_of_force_after() {
    let scene = Scene::with_holder(Stopping).await;
    scene.ec2.set_detach(scene.volume, Detach::NeedsForce);
    let output = scene.detach(&["--yes", "--force-after", "13s"]).await;
    output.exits(0).prints("is Dying").prints("forced detach");
    assert_forced_no_sooner_than(&scene, Duration::from_secs(13));
}

#[tokio::test]
async fn force_takes_a_mounted_volume_from_a_running_machine_after_a_warning() {
    let scene = Scene::with_holder(Running).await;
    scene.ec2.set_detach(scene.volume, Detach::BusyUntilForced);
    let output = scene.detach(&["-y", "--force", "--force-after=10s"]).await;
    let warning = "warning: this machine may be writing";
    assert!(output.exits(0).stderr.starts_with(warning), "{output:#?}");
    assert_forced_no_sooner_than(&scene, Duration::from_secs(10));
}

#[tokio::test]
async fn force_sends_only_a_plain_detach_if_that_is_enough() {
    let scene = Scene::with_holder(Running).await;
    scene.detach(&["--yes", "--force"]).await.exits(0);
    scene.assert_detached_plainly();
}

#[tokio::test]
async fn a_volume_on_several_machines_needs_one_to_be_named() {
    let scene = Scene::with_holder(Stopped).await;
    let (volume, holder, other) = (scene.volume, scene.holder, scene.ec2.launch());
    scene.ec2.edit_volume(volume, |it| it.multi_attach = true);
    scene.ec2.attach(volume, other);

    let unnamed = scene.detach(&["--yes", "--force"]).await;
    for named in ["--instance", &holder.to_string(), &other.to_string()] {
        unnamed.complains(2, named);
    }
    let live = ["--yes", "--instance", &other.to_string()];
    scene.detach(&live).await.complains(3, "may still write");
    scene.assert_untouched();

    let stopped = ["--yes", "--instance", &holder.to_string()];
    scene.detach(&stopped).await.exits(0);
    let mutations = scene.ec2.sidecar_mutations();
    assert_eq!(mutations, [Mutation::Detach(volume, holder)]);
    assert_eq!(scene.ec2.holders(volume), [other]);
}

#[tokio::test]
async fn brief_throttling_is_waited_out() {
    let scene = Scene::with_holder(Stopped).await;
    for action in [Action::DescribeVolumes, Action::DetachVolume] {
        let throttled = Fault::error(ApiError::throttled());
        scene.ec2.inject(throttled.on(action).times(1));
    }
    let output = scene.detach(&JSON).await;
    let report = output.reports(0, "detached", "not_attached");
    assert_eq!(report["actions"], json!(["detach"]));
    assert_eq!(scene.ec2.holders(scene.volume), []);
}

#[tokio::test]
async fn a_closed_pipe_does_not_stop_a_detach_half_way() {
    let scene = Scene::with_holder(Stopped).await;
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = tokio::process::Command::from(scene.program.command());
    command
        .args(["detach", &scene.volume.to_string(), "--yes"])
        .stdout(writer)
        .kill_on_drop(true);
    let status = testbed::patiently("the command ends", command.status()).await;
    assert_eq!(status.unwrap().code(), Some(0));
    scene.assert_detached_plainly();
}
