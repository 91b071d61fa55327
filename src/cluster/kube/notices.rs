//! The signs on a Node that someone is about to end its machine.

use k8s_openapi::api::core::v1::Node;

use super::fields;

/// The keys of the taints of Karpenter (since 1.0, and before), the cluster autoscaler, and AWS's
/// and Google's termination handlers.
const TAINTS: [&str; 8] = [
    "karpenter.sh/disrupted",
    "karpenter.sh/disruption",
    "ToBeDeletedByClusterAutoscaler",
    "aws-node-termination-handler/asg-lifecycle-termination",
    "aws-node-termination-handler/rebalance-recommendation",
    "aws-node-termination-handler/scheduled-maintenance",
    "aws-node-termination-handler/spot-itn",
    "cloud.google.com/impending-node-termination",
];

/// Kubelet joins it with its other errors in the Ready condition, and goes on renewing its Lease.
const SHUTTING_DOWN: &str = "node is shutting down";

pub fn of(node: &Node) -> Vec<&'static str> {
    let has_taint = |key: &&str| fields::taints(node).any(|it| it.key == *key);
    let message = fields::ready_condition(node).and_then(|it| it.message.as_deref());
    let is_deleting = node.metadata.deletion_timestamp.is_some();
    (TAINTS.into_iter().filter(has_taint))
        .chain(
            message
                .filter(|it| it.contains(SHUTTING_DOWN))
                .and(Some(SHUTTING_DOWN)),
        )
        .chain(is_deleting.then_some("the Node is being deleted"))
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    fn notices(node: Value) -> Vec<&'static str> {
        super::of(&serde_json::from_value(node).unwrap())
    }

    #[test]
    fn only_a_sign_that_the_machine_is_to_end_is_a_notice() {
        let tainted =
            |key| notices(json!({"spec": {"taints": [{"key": key, "effect": "NoSchedule"}]}}));
        assert_eq!(
            tainted("karpenter.sh/disrupted"),
            ["karpenter.sh/disrupted"]
        );
        assert_eq!(tainted("DeletionCandidateOfClusterAutoscaler"), [""; 0]);
        assert_eq!(tainted("node.kubernetes.io/unschedulable"), [""; 0]);

        let not_ready = |message| {
            let ready = json!({"type": "Ready", "status": "False", "message": message});
            notices(json!({"status": {"conditions": [ready]}}))
        };
        let both = "[PLEG is not healthy, node is shutting down]";
        assert_eq!(not_ready(both), ["node is shutting down"]);
        assert_eq!(not_ready("PLEG is not healthy"), [""; 0]);

        let deleted = json!({"metadata": {"deletionTimestamp": "2026-01-02T03:04:05Z"}});
        assert_eq!(notices(deleted), ["the Node is being deleted"]);
    }
}
