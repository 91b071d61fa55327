//! A VolumeAttachment that outlives its pod and its claim, on a node that never reports the unmount.

use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use kube::ResourceExt;
use testbed::{
    cluster::{JsonApi, Shape, until},
    ec2::Action,
};

use crate::{runner::in_both_modes, scene::Scene};

#[test]
fn an_attachment_that_nothing_wants_goes_once_the_cloud_shows_that_it_holds_nothing() {
    in_both_modes(async |mode| {
        let scene = Scene::new(mode).await;
        let shape = Shape {
            bare: true,
            ..Shape::default()
        };
        let (detached, deleted) =
            tokio::join!(scene.add(shape, "detached"), scene.add(shape, "deleted"));
        let mut names = Vec::new();
        for it in [&detached, &deleted] {
            names.push(scene.attachment(it, &scene.old).unwrap().name_any());
            scene.old.never_unmount(it.volume);
            scene.local::<Pod>().remove(&it.pod).await.unwrap();
            let claims = scene.local::<PersistentVolumeClaim>();
            claims.remove(&it.claim).await.unwrap();
            until("the PV is Released", || {
                let status = scene
                    .volumes
                    .get(&it.persistent_volume)
                    .unwrap()
                    .status
                    .clone();
                status.unwrap().phase.as_deref() == Some("Released")
            })
            .await;
        }
        names.sort();

        // The sweep that finds this one also sees that the other is still attached.
        scene.ec2.release(deleted.volume);
        scene.ec2.delete_volume(deleted.volume);
        until("the deleted disk's attachment is gone", || {
            scene.attachment(&deleted, &scene.old).is_none()
        })
        .await;
        assert_eq!(scene.targets("delete", "volumeattachments").len(), 1);
        assert_eq!(scene.ec2.holders(detached.volume), [scene.old.instance]);
        let attaches = || {
            scene
                .ec2
                .calls()
                .iter()
                .filter(|it| it.is(Action::AttachVolume))
                .count()
        };
        let so_far = attaches();

        scene.ec2.release(detached.volume);

        until("the attachment is gone", || {
            scene.attachment(&detached, &scene.old).is_none()
        })
        .await;
        assert_eq!(scene.targets("delete", "volumeattachments"), names);
        assert_eq!(scene.decision("delete_unwanted").await.verdict, "act");
        assert_eq!(attaches(), so_far);
        for status in ["volumeattachments/status", "nodes/status"] {
            assert_eq!(scene.requests("patch", status), []);
        }
        assert_eq!(scene.ec2.sidecar_mutations(), []);
    });
}
