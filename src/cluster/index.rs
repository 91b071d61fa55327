//! Finds objects by one of their fields. The names under each key are a sorted `Vec`, since most
//! keys have one name, for which a set would take ten times the room.

use std::collections::BTreeMap;

pub struct Index<K, N>(BTreeMap<K, Vec<N>>);

impl<K, N> Default for Index<K, N> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Clone + Ord, N: Clone + Ord> Index<K, N> {
    pub fn keys(&self) -> impl Iterator<Item = &K> {
        self.0.keys()
    }

    pub fn get<'a>(&'a self, key: &K) -> impl Iterator<Item = &'a N> + use<'a, K, N> {
        self.0.get(key).into_iter().flatten()
    }

    /// Moves `name` from the key of its `old` value to that of its `new` one.
    pub fn update<V>(
        &mut self,
        name: &N,
        old: &Option<V>,
        new: &Option<V>,
        field: impl Fn(&V) -> Option<&K>,
    ) {
        if let Some(key) = old.as_ref().and_then(&field)
            && let Some(names) = self.0.get_mut(key)
        {
            names.retain(|it| it != name);
            if names.is_empty() {
                self.0.remove(key);
            }
        }
        if let Some(key) = new.as_ref().and_then(&field) {
            let names = self.0.entry(key.clone()).or_default();
            names.reserve_exact(1);
            names.insert(names.partition_point(|it| it < name), name.clone());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_index_keeps_names_in_order_and_drops_a_key_with_its_last() {
        let mut index = Index::<u8, char>::default();
        let mut update = |name, old, new| index.update(&name, &old, &new, |it: &u8| Some(it));
        update('b', None, Some(1));
        update('c', None, Some(2));
        update('a', None, Some(1));
        update('b', Some(1), Some(1));
        update('c', Some(2), Some(1));
        assert_eq!(index.0, BTreeMap::from([(1, vec!['a', 'b', 'c'])]));
    }
}
