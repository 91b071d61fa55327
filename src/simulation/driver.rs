//! A CSI driver with the habits of real ones. It never forces, and it stops when cancelled,
//! though a request that it has already sent may land later.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tonic::Code;

use super::settings::DriverHabit;
use super::world::{Sim, World, tell};
use crate::controller::Call;
use crate::runtime;
use crate::safety::AttachState;
use crate::safety::CallResult;

pub struct DriverCall {
    sim: Sim,
    pub disk: usize,
    pub machine: usize,
    pub unpublish: bool,
    sent: AtomicBool,
    aborted: AtomicBool,
}

impl Call for DriverCall {
    type Reply = Code;

    async fn send(&self, _: Option<Instant>) -> (CallResult, Code) {
        // The attacher sends a call once, so a second sending is our doing.
        let ours = self.sent.swap(true, Relaxed);
        if self.unpublish {
            self.sim.world().note_detach_asked(self.disk, self.machine);
        }
        if self.unpublish && !ours && self.sim.world().detaches_late(self.disk, self.machine) {
            // Either the driver gives up on its request, or the attacher gives up on the driver.
            if self.sim.world().rng.bool() {
                std::future::pending::<()>().await;
            }
            return (
                CallResult::Answered(Code::DeadlineExceeded),
                Code::DeadlineExceeded,
            );
        }
        let trouble = self.sim.world().driver_trouble();
        let code = match trouble {
            Some(Trouble::Fails(code)) => code,
            _ => {
                if let Some(Trouble::Dawdles(delay)) = trouble {
                    tokio::time::sleep(delay).await;
                }
                if self.unpublish {
                    self.unpublish(ours).await
                } else {
                    self.publish().await
                }
            }
        };
        self.aborted.store(code == Code::Aborted && !ours, Relaxed);
        (CallResult::Answered(code), code)
    }
}

#[derive(Clone, Copy)]
enum Trouble {
    Fails(Code),
    Dawdles(Duration),
}

impl World {
    fn driver_trouble(&mut self) -> Option<Trouble> {
        self.chance(self.odds.driver_trouble)
            .then(|| match self.rng.u8(..4) {
                0 => Trouble::Fails(Code::Aborted),
                1 => Trouble::Fails(Code::Internal),
                _ => Trouble::Dawdles(self.seconds(0..20)),
            })
    }

    /// Only behind a sidecar, since nothing else could hold the next attach.
    fn detaches_late(&mut self, disk: usize, machine: usize) -> bool {
        if self.settings.standalone || !self.chance(self.odds.late_unpublish) {
            return false;
        }
        let (request, sent, lateness) = (
            (machine, runtime::instant()),
            self.wall(),
            self.seconds(0..60),
        );
        tell!(
            self,
            "driver    times out detaching vol-{disk} from i-{machine}; it lands in {lateness:?}"
        );
        self.disks[disk].late_unpublishes.push(request);
        self.in_flight_until = self.in_flight_until.max(runtime::instant() + lateness);
        self.worst_case(machine, Some(disk));
        self.after(lateness, move |world| {
            let late = &mut world.disks[disk].late_unpublishes;
            if late.extract_if(.., |it| *it == request).count() > 0 {
                world.land_drivers_detach(disk, machine, sent);
            }
        });
        true
    }

    /// The assumption that a sidecar which gives the OK knows of the earlier calls: it saw them, or
    /// its watch shows their failure.
    pub fn drop_unseen_unpublishes(&mut self, disk: usize) {
        let interrupted = self.interrupted_until;
        (self.disks[disk].late_unpublishes).retain(|(_, sent)| interrupted < Some(*sent));
    }

    fn attach_late(&mut self, disk: usize, machine: usize) {
        tell!(
            self,
            "driver    times out attaching vol-{disk} to i-{machine}; the request is still on its way"
        );
        self.disks[disk].late_attaches.push(machine);
        self.within(0..60, move |world| {
            let late = &mut world.disks[disk].late_attaches;
            late.iter()
                .position(|it| *it == machine)
                .map(|index| late.remove(index));
            world.attach(disk, machine);
        });
    }
}

impl DriverCall {
    pub fn new(sim: Sim, disk: usize, machine: usize, unpublish: bool) -> Self {
        Self {
            sim,
            disk,
            machine,
            unpublish,
            sent: AtomicBool::new(false),
            aborted: AtomicBool::new(false),
        }
    }

    pub fn was_sent(&self) -> bool {
        self.sent.load(Relaxed)
    }

    pub fn was_aborted(&self) -> bool {
        self.aborted.load(Relaxed)
    }

    async fn publish(&self) -> Code {
        let (disk, machine) = (self.disk, self.machine);
        let hangs = {
            let world = &mut *self.sim.world();
            let late = world.chance(world.odds.late_attach);
            match world.disks[disk].hold {
                Some(hold) if hold.machine == machine && hold.state == AttachState::Attached => {
                    return Code::Ok;
                }
                Some(_) => return Code::Internal,
                // A driver that sees its attach done has no other request on its way.
                None if world.disks[disk].late_attaches.contains(&machine) => {}
                None if late => world.attach_late(disk, machine),
                None => {
                    return if world.attach(disk, machine) {
                        Code::Ok
                    } else {
                        Code::Internal
                    };
                }
            }
            world.rng.bool() && world.storming
        };
        if hangs {
            std::future::pending().await
        } else {
            Code::Internal
        }
    }

    async fn unpublish(&self, ours: bool) -> Code {
        let (disk, machine) = (self.disk, self.machine);
        let habit = {
            let world = &mut *self.sim.world();
            if world.settings.driver == DriverHabit::FailsForDeadMachines
                && world.machines[machine].power.is_dead()
            {
                return Code::NotFound;
            }
            if ours {
                world.land_our_detach(disk, machine, false)
            } else {
                world.detach(disk, machine, false)
            }
            world.settings.driver
        };
        if habit == DriverHabit::NeverSaysOk {
            return Code::Internal;
        }
        loop {
            let changed = {
                let world = self.sim.world();
                if world.hold_by(disk, machine).is_none() {
                    return Code::Ok;
                }
                Arc::clone(&world.disks[disk].changed).notified_owned()
            };
            changed.await;
        }
    }
}
