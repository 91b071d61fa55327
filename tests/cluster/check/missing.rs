//! `check` passes nothing that is missing, or that it could not look at.

use testbed::{cluster::until, ec2::Detach};

use super::*;

#[test]
fn an_account_or_a_driver_that_does_not_exist_fails_and_one_that_cannot_be_read_warns() {
    once(async {
        let scene = Scene::new(None).await;
        let cluster = &scene.cluster;
        let mut spec = scene.controller();
        (spec["initContainers"][0]["args"].as_array_mut().unwrap()).push(json!("--dry-run"));
        scene.install_controller(spec).await;
        let viewer = Account::for_person(&cluster.plane, cluster, &["csi-unstick-view"]).await;
        let viewing = scene.admin().env("KUBECONFIG", &viewer.kubeconfig);
        assert_finds(&check(&viewing).await, &[], &["lease", YOURS]);

        let misspelt = admin(cluster).args(["-n", &cluster.namespace, "--driver-name", "nosuch"]);
        let said = "the driver nosuch is registered on no node";
        assert_says(&check(&misspelt).await, 1, &[said]);

        // Its bindings stay, so an access review still allows everything.
        cluster
            .local::<ServiceAccount>()
            .remove("driver")
            .await
            .unwrap();
        let output = check(&viewing).await;
        assert_finds(&output, &["rights"], &["lease", YOURS]);
        assert_mentions(&output.stdout, "/driver does not exist");

        let roles = cluster.api::<k8s_openapi::api::rbac::v1::ClusterRole>();
        let name = cluster.global_name("csi-unstick-view-csi-unstick-view");
        let mut rules = roles.get(&name).await.unwrap().rules.unwrap();
        rules.retain(|it| it.resources != Some(vec!["serviceaccounts".to_owned()]));
        roles.merge(&name, json!({"rules": rules})).await.unwrap();
        let output = poll("the right is gone", || async {
            Some(check(&viewing).await).filter(|it| it.code == Some(0))
        })
        .await;
        assert_finds(&output, &[], &["rights", "lease", YOURS]);
        assert_mentions(&output.stdout, "cannot tell whether service account");
    });
}

#[test]
fn a_taint_that_a_controller_keeps_for_a_detach_is_only_a_warning() {
    once(async {
        let scene = crate::scene::Scene::new(Mode::Standalone).await;
        scene.ec2.set_detach(scene.db.volume, Detach::NeverFinishes);
        scene.stop_old();
        scene.is_detaching(&scene.db).await;
        let last = scene.old.last_heartbeat();
        scene.ec2.power_on(scene.old.instance);
        until("a heartbeat", || scene.old.last_heartbeat() != last).await;
        scene.decision("taint_kept").await;

        let program = for_driver(&scene).args(["-n", &scene.namespace, "--cloud=none"]);
        let output = check(&program).await;

        // The controller is no workload here.
        assert_finds(&output, &["installed"], &["coverage", "taints"]);
        assert_mentions(&output.stdout, "is being deleted");
    });
}
