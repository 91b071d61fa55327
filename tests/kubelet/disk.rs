//! A disk that vanishes or fails. It is staged again only once no pod has its dead mount.

use kube::ResourceExt;
use testbed::{
    cluster::until_some,
    node::{Disk, Method},
};

use crate::{
    scene::{Scene, VOLUME},
    writer::{PLAIN, STATEFUL, uid},
};

pub async fn a_stateful_set_gets_its_pulled_disk_back_unformatted() {
    let (scene, disk) = Scene::start(&[]).await.with_disk(Disk::as_ext4).await;
    let (db, old) = scene.deploy("db", STATEFUL).await;
    let uuid = file_system_uuid(&scene).await;

    disk.pull();

    scene.until_event(&old, "VolumeMountDead").await;
    scene.successor(db, &old).await;
    scene.writes(db).await;
    assert_eq!(scene.evicted(), [old.name_any()]);
    assert_staged_afresh(&scene, &uuid).await;
    scene.delete(db).await;
    scene.until_nothing_is_left().await;
}

/// If the new pod is on the node before the old one has left, kubelet never unstages the volume.
pub async fn a_deployment_gets_its_pulled_disk_back_on_the_same_node() {
    let (scene, disk) = Scene::start(&[]).await.with_disk(Disk::as_ext4).await;
    let (web, old) = scene.deploy("web", PLAIN).await;
    let uuid = file_system_uuid(&scene).await;

    let overlap = async {
        disk.pull();
        let replacement = || scene.pod(web).filter(|pod| uid(pod) != uid(&old));
        let new = until_some("a second pod is made", replacement).await;
        let refusal = scene.until_event(&new, "FailedMount").await;
        assert_eq!(stagings(&scene), [Method::Stage]);
        refusal.message.unwrap()
    };
    let refusal = scene.with_slow_shutdown(overlap).await;

    assert!(refusal.contains("once its pods have left"), "{refusal}");
    scene.successor(web, &old).await;
    scene.writes(web).await;
    assert_eq!(scene.evicted(), [old.name_any()]);
    assert_eq!(scene.logged("restaged"), 1);
    assert_staged_afresh(&scene, &uuid).await;
    scene.delete(web).await;
    scene.until_nothing_is_left().await;
}

/// The device is there and can be read, so only the file system shows that it has stopped.
pub async fn two_pods_write_again_after_ext4_has_turned_read_only() {
    let (mut scene, disk) = Scene::start(&[]).await.with_disk(Disk::as_ext4).await;
    let ((web, old), (db, other)) =
        tokio::join!(scene.deploy("web", PLAIN), scene.deploy("db", STATEFUL));
    let uuid = file_system_uuid(&scene).await;

    scene.kill_sidecar();
    disk.pull();
    // A failed write of data stops nothing, but one of the journal does.
    let script = r#"mkdir "$1/lost" || true; ! sync "$1""#;
    scene.host.sh(script, &[&scene.staging_path()]).await;
    disk.put_back();
    scene.restart_sidecar();

    let event = scene
        .until_event(&old, "VolumeMountDead")
        .await
        .message
        .unwrap();
    assert!(event.contains("read-only after errors"), "{event}");
    for (writer, old) in [(web, &old), (db, &other)] {
        scene.successor(writer, old).await;
        scene.writes(writer).await;
    }
    assert_staged_afresh(&scene, &uuid).await;
}

/// Of the file system that is staged.
async fn file_system_uuid(scene: &Scene) -> String {
    let script = r#"blkid --probe -s UUID -o value "$(findmnt -no SOURCE --mountpoint "$1")""#;
    let uuid = scene.host.sh(script, &[&scene.staging_path()]).await;
    assert_ne!(uuid.trim(), "");
    uuid
}

fn stagings(scene: &Scene) -> Vec<Method> {
    let methods = scene.driver.calls().into_iter().map(|call| call.method);
    methods
        .filter(|it| matches!(it, Method::Stage | Method::Unstage))
        .collect()
}

async fn assert_staged_afresh(scene: &Scene, uuid: &str) {
    assert_eq!(
        stagings(scene),
        [Method::Stage, Method::Unstage, Method::Stage]
    );
    assert_eq!(scene.driver.times_formatted(VOLUME), 1);
    assert_eq!(file_system_uuid(scene).await, uuid);
    scene.assert_no_harm().await;
}
