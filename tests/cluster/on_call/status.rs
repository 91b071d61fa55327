//! `status` finds each stuck volume, gives the controller's verdict, and changes nothing.

use std::{
    fs::File,
    io::{BufRead, BufReader},
};

use k8s_openapi::api::core::v1::{Event, Node};
use kube::ResourceExt;
use nix::pty::openpty;
use serde_json::json;
use testbed::{
    cluster::{JsonApi, Mode},
    ec2::Detach,
};

use super::{Night, OnCall};
use crate::{
    runner::once,
    scene::{Scene, assert_mentions},
};

impl Night {
    async fn status_on_a_terminal(&self, no_color: &str) -> String {
        let (pty, program) = (
            openpty(None, None).unwrap(),
            self.person().env("NO_COLOR", no_color),
        );
        let mut command = tokio::process::Command::from(program.command());
        assert!(
            command
                .arg("status")
                .stdout(pty.slave)
                .status()
                .await
                .unwrap()
                .success()
        );
        let mut line = String::new();
        BufReader::new(File::from(pty.master))
            .read_line(&mut line)
            .unwrap();
        line
    }
}

#[test]
fn a_dead_node_is_shown_with_what_to_run_with_or_without_the_cloud() {
    once(async {
        let night = Night::new().await;
        let calm = night.run("status").await;
        assert_eq!(calm.code, Some(0));
        assert_mentions(&calm.stdout, "\nNo volume is stuck (1 checked).\n");

        assert_mentions(&night.status_on_a_terminal("").await, "\x1b[");
        assert_mentions(&night.status_on_a_terminal("1").await, "act: nobody");

        night.stop_old();

        let finding = night.stuck_with("node_down", "").await;
        assert_eq!(
            (&finding["verdict"], &finding["reason"]),
            (&"act".into(), &"taint".into())
        );
        let text = night.run("status").await.stdout;
        let row: Vec<_> = text.lines().nth(3).unwrap().split_whitespace().collect();
        let local = |name| format!("{}/{name}", night.namespace);
        assert_eq!(
            row[..4],
            [
                &local(&night.db.pod),
                &local(&night.db.claim),
                &night.old.name,
                "Off"
            ]
        );
        assert_mentions(
            &text,
            format!("next: run: csi-unstick release {}", night.old_node()),
        );
        assert!(!text.contains('\x1b'), "no colour in a pipe");
        assert_eq!(night.run("status -n default").await.code, Some(0));
        let (_, everywhere) = night.ask("status -A -n elsewhere --cloud none").await;
        assert!(everywhere["checked"].as_u64() >= Some(1));
        let config = night.plane.admin_kubeconfig().display().to_string();
        let flags = format!("--kubeconfig={config} --lease-namespace=ours");
        let pasted = format!("release {} {flags} --cloud=aws\n", night.old_node());
        assert_mentions(&night.run(&format!("status {flags}")).await.stdout, pasted);
        night.assert_untouched();

        night.api::<Node>().remove(&night.old.name).await.unwrap();
        let blind = night.person().without_keys().run(["status"]).await;
        assert_eq!(blind.code, Some(3), "{blind:?}");
        assert_mentions(&blind.stdout, "the node is deleted");
        assert_mentions(&blind.stderr, "what the cluster alone tells");
    });
}

#[test]
fn a_hung_machine_is_told_from_a_dead_one() {
    once(async {
        let night = Night::new().await;

        night.old.partition();

        let finding = night.stuck_with("node_down", "").await;
        assert_eq!(
            (&finding["reason"], &finding["instance"]["state"]),
            (&"node_silent".into(), &"live".into())
        );
        assert_mentions(finding["next"].as_str().unwrap(), "--stop");
    });
}

#[test]
fn drift_a_missing_disk_and_a_stuck_detach_get_the_controllers_verdicts() {
    once(async {
        let night = Night::new().await;
        let (ec2, volume) = (&night.ec2, night.db.volume);

        ec2.release(volume);
        assert_eq!(
            night.stuck_with("drift", "").await["reason"],
            "mark_detached"
        );

        ec2.delete_volume(volume);
        night.stuck_with("volume_missing", "").await;

        ec2.attach(ec2.create_volume_as(volume), night.old.instance);
        ec2.set_detach(volume, Detach::NeverFinishes);
        night.drain(&night.db, &night.old).await;
        let finding = night.stuck_with("detach_stuck", "--stuck-after 5s").await;
        assert_eq!(finding["reason"], "holder_may_write");
        assert_eq!(ec2.sidecar_mutations(), []);
    });
}

#[test]
fn a_pod_that_needs_a_restart_is_found_whatever_its_event_says() {
    once(async {
        let scene = Scene::with_flags(Mode::Standalone, &["--evict-pods=false"]).await;
        scene.ec2.release(scene.db.volume);
        scene.is_attached_again(&scene.db, &scene.old).await;
        let event = scene.event("Pod", &scene.db.pod, "PodNeedsRestart").await;

        let reworded = json!({"message": "in other words"});
        let events = scene.local::<Event>();
        events.merge(&event.name_any(), reworded).await.unwrap();

        let finding = scene.stuck_with("dead_mount", "").await;
        assert_mentions(&finding.to_string(), "in other words");

        let unnamed = json!({"metadata": {"annotations": {"csi-unstick/volume": null}}});
        events.merge(&event.name_any(), unnamed).await.unwrap();
        let finding = scene.stuck_with("dead_mount", "").await;
        assert_mentions(&finding.to_string(), "in other words");
    });
}
