//! The RBAC objects that come with a sidecar.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::scene::*;

fn ours(text: &str) -> Vec<Value> {
    let is_ours = |it: &Value| it["metadata"]["labels"]["csi-unstick/workload"].is_string();
    objects(text).into_iter().filter(is_ours).collect()
}

fn rules(objects: &[Value]) -> Vec<&Value> {
    objects.iter().filter_map(|it| it.get("rules")).collect()
}

fn lease_role(text: &str) -> Value {
    let is_lease =
        |it: &Value| it["kind"] == "Role" && it["rules"][0]["verbs"] == json!(["create"]);
    ours(text).into_iter().find(is_lease).unwrap()
}

#[test]
fn the_rules_are_the_shipped_ones_and_the_node_evicts_unless_told_not_to() {
    let controller = objects(include_str!("../../deploy/rbac.yaml"));
    assert_eq!(rules(&ours(&inject(AWS, &[]))), rules(&controller));
    let node = objects(include_str!("../../deploy/node-rbac.yaml"));
    assert_eq!(rules(&ours(&inject(FUSE, &["--node"]))), rules(&node));
    let flags = [
        "--node",
        "--node-arg=--evict-pods=false --lease-namespace=storage",
    ];
    let without = ours(&inject(FUSE, &flags));
    assert_eq!(rules(&without), [rules(&node)[0], rules(&node)[2]]);
    assert_eq!(without[2]["metadata"]["namespace"], "storage");
}

#[test]
fn every_role_is_bound_to_the_workloads_account() {
    let added = ours(&inject(QINGCLOUD, &[]));
    assert_eq!(added.len(), 6);
    for [role, binding] in added.as_chunks().0 {
        assert_eq!(binding["roleRef"]["name"], role["metadata"]["name"]);
        assert_eq!(
            binding["metadata"]["namespace"],
            role["metadata"]["namespace"]
        );
        assert_eq!(
            binding["subjects"],
            json!([{"kind": "ServiceAccount", "name": "qingcloud-controller", "namespace": "kube-system"}])
        );
    }
}

#[test]
fn no_two_workloads_share_an_object() {
    let elsewhere = edit(GCP, "namespace: kube-system", "namespace: other");
    let added = ours(&inject(&[AWS, GCP, &elsewhere].join("---\n"), &["--node"]));
    let names: HashSet<_> = added
        .iter()
        .map(|it| (&it["kind"], &it["metadata"]["name"]))
        .collect();
    assert_eq!((added.len(), names.len()), (26, 26));
}

#[test]
fn the_namespace_is_the_workloads_then_the_flags_then_that_of_the_drivers_bindings() {
    let namespace =
        |input, flags| ours(&inject(input, flags))[1]["subjects"][0]["namespace"].take();
    assert_eq!(namespace(GCP, &["-n", "storage"]), "kube-system");
    assert_eq!(namespace(CINDER, &["-n", "storage"]), "storage");
    assert_eq!(namespace(CINDER, &[]), "default");
}

#[test]
fn the_right_to_the_lease_follows_the_sidecars_flags() {
    let flags = ["--controller-arg=--driver-name=Disk.example.com --lease-namespace=storage"];
    let role = lease_role(&inject(GCP, &flags));
    assert_eq!(role["metadata"]["namespace"], "storage");
    assert_eq!(
        role["rules"][1]["resourceNames"],
        json!(["csi-unstick-disk.example.com"])
    );

    let unnamed = try_inject(GCP, &[]);
    assert_eq!(
        lease_role(&unnamed.stdout)["rules"][1].get("resourceNames"),
        None
    );
    assert!(
        unnamed
            .stderr
            .contains("may patch any Lease in kube-system")
    );
}

#[test]
fn the_sidecars_flags_mean_the_same_however_they_are_spelt() {
    for (input, plain, spelt) in [
        (
            FUSE,
            "--node-arg=--evict-pods",
            "--node-arg=--evict-pods=true",
        ),
        (
            FUSE,
            "--node-arg=--evict-pods=off",
            "--node-arg=--evict-pods=false",
        ),
        (
            GCP,
            "--controller-arg=--fence",
            "--controller-arg=--fence=true",
        ),
        (
            GCP,
            "--controller-arg=--dry-run",
            "--controller-arg=--fence=false",
        ),
        (
            CINDER,
            "--controller-arg=--cloud=auto",
            "--controller-arg=--cloud=Auto",
        ),
        (
            CINDER,
            "--controller-arg=--cloud=openstack",
            "--controller-arg=--cloud=OpenStack",
        ),
    ] {
        let without_the_flag = |flag: &str| {
            let (_, passed_on) = flag.split_once('=').unwrap();
            let output = json!(objects(&inject(input, &["--node=true", flag])));
            output.to_string().replace(passed_on, "")
        };
        assert_eq!(without_the_flag(plain), without_the_flag(spelt), "{spelt}");
    }
}
