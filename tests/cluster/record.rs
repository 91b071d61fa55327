//! What the controller leaves for an incident review, and what its dry run foretells.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::json;
use testbed::{
    cluster::{JsonApi, Mode, Shape, is_pod_ready, until, until_some},
    ec2::StatusCheck,
};

use crate::{
    runner::{in_both_modes, once},
    scene::{Scene, assert_mentions},
};

const CLAIM: &str = "PersistentVolumeClaim";

#[test]
fn a_fail_over_is_found_by_any_name_ends_as_done_and_is_timed_from_the_last_heartbeat() {
    once(async {
        let mut scene = Scene::new(Mode::Standalone).await;
        let attachment = scene.attachment(&scene.db, &scene.old).unwrap().name_any();
        scene.product.kill();
        scene.stop_old();
        // Once the other kubelet has been heard twice, a good part of the outage has passed unseen.
        for _ in 0..2 {
            let last = scene.new.last_heartbeat();
            until("a heartbeat", || scene.new.last_heartbeat() != last).await;
        }
        let heard = scene.old.last_heartbeat().unwrap();

        scene.product.restart().await;

        let (db, namespace) = (&scene.db, &scene.namespace);
        let plain = scene.time_of(scene.plain()).await;
        let event = scene.event(CLAIM, &db.claim, "Released").await;
        assert_mentions(&event.message.unwrap(), "the fail-over is done");
        scene.event("Node", &scene.old.name, "Released").await;
        scene.assert_fails_over().await;
        let mut lines = scene.product.decisions();
        lines.retain(|it| it.pods == format!("{namespace}/{}", db.pod));
        let steps = Vec::from_iter(lines.iter().map(|it| (&*it.verdict, &*it.reason)));
        assert_eq!(steps[..2], [("act", "taint"), ("act", "delete_pods")]);
        assert_eq!(steps.last(), Some(&("done", "released")));
        for line in &lines {
            assert_eq!(line.claims, format!("{namespace}/{}", db.claim));
            assert_eq!(line.pvs, db.persistent_volume);
            assert_eq!(line.volumes, db.volume.to_string());
            assert_eq!(line.machines, scene.old.instance.to_string());
            assert_eq!(line.attachments, attachment);
        }
        let metrics = scene.product.metrics().await;
        assert_eq!(metrics.sum("csi_unstick_recovery_seconds_count", &[]), 1.0);
        // The volume was freed between the driver's detach and now, however slow this machine is.
        let outage = (plain - heard).as_secs_f64() - 1.0..heard.elapsed().as_secs_f64();
        let counted = metrics.sum("csi_unstick_recovery_seconds_sum", &[]);
        assert!(outage.contains(&counted), "{counted} is not in {outage:?}");
    });
}

#[test]
fn an_attach_to_another_machine_than_the_provider_id_names_is_warned_of_once_and_goes_through() {
    in_both_modes(async |mode| {
        let scene = Scene::new(mode).await;
        let first = scene.add_node("reused").await;
        scene.ec2.terminate(first.instance);
        let heir = scene.join(first.name.clone(), scene.ec2.launch());
        until("the new kubelet is heard", || {
            heir.last_heartbeat().is_some()
        })
        .await;

        let web = scene.deploy("web", &heir).await;

        let event = scene.event("Pod", &web.pod, "NodeIdMismatch").await;
        assert_eq!(event.type_.as_deref(), Some("Warning"));
        let message = event.message.unwrap();
        assert_mentions(&message, format!("goes to {}", heir.instance));
        assert_mentions(&message, format!("providerID names {}", first.instance));
        until("the attach is on record", || {
            let attachment = scene.attachment(&web, &heir).unwrap();
            attachment
                .annotations()
                .contains_key("csi-unstick/attached")
        })
        .await;
        let mut lines = scene.product.decisions();
        lines.retain(|it| it.reason == "node_id_mismatch");
        let pods = Vec::from_iter(lines.into_iter().map(|it| it.pods));
        assert_eq!(pods, [format!("{}/{}", scene.namespace, web.pod)]);
    });
}

#[test]
fn a_dry_run_of_a_fence_lists_every_pod_that_the_stop_would_end() {
    once(async {
        let flags = ["--dry-run", "--fence"];
        let scene = Scene::with_flags(Mode::Standalone, &flags).await;
        let spec = scene.pod_spec(Shape::default(), &scene.old);
        let diskless = json!({"metadata": {"name": "diskless"}, "spec": spec});
        scene.local::<Pod>().add(diskless).await.unwrap();
        until("the pod without a volume runs", || {
            scene
                .pods
                .get("diskless")
                .is_some_and(|it| is_pod_ready(&it))
        })
        .await;
        let attachment = scene.attachment(&scene.db, &scene.old).unwrap().name_any();

        scene.old.partition();
        scene.ec2.impair(scene.old.instance, StatusCheck::Instance);

        let namespace = &scene.namespace;
        let line = until_some("the fence is foretold", || {
            scene
                .product
                .decisions()
                .into_iter()
                .find(|it| it.reason == "dry_run")
        })
        .await;
        let would = [
            format!("end these pods by the stop: {namespace}/db-0, {namespace}/diskless"),
            format!("delete these pods: {namespace}/db-0"),
            format!("have these VolumeAttachments deleted: {attachment}"),
        ];
        assert_eq!(line.would, would.join("; "));
        let event = scene.event("Node", &scene.old.name, "DryRun").await;
        assert_mentions(&event.message.unwrap(), &line.would);
        let event = scene.event("Pod", "diskless", "DryRun").await;
        assert_mentions(
            &event.message.unwrap(),
            format!("stop: {namespace}/diskless"),
        );
        scene.assert_untouched();
    });
}
