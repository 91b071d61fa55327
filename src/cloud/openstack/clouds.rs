//! The configured clouds, and which of them to ask.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use tokio::sync::mpsc;

use super::config::{self, in_cloud};
use super::locations::{CloudLocation, Locations};
use super::search::{Readable, search};
use super::session::Session;
use crate::cloud::Answers;
use crate::cloud::rest::misconfigured;
use crate::runtime::{Runtime, lock};
use crate::safety::{CloudFault, FaultKind, Lookup};

/// A secret can be of any size, and no section has a longer name.
const LONGEST_NAME: usize = 256;

pub struct ConfiguredClouds {
    runtime: Runtime,
    files: Vec<PathBuf>,
    sessions: Mutex<Vec<Arc<Session>>>,
    locations: Mutex<Locations>,
}

/// What the clouds have said of one ID so far.
struct PendingLookup<R> {
    awaited: usize,
    lookup: Lookup<R>,
}

impl ConfiguredClouds {
    pub fn new(runtime: &Runtime, files: &[PathBuf]) -> Self {
        Self {
            runtime: runtime.clone(),
            files: files.to_vec(),
            sessions: Mutex::default(),
            locations: Mutex::default(),
        }
    }

    /// Reads the configuration afresh, so that a rotated password counts at once. A cloud whose
    /// settings are the same keeps its token, and its pause after a refused login.
    pub fn sessions(&self) -> Result<Vec<Arc<Session>>, CloudFault> {
        let profiles = config::load(&self.files)?;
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

    /// As of the last read.
    pub fn are_several(&self) -> bool {
        lock(&self.sessions).len() > 1
    }

    pub fn named_by_secret(&self, id: &str, cloud: &str) {
        let name = &cloud[..cloud.floor_char_boundary(LONGEST_NAME)];
        lock(&self.locations).record(id, CloudLocation::NamedBySecret(name.into()));
    }

    /// The cloud in which a read found `id`: the only one that a change may go to.
    pub fn session_for(&self, id: &str) -> Result<Arc<Session>, CloudFault> {
        let place = lock(&self.locations).of(id).cloned();
        let mut sessions = self.sessions()?.into_iter();
        (sessions.find(|it| place == Some(CloudLocation::Found(Arc::clone(&it.name)))))
            .ok_or_else(|| misconfigured("the cloud that holds it is no longer configured"))
    }

    /// Found in any cloud is found. Not found takes the word of the cloud that it was found in, or
    /// else of all: a secret says where the driver looks, which need not be where a pod's server is.
    pub async fn read<R: Readable>(&self, ids: &[R::Id]) -> Result<Answers<R::Id, R>, CloudFault> {
        // As they were when we asked, since another read may find one while we wait.
        let place = |id| lock(&self.locations).of(R::key(id)).cloned();
        let locations: BTreeMap<_, _> = ids.iter().map(|id| (id, place(id))).collect();
        let first = (self.ask::<R>(ids, |id| locations.get(id)?.clone())).await?;
        let is_doubtful = |id: &&R::Id| {
            matches!(first.of(id), Lookup::NotFound)
                && matches!(locations[id], Some(CloudLocation::NamedBySecret(_)))
        };
        let doubtful: Vec<_> = ids.iter().filter(is_doubtful).cloned().collect();
        if doubtful.is_empty() || !self.are_several() {
            return Ok(first);
        }
        let second = self.ask::<R>(&doubtful, |_| None).await?;
        let answer = |id: &R::Id| {
            if second.mentions(id) {
                second.of(id)
            } else {
                first.of(id)
            }
        };
        Ok(ids.iter().map(|id| (id.clone(), answer(id))).collect())
    }

    async fn ask<R: Readable>(
        &self,
        ids: &[R::Id],
        place: impl Fn(&R::Id) -> Option<CloudLocation>,
    ) -> Result<Answers<R::Id, R>, CloudFault> {
        let sessions = self.sessions()?;
        let mut shares = vec![Vec::new(); sessions.len()];
        let mut pending = BTreeMap::new();
        for id in ids {
            let asked = candidates(place(id), &sessions);
            if pending
                .insert(id, PendingLookup::<R>::new(asked.len()))
                .is_none()
            {
                asked.iter().for_each(|&it| shares[it].push(id.clone()));
            }
        }

        // Tasks of their own, so that we need not wait for a cloud that is down, and so that a
        // login which we no longer wait for is still seen through.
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
            let (session, share, mut reply) =
                (replies.recv().await).ok_or_else(|| unanswered("the process is stopping"))?;
            for id in share {
                let lookup = match &mut reply {
                    Ok(answers) => answers.remove(&id).unwrap_or_else(|| {
                        Lookup::Failed(unanswered("it is not listed, and is yet to be asked for"))
                    }),
                    Err(fault) => Lookup::Failed(fault.clone()),
                };
                if let Some(entry) = pending.get_mut(&id).filter(|it| !it.is_settled()) {
                    if lookup.found().is_some() {
                        let place = CloudLocation::Found(Arc::clone(&session.name));
                        lock(&self.locations).record(R::key(&id), place);
                    }
                    entry.count(&session.name, lookup);
                }
            }
        }

        // Only a read that fails as a whole is retried, and slows us down.
        if pending.values().all(|it| it.fault().is_some())
            && let Some(fault) = pending.values().find_map(PendingLookup::fault)
        {
            return Err(fault.clone());
        }
        let answers = pending.into_iter();
        Ok(answers.map(|(id, it)| (id.clone(), it.lookup)).collect())
    }
}

/// The positions in `sessions` of the clouds to ask about what is in `place`.
fn candidates(place: Option<CloudLocation>, sessions: &[Arc<Session>]) -> Vec<usize> {
    let named = |name| sessions.iter().position(|it| it.name == name);
    let all = || (0..sessions.len()).collect();
    match place {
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
