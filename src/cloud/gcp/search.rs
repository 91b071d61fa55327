//! Reads many resources in a bounded number of requests.
//!
//! Lists find most of them. Absence from a list is no evidence, so the rest are asked for one by
//! one, and those that the allowance does not reach get no answer.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use futures::future::join_all;

use super::api::{Api, Record};
use super::ids::{Collection, Resource};
use crate::cloud::{Answers, Result};
use crate::safety::{CloudFault, FaultKind, Lookup};

const MOST_LISTS: usize = 8;
const MOST_GETS: usize = 16;

/// The resources that an ID may mean. At most one of them may exist.
pub type Candidates = Result<Vec<Resource>>;

type Known<T> = BTreeMap<Resource, Result<Option<T>>>;

/// `translate` is given each record that is found, with the resource that it was asked for as.
pub async fn search<K: Clone + Ord, T: Record, V>(
    api: &Api,
    ids: &[K],
    candidates: &[Candidates],
    translate: impl Fn(&K, &Resource, &T) -> Result<V>,
) -> Result<Answers<K, V>> {
    let mut known = list(api, candidates).await;
    check_throttling(&known)?;
    let missing = choose_missing(candidates, &known);
    let records = join_all(missing.iter().map(|it| api.get::<T>(it))).await;
    known.extend(missing.into_iter().cloned().zip(records));
    check_throttling(&known)?;

    let answers = ids.iter().zip(candidates).filter_map(|(id, candidates)| {
        let answer = only_one(candidates, &known)?.and_then(|found| match found {
            Some((resource, record)) => translate(id, resource, record).map(Lookup::Found),
            None => Ok(Lookup::NotFound),
        });
        Some((id.clone(), answer))
    });
    let answers: Vec<_> = answers.collect();
    // One zone's outage fails only its own IDs. A fault that every ID shares fails the whole read,
    // so that the batcher retries it.
    if let Some((_, Err(fault))) = answers.first()
        && answers.iter().all(|it| it.1.as_ref().err() == Some(fault))
    {
        return Err(fault.clone());
    }
    let lookups = answers.into_iter();
    Ok(lookups
        .map(|(id, answer)| (id, answer.unwrap_or_else(Lookup::Failed)))
        .collect())
}

/// Lists the collections of which the most is wanted. A lone name is better asked for directly.
async fn list<T: Record>(api: &Api, candidates: &[Candidates]) -> Known<T> {
    let mut groups = BTreeMap::<&Collection, BTreeSet<&Resource>>::new();
    for resource in candidates.iter().flatten().flatten() {
        (groups.entry(&resource.collection).or_default()).insert(resource);
    }
    let mut groups: Vec<_> = groups.into_iter().filter(|it| it.1.len() > 1).collect();
    groups.sort_by_key(|(_, wanted)| Reverse(wanted.len()));
    groups.truncate(MOST_LISTS);
    let lists = (groups.iter()).map(|(collection, wanted)| list_one(api, collection, wanted));
    join_all(lists).await.into_iter().flatten().collect()
}

async fn list_one<T: Record>(
    api: &Api,
    collection: &Collection,
    wanted: &BTreeSet<&Resource>,
) -> Known<T> {
    let names: Vec<_> = wanted.iter().map(|it| it.name.as_str()).collect();
    let filter = format!("name eq \"({})\"", names.join("|"));
    let identify = |record: T| {
        let link = Resource::of_link(record.self_link())?;
        let resource = (wanted.iter()).find(|it| it.name == link.name && it.is(&link))?;
        Some((Resource::clone(resource), Ok(Some(record))))
    };
    match api.list::<T>(&collection.to_string(), &filter).await {
        Ok(listing) => listing.items.into_iter().filter_map(identify).collect(),
        // The driver's custom role may get, but not list.
        Err(fault) if matches!(fault.kind, FaultKind::Denied | FaultKind::Rejected) => {
            tracing::warn!(%fault, "cannot list, so reading only {MOST_GETS} at a time");
            Known::new()
        }
        Err(fault) => (wanted.iter())
            .map(|&it| (it.clone(), Err(fault.clone())))
            .collect(),
    }
}

/// Takes the IDs in random order, so that none is left out every time.
fn choose_missing<'a, T>(candidates: &'a [Candidates], known: &Known<T>) -> Vec<&'a Resource> {
    let mut searches: Vec<_> = candidates.iter().flatten().collect();
    fastrand::shuffle(&mut searches);
    let mut chosen = Vec::new();
    for resource in searches.into_iter().flatten() {
        if chosen.len() < MOST_GETS && !known.contains_key(resource) && !chosen.contains(&resource)
        {
            chosen.push(resource);
        }
    }
    chosen
}

/// Throttling fails the whole read, so that the budget hears of it and backs off.
fn check_throttling<T>(known: &Known<T>) -> Result<()> {
    let mut faults = known.values().filter_map(|it| it.as_ref().err());
    (faults.find(|it| it.kind == FaultKind::Throttled)).map_or(Ok(()), |it| Err(it.clone()))
}

type Match<'a, T> = Result<Option<(&'a Resource, &'a T)>>;

/// The candidate that exists; `None` if one of them was not asked about.
fn only_one<'a, T: Record>(
    candidates: &'a Candidates,
    known: &'a Known<T>,
) -> Option<Match<'a, T>> {
    let candidates = match candidates {
        Ok(candidates) => candidates,
        Err(fault) => return Some(Err(fault.clone())),
    };
    let mut found = Vec::new();
    for resource in candidates {
        match known.get(resource)? {
            Ok(record) => found.extend(record.as_ref().map(|it| (resource, it))),
            Err(fault) => return Some(Err(fault.clone())),
        }
    }
    if found.len() > 1 {
        let zones: Vec<_> = found.iter().map(|it| &*it.0.collection.location).collect();
        let detail = format!(
            "the handle names no zone, and there is a disk of its name in each of {}",
            zones.join(", ")
        );
        return Some(Err(CloudFault::new(T::GET, FaultKind::Rejected, detail)));
    }
    Some(Ok(found.pop()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_read_asks_for_few_of_the_missing_but_many_reads_ask_for_all() {
        let disk = |it| Resource::of_handle(&format!("projects/p/zones/z/disks/d{it}")).unwrap();
        let candidates: Vec<_> = (0..100).map(|it| Ok(vec![disk(it)])).collect();
        let mut asked = BTreeSet::new();
        for _ in 0..1000 {
            let chosen = choose_missing(&candidates, &Known::<()>::new());
            assert_eq!(chosen.len(), MOST_GETS);
            asked.extend(chosen);
        }
        assert_eq!(asked.len(), candidates.len());
    }
}
