//! The result of reading several volumes or machines at once.

use std::collections::BTreeMap;

use super::Result;
use crate::safety::{CloudFault, FaultKind, Lookup};

/// What a read says of each ID. The rules act on "not found", so a source must state it outright:
/// an ID that is left out counts as a failed read.
#[derive(Debug)]
pub struct Answers<K, V>(BTreeMap<K, Lookup<V>>);

impl<K: Clone + Ord, V: Clone> Answers<K, V> {
    /// For an API whose answer is known to name every one of `asked` that exists.
    pub fn complete(asked: &[K], found: impl IntoIterator<Item = (K, V)>) -> Self {
        let missing = asked.iter().map(|id| (id.clone(), Lookup::NotFound));
        let found = found.into_iter().map(|(id, it)| (id, Lookup::Found(it)));
        missing.chain(found).collect()
    }

    /// From one request for each ID, where `None` is not found. Throttling fails the whole read, so
    /// that the budget hears of it and backs off.
    pub(super) fn of_each(
        replies: impl IntoIterator<Item = (K, Result<Option<V>>)>,
    ) -> Result<Self> {
        let answer = |(id, reply): (K, Result<Option<V>>)| match reply {
            Ok(found) => Ok((id, found.map_or(Lookup::NotFound, Lookup::Found))),
            Err(fault) if fault.kind == FaultKind::Throttled => Err(fault),
            Err(fault) => Ok((id, Lookup::Failed(fault))),
        };
        replies.into_iter().map(answer).collect()
    }

    /// Of two answers for one ID, the one in `later` counts.
    pub(super) fn and(mut self, later: Self) -> Self {
        self.0.extend(later.0);
        self
    }

    pub fn of(&self, id: &K) -> Lookup<V> {
        let detail = "the answer does not mention it";
        let unanswered = || CloudFault::new("the read", FaultKind::Unanswered, detail);
        (self.0.get(id).cloned()).unwrap_or_else(|| Lookup::Failed(unanswered()))
    }

    pub fn mentions(&self, id: &K) -> bool {
        self.0.contains_key(id)
    }

    #[cfg(test)]
    pub fn found(&self) -> impl Iterator<Item = &V> {
        self.0.values().filter_map(Lookup::found)
    }
}

impl<K: Ord, V> FromIterator<(K, Lookup<V>)> for Answers<K, V> {
    fn from_iter<I: IntoIterator<Item = (K, Lookup<V>)>>(answers: I) -> Self {
        let mut all = BTreeMap::new();
        // Of two answers for one ID, the later counts.
        all.extend(answers);
        Self(all)
    }
}
