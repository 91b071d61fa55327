//! Dry runs, the choice of cloud, decision logs and metrics.

use testbed::{
    Code,
    client::EBS_DEADLINE,
    driver::Unpublish,
    ec2::{Action, Detach},
};

use crate::scene::{DRIVER_CODE, DRIVER_MESSAGE, Scene, assert_mentions};

async fn assert_only_a_proxy(scene: Scene) {
    let scene = scene.terminated();
    let status = scene.unpublish_old().await.unwrap_err();

    assert_eq!(
        (status.code(), status.message()),
        (DRIVER_CODE, DRIVER_MESSAGE)
    );
    assert_eq!(scene.ec2.sidecar_calls().len(), 0);
}

async fn assert_dry_run_reported(scene: &Scene) {
    let decision = scene.decision("refuse", "dry_run").await;
    assert_eq!(decision.volume, scene.volume.to_string());
    assert_eq!(scene.driver.calls().len(), 1);
    scene.assert_sidecar_changed_nothing();
}

#[tokio::test]
async fn a_dry_run_reports_the_detach_that_an_unpublish_would_get() {
    let scene = Scene::with_flags(&["--dry-run"]).await.terminated();

    assert_eq!(scene.unpublish_old().await.unwrap_err().code(), DRIVER_CODE);

    assert_dry_run_reported(&scene).await;
}

#[tokio::test]
async fn a_dry_run_reports_the_detach_that_a_publish_would_get() {
    let scene = Scene::with_flags(&["--dry-run"]).await.terminated();

    assert_eq!(
        scene.publish_new().await.unwrap_err().code(),
        Code::Internal
    );

    assert_dry_run_reported(&scene).await;
}

#[tokio::test]
async fn a_dry_run_does_not_turn_a_failure_into_ok() {
    let scene = Scene::with(|program, _| program.env("CSI_UNSTICK_DRY_RUN", "true")).await;
    scene.ec2.terminate(scene.old);

    assert_eq!(scene.unpublish_old().await.unwrap_err().code(), DRIVER_CODE);

    assert!(!scene.sidecar.decisions().is_empty());
    assert_eq!(scene.driver.calls().len(), 1);
    scene.assert_sidecar_changed_nothing();
}

#[tokio::test]
async fn a_dry_run_lets_a_hanging_call_hang() {
    let scene = Scene::with_flags(&["--dry-run"]).await.terminated();
    scene.driver.on_unpublish([Unpublish::Hang]);

    assert_eq!(
        scene.unpublish_old().await.unwrap_err().code(),
        Code::DeadlineExceeded
    );

    assert_dry_run_reported(&scene).await;
}

#[tokio::test]
async fn cloud_none_only_forwards() {
    assert_only_a_proxy(Scene::with_flags(&["--cloud", "none"]).await).await;
}

#[tokio::test]
async fn an_unknown_driver_is_only_forwarded_even_if_its_ids_look_like_aws() {
    let scene = Scene::with(|program, bed| {
        bed.driver.set_name("disk.csi.example.com");
        program
    });
    assert_only_a_proxy(scene.await).await;
}

#[tokio::test]
async fn cloud_aws_cures_a_renamed_driver() {
    let scene = Scene::with(|program, bed| {
        bed.driver.set_name("disk.csi.example.com");
        program.args(["--cloud", "aws"])
    });
    scene.await.terminated().assert_unpublish_cured().await;
}

#[tokio::test]
async fn each_action_is_logged_once_with_its_evidence_and_counted() {
    let scene = Scene::new()
        .await
        .terminated()
        .detach(Detach::NeedsForce)
        .deadline(EBS_DEADLINE);

    scene.unpublish_old().await.unwrap();

    scene.decision("done", "not_attached").await;
    let decisions = scene.sidecar.decisions();
    let actions: Vec<_> = decisions
        .iter()
        .filter(|decision| decision.verdict == "act")
        .collect();
    assert_eq!(
        actions
            .iter()
            .map(|action| &action.reason)
            .collect::<Vec<_>>(),
        ["detach", "force_detach"]
    );
    for action in actions {
        assert_mentions(&action.evidence.to_string(), "terminated");
    }
    for decision in &decisions {
        assert_eq!(decision.volume, scene.volume.to_string());
        assert_eq!(decision.instance, scene.old.to_string());
        assert_eq!(decision.cause, "unpublish");
        assert_ne!(decision.detail, "");
    }

    let metrics = scene.sidecar.metrics().await;
    for action in ["detach", "force_detach"] {
        assert_eq!(
            metrics.sum("csi_unstick_actions_total", &[("action", action)]),
            1.0,
            "{}",
            metrics.0
        );
    }
    assert_eq!(metrics.sum("csi_unstick_recovery_seconds_count", &[]), 1.0);
    assert!(metrics.sum("csi_unstick_recovery_seconds_sum", &[]) >= 10.0);
    for (action, operation) in [
        (Action::DescribeInstances, "read_instances"),
        (Action::DescribeVolumes, "read_volumes"),
        (Action::DetachVolume, "detach"),
    ] {
        let received = scene
            .ec2
            .sidecar_calls()
            .iter()
            .filter(|call| call.is(action))
            .count();
        let counted = metrics.sum(
            "csi_unstick_cloud_requests_total",
            &[("operation", operation)],
        );
        assert_eq!(counted, received as f64, "{action:?} in {}", metrics.0);
    }
}

#[tokio::test]
async fn refusals_are_counted_by_reason_and_no_label_holds_an_id() {
    let scene = Scene::new().await;

    scene.publish_new().await.unwrap_err();

    assert_eq!(
        scene.decision("refuse", "holder_may_write").await.cause,
        "publish"
    );
    let metrics = scene.sidecar.metrics().await;
    assert_eq!(
        metrics.sum(
            "csi_unstick_refusals_total",
            &[("reason", "holder_may_write")]
        ),
        1.0
    );
    assert_eq!(
        metrics.sum(
            "csi_unstick_grpc_calls_total",
            &[("method", "ControllerPublishVolume")]
        ),
        1.0,
        "{}",
        metrics.0
    );
    assert_eq!(metrics.sum("csi_unstick_actions_total", &[]), 0.0);
    for id in [
        scene.volume.to_string(),
        scene.old.to_string(),
        scene.new.to_string(),
    ] {
        assert!(!metrics.0.contains(&id), "{}", metrics.0);
    }
}
