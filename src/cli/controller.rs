//! `csi-unstick controller`: wires the sidecar together and runs it.

use std::sync::{Arc, OnceLock};

use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use super::Failure;
use super::flags::{CloudChoice, PolicyFlags};
use crate::cloud::Provider;
use crate::host::Host;
use crate::proxy::{self, Address, Listener, Upstream};
use crate::recover::{Recovery, Sidecar, driver_ready};
use crate::safety::printable;
use crate::telemetry::{self, LogFormat, LogLevel, Metrics};

#[derive(clap::Args)]
pub struct Args {
    /// Our socket, for csi-attacher's --csi-address: a path, unix:/path or unix:///path
    #[arg(long, env = "CSI_UNSTICK_LISTEN", value_name = "ADDR")]
    listen: Address,

    /// The driver's socket
    #[arg(long, env = "CSI_UNSTICK_DRIVER", value_name = "ADDR")]
    driver: Address,

    /// The cloud that the driver's volumes are in
    #[arg(long, env = "CSI_UNSTICK_CLOUD", default_value = "auto")]
    cloud: CloudChoice,

    #[command(flatten)]
    policy: PolicyFlags,

    /// Serve /metrics, /healthz and /readyz here; ":PORT" means every IPv4 address
    #[arg(long, env = "CSI_UNSTICK_HTTP_ENDPOINT", value_name = "HOST:PORT", value_parser = http_endpoint)]
    http_endpoint: Option<(String, u16)>,

    #[arg(
        long,
        env = "CSI_UNSTICK_LOG_LEVEL",
        value_name = "LEVEL",
        default_value = "info"
    )]
    log_level: LogLevel,

    #[arg(
        long,
        env = "CSI_UNSTICK_LOG_FORMAT",
        value_name = "FORMAT",
        default_value = "text"
    )]
    log_format: LogFormat,
}

fn http_endpoint(text: &str) -> Result<(String, u16), String> {
    let parts = text
        .rsplit_once(':')
        .filter(|(host, _)| !host.contains('/'));
    let (host, port) = parts.ok_or("expected HOST:PORT, such as 127.0.0.1:9810 or :9810")?;
    let port = port
        .parse()
        .map_err(|_| "the port must be a number up to 65535")?;
    let host = if host.is_empty() {
        "0.0.0.0"
    } else {
        host.trim_matches(['[', ']'])
    };
    Ok((host.to_owned(), port))
}

pub async fn run(args: Args) -> Result<(), Failure> {
    if args.listen.is_same_socket(&args.driver) {
        return Err(Failure::Usage(
            "--listen and --driver name the same socket".to_owned(),
        ));
    }
    telemetry::init_logs(args.log_level, args.log_format);
    let stop = stop_signal()?;
    let listener = Listener::bind(args.listen.clone()).await;
    let listener = listener.map_err(|error| Failure::Failed(error.to_string()))?;
    let host = Host::system();
    let metrics = Arc::new(Metrics::default());
    let driver = Arc::new(Upstream::new(args.driver.clone()));
    if let Some(address) = &args.http_endpoint {
        serve_http(address, &metrics, Arc::clone(&driver)).await?;
    }

    let (choice, policy) = (args.cloud, args.policy.policy());
    let (own_host, own_metrics) = (host.clone(), Arc::clone(&metrics));
    let discover = move |name: &str| {
        let Some(provider) = choice.provider(|| Provider::of_driver(name)) else {
            tracing::warn!(
                driver = printable(name),
                "no cloud is known for this driver, so calls are only forwarded; see --cloud"
            );
            return None;
        };
        tracing::info!(cloud = provider.name(), "ready to free volumes");
        let cloud = provider.open(&own_host, None);
        Some(Recovery::new(
            own_host.clone(),
            cloud,
            policy.clone(),
            Arc::clone(&own_metrics),
        ))
    };
    let recovery = if choice == CloudChoice::Auto {
        OnceLock::new()
    } else {
        discover("").into()
    };
    let sidecar = Arc::new(Sidecar {
        driver,
        metrics,
        recovery,
        discover: Box::new(discover),
    });

    tracing::info!(
        version = env!("CARGO_PKG_VERSION"),
        listen = %args.listen,
        driver = %args.driver,
        dry_run = args.policy.dry_run,
        "started",
    );
    let service = tower::service_fn(move |request| Arc::clone(&sidecar).handle(request));
    proxy::serve(listener, service, stop).await;
    host.stop();
    Ok(())
}

async fn serve_http(
    (host, port): &(String, u16),
    metrics: &Metrics,
    driver: Arc<Upstream>,
) -> Result<(), Failure> {
    let failed = |error| Failure::Failed(format!("cannot serve HTTP on {host}:{port}: {error}"));
    let listener = TcpListener::bind((host.as_str(), *port))
        .await
        .map_err(failed)?;
    let address = listener.local_addr().map_err(failed)?;
    tracing::info!(%address, "serving health and metrics");
    let ready = move || {
        let driver = Arc::clone(&driver);
        async move {
            driver_ready(&driver)
                .await
                .then_some(())
                .ok_or_else(|| "the driver is not ready".to_owned())
        }
    };
    tokio::spawn(telemetry::serve(listener, metrics.registry(), ready));
    Ok(())
}

/// Listens from now on, so that a signal during start-up is not lost.
fn stop_signal() -> Result<impl Future<Output = ()>, Failure> {
    let listen = |kind| {
        signal(kind).map_err(|error| Failure::Failed(format!("cannot handle signals: {error}")))
    };
    let (mut terminate, mut interrupt) = (
        listen(SignalKind::terminate())?,
        listen(SignalKind::interrupt())?,
    );
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
