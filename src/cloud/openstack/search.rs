//! Reads many IDs from one cloud in a bounded number of requests. Neither API filters by ID.

use std::fmt::Display;

use futures::future::join_all;

use super::session::Session;
use crate::cloud::{Answers, Result};
use crate::safety::Lookup;

/// The most IDs that one read asks for one by one.
pub const MOST_GETS: usize = 16;

pub trait Readable: Clone + Send + Sync + 'static {
    type Id: Clone + Display + Ord + Send + Sync + 'static;

    fn id(&self) -> &Self::Id;

    /// `None` if the service says that it does not exist.
    fn get(session: &Session, id: &Self::Id) -> impl Future<Output = Result<Option<Self>>> + Send;

    fn list(session: &Session) -> impl Future<Output = Result<Vec<Self>>> + Send;
}

/// A list leaves out other projects and Nova's unreachable cells, so only a get can say not found.
/// Once `MOST_GETS` are spent, the remaining IDs get no answer.
pub async fn search<R: Readable>(session: &Session, ids: &[R::Id]) -> Result<Answers<R::Id, R>> {
    let listed = match ids.len() > MOST_GETS {
        true => R::list(session).await?,
        false => Vec::new(),
    };
    let found = |it: R| (it.id().clone(), Lookup::Found(it));
    let listed: Answers<_, _> = listed.into_iter().map(found).collect();
    let mut unlisted: Vec<_> = ids.iter().filter(|it| !listed.mentions(it)).collect();
    // In a fixed order, the same IDs would be left without an answer every time.
    fastrand::shuffle(&mut unlisted);
    unlisted.truncate(MOST_GETS);
    let gets: Vec<_> = unlisted.iter().map(|id| R::get(session, id)).collect();
    let replies = join_all(gets).await;
    Ok(listed.and(Answers::of_each(
        unlisted.into_iter().cloned().zip(replies),
    )?))
}
