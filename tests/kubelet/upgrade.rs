//! An upgrade restarts kubelet and the storage plugin, and the FUSE clients die with them.

use kube::ResourceExt;
use testbed::{
    Code,
    cluster::until,
    host::{KUBELET_DIR, Namespaces},
    node::{Backend, Gluster, Method},
};

use crate::{
    scene::{Scene, VOLUME},
    writer::{FOLLOWER, Outcome, PLAIN, Shape, restart_count, uid},
};

pub async fn pods_on_glusterfs_write_again_after_everything_on_the_node_is_killed() {
    let gluster = Gluster::start();
    let mut scene = Scene::start(&[]).await;
    scene.provision(&as_seen_from_the_node(&gluster)).await;
    let ((follower, follower_pod), (probed, probed_pod), (plain, plain_pod)) = tokio::join!(
        scene.deploy("follower", FOLLOWER),
        scene.deploy(
            "probed",
            Shape {
                liveness_probe: true,
                ..PLAIN
            }
        ),
        scene.deploy("plain", PLAIN),
    );

    scene.host.kubelet.kill();
    scene.kill_sidecar();
    scene.kill_client();
    scene.kill_driver();
    for pod in [&follower_pod, &probed_pod, &plain_pod] {
        scene.until_a_write_fails(pod).await;
    }
    let plain_synced = scene.count(&plain_pod, Outcome::Synced);
    // The worst order: each finds that what it needs is not there yet.
    scene.host.kubelet.restart();
    scene.restart_sidecar();
    scene.restart_driver();

    let (new, _) = scene.deploy("new", PLAIN).await;
    scene.successor(plain, &plain_pod).await;
    scene.writes(plain).await;
    assert_eq!(scene.count(&plain_pod, Outcome::Synced), plain_synced);
    let restarted = scene.writes_after_restart(probed).await;
    assert_eq!(uid(&restarted), uid(&probed_pod));
    let untouched = scene.writes(follower).await;
    assert_eq!(uid(&untouched), uid(&follower_pod));
    assert_eq!(restart_count(&untouched), 0);

    scene
        .until_event(&follower_pod, "VolumeMountRepaired")
        .await;
    scene.until_event(&plain_pod, "PodEvicted").await;
    assert_eq!(scene.events(&follower_pod, "PodNeedsRestart").await, []);
    scene.assert_no_harm().await;

    futures::future::join_all([follower, probed, plain, new].map(|it| scene.delete(it))).await;
    scene.until_nothing_is_left().await;
    assert_eq!(scene.evicted(), [plain_pod.name_any()]);
}

/// The pod has two layers on it, and the driver has published at a path that kubelet does not know.
pub async fn a_repaired_pod_can_be_deleted_in_a_dry_run_and_once_the_sidecar_is_gone() {
    let mut scene = Scene::start(&[])
        .await
        .with_directory(Backend::FuseAtPublish)
        .await;
    let shape = Shape {
        sub_path: true,
        ..FOLLOWER
    };
    let ((first, _), (second, _)) =
        tokio::join!(scene.deploy("first", shape), scene.deploy("second", shape));
    scene.kill_client();
    until("it is repaired", || scene.logged("repaired") > 0).await;
    tokio::join!(scene.writes(first), scene.writes(second));

    scene.restart_sidecar_with(&["--dry-run"]).await;
    scene.delete(first).await;
    scene.remove_sidecar().await;
    scene.delete(second).await;

    assert_eq!(scene.mounts().len(), 0);
    until("no FUSE client is left", || {
        scene.driver.clients(VOLUME).is_empty()
    })
    .await;
}

fn as_seen_from_the_node(gluster: &Gluster) -> Backend {
    let mut backend = gluster.backend();
    if let Backend::Gluster { network_namespace } = &mut backend {
        *network_namespace = Namespaces::machine_proc(network_namespace);
    }
    backend
}

pub async fn a_repaired_sub_path_outlasts_a_kubelet_restart() {
    let mut scene = Scene::start(&[]).await.with_bindfs().await;
    let shape = Shape {
        sub_path: true,
        ..FOLLOWER
    };
    repair_and_restart_kubelet(&mut scene, shape).await;
}

pub async fn a_repaired_mount_made_at_publish_outlasts_a_kubelet_restart() {
    let mut scene = Scene::start(&[])
        .await
        .with_directory(Backend::FuseAtPublish)
        .await;
    repair_and_restart_kubelet(&mut scene, FOLLOWER).await;
}

/// A new kubelet rebuilds its state from the pods' directories, where it finds our layers.
async fn repair_and_restart_kubelet(scene: &mut Scene, shape: Shape) {
    let (app, pod) = scene.deploy("app", shape).await;
    scene.kill_client();
    scene.until_event(&pod, "VolumeMountRepaired").await;
    scene.writes(app).await;
    let (mounts, failures) = (scene.mounts(), scene.count(&pod, Outcome::Failed));
    let published = |scene: &Scene| {
        let calls = scene.driver.calls_of(Method::Publish, VOLUME).into_iter();
        calls.filter(|it| it.answer == Some(Code::Ok)).count()
    };
    let before = published(scene);

    scene.host.kubelet.restart();

    until("kubelet publishes again", || published(scene) > before).await;
    assert_eq!(restart_count(&*scene.writes(app).await), 0);
    assert_eq!(scene.count(&pod, Outcome::Failed), failures);
    assert_eq!(scene.mounts(), mounts);
    assert_eq!(scene.files_beneath_mount_points().await, [""; 0]);
    scene.delete(app).await;
    scene.until_nothing_is_left().await;
    let directory = scene.host.path(KUBELET_DIR).join("pods").join(uid(&pod));
    until("kubelet removes the pod's directory", || {
        !directory.exists()
    })
    .await;
}
