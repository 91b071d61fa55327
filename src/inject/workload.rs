//! Injects one workload.

use serde_json::Value;

use super::manifest::{Manifest, Object};
use super::pod::{Pod, text};
use super::rbac::{self, Grantee};
use super::record::{ANNOTATION, InjectionRecord};
use super::refusal::{Cause, Refusal};
use super::{Options, controller, node, unique_name};

pub const TEMPLATE: &str = "/spec/template";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Controller,
    Node,
}

pub struct Injected {
    pub template: Value,
    pub rbac: Vec<Value>,
    /// The labels of RBAC objects that `rbac` supersedes.
    pub supersedes: Vec<String>,
    pub notes: Vec<String>,
}

/// Pods and ReplicaSets are left to the workloads that own them.
pub fn template(object: &Value) -> Option<&Value> {
    let is_workload = text(&object["apiVersion"]).starts_with("apps/")
        && ["Deployment", "StatefulSet", "DaemonSet"].contains(&text(&object["kind"]));
    object.pointer(TEMPLATE).filter(|_| is_workload)
}

pub fn has(side: Side, template: &Value) -> bool {
    Pod(&template["spec"]).containers().any(match side {
        Side::Controller => controller::is_attacher,
        Side::Node => node::is_registrar,
    })
}

pub fn inject(
    manifest: &Manifest,
    object: &Object,
    current: &Value,
    side: Side,
    options: &Options,
) -> Result<Injected, Refusal> {
    let at = |cause| Refusal::At(object.location.clone(), cause);
    let (mut bare, mut supersedes, mut notes) = (current.clone(), Vec::new(), Vec::new());
    if let Some(record) = InjectionRecord::of(current).map_err(at)? {
        record.undo(&mut bare).map_err(at)?;
        supersedes.push(record.rbac);
    }
    let pod = Pod(&bare["spec"]);
    let node_options = options.node.as_ref().filter(|_| side == Side::Node);
    let addition = match node_options {
        Some(node) => node::addition(pod, &options.image, node),
        None => controller::addition(pod, &options.image, &options.controller),
    };
    let addition = addition.map_err(at)?;

    let account = pod.service_account().unwrap_or("default");
    let metadata = &object.value["metadata"];
    let namespace = metadata["namespace"]
        .as_str()
        .filter(|it| !it.is_empty())
        .map(str::to_owned);
    let namespace = namespace
        .or_else(|| options.namespace.clone())
        .or_else(|| rbac::namespace_of(account, manifest));
    let namespace = &namespace.ok_or_else(|| at(Cause::NoNamespace))?;
    let id = &unique_name(
        text(&metadata["name"]),
        &format!("{namespace}/{}", object.title()),
    );
    let grantee = Grantee {
        id,
        account,
        namespace,
    };
    supersedes.push(id.clone());

    notes.push(format!(
        "has the sidecar, with rights for service account {namespace}/{account}"
    ));
    notes.extend_from_slice(&addition.notes);
    if text(&metadata["namespace"]).is_empty() && node_options.is_none() {
        notes.push(format!(
            "names no namespace, but our roles do: run kubectl apply without -n, from a context whose namespace is {namespace}"
        ));
    }
    if account == "default" {
        notes.push(
            "uses the default service account, so other pods of its namespace get those rights too"
                .to_owned(),
        );
    }
    if pod.0["automountServiceAccountToken"] == false {
        notes.push(
            "mounts no service account token, so the sidecar may run without the cluster features"
                .to_owned(),
        );
    }
    let rbac = if let Some(node) = node_options {
        notes.push(node::ROLL_WARNING.to_owned());
        grantee.node(node.evict_pods)?
    } else {
        if addition.container["securityContext"]["runAsUser"].is_null() {
            notes.push("names no runAsUser, and the sidecar must run as the attacher's user; set it on the pod, unless the platform assigns one".to_owned());
        }
        let controller = &options.controller;
        let driver = controller
            .driver_name
            .as_deref()
            .or_else(|| only_driver(manifest));
        if driver.is_none() {
            notes.push(format!(
                "may patch any Lease in {}; to allow only its own, pass --controller-arg=--driver-name=NAME",
                controller.lease_namespace
            ));
        }
        grantee.controller(driver, &controller.lease_namespace)?
    };
    let fresh = InjectionRecord::apply(&bare, addition, id).map_err(at)?;
    let template = if is_equivalent(current, &fresh) {
        current.clone()
    } else {
        fresh
    };
    Ok(Injected {
        template,
        rbac,
        supersedes,
        notes,
    })
}

/// The driver's name, if the input is plainly about one driver.
fn only_driver<'a>(manifest: &'a Manifest) -> Option<&'a str> {
    let objects = || manifest.objects.iter().map(|it| &it.value);
    let controllers = objects()
        .filter_map(template)
        .filter(|it| has(Side::Controller, it));
    match objects()
        .filter(|it| it["kind"] == "CSIDriver")
        .collect::<Vec<_>>()[..]
    {
        [driver] if controllers.count() == 1 => driver["metadata"]["name"].as_str(),
        _ => None,
    }
}

/// Whether `current` is `fresh` but for the order of named items, and defaults, which are never lists.
fn is_equivalent(current: &Value, fresh: &Value) -> bool {
    match (current, fresh) {
        _ if current == fresh => true,
        (Value::Object(current), Value::Object(fresh)) => {
            fresh
                .iter()
                .all(|(key, value)| current.get(key).is_some_and(|it| is_equivalent(it, value)))
                && current
                    .iter()
                    .all(|(key, value)| !value.is_array() || fresh.contains_key(key))
        }
        (Value::Array(current), Value::Array(fresh)) => {
            current.len() == fresh.len()
                && fresh.iter().all(|item| {
                    item.is_object() && current.iter().any(|it| is_equivalent(it, item))
                })
        }
        _ => false,
    }
}

/// Whether `object` is from a cluster in which `kubectl apply` has no record of adding the sidecar.
pub fn apply_keeps_sidecar(object: &Value) -> bool {
    let metadata = &object["metadata"];
    let applied = &metadata["annotations"]["kubectl.kubernetes.io/last-applied-configuration"];
    metadata["uid"].is_string() && !text(applied).contains(ANNOTATION)
}
