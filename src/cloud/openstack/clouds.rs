//! The configured clouds, and which of them to ask.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use tokio::sync::mpsc;

use super::config::{self, in_cloud};
use super::locations::{CloudLocation, Locations};
use super::search::{Readable, search};
use super::session::Session;
use crate::cloud::Settings;
use crate::cloud::rest::misconfigured;
use crate::cloud::{Answers, Result};
use crate::runtime::{Runtime, lock};
use crate::safety::{CloudFault, FaultKind, Lookup};

/// A secret can be of any size, so we keep only this much of it. No section has a longer name.
const LONGEST_NAME: usize = 256;

const NOT_YET_ASKED: &str = "it is not listed, and is yet to be asked for";

pub struct ConfiguredClouds {
    runtime: Runtime,
    settings: Settings,
    sessions: Mutex<Vec<Arc<Session>>>,
    locations: Mutex<Locations>,
}

/// What the clouds have said of one ID so far.
struct PendingLookup<R> {
    awaited: usize,
    lookup: Lookup<R>,
}

impl ConfiguredClouds {
    pub fn new(runtime: &Runtime, settings: &Settings) -> Self {
        Self {
            runtime: runtime.clone(),
            settings: settings.clone(),
            sessions: Mutex::default(),
            locations: Mutex::default(),
        }
    }

    /// Reads the configuration afresh, so that a rotated password counts at once. A cloud whose
    /// settings are the same keeps its token, and its pause after a refused login.
    pub fn sessions(&self) -> Result<Vec<Arc<Session>>> {
        let profiles = config::load(&self.settings)?;
        let mut sessions = lock(&self.sessions);
        let current = profiles.into_iter().map(|(name, profile)| {
            match (sessions.iter()).find(|it| *it.name == name && it.profile == profile) {
                Some(same) => Ok(Arc::clone(same)),
                None => (Session::new(&self.runtime, &name, profile).map(Arc::new))
                    .map_err(|fault| in_cloud(&name, fault)),
            }
        });
        *sessions = current.collect::<Result<_, _>>()?;
        Ok(sessions.clone())
    }

    /// Whether the configuration named several clouds when it was last read.
    pub fn are_several(&self) -> bool {
        lock(&self.sessions).len() > 1
    }

    pub fn named_by_secret(&self, id: &str, cloud: &str) {
        let name = &cloud[..cloud.floor_char_boundary(LONGEST_NAME)];
        lock(&self.locations).record(id, CloudLocation::NamedBySecret(name.into()));
    }

    /// The cloud in which a read found `id`: the only one that a change may go to.
    pub fn session_for(&self, id: &str) -> Result<Arc<Session>> {
        let location = lock(&self.locations).of(id).cloned();
        let mut sessions = self.sessions()?.into_iter();
        (sessions.find(|it| location == Some(CloudLocation::Found(Arc::clone(&it.name)))))
            .ok_or_else(|| misconfigured("the cloud that holds it is no longer configured"))
    }

    /// An ID that any cloud has is found. It is not found only if the cloud that last had it says
    /// so, or else all clouds do. The word of the cloud that a secret names is not enough: the
    /// secret says where the driver looks, which need not be where a pod's server is.
    pub async fn read<R: Readable>(&self, ids: &[R::Id]) -> Result<Answers<R::Id, R>> {
        // We keep a copy, since another read may change a location while we wait.
        let location = |id: &R::Id| lock(&self.locations).of(&id.to_string()).cloned();
        let locations: BTreeMap<_, _> = ids.iter().map(|id| (id, location(id))).collect();
        let first = (self.ask::<R>(ids, |id| locations.get(id)?.clone())).await?;
        let is_doubtful = |id: &&R::Id| {
            matches!(first.of(id), Lookup::NotFound)
                && matches!(locations[id], Some(CloudLocation::NamedBySecret(_)))
        };
        let doubtful: Vec<_> = ids.iter().filter(is_doubtful).cloned().collect();
        if doubtful.is_empty() || !self.are_several() {
            return Ok(first);
        }
        Ok(first.and(self.ask::<R>(&doubtful, |_| None).await?))
    }

    async fn ask<R: Readable>(
        &self,
        ids: &[R::Id],
        location: impl Fn(&R::Id) -> Option<CloudLocation>,
    ) -> Result<Answers<R::Id, R>> {
        let sessions = self.sessions()?;
        let mut shares = vec![Vec::new(); sessions.len()];
        let mut pending = BTreeMap::new();
        for id in ids {
            let asked = candidates(location(id), &sessions);
            let entry = PendingLookup::<R>::new(asked.len());
            if pending.insert(id, entry).is_none() {
                asked.iter().for_each(|&it| shares[it].push(id.clone()));
            }
        }

        // Each cloud is asked in a task of its own, so that we need not wait for one that is down.
        // A login that we no longer wait for then still finishes.
        let (sender, mut replies) = mpsc::unbounded_channel();
        for (session, share) in sessions.into_iter().zip(shares) {
            let sender = sender.clone();
            self.runtime.spawn(async move {
                let reply = search::<R>(&session, &share).await;
                let _ = sender.send((session, share, reply));
            });
        }
        drop(sender);

        while !pending.values().all(PendingLookup::is_settled) {
            let (session, share, reply) =
                (replies.recv().await).ok_or_else(|| unanswered("the process is stopping"))?;
            for id in share {
                let lookup = match &reply {
                    Ok(answers) if answers.mentions(&id) => answers.of(&id),
                    Ok(_) => Lookup::Failed(unanswered(NOT_YET_ASKED)),
                    Err(fault) => Lookup::Failed(fault.clone()),
                };
                if let Some(entry) = pending.get_mut(&id).filter(|it| !it.is_settled()) {
                    if lookup.found().is_some() {
                        let location = CloudLocation::Found(Arc::clone(&session.name));
                        lock(&self.locations).record(&id.to_string(), location);
                    }
                    entry.count(&session.name, lookup);
                }
            }
        }

        // The batcher retries, and the budget backs off, only if the read fails as a whole.
        if pending.values().all(|it| it.fault().is_some())
            && let Some(fault) = pending.values().find_map(PendingLookup::fault)
        {
            return Err(fault.clone());
        }
        let answers = pending.into_iter();
        Ok(answers.map(|(id, it)| (id.clone(), it.lookup)).collect())
    }
}

/// The positions in `sessions` of the clouds to ask about what is in `location`.
fn candidates(location: Option<CloudLocation>, sessions: &[Arc<Session>]) -> Vec<usize> {
    let named = |name| sessions.iter().position(|it| it.name == name);
    let all = || (0..sessions.len()).collect();
    match location {
        Some(CloudLocation::NamedBySecret(name)) => named(name).into_iter().collect(),
        Some(CloudLocation::Found(name)) => named(name).map_or_else(all, |it| vec![it]),
        None => all(),
    }
}

impl<R> PendingLookup<R> {
    fn new(clouds: usize) -> Self {
        Self {
            awaited: clouds,
            lookup: match clouds {
                0 => Lookup::Failed(misconfigured(
                    "it is in a cloud for which our configuration has no [Global] section",
                )),
                _ => Lookup::NotFound,
            },
        }
    }

    fn count(&mut self, cloud: &str, lookup: Lookup<R>) {
        self.awaited -= 1;
        match lookup {
            Lookup::NotFound => {}
            Lookup::Failed(fault) => self.lookup = Lookup::Failed(in_cloud(cloud, fault)),
            found => self.lookup = found,
        }
    }

    fn is_settled(&self) -> bool {
        self.awaited == 0 || self.lookup.found().is_some()
    }

    fn fault(&self) -> Option<&CloudFault> {
        match &self.lookup {
            Lookup::Failed(fault) => Some(fault),
            Lookup::Found(_) | Lookup::NotFound => None,
        }
    }
}

fn unanswered(detail: &str) -> CloudFault {
    CloudFault::new("the read", FaultKind::Unanswered, detail)
}
