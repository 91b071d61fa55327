//! The flags that choose and configure a platform. `check` also reads them from a controller's manifest.

use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use clap::ValueEnum;
use clap::builder::PossibleValue;

use super::Cloud;
use super::provider::{Provider, Settings};
use crate::runtime::Runtime;

#[derive(Clone, clap::Args)]
pub struct CloudFlags {
    /// The platform that the machines and volumes are on
    #[arg(long, default_value = "auto")]
    pub cloud: CloudChoice,

    /// The driver's own configuration file, or CLOUD=FILE for one platform of several; may be repeated. Default: where the driver looks
    #[arg(long, value_name = "FILE")]
    pub cloud_config: Vec<PathBuf>,

    /// Take as proof of a machine's death what does not prove it
    #[arg(long, value_name = "WHAT", value_delimiter = ',')]
    pub trust: Vec<Trust>,

    /// The region to ask, on AWS and OpenStack; it outranks the environment, files and Nodes
    #[arg(long, value_name = "NAME", value_parser = name)]
    pub region: Option<String>,

    /// The AWS profile, or the entry of OpenStack's clouds.yaml, to log in with; it outranks the environment
    #[arg(long, value_name = "NAME", value_parser = name)]
    pub profile: Option<String>,
}

fn name(text: &str) -> Result<String, &'static str> {
    match text.is_empty() || text.contains(char::is_control) {
        true => Err("expected a name"),
        false => Ok(text.to_owned()),
    }
}

impl CloudFlags {
    /// Each flag that is not at its default, with its value, for a command that a person may paste.
    /// `--cloud none` is left out, since a command that acts needs a cloud.
    pub fn given(&self) -> Vec<(&'static str, String)> {
        let spelt = |it: Option<PossibleValue>| Some(it?.get_name().to_owned());
        let is_chosen = !matches!(self.cloud, CloudChoice::Auto | CloudChoice::None);
        let cloud = spelt(self.cloud.to_possible_value()).filter(|_| is_chosen);
        let files = self.cloud_config.iter().map(|it| it.display().to_string());
        let trust = (self.trust.iter()).filter_map(|it| spelt(it.to_possible_value()));
        let mut given = Vec::from_iter(cloud.map(|it| ("--cloud", it)));
        given.extend(files.map(|it| ("--cloud-config", it)));
        given.extend(trust.map(|it| ("--trust", it)));
        given.extend(self.region.clone().map(|it| ("--region", it)));
        given.extend(self.profile.clone().map(|it| ("--profile", it)));
        given
    }

    /// A platform that has files of its own gets none of those that name no platform.
    pub fn settings(&self, provider: &Provider) -> Settings {
        let files = |platform| {
            let all = self.cloud_config.iter().map(|it| platform_and_file(it));
            Vec::from_iter(all.filter(|it| it.0 == platform).map(|it| it.1.to_owned()))
        };
        let own = Some(files(Provider::named(provider.name))).filter(|it| !it.is_empty());
        Settings {
            config: own.unwrap_or_else(|| files(None)),
            trusts_not_found: self.trust.contains(&Trust::NotFound),
            region: self.region.clone(),
            profile: self.profile.clone(),
            handle: None,
        }
    }

    pub fn open(&self, provider: &Provider, runtime: &Runtime) -> Arc<Cloud> {
        provider.open(runtime, &self.settings(provider))
    }

    pub fn provider_of(&self, driver: &str) -> Option<&'static Provider> {
        self.cloud.provider(|| Provider::of_driver(driver))
    }

    /// The same, if it can tell where the driver's volumes are.
    pub fn volume_source_of(&self, driver: &str) -> Option<&'static Provider> {
        self.provider_of(driver).filter(|it| it.has_volume_source)
    }

    /// The platforms that the flags name.
    pub fn named_platforms(&self) -> Vec<&'static Provider> {
        let with_file = self.cloud_config.iter().map(|it| platform_and_file(it).0);
        match self.cloud {
            CloudChoice::Auto => with_file.flatten().collect(),
            choice => Vec::from_iter(choice.provider(|| None)),
        }
    }

    /// The platform of a Node that has this provider ID and these drivers.
    pub fn platform_of_node<'a>(
        &self,
        provider_id: Option<&str>,
        drivers: impl IntoIterator<Item = &'a String>,
    ) -> Option<&'static Provider> {
        let mut named = self.named_platforms().into_iter();
        self.cloud.provider(|| {
            (provider_id.and_then(Provider::of_provider_id))
                .or_else(|| drivers.into_iter().find_map(|it| Provider::of_driver(it)))
                .or_else(|| named.find(|it| it.provider_id_prefix.is_none()))
        })
    }
}

fn platform_and_file(value: &Path) -> (Option<&'static Provider>, &Path) {
    let parts = value.to_str().and_then(|it| it.split_once('='));
    match parts.and_then(|(name, file)| Some((Provider::named(name)?, file))) {
        Some((platform, file)) => (Some(platform), Path::new(file)),
        None => (None, value),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Trust {
    /// OpenStack or vSphere does not find the machine; with its host down, it may still run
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
                "Tell from each Node's providerID, the driver's name or the volume's ID; a sidecar falls back to driver",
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

#[cfg(all(test, feature = "gcp", feature = "openstack"))]
mod tests {
    use super::*;

    #[test]
    fn a_file_goes_to_the_platform_that_it_names_and_otherwise_to_any() {
        let flags = CloudFlags {
            cloud: CloudChoice::Auto,
            cloud_config: ["gcp=/a=b", "/c", "x=/d"].map(PathBuf::from).into(),
            trust: Vec::new(),
            region: None,
            profile: None,
        };
        let files = |name| flags.settings(Provider::named(name).unwrap()).config;
        assert_eq!(files("gcp"), [Path::new("/a=b")]);
        assert_eq!(files("openstack"), ["/c", "x=/d"].map(Path::new));
        assert_eq!(flags.named_platforms(), [Provider::named("gcp").unwrap()]);
    }
}
