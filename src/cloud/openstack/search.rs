//! Reads many IDs from one cloud in a bounded number of requests. Neither API filters by ID.

use std::collections::BTreeMap;

use futures::future::join_all;

use super::session::Session;
use crate::safety::{CloudFault, FaultKind, Lookup};

/// The most IDs that one read asks for one by one.
pub const MOST_GETS: usize = 16;

pub trait Readable: Clone + Send + Sync + 'static {
    type Id: Clone + Ord + Send + Sync + 'static;

    fn id(&self) -> &Self::Id;

    fn key(id: &Self::Id) -> &str;

    /// `None` if the service says that it does not exist.
    fn get(
        session: &Session,
        id: &Self::Id,
    ) -> impl Future<Output = Result<Option<Self>, CloudFault>> + Send;

    fn list(session: &Session) -> impl Future<Output = Result<Vec<Self>, CloudFault>> + Send;
}

/// A list leaves out other projects and Nova's unreachable cells, so only a get can say not found.
/// IDs for which no get is left have no answer.
pub async fn search<R: Readable>(
    session: &Session,
    ids: &[R::Id],
) -> Result<BTreeMap<R::Id, Lookup<R>>, CloudFault> {
    let mut answers = BTreeMap::new();
    if ids.len() > MOST_GETS {
        let listed = R::list(session).await?.into_iter();
        answers.extend(listed.map(|it| (it.id().clone(), Lookup::Found(it))));
    }
    let mut unlisted: Vec<_> = ids.iter().filter(|it| !answers.contains_key(it)).collect();
    // So that every one has its turn in time.
    fastrand::shuffle(&mut unlisted);
    unlisted.truncate(MOST_GETS);
    let gets: Vec<_> = unlisted.iter().map(|id| R::get(session, id)).collect();
    for (id, answer) in unlisted.iter().zip(join_all(gets).await) {
        let lookup = match answer {
            Ok(found) => found.map_or(Lookup::NotFound, Lookup::Found),
            Err(fault) if fault.kind == FaultKind::Throttled => return Err(fault),
            Err(fault) => Lookup::Failed(fault),
        };
        answers.insert((*id).clone(), lookup);
    }
    Ok(answers)
}
