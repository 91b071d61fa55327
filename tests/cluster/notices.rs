//! A machine whose end is announced on its Node, and the race with whoever then deletes that Node.

use std::time::Duration;

use testbed::{
    cluster::{Mode, until},
    ec2::{Action, Fault, InstanceState},
};

use crate::{
    runner::once,
    scene::{Scene, assert_mentions},
};

#[test]
fn a_notice_has_the_cloud_asked_but_only_the_machines_end_releases_the_node() {
    once(async {
        let scene = Scene::new(Mode::Standalone).await;
        let reads = || scene.cloud_calls(Action::DescribeInstances).len();

        scene.karpenter_gives_notice(&scene.old).await;

        until("the cloud is asked again and again", || reads() >= 5).await;
        scene.old_becomes(InstanceState::ShuttingDown);
        let so_far = reads();
        until("it has been seen to shut down", || reads() >= so_far + 2).await;
        scene.assert_untouched();
        scene.ec2.terminate(scene.old.instance);
        let evidence = scene.decision("taint").await.evidence;
        assert_mentions(evidence.as_str().unwrap(), "notice: karpenter.sh/disrupted");
        scene.assert_fails_over().await;
    });
}

#[test]
fn kubernetes_still_detaches_at_once_if_the_node_is_deleted_right_after_our_first_step() {
    once(async {
        let scene = Scene::new(Mode::Sidecar).await;
        let slow = Fault::delay(Duration::from_secs(4)).on(Action::DescribeInstances);
        scene.ec2.inject(slow);
        scene.ec2.terminate(scene.old.instance);
        until("the volume is marked as unmounted", || {
            let status = scene.nodes.get(&scene.old.name).unwrap().status.clone();
            status
                .unwrap()
                .volumes_in_use
                .unwrap_or_default()
                .is_empty()
        })
        .await;

        scene.delete_old_node().await;

        scene.assert_fails_over().await;
        // On evidence this slow we may ask too, but only after Kubernetes has.
        let mut deletions = scene.requests("delete", "volumeattachments");
        deletions.retain(|it| it.status < 400);
        assert_eq!(deletions, []);
    });
}
