//! The bed alone, without the product: it must behave as a real cluster does.

use k8s_openapi::api::core::v1::{Node, Pod};
use serde_json::json;
use testbed::{cluster::JsonApi, ec2::InstanceState};

use crate::{
    runner::once,
    scene::{OUT_OF_SERVICE, empty_cluster},
};

#[test]
fn a_drained_pod_takes_its_volume_along() {
    once(async {
        let cluster = empty_cluster().await;
        let (old, new) = tokio::join!(cluster.add_node("old"), cluster.add_node("new"));
        let db = cluster.deploy("db", &old).await;
        assert_eq!(cluster.mounted_on(db.volume), [old.instance]);

        cluster.drain(&db, &old).await;

        cluster.runs_on(&db, &new).await;
        assert_eq!(cluster.ec2.holders(db.volume), [new.instance]);
        assert_eq!(cluster.mounted_on(db.volume), [new.instance]);
    });
}

#[test]
fn a_partitioned_machine_keeps_its_mounts_until_it_stops() {
    once(async {
        let cluster = empty_cluster().await;
        let (old, new) = tokio::join!(cluster.add_node("old"), cluster.add_node("new"));
        let db = cluster.deploy("db", &old).await;

        // What a careless person does: the pod moves although the machine still runs.
        old.partition();
        let taint = json!({"key": OUT_OF_SERVICE, "effect": "NoSchedule"});
        let (nodes, patch) = (cluster.api::<Node>(), json!({"spec": {"taints": [taint]}}));
        nodes.merge(&old.name, patch).await.unwrap();
        cluster.local::<Pod>().remove(&db.pod).await.unwrap();
        cluster.runs_on(&db, &new).await;

        assert_eq!(cluster.mounted_on(db.volume).len(), 2);
        assert!(!old.is_alive(&old.mounts()[0]));
        cluster.ec2.set_state(old.instance, InstanceState::Stopped);
        assert_eq!(cluster.mounted_on(db.volume), [new.instance]);
    });
}
