//! A detach for which the attacher cannot even call the driver.

use k8s_openapi::api::{
    core::v1::{PersistentVolume, Secret},
    storage::v1::{CSINode, VolumeAttachment},
};
use kube::ResourceExt;
use testbed::{
    client::DEFAULT_DEADLINE,
    cluster::{JsonApi, Mode, Shape, Workload, until},
    driver::Method,
    ec2::Mutation,
};

use crate::{runner::in_both_modes, scene::Scene};

#[derive(Clone, Copy)]
enum Missing {
    Volume,
    Secret,
    NodeId,
}

/// A workload whose attachment to `old` is being deleted when something goes missing.
async fn stranded(mode: Mode, missing: Missing) -> (Scene, Workload) {
    let scene = Scene::new(mode).await;
    let shape = Shape {
        needs_secret: true,
        ..Shape::default()
    };
    let app = scene.add(shape, "app").await;
    scene.stop_attacher();
    scene.drain_until_detaching(&app).await;
    match missing {
        Missing::Volume => {
            let volumes = scene.api::<PersistentVolume>();
            volumes.purge(&app.persistent_volume).await.unwrap();
        }
        Missing::Secret => scene.local::<Secret>().remove(&app.name).await.unwrap(),
        Missing::NodeId => {
            let name = scene.attachment(&app, &scene.old).unwrap().name_any();
            let attachments = scene.api::<VolumeAttachment>();
            let node_id = "csi.alpha.kubernetes.io/node-id";
            attachments.annotate(&name, node_id, None).await.unwrap();
            let csi_nodes = scene.api::<CSINode>();
            csi_nodes.remove(&scene.old.name).await.unwrap();
        }
    }
    let socket = match mode {
        Mode::Sidecar => scene.product.socket(),
        Mode::Standalone | Mode::AllDrivers => scene.driver.socket().to_owned(),
    };
    scene.restart_attacher(&socket, DEFAULT_DEADLINE);
    (scene, app)
}

async fn assert_finalizer_dropped(scene: &Scene, app: &Workload) {
    scene.decision("drop_finalizer").await;
    until("the attachment is gone", || {
        scene.attachment(app, &scene.old).is_none()
    })
    .await;
    assert!(!scene.ec2.holders(app.volume).contains(&scene.old.instance));
    let volume = scene
        .api::<PersistentVolume>()
        .get_opt(&app.persistent_volume)
        .await
        .unwrap();
    assert!(volume.is_none_or(|it| it.annotations().contains_key("csi-unstick/late-detaches")));
    let (calls, volume) = (scene.driver.calls_of(Method::Unpublish), app.volume);
    assert!(calls.iter().all(|it| it.volume != volume.to_string()));
}

async fn is_detached_from_a_stopped_machine(mode: Mode, missing: Missing) {
    let (scene, app) = stranded(mode, missing).await;

    scene.stop_old();

    assert_finalizer_dropped(&scene, &app).await;
    let detach = Mutation::Detach(app.volume, scene.old.instance);
    assert_eq!(scene.ec2.sidecar_mutations(), [detach]);
}

#[test]
fn with_the_secret_missing_we_detach_and_drop_the_finalizer() {
    in_both_modes(async |mode| is_detached_from_a_stopped_machine(mode, Missing::Secret).await);
}

#[test]
fn with_the_persistent_volume_missing_we_detach_and_drop_the_finalizer() {
    in_both_modes(async |mode| is_detached_from_a_stopped_machine(mode, Missing::Volume).await);
}

#[test]
fn with_the_node_id_missing_we_detach_and_drop_the_finalizer() {
    in_both_modes(async |mode| is_detached_from_a_stopped_machine(mode, Missing::NodeId).await);
}

#[test]
fn the_finalizer_stays_for_as_long_as_a_running_machine_has_the_disk() {
    in_both_modes(async |mode| {
        let (scene, app) = stranded(mode, Missing::Secret).await;

        scene.assert_held_back("holder_may_write").await;
        assert!(scene.attachment(&app, &scene.old).is_some());

        scene.ec2.release(app.volume);
        assert_finalizer_dropped(&scene, &app).await;
        scene.assert_untouched();
    });
}
