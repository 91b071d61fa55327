//! Who will act on what we find: a controller, one in a dry run, one that is paused, or nobody.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use jiff::Timestamp;

use crate::cloud::{CloudFlags, Provider};
use crate::cluster::{ControllerSigns, Coverage, DRY_RUN_NOTICE_PERIOD, PauseRecord, Snapshot};
use crate::safety::Now;

/// A controller renews its Lease every 2 s. The rest is room for this computer's clock.
const LEASE_RENEWED_WITHIN: Duration = Duration::from_secs(30);

/// Each variant's name, in snake case, is a code that users depend on.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum ControllerState {
    Running,
    /// With no record if someone has set the annotation by hand.
    Paused(Option<PauseRecord>),
    DryRun,
    Absent,
    /// We may not read its Lease.
    Unknown,
}

impl ControllerState {
    pub fn code(&self) -> &'static str {
        self.into()
    }
}

impl fmt::Display for ControllerState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Running => f.write_str("the controller"),
            Self::Paused(Some(it)) => write!(f, "nobody, as the controller is paused {it}"),
            Self::Paused(None) => f.write_str("nobody, as the controller is paused"),
            Self::DryRun => f.write_str("nobody, as the controller is in a dry run"),
            Self::Absent => f.write_str("nobody, as no controller is running"),
            Self::Unknown => f.write_str("unknown, as you may not read the controller's Lease"),
        }
    }
}

/// The work that a controller would have to do.
#[derive(Clone, Copy, Default)]
pub struct Task<'a> {
    pub driver: Option<&'a str>,
    /// `None` stands for any.
    pub platform: Option<&'a str>,
    /// A sidecar that has only its driver to ask cannot do it, since it sees no machine.
    pub needs_platform: bool,
    /// The drivers whose pause would hold it up too, in a controller for every driver.
    pub other_drivers: &'a [&'a str],
}

/// By the name of their driver, or what stands in for it in the Lease of a controller for every driver.
pub struct Controllers {
    pub signs: BTreeMap<String, ControllerSigns>,
    pub read_at: Now,
}

impl Controllers {
    /// The names of every controller that could act in this cluster.
    pub fn names(snapshot: &Snapshot, flags: &CloudFlags) -> BTreeSet<String> {
        let of_volumes = snapshot.volumes.values().flat_map(|it| &it.driver);
        let attached = snapshot.attachments.iter().map(|it| &it.driver);
        let registered = snapshot.nodes.values().flat_map(|it| it.drivers.keys());
        let drivers = BTreeSet::from_iter(of_volumes.chain(attached).chain(registered));
        // The person's own --cloud says nothing of which controllers run.
        let provider_ids = snapshot.nodes.values().flat_map(|it| &it.provider_id);
        let platforms = (provider_ids.filter_map(|it| Provider::of_provider_id(it)))
            .chain(drivers.iter().filter_map(|it| Provider::of_driver(it)))
            .chain(Provider::supported().filter(|it| it.provider_id_prefix.is_none()))
            .chain(flags.named_platforms());
        let for_all = platforms.map(|it| Coverage::name_of_all(it.name));
        drivers
            .iter()
            .map(|&it| it.clone())
            .chain(for_all)
            .collect()
    }

    /// A driver's own controller goes before one for every driver, as it does among themselves.
    pub fn for_task(&self, task: Task) -> ControllerState {
        let own = task.driver.and_then(|it| self.signs.get(it));
        let is_for_all = |name: &str| match task.platform {
            Some(platform) => name == Coverage::name_of_all(platform),
            None => Coverage::is_name_of_all(name),
        };
        let for_all = self.signs.iter().filter(|(name, _)| is_for_all(name));
        let for_all = Vec::from_iter(for_all.map(|(_, it)| it));
        let is_able =
            |it: &&ControllerSigns| !task.needs_platform || it.lease.iter().any(|it| it.standalone);
        let mut heeded = Vec::from_iter(own);
        if !own.filter(is_able).is_some_and(|it| self.is_running(it)) {
            let Some(running) = for_all.iter().find(|it| self.is_running(it)) else {
                return self.without_lease(own.into_iter().chain(for_all));
            };
            heeded.push(running);
            heeded.extend(
                task.other_drivers
                    .iter()
                    .filter_map(|it| self.signs.get(*it)),
            );
        }
        match heeded.iter().flat_map(|it| &it.lease).find(|it| it.paused) {
            Some(lease) => ControllerState::Paused(lease.paused_by.clone()),
            None => ControllerState::Running,
        }
    }

    fn is_running(&self, signs: &ControllerSigns) -> bool {
        let held = signs.lease.as_ref().filter(|it| it.holder.is_some());
        self.is_within(held.and_then(|it| it.renewed), LEASE_RENEWED_WITHIN)
    }

    fn without_lease<'a>(
        &self,
        mut signs: impl Iterator<Item = &'a ControllerSigns> + Clone,
    ) -> ControllerState {
        let lately = DRY_RUN_NOTICE_PERIOD + LEASE_RENEWED_WITHIN;
        if signs.clone().any(|it| it.is_unread) {
            ControllerState::Unknown
        } else if signs.any(|it| self.is_within(it.dry_run_at, lately)) {
            ControllerState::DryRun
        } else {
            ControllerState::Absent
        }
    }

    fn is_within(&self, then: Option<Timestamp>, time: Duration) -> bool {
        then.is_some_and(|it| self.read_at.age_of(it) < time)
    }
}
