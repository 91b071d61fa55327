//! Objects without the bulky fields that we never read. At 5,000 nodes, parsing those was the
//! largest part of our work.

use std::borrow::Cow;
use std::fmt;

use kube::Resource;
use kube::core::ObjectMeta;
use serde::de::{DeserializeSeed, IgnoredAny, IntoDeserializer, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, forward_to_deserialize_any};

/// The parts of an object in which fields are skipped. Other maps have keys that users choose.
const PARTS: [&str; 2] = ["metadata", "status"];
const SKIPPED: [&str; 7] = [
    "managedFields",
    "ownerReferences",
    "images",
    "addresses",
    "allocatable",
    "capacity",
    "runtimeHandlers",
];

/// A `K` that is parsed without the `SKIPPED` fields. Not for a pod, since we read its owners.
#[derive(Clone, Debug)]
pub struct Lean<K>(pub K);

impl<K: Resource<DynamicType = ()>> Resource for Lean<K> {
    type DynamicType = ();
    type Scope = K::Scope;

    fn kind(_: &()) -> Cow<'_, str> {
        K::kind(&())
    }

    fn group(_: &()) -> Cow<'_, str> {
        K::group(&())
    }

    fn version(_: &()) -> Cow<'_, str> {
        K::version(&())
    }

    fn plural(_: &()) -> Cow<'_, str> {
        K::plural(&())
    }

    fn meta(&self) -> &ObjectMeta {
        self.0.meta()
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        self.0.meta_mut()
    }
}

impl<'de, K: Deserialize<'de>> Deserialize<'de> for Lean<K> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        K::deserialize(Skipping(input)).map(Self)
    }
}

/// Wraps a deserializer, a seed or a visitor, so that the map at the end of that chain is read
/// through [`Fields`]. It can read only a map, or an optional map.
struct Skipping<T>(T);

impl<'de, D: Deserializer<'de>> Deserializer<'de> for Skipping<D> {
    type Error = D::Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        self.0.deserialize_map(Skipping(visitor))
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        self.0.deserialize_option(Skipping(visitor))
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct
        newtype_struct seq tuple tuple_struct map struct enum identifier ignored_any
    }
}

impl<'de, S: DeserializeSeed<'de>> DeserializeSeed<'de> for Skipping<S> {
    type Value = S::Value;

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<S::Value, D::Error> {
        self.0.deserialize(Skipping(input))
    }
}

impl<'de, V: Visitor<'de>> Visitor<'de> for Skipping<V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.expecting(f)
    }

    fn visit_none<E: serde::de::Error>(self) -> Result<V::Value, E> {
        self.0.visit_none()
    }

    fn visit_some<D: Deserializer<'de>>(self, input: D) -> Result<V::Value, D::Error> {
        self.0.visit_some(Skipping(input))
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<V::Value, A::Error> {
        self.0.visit_map(Fields {
            map,
            at_part: false,
        })
    }
}

/// A map without its `SKIPPED` keys.
struct Fields<A> {
    map: A,
    /// Whether the next value is one of the `PARTS`.
    at_part: bool,
}

#[derive(Deserialize)]
struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Fields<A> {
    type Error = A::Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, A::Error> {
        while let Some(Key(key)) = self.map.next_key()? {
            if !SKIPPED.contains(&&*key) {
                self.at_part = PARTS.contains(&&*key);
                return seed.deserialize(key.into_deserializer()).map(Some);
            }
            self.map.next_value::<IgnoredAny>()?;
        }
        Ok(None)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        if self.at_part {
            self.map.next_value_seed(Skipping(seed))
        } else {
            self.map.next_value_seed(seed)
        }
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Node;
    use serde_json::{Value, json};

    use super::*;

    fn lean(node: &Value) -> serde_json::Result<Node> {
        serde_json::from_str::<Lean<Node>>(&node.to_string()).map(|it| it.0)
    }

    #[test]
    fn only_the_bulky_fields_are_left_out() {
        let mut node = json!({
            "metadata": {"name": "n", "labels": {"images": "a", "status": "b"}},
            "spec": {"providerID": "p"},
            "status": {"conditions": [{"type": "Ready", "status": "True"}], "volumesInUse": ["v"]},
        });
        let expected: Node = serde_json::from_value(node.clone()).unwrap();
        node["metadata"]["managedFields"] = json!([{"fieldsV1": {"f:status": {}}}]);
        node["status"]["images"] = json!([{"names": ["i"]}]);
        assert_eq!(lean(&node).unwrap(), expected);
    }

    #[test]
    fn a_part_may_be_null_but_not_malformed() {
        assert_eq!(lean(&json!({"status": null})).unwrap(), Node::default());
        assert!(lean(&json!({"status": 1})).is_err());
    }
}
