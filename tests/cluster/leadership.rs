//! One replica does the background work, and another takes over where it left off.

use testbed::{
    Code,
    client::DEFAULT_DEADLINE,
    cluster::{Mode, until},
    driver::Unpublish,
    ec2::InstanceState,
    sidecar::Sidecar,
};

use crate::{
    runner::{in_both_modes, once},
    scene::{Scene, decision_of, leads},
};

async fn leader_gauge(replica: &Sidecar) -> f64 {
    replica.metrics().await.sum("csi_unstick_leader", &[])
}

fn actions(replica: &Sidecar) -> Vec<String> {
    let decisions = replica.decisions().into_iter();
    let acts = decisions.filter(|it| it.verdict == "act");
    acts.map(|it| it.reason).collect()
}

/// A second replica. If it is a sidecar, the attacher beside it leads.
async fn add_follower(scene: &Scene, mode: Mode) -> Sidecar {
    let follower = scene.replica(mode, &[]).await;
    if mode == Mode::Sidecar {
        scene.restart_attacher(&follower.socket(), DEFAULT_DEADLINE);
    }
    follower
}

#[test]
fn a_release_is_finished_by_the_other_replica_when_the_leader_is_killed() {
    in_both_modes(async |mode| {
        let mut scene = Scene::new(mode).await;
        let follower = add_follower(&scene, mode).await;

        scene.stop_old_until_tainted().await;
        scene.product.kill();
        scene.ec2.clear_faults();

        assert_eq!(scene.requests("delete", "pods"), []);
        assert_eq!(leader_gauge(&follower).await, 0.0);
        scene.assert_fails_over().await;
        assert_eq!(actions(&follower), ["delete_pods"]);
        scene.ec2.power_on(scene.old.instance);
        scene.taint_is_removed().await;
    });
}

#[test]
fn a_leader_that_wakes_up_deposed_does_not_finish_its_release() {
    in_both_modes(async |mode| {
        let scene = Scene::new(mode).await;
        let follower = add_follower(&scene, mode).await;
        scene.stop_old_until_tainted().await;

        scene.product.freeze();
        leads(&follower).await;
        scene.product.thaw();

        until("the old leader steps down", || {
            !scene.product.logged("no longer leading").is_empty()
        })
        .await;
        scene.assert_fails_over().await;
        assert!(!actions(&scene.product).contains(&"delete_pods".to_owned()));
        assert_eq!(leader_gauge(&scene.product).await, 0.0);
        assert_eq!(leader_gauge(&follower).await, 1.0);
    });
}

#[test]
fn a_sidecar_only_forwards_while_a_standalone_controller_leads() {
    once(async {
        let scene = Scene::new(Mode::Standalone).await;
        let sidecar = add_follower(&scene, Mode::Sidecar).await;
        let fails = Unpublish::FailWhenGone(Code::NotFound);
        scene.driver.on_unpublish([fails]);

        scene.old_becomes(InstanceState::Terminated);

        decision_of(&sidecar, "standalone_active").await;
        scene.assert_fails_over().await;
        assert_eq!(scene.ec2.sidecar_mutations(), [scene.plain()]);
        assert_eq!(actions(&sidecar), [""; 0]);
    });
}
