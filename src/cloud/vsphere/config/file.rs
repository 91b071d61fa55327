//! What one file sets, in the INI of the driver and the cloud controller, or in the latter's YAML.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::cloud::gcfg;
use crate::cloud::yaml::first_document;

/// Not `Debug`: it holds passwords.
#[derive(Default)]
pub struct File {
    pub global: Section,
    /// By the section's name, which is also the address unless the section has a `server`.
    pub vcenters: BTreeMap<String, Section>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Section {
    pub server: Option<String>,
    pub port: Option<String>,
    pub user: Option<String>,
    pub password: Option<String>,
    pub insecure_flag: Option<bool>,
    pub ca_file: Option<String>,
    pub thumbprint: Option<String>,
    pub secrets_directory: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Yaml {
    global: Option<Section>,
    vcenter: Option<BTreeMap<String, Option<Section>>>,
}

impl File {
    /// No error quotes the text.
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut lines = text.lines().map(str::trim);
        match lines.find(|it| !it.is_empty() && !it.starts_with('#')) {
            Some(first) if !first.starts_with(['[', ';']) => Self::from_yaml(text),
            _ => Self::from_ini(text).map_err(|error| error.to_string()),
        }
    }

    /// What `self` leaves unset is taken from `earlier`.
    pub fn over(self, mut earlier: Self) -> Self {
        for (name, section) in self.vcenters {
            let known = earlier.vcenters.entry(name).or_default();
            *known = section.over(known);
        }
        earlier.global = self.global.over(&earlier.global);
        earlier
    }

    fn from_ini(text: &str) -> Result<Self, gcfg::Error> {
        let config = gcfg::Config::parse(text)?;
        let mut file = Self::default();
        if let Some((_, global)) = config.sections("global").find(|(name, _)| name.is_empty()) {
            file.global = Section::from_ini(global)?;
        }
        for (name, section) in config.sections("virtualcenter") {
            (file.vcenters).insert(name.to_owned(), Section::from_ini(section)?);
        }
        Ok(file)
    }

    fn from_yaml(text: &str) -> Result<Self, String> {
        let yaml = first_document::<Yaml>(text).map_err(|error| {
            let cause = if first_document::<Option<IgnoredAny>>(text).is_err() {
                "this is not valid YAML"
            } else if first_document::<BTreeMap<String, IgnoredAny>>(text).is_err() {
                "expected an INI section such as [Global], or a YAML key such as `global:`"
            } else {
                "the value is of the wrong type; `insecureFlag` is true or false, `global` and \
                 each `vcenter` are maps, and the other keys take one value"
            };
            match error.location() {
                Some(place) => format!("line {}: {cause}", place.line()),
                None => cause.to_owned(),
            }
        })?;
        let vcenters = yaml.vcenter.into_iter().flatten();
        Ok(Self {
            global: yaml.global.unwrap_or_default(),
            vcenters: (vcenters.map(|(name, it)| (name, it.unwrap_or_default()))).collect(),
        })
    }
}

impl Section {
    /// What `self` leaves unset or empty is taken from `other`.
    pub fn over(&self, other: &Self) -> Self {
        let text = |key: fn(&Self) -> &Option<String>| {
            let mut values = key(self).iter().chain(key(other));
            values.find(|it| !it.is_empty()).cloned()
        };
        Self {
            server: text(|it| &it.server),
            port: text(|it| &it.port),
            user: text(|it| &it.user),
            password: text(|it| &it.password),
            insecure_flag: self.insecure_flag.or(other.insecure_flag),
            ca_file: text(|it| &it.ca_file),
            thumbprint: text(|it| &it.thumbprint),
            secrets_directory: text(|it| &it.secrets_directory),
        }
    }

    fn from_ini(section: &gcfg::Section) -> Result<Self, gcfg::Error> {
        let text = |name| section.text(name).map(|it| it.map(str::to_owned));
        Ok(Self {
            // The first name is the cloud controller's, and the second the driver's.
            server: text("server")?.or(text("vcenterip")?),
            port: text("port")?,
            user: text("user")?,
            password: text("password")?,
            insecure_flag: section.flag("insecure-flag")?,
            ca_file: text("ca-file")?,
            thumbprint: text("thumbprint")?,
            secrets_directory: text("secrets-directory")?,
        })
    }
}
