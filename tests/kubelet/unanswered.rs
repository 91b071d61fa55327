//! What a person sees of a call that hangs in the driver.

use testbed::{
    cluster::{poll, until},
    node::{Method, Order},
    sidecar::{Output, Program},
};

use crate::{
    scene::{Scene, VOLUME},
    writer::PLAIN,
};

/// Kubelet would give the first call 2 minutes. A restart of the sidecar ends it at once.
pub async fn a_pods_event_gives_the_age_of_the_call_that_holds_the_drivers_lock() {
    let mut scene = Scene::start(&[]).await.with_bindfs().await;
    scene.driver.order(Method::Stage, Order::Block);
    let app = scene.launch("app", PLAIN).await;
    until("the driver has the call", || {
        !scene.driver.calls_of(Method::Stage, VOLUME).is_empty()
    })
    .await;

    scene.restart_sidecar_with(&[]).await;

    let pod = scene.pod(app).unwrap();
    let said = "code = Aborted desc = another operation holds the volume; csi-unstick: the driver has refused this volume's calls for ";
    poll("kubelet's Event gives the age", || async {
        let events = scene.events(&pod, "FailedMount").await.into_iter();
        events
            .flat_map(|it| it.message)
            .find(|it| it.contains(said))
    })
    .await;
    let status = status(&scene).await;
    assert_eq!(status.code, Some(3), "{status:?}");
    assert!(
        status.stdout.contains("mount_stuck") && status.stdout.contains(said),
        "{status:?}"
    );
    scene.driver.order(Method::Stage, Order::Work);
    scene.writes(app).await;
}

pub async fn status_finds_a_pod_whose_unmount_hangs() {
    let scene = Scene::start(&[]).await.with_bindfs().await;
    let (app, _) = scene.deploy("app", PLAIN).await;
    scene.driver.order(Method::Unpublish, Order::Block);

    let is_found = async {
        poll("status shows the unmount", || async {
            let status = status(&scene).await;
            (status.code == Some(3) && status.stdout.contains("unmount_stuck")).then_some(())
        })
        .await;
        scene.driver.order(Method::Unpublish, Order::Work);
    };
    tokio::join!(scene.delete(app), is_found);
}

async fn status(scene: &Scene) -> Output {
    let program = Program::without_cloud(crate::tested_binary());
    let program = program.env("KUBECONFIG", scene.plane.admin_kubeconfig());
    program
        .run([
            "status",
            "--cloud=none",
            "--stuck-after=1ms",
            "-n",
            &scene.namespace,
        ])
        .await
}
