//! Loopback stand-ins for the services that hand AWS credentials to a pod.

use std::{future::ready, time::Duration};

use http::{StatusCode, header::AUTHORIZATION};
use jiff::Timestamp;

use crate::http::{response, serve};

/// The access key that both services hand out.
pub const TEMPORARY_KEY: &str = "ASIATEMPORARY";

/// Serves the EKS Pod Identity agent's protocol to whoever presents `token`. Returns the URL.
pub async fn pod_identity_agent(token: &'static str) -> String {
    serve(move |request| {
        if request
            .headers()
            .get(AUTHORIZATION)
            .is_none_or(|given| given != token)
        {
            return ready(forbidden());
        }
        let body = serde_json::json!({
            "AccessKeyId": TEMPORARY_KEY,
            "SecretAccessKey": "temporary-secret",
            "Token": "temporary-session",
            "Expiration": in_an_hour(),
        });
        ready(response(
            StatusCode::OK,
            "application/json",
            body.to_string(),
        ))
    })
    .await
}

/// Serves STS's `AssumeRoleWithWebIdentity` to whoever presents `token`. Returns the URL.
pub async fn sts(token: &'static str) -> String {
    serve(move |request| {
        let mut form = form_urlencoded::parse(request.body());
        if !form.any(|(name, value)| name == "WebIdentityToken" && value == token) {
            return ready(forbidden());
        }
        let body = format!(
            r#"<AssumeRoleWithWebIdentityResponse xmlns="https://sts.amazonaws.com/doc/2011-06-15/">
  <AssumeRoleWithWebIdentityResult>
    <Credentials>
      <AccessKeyId>{TEMPORARY_KEY}</AccessKeyId>
      <SecretAccessKey>temporary-secret</SecretAccessKey>
      <SessionToken>temporary-session</SessionToken>
      <Expiration>{}</Expiration>
    </Credentials>
  </AssumeRoleWithWebIdentityResult>
</AssumeRoleWithWebIdentityResponse>"#,
            in_an_hour()
        );
        ready(response(StatusCode::OK, "text/xml", body))
    })
    .await
}

fn forbidden() -> http::Response<String> {
    response(
        StatusCode::FORBIDDEN,
        "text/plain",
        "wrong token".to_owned(),
    )
}

fn in_an_hour() -> String {
    format!("{:.0}", Timestamp::now() + Duration::from_secs(3600))
}
