//! Injects one workload.

use serde_json::Value;

use super::manifest::{Manifest, Object};
use super::options::{NodeOptions, Options};
use super::pod::{Pod, text};
use super::rbac::{self, Grantee};
use super::record::InjectionRecord;
use super::refusal::BadInput;
use super::{ANNOTATION, controller, node, unique_name};

pub struct Injected {
    pub template: Value,
    pub rbac: Vec<Value>,
    /// The labels of RBAC objects that `rbac` supersedes.
    pub supersedes: Vec<String>,
    pub notes: Vec<String>,
}

/// The pod template of a workload. Pods and ReplicaSets are left to the workloads that own them.
pub fn template(object: &Value) -> Option<&Value> {
    let is_workload = text(&object["apiVersion"]).starts_with("apps/")
        && ["Deployment", "StatefulSet", "DaemonSet"].contains(&text(&object["kind"]));
    object.pointer("/spec/template").filter(|_| is_workload)
}

pub fn has_attacher(template: &Value) -> bool {
    let mut containers = Pod(&template["spec"]).containers();
    containers.any(controller::is_attacher)
}

/// Adds the node sidecar if `for_node` is given, and otherwise the controller sidecar.
pub fn inject(
    manifest: &Manifest,
    object: &Object,
    options: &Options,
    for_node: Option<&NodeOptions>,
) -> Result<Injected, BadInput> {
    let (metadata, current) = (&object.value["metadata"], &object.value["spec"]["template"]);
    // An upgrade starts from the template as it was before the last injection.
    let (mut original, mut supersedes) = (current.clone(), Vec::new());
    if let Some(record) = InjectionRecord::of(current)? {
        record.undo(&mut original)?;
        supersedes.push(record.rbac);
    }
    let pod = Pod(&original["spec"]);
    let mut addition = match for_node {
        Some(node) => node::addition(pod, &options.image, node)?,
        None => controller::addition(pod, &options.image, &options.controller)?,
    };

    let account = pod.service_account().unwrap_or("default");
    let own_namespace = metadata["namespace"].as_str().filter(|it| !it.is_empty());
    let namespace = own_namespace.or(options.namespace.as_deref());
    let namespace = namespace.or_else(|| rbac::namespace_of(account, manifest));
    let namespace = namespace.ok_or(BadInput::NoNamespace)?;
    let identity = format!("{namespace}/{}", object.title());
    let id = &unique_name(text(&metadata["name"]), &identity);
    let grantee = Grantee {
        id,
        account,
        namespace,
    };
    supersedes.push(id.clone());

    let first = format!("has the sidecar, with rights for service account {namespace}/{account}");
    let mut notes = vec![first];
    notes.append(&mut addition.notes);
    let mut note = |text: &str| notes.push(text.to_owned());
    if own_namespace.is_none() {
        note(&format!(
            "names no namespace, but our roles do: run kubectl apply without -n, from a context whose namespace is {namespace}"
        ));
    }
    if account == "default" {
        note(
            "uses the default service account, so other pods of its namespace get those rights too",
        );
    }
    if pod.0["automountServiceAccountToken"] == false {
        note(
            "mounts no service account token, so the sidecar may run without the cluster features",
        );
    }
    let rbac = if let Some(node) = for_node {
        note(node::ROLL_WARNING);
        grantee.node(node.evict_pods, &node.lease_namespace)
    } else {
        if addition.container["securityContext"]["runAsUser"].is_null() {
            note(
                "names no runAsUser, and the sidecar must run as the attacher's user; set it on the pod, unless the platform assigns one",
            );
        }
        let lease_namespace = &options.controller.lease_namespace;
        let driver = options.controller.driver_name.as_deref();
        let driver = driver.or_else(|| only_driver(manifest));
        if driver.is_none() {
            note(&format!(
                "may patch any Lease in {lease_namespace}; to allow only its own, pass --controller-arg=--driver-name=NAME"
            ));
        }
        grantee.controller(driver, lease_namespace)
    };
    let mut template = InjectionRecord::apply(&original, addition, id)?;
    // Injecting twice must change nothing, or the pods would roll for no reason.
    if is_equivalent(current, &template) {
        template = current.clone();
    }
    Ok(Injected {
        template,
        rbac,
        supersedes,
        notes,
    })
}

/// The driver's name, if the input has just one CSIDriver and one workload with an attacher.
fn only_driver<'a>(manifest: &'a Manifest) -> Option<&'a str> {
    let templates = manifest.values().filter_map(template);
    let controllers = templates.filter(|it| has_attacher(it)).count();
    let mut drivers = manifest.values().filter(|it| it["kind"] == "CSIDriver");
    match (drivers.next(), drivers.next(), controllers) {
        (Some(driver), None, 1) => driver["metadata"]["name"].as_str(),
        _ => None,
    }
}

/// Whether `current` differs from `wanted` only in the order of listed objects, and in fields that
/// the API server may have filled with defaults. A default is never a list.
fn is_equivalent(current: &Value, wanted: &Value) -> bool {
    match (current, wanted) {
        _ if current == wanted => true,
        (Value::Object(current), Value::Object(wanted)) => {
            let has = |(key, value)| current.get(key).is_some_and(|it| is_equivalent(it, value));
            let mut lists = current.iter().filter(|(_, it)| it.is_array());
            wanted.iter().all(has) && lists.all(|(key, _)| wanted.contains_key(key))
        }
        (Value::Array(current), Value::Array(wanted)) => {
            let has = |item| current.iter().any(|it| is_equivalent(it, item));
            current.len() == wanted.len() && wanted.iter().all(|it| it.is_object() && has(it))
        }
        _ => false,
    }
}

/// Whether `object` is from a cluster in which `kubectl apply` has no record of adding the sidecar,
/// and so would not remove it.
pub fn apply_keeps_sidecar(object: &Value) -> bool {
    let metadata = &object["metadata"];
    let applied = &metadata["annotations"]["kubectl.kubernetes.io/last-applied-configuration"];
    metadata["uid"].is_string() && !text(applied).contains(ANNOTATION)
}
