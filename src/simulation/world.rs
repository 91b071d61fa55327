//! The truth: everything that exists in one run, and its clock and random numbers.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};

use fastrand::Rng;
use jiff::Timestamp;

use super::machines::{Disk, Machine};
use super::on_call::OnCall;
use super::process::Process;
use super::settings::{Odds, Settings};
use super::store::Store;
use super::takeovers::Takeovers;
use super::tally::Tally;
use crate::runtime::{self, lock};

const WALL_EPOCH: Timestamp = Timestamp::constant(1_800_000_000, 0);

#[derive(Clone)]
pub struct Sim(Arc<Mutex<World>>);

impl Sim {
    pub fn new(settings: Settings, timeline: Option<Timeline>) -> Self {
        Self(Arc::new_cyclic(|this| {
            Mutex::new(World {
                this: Weak::clone(this),
                rng: Rng::with_seed(!settings.seed),
                epoch: runtime::instant(),
                odds: settings.odds,
                storming: true,
                machines: Vec::new(),
                disks: Vec::new(),
                store: Store::default(),
                takeovers: Takeovers::default(),
                on_call: OnCall::default(),
                processes: (0..settings.replicas).map(|_| None).collect(),
                attacher_home: 0,
                reconcile_due: false,
                in_flight_until: runtime::instant(),
                machine_read_time: Duration::ZERO,
                hindered_until: None,
                interrupted_until: None,
                settings,
                timeline,
                tally: Tally::default(),
                violation: None,
            })
        }))
    }

    pub fn world(&self) -> MutexGuard<'_, World> {
        lock(&self.0)
    }
}

/// Shared with the log subscriber, so that the product's decisions appear among the events.
pub type Timeline = Arc<Mutex<Vec<String>>>;

pub struct World {
    this: Weak<Mutex<World>>,
    pub rng: Rng,
    pub epoch: Instant,
    pub settings: Settings,
    /// All zero once the storm is over.
    pub odds: Odds,
    pub storming: bool,
    pub machines: Vec<Machine>,
    /// One for each volume, and last a root disk.
    pub disks: Vec<Disk>,
    pub store: Store,
    pub takeovers: Takeovers,
    pub on_call: OnCall,
    pub processes: Vec<Option<Process>>,
    /// The replica whose pod has the leading attacher.
    pub attacher_home: usize,
    pub reconcile_due: bool,
    /// The run must not end before our last late request has landed.
    pub in_flight_until: Instant,
    /// How long the cloud takes to answer about machines.
    pub machine_read_time: Duration,
    /// The end of the last fault of our processes, or between them and the API server.
    pub hindered_until: Option<Instant>,
    /// The same, counting only crashes and stalled watches.
    pub interrupted_until: Option<Instant>,
    pub timeline: Option<Timeline>,
    pub tally: Tally,
    pub violation: Option<String>,
}

/// Adds a line to the timeline. Costs nothing when none is kept.
macro_rules! tell {
    ($world:expr, $($line:tt)*) => {
        if let Some(timeline) = &$world.timeline {
            let line = super::world::stamped($world.epoch, format_args!($($line)*));
            crate::runtime::lock(timeline).push(line);
        }
    };
}
pub(super) use tell;

pub fn stamped(epoch: Instant, line: impl std::fmt::Display) -> String {
    format!("{:8.3}  {line}", (runtime::instant() - epoch).as_secs_f64())
}

pub fn wall_clock(epoch: Instant) -> Timestamp {
    WALL_EPOCH + (runtime::instant() - epoch)
}

impl World {
    pub fn sim(&self) -> Sim {
        Sim(self.this.upgrade().expect("the world is in use"))
    }

    pub fn wall(&self) -> Timestamp {
        wall_clock(self.epoch)
    }

    pub fn chance(&mut self, in_a_hundred: u8) -> bool {
        in_a_hundred > 0 && self.rng.u8(..100) < in_a_hundred
    }

    pub fn seconds(&mut self, range: Range<u64>) -> Duration {
        Duration::from_millis(self.rng.u64(range.start * 1000..range.end * 1000))
    }

    pub fn hinder(&mut self, time: Duration) {
        self.hindered_until = self.hindered_until.max(Some(runtime::instant() + time));
    }

    pub fn interrupt(&mut self, time: Duration) {
        self.hinder(time);
        self.interrupted_until = self.interrupted_until.max(Some(runtime::instant() + time));
    }

    /// Whether nothing has kept us from our work for so long.
    pub fn is_unhindered_for(&self, time: Duration) -> bool {
        self.hindered_until
            .is_none_or(|it| it + time <= runtime::instant())
    }

    pub fn after(&self, delay: Duration, event: impl FnOnce(&mut World) + Send + 'static) {
        let sim = self.sim();
        tokio::spawn(async move {
            tokio::time::sleep(delay).await;
            event(&mut sim.world());
        });
    }

    /// After a random number of seconds.
    pub fn within(&mut self, range: Range<u64>, event: impl FnOnce(&mut World) + Send + 'static) {
        let delay = self.seconds(range);
        self.after(delay, event);
    }
}
