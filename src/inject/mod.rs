//! Rewrites a driver's manifests to add the sidecars, or to take them out. Text in, text out: no I/O.

mod controller;
mod manifest;
mod mounts;
mod node;
mod options;
mod pod;
#[cfg(any(test, fuzzing))]
pub mod properties;
mod rbac;
mod record;
mod refusal;
mod settings;
mod sidecar;
mod workload;
mod yaml;

use std::collections::BTreeSet;

use sha2::{Digest, Sha256};

pub use controller::is_attacher;
use manifest::Manifest;
pub use node::{REGISTRATION_PATH, is_registrar};
pub use options::{ControllerOptions, Flags, NodeOptions, Options};
pub use pod::{Container, Pod, Socket, expand, list, text};
use record::InjectionRecord;
pub use refusal::BadInput;
use refusal::Refusal;

pub const CONTAINER: &str = "csi-unstick";
const SOCKET: &str = "unstick.sock";

/// It is on the pod template, so that `kubectl rollout undo` keeps it in step with the containers.
const ANNOTATION: &str = "csi-unstick/injected";

/// Each workload costs a search of the whole input, so without a limit a large one could take hours.
const MOST_WORKLOADS: usize = 100;

pub struct Rewritten {
    pub text: String,
    /// For the person who runs the command.
    pub notes: Vec<String>,
}

pub fn inject(text: &str, options: &Options) -> Result<Rewritten, Refusal> {
    let mut manifest = Manifest::read(text)?;
    let (mut notes, mut changes) = (Vec::new(), Vec::new());
    let (mut workloads, mut has_node_workload) = (0, false);
    for (index, object) in manifest.objects.iter().enumerate() {
        let Some(template) = workload::template(&object.value) else {
            continue;
        };
        let (pod, title) = (Pod(&template["spec"]), object.title());
        let has_registrar = pod.containers().any(is_registrar);
        let for_node = options.node.as_ref().filter(|_| has_registrar);
        match (workload::has_attacher(template), for_node) {
            (false, None) => continue,
            (true, Some(_)) if !pod.is_windows() => return Err(object.refusal(BadInput::BothSides)),
            (true, _) => {}
            (false, Some(_)) => has_node_workload = true,
        }
        workloads += 1;
        if workloads > MOST_WORKLOADS {
            return Err(object.refusal(BadInput::TooManyWorkloads));
        }
        if pod.is_windows() {
            notes.push(format!("{title}: runs on Windows, and is unchanged"));
            continue;
        }
        let injected = workload::inject(&manifest, object, options, for_node);
        let injected = injected.map_err(|cause| object.refusal(cause))?;
        notes.extend(injected.notes.iter().map(|it| format!("{title}: {it}")));
        changes.push((index, injected));
    }
    match (&options.node, workloads) {
        (None, 0) => return Err(Refusal::NoAttacher),
        (Some(_), 0) => return Err(Refusal::NoDriver),
        (Some(_), _) if !has_node_workload => {
            notes.push("no workload has a node-driver-registrar, so --node did nothing".to_owned());
        }
        _ => {}
    }
    for (index, injected) in changes {
        for object in &mut manifest.objects {
            object.is_removed |= rbac::owner(&object.value)
                .is_some_and(|id| injected.supersedes.iter().any(|it| it == id));
        }
        manifest.objects[index].value["spec"]["template"] = injected.template;
        // The roles come before the workload, so that its new pods start with their rights.
        manifest.objects[index].preceded_by = injected.rbac;
    }
    let text = manifest.write(&mut notes);
    Ok(Rewritten { text, notes })
}

pub fn uninject(text: &str) -> Result<Rewritten, Refusal> {
    let mut manifest = Manifest::read(text)?;
    let (mut notes, mut labels) = (Vec::new(), BTreeSet::new());
    for object in &mut manifest.objects {
        if let Some(id) = rbac::owner(&object.value) {
            labels.insert(id.to_owned());
            object.is_removed = true;
        }
        let Some(mut template) = workload::template(&object.value).cloned() else {
            continue;
        };
        let at = |cause| object.refusal(cause);
        let mut note = |text: &str| notes.push(format!("{}: {text}", object.title()));
        if let Some(record) = InjectionRecord::of(&template).map_err(at)? {
            record.undo(&mut template).map_err(at)?;
            note("the sidecar is removed");
            if !workload::has_attacher(&template) {
                note(node::ROLL_WARNING);
            }
            if workload::apply_keeps_sidecar(&object.value) {
                note("use kubectl replace, since kubectl apply may leave the container in place");
            }
            labels.insert(record.rbac);
            object.value["spec"]["template"] = template;
        } else if record::has_sidecar(Pod(&template["spec"])) {
            note(&format!(
                "its {CONTAINER} container is not from inject, and stays"
            ));
        }
    }

    notes.push(match labels.is_empty() {
        true => "nothing in the input was injected".to_owned(),
        false => format!(
            "once the pods have rolled, delete the rights: kubectl delete clusterrolebinding,clusterrole,rolebinding,role -A -l '{} in ({})'",
            rbac::LABEL,
            labels.iter().map(|it| it.replace('\'', "")).collect::<Vec<_>>().join(",")
        ),
    });
    let text = manifest.write(&mut notes);
    Ok(Rewritten { text, notes })
}

/// A name that starts like `hint`, is unique to `identity`, and is valid for a label, an object or a directory.
fn unique_name(hint: &str, identity: &str) -> String {
    let mut hint = hint.replace(|it: char| !it.is_ascii_alphanumeric() && it != '.', "-");
    hint.truncate(40);
    let digest = hex::encode(&Sha256::digest(identity)[..4]);
    let name = format!("{}-{digest}", hint.trim_end_matches(['-', '.']));
    name.trim_start_matches(['-', '.']).to_owned()
}
