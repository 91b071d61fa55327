//! Local copies of a scenario's objects, kept by watches.

use std::{
    collections::BTreeMap,
    fmt::Debug,
    pin::pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use futures::StreamExt;
use kube::{
    Api, Resource, ResourceExt,
    runtime::watcher::{Config, Event, watcher},
};
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

const RETRY: Duration = Duration::from_millis(500);

struct State<K> {
    current: BTreeMap<String, Arc<K>>,
    history: Vec<Arc<K>>,
}

/// The objects of one kind as they are, and every version that they went through.
pub struct Mirror<K> {
    state: Arc<Mutex<State<K>>>,
    _watch: AbortOnDropHandle<()>,
}

impl<K> Mirror<K>
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + Sync + 'static,
{
    /// Keeps the objects that `is_ours` accepts, and tells `changed` of each change to them.
    pub(super) fn start(
        api: Api<K>,
        config: Config,
        is_ours: impl Fn(&K) -> bool + Send + 'static,
        changed: watch::Sender<()>,
    ) -> Self {
        let state = Arc::new(Mutex::new(State {
            current: BTreeMap::new(),
            history: Vec::new(),
        }));
        let shared = Arc::clone(&state);
        let task = tokio::spawn(async move {
            let mut events = pin!(watcher(api, config.any_semantic()));
            let mut listed = Vec::new();
            while let Some(event) = events.next().await {
                match event {
                    Ok(Event::Init) => listed.clear(),
                    Ok(Event::InitApply(object)) if is_ours(&object) => listed.push(object),
                    Ok(Event::InitDone) => lock(&shared).replace(listed.drain(..)),
                    Ok(Event::Apply(object)) if is_ours(&object) => lock(&shared).insert(object),
                    Ok(Event::Delete(object)) if is_ours(&object) => {
                        lock(&shared).current.remove(&object.name_any());
                    }
                    Ok(_) => continue,
                    Err(_) => tokio::time::sleep(RETRY).await,
                }
                changed.send_replace(());
            }
        });
        Self {
            state,
            _watch: AbortOnDropHandle::new(task),
        }
    }

    pub fn get(&self, name: &str) -> Option<Arc<K>> {
        lock(&self.state).current.get(name).cloned()
    }

    pub fn all(&self) -> Vec<Arc<K>> {
        lock(&self.state).current.values().cloned().collect()
    }

    /// Every version of every object so far, oldest first.
    pub fn history(&self) -> Vec<Arc<K>> {
        lock(&self.state).history.clone()
    }
}

impl<K: Resource> State<K> {
    fn insert(&mut self, object: K) {
        let object = Arc::new(object);
        self.history.push(Arc::clone(&object));
        self.current.insert(object.name_any(), object);
    }

    fn replace(&mut self, objects: impl Iterator<Item = K>) {
        self.current.clear();
        objects.for_each(|object| self.insert(object));
    }
}

fn lock<K>(state: &Mutex<State<K>>) -> MutexGuard<'_, State<K>> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}
