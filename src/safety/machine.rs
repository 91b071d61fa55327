//! Which state a machine is in, and when "not found" counts as evidence.

use std::fmt;
use std::time::Instant;

use jiff::Timestamp;
use serde::Serialize;

use super::limits::{NEW_MACHINE, SIGHTING_GAP};
use super::{
    Absence, Capabilities, Incarnation, Instance, InstanceId, Lookup, Now, State, Volume, VolumeId,
};

/// A machine's state, and what that judgement rests on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Machine {
    pub id: InstanceId,
    pub state: State,
    pub basis: String,
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is {:?} ({})", self.id, self.state, self.basis)
    }
}

/// What earlier reads showed of a machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sighting {
    state: State,
    launched: Option<Timestamp>,
    incarnation: Option<Incarnation>,
    /// Since when every read has shown this state.
    since: Instant,
    /// The earliest time at which it is known to have existed.
    existed: Timestamp,
    pub last: Instant,
    /// The last read that showed it Live or Dying.
    pub(super) last_up: Option<Instant>,
    /// The last read that showed it Live.
    pub(super) last_live: Option<Timestamp>,
}

impl Sighting {
    pub fn after(previous: Option<Self>, instance: &Instance, now: Now) -> Self {
        let unbroken = previous.filter(|it| {
            (it.state, it.launched, it.incarnation)
                == (instance.state, instance.launched, instance.incarnation)
                && now.instant.duration_since(it.last) <= SIGHTING_GAP
        });
        let known = previous.map(|it| it.existed).into_iter();
        Self {
            state: instance.state,
            launched: instance.launched,
            incarnation: instance.incarnation,
            since: unbroken.map_or(now.instant, |it| it.since),
            existed: known
                .chain(instance.launched)
                .fold(now.wall, Timestamp::min),
            last: now.instant,
            last_live: match instance.state {
                State::Live => Some(now.wall),
                _ => previous.and_then(|it| it.last_live),
            },
            last_up: match instance.state {
                State::Live | State::Dying => Some(now.instant),
                State::Off | State::Gone | State::Unknown => previous.and_then(|it| it.last_up),
            },
        }
    }

    pub fn was_live(&self) -> bool {
        self.state == State::Live
    }

    pub(super) fn backdate(&mut self, since: Instant) {
        self.since = self.since.min(since);
    }
}

#[derive(Clone, Debug)]
pub struct MachineEvidence {
    pub id: InstanceId,
    pub lookup: Lookup<Instance>,
    /// Includes this read, if it found the machine.
    pub sighting: Option<Sighting>,
    /// The earliest time at which an attachment, a Node or a mention of its ID shows that it existed.
    pub existed: Option<Timestamp>,
    pub absence: Absence,
}

impl MachineEvidence {
    /// `not_found_counts`: whether "not found" counts, as [`Scope`] decides.
    pub fn judge(&self, not_found_counts: bool, now: Now) -> Machine {
        let (state, basis) = match &self.lookup {
            Lookup::Found(instance) => (instance.state, instance.status.clone()),
            Lookup::Failed(fault) => (State::Unknown, fault.to_string()),
            Lookup::NotFound if !not_found_counts => (
                State::Unknown,
                "not found, but the account, project or region may be wrong".to_owned(),
            ),
            Lookup::NotFound if self.may_be_new(now) => (
                State::Unknown,
                "not found, but it may be too new to be visible".to_owned(),
            ),
            Lookup::NotFound => {
                let (state, basis) = missing(self.absence);
                (state, basis.to_owned())
            }
        };
        Machine {
            id: self.id.clone(),
            state,
            basis,
        }
    }

    /// Since when it has been in its present state, as far as we watched.
    pub fn unchanged_since(&self, now: Now) -> Instant {
        self.sighting.map_or(now.instant, |it| it.since)
    }

    /// The same, or for a Live machine since its last start, if that was before we watched.
    pub(super) fn in_its_state_since(&self, now: Now) -> Instant {
        let live = self.lookup.found().filter(|it| it.state == State::Live);
        let started = live
            .and_then(|it| it.launched)
            .map(|it| now.start_of_wait(it));
        started
            .into_iter()
            .fold(self.unchanged_since(now), Instant::min)
    }

    /// Whether the cloud would delete `volume` if it were detached now.
    pub fn detach_deletes(&self, volume: &VolumeId) -> bool {
        (self.lookup.found()).is_some_and(|it| it.deleted_by_detach.contains(volume))
    }

    /// Having seen it once is not enough: a new machine shows in one read and not in the next.
    pub(super) fn may_be_new(&self, now: Now) -> bool {
        let seen_gone = self.sighting.is_some_and(|it| it.state == State::Gone);
        let mut existed = self
            .sighting
            .map(|it| it.existed)
            .into_iter()
            .chain(self.existed);
        !seen_gone && !existed.any(|time| now.age_of(time) > NEW_MACHINE)
    }
}

/// Whether "not found" counts. Credentials for the wrong account, project or region find nothing,
/// so it counts only if the same credentials can see something else of this cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Proven,
    /// It counts if any other disk or machine of the cluster can be seen.
    IfClusterIsVisible,
    Unproven,
}

impl Scope {
    /// From the reads of the disks and machines that one decision is about.
    pub fn of<'a>(
        disks: impl IntoIterator<Item = &'a Lookup<Volume>>,
        machines: &[MachineEvidence],
        capabilities: Capabilities,
    ) -> Self {
        let is_any_found = disks.into_iter().any(|it| it.found().is_some())
            || machines.iter().any(|it| it.lookup.found().is_some());
        // Where our settings may show only some zones, the others say nothing about these machines,
        // unless the same settings have shown these machines before.
        let were_seen = !machines.is_empty() && machines.iter().all(|it| it.sighting.is_some());
        if is_any_found {
            Self::Proven
        } else if were_seen || !capabilities.sees_in_part {
            Self::IfClusterIsVisible
        } else {
            Self::Unproven
        }
    }
}

fn missing(absence: Absence) -> (State, &'static str) {
    match absence {
        Absence::Gone => (State::Gone, "not found"),
        // Whatever next has this ID boots afresh, as a stopped machine does.
        Absence::NameIsFree => (State::Off, "not found; a new machine may take its name"),
        Absence::Unproven => (
            State::Unknown,
            "not found, but this cloud can forget a machine that still runs; see --trust not-found",
        ),
        Absence::Trusted => (
            State::Gone,
            "not found, and taken as gone by --trust not-found: the cloud has no record of it, \
             but nothing proves that it has stopped",
        ),
    }
}
