//! Rewrites a driver's manifests to add the sidecars, or to take them out. Text in, text out: no I/O.

mod controller;
mod manifest;
mod mounts;
mod node;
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

use serde_json::Value;
use sha2::{Digest, Sha256};

pub use controller::{ControllerOptions, is_attacher};
use manifest::{Manifest, Object};
pub use node::{NodeOptions, REGISTRATION_PATH, is_registrar};
pub use pod::{Container, Pod, Socket, expand, list, text};
use record::InjectionRecord;
pub use refusal::Cause;
use refusal::Refusal;
pub use sidecar::Flags;
use workload::Side;

pub const CONTAINER: &str = "csi-unstick";
const SOCKET: &str = "unstick.sock";

/// Each is looked up in the whole input.
const MOST_WORKLOADS: usize = 100;

pub struct Options {
    pub image: String,
    /// For workloads that name none.
    pub namespace: Option<String>,
    pub controller: ControllerOptions,
    /// `None` leaves the node's workloads as they are.
    pub node: Option<NodeOptions>,
}

pub struct Rewritten {
    pub text: String,
    /// For the person who runs the command.
    pub notes: Vec<String>,
}

pub fn inject(text: &str, options: &Options) -> Result<Rewritten, Refusal> {
    let mut manifest = Manifest::read(text)?;
    let (mut notes, mut changes, mut sides) = (Vec::new(), Vec::new(), Vec::new());
    for (index, object) in manifest.objects.iter().enumerate() {
        let Some(template) = workload::template(&object.value) else {
            continue;
        };
        let is_node = options.node.is_some() && workload::has(Side::Node, template);
        let is_windows = Pod(&template["spec"]).is_windows();
        let side = match (workload::has(Side::Controller, template), is_node) {
            (false, false) => continue,
            (true, true) if !is_windows => {
                return Err(Refusal::At(object.location.clone(), Cause::BothSides));
            }
            (true, _) => Side::Controller,
            (false, true) => Side::Node,
        };
        sides.push(side);
        if sides.len() > MOST_WORKLOADS {
            return Err(Refusal::At(
                object.location.clone(),
                Cause::TooManyWorkloads,
            ));
        }
        if is_windows {
            notes.push(format!(
                "{}: runs on Windows, and is unchanged",
                object.title()
            ));
            continue;
        }
        let injected = workload::inject(&manifest, object, template, side, options)?;
        notes.extend(
            injected
                .notes
                .iter()
                .map(|it| format!("{}: {it}", object.title())),
        );
        changes.push((index, injected));
    }
    match (&options.node, sides.is_empty()) {
        (None, true) => return Err(Refusal::NoAttacher),
        (Some(_), true) => return Err(Refusal::NoDriver),
        (Some(_), false) if !sides.contains(&Side::Node) => {
            notes.push("no workload has a node-driver-registrar, so --node did nothing".to_owned());
        }
        _ => {}
    }
    for (index, injected) in changes {
        for object in &mut manifest.objects {
            object.is_removed |= rbac::owner(&object.value)
                .is_some_and(|id| injected.supersedes.iter().any(|it| it == id));
        }
        set_template(&mut manifest.objects[index], injected.template);
        // Before the workload, so that its new pods start with their rights.
        manifest.objects[index].preceded_by = injected.rbac;
    }
    Ok(Rewritten {
        text: manifest.write(&mut notes),
        notes,
    })
}

pub fn uninject(text: &str) -> Result<Rewritten, Refusal> {
    let mut manifest = Manifest::read(text)?;
    let (mut notes, mut labels) = (Vec::new(), Vec::new());
    for object in &mut manifest.objects {
        if let Some(id) = rbac::owner(&object.value) {
            labels.push(id.to_owned());
            object.is_removed = true;
        }
        let Some(mut template) = workload::template(&object.value).cloned() else {
            continue;
        };
        let at = |cause| Refusal::At(object.location.clone(), cause);
        if let Some(record) = InjectionRecord::of(&template).map_err(at)? {
            record.undo(&mut template).map_err(at)?;
            notes.push(format!("{}: the sidecar is removed", object.title()));
            if !workload::has(Side::Controller, &template) {
                notes.push(format!("{}: {}", object.title(), node::ROLL_WARNING));
            }
            if workload::apply_keeps_sidecar(&object.value) {
                notes.push(format!(
                    "{}: use kubectl replace, since kubectl apply may leave the container in place",
                    object.title()
                ));
            }
            labels.push(record.rbac);
            set_template(object, template);
        } else if record::has_sidecar(Pod(&template["spec"])) {
            notes.push(format!(
                "{}: its {CONTAINER} container is not from inject, and stays",
                object.title()
            ));
        }
    }
    labels.sort();
    labels.dedup();
    notes.push(match labels.is_empty() {
        true => "nothing in the input was injected".to_owned(),
        false => format!(
            "once the pods have rolled, delete the rights: kubectl delete clusterrolebinding,clusterrole,rolebinding,role -A -l '{} in ({})'",
            rbac::LABEL,
            labels.iter().map(|it| it.replace('\'', "")).collect::<Vec<_>>().join(",")
        ),
    });
    Ok(Rewritten {
        text: manifest.write(&mut notes),
        notes,
    })
}

fn set_template(object: &mut Object, template: Value) {
    if let Some(location) = object.value.pointer_mut(workload::TEMPLATE) {
        *location = template;
    }
}

/// Readable by `hint` and unique to `identity`; fit for a label, an object's name or a directory.
fn unique_name(hint: &str, identity: &str) -> String {
    let tame = hint.chars().map(|it| {
        if it.is_ascii_alphanumeric() || it == '.' {
            it
        } else {
            '-'
        }
    });
    let hint: String = tame.take(40).collect();
    let digest = hex::encode(&Sha256::digest(identity)[..4]);
    format!("{}-{digest}", hint.trim_end_matches(['-', '.']))
        .trim_start_matches(['-', '.'])
        .to_owned()
}
