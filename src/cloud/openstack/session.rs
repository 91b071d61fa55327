//! Requests to one cloud, with a token that is kept fresh.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::{Method, StatusCode};
use serde_json::Value;
use tokio::sync::Mutex;

use super::config::Profile;
use super::keystone::{self, Service, Token};
use crate::cloud::Result;
use crate::cloud::rest::{Reply, Rest};
use crate::runtime::{Runtime, instant};
use crate::safety::{CloudFault, FaultKind, Now};

/// Keystone can lock an account after a few bad passwords, and the driver's is often the same one.
const AFTER_REFUSAL: Duration = Duration::from_secs(30);
const LONGEST_PAUSE: Duration = Duration::from_secs(15 * 60);
/// Long enough that the requests which queued behind a failed login share its fate.
const AFTER_OUTAGE: Duration = Duration::from_millis(150);
/// A call that no access rule allows gets a 401 with any token, and must not cause a login each
/// time.
const BETWEEN_REPLACEMENTS: Duration = Duration::from_secs(10);

pub struct Call {
    pub service: Service,
    pub method: Method,
    pub path: String,
    /// Its name in the service's policy file.
    pub action: &'static str,
    pub microversion: &'static str,
    pub body: Option<Value>,
    /// For a change, when its permit runs out.
    pub expires: Option<Now>,
}

impl Call {
    /// A GET, unless [`Call::change`] makes it something else.
    pub fn new(service: Service, action: &'static str, path: String) -> Self {
        Self {
            service,
            method: Method::GET,
            path,
            action,
            microversion: service.microversion(),
            body: None,
            expires: None,
        }
    }

    pub fn change(self, method: Method, expires: Now) -> Self {
        Self {
            method,
            expires: Some(expires),
            ..self
        }
    }
}

pub struct Session {
    pub name: Arc<str>,
    pub profile: Profile,
    rest: Rest,
    login: Mutex<LoginState>,
}

#[derive(Default)]
struct LoginState {
    /// With the time at which to renew it.
    token: Option<(Arc<Token>, Instant)>,
    /// The last failed login, with the time before which we try no other.
    failure: Option<(CloudFault, Instant)>,
    refusals: u32,
    replaced_at: Option<Instant>,
}

impl Session {
    pub fn new(runtime: &Runtime, name: &str, profile: Profile) -> Result<Self> {
        Ok(Self {
            name: name.into(),
            rest: Rest::new(runtime, &profile.tls)?,
            profile,
            login: Mutex::default(),
        })
    }

    /// A 401 comes before the service has seen the request, so even a change may be sent again.
    pub async fn send(&self, call: &Call) -> Result<Reply> {
        let token = self.token_for(call).await?;
        let mut reply = self.send_with(&token, call).await?;
        if reply.status == StatusCode::UNAUTHORIZED && self.discard(&token).await {
            reply = self.send_with(&*self.token_for(call).await?, call).await?;
        }
        if reply.status == StatusCode::UNAUTHORIZED {
            let detail = "HTTP 401 for a new token; check the credential's access rules, and that \
                          Nova, Cinder and Neutron set service_type";
            return Err(CloudFault::new(call.action, FaultKind::Denied, detail));
        }
        Ok(reply)
    }

    async fn send_with(&self, token: &Token, call: &Call) -> Result<Reply> {
        let url = token.url(call.service, &call.path);
        let mut request = (self.rest.request(call.method.clone(), url))
            .header("x-auth-token", &token.secret)
            .header("openstack-api-version", call.microversion)
            .header("accept", "application/json");
        if let Some(body) = &call.body {
            request = request.json(body);
        }
        self.rest.send(call.action, request, call.expires).await
    }

    async fn token_for(&self, call: &Call) -> Result<Arc<Token>> {
        self.token().await.map_err(|fault| match call.expires {
            Some(_) => fault.before(call.action),
            None => fault,
        })
    }

    async fn token(&self) -> Result<Arc<Token>> {
        let mut login = self.login.lock().await;
        let now = instant();
        let held = login.token.clone();
        if let Some((token, _)) = held.as_ref().filter(|(_, renew_at)| now < *renew_at) {
            return Ok(Arc::clone(token));
        }
        let renewed = match &login.failure {
            Some((fault, until)) if now < *until => Err(fault.clone()),
            _ => login.record(keystone::log_in(&self.rest, &self.profile).await),
        };
        // If the renewal fails, the old token may still have a quarter of its life left.
        renewed.or_else(|fault| held.map(|(token, _)| token).ok_or(fault))
    }

    /// Drops a token that got a 401, and returns whether another is worth a try.
    async fn discard(&self, refused: &Arc<Token>) -> bool {
        let mut login = self.login.lock().await;
        let is_current = (login.token.as_ref()).is_some_and(|(it, _)| Arc::ptr_eq(it, refused));
        if is_current {
            let now = instant();
            if (login.replaced_at).is_some_and(|at| now < at + BETWEEN_REPLACEMENTS) {
                return false;
            }
            (login.token, login.replaced_at) = (None, Some(now));
            login.failure.take_if(|(it, _)| !is_refusal(it));
        }
        true
    }
}

impl LoginState {
    fn record(&mut self, outcome: Result<Token>) -> Result<Arc<Token>> {
        let outcome = outcome.map(Arc::new);
        match &outcome {
            Ok(token) => {
                self.token = Some((Arc::clone(token), instant() + token.life * 3 / 4));
                (self.failure, self.refusals) = (None, 0);
            }
            Err(fault) => {
                let pause = if is_refusal(fault) {
                    self.refusals += 1;
                    let doubling = 2_u32.saturating_pow(self.refusals - 1);
                    AFTER_REFUSAL.saturating_mul(doubling).min(LONGEST_PAUSE)
                } else if self.token.is_some() {
                    // Calls wait while we log in, although the token that we hold may serve them.
                    AFTER_REFUSAL
                } else {
                    AFTER_OUTAGE
                };
                self.failure = Some((fault.clone(), instant() + pause));
            }
        }
        outcome
    }
}

/// Whether Keystone may have counted it against the account.
fn is_refusal(fault: &CloudFault) -> bool {
    !matches!(fault.kind, FaultKind::Unanswered | FaultKind::Throttled)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_a_refused_login_is_followed_by_a_long_pause() {
        for (kind, pause) in [
            (FaultKind::Denied, AFTER_REFUSAL),
            (FaultKind::Throttled, AFTER_OUTAGE),
            (FaultKind::Unanswered, AFTER_OUTAGE),
        ] {
            let mut login = LoginState::default();
            assert!(
                login
                    .record(Err(CloudFault::new("login", kind, "")))
                    .is_err()
            );
            assert_eq!(login.failure.unwrap().1 - instant(), pause, "{kind}");
        }
    }
}
