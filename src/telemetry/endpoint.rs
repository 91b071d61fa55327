//! `/metrics`, `/healthz` and `/readyz`.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use http::header::CONTENT_TYPE;
use http::{HeaderValue, Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use prometheus_client::encoding::text::encode;
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;

const TEXT: &str = "text/plain; charset=utf-8";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// `ready` says why we are not ready, if we are not. `/healthz` never asks it: we may have to be
/// alive before the driver is allowed to start.
pub async fn serve<R, F>(listener: TcpListener, registry: Registry, ready: R)
where
    R: Fn() -> F + Send + Sync + 'static,
    F: Future<Output = Result<(), String>> + Send,
{
    let shared = Arc::new((registry, ready));
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let shared = Arc::clone(&shared);
        let service = service_fn(move |request: Request<Incoming>| {
            let shared = Arc::clone(&shared);
            async move {
                let (registry, ready) = &*shared;
                Ok::<_, Infallible>(match request.uri().path() {
                    "/healthz" => plain(StatusCode::OK, "ok"),
                    "/readyz" => match ready().await {
                        Ok(()) => plain(StatusCode::OK, "ok"),
                        Err(why) => plain(StatusCode::SERVICE_UNAVAILABLE, &why),
                    },
                    "/metrics" => metrics(registry),
                    _ => plain(StatusCode::NOT_FOUND, "try /metrics, /healthz or /readyz"),
                })
            }
        });
        let mut http = http1::Builder::new();
        // With a timer, hyper hangs up on clients that never finish their request.
        http.timer(TokioTimer::new());
        tokio::spawn(http.serve_connection(TokioIo::new(stream), service));
    }
}

fn metrics(registry: &Registry) -> Response<String> {
    let mut text = String::new();
    match encode(&mut text, registry) {
        Ok(()) => response(StatusCode::OK, OPEN_METRICS, text),
        Err(error) => plain(StatusCode::INTERNAL_SERVER_ERROR, &error.to_string()),
    }
}

fn plain(status: StatusCode, line: &str) -> Response<String> {
    response(status, TEXT, format!("{line}\n"))
}

fn response(status: StatusCode, content_type: &'static str, body: String) -> Response<String> {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
