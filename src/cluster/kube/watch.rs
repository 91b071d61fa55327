//! Keeps the view up to date, and finds out which rights we have.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;

use super::lean::Lean;
use super::list::in_turns;
use super::{Kube, NODE_LEASES, fault, review, translate};
use crate::cluster::rights::{RIGHTS, Right};
use crate::cluster::{Kind, Outcome, Update, View};
use crate::safety::{AttachmentName, ClusterFault, NodeName, PvName};

/// A connection that has died in silence is noticed only when its watch should have ended.
const WATCH_SECONDS: u32 = 30;

/// A page is held several times over while it is parsed, and the allocator keeps much of that.
const PAGE: u32 = 200;

const FIRST_RETRY: Duration = Duration::from_millis(500);

/// Short, because every node looks silent for as long as the Lease watch is down.
const LONGEST_RETRY: Duration = Duration::from_secs(5);

/// How often we look whether a missing right has been granted, and how long after a refusal
/// whether one has been taken away: roles that are being replaced are back by then.
const RIGHTS_AGAIN: Duration = Duration::from_secs(30);

impl Kube {
    pub(super) async fn watch(self: Arc<Self>, view: Arc<View>) {
        let translator = &self.translator;
        let watches = [
            self.check_rights(&view).boxed(),
            self.mirror(self.access.all(), Kind::Node, &view, |name, it| {
                Update::Node(NodeName::new(name), it.map(|it| translator.node(it)))
            })
            .boxed(),
            self.mirror(self.access.all(), Kind::Registration, &view, |name, it| {
                Update::Registration(
                    NodeName::new(name),
                    it.map(|it| translator.registration(it)).unwrap_or_default(),
                )
            })
            .boxed(),
            self.mirror(
                self.access.within(NODE_LEASES),
                Kind::Heartbeat,
                &view,
                |name, it| Update::Heartbeat(NodeName::new(name), it.and_then(translate::renewed)),
            )
            .boxed(),
            self.mirror(self.access.all(), Kind::Volume, &view, |name, it| {
                Update::Volume(PvName::new(name), it.and_then(|it| translator.volume(it)))
            })
            .boxed(),
            self.mirror(self.access.all(), Kind::Attachment, &view, |name, it| {
                Update::Attachment(
                    AttachmentName::new(name),
                    it.and_then(|it| translator.attachment(it)),
                )
            })
            .boxed(),
        ];
        // Unlike a join, it does not poll every watch at each heartbeat.
        FuturesUnordered::from_iter(watches).collect().await
    }

    async fn check_rights(&self, view: &View) {
        let (mut reported, mut has_failed) = (BTreeSet::new(), false);
        loop {
            let questions = Vec::from_iter(RIGHTS.iter().map(|it| self.is_allowed(it)));
            let answers = match in_turns(questions).await {
                Ok(answers) => answers,
                Err(fault) => {
                    if !std::mem::replace(&mut has_failed, true) {
                        tracing::warn!(%fault, "cannot tell which rights we have; retrying");
                    }
                    tokio::time::sleep(FIRST_RETRY * 2).await;
                    continue;
                }
            };
            let mut missing = BTreeMap::new();
            for (right, _) in RIGHTS.iter().zip(answers).filter(|(_, allowed)| !allowed) {
                missing.entry(right.feature).or_insert(right.text);
                if reported.insert(right.text) {
                    tracing::warn!(
                        right = right.text,
                        disables = right.feature.describe(),
                        "missing right"
                    );
                }
            }
            let complete = missing.is_empty();
            view.set_missing(missing);
            if complete {
                tracing::info!("every right is granted");
                reported.clear();
                self.forbidden.notified().await;
            }
            tokio::time::sleep(RIGHTS_AGAIN).await;
        }
    }

    async fn is_allowed(&self, right: &Right) -> Outcome<bool> {
        let attributes = review::attributes(right, &self.lease);
        review::may_we(&self.access, attributes).await
    }

    /// Only the translation is kept, so the cache stays small however large the objects are.
    async fn mirror<K>(
        &self,
        api: Api<Lean<K>>,
        kind: Kind,
        view: &View,
        update: impl Fn(&str, Option<&K>) -> Update,
    ) where
        K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
    {
        let mut events = pin!(watcher::watcher(
            api,
            watcher::Config::default()
                .timeout(WATCH_SECONDS)
                .page_size(PAGE)
        ));
        let mut listed = BTreeSet::new();
        let mut pause = FIRST_RETRY;
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Init) => listed.clear(),
                Ok(Event::InitApply(Lean(object))) => {
                    view.apply(update(&object.name_any(), Some(&object)));
                    listed.insert(object.name_any());
                }
                Ok(Event::InitDone) => {
                    view.listed(kind, &std::mem::take(&mut listed));
                    pause = FIRST_RETRY;
                }
                Ok(Event::Apply(Lean(object))) => {
                    view.apply(update(&object.name_any(), Some(&object)));
                    pause = FIRST_RETRY;
                }
                Ok(Event::Delete(Lean(object))) => view.apply(update(&object.name_any(), None)),
                Err(error) => {
                    match fault_of(&error) {
                        Some(ClusterFault::Denied(_)) => self.forbidden.notify_waiters(),
                        Some(fault) if pause == FIRST_RETRY => {
                            tracing::warn!(?kind, %fault, "a watch failed; retrying");
                        }
                        _ => {}
                    }
                    tokio::time::sleep(pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
                    pause = (pause * 2).min(LONGEST_RETRY);
                }
            }
        }
    }
}

/// An expired watch is routine.
fn fault_of(error: &watcher::Error) -> Option<ClusterFault> {
    use watcher::Error::{InitialListFailed, WatchFailed, WatchStartFailed};
    match error {
        InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => {
            Some(fault::of(error))
        }
        _ => None,
    }
}
