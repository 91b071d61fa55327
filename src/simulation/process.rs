//! Our processes: replicas of the controller, which crash and restart.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use jiff::SignedDuration;
use tokio_util::sync::CancellationToken;

use super::settings::{Command, FORCE_AFTER};
use super::world::{Sim, World, tell, wall_clock};
use crate::cloud::Cloud;
use crate::cluster::{ClusterClient, Kind, Role, Update, View};
use crate::controller::reconcile;
use crate::repair::Repair;
use crate::runtime::{self, Runtime};
use crate::safety::Capabilities;

pub struct Process {
    pub repair: Arc<Repair>,
    pub dead: CancellationToken,
    pub view: Arc<View>,
    pub runtime: Runtime,
    /// For each kind, until when its watch is stalled and what waits behind the stall.
    pub watches: BTreeMap<Kind, (Instant, VecDeque<Update>)>,
    /// Until then, it cannot reach the API server.
    pub cut_off_until: Instant,
}

/// One process's connection to the cloud and the cluster.
pub struct Port {
    pub sim: Sim,
    pub runtime: Runtime,
    /// `None` for the CLI.
    pub replica: Option<usize>,
    /// `None` for a replica.
    pub command: Option<Command>,
    pub wrong_account: bool,
    pub capabilities: Capabilities,
    pub covers_all: bool,
    /// Whether the last node's Lease that it read showed no missed renewal.
    pub last_read_a_current_lease: AtomicBool,
    dead: CancellationToken,
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.replica {
            Some(replica) => write!(f, "replica{replica}"),
            None => f.write_str("the CLI "),
        }
    }
}

impl Port {
    /// A request: on either leg it may be slow, and the process may die.
    pub async fn call<T>(&self, serve: impl FnOnce(&mut World) -> T) -> T {
        self.travel().await;
        let answer = serve(&mut self.sim.world());
        self.travel().await;
        answer
    }

    async fn travel(&self) {
        let delay = {
            let world = &mut *self.sim.world();
            // Most calls are renewals of the Lease, which would otherwise take most of the crashes.
            if let Some(replica) = self.replica
                && !self.dead.is_cancelled()
                && world.chance(world.odds.crash)
                && world.rng.bool()
            {
                world.crash(replica);
            }
            let slow = world.chance(world.odds.slow_call);
            slow.then(|| {
                world.hinder(Duration::from_secs(4));
                if world.chance(10) {
                    world.seconds(0..4)
                } else {
                    world.seconds(0..1)
                }
            })
        };
        if let Some(delay) = delay {
            tokio::time::sleep(delay).await;
        }
        if self.dead.is_cancelled() {
            std::future::pending::<()>().await;
        }
    }
}

impl World {
    pub fn port(&mut self, replica: Option<usize>, command: Option<Command>) -> Arc<Port> {
        let (epoch, skew) = (
            self.epoch,
            SignedDuration::from_millis(self.rng.i64(-5000..5000)),
        );
        Arc::new(Port {
            sim: self.sim(),
            runtime: Runtime::with_wall_clock(move || wall_clock(epoch) + skew),
            replica,
            command,
            // A driver has no account of ours that could be wrong.
            wrong_account: !self.settings.stale_taint && self.chance(self.odds.wrong_account),
            capabilities: self.settings.capabilities(),
            covers_all: self.settings.all_drivers.is_on
                && !matches!(command, Some(Command::DetachClaim | Command::Reattach)),
            last_read_a_current_lease: AtomicBool::default(),
            dead: CancellationToken::new(),
        })
    }

    pub fn start_replica(&mut self, replica: usize) {
        let port = self.port(Some(replica), None);
        tell!(
            self,
            "{port}  starts{}",
            if port.wrong_account {
                " with another account's credentials"
            } else {
                ""
            }
        );
        let view = Arc::new(View::default());
        self.store.list_into(&view);
        let identity = format!("{replica}-{}", self.rng.u32(..));
        let cluster = ClusterClient::new(
            port.clone(),
            Arc::clone(&view),
            Role {
                named_target: None,
                identity,
                standalone: self.settings.standalone,
                dry_run: false,
            },
        );
        let repair = Repair::new(
            &port.runtime,
            Cloud::of_platform(port.clone()),
            Some(cluster),
            self.settings.policy(),
            Arc::default(),
        );
        port.runtime.spawn(reconcile(Arc::clone(&repair)));
        let (dead, runtime) = (port.dead.clone(), port.runtime.clone());
        let life = match port.wrong_account {
            _ if self.settings.short_lives => Some(22..FORCE_AFTER.as_secs()),
            true => Some(20..120),
            false => None,
        };
        if let Some(life) = life {
            let still_it = dead.clone();
            self.within(life, move |world| {
                if !still_it.is_cancelled() {
                    world.crash(replica);
                }
            });
        }
        let watches = BTreeMap::new();
        self.processes[replica] = Some(Process {
            repair,
            dead,
            view,
            runtime,
            watches,
            cut_off_until: runtime::instant(),
        });
    }

    /// `kill -9`: every task ends at the await that it is in.
    pub fn crash(&mut self, replica: usize) {
        let Some(process) = self.processes[replica].take() else {
            return;
        };
        tell!(self, "replica{replica}  is killed");
        self.tally.count("crash");
        self.interrupt(Duration::from_secs(15));
        process.dead.cancel();
        process.runtime.stop();
        self.attacher_home = self.rng.usize(..self.processes.len());
        self.within(0..15, move |world| world.start_replica(replica));
    }

    /// Sends a change to every watch, at once unless that watch is stalled.
    pub fn broadcast(&mut self, kind: Kind, update: Update) {
        for process in self.processes.iter_mut().flatten() {
            match process.watches.get_mut(&kind) {
                Some((_, backlog)) => backlog.push_back(update.clone()),
                None => process.view.apply(update.clone()),
            }
        }
    }

    pub fn stall_watch(&mut self, replica: usize, kind: Kind, stall: Duration) {
        self.interrupt(stall);
        let Some(process) = &mut self.processes[replica] else {
            return;
        };
        let until = runtime::instant() + stall;
        let watch = process
            .watches
            .entry(kind)
            .or_insert((until, VecDeque::new()));
        watch.0 = watch.0.max(until);
        self.after(stall, move |world| {
            let Some(process) = &mut world.processes[replica] else {
                return;
            };
            if process
                .watches
                .get(&kind)
                .is_some_and(|(until, _)| runtime::instant() >= *until)
            {
                let backlog = process
                    .watches
                    .remove(&kind)
                    .into_iter()
                    .flat_map(|(_, backlog)| backlog);
                backlog.for_each(|update| process.view.apply(update));
            }
        });
    }
}
