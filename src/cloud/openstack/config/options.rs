//! The settings of one cloud, under the names that each source gives them.

use serde::Deserialize;

use crate::cloud::{gcfg, variable};

/// An entry of `clouds.yaml`. It holds secrets, so it is not `Debug`.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Options {
    pub auth: Auth,
    pub region_name: Option<String>,
    pub interface: Option<String>,
    pub endpoint_type: Option<String>,
    pub cacert: Option<String>,
    pub cert: Option<String>,
    pub key: Option<String>,
    pub verify: Option<bool>,
    #[serde(skip)]
    pub redirect: CloudsYamlSource,
}

#[derive(Default, Deserialize)]
pub struct Auth {
    pub auth_url: Option<String>,
    pub user_id: Option<String>,
    pub username: Option<String>,
    pub password: Option<String>,
    #[serde(alias = "tenant_id")]
    pub project_id: Option<String>,
    #[serde(alias = "tenant_name")]
    pub project_name: Option<String>,
    pub domain_id: Option<String>,
    pub domain_name: Option<String>,
    pub default_domain: Option<String>,
    pub user_domain_id: Option<String>,
    pub user_domain_name: Option<String>,
    pub project_domain_id: Option<String>,
    pub project_domain_name: Option<String>,
    pub trust_id: Option<String>,
    pub trustee_id: Option<String>,
    pub trustee_password: Option<String>,
    pub application_credential_id: Option<String>,
    pub application_credential_name: Option<String>,
    pub application_credential_secret: Option<String>,
}

/// How a `cloud.conf` points to a `clouds.yaml`.
#[derive(Default)]
pub struct CloudsYamlSource {
    pub use_clouds: bool,
    pub clouds_file: Option<String>,
    pub cloud: Option<String>,
}

/// A setting, its name in `cloud.conf`, and its variables without their `OS_`.
type Slot<'a> = (
    &'a mut Option<String>,
    Option<&'static str>,
    &'static [&'static str],
);

impl Options {
    #[rustfmt::skip]
    fn slots(&mut self) -> [Slot<'_>; 27] {
        let (auth, redirect) = (&mut self.auth, &mut self.redirect);
        [
            (&mut auth.auth_url, Some("auth-url"), &["AUTH_URL"]),
            (&mut auth.user_id, Some("user-id"), &["USER_ID"]),
            (&mut auth.username, Some("username"), &["USERNAME"]),
            (&mut auth.password, Some("password"), &["PASSWORD"]),
            (&mut auth.project_id, Some("tenant-id"), &["PROJECT_ID", "TENANT_ID"]),
            (&mut auth.project_name, Some("tenant-name"), &["PROJECT_NAME", "TENANT_NAME"]),
            (&mut auth.domain_id, Some("domain-id"), &["DOMAIN_ID"]),
            (&mut auth.domain_name, Some("domain-name"), &["DOMAIN_NAME"]),
            (&mut auth.default_domain, None, &["DEFAULT_DOMAIN"]),
            (&mut auth.user_domain_id, Some("user-domain-id"), &["USER_DOMAIN_ID"]),
            (&mut auth.user_domain_name, Some("user-domain-name"), &["USER_DOMAIN_NAME"]),
            (&mut auth.project_domain_id, Some("tenant-domain-id"), &["PROJECT_DOMAIN_ID"]),
            (&mut auth.project_domain_name, Some("tenant-domain-name"), &["PROJECT_DOMAIN_NAME"]),
            (&mut auth.trust_id, Some("trust-id"), &["TRUST_ID"]),
            (&mut auth.trustee_id, Some("trustee-id"), &[]),
            (&mut auth.trustee_password, Some("trustee-password"), &[]),
            (&mut auth.application_credential_id, Some("application-credential-id"), &["APPLICATION_CREDENTIAL_ID"]),
            (&mut auth.application_credential_name, Some("application-credential-name"), &["APPLICATION_CREDENTIAL_NAME"]),
            (&mut auth.application_credential_secret, Some("application-credential-secret"), &["APPLICATION_CREDENTIAL_SECRET"]),
            (&mut self.region_name, Some("region"), &["REGION_NAME"]),
            (&mut self.endpoint_type, Some("os-endpoint-type"), &[]),
            (&mut self.interface, None, &["INTERFACE", "ENDPOINT_TYPE"]),
            (&mut self.cacert, Some("ca-file"), &["CACERT"]),
            (&mut self.cert, Some("cert-file"), &["CERT"]),
            (&mut self.key, Some("key-file"), &["KEY"]),
            (&mut redirect.clouds_file, Some("clouds-file"), &[]),
            (&mut redirect.cloud, Some("cloud"), &[]),
        ]
    }

    pub fn from_env() -> Self {
        let mut options = Self::default();
        for (slot, _, names) in options.slots() {
            *slot = names.iter().find_map(|it| variable(&format!("OS_{it}")));
        }
        options.verify = variable("OS_INSECURE").map(|it| !it.eq_ignore_ascii_case("true"));
        options
    }

    /// Takes on what a `[Global]` section sets. An empty value unsets.
    pub fn apply(&mut self, section: &gcfg::Section) -> Result<(), gcfg::Error> {
        for (slot, name, _) in self.slots() {
            if let Some(value) = name.map_or(Ok(None), |it| section.text(it))? {
                *slot = (!value.is_empty()).then(|| value.to_owned());
            }
        }
        // The driver compares this with "true" as text, so "yes" or "1" leave verification on.
        if let Some(insecure) = section.text("tls-insecure")? {
            self.verify = Some(insecure != "true");
        }
        if let Some(use_clouds) = section.flag("use-clouds")? {
            self.redirect.use_clouds = use_clouds;
        }
        Ok(())
    }

    /// Fills gaps from an environment that may be another cloud's, and so takes no second
    /// credential, user or project from it.
    pub fn or_env(self) -> Self {
        let mut fallback = Self::from_env();
        let (ours, theirs) = (&self.auth, &mut fallback.auth);
        if ours.password.is_some() || ours.application_credential_secret.is_some() {
            *theirs = Auth {
                auth_url: theirs.auth_url.take(),
                ..Auth::default()
            };
        }
        if ours.user_id.is_some() || ours.username.is_some() {
            (theirs.user_id, theirs.username) = (None, None);
            theirs.application_credential_id = None;
        }
        if ours.project_id.is_some() || ours.project_name.is_some() {
            (theirs.project_id, theirs.project_name) = (None, None);
        }
        self.or(fallback)
    }

    /// Fills each gap from `fallback`.
    pub fn or(mut self, mut fallback: Self) -> Self {
        for ((slot, ..), (other, ..)) in self.slots().into_iter().zip(fallback.slots()) {
            *slot = (slot.take().into_iter().chain(other.take())).find(|it| !it.is_empty());
        }
        self.verify = self.verify.or(fallback.verify);
        self.redirect.use_clouds |= fallback.redirect.use_clouds;
        self
    }
}
