//! Finds our taint on a node that has come back, where it keeps new pods away.

use std::sync::Arc;

use serde::Serialize;

use super::controllers::{ControllerState, Controllers, Task};
use super::invocation::Invocation;
use crate::cluster::{NodeDetails, Snapshot};
use crate::safety::{Heartbeat, NodeName, Now};

/// Fields may be added, but never renamed or removed.
#[derive(Serialize)]
pub struct NodeFinding {
    pub node: NodeName,
    pub problem: &'static str,
    pub message: &'static str,
    pub next: String,
}

pub fn leftover_taints(
    snapshot: &Snapshot,
    controllers: &Controllers,
    invocation: &Invocation,
    now: Now,
) -> Vec<NodeFinding> {
    let is_back = |it: &NodeDetails| {
        it.heartbeat != it.released_after && !Heartbeat::dated(it.heartbeat, now).is_overdue(now)
    };
    let tainted = (snapshot.nodes.iter()).filter(|(_, it)| it.has_our_taint && is_back(it));
    let finding = |(name, node): (&NodeName, &Arc<NodeDetails>)| {
        let run = format!("run: {}", invocation.line(&format!("release node/{name}")));
        let task = Task {
            driver: node.released_for.as_deref(),
            ..Task::default()
        };
        NodeFinding {
            node: name.clone(),
            problem: "taint_left",
            message: "the node is back, but still has our out-of-service taint, so it gets no new pod",
            next: match controllers.for_task(task) {
                // A pause does not keep it from that.
                ControllerState::Running | ControllerState::Paused(_) => {
                    format!(
                        "the controller removes the taint within a minute; if it does not, {run}"
                    )
                }
                _ => run,
            },
        }
    };
    tainted.map(finding).collect()
}
