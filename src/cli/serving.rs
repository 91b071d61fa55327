//! What the controller and the node sidecar share: their logs, their HTTP endpoint, and how they stop.

use std::sync::Arc;

use prometheus_client::registry::Registry;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use super::Failure;
use crate::proxy::{Address, Listener, Upstream};
use crate::telemetry::{self, LogFormat, LogLevel};

#[derive(clap::Args)]
pub struct ServingFlags {
    /// Serve /metrics, /healthz and /readyz here; ":PORT" means every IPv4 address
    #[arg(long, value_name = "HOST:PORT", value_parser = http_endpoint)]
    http_endpoint: Option<(String, u16)>,

    /// The least severe lines to log
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log_level: LogLevel,

    /// How to write each line
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
}

impl ServingFlags {
    /// Starts the log. The future ends when we are asked to stop.
    pub fn start(&self) -> Result<impl Future<Output = ()> + use<>, Failure> {
        telemetry::init_logs(self.log_level, self.log_format);
        stop_signal()
    }

    pub async fn serve_http<R, F>(&self, registry: Registry, ready: R) -> Result<(), Failure>
    where
        R: Fn() -> F + Send + Sync + 'static,
        F: Future<Output = Result<(), String>> + Send + 'static,
    {
        let Some((host, port)) = &self.http_endpoint else {
            return Ok(());
        };
        let failed =
            |error| Failure::Failed(format!("cannot serve HTTP on {host}:{port}: {error}"));
        let listener = TcpListener::bind((host.as_str(), *port))
            .await
            .map_err(failed)?;
        let address = listener.local_addr().map_err(failed)?;
        tracing::info!(%address, "serving health and metrics");
        tokio::spawn(telemetry::serve(listener, registry, ready));
        Ok(())
    }

    /// Binds our socket and starts the HTTP endpoint, whose `/readyz` asks the driver.
    pub async fn open_sidecar(
        &self,
        (listen, driver): (&Address, &Address),
        registry: Registry,
    ) -> Result<(Listener, Arc<Upstream>), Failure> {
        let listener = Listener::bind(listen.clone()).await;
        let listener = listener.map_err(|error| Failure::Failed(error.to_string()))?;
        let upstream = Arc::new(Upstream::new(driver.clone()));
        let probed = Arc::clone(&upstream);
        let ready = move || {
            let driver = Arc::clone(&probed);
            async move { crate::driver::readiness(&driver).await }
        };
        self.serve_http(registry, ready).await?;
        Ok((listener, upstream))
    }
}

pub fn require_two_sockets(listen: &Address, driver: &Address) -> Result<(), Failure> {
    match listen.is_same_socket(driver) {
        true => Err(Failure::Usage(
            "--listen and --driver name the same socket".to_owned(),
        )),
        false => Ok(()),
    }
}

pub fn http_endpoint(text: &str) -> Result<(String, u16), String> {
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
    if host.is_empty() {
        return Err("there is no address between the brackets".to_owned());
    }
    Ok((host.to_owned(), port))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn empty_brackets_are_no_host() {
        assert_eq!(http_endpoint("[::]:80"), Ok(("::".to_owned(), 80)));
        let refusal = Err("there is no address between the brackets".to_owned());
        assert_eq!(http_endpoint("[]:80"), refusal);
    }
}
