//! YAML and JSON as a tree that remembers how it was written.
//!
//! The rules work on plain JSON values. The tree turns a changed value back into text that differs
//! from the input as little as it can.

mod read;
mod scalar;
mod splice;
mod write;

use std::ops::Range;
use std::rc::Rc;

use serde_json::{Value, json};

pub use read::{Budget, Unreadable, read};
pub use splice::splice;
pub use write::{to_json, to_yaml};

type Mapping = serde_json::Map<String, Value>;

/// Cheap to clone, so that an alias costs nothing until its size has been checked.
#[derive(Clone, Debug)]
pub struct Node {
    shape: Rc<Shape>,
    style: Style,
    span: Range<usize>,
}

#[derive(Debug)]
enum Shape {
    Scalar {
        value: Value,
        /// How anything but an ordinary string was written, such as `0644` or `yes`.
        spelling: Option<String>,
    },
    Sequence(Vec<Node>),
    Mapping(Vec<Entry>),
}

#[derive(Clone, Debug)]
struct Entry {
    name: String,
    key: Node,
    value: Node,
    /// It came through `<<`, so its text is elsewhere.
    merged: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Style {
    Plain,
    SingleQuoted,
    DoubleQuoted,
    Block,
    Flow,
    /// An alias, a block scalar or an omitted value: it has no text that can be edited in place.
    Opaque,
}

impl Node {
    /// The value as Kubernetes reads it.
    pub fn value(&self) -> Value {
        match &*self.shape {
            Shape::Scalar { value, .. } => value.clone(),
            Shape::Sequence(items) => items.iter().map(Self::value).collect(),
            Shape::Mapping(entries) => entries
                .iter()
                .map(|it| (it.name.clone(), it.value.value()))
                .collect(),
        }
    }

    fn spelling(&self) -> Option<&str> {
        match &*self.shape {
            Shape::Scalar { spelling, .. } => spelling.as_deref(),
            _ => None,
        }
    }

    fn items(&self) -> &[Node] {
        match &*self.shape {
            Shape::Sequence(items) => items,
            _ => &[],
        }
    }

    fn entries(&self) -> &[Entry] {
        match &*self.shape {
            Shape::Mapping(entries) => entries,
            _ => &[],
        }
    }
}

/// What became of one item of a list.
enum ItemChange<'a> {
    Kept(&'a Node, &'a Value),
    Removed(&'a Node),
    Added(&'a Value),
}

/// Pairs old items with new ones: objects by kind and name, and anything else by value or position.
fn align<'a>(old: &'a [Node], new: &'a [Value]) -> Vec<ItemChange<'a>> {
    let identity = |item: &Value| match item {
        Value::Object(_) => {
            let (kind, metadata) = (&item["kind"], &item["metadata"]);
            json!([kind, item["name"], metadata["name"], metadata["namespace"]])
        }
        other => other.clone(),
    };
    let old_ids: Vec<Value> = old.iter().map(|it| identity(&it.value())).collect();
    let new_ids: Vec<Value> = new.iter().map(identity).collect();
    let (mut changes, mut i, mut j) = (Vec::new(), 0, 0);
    while i < old.len() && j < new.len() {
        let stays = new_ids[j..].contains(&old_ids[i]);
        let replaced = !stays && !new[j].is_object() && !old_ids[i..].contains(&new_ids[j]);
        if old_ids[i] == new_ids[j] || replaced {
            changes.push(ItemChange::Kept(&old[i], &new[j]));
            (i, j) = (i + 1, j + 1);
        } else if stays {
            changes.push(ItemChange::Added(&new[j]));
            j += 1;
        } else {
            changes.push(ItemChange::Removed(&old[i]));
            i += 1;
        }
    }
    changes.extend(old[i..].iter().map(ItemChange::Removed));
    changes.extend(new[j..].iter().map(ItemChange::Added));
    changes
}
