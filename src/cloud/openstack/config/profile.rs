//! One cloud's settings, checked and ready to use.

use std::path::Path;

use serde_json::{Value, json};

use super::options::{Auth, Options};
use crate::cloud::Result;
use crate::cloud::rest::{Tls, http_url, misconfigured, read_file};

/// It holds secrets, so it is not `Debug`. It holds the text of the certificates, so that two
/// profiles differ once anything has been rotated.
#[derive(PartialEq)]
pub struct Profile {
    pub tokens_url: String,
    /// The body of a request for a token.
    pub login: Value,
    pub region: Option<String>,
    pub interface: &'static str,
    pub tls: Tls,
}

impl Profile {
    pub fn new(options: Options) -> Result<Self> {
        let read = |path: &String| read_file(Path::new(path));
        let identity = match (&options.cert, &options.key) {
            (Some(cert), Some(key)) => Some(format!("{}\n{}", read(cert)?, read(key)?)),
            // OpenStack's clients allow both in one file.
            (Some(both), None) => Some(read(both)?),
            (None, _) => None,
        };
        let verifies = options.verify.unwrap_or(true);
        let endpoint_type = options.endpoint_type.or(options.interface);
        Ok(Self {
            tokens_url: tokens_url(options.auth.auth_url.as_deref()).map_err(misconfigured)?,
            login: login(&options.auth).map_err(misconfigured)?,
            region: options.region_name,
            interface: interface(endpoint_type).map_err(misconfigured)?,
            tls: Tls {
                authorities: (options.cacert.as_ref().map(read).transpose()?).filter(|_| verifies),
                identity,
                skip_verification: !verifies,
            },
        })
    }
}

type Checked<T> = Result<T, &'static str>;

fn tokens_url(auth_url: Option<&str>) -> Checked<String> {
    let url = http_url(auth_url.ok_or("no auth URL is set")?)
        .ok_or("the auth URL is not an http or https URL")?;
    if url.query().is_some() || url.fragment().is_some() {
        return Err("the auth URL must have no ? or # in it");
    }
    let base = url.as_str().trim_end_matches('/');
    if base.ends_with("/v2.0") {
        return Err("the auth URL is for Keystone v2, and only v3 is supported");
    }
    let base = base.strip_suffix("/v3").unwrap_or(base);
    Ok(format!("{base}/v3/auth/tokens"))
}

fn interface(name: Option<String>) -> Checked<&'static str> {
    let name = name.as_deref().unwrap_or("public");
    let name = name.strip_suffix("URL").unwrap_or(name);
    (["public", "internal", "admin"].into_iter())
        .find(|it| *it == name)
        .ok_or("the endpoint type must be public, internal or admin")
}

fn login(auth: &Auth) -> Checked<Value> {
    // Such a credential carries its own scope, and Keystone refuses another.
    if let Some(secret) = &auth.application_credential_secret {
        let id = &auth.application_credential_id;
        let credential = match (id, &auth.application_credential_name) {
            (Some(id), _) => json!({"id": id, "secret": secret}),
            (_, Some(name)) => json!({"name": name, "secret": secret, "user": user(auth)?}),
            _ => return Err("the application credential has no ID or name"),
        };
        let identity =
            json!({"methods": ["application_credential"], "application_credential": credential});
        return Ok(json!({"auth": {"identity": identity}}));
    }
    let as_trustee = |setting: &Option<String>| auth.trust_id.as_ref().and(setting.clone());
    let password = (as_trustee(&auth.trustee_password).or_else(|| auth.password.clone()))
        .ok_or("no password or application credential secret is set")?;
    let mut user = match as_trustee(&auth.trustee_id) {
        Some(id) => json!({"id": id}),
        None => user(auth)?,
    };
    user["password"] = password.into();
    let identity = json!({"methods": ["password"], "password": {"user": user}});
    let mut login = json!({"auth": {"identity": identity}});
    // With no scope, Keystone takes the user's default project.
    if let Some(scope) = scope(auth)? {
        login["auth"]["scope"] = scope;
    }
    Ok(login)
}

fn user(auth: &Auth) -> Checked<Value> {
    if let Some(id) = &auth.user_id {
        return Ok(json!({"id": id}));
    }
    let name = auth.username.as_ref().ok_or("no user name or ID is set")?;
    let domain = domain(auth, &auth.user_domain_id, &auth.user_domain_name)
        .ok_or("a user name needs a domain")?;
    Ok(json!({"name": name, "domain": domain}))
}

fn scope(auth: &Auth) -> Checked<Option<Value>> {
    let scope = match (&auth.trust_id, &auth.project_id, &auth.project_name) {
        (Some(id), ..) => json!({"OS-TRUST:trust": {"id": id}}),
        (_, Some(id), _) => json!({"project": {"id": id}}),
        (.., Some(name)) => {
            let domain = domain(auth, &auth.project_domain_id, &auth.project_domain_name)
                .ok_or("a project name needs a domain")?;
            json!({"project": {"name": name, "domain": domain}})
        }
        _ => return Ok(None),
    };
    Ok(Some(scope))
}

/// The user's or the project's own domain, or else the one that is set for both.
fn domain(auth: &Auth, id: &Option<String>, name: &Option<String>) -> Option<Value> {
    [
        ("id", id),
        ("name", name),
        ("id", &auth.domain_id),
        ("name", &auth.domain_name),
        ("id", &auth.default_domain),
    ]
    .into_iter()
    .find_map(|(key, value)| Some(json!({key: value.as_ref()?})))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_auth_url_that_would_swallow_the_path_is_refused() {
        for url in ["https://a.example/v3?b", "https://a.example/#/v3"] {
            let refusal = Err("the auth URL must have no ? or # in it");
            assert_eq!(tokens_url(Some(url)), refusal);
        }
    }
}
