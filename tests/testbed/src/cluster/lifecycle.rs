//! Stand-ins for the programs that announce a machine's end and delete its Node.

use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use serde_json::json;
use tokio::time::sleep;

use super::{Cluster, JsonApi, Machine, is_node_ready, poll, taints};
use crate::ec2::{Action, Caller, InstanceState};

/// The cloud controller's `--node-monitor-period`.
pub const CLOUD_CONTROLLER_PERIOD: Duration = Duration::from_secs(5);

/// How often Karpenter looks at a Node whose drain is blocked.
const KARPENTER_PERIOD: Duration = Duration::from_secs(1);
const KARPENTER_FINALIZER: &str = "karpenter.sh/termination";

impl Cluster {
    /// Adds a NoSchedule taint, unless the Node has it or is gone.
    pub async fn taint(&self, machine: &Machine, key: &str) {
        let nodes = self.api::<Node>();
        poll("the Node is tainted", || async {
            let Some(node) = nodes.get_opt(&machine.name).await.ok()? else {
                return Some(());
            };
            let others = taints(&node).filter(|it| it.key != key).map(|it| json!(it));
            let all = Vec::from_iter(others.chain([json!({"key": key, "effect": "NoSchedule"})]));
            let metadata = json!({"resourceVersion": node.resource_version()});
            let patch = json!({"metadata": metadata, "spec": {"taints": all}});
            nodes.merge(&machine.name, patch).await.ok().map(drop)
        })
        .await;
    }

    /// The last word of a kubelet with graceful shutdown, whose pods do not end in time.
    pub async fn kubelet_shuts_down(&self, machine: &Machine) {
        machine.partition();
        let ready = json!({
            "type": "Ready",
            "status": "False",
            "reason": "KubeletNotReady",
            "message": "node is shutting down",
        });
        let (nodes, status) = (self.api::<Node>(), json!({"conditions": [ready]}));
        let reported = nodes.merge_status(&machine.name, status).await;
        reported.expect("a Node");
    }

    /// As the cloud controller's `MonitorNodes`: it asks only about a Node that is not Ready, and
    /// deletes it at once if its machine is terminated. Returns when it has done so.
    pub async fn run_cloud_controller(&self, machine: &Machine) {
        loop {
            match self.state_if_not_ready(machine).await {
                Some(InstanceState::Terminated) => break,
                Some(InstanceState::Stopped) => {
                    let shutdown = "node.cloudprovider.kubernetes.io/shutdown";
                    self.taint(machine, shutdown).await;
                }
                _ => {}
            }
            sleep(CLOUD_CONTROLLER_PERIOD).await;
        }
        let deleted = self.api::<Node>().remove(&machine.name).await;
        deleted.expect("a deleted Node");
    }

    /// What Karpenter does at a Spot warning, before its drain.
    pub async fn karpenter_gives_notice(&self, machine: &Machine) {
        let nodes = self.api::<Node>();
        let finalizer = json!({"metadata": {"finalizers": [KARPENTER_FINALIZER]}});
        nodes.merge(&machine.name, finalizer).await.expect("a Node");
        nodes.remove(&machine.name).await.expect("a Node");
        self.taint(machine, "karpenter.sh/disrupted").await;
    }

    /// As Karpenter's termination controller while a disruption budget blocks its drain: it lets the
    /// Node go once that is not Ready and its machine is terminated. The real one may see the
    /// termination up to a minute late, through a cache. Returns when the Node is gone.
    pub async fn run_karpenter(&self, machine: &Machine) {
        while self.state_if_not_ready(machine).await != Some(InstanceState::Terminated) {
            sleep(KARPENTER_PERIOD).await;
        }
        let deleted = self.api::<Node>().purge(&machine.name).await;
        deleted.expect("a deleted Node");
    }

    async fn state_if_not_ready(&self, machine: &Machine) -> Option<InstanceState> {
        (self.nodes.get(&machine.name)).filter(|it| !is_node_ready(it))?;
        let read = self.ec2.read(Caller::driver(), Action::DescribeInstances);
        Some(read.await.ok()?.instances.get(&machine.instance)?.state)
    }
}
