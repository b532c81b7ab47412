//! A running provider, reached over a port-forward or at a URL.

use std::{fmt, sync::Arc, time::Duration};

use anyhow::{Context, anyhow, bail, ensure};
use axum::body::Bytes;
use http::{Request, StatusCode, header};
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use serde::de::DeserializeOwned;
use tokio::time;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    app::questions::{Introduce, Introduction, Question, REVISION},
    capi::{Connection, ProviderPod},
    model::views::report::Report,
    ports::ApiError,
};

/// It is answered from memory.
const INTRODUCTION_TIMEOUT: Duration = Duration::from_secs(10);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(120);

const WAY_ON: &str = "--direct reads Kubernetes and PVE without it";

pub enum Route {
    Url(String),
    Pod(Arc<Connection>, ProviderPod),
}

pub struct Provider {
    pub route: Route,
    pub introduction: Introduction,
}

/// It was started with `--public-status`, and we are not on its localhost.
#[derive(Debug, thiserror::Error)]
#[error("{0} answers that only on its localhost; leave --server out, or use kubectl port-forward")]
pub struct NotLocal(String);

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            // The URL may have a password.
            Self::Url(_) => write!(f, "the provider at --server"),
            Self::Pod(_, pod) => write!(f, "the provider {}", pod.key),
        }
    }
}

impl Route {
    pub async fn meet(self) -> anyhow::Result<Provider> {
        let introduction = self.ask(Introduce {}, INTRODUCTION_TIMEOUT).await?;
        ensure!(introduction.revision >= REVISION, self.older());
        ensure!(
            introduction.cluster.is_well_formed(),
            "{self} names no proper cluster; {WAY_ON}"
        );
        Ok(Provider {
            route: self,
            introduction,
        })
    }

    /// `/status.json`, which may be public.
    pub async fn report(&self) -> anyhow::Result<Report> {
        self.exchange("/status.json", None, INTRODUCTION_TIMEOUT).await
    }

    async fn ask<Q: Question>(&self, question: Q, timeout: Duration) -> anyhow::Result<Q::Answer> {
        let body = serde_json::to_vec(&question)?;
        self.exchange(&format!("/questions/{}", Q::NAME), Some(body), timeout)
            .await
    }

    fn older(&self) -> String {
        format!("{self} is older than this command; upgrade it, or {WAY_ON}")
    }

    async fn exchange<T: DeserializeOwned>(
        &self,
        path: &str,
        body: Option<Vec<u8>>,
        timeout: Duration,
    ) -> anyhow::Result<T> {
        let method = if body.is_some() {
            http::Method::POST
        } else {
            http::Method::GET
        };
        let request = Request::builder()
            .method(method)
            .uri(path)
            .header(header::CONTENT_TYPE, "application/json");
        let request = request.body(body.unwrap_or_default())?;
        let sent = async {
            match self {
                Self::Url(url) => send_to_url(url, request).await,
                Self::Pod(connection, pod) => send_to_pod(connection, pod, request).await,
            }
        };
        let reply = time::timeout(timeout, sent).await;
        let (status, body) = reply
            .unwrap_or_else(|_| Err(anyhow!("no answer in {timeout:?}")))
            .map_err(|error| match error.downcast_ref() {
                Some(ApiError::Forbidden(_)) => {
                    anyhow!("you may not port-forward to {self}; get the right to pods/portforward, or {WAY_ON}")
                }
                _ => anyhow!("{self} cannot be reached: {}; {WAY_ON}", error.root_cause()),
            })?;

        let text = String::from_utf8_lossy(&body);
        match status {
            StatusCode::OK => serde_json::from_str(&text)
                .map_err(|error| anyhow!("{self} is of another version than this command ({error}); {WAY_ON}")),
            // The question was understood, and this is what reading directly would say too.
            StatusCode::UNPROCESSABLE_ENTITY => bail!(text.into_owned()),
            StatusCode::FORBIDDEN => bail!(NotLocal(self.to_string())),
            StatusCode::NOT_FOUND => bail!(self.older()),
            _ => bail!(
                "{self} answers {status}: {}; {WAY_ON}",
                text[..text.floor_char_boundary(200)].trim()
            ),
        }
    }
}

impl Provider {
    pub async fn ask<Q: Question>(&self, question: Q) -> anyhow::Result<Q::Answer> {
        self.route.ask(question, ANSWER_TIMEOUT).await
    }

    pub fn when_ready(self) -> anyhow::Result<Self> {
        match &self.introduction.why_unready {
            Some(why) => bail!("{} is not ready: {why}; {WAY_ON}", self.route),
            None => Ok(self),
        }
    }
}

async fn send_to_url(server: &str, request: Request<Vec<u8>>) -> anyhow::Result<(StatusCode, Bytes)> {
    let scheme = if server.contains("://") { "" } else { "http://" };
    let base = server.trim_end_matches("/status.json").trim_end_matches('/');
    let url = format!("{scheme}{base}{}", request.uri());
    let client = reqwest::Client::builder().no_proxy();
    // Plain HTTP must work in an image that has no system roots.
    let client = if url.starts_with("http://") {
        client.tls_certs_only([])
    } else {
        client
    };

    let (head, body) = request.into_parts();
    let request = client
        .build()?
        .request(head.method, url)
        .headers(head.headers)
        .body(body);
    let response = request.send().await.map_err(reqwest::Error::without_url)?;
    Ok((
        response.status(),
        response.bytes().await.map_err(reqwest::Error::without_url)?,
    ))
}

async fn send_to_pod(
    connection: &Connection,
    pod: &ProviderPod,
    request: Request<Vec<u8>>,
) -> anyhow::Result<(StatusCode, Bytes)> {
    let stream = connection.forward(&pod.key, pod.http_port).await?;
    let (mut sender, exchange) = http1::handshake(TokioIo::new(stream)).await?;
    let _exchange = AbortOnDropHandle::new(tokio::spawn(exchange));

    let mut request = request.map(Full::<Bytes>::from);
    request
        .headers_mut()
        .insert(header::HOST, header::HeaderValue::from_static("localhost"));
    let (head, body) = sender.send_request(request).await?.into_parts();
    let body = body.collect().await.context("its answer broke off")?;
    Ok((head.status, body.to_bytes()))
}
