//! Makes a client from a kubeconfig, so that a fault in the file shows now and not at each request.

use http::Request;
use http::header::AUTHORIZATION;
use kube::client::{AuthError, Body, ClientBuilder};
use kube::config::{AuthInfo, KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use secrecy::ExposeSecret;
use tower::util::MapRequestLayer;

use super::AccessError;
use super::token::{self, TokenFile};

pub async fn from_file(mut file: Kubeconfig, context: Option<&str>) -> Result<Client, AccessError> {
    tidy(&mut file);
    let options = KubeConfigOptions {
        context: context.map(str::to_owned),
        ..KubeConfigOptions::default()
    };
    let mut config = Config::from_custom_kubeconfig(file, &options).await?;
    // Given a server with no scheme, kubectl would guess plain HTTP and leave the credentials out.
    if !matches!(config.cluster_url.scheme_str(), Some("https" | "http")) {
        return Err(AccessError::Server);
    }
    let token_file = take_token_file(&mut config.auth_info)?;
    build(config, token_file)
}

pub fn in_pod() -> Result<Client, AccessError> {
    let config = Config::incluster().map_err(AccessError::ServiceAccount)?;
    build(config, None)
}

fn build(mut config: Config, token_file: Option<TokenFile>) -> Result<Client, AccessError> {
    // kube-rs would otherwise retry a write, perhaps after its permit has expired.
    config.default_retry = false;
    let builder = ClientBuilder::try_from(config).map_err(|error| match error {
        kube::Error::Auth(AuthError::AuthExecStart(cause)) => AccessError::PluginMissing(cause),
        kube::Error::Auth(AuthError::AuthExecRun { out, .. }) => {
            AccessError::PluginFailed(out.status)
        }
        _ => AccessError::Credentials,
    })?;
    let authorize = MapRequestLayer::new(move |mut request: Request<Body>| {
        let header = token_file.as_ref().map(|it| (AUTHORIZATION, it.bearer()));
        request.headers_mut().extend(header);
        request
    });
    Ok(builder.with_layer(&authorize).build())
}

/// Takes out the white space that kubectl ignores and kube-rs does not: the newline at the end of a
/// YAML block, and the line breaks that `base64` adds. An empty value counts as missing.
fn tidy(file: &mut Kubeconfig) {
    let trimmed = |text: &str| Some(text.trim().to_owned()).filter(|it| !it.is_empty());
    let joined = |text: &str| trimmed(&String::from_iter(text.split_whitespace()));
    for it in file.clusters.iter_mut().flat_map(|it| &mut it.cluster) {
        it.server = it.server.as_deref().and_then(trimmed);
        it.certificate_authority_data = it.certificate_authority_data.as_deref().and_then(joined);
    }
    for it in file.auth_infos.iter_mut().flat_map(|it| &mut it.auth_info) {
        it.client_certificate_data = it.client_certificate_data.as_deref().and_then(joined);
        let key = it.client_key_data.as_ref().map(ExposeSecret::expose_secret);
        it.client_key_data = key.and_then(joined).map(Into::into);
        let token = it.token.as_ref().map(ExposeSecret::expose_secret);
        it.token = token.and_then(trimmed).map(Into::into);
        let provider = it.auth_provider.iter_mut();
        for value in provider.flat_map(|it| it.config.values_mut()) {
            *value = value.trim().to_owned();
        }
    }
}

/// Takes the token file away from kube-rs, since we send that token ourselves. Also checks an inline
/// token, which kube-rs sends if there is no file.
fn take_token_file(user: &mut AuthInfo) -> Result<Option<TokenFile>, AccessError> {
    let inline = (user.token.as_ref()).map(|it| token::bearer(it.expose_secret()));
    let inline = inline.transpose().map_err(AccessError::Token)?;
    let Some(path) = user.token_file.take() else {
        return Ok(None);
    };
    // As in kubectl, the file comes before a token and a plugin.
    (user.token, user.exec) = (None, None);
    let file = TokenFile::open(path.clone().into(), inline);
    file.map(Some)
        .map_err(|error| AccessError::TokenFile(path, error))
}
