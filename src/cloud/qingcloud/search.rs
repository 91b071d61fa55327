//! Reads many volumes in a bounded number of calls, although one unknown ID can fail a whole call.
//!
//! The API's reference says that an unknown ID fails the call, while QingCloud's own driver expects
//! it to be left out of the answer. We allow for both.

use std::collections::BTreeSet;
use std::sync::Mutex;

use super::client::Client;
use super::fault;
use super::sign::Query;
use super::translate::{self, VolumeRecord};
use crate::cloud::{Answers, Result};
use crate::runtime::lock;
use crate::safety::{Lookup, Volume, VolumeId};

/// Enough to find two unknown IDs in a full batch, by halving it.
const MOST_CALLS: usize = 32;
/// How many of the IDs that were unknown before are asked for in one read, each by a call of its
/// own.
const MOST_RECHECKS: usize = 2;
const MOST_REMEMBERED: usize = 10_000;

#[derive(Default)]
pub struct VolumeReader {
    /// The IDs that have failed a call. We keep them out of later batches, which they would fail
    /// too.
    unknown_ids: Mutex<BTreeSet<VolumeId>>,
}

impl VolumeReader {
    /// Once `MOST_CALLS` are spent, the remaining IDs get no answer.
    pub async fn volumes(
        &self,
        client: &Client,
        ids: &[VolumeId],
    ) -> Result<Answers<VolumeId, Volume>> {
        let (mut unknown_ids, others): (Vec<_>, Vec<_>) =
            (ids.iter().cloned()).partition(|it| lock(&self.unknown_ids).contains(it));
        // In a fixed order, the same IDs would be left without an answer every time.
        fastrand::shuffle(&mut unknown_ids);
        let mut groups: Vec<_> = unknown_ids.chunks(1).take(MOST_RECHECKS).collect();
        groups.push(&others);

        let mut answers = Vec::new();
        for _ in 0..MOST_CALLS {
            let Some(group) = groups.pop() else { break };
            match (read(client, group).await, group) {
                (Ok(found), _) => {
                    lock(&self.unknown_ids).retain(|it| !group.contains(it));
                    answers.extend(group.iter().map(|id| (id.clone(), found.of(id))));
                }
                (Err(fault), _) if !fault::is_not_found(&fault) => {
                    return Err(fault);
                }
                (Err(_), [id]) => {
                    self.remember_unknown(id);
                    answers.push((id.clone(), Lookup::NotFound));
                }
                (Err(_), _) => groups.extend(group.chunks(group.len().div_ceil(2))),
            }
        }
        Ok(answers.into_iter().collect())
    }

    fn remember_unknown(&self, id: &VolumeId) {
        let mut unknown_ids = lock(&self.unknown_ids);
        if unknown_ids.len() >= MOST_REMEMBERED {
            unknown_ids.pop_first();
        }
        unknown_ids.insert(id.clone());
    }
}

async fn read(client: &Client, ids: &[VolumeId]) -> Result<Answers<VolumeId, Volume>> {
    let asked: Vec<_> = ids.iter().map(VolumeId::as_str).collect();
    let query = Query::default();
    let records = client.list::<VolumeRecord>(&asked, query).await?;
    let found = records.into_values().filter_map(translate::volume);
    Ok(Answers::complete(ids, found.map(|it| (it.id.clone(), it))))
}
