//! A pod whose disk was pulled keeps its volume stuck until the pod has gone.

use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use kube::ResourceExt;
use testbed::cluster::{JsonApi, Mode, Shape, Workload, until};

use crate::{
    runner::once,
    scene::{OPT_OUT, Scene},
};

const STUCK: &str = "csi_unstick_stuck_volumes";
const NEEDS_RESTART: [(&str, &str); 1] = [("reason", "pod_needs_restart")];

fn is_on_record(scene: &Scene, workload: &Workload, uid: &str) -> bool {
    let attachment = scene.attachment(workload, &scene.old);
    let record = (attachment.iter()).find_map(|it| it.annotations().get("csi-unstick/broken-pods"));
    record.is_some_and(|it| it.contains(uid))
}

#[test]
fn a_pod_that_is_left_on_a_dead_mount_counts_as_stuck_across_a_restart_until_it_has_gone() {
    once(async {
        let mut scene = Scene::new(Mode::Standalone).await;
        let shape = Shape {
            bare: true,
            ..Shape::default()
        };
        let (bare, moved) = tokio::join!(scene.add(shape, "bare"), scene.add(shape, "moved"));
        let (db, claims) = (scene.db.clone(), scene.local::<PersistentVolumeClaim>());
        let opted_out = claims.annotate(&db.claim, OPT_OUT, Some("true")).await;
        opted_out.unwrap();
        let broken =
            [&db, &bare, &moved].map(|it| (it, scene.pods.get(&it.pod).unwrap().uid().unwrap()));

        broken
            .iter()
            .for_each(|(it, _)| scene.ec2.release(it.volume));
        scene.ec2.attach(moved.volume, scene.new.instance);

        for (workload, uid) in &broken {
            until("the pod is on record", || {
                is_on_record(&scene, workload, uid)
            })
            .await;
            scene.event("Pod", &workload.pod, "PodNeedsRestart").await;
        }
        scene.is_attached_again(&bare, &scene.old).await;
        assert_eq!(scene.ec2.holders(db.volume), []);
        // The person who took the other two puts them back.
        scene.ec2.release(moved.volume);
        scene.ec2.attach(moved.volume, scene.old.instance);
        scene.ec2.attach(db.volume, scene.old.instance);
        scene.metric_becomes(STUCK, &NEEDS_RESTART, 3.0).await;
        let mut writes = scene.product.logged("annotated");
        writes.retain(|it| it["annotation"] == "broken-pods");
        assert_eq!(writes.len(), 2, "one for each refusal: {writes:?}");

        scene.product.kill();
        scene.product.restart().await;
        scene.metric_becomes(STUCK, &NEEDS_RESTART, 3.0).await;
        scene.assert_untouched();

        for (workload, _) in &broken {
            scene.local::<Pod>().remove(&workload.pod).await.unwrap();
        }
        scene.metric_becomes(STUCK, &[], 0.0).await;
        until("the record is removed", || {
            !is_on_record(&scene, &db, &broken[0].1)
        })
        .await;
    });
}
