//! Which image the chart runs, and where the real scheduler puts it.

use k8s_openapi::api::{apps::v1::Deployment, core::v1::Node};
use serde_json::{Value, json};
use testbed::cluster::{
    Cluster, ControlPlane, JsonApi, ZONE_LABEL, is_deleting, is_pod_ready, until_some,
};

use super::{
    BINARY, apply, container_of,
    files::{render, try_render},
    is_installed, of_kind, strictly,
};

pub async fn the_chart_takes_an_image_with_a_tag_or_a_digest() {
    if !is_installed(&["helm"]) {
        return;
    }
    let [one, other] = [1, 2].map(|it| format!("sha256:{it:064}"));
    let (pinned, both) = (format!("host:5000/x@{one}"), format!("x:1.2@{one}"));
    let unversioned = format!("host:5000/x:{}", env!("CARGO_PKG_VERSION"));
    for (repository, tag, digest, expected) in [
        ("host:5000/x", "", "", Ok(&*unversioned)),
        ("host:5000/x", "1.2", "", Ok("host:5000/x:1.2")),
        ("host:5000/x", "1.2", &*one, Ok(&pinned)),
        ("host:5000/x:1.2", "", "", Ok("host:5000/x:1.2")),
        ("x:1.2", "1.2", "", Ok("x:1.2")),
        ("x:1.2", "", &one, Ok(&both)),
        (&pinned, "", "", Ok(&pinned)),
        (&both, "", &one, Ok(&both)),
        ("x:1.2", "1.3", "", Err("image.tag is \"1.3\"")),
        (&pinned, "1.2", "", Err("image.tag is \"1.2\"")),
        (&pinned, "", &other, Err("image.digest is another")),
        ("x:", "", "", Err("must be NAME")),
        ("x@sha256:abc", "", "", Err("must be NAME")),
    ] {
        let values = json!({"image": {"repository": repository, "tag": tag, "digest": digest}});
        match expected {
            Ok(image) => {
                let objects = render(values).await;
                let container = container_of(of_kind(&objects, "Deployment"), "csi-unstick");
                assert_eq!(container["image"], image);
            }
            Err(cause) => {
                let complaint = try_render(values).await.unwrap_err();
                assert!(complaint.contains(cause), "no {cause:?} in {complaint}");
            }
        }
    }
}

/// Applies the chart's Deployment, and returns the nodes of its pods once both are new and ready.
async fn roll_out(cluster: &Cluster, round: &str, node_affinity: Value) -> Vec<String> {
    let objects = render(json!({
        "serviceAccount": {"create": false, "name": "default"},
        "nodeSelector": {"kubernetes.io/os": null, ZONE_LABEL: cluster.namespace},
        "podLabels": {"round": round},
        "nodeAffinity": node_affinity,
    }))
    .await;
    let mut deployment = of_kind(&objects, "Deployment").clone();
    deployment["metadata"]["namespace"] = json!(cluster.namespace);
    apply(&cluster.plane.client(), &deployment, &strictly())
        .await
        .unwrap();
    until_some(&format!("the roll-out {round} ends"), || {
        let mut nodes = Vec::new();
        for pod in cluster.pods.all() {
            let is_new = pod.metadata.labels.as_ref()?["round"] == round;
            (is_new && is_pod_ready(&pod) && !is_deleting(&*pod)).then_some(())?;
            nodes.push(pod.spec.as_ref()?.node_name.clone()?);
        }
        nodes.sort();
        (nodes.len() == 2).then_some(nodes)
    })
    .await
}

pub async fn the_replicas_keep_apart_and_off_spot_nodes_and_never_stall() {
    if !is_installed(&["helm"]) {
        return;
    }
    let cluster = Cluster::start(ControlPlane::shared().await, BINARY).await;
    let add = async |name: &str, patch: Value| {
        let name = cluster.add_node(name).await.name.clone();
        cluster.api::<Node>().merge(&name, patch).await.unwrap();
        name
    };
    let labelled = |key: &str, value: &str| json!({"metadata": {"labels": {key: value}}});
    let (a, _) = tokio::join!(
        add("a", labelled("karpenter.sh/capacity-type", "on-demand")),
        add("cordoned", json!({"spec": {"unschedulable": true}}))
    );
    let (b, karpenter, eks, gke, ..) = tokio::join!(
        add("b", json!({})),
        add("s1", labelled("karpenter.sh/capacity-type", "spot")),
        add("s2", labelled("eks.amazonaws.com/capacityType", "SPOT")),
        add("s3", labelled("cloud.google.com/gke-spot", "true")),
        add("s4", labelled("cloud.google.com/gke-preemptible", "true")),
        add(
            "s5",
            labelled("kubernetes.azure.com/scalesetpriority", "spot")
        ),
    );
    assert_eq!(roll_out(&cluster, "installed", json!({})).await, [&*a, &b]);

    // Being apart counts for more than being off Spot nodes.
    let on = |nodes: [&str; 2]| json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": nodes}]});
    let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [on([&b, &karpenter])]}});
    assert_eq!(
        roll_out(&cluster, "required", required).await,
        [&*b, &karpenter]
    );
    let preferred = json!({"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "preference": on([&eks, &gke])}]});
    assert_eq!(roll_out(&cluster, "preferred", preferred).await, [eks, gke]);
    cluster
        .local::<Deployment>()
        .remove("csi-unstick")
        .await
        .unwrap();
}
