//! Writes a value afresh, with the key order and the spellings of the node that it came from.

use std::collections::HashSet;

use serde_json::{Map, Value};

use super::{ItemChange, Node, Shape, align, scalar};

/// New keys come in the order that people write them in, and then by the alphabet.
const CUSTOMARY_ORDER: [&str; 11] = [
    "apiVersion",
    "kind",
    "metadata",
    "name",
    "namespace",
    "image",
    "args",
    "apiGroups",
    "resources",
    "resourceNames",
    "path",
];

/// A value, and the node that it was read from if it is not new.
#[derive(Clone, Copy)]
pub struct Draft<'a> {
    pub value: &'a Value,
    pub origin: Option<&'a Node>,
}

pub fn to_yaml(value: &Value, origin: Option<&Node>) -> String {
    Draft { value, origin }.block(0) + "\n"
}

/// On one line if `indent` is empty.
pub fn to_json(value: &Value, origin: Option<&Node>, indent: &str) -> String {
    Draft { value, origin }.json(indent, if indent.is_empty() { "" } else { "\n" })
}

impl<'a> Draft<'a> {
    pub fn new(value: &'a Value) -> Self {
        Self {
            value,
            origin: None,
        }
    }

    /// For a place whose first line is already indented to `column`.
    pub fn block(self, column: usize) -> String {
        let lines: Vec<_> = match self.value {
            Value::Array(items) if !items.is_empty() => {
                self.items(items).map(|it| it.as_item(column)).collect()
            }
            Value::Object(map) if !map.is_empty() => {
                let entries = self.entries(map).into_iter();
                entries
                    .map(|(key, it)| it.as_entry(&key.yaml(false), column))
                    .collect()
            }
            Value::String(_) => return self.scalar(false),
            _ => return self.flow(),
        };
        lines.join(&format!("\n{:column$}", ""))
    }

    pub fn as_item(self, column: usize) -> String {
        format!("- {}", self.block(column + 2))
    }

    pub fn as_entry(self, key: &str, column: usize) -> String {
        let inner = column + 2;
        match self.value {
            Value::Null if self.spelling().is_none() => format!("{key}:"),
            Value::Array(items) if items.is_empty() => format!("{key}: []"),
            Value::Object(map) if map.is_empty() => format!("{key}: {{}}"),
            Value::Array(_) | Value::Object(_) => {
                format!("{key}:\n{:inner$}{}", "", self.block(inner))
            }
            _ => format!("{key}: {}", self.scalar(false)),
        }
    }

    pub fn flow(self) -> String {
        match self.value {
            Value::Array(items) => {
                let items: Vec<_> = self.items(items).map(Self::flow).collect();
                format!("[{}]", items.join(", "))
            }
            Value::Object(map) => {
                let entries = self.entries(map).into_iter();
                let entries: Vec<_> = entries
                    .map(|(key, it)| format!("{}: {}", key.yaml(true), it.flow()))
                    .collect();
                format!("{{{}}}", entries.join(", "))
            }
            _ => self.scalar(true),
        }
    }

    fn json(self, indent: &str, margin: &str) -> String {
        let inner = format!("{margin}{indent}");
        let (open, close, parts): (_, _, Vec<_>) = match self.value {
            Value::Array(items) => (
                '[',
                ']',
                self.items(items)
                    .map(|it| it.json(indent, &inner))
                    .collect(),
            ),
            Value::Object(map) => {
                let colon = if indent.is_empty() { ":" } else { ": " };
                let entry = |(key, it): (Key, Self)| {
                    format!(
                        "{}{colon}{}",
                        scalar::double_quoted(key.name),
                        it.json(indent, &inner)
                    )
                };
                ('{', '}', self.entries(map).into_iter().map(entry).collect())
            }
            Value::String(text) => return scalar::double_quoted(text),
            _ => return self.scalar(true),
        };
        match parts.is_empty() {
            true => format!("{open}{close}"),
            false => format!(
                "{open}{inner}{}{margin}{close}",
                parts.join(&format!(",{inner}"))
            ),
        }
    }

    fn scalar(self, in_flow: bool) -> String {
        match (self.spelling(), self.value) {
            (Some(spelling), _) => spelling.to_owned(),
            (None, Value::String(text)) => scalar::string(text, in_flow),
            (None, other) => other.to_string(),
        }
    }

    fn spelling(self) -> Option<&'a str> {
        match &*self.origin?.shape {
            Shape::Scalar { value, spelling } if value == self.value => spelling.as_deref(),
            _ => None,
        }
    }

    fn items(self, items: &'a [Value]) -> impl Iterator<Item = Self> {
        let changes = align(self.origin.map_or(&[], Node::items), items);
        changes.into_iter().filter_map(|change| match change {
            ItemChange::Kept(node, value) => Some(Self {
                value,
                origin: Some(node),
            }),
            ItemChange::Added(value) => Some(Self::new(value)),
            ItemChange::Removed(_) => None,
        })
    }

    fn entries(self, map: &'a Map<String, Value>) -> Vec<(Key<'a>, Self)> {
        let kept = self
            .origin
            .map_or(&[][..], Node::entries)
            .iter()
            .filter_map(|entry| {
                let key = Key {
                    name: &entry.name,
                    origin: Some(&entry.key),
                };
                Some((
                    key,
                    Self {
                        value: map.get(&entry.name)?,
                        origin: Some(&entry.value),
                    },
                ))
            });
        let added = new_entries(map, self.origin).into_iter();
        kept.chain(added.map(|(name, value)| (Key { name, origin: None }, Self::new(value))))
            .collect()
    }
}

/// The entries of `map` that `origin` lacks.
pub fn new_entries<'a>(
    map: &'a Map<String, Value>,
    origin: Option<&Node>,
) -> Vec<(&'a String, &'a Value)> {
    let old = origin.map_or(&[][..], Node::entries);
    let old: HashSet<_> = old.iter().map(|it| &it.name).collect();
    let mut added: Vec<_> = map.iter().filter(|(name, _)| !old.contains(name)).collect();
    added.sort_by_key(|(name, _)| {
        CUSTOMARY_ORDER
            .iter()
            .position(|it| it == name)
            .unwrap_or(usize::MAX)
    });
    added
}

struct Key<'a> {
    name: &'a str,
    origin: Option<&'a Node>,
}

impl Key<'_> {
    fn yaml(&self, in_flow: bool) -> String {
        match self.origin.map(|it| &*it.shape) {
            Some(Shape::Scalar {
                spelling: Some(spelling),
                ..
            }) => spelling.clone(),
            _ => scalar::string(self.name, in_flow),
        }
    }
}
