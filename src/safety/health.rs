//! When a platform's report on a machine's health counts.
//!
//! A failed check never proves that the machine has stopped writing. It is a second witness to a
//! kubelet's silence, and so only shortens the wait before a fence.

use jiff::Timestamp;

use super::limits::{CLOCK_SKEW, SILENCE_REPORTED};
use super::{Impairment, Instance, MachineHealth, NodeEvidence};

impl NodeEvidence {
    /// Whether the silence was long enough, when the reads began, for the platform's checks to be
    /// among them.
    pub fn is_long_silent(&self) -> bool {
        (self.heartbeat()).is_some_and(|it| it.silence(self.read_at) >= SILENCE_REPORTED)
    }

    /// The machine that is this node now, if the cloud shows it as running.
    pub fn running_machine(&self) -> Option<&Instance> {
        let id = self.node_info.as_ref()?.instance()?;
        let machine = self.machines.iter().find(|it| it.id == *id)?;
        machine.lookup.found().filter(|it| it.running)
    }

    /// The platform's report, if it can be about the present silence. Checks run minutes apart, so a
    /// report can outlast its fault. One that the kubelet has spoken since, or that is from before
    /// the machine's last start, is stale or was false.
    pub fn impairment(&self) -> Option<&Impairment> {
        let (Some(MachineHealth::Impaired(report)), machine) =
            (&self.health, self.running_machine()?)
        else {
            return None;
        };
        let renewed = self.heartbeat()?.renewed;
        let is_outlived = |began: Timestamp| {
            machine.launched > Some(began) || renewed > began.checked_add(CLOCK_SKEW).ok()
        };
        (!report.began_by.is_some_and(is_outlived)).then_some(report)
    }

    /// A person may ask for a stop before the silence is long, so the machine's own record counts too.
    pub(super) fn is_stop_blocked(&self) -> bool {
        let on_record = self.running_machine().and_then(|it| it.health.as_ref());
        (self.health.iter().chain(on_record))
            .any(|health| matches!(health, MachineHealth::Impaired(it) if it.blocks_stop))
    }

    /// For a person. `None` if the platform was not asked.
    pub fn health_summary(&self) -> Option<String> {
        Some(match self.health.as_ref()? {
            MachineHealth::NoFault => "the cloud's own checks show no fault".to_owned(),
            MachineHealth::Impaired(report) if self.impairment().is_some() => {
                format!("the cloud calls the machine impaired: {report}")
            }
            MachineHealth::Impaired(report) => {
                format!("the cloud reports that {report}, but the machine has worked since")
            }
            MachineHealth::Unreported(why) => (*why).to_owned(),
            MachineHealth::Unread(fault) => {
                format!("the cloud's own checks could not be read: {fault}")
            }
        })
    }
}
