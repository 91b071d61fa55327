//! What either sidecar adds to a pod.

use std::path::Path;

use serde_json::{Value, json};

use super::CONTAINER;
use super::options::Flags;
use super::pod::{Container, Flag, Pod, Socket, list, text};
use super::refusal::{BadInput, InContainer};

pub struct Addition<'a> {
    pub container: Value,
    pub volumes: Vec<Value>,
    /// The container that is to use our socket.
    pub client: Container<'a>,
    /// The flag that is to give it our `address`, if it has that flag yet.
    pub flag: Option<Flag<'a>>,
    pub address: String,
    /// For the person who runs the command.
    pub notes: Vec<String>,
}

impl Flags {
    /// The sidecar's container, with `args` before these flags.
    pub fn container(
        &self,
        pod: Pod,
        image: &str,
        memory: &str,
        args: &[String],
    ) -> Result<Value, BadInput> {
        let mut container = json!({
            "name": CONTAINER,
            "image": image,
            "args": Value::from_iter(args.iter().chain(&self.words).cloned()),
            "resources": {"requests": {"cpu": "10m", "memory": memory}},
        });
        let Some((host, port)) = self.http_endpoint.as_ref().filter(|(_, port)| *port != 0) else {
            return Ok(container);
        };
        for other in pod.containers() {
            let mut ports = list(&other.0["ports"]).iter();
            if ports.any(|it| it["containerPort"] == *port) {
                return Err(other.error(InContainer::PortTaken(*port)));
            }
        }
        // Kubelet and Prometheus connect to the pod's address, so they cannot reach any other host.
        if ["0.0.0.0", "::"].contains(&host.as_str()) {
            container["ports"] = json!([{"name": "unstick-http", "containerPort": port}]);
            container["livenessProbe"] =
                json!({"httpGet": {"path": "/healthz", "port": port}, "timeoutSeconds": 5});
        }
        Ok(container)
    }
}

/// An item of `env` that holds the name of the pod's node.
pub fn node_name_variable(name: &str) -> Value {
    json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}})
}

/// A writable mount of the directory that `socket`'s own mount shows.
pub fn socket_mount(socket: &Socket, at: &Path) -> Result<Value, BadInput> {
    if !text(&socket.mount["subPathExpr"]).is_empty() {
        return Err(BadInput::SubPathExpr);
    }
    let mut mount = json!({"name": socket.mount["name"], "mountPath": at.display().to_string()});
    if let Some(sub_path) = socket.mount["subPath"].as_str() {
        mount["subPath"] = sub_path.into();
    }
    Ok(mount)
}
