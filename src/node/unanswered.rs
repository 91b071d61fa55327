//! The calls that the driver has not answered.
//!
//! A driver may go on with a call after its caller has gone, and keep its lock on the volume. Every
//! later call then gets ABORTED, and only we have seen since when. This decides nothing.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use tonic::Code;

use crate::csi;
use crate::driver::code_of;
use crate::proxy::{Failure, Reply, UnaryCall, Upstream};
use crate::runtime::{instant, lock};
use crate::safety::{Span, VolumeId};

/// A driver that finds the volume locked says so sooner than this.
const TIME_TO_REFUSE: Duration = Duration::from_secs(1);

/// Kubelet retries about every 2 minutes, so nobody waits for a call that has held up none for this long.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(3600);

pub struct UnansweredCalls {
    /// A call that is still awaited is logged only once it is this old.
    hung_after: Duration,
    next_id: AtomicU64,
    /// Oldest first.
    calls: Mutex<Vec<Unanswered>>,
}

struct Unanswered {
    id: u64,
    volume: VolumeId,
    /// The staging or target path, as the request spells it.
    path: String,
    /// `None` for a call that we know of only by the driver's ABORTED, as after our restart.
    method: Option<&'static str>,
    sent: Instant,
    /// `None` while its caller waits. After that, when it was given up or last held another call up.
    last_seen: Option<Instant>,
    /// Whether the driver has since taken a call for another path, and so does not lock the whole volume.
    locks_only_its_path: bool,
    is_logged: bool,
}

/// Marks its call as given up if it is dropped before the answer.
struct Awaited<'a> {
    calls: &'a UnansweredCalls,
    id: u64,
}

impl UnansweredCalls {
    pub fn new(hung_after: Duration) -> Self {
        Self {
            hung_after,
            next_id: AtomicU64::default(),
            calls: Mutex::default(),
        }
    }

    /// Sends `call`. An ABORTED comes back with the age of the call that is in its way.
    pub async fn send(
        &self,
        driver: &Upstream,
        call: &UnaryCall,
        deadline: Option<Instant>,
    ) -> Result<Reply, Failure> {
        let Some((method, volume, path)) = subject(call) else {
            return call.send(driver, deadline).await;
        };
        let awaited = self.begin(Some(method), &volume, &path);
        let reply = call.send(driver, deadline).await;
        match (&reply, code_of(&reply)) {
            // The driver's locks have ended with its process.
            (Err(Failure::Unreachable(_) | Failure::Lost), _) => lock(&self.calls).clear(),
            // The driver's gRPC library can end a call while its handler runs on.
            (Err(Failure::Reset(_)), _) | (_, Code::DeadlineExceeded | Code::Cancelled) => {}
            (_, Code::Aborted) => {
                lock(&self.calls).retain(|it| it.id != awaited.id);
                let is_in_the_way = |it: &Unanswered| it.path == path || !it.locks_only_its_path;
                match self.describe(&volume, is_in_the_way) {
                    Some(cause) => return reply.map(|it| it.explained(&cause)),
                    None => drop(self.begin(None, &volume, &path)),
                }
            }
            _ => {
                let mut calls = lock(&self.calls);
                note_taken(&mut calls, awaited.id);
                calls.retain(|it| it.id != awaited.id);
            }
        }
        reply
    }

    /// Describes the volume's oldest call whose caller still waits.
    pub fn describe_awaited(&self, volume: &VolumeId) -> Option<String> {
        self.describe(volume, |it| it.last_seen.is_none())
    }

    fn begin(&self, method: Option<&'static str>, volume: &VolumeId, path: &str) -> Awaited<'_> {
        let (now, mut calls) = (instant(), lock(&self.calls));
        calls.retain(|it| it.last_seen.is_none_or(|at| now - at < FORGOTTEN_AFTER));
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        calls.push(Unanswered {
            id,
            volume: volume.clone(),
            path: path.to_owned(),
            method,
            sent: now,
            last_seen: None,
            locks_only_its_path: false,
            is_logged: false,
        });
        Awaited { calls: self, id }
    }

    fn describe(&self, volume: &VolumeId, wanted: impl Fn(&Unanswered) -> bool) -> Option<String> {
        let (now, mut calls) = (instant(), lock(&self.calls));
        let call = (calls.iter_mut()).find(|it| it.volume == *volume && wanted(it))?;
        call.last_seen = call.last_seen.map(|_| now);
        let age = Span::rounded(now - call.sent);
        let detail = match (call.method.map(csi::method_name), call.last_seen) {
            (Some(method), None) => {
                format!("the driver has not answered a {method} for this volume, sent {age} ago")
            }
            (Some(method), Some(_)) => format!(
                "the driver has not answered a {method} for this volume, sent {age} ago, and seems to keep its lock although the caller has given up; see the driver's log on this node"
            ),
            (None, _) => format!(
                "the driver has refused this volume's calls for {age}, perhaps for the lock of a call that we did not see; see the driver's log on this node"
            ),
        };
        let is_given_up = call.method.is_some() && call.last_seen.is_some();
        if !call.is_logged && (is_given_up || now - call.sent >= self.hung_after) {
            call.is_logged = true;
            tracing::warn!(%volume, reason = "call_unanswered", detail, "a call holds up a volume");
        }
        Some(detail)
    }
}

impl Drop for Awaited<'_> {
    fn drop(&mut self) {
        let (now, mut calls) = (instant(), lock(&self.calls.calls));
        let Some(call) = calls.iter_mut().find(|it| it.id == self.id) else {
            return;
        };
        call.last_seen = Some(now);
        if now - call.sent >= TIME_TO_REFUSE {
            note_taken(&mut calls, self.id);
        }
    }
}

/// The driver did not refuse the call `id`, so no earlier call held a lock that it needed.
fn note_taken(calls: &mut Vec<Unanswered>, id: u64) {
    let Some(taken) = calls.iter().find(|it| it.id == id) else {
        return;
    };
    let (volume, path) = (taken.volume.clone(), taken.path.clone());
    calls.retain_mut(|it| {
        let is_earlier = it.volume == volume && it.id < id;
        it.locks_only_its_path |= is_earlier;
        !(is_earlier && it.path == path && it.last_seen.is_some())
    });
}

/// The method, the volume and the path, unless the request is malformed.
fn subject(call: &UnaryCall) -> Option<(&'static str, VolumeId, String)> {
    let method = csi::NODE_CALLS.into_iter().find(|it| *it == call.path())?;
    let found = |id: &str, path: &str| Some((method, VolumeId::new(id), path.to_owned()));
    match method {
        csi::NODE_STAGE => {
            let asked: csi::NodeStageVolumeRequest = call.decode()?;
            found(&asked.volume_id, &asked.staging_target_path)
        }
        csi::NODE_PUBLISH => {
            let asked: csi::NodePublishVolumeRequest = call.decode()?;
            found(&asked.volume_id, &asked.target_path)
        }
        _ => {
            let asked: csi::NodeTeardownRequest = call.decode()?;
            found(&asked.volume_id, &asked.path)
        }
    }
}
