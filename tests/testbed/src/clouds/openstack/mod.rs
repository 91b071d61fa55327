//! Keystone, Nova and Cinder.
//!
//! The application credential is held to the access rules in `deploy/`, and it is the one that the
//! binary gets by default, so every test shows that those rules are enough.

mod cinder;
mod keystone;
mod nova;
mod pki;
mod rules;
mod standing;
mod wire;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use bytes::Bytes;
use http::{Request, Response, StatusCode, header::HOST};
use tokio_rustls::TlsAcceptor;

use super::Front;
use crate::{
    ec2::{Caller, Ec2, InstanceId, VolumeId},
    sidecar::Program,
};
pub use keystone::account;
pub use nova::Obstacle;
pub use pki::Authority;
pub use standing::Shelving;
use wire::{Answer, Asked, uuid};

/// The one region that holds anything. The catalog lists [`EMPTY_REGION`] before it.
pub const REGION: &str = "RegionOne";
pub const EMPTY_REGION: &str = "RegionTwo";

/// A request, and the status of its answer.
#[derive(Clone, Debug)]
pub struct Exchange {
    /// The method, and the path with its query.
    pub request: String,
    pub status: u16,
}

struct State {
    password: String,
    token_life: Duration,
    tokens: Vec<keystone::Token>,
    rules: Vec<rules::Rule>,
    untyped: BTreeSet<&'static str>,
    obstacles: BTreeMap<InstanceId, Obstacle>,
    standings: BTreeMap<InstanceId, standing::Standing>,
    about_to_be_offloaded: BTreeSet<InstanceId>,
    hides_volumes: bool,
    shows_host_status: bool,
    is_down: bool,
    exchanges: Vec<Exchange>,
}

#[derive(Clone)]
pub struct OpenStack {
    model: Ec2,
    state: Arc<Mutex<State>>,
    url: String,
}

impl OpenStack {
    /// The same cloud at another address, with a certificate from `authority`.
    pub async fn over_tls(&self, authority: &Authority) -> Self {
        self.listen(Some(authority.acceptor(false))).await
    }

    /// As [`Self::over_tls`], for clients that have a certificate from `authority` too.
    pub async fn over_mutual_tls(&self, authority: &Authority) -> Self {
        self.listen(Some(authority.acceptor(true))).await
    }

    async fn listen(&self, tls: Option<TlsAcceptor>) -> Self {
        let scheme = if tls.is_some() { "https" } else { "http" };
        let this = self.clone();
        let handler = move |request| this.clone().answer(scheme, request);
        Self {
            url: crate::http::serve_with(tls, handler).await,
            ..self.clone()
        }
    }

    pub fn auth_url(&self) -> String {
        format!("{}/identity/v3", self.url)
    }

    /// The lines of a `[Global]` section that say where the cloud is.
    pub fn address(&self) -> String {
        format!("auth-url = {}\nregion = {REGION}\n", self.auth_url())
    }

    /// The lines of a whole `[Global]` section, with the application credential.
    pub fn settings(&self) -> String {
        format!(
            "{}application-credential-id = {}\napplication-credential-secret = {}\n",
            self.address(),
            account::CREDENTIAL_ID,
            account::CREDENTIAL_SECRET
        )
    }

    /// Takes the rules for fencing from the application credential.
    pub fn forbid_fencing(&self) {
        self.lock().rules = rules::shipped(&[rules::BASE]);
    }

    /// As in Keystone, this revokes the user's tokens.
    pub fn set_password(&self, password: &str) {
        self.lock().password = password.to_owned();
        self.expire_tokens();
    }

    pub fn set_token_life(&self, life: Duration) {
        self.lock().token_life = life;
    }

    pub fn expire_tokens(&self) {
        (self.lock().tokens.iter_mut()).for_each(keystone::Token::expire);
    }

    /// Has Nova refuse changes to the server, or allow them again.
    pub fn obstruct(&self, server: InstanceId, obstacle: Option<Obstacle>) {
        let obstacles = &mut self.lock().obstacles;
        obstacles.remove(&server);
        obstacles.extend(obstacle.map(|it| (server, it)));
    }

    /// While it is down, a load balancer answers for every service.
    pub fn set_down(&self, is_down: bool) {
        self.lock().is_down = is_down;
    }

    /// The exchanges so far whose request has `text` in it.
    pub fn exchanges(&self, text: &str) -> Vec<Exchange> {
        let mut exchanges = self.lock().exchanges.clone();
        exchanges.retain(|it| it.request.contains(text));
        exchanges
    }

    pub fn statuses(&self, text: &str) -> Vec<u16> {
        self.exchanges(text).iter().map(|it| it.status).collect()
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn answer(self, scheme: &str, request: Request<Bytes>) -> Response<String> {
        let host = request.headers()[HOST].to_str().expect("a host");
        let base = format!("{scheme}://{host}");
        let response = (self.route(&base, &request).await).unwrap_or_else(|refusal| *refusal);
        self.lock().exchanges.push(Exchange {
            request: format!("{} {}", request.method(), request.uri()),
            status: response.status().as_u16(),
        });
        response
    }

    /// Nova and Cinder are at `/REGION/INTERFACE/SERVICE`.
    async fn route(&self, base: &str, request: &Request<Bytes>) -> Answer {
        if self.lock().is_down {
            return Err(wire::page(StatusCode::SERVICE_UNAVAILABLE));
        }
        let path: Vec<_> = request.uri().path().split_terminator('/').collect();
        let (region, interface, service, rest) = match path[1..] {
            ["identity", ref rest @ ..] => return keystone::answer(self, base, request, rest),
            [region, interface, service, ref rest @ ..] => (region, interface, service, rest),
            _ => return Err(wire::page(StatusCode::NOT_FOUND)),
        };
        let root = format!("{base}/{region}/{interface}/{service}");
        let admit = |service, newest| {
            let login = keystone::admit(self, service, request)?;
            let mut caller = Caller::sidecar();
            if region != REGION {
                caller.region = region.to_owned();
            }
            Asked::new(&self.model, caller, login, base, request, newest)
        };
        match (service, rest) {
            ("compute", [] | ["v2.1"]) => Ok(nova::API.discovery(&root, rest.is_empty())),
            ("volume", [] | ["v3"]) => Ok(cinder::API.discovery(&root, rest.is_empty())),
            ("compute", ["v2.1", rest @ ..]) => {
                nova::answer(self, &admit("compute", &nova::API)?, rest).await
            }
            ("volume", ["v3", account::PROJECT_ID, rest @ ..]) => {
                cinder::answer(&admit("volumev3", &cinder::API)?, rest).await
            }
            _ => Err(wire::page(StatusCode::NOT_FOUND)),
        }
    }
}

impl Front for OpenStack {
    async fn start(model: &Ec2) -> Self {
        let state = State {
            password: account::PASSWORD.to_owned(),
            token_life: Duration::from_secs(3600),
            tokens: Vec::new(),
            rules: rules::shipped(&[rules::BASE, rules::FENCING]),
            untyped: BTreeSet::new(),
            obstacles: BTreeMap::new(),
            standings: BTreeMap::new(),
            about_to_be_offloaded: BTreeSet::new(),
            hides_volumes: false,
            shows_host_status: false,
            is_down: false,
            exchanges: Vec::new(),
        };
        let unbound = Self {
            model: model.clone(),
            state: Arc::new(Mutex::new(state)),
            url: String::new(),
        };
        unbound.listen(None).await
    }

    fn cloud(&self) -> &'static str {
        "openstack"
    }

    fn driver_name(&self) -> &'static str {
        "cinder.csi.openstack.org"
    }

    fn configure(&self, program: Program) -> Program {
        program
            .env("OS_AUTH_URL", self.auth_url())
            .env("OS_REGION_NAME", REGION)
            .env("OS_APPLICATION_CREDENTIAL_ID", account::CREDENTIAL_ID)
            .env(
                "OS_APPLICATION_CREDENTIAL_SECRET",
                account::CREDENTIAL_SECRET,
            )
    }

    fn secrets(&self) -> Vec<String> {
        let state = self.lock();
        let tokens = state.tokens.iter().map(|it| it.secret.clone());
        let given = [account::CREDENTIAL_SECRET.into(), state.password.clone()];
        tokens.chain(given).collect()
    }

    fn handle(&self, volume: VolumeId) -> String {
        uuid(volume)
    }

    fn node_id(&self, instance: InstanceId) -> String {
        uuid(instance)
    }

    fn provider_id(&self, instance: InstanceId) -> Option<String> {
        Some(format!("openstack:///{}", uuid(instance)))
    }

    fn volume(&self, handle: &str) -> Option<VolumeId> {
        wire::id(handle)
    }

    fn instance(&self, node_id: &str) -> Option<InstanceId> {
        wire::id(node_id)
    }
}
