//! A node whose machine is dead gives up its pods and volumes.

use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use serde_json::json;
use testbed::{
    cluster::{JsonApi, Shape, is_pod_ready, until},
    ec2::{Detach, InstanceState},
};

use crate::{
    runner::in_both_modes,
    scene::{SHORTEST_GRACE, Scene, assert_mentions},
};

#[test]
fn a_stopped_node_is_tainted_and_then_loses_the_pods_that_use_our_volumes() {
    in_both_modes(async |mode| {
        let scene = Scene::new(mode).await;
        let attachment = scene.attachment(&scene.db, &scene.old).unwrap().name_any();
        let db = scene.pods.get(&scene.db.pod).unwrap();
        let diskless = json!({
            "metadata": {"name": "diskless", "ownerReferences": db.owner_references()},
            "spec": scene.pod_spec(Shape::default(), &scene.old),
        });
        scene.local::<Pod>().add(diskless).await.unwrap();
        until("the pod without a volume runs", || {
            scene
                .pods
                .get("diskless")
                .is_some_and(|it| is_pod_ready(&it))
        })
        .await;

        scene.stop_old();

        scene.assert_fails_over().await;
        let taint = scene.taint().expect("the Node is tainted");
        assert_eq!(taint.value.as_deref(), Some("csi-unstick"));
        assert_eq!(taint.effect, "NoSchedule");
        let node = scene.nodes.get(&scene.old.name).unwrap();
        assert_mentions(&node.annotations()["csi-unstick/released"], attachment);
        assert_eq!(scene.targets("patch", "nodes"), [scene.old.name.as_str()]);
        assert!(scene.requests("patch", "nodes")[0].at < scene.requests("delete", "pods")[0].at);
        assert_eq!(scene.ec2.sidecar_mutations(), [], "the driver detaches");
    });
}

#[test]
fn a_release_is_on_record_where_people_look() {
    in_both_modes(async |mode| {
        let scene = Scene::new(mode).await;

        scene.ec2.terminate(scene.old.instance);

        scene.assert_fails_over().await;
        for (kind, name, reason) in [
            ("Node", &scene.old.name, "Taint"),
            ("PersistentVolumeClaim", &scene.db.claim, "Taint"),
            ("Pod", &scene.db.pod, "DeletePods"),
        ] {
            let message = scene.event(kind, name, reason).await.message.unwrap();
            assert_mentions(&message, scene.old.instance);
            assert_mentions(&message, "terminated");
        }
        assert_eq!(scene.decision("taint").await.node, scene.old.name);
        for (name, labels, value) in [
            ("csi_unstick_actions_total", &[("action", "taint")][..], 1.0),
            ("csi_unstick_recovery_seconds_count", &[], 1.0),
            ("csi_unstick_stuck_volumes", &[], 0.0),
        ] {
            scene.metric_becomes(name, labels, value).await;
        }
    });
}

#[test]
fn a_deleted_node_loses_its_pods_and_then_its_volume_attachments() {
    in_both_modes(async |mode| {
        let scene = Scene::new(mode).await;
        let attachment = scene.attachment(&scene.db, &scene.old).unwrap().name_any();

        scene.ec2.terminate(scene.old.instance);
        scene.delete_old_node().await;

        scene.assert_fails_over().await;
        assert_eq!(scene.targets("delete", "volumeattachments"), [attachment]);
        let first = |resource| scene.requests("delete", resource)[0].at;
        assert!(first("pods") < first("volumeattachments"));
    });
}

#[test]
fn a_machine_stuck_shutting_down_under_a_finalizer_loses_its_disk_before_its_pod() {
    in_both_modes(async |mode| {
        let scene = Scene::with_flags(mode, &SHORTEST_GRACE).await;
        let finalizer = json!({"metadata": {"finalizers": ["karpenter.sh/termination"]}});
        let nodes = scene.api::<Node>();
        nodes.merge(&scene.old.name, finalizer).await.unwrap();
        let (volume, grace) = (scene.db.volume, Duration::from_secs(10));
        scene.ec2.set_detach(volume, Detach::BusyUntilForced);

        let dying_since = Instant::now();
        scene.old_becomes(InstanceState::ShuttingDown);
        scene.delete_old_node().await;
        scene.drain(&scene.db, &scene.old).await;

        let plain_at = scene.time_of(scene.plain()).await;
        let forced_at = scene.time_of(scene.forced()).await;
        scene.assert_fails_over().await;
        assert!(plain_at >= dying_since + grace);
        assert!(forced_at >= plain_at + grace);
        let mutations = scene.ec2.sidecar_mutations();
        assert_eq!(mutations, [scene.plain(), scene.forced()]);
        let forced_at = jiff::Timestamp::now() - forced_at.elapsed();
        assert!(forced_at < scene.requests("patch", "nodes")[0].at);
    });
}

#[test]
fn a_dying_machine_keeps_its_pod_for_as_long_as_it_keeps_the_disk() {
    in_both_modes(async |mode| {
        let scene = Scene::with_flags(mode, &SHORTEST_GRACE).await;
        scene.ec2.set_detach(scene.db.volume, Detach::NeverFinishes);

        scene.old_becomes(InstanceState::Stopping);

        scene.decision("force_pending").await;
        assert_eq!(scene.requests("patch", "nodes"), []);
        assert_eq!(scene.requests("delete", "pods"), []);
        scene.ec2.set_detach(scene.db.volume, Detach::Works);
        scene.ec2.release(scene.db.volume);
        scene.assert_fails_over().await;
    });
}

#[test]
fn bare_and_tolerating_pods_are_reported_and_left() {
    in_both_modes(async |mode| {
        let scene = Scene::new(mode).await;
        let bare = Shape {
            bare: true,
            ..Shape::default()
        };
        let tolerant = Shape {
            tolerates_out_of_service: true,
            ..Shape::default()
        };
        let left = tokio::join!(scene.add(bare, "bare"), scene.add(tolerant, "tolerant"));

        scene.stop_old();

        let detail = scene.decision("pods_left").await.detail;
        scene.assert_fails_over().await;
        for workload in [left.0, left.1] {
            assert_mentions(&detail, &workload.pod);
            scene.event("Pod", &workload.pod, "PodsLeft").await;
            assert_eq!(scene.ec2.holders(workload.volume), [scene.old.instance]);
        }
    });
}
