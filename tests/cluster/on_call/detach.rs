//! `detach pvc/NAME` keeps Kubernetes in step.

use std::time::Duration;

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::ResourceExt;
use serde_json::json;
use testbed::{
    cluster::{JsonApi, Mode, until},
    ec2::{Action, Detach, Fault},
};

use super::{Night, OnCall};
use crate::{
    runner::once,
    scene::{OPT_OUT, Scene, assert_mentions},
};

#[test]
fn the_volume_stays_off_the_dead_machine_and_its_pod_moves() {
    once(async {
        let scene = Scene::new(Mode::Standalone).await;
        let (db, claims) = (&scene.db, scene.local::<PersistentVolumeClaim>());
        // Which keeps the controller from doing it first, and does not bind a person.
        claims
            .annotate(&db.claim, OPT_OUT, Some("true"))
            .await
            .unwrap();
        scene.cordon(&scene.old).await;
        scene.ec2.set_detach(db.volume, Detach::NeedsForce);
        scene.stop_old();

        let (code, report) = scene.ask(&format!("detach pvc/{} --yes", db.claim)).await;

        assert_eq!(
            (code, &report["result"]),
            (0, &"detached".into()),
            "{report:#}"
        );
        let actions = report["actions"].as_array().unwrap();
        assert_eq!(
            actions[..2],
            [json!("delete_pod"), json!("delete_attachment")]
        );
        assert!(actions.contains(&json!("force_detach")));
        until("the attachment and the note are gone", || {
            let volume = scene.volumes.get(&db.persistent_volume).unwrap();
            scene.attachment(db, &scene.old).is_none()
                && !volume.annotations().contains_key("csi-unstick/detaching")
        })
        .await;
        claims.annotate(&db.claim, OPT_OUT, None).await.unwrap();
        scene.runs_on(db, &scene.new).await;
        assert_eq!(scene.ec2.holders(db.volume), [scene.new.instance]);
        assert_eq!(scene.requests("patch", "volumeattachments/status"), []);
    });
}

#[test]
fn the_plan_has_the_pod_though_the_lease_becomes_overdue_while_the_cloud_is_read() {
    once(async {
        let night = Night::new().await;
        let last = night.old.last_heartbeat();
        until("a heartbeat", || night.old.last_heartbeat() != last).await;
        night.stop_old();
        let slow = Fault::delay(Duration::from_secs(3)).on(Action::DescribeVolumes);
        night.ec2.inject(slow);

        let plan = night
            .run(&format!("detach {} --dry-run", night.claim()))
            .await;

        assert_mentions(&plan.stdout, &night.db.pod);
        assert!(!plan.stderr.contains("stays"), "{plan:#?}");
    });
}

#[test]
fn a_live_machine_keeps_its_volume_its_pod_and_its_attachment() {
    once(async {
        let night = Night::new().await;
        let by_volume = format!("detach pv/{}", night.db.persistent_volume);

        let (code, report) = night.ask(&format!("detach {} --yes", night.claim())).await;
        assert_eq!((code, &report["reason"]), (3, &"holder_may_write".into()));
        let plan = night.run(&format!("{by_volume} --force --dry-run")).await;
        assert_mentions(&plan.stdout, "delete the VolumeAttachment; detach from");
        assert_mentions(&plan.stderr, format!("{} stays", night.db.pod));
        for (line, code) in [
            (&*format!("{by_volume} --force"), 2),
            (&*format!("detach {}", night.old_node()), 2),
            ("detach pvc/none", 1),
        ] {
            assert_eq!(night.run(line).await.code, Some(code), "{line}");
        }

        night.assert_untouched();
    });
}

#[test]
fn an_attachment_whose_disk_is_gone_already_is_removed_with_no_attacher() {
    once(async {
        let night = Night::new().await;
        night.stop_attacher();
        night.cordon(&night.old).await;
        night.ec2.terminate(night.old.instance);
        night.ec2.delete_volume(night.db.volume);

        let (code, report) = night.ask(&format!("detach {} --yes", night.claim())).await;

        assert_eq!(
            (code, &report["actions"]),
            (
                0,
                &json!(["delete_pod", "delete_attachment", "drop_finalizer"])
            ),
            "{report:#}"
        );
        until("the attachment is gone", || {
            night.attachment(&night.db, &night.old).is_none()
        })
        .await;
        assert_eq!(night.ec2.sidecar_mutations(), []);
    });
}
