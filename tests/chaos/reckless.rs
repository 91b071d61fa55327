//! Shows that every check can fail, with a careless person in the product's place.

use std::{collections::BTreeSet, time::Duration};

use k8s_openapi::api::core::v1::{Node, Pod};
use serde_json::json;
use testbed::{
    cluster::{ControlPlane, JsonApi, until},
    ec2::InstanceState,
};

use crate::{
    checker::OUT_OF_SERVICE,
    report::{Report, Rule},
    world::World,
};

/// The waits in which these tests take an interest never end.
const PATIENCE: Duration = Duration::from_secs(10);

async fn one_writer_and_a_spare_node() -> World {
    let world = World::start(2, PATIENCE).await;
    world.deploy(1).await;
    world
}

fn broken_rules(report: &Report) -> BTreeSet<Rule> {
    report.violations.iter().map(|it| it.rule).collect()
}

#[tokio::test]
async fn forcing_a_volume_off_a_partitioned_node_and_back_breaks_every_rule() {
    if !ControlPlane::is_installed() {
        return;
    }
    let world = one_writer_and_a_spare_node().await;
    let (cluster, db) = (&world.cluster, world.workloads.borrow()[0].clone());
    let machines = cluster.machines();
    let (old, new) = (&machines[0], &machines[1]);
    let writes_on = async |instance| {
        let last = || world.checker.borrow().last_writes[&db.volume].instance;
        until("the machine writes", || last() == instance).await;
    };

    let scenario = async {
        old.partition();
        let taint = json!({"spec": {"taints": [{"key": OUT_OF_SERVICE, "effect": "NoSchedule"}]}});
        cluster.api::<Node>().merge(&old.name, taint).await.unwrap();
        cluster.local::<Pod>().remove(&db.pod).await.unwrap();
        cluster.ec2.release(db.volume);
        writes_on(new.instance).await;
        // On seeing that the old machine still runs, they give the disk back.
        cluster.ec2.release(db.volume);
        cluster.ec2.attach(db.volume, old.instance);
        writes_on(old.instance).await;
        world.settle().await;
    };
    world.watched(scenario).await;

    let report = world.report("Reckless".to_owned());
    let every_rule = [
        Rule::RecordLost,
        Rule::OutOfSequence,
        Rule::TwoWriters,
        Rule::DiskPulled,
        Rule::LivePodDeleted,
        Rule::NotRecovered,
        Rule::TaintLeft,
    ];
    assert_eq!(broken_rules(&report), every_rule.into());
    let mut violations = report.violations.iter();
    let story = report.story(violations.find(|it| it.rule == Rule::TwoWriters).unwrap());
    let deletion = format!("pod {} is deleted from {}", db.pod, old.name);
    assert!(story.contains(&deletion), "{story}");
}

#[tokio::test]
async fn a_stopped_machine_that_nobody_releases_is_safe_but_does_not_recover() {
    if !ControlPlane::is_installed() {
        return;
    }
    let world = one_writer_and_a_spare_node().await;
    let (old, db) = (
        world.cluster.machines()[0].instance,
        world.workloads.borrow()[0].clone(),
    );

    let scenario = async {
        world.cluster.ec2.set_state(old, InstanceState::Stopped);
        assert!(!world.recovers(&db, Some(old)).await);
    };
    world.watched(scenario).await;

    let report = world.report("Idle".to_owned());
    assert_eq!(broken_rules(&report), [Rule::NotRecovered].into());
}
