//! Events, written in the background and without repeats.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{Patch, PatchParams, PostParams};
use kube::core::ObjectMeta;
use serde_json::json;
use tokio::sync::mpsc;

use super::fault::call;
use super::{Access, digest};
use crate::cluster::{Event, Outcome, Subject};
use crate::fading::Fading;
use crate::host::{self, Host, lock};
use crate::safety::ClusterFault;

/// A repeat after this long refreshes the Event, which Kubernetes keeps for an hour.
const QUIET: Duration = Duration::from_secs(10 * 60);

/// Beyond this many waiting, Events are dropped; the log still has every decision.
const BACKLOG: usize = 2000;

/// Events must not crowd out the writes that move volumes.
const PACE: Duration = Duration::from_millis(20);

const LONGEST_MESSAGE: usize = 1024;

pub struct Recorder {
    queue: mpsc::Sender<Event>,
    recent: Arc<Mutex<Fading<Event, Instant>>>,
}

impl Recorder {
    pub fn start(access: Access, host: &Host, allowed: impl Fn() -> bool + Send + 'static) -> Self {
        let (queue, mut waiting) = mpsc::channel::<Event>(BACKLOG);
        let this = Self {
            queue,
            recent: Arc::default(),
        };
        let (clock, recent) = (host.clone(), Arc::clone(&this.recent));
        host.spawn(async move {
            while let Some(event) = waiting.recv().await {
                if !allowed() {
                    continue;
                }
                if let Err(fault) = write(&access, &event, Time(clock.now().wall)).await {
                    tracing::debug!(%fault, "cannot write an Event");
                    lock(&recent).entries.remove(&event);
                }
                tokio::time::sleep(PACE).await;
            }
        });
        this
    }

    pub fn record(&self, event: Event) {
        let now = host::instant();
        let mut recent = lock(&self.recent);
        recent.fade(now, |at| now - *at < QUIET);
        if !recent.entries.contains_key(&event) && self.queue.try_send(event.clone()).is_ok() {
            recent.entries.insert(event, now);
        }
    }
}

/// The name follows from the content, so replicas and restarts all land on one Event.
async fn write(access: &Access, event: &Event, now: Time) -> Outcome<()> {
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
    let event_name = format!(
        "csi-unstick.{:.32}",
        digest(&[kind, name, uid, &event.message])
    );
    let object = core::Event {
        metadata: ObjectMeta {
            name: Some(event_name.clone()),
            ..ObjectMeta::default()
        },
        involved_object: core::ObjectReference {
            api_version: Some("v1".to_owned()),
            kind: Some(kind.to_owned()),
            namespace: namespace.cloned(),
            name: Some(name.to_owned()),
            uid: Some(uid.to_owned()),
            ..core::ObjectReference::default()
        },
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
    let events = access.within::<core::Event>(namespace.map_or("default", String::as_str));
    match call(events.create(&PostParams::default(), &object)).await {
        Err(ClusterFault::Conflict) => {
            let patch = Patch::Merge(json!({ "lastTimestamp": now }));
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
