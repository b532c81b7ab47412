//! Metrics, probes, the status page and the commands' questions.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use axum::{
    Json, Router,
    extract::{ConnectInfo, Path, RawQuery, Request, State},
    http::{HeaderMap, HeaderValue, StatusCode, header, uri::Authority},
    middleware::{self, Next},
    response::{Html, IntoResponse, Response},
    routing::{get, post},
};
use futures::future::BoxFuture;
use serde_json::Value;
use tokio::net::TcpListener;

use super::{Metrics, connections, page};
use crate::model::views::{pending::Pending, report::Report};

/// A question's name and content. The reply is JSON, or else why there is none.
pub type Answering = Box<dyn Fn(String, Value) -> BoxFuture<'static, anyhow::Result<String>> + Send + Sync>;

pub struct Pages {
    pub metrics: Arc<Metrics>,
    /// `None` until the first sync.
    pub report: Box<dyn Fn() -> Option<Report> + Send + Sync>,
    pub pending: Box<dyn Fn() -> BoxFuture<'static, Pending> + Send + Sync>,
    pub answer: Answering,
    /// `None` once the provider is ready.
    pub why_unready: Box<dyn Fn() -> Option<String> + Send + Sync>,
    /// The report to take gauges from before the first sync.
    pub empty: Report,
    pub public_status: bool,
}

impl Pages {
    fn starting(&self) -> (StatusCode, String) {
        let why = (self.why_unready)().unwrap_or_default();
        (StatusCode::SERVICE_UNAVAILABLE, why + "\n")
    }
}

pub async fn serve(listener: TcpListener, pages: Pages) {
    let pages = Arc::new(pages);
    let router = Router::new()
        .route("/", get(status_page))
        .route("/questions/{name}", post(answer))
        .route(
            "/status.json",
            get(async |State(pages): State<Arc<Pages>>| (pages.report)().map(Json).ok_or_else(|| pages.starting())),
        )
        .route_layer(middleware::from_fn_with_state(pages.clone(), guard_status))
        .route("/metrics", get(metrics))
        .route("/healthz", get(async || "ok\n"))
        .route(
            "/readyz",
            get(async |State(pages): State<Arc<Pages>>| {
                (pages.why_unready)().map_or(Ok("ok\n"), |_| Err(pages.starting()))
            }),
        )
        .with_state(pages);
    connections::serve(listener, router).await;
}

/// Pods are named, and listed, only for whoever can port-forward.
async fn status_page(
    State(pages): State<Arc<Pages>>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    RawQuery(query): RawQuery,
    headers: HeaderMap,
) -> Result<Html<String>, (StatusCode, String)> {
    let mut report = (pages.report)().ok_or_else(|| pages.starting())?;
    if is_local(peer.ip(), host_in(&headers)) {
        report.pending = Some((pages.pending)().await);
    }
    Ok(Html(page::render(&report, query.as_deref() == Some("wide"))))
}

/// An answer costs requests and can be about any pod, so `--public-status` does not open these. They take JSON by
/// POST, which no web page of another origin can send.
async fn answer(
    State(pages): State<Arc<Pages>>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    Path(name): Path<String>,
    headers: HeaderMap,
    Json(question): Json<Value>,
) -> Response {
    if !is_local(peer.ip(), host_in(&headers)) {
        return (StatusCode::FORBIDDEN, "only callers on localhost may ask that\n").into_response();
    }
    match (pages.answer)(name, question).await {
        Ok(json) => ([(header::CONTENT_TYPE, "application/json")], json).into_response(),
        Err(error) => (StatusCode::UNPROCESSABLE_ENTITY, format!("{error:#}")).into_response(),
    }
}

fn host_in(headers: &HeaderMap) -> Option<&str> {
    headers.get(header::HOST)?.to_str().ok()
}

async fn metrics(State(pages): State<Arc<Pages>>) -> Response {
    match pages.metrics.render((pages.report)().as_ref().unwrap_or(&pages.empty)) {
        Ok(text) => ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}

/// The status names other people's guests, so it is for whoever can port-forward to the pod.
async fn guard_status(
    State(pages): State<Arc<Pages>>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    request: Request,
    next: Next,
) -> Response {
    if !pages.public_status && !is_local(peer.ip(), host_in(request.headers())) {
        let why = "the status is for callers on localhost; use kubectl port-forward, or start with --public-status\n";
        return (StatusCode::FORBIDDEN, why).into_response();
    }
    let mut response = next.run(request).await;
    let policy = HeaderValue::from_static("default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'");
    response.headers_mut().insert(header::CONTENT_SECURITY_POLICY, policy);
    response
}

/// The Host header counts too: a web page can point a name of its own at loopback.
fn is_local(peer: IpAddr, host: Option<&str>) -> bool {
    let names_loopback = |host: Authority| {
        host.host() == "localhost"
            || host
                .host()
                .trim_matches(['[', ']'])
                .parse()
                .is_ok_and(|address: IpAddr| address.is_loopback())
    };
    peer.to_canonical().is_loopback() && host.is_none_or(|host| host.parse().is_ok_and(names_loopback))
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_loopback_peer_asking_for_a_loopback_name_is_local() {
        let is_local = |peer: &str, host| super::is_local(peer.parse().unwrap(), Some(host));
        assert!(is_local("127.0.0.1", "localhost:8087"));
        assert!(is_local("::ffff:127.0.0.1", "[::1]:8087"));
        assert!(!is_local("192.0.2.7", "localhost:8087"));
        assert!(!is_local("127.0.0.1", "rebound.example:8087"));
    }
}
