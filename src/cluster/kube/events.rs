//! Events, written in the background and without repeats.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{Patch, PatchParams, PostParams};
use kube::core::ObjectMeta;
use serde_json::json;
use tokio::sync::mpsc;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::fault::call;
use super::{Access, annotations, digest};
use crate::cluster::{Event, Outcome, Subject};
use crate::expiring_map::ExpiringMap;
use crate::runtime::{self, Runtime, lock};
use crate::safety::{ClusterFault, VolumeId};

/// A repeat after this long refreshes the Event, which Kubernetes keeps for an hour.
const QUIET: Duration = Duration::from_secs(10 * 60);

/// Beyond this many waiting, Events are dropped; the log still has every decision.
const BACKLOG: usize = 2000;

/// Events must not crowd out the writes that move volumes.
const PACE: Duration = Duration::from_millis(20);

const LONGEST_MESSAGE: usize = 1024;

/// How long a process that is about to exit waits for its Events.
const LAST_WAIT: Duration = Duration::from_secs(20);

/// How the Events of a whole process have fared.
#[derive(Default)]
pub struct PendingEvents {
    unsent: TaskTracker,
    last_fault: Mutex<Option<ClusterFault>>,
}

impl PendingEvents {
    pub async fn emptied(&self) -> Outcome<()> {
        self.unsent.close();
        let late =
            |_| ClusterFault::Failed("the API server did not take them all in time".to_owned());
        (tokio::time::timeout(LAST_WAIT, self.unsent.wait()).await).map_err(late)?;
        lock(&self.last_fault).clone().map_or(Ok(()), Err)
    }
}

/// An Event about an object of any kind.
pub struct Notice<'a> {
    pub object: core::ObjectReference,
    pub volume: Option<&'a VolumeId>,
    /// In snake case.
    pub code: &'a str,
    pub message: &'a str,
    pub warning: bool,
}

pub struct Recorder {
    queue: mpsc::Sender<(Event, TaskTrackerToken)>,
    pending_events: Arc<PendingEvents>,
    recent: Arc<Mutex<ExpiringMap<Event, Instant>>>,
}

impl Recorder {
    pub fn start(
        access: Access,
        runtime: &Runtime,
        allowed: impl Fn() -> bool + Send + 'static,
    ) -> Self {
        let (queue, mut waiting) = mpsc::channel(BACKLOG);
        let this = Self {
            queue,
            pending_events: Arc::clone(&access.pending_events),
            recent: Arc::default(),
        };
        let (clock, recent) = (runtime.clone(), Arc::clone(&this.recent));
        runtime.spawn(async move {
            while let Some((event, unsent)) = waiting.recv().await {
                if !allowed() {
                    continue;
                }
                if !send(&access, Notice::from(&event), clock.now().wall).await {
                    lock(&recent).entries.remove(&event);
                }
                drop(unsent);
                tokio::time::sleep(PACE).await;
            }
        });
        this
    }

    pub fn record(&self, event: Event) {
        let now = runtime::instant();
        let mut recent = lock(&self.recent);
        recent.expire(now, |at| now - *at < QUIET);
        let queued = || {
            self.queue
                .try_send((event.clone(), self.pending_events.unsent.token()))
                .is_ok()
        };
        if !recent.entries.contains_key(&event) && queued() {
            recent.entries.insert(event, now);
        }
    }
}

impl<'a> From<&'a Event> for Notice<'a> {
    fn from(event: &'a Event) -> Self {
        // A kubelet gives a Node's name as its UID, and `kubectl describe` looks for that.
        let (kind, namespace, name, uid) = match &event.subject {
            Subject::Node(name) => ("Node", None, name.as_str(), name.as_str()),
            Subject::Claim(claim, uid) => (
                "PersistentVolumeClaim",
                Some(&claim.namespace),
                claim.name.as_str(),
                uid.as_str(),
            ),
            Subject::Pod {
                namespace,
                name,
                uid,
            } => ("Pod", Some(namespace), name.as_str(), uid.as_str()),
        };
        Self {
            object: core::ObjectReference {
                api_version: Some("v1".to_owned()),
                kind: Some(kind.to_owned()),
                namespace: namespace.cloned(),
                name: Some(name.to_owned()),
                uid: Some(uid.to_owned()),
                ..core::ObjectReference::default()
            },
            volume: event.volume.as_ref(),
            code: event.code,
            message: &event.message,
            warning: event.warning,
        }
    }
}

/// Whether it was written. No work fails for want of its Event, so the fault is only kept.
pub async fn send(access: &Access, notice: Notice<'_>, now: Timestamp) -> bool {
    let Err(fault) = write(access, notice, Time(now)).await else {
        return true;
    };
    tracing::debug!(%fault, "cannot write an Event");
    *lock(&access.pending_events.last_fault) = Some(fault);
    false
}

/// The name follows from the content, so replicas and restarts all land on one Event.
async fn write(access: &Access, event: Notice<'_>, now: Time) -> Outcome<()> {
    let about = &event.object;
    let [kind, name, uid] =
        [&about.kind, &about.name, &about.uid].map(|it| it.as_deref().unwrap_or_default());
    let event_name = format!(
        "csi-unstick.{:.32}",
        digest(&[kind, name, uid, event.message])
    );
    let annotation = |it: &VolumeId| (annotations::VOLUME.to_owned(), it.as_str().to_owned());
    let metadata = ObjectMeta {
        name: Some(event_name.clone()),
        annotations: event.volume.map(|it| [annotation(it)].into()),
        ..ObjectMeta::default()
    };
    let object = core::Event {
        metadata,
        involved_object: about.clone(),
        reason: Some(event.code.split('_').map(capitalised).collect()),
        message: Some(event.message.chars().take(LONGEST_MESSAGE).collect()),
        type_: Some(if event.warning { "Warning" } else { "Normal" }.to_owned()),
        source: Some(core::EventSource {
            component: Some("csi-unstick".to_owned()),
            host: None,
        }),
        first_timestamp: Some(now.clone()),
        last_timestamp: Some(now.clone()),
        count: Some(1),
        ..core::Event::default()
    };
    let events = access.within::<core::Event>(about.namespace.as_deref().unwrap_or("default"));
    match call(events.create(&PostParams::default(), &object)).await {
        Err(ClusterFault::Conflict) => {
            let patch = Patch::Merge(json!({ "metadata": object.metadata, "lastTimestamp": now }));
            call(events.patch(&event_name, &PatchParams::default(), &patch))
                .await
                .map(drop)
        }
        other => other.map(drop),
    }
}

fn capitalised(word: &str) -> String {
    let mut letters = word.chars();
    letters
        .next()
        .map(|it| it.to_ascii_uppercase())
        .into_iter()
        .chain(letters)
        .collect()
}
