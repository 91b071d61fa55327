//! Which clouds there are and how to log in to each, read as the Cinder driver reads it.

pub mod clouds_yaml;
mod options;
mod profile;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::cloud::rest::{bad_file, misconfigured, read_file};
use crate::cloud::{Result, Settings, gcfg, variable};
use crate::safety::{CloudFault, printable};
pub use options::Options;

pub use profile::Profile;

/// Where the driver's chart and manifests mount it.
const USUAL_PATH: &str = "/etc/config/cloud.conf";

/// Each cloud, by the name that a request's secret would give. That of `[Global]` is empty.
pub fn load(settings: &Settings) -> Result<BTreeMap<String, Profile>> {
    let profile = |(name, options): (String, _)| match Profile::new(options) {
        Ok(profile) => Ok((name, profile)),
        Err(fault) => Err(in_cloud(&name, fault)),
    };
    let mut clouds = match &settings.profile {
        Some(name) => [(String::new(), named_entry(&settings.config, name)?)].into(),
        None => gather(&settings.config)?,
    };
    if settings.region.is_some() && clouds.len() > 1 {
        return Err(misconfigured(
            "--region cannot apply to a configuration with several clouds",
        ));
    }
    for options in clouds.values_mut() {
        options.region_name = settings.region.clone().or(options.region_name.take());
    }
    clouds.into_iter().map(profile).collect()
}

fn named_entry(files: &[PathBuf], name: &str) -> Result<Options> {
    let path = match files {
        [] => None,
        [only] if is_yaml(only) => Some(only.as_path()),
        _ => {
            let cause = "with --profile, --cloud-config can only name one clouds.yaml";
            return Err(misconfigured(cause));
        }
    };
    let entry = clouds_yaml::entry(path, Some(name))?;
    // Another cloud's password, from an openrc that is still loaded, must not be sent to this one.
    let is_another = variable("OS_AUTH_URL").is_some_and(|it| entry.auth.auth_url != Some(it));
    Ok(if is_another { entry } else { entry.or_env() })
}

/// Says which of several clouds a fault is in.
pub fn in_cloud(name: &str, mut fault: CloudFault) -> CloudFault {
    if !name.is_empty() {
        fault.detail = format!("[Global \"{}\"]: {}", printable(name), fault.detail);
    }
    fault
}

fn gather(files: &[PathBuf]) -> Result<BTreeMap<String, Options>> {
    let only = |options| Ok([(String::new(), options)].into());
    if !files.is_empty() {
        from_files(files)
    } else if let Some(path) = variable("CLOUD_CONFIG") {
        from_files(&[path.into()])
    } else if (variable("OS_CLOUD").or_else(|| variable("OS_CLIENT_CONFIG_FILE"))).is_some() {
        only(clouds_yaml::entry(None, None)?.or_env())
    } else if variable("OS_AUTH_URL").is_some() {
        only(Options::from_env())
    } else if Path::new(USUAL_PATH).exists() {
        from_files(&[USUAL_PATH.into()])
    } else {
        Err(misconfigured(
            "OpenStack is not configured: pass --cloud-config, or set OS_CLOUD or OS_AUTH_URL",
        ))
    }
}

fn from_files(files: &[PathBuf]) -> Result<BTreeMap<String, Options>> {
    let mut clouds = BTreeMap::<String, Options>::new();
    for path in files {
        if is_yaml(path) {
            let entry = clouds_yaml::entry(Some(path), None)?;
            let merged = match clouds.remove("") {
                Some(earlier) => entry.or(earlier),
                None => entry.or_env(),
            };
            clouds.insert(String::new(), merged);
            continue;
        }
        let config = gcfg::Config::parse(&read_file(path)?).map_err(|it| bad_file(path, it))?;
        for (name, section) in config.sections("global") {
            let options = clouds.entry(name.to_owned()).or_default();
            options.apply(section).map_err(|it| bad_file(path, it))?;
        }
    }
    if let Some(path) = files.last().filter(|_| clouds.is_empty()) {
        return Err(bad_file(path, "it has no [Global] section"));
    }
    let follow = |(name, options)| Ok((name, follow_redirect(options)?));
    clouds.into_iter().map(follow).collect()
}

fn is_yaml(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    extension.eq_ignore_ascii_case("yaml") || extension.eq_ignore_ascii_case("yml")
}

fn follow_redirect(options: Options) -> Result<Options> {
    let redirect = &options.redirect;
    if !redirect.use_clouds {
        return Ok(options);
    }
    let path = redirect.clouds_file.as_deref().map(Path::new);
    let mut entry = clouds_yaml::entry(path, redirect.cloud.as_deref())?;
    // The driver takes this from cloud.conf alone.
    entry.verify = None;
    Ok(options.or(entry))
}
