//! Adds a sidecar to a pod template, and records in an annotation how to take it out again.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::pod::{CSI_ADDRESS, Container, Field, Pod, text};
use super::refusal::{BadInput, InContainer};
use super::sidecar::Addition;
use super::{ANNOTATION, CONTAINER, SOCKET};

const VERSION: u64 = 1;

/// The content of the annotation. Running clusters hold it, so its field names must not change.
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
    pub fn of(template: &Value) -> Result<Option<Self>, BadInput> {
        let Some(stored) = template["metadata"]["annotations"].get(ANNOTATION) else {
            return Ok(None);
        };
        let stored: Value = serde_json::from_str(text(stored)).map_err(BadInput::BadRecord)?;
        match stored["version"].as_u64() {
            Some(version) if version != VERSION => Err(BadInput::OtherVersion(version)),
            _ => serde_json::from_value(stored).map_err(BadInput::BadRecord),
        }
    }

    /// `template` with the addition and its record.
    pub fn apply(template: &Value, addition: Addition, rbac: &str) -> Result<Value, BadInput> {
        let (pod, volumes, flag) = (Pod(&template["spec"]), addition.volumes, addition.flag);
        let is_ours = |it: &Value| volumes.iter().any(|ours| ours["name"] == it["name"]);
        if has_sidecar(pod) || pod.volumes().iter().any(is_ours) {
            return Err(BadInput::AddedByHand);
        }
        let (client, address) = (addition.client.name(), addition.address);
        let (field, to) = match &flag {
            Some(it) => (it.field, format!("{}{address}", it.prefix)),
            None => (Field::Args, format!("--{CSI_ADDRESS}={address}")),
        };
        let mut record = Self {
            version: VERSION,
            rbac: rbac.to_owned(),
            moved: ChangedArgument {
                container: client.clone(),
                field,
                from: flag.as_ref().map(|it| format!("{}{}", it.prefix, it.value)),
                to: to.clone(),
            },
            volumes: volumes.iter().map(|it| text(&it["name"]).into()).collect(),
            empty: BTreeMap::new(),
        };
        let mut template = template.clone();
        let client = container_mut(&mut template, &client)
            .ok_or(BadInput::Malformed("a container's name", "a string"))?;
        let words = record.open_list(client, field.key())?;
        match flag.and_then(|it| words.get_mut(it.index)) {
            Some(word) => *word = to.into(),
            None => words.push(to.into()),
        }
        let spec = &mut template["spec"];
        record
            .open_list(spec, "containers")?
            .push(addition.container);
        if !volumes.is_empty() {
            record.open_list(spec, "volumes")?.extend(volumes);
        }
        let metadata = record.open_mapping(&mut template, "metadata")?;
        let annotations = record.open_mapping(metadata, "annotations")?;
        let stored = serde_json::to_string(&record).map_err(BadInput::BadRecord)?;
        annotations[ANNOTATION] = stored.into();
        Ok(template)
    }

    /// Goes by names and values, never by position, so what others have changed since stays.
    pub fn undo(&self, template: &mut Value) -> Result<(), BadInput> {
        let (moved, field) = (&self.moved, self.moved.field.key());
        if let Some(client) = container_mut(template, &moved.container)
            && let Some(words) = client.get_mut(field).and_then(Value::as_array_mut)
            && let Some(index) = words.iter().rposition(|it| *it == moved.to)
        {
            words.splice(index..=index, moved.from.clone().map(Value::from));
            self.close(client, field);
        }
        let mut remove = |field, names: &[String]| {
            if let Some(Value::Array(items)) = template.pointer_mut(field) {
                items.retain(|it| !names.iter().any(|name| name == text(&it["name"])));
            }
        };
        remove("/spec/containers", &[CONTAINER.to_owned()]);
        remove("/spec/volumes", &self.volumes);
        let pod = Pod(&template["spec"]);
        if let Some(client) = pod.all_containers().find(|it| it.mentions(SOCKET)) {
            return Err(client.error(InContainer::StillWired));
        }
        if let Some(annotations) = template["metadata"]["annotations"].as_object_mut() {
            annotations.remove(ANNOTATION);
        }
        self.close(&mut template["metadata"], "annotations");
        self.close(template, "metadata");
        Ok(())
    }

    fn open_list<'a>(
        &mut self,
        parent: &'a mut Value,
        field: &'static str,
    ) -> Result<&'a mut Vec<Value>, BadInput> {
        let list = self.open(parent, field, json!([])).as_array_mut();
        list.ok_or(BadInput::Malformed(field, "a list"))
    }

    fn open_mapping<'a>(
        &mut self,
        parent: &'a mut Value,
        field: &'static str,
    ) -> Result<&'a mut Value, BadInput> {
        let mapping = Some(self.open(parent, field, json!({}))).filter(|it| it.is_object());
        mapping.ok_or(BadInput::Malformed(field, "a mapping"))
    }

    /// The value at `field`. One that is absent or null becomes `blank`, and we record how it was.
    fn open<'a>(&mut self, parent: &'a mut Value, field: &str, blank: Value) -> &'a mut Value {
        let old = parent.get(field);
        if old.is_none_or(|it| it.is_null() || *it == blank) {
            self.empty.extend(old.map(|it| (field.into(), it.clone())));
            parent[field] = blank;
        }
        &mut parent[field]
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

fn container_mut<'a>(template: &'a mut Value, name: &str) -> Option<&'a mut Value> {
    let fields = template.get_mut("spec")?.as_object_mut()?.iter_mut();
    fields
        .filter(|(field, _)| ["containers", "initContainers"].contains(&field.as_str()))
        .filter_map(|(_, containers)| containers.as_array_mut())
        .flatten()
        .find(|it| it.is_object() && Container(it).name() == name)
}
