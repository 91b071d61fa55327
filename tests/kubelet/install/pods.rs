//! Runs manifests on a real node, which has only the machine's own network.

use std::{collections::BTreeSet, net::TcpListener, path::PathBuf, sync::Arc, thread};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::{Value, json};
use testbed::{
    cluster::{ControlPlane, is_deleting, is_pod_ready, until_some},
    host::Host,
    sidecar::Program,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::{apply, document, items, strictly, text};
use crate::scene::Scene;

const ROLL_OUT: &str = "testbed.example/roll-out";

/// What every container needs to stay on loopback: no Service leads to the API server.
pub fn loopback_env(plane: &ControlPlane) -> Vec<Value> {
    env([
        ("KUBERNETES_SERVICE_HOST", "127.0.0.1"),
        ("KUBERNETES_SERVICE_PORT", &plane.port().to_string()),
        ("AWS_EC2_METADATA_DISABLED", "true"),
    ])
}

pub fn env<const N: usize>(variables: [(&str, &str); N]) -> Vec<Value> {
    let variable = |(name, value)| json!({"name": name, "value": value});
    variables.map(variable).into()
}

pub fn node_selector(host: &Host) -> Value {
    json!({"kubernetes.io/hostname": host.name})
}

/// Below the kernel's ephemeral range, so that no connection takes it before the pod does.
pub fn free_port() -> u16 {
    let mut ports = std::iter::repeat_with(|| fastrand::u16(10_000..20_000));
    let is_free = |port: &u16| TcpListener::bind(("127.0.0.1", *port)).is_ok();
    ports.find(is_free).unwrap()
}

impl Scene {
    /// Applies the objects, and waits until their workload has a Ready pod of this version.
    pub async fn roll_out(&self, objects: &[Value]) -> Arc<Pod> {
        let (client, version) = (self.plane.client(), fastrand::u64(..).to_string());
        let (workloads, others): (Vec<_>, Vec<_>) = objects
            .iter()
            .cloned()
            .partition(|it| it["spec"]["template"].is_object());
        for mut object in others.into_iter().chain(workloads) {
            if let Some(template) = object.pointer_mut("/spec/template") {
                template["metadata"]["annotations"][ROLL_OUT] = json!(version);
                self.localise(&mut template["spec"]);
            }
            apply(&client, &object, &strictly()).await.unwrap();
        }
        self.ready_pod(|pod| pod.annotations().get(ROLL_OUT) == Some(&version))
            .await
    }

    pub async fn ready_pod(&self, is_wanted: impl Fn(&Pod) -> bool) -> Arc<Pod> {
        until_some("the installed pod is ready", || {
            let mut pods = self.pods.all().into_iter();
            pods.find(|pod| is_wanted(pod) && is_pod_ready(pod) && !is_deleting(&**pod))
        })
        .await
    }

    /// `csi-unstick check` must find what is installed here, and no fault in it.
    pub async fn assert_passes_check(&self, program: Program, driver_name: &str) {
        let program = program.env("KUBECONFIG", self.plane.admin_kubeconfig());
        let args = ["check", "-n", &self.namespace, "--driver-name", driver_name];
        let output = program.run(args).await;
        assert_eq!(output.code, Some(0), "{}{}", output.stdout, output.stderr);
    }

    fn localise(&self, pod: &mut Value) {
        pod["hostNetwork"] = json!(true);
        pod["nodeSelector"] = node_selector(&self.host);
        for container in pod["containers"].as_array_mut().unwrap() {
            container["env"] =
                json!([items(&container["env"]), &loopback_env(&self.plane)].concat());
        }
    }
}

/// Prints what the node's containers wrote if the test fails.
pub struct Logs(PathBuf);

impl Logs {
    pub fn of(host: &Host) -> Self {
        Self(host.path("/var/log/pods"))
    }
}

impl Drop for Logs {
    fn drop(&mut self) {
        if thread::panicking() {
            let mut find = std::process::Command::new("find");
            find.arg(&self.0).args(["-name", "*.log"]);
            let _ = find.args(["-exec", "tail", "-v", "{}", "+"]).status();
        }
    }
}

pub async fn metrics_page(port: u16) -> String {
    let mut connection = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
    let (request, mut page) = (b"GET /metrics HTTP/1.0\r\n\r\n", String::new());
    connection.write_all(request).await.unwrap();
    connection.read_to_string(&mut page).await.unwrap();
    page
}

/// The process that serves `port` must have each metric that a group of alerts reads.
pub async fn assert_has_metrics_of(group: &str, port: u16) {
    let alerts = document("chart/alerts.yaml");
    let group = items(&alerts["groups"])
        .iter()
        .find(|it| it["name"] == group);
    let words = items(&group.unwrap()["rules"])
        .iter()
        .flat_map(|rule| text(&rule["expr"]).split(|it: char| it != '_' && !it.is_alphanumeric()));
    let names: BTreeSet<_> = words.filter(|it| it.starts_with("csi_unstick")).collect();
    assert!(!names.is_empty());

    let page = metrics_page(port).await;
    for name in names {
        let declaration = match name.strip_suffix("_total") {
            Some(counter) => format!("# TYPE {counter} counter\n"),
            None => format!("# TYPE {name} gauge\n"),
        };
        assert!(page.contains(&declaration), "no {name} in {page}");
    }
}
