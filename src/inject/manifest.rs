//! An input as a series of Kubernetes objects, and the way back to text.

use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::refusal::{BadInput, Location, Refusal};
use super::yaml::{self, Budget, Node};

const BOM: char = '\u{feff}';

pub struct Manifest<'a> {
    documents: Vec<Document<'a>>,
    is_json: bool,
    newline: &'static str,
    pub objects: Vec<Object>,
}

struct Document<'a> {
    /// What sets it apart from the one before: a `---` line, a byte order mark, or space in JSON.
    head: &'a str,
    body: &'a str,
    /// `None` if it is empty.
    root: Option<Node>,
}

/// A document, or an item of a List, and what is to become of it.
pub struct Object {
    pub location: Location,
    pub value: Value,
    pub is_removed: bool,
    /// New objects, to be written just before it.
    pub preceded_by: Vec<Value>,
    document: usize,
}

impl Object {
    /// Such as `Deployment ebs-csi-controller`.
    pub fn title(&self) -> &str {
        self.location.title.as_deref().unwrap_or_default()
    }

    pub fn refusal(&self, cause: BadInput) -> Refusal {
        Refusal::At(self.location.clone(), cause)
    }
}

impl<'a> Manifest<'a> {
    pub fn read(text: &'a str) -> Result<Self, Refusal> {
        let json = split_json(text);
        let is_crlf = text.find('\n').is_some_and(|it| text[..it].ends_with('\r'));
        let mut manifest = Self {
            documents: Vec::new(),
            is_json: json.is_some(),
            newline: if is_crlf { "\r\n" } else { "\n" },
            objects: Vec::new(),
        };
        let mut budget = Budget::default();
        let mut location = Location {
            number: 1,
            item: None,
            line: 1,
            title: None,
        };
        for (head, body) in json.unwrap_or_else(|| split_yaml(text)) {
            location.line += head.matches('\n').count();
            let root = yaml::read(body, &mut budget).map_err(|error| {
                location.line += error.line.saturating_sub(1);
                Refusal::At(location.clone(), error.cause.into())
            })?;
            let value = root.as_ref().map_or(Value::Null, Node::value);
            let root = root.filter(|_| !value.is_null());
            if root.is_some() {
                manifest.add_objects(value, &location)?;
                location.number += 1;
            }
            manifest.documents.push(Document { head, body, root });
            location.line += body.matches('\n').count();
        }
        match location.number {
            1 => Err(Refusal::Empty),
            _ => Ok(manifest),
        }
    }

    pub fn values(&self) -> impl Iterator<Item = &Value> {
        self.objects.iter().map(|it| &it.value)
    }

    fn add_objects(&mut self, document: Value, location: &Location) -> Result<(), Refusal> {
        let values: Vec<_> = match items(&document) {
            Some(items) => (1..).map(Some).zip(items.iter().cloned()).collect(),
            None => vec![(None, document)],
        };
        for (item, value) in values {
            let name = value["metadata"]["name"].as_str().unwrap_or("with no name");
            let title = value["kind"].as_str().map(|kind| format!("{kind} {name}"));
            let location = Location {
                item,
                title,
                ..*location
            };
            if !value.is_object() {
                return Err(Refusal::At(location, BadInput::NotAnObject));
            }
            let document = self.documents.len();
            self.objects.push(Object {
                location,
                value,
                is_removed: false,
                preceded_by: Vec::new(),
                document,
            });
        }
        Ok(())
    }

    /// Documents that did not change are written as they were read.
    pub fn write(self, notes: &mut Vec<String>) -> String {
        let separator = format!("{}{}", if self.is_json { "" } else { "---" }, self.newline);
        let (mut text, mut objects) = (String::new(), self.objects.iter().peekable());
        // `inject` puts new documents between a head and its body. For `uninject` to restore every
        // byte, a removed document must therefore hand its head on to the next.
        let mut spare_head = None;
        for (index, document) in self.documents.iter().enumerate() {
            let own = std::iter::from_fn(|| objects.next_if(|it| it.document == index));
            let bodies = self.bodies(document, &own.collect::<Vec<_>>(), notes);
            let head = spare_head.take().filter(|_| document.head == separator);
            let head = head.unwrap_or(document.head);
            if bodies.is_empty() {
                spare_head = Some(head);
            } else {
                text += head;
                text += &bodies.join(&separator);
            }
        }
        text
    }

    /// The texts that take the place of `document`, whose objects are `objects`.
    fn bodies(
        &self,
        document: &Document,
        objects: &[&Object],
        notes: &mut Vec<String>,
    ) -> Vec<String> {
        let Some(root) = &document.root else {
            return vec![document.body.to_owned()];
        };
        let mut values = Vec::new();
        for object in objects {
            values.extend_from_slice(&object.preceded_by);
            values.extend((!object.is_removed).then(|| object.value.clone()));
        }
        let original = root.value();
        if items(&original).is_some() {
            let mut list = original.clone();
            list["items"] = values.into();
            values = vec![list];
        } else if self.is_json && values.len() > 1 && self.objects.len() == 1 {
            // A reader that gave us one JSON value expects one back, so several go into a List.
            let list = json!({"apiVersion": "v1", "kind": "List", "items": values});
            return vec![self.serialize(document, &list, None)];
        }
        let Some(value) = values.pop() else {
            return Vec::new();
        };
        let edited = match (value == original, self.is_json) {
            (true, _) => Some(document.body.to_owned()),
            (false, true) => None,
            (false, false) => yaml::splice(document.body, root, &value, self.newline),
        };
        if let (None, false, Some(object)) = (&edited, self.is_json, objects.first()) {
            notes.push(format!(
                "document {} could not be edited in place, so its aliases are expanded and its comments are gone",
                object.location.number
            ));
        }
        let added = values.iter().map(|it| self.serialize(document, it, None));
        added
            .chain([edited.unwrap_or_else(|| self.serialize(document, &value, Some(root)))])
            .collect()
    }

    fn serialize(&self, document: &Document, value: &Value, origin: Option<&Node>) -> String {
        let text = if self.is_json {
            let line = document.body.lines().nth(1).unwrap_or_default();
            yaml::to_json(value, origin, &line[..line.len() - line.trim_start().len()])
        } else {
            yaml::to_yaml(value, origin)
        };
        text.replace('\n', self.newline)
    }
}

fn items(document: &Value) -> Option<&Vec<Value>> {
    let is_list = document["kind"].as_str()?.ends_with("List");
    document["items"].as_array().filter(|_| is_list)
}

/// Heads and bodies, if the text is one JSON object or several in a row.
fn split_json(text: &str) -> Option<Vec<(&str, &str)>> {
    let (mut parts, mut rest) = (Vec::new(), text);
    loop {
        let value = rest.trim_start_matches([BOM, ' ', '\t', '\r', '\n']);
        let head = &rest[..rest.len() - value.len()];
        if value.is_empty() {
            parts.push((head, ""));
            return Some(parts);
        }
        let mut values = serde_json::Deserializer::from_str(value).into_iter::<IgnoredAny>();
        values.next().filter(|_| value.starts_with('{'))?.ok()?;
        let (body, after) = value.split_at(values.byte_offset());
        parts.push((head, body));
        rest = after;
    }
}

/// Heads and bodies, split at `---` lines as kubectl does.
fn split_yaml(text: &str) -> Vec<(&str, &str)> {
    let (mut bounds, mut offset) = (vec![(0, 0)], 0);
    for line in text.split_inclusive('\n') {
        let after = line.trim_start_matches(BOM).strip_prefix("---");
        if after.is_some_and(|it| it.trim().is_empty() || it.trim().starts_with('#')) {
            bounds.push((offset, offset + line.len()));
        }
        offset += line.len();
    }
    let ends = bounds.iter().skip(1).map(|it| it.0).chain([text.len()]);
    let split = |(&(head, body), end): (&(usize, usize), usize)| {
        let body = text[body..end].trim_start_matches(BOM);
        (&text[head..end - body.len()], body)
    };
    bounds.iter().zip(ends).map(split).collect()
}
