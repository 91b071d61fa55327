//! What either sidecar adds to a pod.

use std::path::Path;

use serde_json::{Value, json};

use super::CONTAINER;
use super::pod::{Container, Flag, Pod, Socket, list};
use super::refusal::Cause;

/// The flags that a person gave for a sidecar, and what they mean for its manifest.
#[derive(Default)]
pub struct Flags {
    pub words: Vec<String>,
    pub http_endpoint: Option<(String, u16)>,
}

pub struct Addition<'a> {
    pub container: Value,
    pub volumes: Vec<Value>,
    /// The container that is to use our socket.
    pub client: Container<'a>,
    /// The flag that tells it so, if it has that flag yet.
    pub flag: Option<Flag<'a>>,
    pub address: String,
    /// For the person who runs the command.
    pub notes: Vec<String>,
}

impl Flags {
    /// The container, with `args` before these flags.
    pub fn container(
        &self,
        pod: Pod,
        image: &str,
        memory: &str,
        mut args: Vec<String>,
    ) -> Result<Value, Cause> {
        args.extend(self.words.iter().cloned());
        let mut container = json!({
            "name": CONTAINER,
            "image": image,
            "args": args,
            "resources": {"requests": {"cpu": "10m", "memory": memory}},
        });
        let Some((host, port)) = self.http_endpoint.as_ref().filter(|(_, port)| *port != 0) else {
            return Ok(container);
        };
        let uses_port = |it: &Container| {
            list(&it.0["ports"])
                .iter()
                .any(|it| it["containerPort"] == *port)
        };
        if let Some(other) = pod.containers().find(uses_port) {
            return Err(Cause::PortTaken {
                container: other.name(),
                port: *port,
            });
        }
        // Kubelet and Prometheus come by the pod's address.
        if ["0.0.0.0", "::"].contains(&host.as_str()) {
            container["ports"] = json!([{"name": "unstick-http", "containerPort": port}]);
            container["livenessProbe"] =
                json!({"httpGet": {"path": "/healthz", "port": port}, "timeoutSeconds": 5});
        }
        Ok(container)
    }
}

/// A writable mount of the directory that `socket`'s own mount shows.
pub fn socket_mount(socket: &Socket, at: &Path) -> Result<Value, Cause> {
    if socket.mount["subPathExpr"]
        .as_str()
        .is_some_and(|it| !it.is_empty())
    {
        return Err(Cause::SubPathExpr);
    }
    let mut mount = json!({"name": socket.mount["name"], "mountPath": at.display().to_string()});
    if let Some(sub_path) = socket.mount["subPath"].as_str() {
        mount["subPath"] = sub_path.into();
    }
    Ok(mount)
}
