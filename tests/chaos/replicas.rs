//! Two replicas of the real binary, and what kills them.

use std::pin::pin;

use fastrand::Rng;
use testbed::{
    client::DEFAULT_DEADLINE,
    cluster::{Cluster, Mode},
    sidecar::Sidecar,
};

use crate::{faults::pause, world::World};

/// The least grace that is allowed, so that a machine stuck shutting down does not hold up the run.
/// No partition lasts for `--fence-after`, so only an impaired machine may be stopped.
const FLAGS: [&str; 3] = ["--force-after", "10s", "--fence"];

pub struct Replicas {
    processes: [Sidecar; 2],
    /// The sidecar that the leading attacher is beside; `None` for standalone replicas.
    serving: Option<usize>,
}

impl Replicas {
    pub async fn start(cluster: &Cluster, mode: Mode) -> Self {
        let processes = tokio::join!(cluster.replica(mode, &FLAGS), cluster.replica(mode, &FLAGS));
        let mut replicas = Self {
            processes: processes.into(),
            serving: None,
        };
        if mode == Mode::Sidecar {
            replicas.serve_from(0, cluster);
        }
        replicas
    }

    /// Both replicas run again by the time that this returns.
    pub async fn kill_at_random_during(&mut self, world: &World, rng: &mut Rng, work: impl Future) {
        let mut work = pin!(work);
        loop {
            tokio::select! {
                _ = &mut work => return,
                // A release of a stuck machine needs one replica to last for about 30 s.
                () = pause(rng, 5..60) => {}
            }
            let mut crash = pin!(self.crash(world, rng));
            tokio::select! {
                _ = &mut work => return crash.await,
                () = &mut crash => {}
            }
        }
    }

    async fn crash(&mut self, world: &World, rng: &mut Rng) {
        let victims: &[usize] = match rng.u8(..7) {
            0..3 => &[0],
            3..6 => &[1],
            _ => &[0, 1],
        };
        for &victim in victims {
            self.processes[victim].kill();
            world.note(format!("replica {victim} is killed"));
            world.tally.borrow_mut().kills += 1;
        }
        // An attacher exits when its socket closes, and the one beside the other replica leads.
        let heir = (self.serving.filter(|it| victims.contains(it))).map(|it| 1 - it);
        if let Some(heir) = heir {
            self.serve_from(heir, &world.cluster);
        }
        pause(rng, 0..5).await;
        for &victim in victims {
            self.processes[victim].restart().await;
        }
    }

    fn serve_from(&mut self, replica: usize, cluster: &Cluster) {
        cluster.restart_attacher(&self.processes[replica].socket(), DEFAULT_DEADLINE);
        self.serving = Some(replica);
    }

    pub fn copy_history_to(&self, world: &World) {
        let timeline = &mut world.checker.borrow_mut().timeline;
        timeline.add_deletions(&world.cluster.product_requests());
        for (number, process) in self.processes.iter().enumerate() {
            timeline.add_log(&format!("replica {number}"), process);
        }
    }
}
