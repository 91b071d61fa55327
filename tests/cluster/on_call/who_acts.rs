//! Every report begins with who will act, and its advice suits that.

use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use serde_json::json;
use testbed::cluster::{Mode, poll};

use super::{Night, OnCall};
use crate::{
    runner::once,
    scene::{Scene, assert_mentions},
};

fn first_line(text: &str) -> &str {
    text.lines().next().unwrap_or_default()
}

#[test]
fn nobody_acts_with_no_controller_or_with_one_in_a_dry_run() {
    once(async {
        let night = Night::new().await;
        night.ec2.release(night.db.volume);
        let explain = format!("explain {}", night.claim());

        let screen = night.run(&explain).await.stdout;
        assert_eq!(
            first_line(&screen),
            "Who will act: nobody, as no controller is running"
        );
        assert_mentions(&screen, "Verdict  a controller would act: ");
        let attachment = night.attachment(&night.db, &night.old).unwrap();
        assert_mentions(&screen, attachment.name_any());

        let _dry = night.replica(Mode::Standalone, &["--dry-run"]).await;
        poll("status shows the dry run", || async {
            let (_, report) = night.ask("status").await;
            (report["controllers"][0]["state"] == "dry_run").then_some(())
        })
        .await;
        let text = night.run("status").await.stdout;
        assert_eq!(
            first_line(&text),
            "Who will act: nobody, as the controller is in a dry run"
        );

        night.paste(&night.stuck_with("drift", "").await).await;
        night.runs_on(&night.db, &night.old).await;
    });
}

#[test]
fn a_pause_says_whose_it_is_and_the_advice_leaves_it_in_place() {
    once(async {
        let scene = Scene::new(Mode::Standalone).await;
        let text = scene.run("status").await.stdout;
        assert_eq!(first_line(&text), "Who will act: the controller");
        let pause = async |reason: &str| {
            let line = [
                "pause",
                "--driver-name",
                &scene.driver_name,
                "--reason",
                reason,
            ];
            scene.person().run(line).await
        };
        assert_eq!(pause(&"x".repeat(201)).await.code, Some(2));
        assert_eq!(pause("moving disks\x1b[2J").await.code, Some(0));
        assert_mentions(&pause("another").await.stdout, "was already paused");
        scene.metric_becomes("csi_unstick_paused", &[], 1.0).await;

        scene.stop_old();

        let finding = scene.stuck_with("node_down", "").await;
        assert_eq!(
            (&finding["reason"], &finding["controller"]),
            (&json!("paused"), &json!("paused"))
        );
        let (_, report) = scene.ask("status").await;
        let record = &report["controllers"][0]["pause"];
        assert_eq!(record["reason"], "moving disks\x1b[2J");
        let text = scene.run("status").await.stdout;
        let user = record["user"]
            .as_str()
            .filter(|it| it.contains("admin"))
            .unwrap();
        assert_mentions(first_line(&text), format!("paused by {user} since 2"));
        assert_mentions(first_line(&text), "(moving disks");
        assert!(!text.contains("resume") && !text.contains('\x1b'), "{text}");
        scene.paste(&finding).await;
        scene.runs_on(&scene.db, &scene.new).await;
        assert_eq!(
            scene.product.metrics().await.sum("csi_unstick_paused", &[]),
            1.0
        );

        // A later pause by hand must not pass for this one.
        scene.set_paused(false).await;
        poll("the record of the pause goes", || async {
            let lease = scene
                .within::<Lease>("kube-system")
                .get(&scene.lease_name())
                .await
                .unwrap();
            (!lease.annotations().contains_key("csi-unstick/paused-by")).then_some(())
        })
        .await;
    });
}
