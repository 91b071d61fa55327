//! Makes an addition to a pod template, and keeps in an annotation what it takes to undo it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::pod::{CSI_ADDRESS, Container, Field, Pod, list, text};
use super::refusal::Cause;
use super::sidecar::Addition;
use super::{CONTAINER, SOCKET};

/// On the pod template, so that `kubectl rollout undo` keeps it in step with the containers.
pub const ANNOTATION: &str = "csi-unstick/injected";
const VERSION: u64 = 1;

/// A stored format: running clusters hold it.
#[derive(Serialize, Deserialize)]
pub struct InjectionRecord {
    version: u64,
    /// The label on the RBAC objects that were made for this workload.
    pub rbac: String,
    moved: ChangedArgument,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    volumes: Vec<String>,
    /// Fields that were `null` or empty, not absent, before we wrote into them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    empty: BTreeMap<String, Value>,
}

/// The one word of another container's command line that we changed, or added.
#[derive(Serialize, Deserialize)]
struct ChangedArgument {
    container: String,
    field: Field,
    from: Option<String>,
    to: String,
}

impl InjectionRecord {
    pub fn of(template: &Value) -> Result<Option<Self>, Cause> {
        let Some(stored) = template["metadata"]["annotations"].get(ANNOTATION) else {
            return Ok(None);
        };
        let stored: Value = serde_json::from_str(text(stored)).map_err(Cause::BadRecord)?;
        match stored["version"].as_u64() {
            Some(version) if version != VERSION => Err(Cause::OtherVersion(version)),
            _ => serde_json::from_value(stored).map_err(Cause::BadRecord),
        }
    }

    /// `template` with the addition and its record.
    pub fn apply(template: &Value, addition: Addition, rbac: &str) -> Result<Value, Cause> {
        let Addition {
            container,
            volumes,
            client,
            flag,
            address,
            ..
        } = addition;
        let pod = Pod(&template["spec"]);
        let is_ours = |it: &Value| volumes.iter().any(|ours| ours["name"] == it["name"]);
        if has_sidecar(pod) || list(&pod.0["volumes"]).iter().any(is_ours) {
            return Err(Cause::AddedByHand);
        }
        let mut record = Self {
            version: VERSION,
            rbac: rbac.to_owned(),
            moved: ChangedArgument {
                container: client.name(),
                field: flag.as_ref().map_or(Field::Args, |it| it.field),
                from: flag.as_ref().map(|it| format!("{}{}", it.prefix, it.value)),
                to: flag.as_ref().map_or_else(
                    || format!("--{CSI_ADDRESS}={address}"),
                    |it| format!("{}{address}", it.prefix),
                ),
            },
            volumes: volumes
                .iter()
                .map(|it| text(&it["name"]).to_owned())
                .collect(),
            empty: BTreeMap::new(),
        };
        let mut template = template.clone();
        let (name, field) = (record.moved.container.clone(), record.moved.field.key());
        let client = container_mut(&mut template, &name)
            .ok_or_else(|| Cause::Malformed("a container's name".to_owned(), "a string"))?;
        let to = Value::from(record.moved.to.clone());
        let words = record.open(client, field, json!([]))?;
        match flag.and_then(|it| words.get_mut(it.index)) {
            Some(word) => *word = to,
            None => extend(words, [to]),
        }
        extend(
            record.open(&mut template["spec"], "containers", json!([]))?,
            [container],
        );
        if !volumes.is_empty() {
            extend(
                record.open(&mut template["spec"], "volumes", json!([]))?,
                volumes,
            );
        }
        let metadata = record.open(&mut template, "metadata", json!({}))?;
        let annotations = record.open(metadata, "annotations", json!({}))?;
        annotations[ANNOTATION] = serde_json::to_string(&record)
            .map_err(Cause::BadRecord)?
            .into();
        Ok(template)
    }

    /// Goes by names and values, never by position, so what others have changed since stays.
    pub fn undo(&self, template: &mut Value) -> Result<(), Cause> {
        let ChangedArgument {
            container,
            field,
            from,
            to,
        } = &self.moved;
        if let Some(client) = container_mut(template, container)
            && let Some(words) = client.get_mut(field.key()).and_then(Value::as_array_mut)
            && let Some(index) = words.iter().rposition(|it| it == to)
        {
            words.splice(index..=index, from.clone().map(Value::from));
            self.close(client, field.key());
        }
        let mut remove = |field, is_ours: &dyn Fn(&str) -> bool| {
            if let Some(Value::Array(items)) = template.pointer_mut(field) {
                items.retain(|it| !is_ours(text(&it["name"])));
            }
        };
        remove("/spec/containers", &|name| name == CONTAINER);
        remove("/spec/volumes", &|name| {
            self.volumes.iter().any(|it| it == name)
        });
        if let Some(stranded) = Pod(&template["spec"])
            .all_containers()
            .find(|it| it.mentions(SOCKET))
        {
            return Err(Cause::StillWired(stranded.name()));
        }
        if let Some(annotations) = template["metadata"]["annotations"].as_object_mut() {
            annotations.remove(ANNOTATION);
        }
        self.close(&mut template["metadata"], "annotations");
        self.close(template, "metadata");
        Ok(())
    }

    /// The list or mapping at `field`, made if need be.
    fn open<'a>(
        &mut self,
        parent: &'a mut Value,
        field: &str,
        blank: Value,
    ) -> Result<&'a mut Value, Cause> {
        match parent.get(field) {
            None => parent[field] = blank,
            Some(old) if old.is_null() || *old == blank => {
                self.empty.insert(
                    field.to_owned(),
                    std::mem::replace(&mut parent[field], blank),
                );
            }
            Some(old) if std::mem::discriminant(old) == std::mem::discriminant(&blank) => {}
            Some(_) => {
                return Err(Cause::Malformed(
                    field.to_owned(),
                    if blank.is_array() {
                        "a list"
                    } else {
                        "a mapping"
                    },
                ));
            }
        }
        Ok(&mut parent[field])
    }

    /// Puts `field` back as it was, if nothing is left in it.
    fn close(&self, parent: &mut Value, field: &str) {
        let is_blank = parent[field] == json!([]) || parent[field] == json!({});
        if let Some(parent) = parent.as_object_mut().filter(|_| is_blank) {
            match self.empty.get(field) {
                Some(old) => parent.insert(field.to_owned(), old.clone()),
                None => parent.remove(field),
            };
        }
    }
}

pub fn has_sidecar(pod: Pod) -> bool {
    pod.all_containers().any(|it| it.name() == CONTAINER)
}

fn extend(list: &mut Value, items: impl IntoIterator<Item = Value>) {
    if let Value::Array(list) = list {
        list.extend(items);
    }
}

fn container_mut<'a>(template: &'a mut Value, name: &str) -> Option<&'a mut Value> {
    let fields = template.get_mut("spec")?.as_object_mut()?.iter_mut();
    fields
        .filter(|(field, _)| ["containers", "initContainers"].contains(&field.as_str()))
        .filter_map(|(_, containers)| containers.as_array_mut())
        .flatten()
        .find(|it| it.is_object() && Container(it).name() == name)
}
