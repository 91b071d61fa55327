//! `explain` follows a volume from its pod to its disk, and names what we do not cure.

use std::{os::unix::fs::symlink, time::Duration};

use k8s_openapi::api::{
    core::v1::{Node, PersistentVolume, Pod},
    storage::v1::CSINode,
};
use serde_json::{Value, json};
use testbed::{
    cluster::{JsonApi, Shape, poll},
    ec2::Fault,
    sidecar::Program,
};

use super::{Night, OnCall};
use crate::{runner::once, scene::assert_mentions};

fn each<'a>(list: &'a Value, field: &'a str) -> Vec<&'a str> {
    let items = list.as_array().unwrap().iter();
    items.map(|it| it[field].as_str().unwrap()).collect()
}

impl Night {
    /// A pod that the scheduler never sees.
    async fn pin(&self, name: &str, claim: &str, node: &str) {
        let mut spec = self.pod_spec(Shape::default(), &self.new);
        spec["nodeName"] = node.into();
        spec["volumes"] = json!([{"name": "data", "persistentVolumeClaim": {"claimName": claim}}]);
        let pod = json!({"metadata": {"name": name}, "spec": spec});
        self.local::<Pod>().add(pod).await.unwrap();
    }

    async fn explained_by(&self, subject: &str, problem: &str) -> Value {
        poll(&format!("{subject} is explained by {problem}"), || async {
            let (_, mut report) = self
                .ask(&format!("explain {subject} --stuck-after 1ms"))
                .await;
            let volume = report["volumes"][0].take();
            each(&volume["findings"], "problem")
                .contains(&problem)
                .then_some(volume)
        })
        .await
    }
}

#[test]
fn every_name_for_a_volume_leads_to_the_same_chain() {
    once(async {
        let night = Night::new().await;
        let db = &night.db;
        for subject in [
            format!("pod/{}", db.pod),
            night.claim(),
            format!("pv/{}", db.persistent_volume),
            night.old_node(),
            db.volume.to_string(),
            format!("aws://eu-west-1a/{}", db.volume),
        ] {
            let (code, report) = night.ask(&format!("explain {subject}")).await;
            let volume = &report["volumes"][0];
            assert_eq!((code, &volume["findings"]), (0, &json!([])), "{subject}");
            let kinds =
                "Pod PersistentVolumeClaim PersistentVolume VolumeAttachment Node Instance Disk";
            assert_eq!(each(&volume["chain"], "kind").join(" "), kinds);
        }
        for (subject, code, words) in [
            ("pod/nobody", 1, "there is no pod"),
            ("pvc/nothing", 1, "there is no claim"),
            ("pv/nothing", 1, "there is no PersistentVolume"),
            ("node/nowhere", 1, "there is no node"),
            ("deploy/db", 1, "there is no pod of a Deployment"),
            ("nothing", 1, "goes by 'nothing'"),
            ("pod/a?b", 2, "expected a Kubernetes name"),
            ("pod/a --context nowhere", 2, "nowhere"),
        ] {
            let output = night.run(&format!("explain {subject}")).await;
            assert_eq!(
                (output.code, &*output.stdout),
                (Some(code), ""),
                "{subject}"
            );
            assert_mentions(&output.stderr, words);
        }

        night.ec2.release(db.volume);

        let directory = tempfile::tempdir().unwrap();
        let plugin = directory.path().join("kubectl-unstick");
        symlink(env!("CARGO_BIN_EXE_csi-unstick"), &plugin).unwrap();
        let plugin =
            Program::new(plugin, &night.ec2).env("KUBECONFIG", night.plane.admin_kubeconfig());
        let screen = plugin
            .run([
                "-n",
                &night.namespace,
                "explain",
                &night.claim(),
                "--cloud=aws",
            ])
            .await
            .stdout;
        let marked = screen
            .lines()
            .filter_map(|it| it.strip_prefix("! ")?.split(' ').next());
        assert_eq!(
            marked.collect::<Vec<_>>(),
            ["VolumeAttachment", "Disk"],
            "{screen}"
        );
        assert_mentions(&screen, "run: kubectl unstick reattach pv/");
        assert_mentions(
            &plugin.run(["status", "--help"]).await.stdout,
            "Usage: kubectl unstick status",
        );
    });
}

#[test]
fn a_drift_gets_its_verdict_though_the_listed_heartbeat_ages_while_the_cloud_is_read() {
    once(async {
        let night = Night::new().await;
        night.ec2.release(night.db.volume);
        night.ec2.inject(Fault::delay(Duration::from_secs(4)));
        let heard_at = night.old.last_heartbeat().unwrap();
        tokio::time::sleep_until((heard_at + Duration::from_secs(5)).into()).await;

        let (_, report) = night.ask(&format!("explain {}", night.claim())).await;

        let finding = &report["volumes"][0]["findings"][0];
        assert_eq!(finding["reason"], "mark_detached", "{report}");
    });
}

#[test]
fn what_we_do_not_cure_is_named() {
    once(async {
        let night = Night::new().await;
        let (claim, driver, new) = (night.claim(), &night.driver_name, &night.new);
        let (registrations, volumes) = (night.api::<CSINode>(), night.api::<PersistentVolume>());
        let register = async |drivers: Value| {
            registrations
                .merge(&new.name, json!({"spec": {"drivers": []}}))
                .await
                .unwrap();
            registrations
                .merge(&new.name, json!({"spec": {"drivers": drivers}}))
                .await
                .unwrap();
        };

        night.pin("rival", &night.db.claim, &new.name).await;
        let volume = night.explained_by(&claim, "two_pods").await;
        assert_eq!(volume["findings"][0]["verdict"], Value::Null);

        let id = new.instance.to_string();
        register(json!([{"name": driver, "nodeID": id, "allocatable": {"count": 0}}])).await;
        night.explained_by(&claim, "no_free_slot").await;

        register(json!([{"name": driver, "nodeID": night.ec2.launch().to_string()}])).await;
        night.explained_by(&claim, "node_id_mismatch").await;

        register(json!([])).await;
        night.explained_by(&claim, "driver_unregistered").await;

        let zone =
            json!({"key": "kubernetes.io/hostname", "operator": "In", "values": [night.old.name]});
        let affinity = json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [zone]}]}});
        let patch = json!({"spec": {"nodeAffinity": affinity}});
        volumes
            .merge(&night.db.persistent_volume, patch)
            .await
            .unwrap();
        night.explained_by(&claim, "wrong_zone").await;

        night.old.partition();
        night
            .pin("neighbour", &night.db.claim, &night.old.name)
            .await;
        let (nodes, unlisted) = (night.api::<Node>(), json!({"volumesAttached": []}));
        nodes.merge_status(&night.old.name, unlisted).await.unwrap();
        night.explained_by(&claim, "not_in_node_status").await;

        let name = night.global_name("in-tree");
        let spec = json!({"accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1Gi"}, "cinder": {"volumeID": "x"}});
        volumes
            .add(json!({"metadata": {"name": name}, "spec": spec}))
            .await
            .unwrap();
        night.explained_by(&format!("pv/{name}"), "in_tree").await;
        volumes.purge(&name).await.unwrap();
    });
}
