//! What the driver is told about its cloud by flags, which the sidecar must be told too.

use std::path::{Path, PathBuf};

use super::options::ControllerOptions;
use super::pod::{Container, text};
use super::refusal::BadInput;
use crate::cloud::{DriverConfig, PROVIDERS, Provider};

pub const COMPUTE_ENDPOINT: &str = "CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE";

/// What we look for in the container of a driver that we do not recognise.
const GUESSED: DriverConfig = DriverConfig {
    flag_is_list: true,
    has_compute_endpoint: true,
    ..DriverConfig::USUAL
};

#[derive(Clone, Copy, PartialEq)]
pub enum Family {
    /// We read its cloud's configuration from the driver's files.
    Configured(&'static Provider),
    /// Its cloud reads no configuration file.
    Other,
    /// Perhaps one of ours under another name, so we take what we can and refuse nothing.
    Unknown,
}

pub struct Settings {
    pub family: Family,
    /// For `--cloud`, where the driver's name will not tell.
    pub cloud: Option<&'static str>,
    pub configs: Vec<Config>,
    pub compute_endpoint: Option<String>,
}

pub enum Config {
    File(PathBuf),
    /// Kubelet fills the variable in, for us as for the driver.
    Variable {
        word: String,
        variable: String,
    },
}

impl Family {
    fn of(driver: Container, options: &ControllerOptions) -> Self {
        let provider = (options.driver_name.as_deref())
            .and_then(Provider::of_driver)
            .or_else(|| Provider::of_driver(&own_name(driver)?));
        let looks_like = |part| driver.name().contains(part) || driver.image().contains(part);
        let name = options.cloud.as_deref().or(provider.map(|it| it.name));
        let row = PROVIDERS.iter().find(|row| {
            row.driver_config.as_ref().is_some_and(|config| match name {
                Some(name) => row.name == name,
                None => config.image_hints.iter().copied().any(looks_like),
            })
        });
        match (row, name) {
            (Some(row), _) => Self::Configured(row),
            (None, Some(_)) => Self::Other,
            (None, None) => Self::Unknown,
        }
    }

    pub fn config(self) -> Option<&'static DriverConfig> {
        match self {
            Self::Configured(provider) => provider.driver_config.as_ref(),
            Self::Other => None,
            Self::Unknown => Some(&GUESSED),
        }
    }

    /// Whether the sidecar is of no use without the driver's files.
    pub fn needs_files(self) -> bool {
        matches!(self, Self::Configured(_))
    }
}

impl Settings {
    pub fn of(driver: Container, options: &ControllerOptions) -> Result<Self, BadInput> {
        let family = Family::of(driver, options);
        let config = family.config();
        let configs = match config {
            Some(config) if options.cloud_config.is_empty() => configs(driver, config),
            _ => Ok(Vec::new()),
        };
        let compute_endpoint = match config {
            Some(config) if config.has_compute_endpoint => compute_endpoint(driver),
            _ => Ok(None),
        };
        let (configs, compute_endpoint) = match family.needs_files() {
            true => (configs?, compute_endpoint?),
            false => (
                configs.unwrap_or_default(),
                compute_endpoint.unwrap_or_default(),
            ),
        };
        let is_renamed = config.is_some_and(|it| it.can_be_renamed)
            && options.cloud.is_none()
            && driver.flag("drivername")?.is_some()
            && own_name(driver).is_none_or(|it| Provider::of_driver(&it).is_none());
        Ok(Self {
            family,
            cloud: match family {
                Family::Configured(provider) if is_renamed => Some(provider.name),
                _ => None,
            },
            configs,
            compute_endpoint,
        })
    }

    pub fn args(&self) -> impl Iterator<Item = String> {
        let configs = self.configs.iter().map(|it| match it {
            Config::File(path) => format!("--cloud-config={}", path.display()),
            Config::Variable { word, .. } => format!("--cloud-config={word}"),
        });
        let cloud = self.cloud.map(|it| format!("--cloud={it}"));
        cloud.into_iter().chain(configs)
    }
}

fn own_name(driver: Container) -> Option<String> {
    driver.expand(driver.flag("drivername").ok()??.value).ok()
}

fn configs(driver: Container, config: &DriverConfig) -> Result<Vec<Config>, BadInput> {
    let mut words: Vec<_> = match config.flag_is_list {
        true => driver
            .flags(config.flag)?
            .iter()
            .map(|it| it.value)
            .collect(),
        false => Vec::from_iter(driver.flag(config.flag)?.map(|it| it.value)),
    };
    if words.is_empty() {
        words.extend(config.default_file);
    }
    let directory = Path::new(text(&driver.0["workingDir"]));
    let mut configs = Vec::new();
    for word in words {
        match driver.expand(word) {
            Ok(value) => {
                let files = value.split(|it| config.flag_is_list && it == ',');
                let files = files.filter(|it| !it.is_empty());
                configs.extend(files.map(|it| Config::File(directory.join(it))));
            }
            Err(BadInput::UnknownVariable { variable, .. }) => configs.push(Config::Variable {
                word: word.to_owned(),
                variable,
            }),
            Err(cause) => return Err(cause),
        }
    }
    Ok(configs)
}

/// The driver keeps only the scheme and host of its flag, while the variable is the API's whole base.
fn compute_endpoint(driver: Container) -> Result<Option<String>, BadInput> {
    let Some(flag) = driver.flag("compute-endpoint")? else {
        return Ok(None);
    };
    let Ok(url) = driver.expand(flag.value) else {
        return Ok(Some(flag.value.to_owned()));
    };
    let Some((scheme, rest)) = url.split_once("://") else {
        return Ok(None);
    };
    let host = rest.split(['/', '?', '#']).next().unwrap_or_default();
    let environment = driver.flag("compute-environment")?;
    let version = match environment.map(|it| driver.expand(it.value)).transpose()? {
        Some(it) if it == "staging" => "staging_v1",
        _ => "v1",
    };
    Ok(Some(format!("{scheme}://{host}/compute/{version}/")))
}
