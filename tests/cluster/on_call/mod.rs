//! The commands for the person on call, in a cluster where no controller of ours need run.

mod all_clear;
mod detach;
mod explain;
mod pasting;
mod reattach;
pub mod record;
mod release;
mod several_nodes;
mod status;
mod typing;
mod who_acts;

use std::ops::Deref;

use k8s_openapi::api::core::v1::Node;
use serde_json::{Value, json};
use testbed::{
    cluster::{Cluster, JsonApi, Machine, Shape, Workload, poll, taints},
    ec2::InstanceState,
    sidecar::{Output, Program},
};

use crate::scene::{OUT_OF_SERVICE, empty_cluster, turn_to_set_up};

/// The StatefulSet `db` runs on the node `old`, and `new` is idle.
pub struct Night {
    pub old: Machine,
    pub new: Machine,
    pub db: Workload,
    cluster: Cluster,
}

impl Deref for Night {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

impl Night {
    async fn new() -> Self {
        Self::with(Shape::default()).await
    }

    async fn with(shape: Shape) -> Self {
        Self::in_cluster(empty_cluster().await, shape).await
    }

    pub async fn in_cluster(cluster: Cluster, shape: Shape) -> Self {
        let _turn = turn_to_set_up().await;
        let (old, new) = tokio::join!(cluster.add_node("old"), cluster.add_node("new"));
        let db = cluster.deploy_as(shape, "db", &old).await;
        Self {
            old,
            new,
            db,
            cluster,
        }
    }

    pub fn stop_old(&self) {
        self.ec2
            .set_state(self.old.instance, InstanceState::Stopped);
    }

    pub fn old_node(&self) -> String {
        format!("node/{}", self.old.name)
    }

    pub fn claim(&self) -> String {
        format!("pvc/{}", self.db.claim)
    }

    fn is_tainted(&self) -> bool {
        let node = self.nodes.get(&self.old.name).unwrap();
        taints(&node).any(|it| it.key == OUT_OF_SERVICE)
    }

    #[track_caller]
    pub fn assert_untouched(&self) {
        assert_eq!(self.ec2.sidecar_mutations(), []);
        assert_eq!(self.ec2.holders(self.db.volume), [self.old.instance]);
        assert!(!self.is_tainted());
        let (pod, attachment) = (
            self.pods.get(&self.db.pod),
            self.attachment(&self.db, &self.old),
        );
        assert_eq!(pod.unwrap().metadata.deletion_timestamp, None);
        assert_eq!(attachment.unwrap().metadata.deletion_timestamp, None);
    }
}

/// An administrator at a terminal, whose namespace is the scenario's.
pub trait OnCall {
    fn person(&self) -> Program;
    async fn run(&self, line: &str) -> Output;
    /// The exit code and the JSON.
    async fn ask(&self, line: &str) -> (i32, Value);
    /// Waits until `status` shows one stuck volume with this problem, and gives that finding.
    async fn stuck_with(&self, problem: &str, flags: &str) -> Value;
    /// Waits until `status` exits with 0.
    async fn is_all_clear(&self);
    /// Runs the command that a finding advises, which must work.
    async fn paste(&self, finding: &Value);
    async fn cordon(&self, machine: &Machine);
}

impl OnCall for Cluster {
    fn person(&self) -> Program {
        let program = Program::without_cloud(env!("CARGO_BIN_EXE_csi-unstick"));
        self.front
            .configure(program)
            .env("KUBECONFIG", self.plane.admin_kubeconfig())
            .env("CSI_UNSTICK_CLOUD", self.front.cloud())
            .env("CSI_UNSTICK_NAMESPACE", &self.namespace)
    }

    async fn run(&self, line: &str) -> Output {
        self.person().run(line.split_whitespace()).await
    }

    async fn ask(&self, line: &str) -> (i32, Value) {
        let output = self.run(&format!("{line} -o json")).await;
        let json = serde_json::from_str(&output.stdout);
        (
            output.code.unwrap(),
            json.unwrap_or_else(|_| panic!("{output:?}")),
        )
    }

    async fn stuck_with(&self, problem: &str, flags: &str) -> Value {
        poll(&format!("status shows {problem}"), || async {
            let (code, mut report) = self.ask(&format!("status {flags}")).await;
            if report["stuck"][0]["findings"][0]["problem"] != problem {
                tokio::time::sleep(std::time::Duration::from_secs(2)).await;
                return None;
            }
            assert_eq!(
                (code, report["stuck"].as_array().unwrap().len()),
                (3, 1),
                "{report:#}"
            );
            Some(report["stuck"][0]["findings"][0].take())
        })
        .await
    }

    async fn is_all_clear(&self) {
        poll("no volume is stuck", || async {
            (self.run("status").await.code == Some(0)).then_some(())
        })
        .await;
    }

    async fn paste(&self, finding: &Value) {
        let next = finding["next"].as_str().unwrap();
        let (_, line) = next.split_once("run: csi-unstick ").expect(next);
        let output = self.run(&format!("{line} --yes")).await;
        assert_eq!(output.code, Some(0), "{line}: {output:?}");
    }

    async fn cordon(&self, machine: &Machine) {
        let cordon = json!({"spec": {"unschedulable": true}});
        self.api::<Node>()
            .merge(&machine.name, cordon)
            .await
            .unwrap();
    }
}
