//! `csi-unstick controller`: the sidecar, or the cluster loop alone.

mod args;
mod setup;

use std::sync::Arc;

use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use super::Failure;
use crate::proxy::{self, Address, Listener, Upstream};
use crate::recover::{Sidecar, driver_ready};
use crate::telemetry;
pub use args::Args;
use setup::Setup;

pub async fn run(args: Args) -> Result<(), Failure> {
    let sockets = args.listen.clone().zip(args.driver.clone());
    if sockets
        .as_ref()
        .is_some_and(|(listen, driver)| listen.is_same_socket(driver))
    {
        return Err(Failure::Usage(
            "--listen and --driver name the same socket".to_owned(),
        ));
    }
    telemetry::init_logs(args.log_level, args.log_format);
    let stop = stop_signal()?;
    let setup = Setup::new(&args).await?;
    match sockets {
        Some(sockets) => run_sidecar(&args, &setup, sockets, stop).await?,
        None => run_standalone(&args, &setup, stop).await?,
    }
    setup.shut_down().await;
    Ok(())
}

async fn run_sidecar(
    args: &Args,
    setup: &Arc<Setup>,
    (listen, driver): (Address, Address),
    stop: impl Future<Output = ()>,
) -> Result<(), Failure> {
    let listener = Listener::bind(listen.clone())
        .await
        .map_err(|error| Failure::Failed(error.to_string()))?;
    let upstream = Arc::new(Upstream::new(driver.clone()));
    let probed = Arc::clone(&upstream);
    let ready = move || {
        let driver = Arc::clone(&probed);
        async move {
            driver_ready(&driver)
                .await
                .then_some(())
                .ok_or_else(|| "the driver is not ready".to_owned())
        }
    };
    serve_http(args, setup, ready).await?;
    if !setup.has_cluster() {
        tracing::info!("no kubeconfig and no service account, so the cluster features are off");
    }
    let name = args
        .driver_name
        .as_deref()
        .or((!setup.needs_driver_name()).then_some(""));
    let shared = Arc::clone(setup);
    let sidecar = Sidecar::start(
        upstream,
        Arc::clone(&setup.metrics),
        name,
        setup.has_cluster(),
        Box::new(move |it| shared.recovery(it)),
    );
    tracing::info!(version = env!("CARGO_PKG_VERSION"), %listen, %driver, dry_run = args.policy.dry_run, "started");
    let service = tower::service_fn(move |request| Arc::clone(&sidecar).handle(request));
    proxy::serve(listener, service, stop).await;
    Ok(())
}

async fn run_standalone(
    args: &Args,
    setup: &Arc<Setup>,
    stop: impl Future<Output = ()>,
) -> Result<(), Failure> {
    let name = args.driver_name.as_deref().unwrap_or_default();
    if setup.recovery(name).is_none() {
        return Err(Failure::Usage(format!(
            "no cloud is known for the driver {name}; see --cloud"
        )));
    }
    let shared = Arc::clone(setup);
    serve_http(args, setup, move || {
        std::future::ready(shared.cluster_ready())
    })
    .await?;
    tracing::info!(
        version = env!("CARGO_PKG_VERSION"),
        driver_name = name,
        dry_run = args.policy.dry_run,
        "started"
    );
    stop.await;
    Ok(())
}

async fn serve_http<R, F>(args: &Args, setup: &Setup, ready: R) -> Result<(), Failure>
where
    R: Fn() -> F + Send + Sync + 'static,
    F: Future<Output = Result<(), String>> + Send + 'static,
{
    let Some((host, port)) = &args.http_endpoint else {
        return Ok(());
    };
    let failed = |error| Failure::Failed(format!("cannot serve HTTP on {host}:{port}: {error}"));
    let listener = TcpListener::bind((host.as_str(), *port))
        .await
        .map_err(failed)?;
    let address = listener.local_addr().map_err(failed)?;
    tracing::info!(%address, "serving health and metrics");
    tokio::spawn(telemetry::serve(listener, setup.metrics.registry(), ready));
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
