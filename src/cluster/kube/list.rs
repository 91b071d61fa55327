//! Reads that may be long, or many.

use std::fmt::Debug;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use kube::Api;
use kube::api::ListParams;
use serde::de::DeserializeOwned;

use super::fault::call_within;
use super::lean::Lean;
use crate::cluster::Outcome;

/// Large, since each page is a round trip that the next must wait for.
const PAGE: u32 = 2500;

/// No permit rests on a long list.
const PAGE_TIMEOUT: Duration = Duration::from_secs(30);

/// Each request in flight needs a connection, and dozens of handshakes at once can time out.
const AT_ONCE: usize = 4;

pub async fn list<K: Clone + Debug + DeserializeOwned>(
    api: Api<K>,
    params: ListParams,
) -> Outcome<Vec<K>> {
    gather(api, params, Some).await
}

/// Every object, without the fields that we never read.
pub async fn list_lean<K: Clone + Debug + DeserializeOwned>(api: Api<Lean<K>>) -> Outcome<Vec<K>> {
    gather(api, ListParams::default(), |Lean(it)| Some(it)).await
}

/// Lists a page at a time, and keeps only what `pick` makes of each object.
pub async fn gather<K: Clone + Debug + DeserializeOwned, T>(
    api: Api<K>,
    params: ListParams,
    mut pick: impl FnMut(K) -> Option<T>,
) -> Outcome<Vec<T>> {
    let (mut params, mut picked) = (params.limit(PAGE), Vec::new());
    loop {
        let page = call_within(PAGE_TIMEOUT, api.list(&params)).await?;
        picked.extend(page.items.into_iter().filter_map(&mut pick));
        params.continue_token = page.metadata.continue_.filter(|it| !it.is_empty());
        if params.continue_token.is_none() {
            return Ok(picked);
        }
    }
}

/// The answers to `requests`, in their order.
pub async fn in_turns<T>(
    requests: impl IntoIterator<Item: Future<Output = Outcome<T>>>,
) -> Outcome<Vec<T>> {
    stream::iter(requests).buffered(AT_ONCE).try_collect().await
}
