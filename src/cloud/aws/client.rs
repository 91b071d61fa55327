//! Builds the EC2 client from the environment, as the SDK and the EBS driver each read it.

use aws_config::profile::ProfileFileCredentialsProvider;
use aws_config::provider_config::ProviderConfig;
use aws_config::retry::RetryConfig;
use aws_config::timeout::TimeoutConfig;
use aws_config::{BehaviorVersion, Region};
use aws_sdk_ec2::Client;
use aws_sdk_ec2::config::SharedHttpClient;
use aws_smithy_http_client::proxy::ProxyConfig;
use aws_smithy_http_client::tls::{Provider, rustls_provider::CryptoMode};
use aws_smithy_http_client::{Builder, Connector};

use super::whole_answer::WholeAnswer;
use crate::cloud::{CONNECT_TIMEOUT, REQUEST_TIMEOUT, variable};
use crate::safety::printable;

/// `None` if no region is given, and the SDK finds none either.
pub async fn load(region: Option<String>, profile: Option<&str>) -> Option<Client> {
    let mut loader = aws_config::defaults(BehaviorVersion::latest()).http_client(http_client());
    if let Some(profile) = profile {
        loader = loader.profile_name(profile);
    }
    if let Some(region) = region {
        loader = loader.region(Region::new(region));
    }
    let shared = loader.load().await;
    let region = shared.region()?;
    let timeouts = TimeoutConfig::builder()
        .connect_timeout(CONNECT_TIMEOUT)
        .operation_timeout(REQUEST_TIMEOUT);
    // A retried detach would outlive its evidence. Reads are retried by the gateway.
    let mut config = aws_sdk_ec2::config::Builder::from(&shared)
        .interceptor(WholeAnswer)
        .retry_config(RetryConfig::disabled())
        .timeout_config(timeouts.build());
    // The SDK's own chain would prefer keys in the environment, which may be another account's.
    if let Some(profile) = profile {
        let settings = ProviderConfig::without_region()
            .with_region(Some(region.clone()))
            .with_behavior_version(Some(BehaviorVersion::latest()))
            .with_http_client(http_client());
        let keys = ProfileFileCredentialsProvider::builder().configure(&settings);
        config = config.credentials_provider(keys.profile_name(profile).build());
    }
    if let Some(endpoint) = driver_endpoint() {
        config = config.endpoint_url(endpoint);
    }
    Some(Client::from_conf(config.build()))
}

/// The SDK would take a profile that it does not find for an empty one.
pub async fn check_profile(name: &str) -> Result<(), String> {
    let (fs, env, files) = Default::default();
    // The parser's own message can quote the file.
    let profiles = aws_config::profile::load(&fs, &env, &files, None).await;
    let profiles = profiles.map_err(|_| "the AWS config or credentials file cannot be parsed")?;
    let missing = || {
        format!(
            "there is no AWS profile {} in the config or credentials file",
            printable(name)
        )
    };
    profiles.get_profile(name).map(drop).ok_or_else(missing)
}

/// The EBS driver's own variable, unless the SDK's one for EC2 is set. It may lack a scheme.
fn driver_endpoint() -> Option<String> {
    if variable("AWS_ENDPOINT_URL_EC2").is_some() {
        return None;
    }
    let endpoint = variable("AWS_EC2_ENDPOINT")?;
    Some(if endpoint.contains("://") {
        endpoint
    } else {
        format!("https://{endpoint}")
    })
}

/// The SDK's default client, but on ring, so that the binary holds one TLS stack.
pub(super) fn http_client() -> SharedHttpClient {
    Builder::new().build_with_connector_fn(|settings, components| {
        let mut connector = Connector::builder()
            .tls_provider(Provider::Rustls(CryptoMode::Ring))
            .proxy_config(ProxyConfig::from_env());
        connector.set_connector_settings(settings.cloned());
        connector.set_sleep_impl(components.and_then(|it| it.sleep_impl()));
        connector.build()
    })
}
