//! `--fence` stops a machine that runs while its kubelet is silent, and knows when not to.

use futures::future::join_all;
use k8s_openapi::api::core::v1::Node;
use serde_json::json;
use testbed::{
    cluster::{JsonApi, Mode, is_node_ready, until},
    ec2::{Action, Instance},
};

use crate::{
    runner::in_both_modes,
    scene::{Scene, assert_mentions, empty_cluster},
};

const FENCE: [&str; 3] = ["--fence", "--fence-after", "10s"];

async fn fencing(mode: Mode, more: &[&str]) -> Scene {
    Scene::with_flags(mode, &[&FENCE, more].concat()).await
}

fn with_local_disks(instance: &mut Instance) {
    instance.instance_type = "m6id.large";
}

/// Some refusals come at once. They must still stand when a fence would have been due.
async fn assert_never_fenced(scene: &Scene, reason: &str) {
    scene.decision(reason).await;
    until("the Node is not Ready", || {
        !is_node_ready(&scene.nodes.get(&scene.old.name).unwrap())
    })
    .await;
    let reads = || scene.cloud_calls(Action::DescribeInstances).len();
    let so_far = reads();
    until("the product has looked again", || reads() >= so_far + 2).await;
    scene.assert_untouched();
}

#[test]
fn a_partitioned_machine_is_stopped_before_its_pod_moves() {
    in_both_modes(async |mode| {
        let scene = fencing(mode, &[]).await;

        scene.old.partition();

        scene.decision("fence").await;
        assert!(!is_node_ready(&scene.nodes.get(&scene.old.name).unwrap()));
        scene.assert_fails_over().await;
        assert_eq!(scene.mounted_on(scene.db.volume), [scene.new.instance]);
        assert_eq!(scene.ec2.sidecar_mutations().len(), 1);
        let stop = &scene.cloud_calls(Action::StopInstances)[0].params;
        assert!(stop.names(scene.old.instance));
        assert!(stop.flag("Force") && stop.flag("SkipOsShutdown"));
        scene.event("Node", &scene.old.name, "Fence").await;
    });
}

#[test]
fn our_own_node_is_never_fenced() {
    in_both_modes(async |mode| {
        let cluster = empty_cluster().await;
        let own = format!("--node-name={}", cluster.global_name("old"));
        let scene = Scene::in_cluster(cluster, mode, &[&FENCE[..], &[&own]].concat()).await;

        scene.old.partition();

        assert_never_fenced(&scene, "fence_own_node").await;
    });
}

#[test]
fn a_control_plane_node_is_never_fenced() {
    in_both_modes(async |mode| {
        let scene = fencing(mode, &[]).await;
        let role = json!({"metadata": {"labels": {"node-role.kubernetes.io/control-plane": ""}}});
        let nodes = scene.api::<Node>();
        nodes.merge(&scene.old.name, role).await.unwrap();

        scene.old.partition();

        assert_never_fenced(&scene, "fence_control_plane").await;
    });
}

#[test]
fn a_machine_with_local_disks_is_not_fenced() {
    in_both_modes(async |mode| {
        let scene = fencing(mode, &[]).await;
        (scene.ec2).edit_instance(scene.old.instance, with_local_disks);

        scene.old.partition();

        let pending = scene.event("Node", &scene.old.name, "FencePending").await;
        assert_mentions(&pending.message.unwrap(), "--stop --fence-local-disks");
        scene.assert_held_back("fence_local_disks").await;
        assert_eq!(scene.cloud_calls(Action::DescribeInstanceTypes).len(), 1);
    });
}

#[test]
fn a_machine_with_local_disks_is_fenced_after_a_second_opt_in() {
    in_both_modes(async |mode| {
        let scene = fencing(mode, &["--fence-local-disks"]).await;
        (scene.ec2).edit_instance(scene.old.instance, with_local_disks);

        scene.old.partition();

        scene.assert_fails_over().await;
    });
}

#[test]
fn fencing_brakes_when_every_lease_stops_but_a_stopped_machine_is_still_released() {
    in_both_modes(async |mode| {
        let scene = fencing(mode, &[]).await;
        let brake = "csi_unstick_fence_brake";

        scene.old.partition();
        scene.new.partition();

        assert_never_fenced(&scene, "fence_brake").await;
        scene.metric_becomes(brake, &[], 1.0).await;
        scene.stop_old();
        scene.decision("delete_pods").await;
        scene.new.heal();
        scene.assert_fails_over().await;
        scene.metric_becomes(brake, &[], 0.0).await;
    });
}

#[test]
fn only_one_of_two_silent_machines_is_fenced() {
    in_both_modes(async |mode| {
        let scene = fencing(mode, &[]).await;
        // Two nodes in ten are too few for the brake.
        let names: Vec<_> = (2..10).map(|index| format!("spare{index}")).collect();
        join_all(names.iter().map(|name| scene.add_node(name))).await;

        scene.old.partition();
        scene.new.partition();

        scene.decision("fence_capped").await;
        scene.decision("delete_pods").await;
        assert_eq!(scene.cloud_calls(Action::StopInstances).len(), 1);
    });
}
