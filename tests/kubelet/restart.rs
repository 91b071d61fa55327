//! What a new container or a new pod finds after a client has died.

use crate::{
    scene::Scene,
    writer::{PLAIN, Shape, uid},
};

pub async fn a_sub_path_heals_when_its_container_restarts() {
    let scene = Scene::start(&[]).await.with_bindfs().await;
    let shape = Shape {
        sub_path: true,
        liveness_probe: true,
        ..PLAIN
    };
    let (app, pod) = scene.deploy("app", shape).await;

    scene.kill_client();

    let restarted = scene.writes_after_restart(app).await;
    assert_eq!(uid(&restarted), uid(&pod));
    assert_eq!(scene.evictions(), []);
    scene.assert_no_harm().await;
    let script = r#"ls "$1""#;
    assert_eq!(
        scene.host.sh(script, &[&scene.staging_path()]).await,
        "a part\n"
    );
    scene.delete(app).await;
    scene.until_nothing_is_left().await;
}

pub async fn a_container_that_cannot_start_on_a_dead_mount_starts_once_the_driver_is_back() {
    let mut scene = Scene::start(&[]).await.with_bindfs().await;
    let shape = Shape {
        liveness_probe: true,
        ..PLAIN
    };
    let (app, pod) = scene.deploy("app", shape).await;

    scene.kill_driver();
    scene.until_event(&pod, "Failed").await;
    scene.restart_driver();

    let restarted = scene.writes_after_restart(app).await;
    assert_eq!(uid(&restarted), uid(&pod));
    assert_eq!(scene.evictions(), []);
    scene.assert_no_harm().await;
}
