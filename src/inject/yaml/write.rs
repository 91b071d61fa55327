//! Writes a value as new text, with the key order and the spellings of the node that it came from.

use std::collections::HashSet;

use serde_json::Value;

use super::{ItemChange, Mapping, Node, align, scalar};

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
    pub fn new(value: &'a Value, origin: Option<&'a Node>) -> Self {
        Self { value, origin }
    }

    /// For a place whose first line is already indented to `column`.
    pub fn block(self, column: usize) -> String {
        let lines: Vec<_> = match self.value {
            Value::Array(items) if !items.is_empty() => {
                self.items(items).map(|it| it.as_item(column)).collect()
            }
            Value::Object(map) if !map.is_empty() => {
                let entries = self.yaml_entries(map, false);
                entries.map(|(key, it)| it.as_entry(&key, column)).collect()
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
                let entry = |(key, it): (String, Self)| format!("{key}: {}", it.flow());
                let entries: Vec<_> = self.yaml_entries(map, true).map(entry).collect();
                format!("{{{}}}", entries.join(", "))
            }
            _ => self.scalar(true),
        }
    }

    fn json(self, indent: &str, margin: &str) -> String {
        let inner = format!("{margin}{indent}");
        let json = |it: Self| it.json(indent, &inner);
        let (open, close, parts): (_, _, Vec<_>) = match self.value {
            Value::Array(items) => ('[', ']', self.items(items).map(json).collect()),
            Value::Object(map) => {
                let colon = if indent.is_empty() { ":" } else { ": " };
                let entry = |(name, _, it)| scalar::double_quoted(name) + colon + &json(it);
                ('{', '}', self.entries(map).map(entry).collect())
            }
            Value::String(text) => return scalar::double_quoted(text),
            _ => return self.scalar(true),
        };
        let parts = parts.join(&format!(",{inner}"));
        match parts.is_empty() {
            true => format!("{open}{close}"),
            false => format!("{open}{inner}{parts}{margin}{close}"),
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
        let origin = self.origin?;
        origin.spelling().filter(|_| origin.value() == *self.value)
    }

    fn items(self, items: &'a [Value]) -> impl Iterator<Item = Self> {
        let changes = align(self.origin.map_or(&[], Node::items), items);
        changes.into_iter().filter_map(|change| match change {
            ItemChange::Kept(node, value) => Some(Self::new(value, Some(node))),
            ItemChange::Added(value) => Some(Self::new(value, None)),
            ItemChange::Removed(_) => None,
        })
    }

    /// Each key, its spelling if that is special, and its value. Those of the origin come first.
    fn entries(self, map: &'a Mapping) -> impl Iterator<Item = (&'a str, Option<&'a str>, Self)> {
        let old = self.origin.into_iter().flat_map(Node::entries);
        let kept = old.filter_map(|it| {
            let draft = Self::new(map.get(&it.name)?, Some(&it.value));
            Some((it.name.as_str(), it.key.spelling(), draft))
        });
        let added = new_entries(map, self.origin).into_iter();
        kept.chain(added.map(|(name, value)| (name.as_str(), None, Self::new(value, None))))
    }

    fn yaml_entries(self, map: &'a Mapping, in_flow: bool) -> impl Iterator<Item = (String, Self)> {
        self.entries(map).map(move |(name, spelling, value)| {
            let key = spelling.map_or_else(|| scalar::string(name, in_flow), str::to_owned);
            (key, value)
        })
    }
}

/// The entries of `map` that `origin` lacks.
pub fn new_entries<'a>(map: &'a Mapping, origin: Option<&Node>) -> Vec<(&'a String, &'a Value)> {
    let old = origin.map_or(&[][..], Node::entries);
    let old: HashSet<_> = old.iter().map(|it| &it.name).collect();
    let mut added: Vec<_> = map.iter().filter(|(name, _)| !old.contains(name)).collect();
    let rank = |name: &str| CUSTOMARY_ORDER.iter().position(|it| *it == name);
    added.sort_by_key(|(name, _)| rank(name).unwrap_or(usize::MAX));
    added
}
