//! What a person's releases on one platform share, so that a hundred nodes at once overload neither
//! the API server nor the cloud. One node never waits for any of it.

use std::sync::Arc;
use std::time::Duration;

use super::shared_read::SharedRead;
use crate::cloud::{Budget, Rate};
use crate::cluster::{Outcome, Read};
use crate::repair::Repair;
use crate::runtime;
use crate::safety::{Brake, NodeEvidence, NodeName};

/// A look at a node takes four requests, and two for each of its volumes.
const LOOKS_A_SECOND: f64 = 10.0;

/// A poll of a VolumeAttachment takes one.
const POLLS_A_SECOND: f64 = 100.0;

/// Each limit may be exceeded at first, by what it allows in this time.
const BURST: Duration = Duration::from_secs(4);

pub struct Releases {
    pub repair: Arc<Repair>,
    looks: Budget,
    pub(super) polls: Budget,
    /// Limits how many volumes a second are released, as a controller does.
    turns: Option<Budget>,
    brake: SharedRead<Brake>,
}

impl Releases {
    pub fn new(repair: Arc<Repair>) -> Self {
        let budget = |rate| Budget::new(Rate::per_second(rate, BURST));
        Self {
            looks: budget(LOOKS_A_SECOND),
            polls: budget(POLLS_A_SECOND),
            turns: repair.observer.cloud.limits().detach_rate.map(budget),
            brake: SharedRead::default(),
            repair,
        }
    }

    /// The brake on fencing as a controller would see it now, if it is on.
    pub async fn brake(&self) -> Outcome<Option<Brake>> {
        let observer = &self.repair.observer;
        let read = async {
            observer.cluster()?.refresh_heartbeats().await?;
            let off = observer.silent_machines_that_are_off().await;
            Ok(observer.cached(|it| Brake::of(it.node_infos(), &off, observer.now())))
        };
        let brake = *self.brake.after(runtime::instant(), read).await?;
        Ok(brake.is_on().then_some(brake))
    }

    pub(super) async fn observe(&self, name: &NodeName) -> Outcome<NodeEvidence> {
        self.looks.spend().await;
        self.repair.observer.node_evidence(name, Read::Fresh).await
    }

    /// Waits until a node with so many volumes may be released.
    pub(super) async fn await_turn(&self, volumes: usize) {
        if let Some(turns) = &self.turns {
            (turns.spend_on(u32::try_from(volumes).unwrap_or(u32::MAX))).await;
        }
    }
}
