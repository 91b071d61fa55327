//! One controller for every driver. It sees the whole cluster, so each test has a control plane of
//! its own, and puts several cases on it.

use k8s_openapi::api::{
    apps::v1::Deployment,
    coordination::v1::Lease,
    core::v1::{Node, Pod},
};
use kube::ResourceExt;
use serde_json::{Value, json};
use testbed::{
    Bed,
    cluster::{Cluster, JsonApi, Machine, Mode, Shape, Share, Workload, poll, taints, until},
    ec2::InstanceState,
    sidecar::Sidecar,
};

use crate::{
    chores::{admin, assert_says, report},
    runner::once,
    scene::{OUT_OF_SERVICE, SHORTEST_GRACE, Scene, assert_mentions, decision_of, leads},
};

async fn scene(flags: &[&str]) -> Scene {
    let bed = Bed::start(env!("CARGO_BIN_EXE_csi-unstick")).await;
    Scene::in_cluster(Cluster::alone(bed).await, Mode::AllDrivers, flags).await
}

fn only(share: Share) -> Shape {
    Shape {
        share: Some(share),
        has_no_disk: true,
        ..Shape::default()
    }
}

impl Scene {
    fn is_tainted(&self, machine: &Machine) -> bool {
        let node = self.nodes.get(&machine.name).unwrap();
        taints(&node).any(|it| it.key == OUT_OF_SERVICE)
    }

    fn stop(&self, machine: &Machine) {
        (self.ec2).set_state(machine.instance, InstanceState::Stopped);
    }

    /// So that every pod which moves goes to `new`.
    async fn cordon_all_but_new(&self) {
        for node in self
            .nodes
            .all()
            .iter()
            .filter(|it| it.name_any() != self.new.name)
        {
            let cordon = json!({"spec": {"unschedulable": true}});
            self.api::<Node>()
                .merge(&node.name_any(), cordon)
                .await
                .unwrap();
        }
    }

    async fn deploy_on_own_node(&self, share: Share, name: &str) -> (Machine, Workload) {
        let machine = self.add_node(name).await;
        let workload = self.deploy_as(only(share), name, &machine).await;
        (machine, workload)
    }

    async fn block_volumes_are_on_record(&self) {
        until("the second driver's attachments are on record", || {
            let mut all = self.attachments.all().into_iter();
            all.all(|it| {
                it.spec.attacher != self.block_driver
                    || it.annotations().contains_key("csi-unstick/machine")
            })
        })
        .await;
    }
}

async fn decision_on(replica: &Sidecar, machine: &Machine, reason: &str) {
    until(
        &format!("the product decides {reason} for {}", machine.name),
        || {
            (replica.logged("decision").iter())
                .any(|it| it["node"] == machine.name && it["reason"] == reason)
        },
    )
    .await;
}

#[test]
fn every_drivers_pods_leave_a_dead_machine_but_not_those_on_local_volumes() {
    once(async {
        let scene = scene(&SHORTEST_GRACE).await;
        let beside_a_disk = |share| Shape {
            share: Some(share),
            ..Shape::default()
        };
        let (both, cache, (files, web), (deleted, ceph), (dying, slow), (local, scratch)) = tokio::join!(
            scene.add(beside_a_disk(Share::Block), "both"),
            scene.add(beside_a_disk(Share::Local), "cache"),
            scene.deploy_on_own_node(Share::NfsClaim, "web"),
            scene.deploy_on_own_node(Share::Block, "ceph"),
            scene.deploy_on_own_node(Share::Block, "slow"),
            scene.deploy_on_own_node(Share::Local, "scratch"),
        );
        let efs = scene.deploy_as(only(Share::Claim), "efs", &files).await;
        scene.block_volumes_are_on_record().await;
        scene.cordon_all_but_new().await;

        for machine in [&scene.old, &files, &local] {
            scene.stop(machine);
        }
        scene.ec2.terminate(deleted.instance);
        scene.api::<Node>().remove(&deleted.name).await.unwrap();
        (scene.ec2).set_state(dying.instance, InstanceState::Stopping);

        for workload in [&scene.db, &both, &web, &efs, &ceph] {
            scene.runs_on(workload, &scene.new).await;
        }
        decision_on(&scene.product, &dying, "other_volumes").await;
        decision_on(&scene.product, &scene.old, "pods_left").await;
        assert_eq!(
            scene.targets("delete", "pods"),
            ["both-0", "ceph-0", "db-0", "efs-0", "web-0"]
        );
        assert!(!scene.is_tainted(&local) && !scene.is_tainted(&dying));
        assert_eq!(scene.ec2.sidecar_mutations(), []);
        for stays in [&cache, &scratch, &slow] {
            assert_eq!(
                scene
                    .pods
                    .get(&stays.pod)
                    .unwrap()
                    .metadata
                    .deletion_timestamp,
                None
            );
        }

        scene.stop(&dying);
        scene.runs_on(&slow, &scene.new).await;
        (scene.ec2).set_state(files.instance, InstanceState::Running);
        until("the taint is removed", || !scene.is_tainted(&files)).await;
    });
}

#[test]
fn a_drivers_own_controller_and_its_pause_are_respected() {
    once(async {
        let scene = scene(&[]).await;
        let (ceph, (paused, held)) = tokio::join!(
            scene.deploy_as(only(Share::Block), "ceph", &scene.old),
            scene.deploy_on_own_node(Share::Claim, "held"),
        );
        scene.cordon_all_but_new().await;
        let own = scene.replica(Mode::Sidecar, &[]).await;
        leads(&own).await;
        let handovers = || {
            scene
                .product
                .logged("a driver's own controller has come or gone")
        };
        until("the driver is left to its own controller", || {
            handovers().len() == 1
        })
        .await;
        let person = admin(&scene);
        let paused_driver = format!("held-share.{}", scene.driver_name);
        assert_says(
            &person.run(["pause", "--driver-name", &paused_driver]).await,
            0,
            &[],
        );

        scene.stop_old();
        scene.stop(&paused);

        scene.runs_on(&scene.db, &scene.new).await;
        scene.runs_on(&ceph, &scene.new).await;
        assert_eq!(scene.requests("delete", "pods").len(), 2);
        for replica in [&own, &scene.product] {
            let deletions = [("action", "delete_pod")];
            assert_eq!(
                replica
                    .metrics()
                    .await
                    .sum("csi_unstick_actions_total", &deletions),
                1.0
            );
        }
        decision_on(&scene.product, &paused, "paused").await;
        assert!(!scene.is_tainted(&paused));
        let stuck = report(&person.run(["status", "-o", "json"]).await, 3);
        assert_eq!(
            stuck["stuck"][0]["pods"],
            json!([format!("{}/held-0", scene.namespace)])
        );
        let finding = &stuck["stuck"][0]["findings"][0];
        assert_eq!(finding["controller"], "paused");
        assert_mentions(
            finding["next"].as_str().unwrap(),
            format!("release node/{}", paused.name),
        );

        // A person is not held by the pause, and leaves a taint that the controller removes.
        let released = person.run(["release", &paused.name, "--yes"]).await;
        assert_says(&released, 0, &["held-0 will be deleted"]);
        scene.runs_on(&held, &scene.new).await;
        (scene.ec2).set_state(paused.instance, InstanceState::Running);
        until("the taint is removed", || !scene.is_tainted(&paused)).await;

        // Whichever of the two set this taint, it goes once the driver's own controller has.
        drop(own);
        until("the driver is covered again", || handovers().len() == 2).await;
        scene.old_becomes(InstanceState::Running);
        scene.taint_is_removed().await;
    });
}

#[test]
fn a_node_is_judged_only_by_the_machine_that_it_is_known_to_be() {
    once(async {
        let scene = scene(&[]).await;
        let name = scene.global_name("reused");
        let first = scene.join_without_cloud_driver(name.clone(), scene.ec2.launch());
        until("the first machine has joined", || {
            first.last_heartbeat().is_some()
        })
        .await;
        scene.ec2.terminate(first.instance);
        let second = scene.join_without_cloud_driver(name.clone(), scene.ec2.launch());
        let ceph = scene.deploy_as(only(Share::Block), "ceph", &second).await;
        decision_of(&scene.product, "wrong_provider_id").await;

        // Only a disk of the cloud's would show that a machine is in our account.
        let was_read = |machine: &Machine| {
            (scene.ec2.sidecar_calls().iter()).any(|it| it.params.names(machine.instance))
        };
        let diskless = scene.add_node("diskless").await;
        until("a machine with no disk is read", || was_read(&diskless)).await;
        assert!(!was_read(&scene.old));

        second.partition();

        decision_on(&scene.product, &second, "unidentified").await;
        let refused = admin(&scene).run(["release", &name, "--yes"]).await;
        assert_says(&refused, 3, &["cannot tell which machine"]);
        scene.assert_nothing_removed();
        assert!(!scene.is_tainted(&second) && scene.local::<Pod>().get(&ceph.pod).await.is_ok());

        assert_check_tells_what_is_covered(&scene).await;
        #[cfg(feature = "qingcloud")]
        assert_another_platform_gets_its_own_reconciler(&scene).await;
    });
}

async fn assert_check_tells_what_is_covered(scene: &Scene) {
    let mut spec = scene.pod_spec(Shape::default(), &scene.new);
    spec["containers"] = json!([{"name": "csi-unstick", "image": "ours", "args": ["controller"]}]);
    let labels = json!({"app": "ours"});
    let deployment = json!({"metadata": {"name": "ours"}, "spec": {
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": spec},
    }});
    scene.local::<Deployment>().add(deployment).await.unwrap();

    let checks = poll("check finds the controller", || async {
        let output = admin(scene).run(["check", "-o", "json"]).await;
        let found: Value = serde_json::from_str(&output.stdout).unwrap();
        output.stdout.contains("platform aws").then_some(found)
    })
    .await;
    let row = |subject: &str, test: &str| {
        let mut rows = checks["checks"].as_array().unwrap().iter();
        let row = rows.find(|it| it["subject"] == subject && it["test"] == test);
        let row = row.unwrap_or_else(|| panic!("no {test} for {subject} in {checks:#}"));
        assert_eq!(row["status"], "ok", "{row}");
        row["message"].as_str().unwrap().to_owned()
    };
    let ours = format!("deployment/ours in {}", scene.namespace);
    assert_mentions(&row(&ours, "wired"), "standalone");
    assert_mentions(&row("platform aws", "lease"), "csi-unstick-all-drivers.aws");
    assert_mentions(&row("platform aws", "cloud_volumes"), "2 of 2");
    let coverage = |driver: &str| row(&format!("driver {driver}"), "coverage");
    assert_mentions(
        &coverage(&scene.driver_name),
        "covered: dead nodes on aws; stuck detaches and drift. Not covered: hung machines",
    );
    assert_mentions(
        &coverage(&scene.block_driver),
        "covered: dead nodes on aws. Not covered: hung machines (no fencing); stuck detaches and drift",
    );
}

#[cfg(feature = "qingcloud")]
async fn assert_another_platform_gets_its_own_reconciler(scene: &Scene) {
    let node = json!({"metadata": {"name": "elsewhere"}, "spec": {"providerID": "qingcloud://i-0a1b2c3d"}});
    scene.api::<Node>().add(node).await.unwrap();
    let leases = scene.within::<Lease>("kube-system");
    poll("its Lease is held", || async {
        let lease = leases.get("csi-unstick-all-drivers.qingcloud").await.ok()?;
        lease.spec?.holder_identity
    })
    .await;
}
