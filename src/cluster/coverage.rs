//! Which drivers a controller or a command looks after, and on which platform.

use crate::cloud::Provider;

/// Begins what stands in for a driver's name in the Lease of a controller for every driver.
const ALL_DRIVERS: &str = "all-drivers.";

#[derive(Clone, Debug)]
pub struct Coverage {
    /// `None` if a sidecar asks its driver and reads taints.
    pub platform: Option<&'static Provider>,
    /// `None` covers every driver, and the volumes that have none.
    pub only: Option<String>,
    /// The drivers whose IDs are the platform's.
    pub own_drivers: Vec<String>,
    /// If given, only the nodes that have one of these drivers count toward the brake on fencing.
    pub node_drivers: Option<Vec<String>>,
}

impl Coverage {
    /// With a volume source, any name is taken for that of the platform's driver, which a user may
    /// have renamed.
    pub fn one(driver: &str, platform: Option<&'static Provider>) -> Self {
        let is_own = platform.is_none_or(|it| it.has_volume_source || it.drivers.contains(&driver));
        Self {
            platform,
            only: Some(driver.to_owned()),
            own_drivers: Vec::from_iter(is_own.then(|| driver.to_owned())),
            node_drivers: Some(vec![driver.to_owned()]),
        }
    }

    pub fn all(platform: &'static Provider) -> Self {
        Self {
            platform: Some(platform),
            only: None,
            own_drivers: platform.drivers.iter().map(|&it| it.to_owned()).collect(),
            node_drivers: None,
        }
    }

    pub fn is_all(&self) -> bool {
        self.only.is_none()
    }

    pub fn covers(&self, driver: &str) -> bool {
        self.only.as_ref().is_none_or(|it| it == driver)
    }

    pub fn is_own(&self, driver: &str) -> bool {
        self.own_drivers.iter().any(|it| it == driver)
    }

    pub fn has_volume_source(&self, driver: &str) -> bool {
        self.is_own(driver) && self.platform.is_none_or(|it| it.has_volume_source)
    }

    pub fn platform_name(&self) -> &'static str {
        self.platform.map_or("driver", |it| it.name)
    }

    /// What names the Lease: the driver, or else the platform.
    pub fn name(&self) -> String {
        let all = || Self::name_of_all(self.platform_name());
        self.only.clone().unwrap_or_else(all)
    }

    pub fn name_of_all(platform: &str) -> String {
        format!("{ALL_DRIVERS}{platform}")
    }

    pub fn is_name_of_all(name: &str) -> bool {
        name.starts_with(ALL_DRIVERS)
    }

    /// Whether a taint that was set in this name is ours to remove. `release` covers every driver,
    /// so one that it set for volumes with no source names none.
    pub fn owns_taint_of(&self, name: &str) -> bool {
        self.only.as_ref().is_none_or(|only| {
            name == only || Self::is_name_of_all(name) && !self.has_volume_source(only)
        })
    }
}
