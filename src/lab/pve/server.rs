//! One host's HTTPS endpoint: HTTP/1.1, with the reason for a failure in the status line.

use std::{
    convert::Infallible,
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::body::{Body, Bytes};
use http::{Request, Response, header};
use http_body_util::BodyExt;
use hyper::{body::Incoming, ext::ReasonPhrase, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::{net::TcpListener, sync::watch, task::JoinSet};
use tokio_util::task::AbortOnDropHandle;

use super::{Canned, Pve, TOKEN_ID};
use crate::lab::certs::Leaf;

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Up,
    /// Closes every connection.
    Dead,
    /// Accepts connections, and says nothing.
    Hung,
    /// Answers everything with 500.
    Broken,
}

pub struct Endpoint {
    pub url: String,
    pub certificate: Leaf,
    mode: watch::Sender<Mode>,
    _server: AbortOnDropHandle<()>,
}

impl Endpoint {
    pub async fn start(pve: Arc<Mutex<Pve>>, host: &str, certificate: Leaf) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("https://{}", listener.local_addr().unwrap());
        let ((mode, mut modes), acceptor, host) =
            (watch::channel(Mode::Up), certificate.acceptor(), Arc::<str>::from(host));
        let server = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                let socket = tokio::select! {
                    accepted = listener.accept() => accepted.unwrap().0,
                    Ok(()) = modes.changed() => { connections.abort_all(); continue }
                    Some(_) = connections.join_next() => continue,
                };
                let (mode, acceptor, pve, host) = (*modes.borrow(), acceptor.clone(), pve.clone(), host.clone());
                connections.spawn(async move {
                    match mode {
                        Mode::Dead => return Ok(()),
                        Mode::Hung => std::future::pending().await,
                        Mode::Up | Mode::Broken => socket.set_nodelay(true)?,
                    }
                    let service = service_fn(|request| handle(&pve, &host, mode, request));
                    http1::Builder::new()
                        .serve_connection(TokioIo::new(acceptor.accept(socket).await?), service)
                        .await
                        .map_err(io::Error::other)
                });
            }
        });
        Self {
            url,
            certificate,
            mode,
            _server: AbortOnDropHandle::new(server),
        }
    }

    pub fn set(&self, mode: Mode) {
        self.mode.send_replace(mode);
    }
}

/// Counts a request as open on its host until it is answered or abandoned.
struct Open<'a>(&'a Mutex<Pve>, String);

impl Drop for Open<'_> {
    fn drop(&mut self) {
        self.0
            .lock()
            .unwrap()
            .open
            .entry(self.1.clone())
            .and_modify(|open| *open -= 1);
    }
}

/// A request's JSON, or of an upload's form the name of its file.
fn parameters(body: &[u8]) -> Value {
    serde_json::from_slice(body).unwrap_or_else(|_| {
        let form = String::from_utf8_lossy(body);
        let name = form
            .split_once("; filename=\"")
            .and_then(|(_, rest)| rest.split('"').next());
        json!({"filename": name})
    })
}

/// An upload's form has the file last, and an ISO image is none the worse for the boundary that follows it.
fn uploaded_file(body: &Bytes) -> Option<Bytes> {
    let find =
        |from: usize, wanted: &[u8]| Some(from + body[from..].windows(wanted.len()).position(|part| part == wanted)?);
    let end_of_headers = find(find(0, b"; filename=\"")?, b"\r\n\r\n")?;
    Some(body.slice(end_of_headers + 4..))
}

async fn handle(
    shared: &Mutex<Pve>,
    entry: &str,
    mode: Mode,
    request: Request<Incoming>,
) -> Result<Response<Body>, Infallible> {
    let (parts, body) = request.into_parts();
    let path = parts.uri.path().trim_start_matches("/api2/json/");
    let segments: Vec<String> = path
        .split('/')
        .map(|part| {
            percent_encoding::percent_decode_str(part)
                .decode_utf8_lossy()
                .into_owned()
        })
        .collect();
    let (segments, query) = (
        Vec::from_iter(segments.iter().map(String::as_str)),
        parts.uri.query().unwrap_or_default(),
    );
    let host = if segments[0] == "nodes" {
        segments.get(1).copied()
    } else {
        None
    };
    let open = Open(shared, host.unwrap_or_default().to_owned());
    let with_query = format!("{path}?{query}");
    let is_meant = |suffix: &String| path.ends_with(suffix) || with_query.ends_with(suffix);
    let (canned, latency) = {
        let mut pve = shared.lock().unwrap();
        pve.requests.push(format!("{} /{path}", parts.method));
        let count = *pve
            .open
            .entry(open.1.clone())
            .and_modify(|open| *open += 1)
            .or_insert(1);
        pve.most_concurrent = pve.most_concurrent.max(count);
        let canned = pve.canned.iter().find(|(suffix, _)| is_meant(suffix));
        let delays = pve.latency.iter().filter(|(suffix, _)| is_meant(suffix));
        let latency: Duration = delays.map(|(_, delay)| *delay).sum();
        (canned.map(|(_, canned)| canned.clone()), latency)
    };
    // Gives a second request to the same host the chance to overlap this one.
    tokio::task::yield_now().await;
    if !latency.is_zero() {
        tokio::time::sleep(latency).await;
    }
    let bytes = body.collect().await.map(|body| body.to_bytes()).unwrap_or_default();
    let body = parameters(&bytes);

    let is_garbled = matches!(canned, Some(Canned::Garbled));
    let reply = Response::builder().header(header::CONTENT_TYPE, "application/json;charset=UTF-8");
    let result = match canned {
        _ if mode == Mode::Broken => Err((500, "ipcc_send_rec failed".to_owned())),
        Some(Canned::Hang) => std::future::pending().await,
        Some(Canned::Redirect(to)) => {
            return Ok(reply
                .status(302)
                .header(header::LOCATION, to)
                .body(Body::empty())
                .unwrap());
        }
        Some(Canned::Body(text)) => Ok(text),
        Some(Canned::Fail(failure)) => Err(failure),
        None | Some(Canned::Garbled) => {
            let (mut pve, now) = (shared.lock().unwrap(), Timestamp::now());
            let given = parts.headers.get(header::AUTHORIZATION);
            let is_given = |id: &str| given.is_some_and(|given| *given == format!("PVEAPIToken={id}={}", pve.secret));
            let data = if !is_given(TOKEN_ID) && !pve.other_tokens.iter().any(|id| is_given(id)) {
                Err((401, "Authentication failed!".to_owned()))
            } else {
                pve.uploads
                    .extend(body["filename"].as_str().map(String::from).zip(uploaded_file(&bytes)));
                pve.act(parts.method.as_str(), &segments, query, &body, now)
                    .unwrap_or_else(|| pve.get(entry, &segments, query, now))
            };
            data.map(|data| json!({"data": data}).to_string())
        }
    };
    Ok(match result {
        Ok(text) if is_garbled => reply.body(text.as_bytes()[..text.len() / 2].to_vec().into()).unwrap(),
        Ok(text) => reply.body(text.into()).unwrap(),
        Err((code, reason)) => {
            let body = if code == 400 {
                json!({"data": null, "errors": {"vmid": reason}}).to_string()
            } else {
                String::new()
            };
            reply
                .status(code)
                .extension(ReasonPhrase::try_from(reason).unwrap())
                .body(body.into())
                .unwrap()
        }
    })
}
