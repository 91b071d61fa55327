//! Everything that the seed decides.

use fastrand::Rng;
use testbed::{Code, cluster::Mode, driver::Unpublish};

const MODES: [Mode; 2] = [Mode::Sidecar, Mode::Standalone];

/// With more, the API server falls behind on two busy cores.
const MOST_WORLDS: usize = 4;

/// How many faults strike one world at a time.
const LANES: usize = 6;
pub const NODES: usize = 9;
pub const VOLUMES: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    /// Stopped until its volumes have left, then started again.
    Stop,
    /// Terminated, while its Node stays until its volumes have left.
    Terminate,
    /// Terminated, and its Node deleted.
    Delete,
    /// Stuck shutting down and still writing, until its disks are forced off.
    Stick,
    /// Cut off and its Node deleted while it writes on, then terminated.
    Orphan,
    /// Stopped, and started again at about the time that we notice.
    Bounce,
    Reboot,
    /// Its kubelet is cut off while it writes on.
    Partition,
    Hibernate,
    /// Cut off while it writes on, and the cloud calls it impaired. We may stop it.
    Hang,
    /// The cloud calls it impaired, though it works and its kubelet speaks.
    FalseReport,
    /// Cut off while it writes on, with a report from minutes ago still standing.
    StaleReport,
}

impl Fault {
    const ALL: [Self; 12] = [
        Self::Stop,
        Self::Terminate,
        Self::Delete,
        Self::Stick,
        Self::Orphan,
        Self::Bounce,
        Self::Reboot,
        Self::Partition,
        Self::Hibernate,
        Self::Hang,
        Self::FalseReport,
        Self::StaleReport,
    ];

    /// Whether the machine stays away until its volumes are in use elsewhere.
    pub fn forces_failover(self) -> bool {
        matches!(
            self,
            Self::Stop | Self::Terminate | Self::Delete | Self::Stick | Self::Orphan | Self::Hang
        )
    }
}

#[derive(Clone, Copy)]
pub struct Episode {
    pub fault: Fault,
    /// Decides the victim, and how long each step takes.
    pub seed: u64,
}

/// What happens in one world.
pub struct Plan {
    pub mode: Mode,
    pub unpublish: Unpublish,
    /// Lanes run side by side, and the episodes of each in order.
    pub lanes: [Vec<Episode>; LANES],
    pub kills: Rng,
}

/// Deals whole decks of faults, until they force `failovers` in all.
pub fn deal(seed: u64, failovers: u64) -> Vec<Plan> {
    let mut rng = Rng::with_seed(seed);
    let in_a_deck = Fault::ALL.iter().filter(|it| it.forces_failover()).count();
    let decks = failovers.div_ceil(in_a_deck as u64);
    let mut faults: Vec<_> = (0..decks).flat_map(|_| Fault::ALL).collect();
    rng.shuffle(&mut faults);

    let worlds = faults.len().div_ceil(LANES).next_multiple_of(MODES.len());
    let worlds = worlds.min(MOST_WORLDS);
    let mut plans: Vec<_> = (MODES.into_iter().cycle().zip(0..worlds))
        .map(|(mode, number)| Plan {
            mode,
            unpublish: match number / MODES.len() {
                1 => Unpublish::Detach,
                _ => Unpublish::FailWhenGone(Code::NotFound),
            },
            lanes: Default::default(),
            kills: rng.fork(),
        })
        .collect();
    for (number, fault) in faults.into_iter().enumerate() {
        let seed = rng.u64(..);
        plans[number % worlds].lanes[number / worlds % LANES].push(Episode { fault, seed });
    }
    plans
}
