//! Every node is replaced in turn, as in an upgrade, and we count our reads of the cloud.

use std::time::{Duration, Instant};

use futures::future::join_all;
use k8s_openapi::api::{core::v1 as core, storage::v1::VolumeAttachment};
use serde_json::json;
use testbed::{
    cluster::{Cluster, JsonApi},
    ec2::{Bucket, InstanceState},
};
use tokio::time::{sleep, timeout};

use super::{
    fleet::{Fleet, Node},
    objects::NAMESPACE,
};

/// Between the drains of two nodes. With 500 nodes, a fifth are being replaced at any time.
const STAGGER: Duration = Duration::from_millis(400);
const DRAIN: Duration = Duration::from_secs(10);
const SHUTDOWN: Duration = Duration::from_secs(30);

/// One drain in this many is blocked, so its machine is terminated with its volumes on it.
const BLOCKED: u32 = 10;

const WINDOW: Duration = Duration::from_secs(10);

/// Every node gets its notice at the start, which is the most that an autoscaler could do.
pub async fn measure(cluster: &Cluster, fleet: &Fleet) {
    let (began, nodes) = (Instant::now(), cluster.api::<core::Node>());
    let notice =
        json!({"spec": {"taints": [{"key": "karpenter.sh/disrupted", "effect": "NoSchedule"}]}});
    for node in &fleet.nodes {
        nodes
            .merge(&node.name, notice.clone())
            .await
            .expect("a Node");
    }
    let replace = async |(node, number): (&Node, u32)| {
        sleep(STAGGER * number).await;
        let is_blocked = number.is_multiple_of(BLOCKED) && !node.disks.is_empty();
        let was_released = replace(cluster, fleet, node, is_blocked).await;
        is_blocked.then_some(was_released)
    };
    let outcomes = join_all(fleet.nodes.iter().zip(0..).map(replace)).await;
    let released = Vec::from_iter(outcomes.into_iter().flatten());

    let (took, calls) = (began.elapsed(), cluster.ec2.sidecar_calls());
    let reads = calls
        .iter()
        .filter(|it| it.at >= began && !it.is_mutation());
    let times = Vec::from_iter(reads.map(|it| it.at));
    let in_window = |start: &Instant| {
        times
            .iter()
            .filter(|it| (*start..*start + WINDOW).contains(*it))
            .count()
    };
    let busiest = times.iter().map(in_window).max().unwrap_or_default();
    let rate = |reads: usize, time: Duration| {
        let rate = reads as f64 / time.as_secs_f64();
        let share = 100.0 * rate / f64::from(Bucket::READS.per_second);
        format!("{rate:.1} ({share:.0}% of what EC2 allows)")
    };
    println!(
        "\nA rolling upgrade of {} nodes in {took:.0?}",
        fleet.nodes.len()
    );
    println!(
        "  Our reads a second: {}, and {} in the busiest {WINDOW:?}",
        rate(times.len(), took),
        rate(busiest, WINDOW)
    );
    println!(
        "  We released {} of the {} nodes whose drain was blocked",
        released.iter().filter(|it| **it).count(),
        released.len()
    );
}

/// Does the work of the autoscaler, the controller manager and the attacher. Returns whether we
/// deleted the node's pods.
async fn replace(cluster: &Cluster, fleet: &Fleet, node: &Node, is_blocked: bool) -> bool {
    let pods = cluster.within::<core::Pod>(NAMESPACE);
    let detach = async || {
        for disk in &node.disks {
            pods.remove(&disk.pod).await.expect("the pod is deleted");
            cluster.ec2.release(disk.volume);
            let (attachments, name) = (
                cluster.api::<VolumeAttachment>(),
                fleet.attachment(node, disk),
            );
            attachments
                .purge(&name)
                .await
                .expect("the attachment is deleted");
        }
    };
    sleep(DRAIN).await;
    if !is_blocked {
        detach().await;
    }
    fleet.end(node, InstanceState::ShuttingDown);
    sleep(SHUTDOWN).await;
    cluster.ec2.terminate(node.instance);
    let pod_is_deleted = async {
        while pods
            .get_opt(&node.disks[0].pod)
            .await
            .expect("a read")
            .is_some()
        {
            sleep(Duration::from_secs(1)).await;
        }
    };
    let released = is_blocked && timeout(SHUTDOWN, pod_is_deleted).await.is_ok();
    if is_blocked {
        detach().await;
    }
    let deleted = cluster.api::<core::Node>().remove(&node.name).await;
    deleted.expect("the Node is deleted");
    released
}
