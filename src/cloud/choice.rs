//! The values of `--cloud` and `--trust`. `check` also reads them from a controller's manifest.

use std::sync::LazyLock;

use clap::builder::PossibleValue;

use super::provider::Provider;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Trust {
    /// OpenStack does not find the server; with its host down, it may still run
    NotFound,
    /// With --cloud driver, the cloud controller has tainted the Node as shut down
    ShutdownTaint,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CloudChoice {
    Auto,
    Provider(&'static Provider),
    Driver,
    None,
}

impl CloudChoice {
    /// The cloud to ask directly. `auto` is asked only if the choice is left open.
    pub fn provider(
        self,
        auto: impl FnOnce() -> Option<&'static Provider>,
    ) -> Option<&'static Provider> {
        match self {
            Self::Auto => auto(),
            Self::Provider(provider) => Some(provider),
            Self::Driver | Self::None => None,
        }
    }
}

impl clap::ValueEnum for CloudChoice {
    fn value_variants<'a>() -> &'a [Self] {
        static ALL: LazyLock<Vec<CloudChoice>> = LazyLock::new(|| {
            let mut all = vec![CloudChoice::Auto];
            all.extend(Provider::supported().map(CloudChoice::Provider));
            all.extend([CloudChoice::Driver, CloudChoice::None]);
            all
        });
        &ALL
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        let (name, help) = match self {
            Self::Auto => (
                "auto",
                "Tell from the driver's name, or the volume's ID; a sidecar falls back to driver",
            ),
            Self::Provider(provider) => (provider.name, provider.title),
            Self::Driver => (
                "driver",
                "Any other: a sidecar asks its driver, and reads taints",
            ),
            Self::None => ("none", "Ask no cloud; a sidecar only forwards"),
        };
        Some(PossibleValue::new(name).help(help))
    }
}
