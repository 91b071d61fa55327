//! On Google, where a machine's ID is a name that its successor takes, and a detach is abrupt.

use std::time::{Duration, Instant};

use k8s_openapi::api::{core::v1::PersistentVolume, storage::v1::VolumeAttachment};
use kube::ResourceExt;
use serde_json::json;
use testbed::{
    clouds::{
        Front,
        gce::{Gce, OTHER_ZONE, PROJECT},
    },
    cluster::{JsonApi, Mode},
    ec2::{InstanceState, StatusCheck},
};

use crate::{
    on_call::{Night, OnCall},
    runner::{in_both_modes, once},
    scene::{Scene, assert_mentions, cluster_in},
};

#[test]
fn a_preempted_machine_re_created_under_its_name_gets_its_disk_back_and_keeps_its_pod() {
    in_both_modes(async |mode| {
        let (cluster, gce) = cluster_in::<Gce>().await;
        let scene = Scene::in_cluster(cluster, mode, &[]).await;
        let pod = scene.pods.get(&scene.db.pod).unwrap().uid();

        scene.old_becomes(InstanceState::Stopped);
        let heir = scene.join(scene.old.name.clone(), gce.recreate(scene.old.instance));

        assert_eq!(gce.node_id(heir.instance), gce.node_id(scene.old.instance));
        assert_eq!(scene.runs_on(&scene.db, &heir).await.uid(), pod);
        scene.decision("mark_detached").await;
        scene.assert_untouched();
    });
}

#[test]
fn a_person_takes_a_claim_from_a_dying_machine_only_after_its_grace() {
    once(async {
        let night = Night::in_cluster(cluster_in::<Gce>().await.0, Default::default()).await;
        night
            .ec2
            .set_state(night.old.instance, InstanceState::Stopping);
        let detach = format!("detach {} --yes", night.claim());

        let (code, report) = night.ask(&format!("{detach} --timeout 15s")).await;
        assert_eq!(
            (code, &report["reason"]),
            (1, &"still_dying".into()),
            "{report:#}"
        );
        night.assert_untouched();

        let began = Instant::now();
        let (_, report) = night
            .ask(&format!("{detach} --force-after 10s --timeout 40s"))
            .await;
        assert_eq!(report["actions"][0], "delete_attachment", "{report:#}");
        let mut calls = night.ec2.calls().into_iter();
        let first = calls.find(|it| it.at > began && it.is_mutation()).unwrap();
        assert!(first.at >= began + Duration::from_secs(10));
    });
}

#[test]
fn status_says_when_some_disks_could_not_be_read() {
    once(async {
        let (cluster, gce) = cluster_in::<Gce>().await;
        let night = Night::in_cluster(cluster, Default::default()).await;
        night.stop_attacher();
        let (name, driver) = (night.global_name("far"), &night.driver_name);
        let handle = format!("projects/{PROJECT}/zones/{OTHER_ZONE}/disks/far");
        let volume = json!({"metadata": {"name": name}, "spec": {
            "accessModes": ["ReadWriteOnce"],
            "capacity": {"storage": "1Gi"},
            "claimRef": {"namespace": night.namespace, "name": "far"},
            "csi": {"driver": driver, "volumeHandle": handle},
        }});
        night.api::<PersistentVolume>().add(volume).await.unwrap();
        let attachment = json!({"metadata": {"name": name}, "spec": {
            "attacher": driver,
            "nodeName": night.new.name,
            "source": {"persistentVolumeName": name},
        }});
        night
            .api::<VolumeAttachment>()
            .add(attachment)
            .await
            .unwrap();
        gce.lose_zone(OTHER_ZONE);

        let (_, report) = night.ask("status").await;

        assert_mentions(&report["warnings"].to_string(), "on 1 of the disks");
    });
}

#[test]
fn a_silent_machine_whose_host_had_an_error_is_fenced_without_the_long_wait() {
    once(async {
        let cluster = cluster_in::<Gce>().await.0;
        let scene = Scene::in_cluster(cluster, Mode::Standalone, &["--fence"]).await;

        scene.hang_old(StatusCheck::System);

        let evidence = scene.decision("fence").await.evidence;
        assert_mentions(evidence.as_str().unwrap(), "its host had an error");
        scene.assert_fails_over().await;
    });
}
