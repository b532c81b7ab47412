//! Stands between the provider and the API server, counting requests and injecting faults.

use std::{
    io,
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use axum::{
    Router,
    body::{Body, Bytes},
    extract::{Request, State},
    http::{HeaderMap, Method, StatusCode, Uri, header},
    response::{IntoResponse, Response},
    routing::get,
};
use futures::stream;
use tokio::{sync::oneshot, time};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{
    Kube,
    embedded::{respond, serve},
    port_forward,
    store::failure,
};

/// What to do, once, to a request.
pub enum Fault {
    /// Answer with this code, and do not pass it on.
    Answer(u16),
    /// Answer with this code and a `Retry-After` of this many seconds. As from the API server's own flow control, the
    /// body is plain text.
    RetryAfter(u16, u64),
    /// Pass it on, and lose the reply.
    LoseReply,
    /// Report its arrival, then wait to be told whether to pass it on.
    Hold(oneshot::Sender<()>, oneshot::Receiver<()>),
    /// The same, but answer 504 at once, so that it can land after its sender has given up.
    LandLater(oneshot::Sender<()>, oneshot::Receiver<()>),
}

/// Requests are matched by a piece of `METHOD /path?query`, with `*` for any text. The patch that notes a last
/// Node has the method `NOTE`.
#[derive(Default)]
pub struct Rules {
    pub requests: Vec<String>,
    pub once: Vec<(String, Fault)>,
    /// Answer these with this code until further notice.
    pub always: Vec<(String, u16)>,
    /// Refuse these as an admission webhook does.
    pub denied: Vec<String>,
    /// Serve the second API version under the first one's name.
    pub alias: Option<(String, String)>,
    /// The only token accepted, if any is checked.
    pub token: Option<String>,
    /// Added to every request but a watch: half on its way there, and half on its way back.
    pub latency: Duration,
    /// Requests that were repeated before their `Retry-After` was over.
    pub impatient: Vec<String>,
    not_before: Vec<(String, Instant)>,
    broken: CancellationToken,
    frozen: CancellationToken,
}

pub struct Proxy {
    pub url: String,
    rules: Arc<Mutex<Rules>>,
    _server: AbortOnDropHandle<()>,
}

pub struct Held {
    arrived: oneshot::Receiver<()>,
    release: oneshot::Sender<()>,
}

impl Held {
    pub async fn arrived(&mut self) {
        let arrival = time::timeout(crate::lab::patience(), &mut self.arrived).await;
        arrival
            .expect("gave up waiting until the held request arrives")
            .unwrap();
    }

    /// Dropping it instead drops the request.
    pub fn release(self) {
        let _ = self.release.send(());
    }
}

fn matches(pattern: &str, request: &str) -> bool {
    pattern
        .split('*')
        .try_fold(request, |rest, piece| Some(rest.split_once(piece)?.1))
        .is_some()
}

impl Proxy {
    pub async fn start(upstream: Kube) -> Self {
        let rules = Arc::<Mutex<Rules>>::default();
        let router = Router::new().route(
            "/api/v1/namespaces/{namespace}/pods/{pod}/portforward",
            get(forward_a_port),
        );
        let (url, server) = serve(router.fallback(delay).with_state((upstream, rules.clone()))).await;
        Self {
            url,
            rules,
            _server: server,
        }
    }

    pub fn rules(&self) -> MutexGuard<'_, Rules> {
        self.rules.lock().unwrap()
    }

    pub fn count(&self, pattern: &str) -> usize {
        self.rules()
            .requests
            .iter()
            .filter(|request| matches(pattern, request))
            .count()
    }

    pub fn once(&self, pattern: &str, fault: Fault) {
        self.rules().once.push((pattern.to_owned(), fault));
    }

    pub fn always(&self, pattern: &str, code: u16) {
        self.rules().always.push((pattern.to_owned(), code));
    }

    pub fn hold(&self, pattern: &str) -> Held {
        let ((tell, arrived), (release, released)) = (oneshot::channel(), oneshot::channel());
        self.once(pattern, Fault::Hold(tell, released));
        Held { arrived, release }
    }

    pub fn land_later(&self, pattern: &str) -> Held {
        let ((tell, arrived), (release, released)) = (oneshot::channel(), oneshot::channel());
        self.once(pattern, Fault::LandLater(tell, released));
        Held { arrived, release }
    }

    /// Resets the connection of every open watch.
    pub fn break_watches(&self) {
        std::mem::take(&mut self.rules().broken).cancel();
    }

    /// Leaves every open watch open, and silent for ever.
    pub fn freeze_watches(&self) {
        std::mem::take(&mut self.rules().frozen).cancel();
    }
}

async fn forward_a_port(State((_, rules)): State<(Kube, Arc<Mutex<Rules>>)>, request: Request) -> Response {
    let line = format!("GET {}", request.uri());
    let refusal = rules
        .lock()
        .unwrap()
        .always
        .iter()
        .find(|(pattern, _)| matches(pattern, &line))
        .cloned();
    match refusal {
        Some((_, code)) => respond(failure(code, "injected by the lab")),
        None => port_forward::accept(request).await,
    }
}

async fn delay(
    state: State<(Kube, Arc<Mutex<Rules>>)>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let each_way = state.1.lock().unwrap().latency / 2;
    if each_way.is_zero() || uri.to_string().contains("watch=") {
        return forward(state, method, uri, headers, body).await;
    }
    time::sleep(each_way).await;
    let response = forward(state, method, uri, headers, body).await;
    time::sleep(each_way).await;
    response
}

async fn forward(
    State((upstream, rules)): State<(Kube, Arc<Mutex<Rules>>)>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    // The provider notes what a Node has whenever one joins. That is no part of the write that a test is watching for.
    let is_a_note = String::from_utf8_lossy(&body).contains(r#""annotations":{"pve-autoscaler/last-node""#);
    let verb = if is_a_note { "NOTE" } else { method.as_str() };
    let (request, mut path) = (format!("{verb} {uri}"), uri.to_string());
    let (fault, broken, frozen) = {
        let mut rules = rules.lock().unwrap();
        rules.requests.push(request.clone());
        if let Some((public, real)) = &rules.alias {
            path = path.replace(public, real);
        }
        if rules.denied.iter().any(|pattern| matches(pattern, &request)) {
            return respond(failure(403, "admission webhook \"lab\" denied the request"));
        }
        let bearer = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
        let rejected = rules
            .token
            .as_ref()
            .filter(|token| bearer != Some(&format!("Bearer {token}")))
            .map(|_| 401);
        let standing = rejected.or(rules
            .always
            .iter()
            .find(|(pattern, _)| matches(pattern, &request))
            .map(|(_, code)| *code));
        let fault = standing.map(Fault::Answer).or_else(|| {
            let index = rules.once.iter().position(|(pattern, _)| matches(pattern, &request))?;
            Some(rules.once.remove(index).1)
        });
        rules.not_before.retain(|(_, until)| Instant::now() < *until);
        if rules.not_before.iter().any(|(told, _)| *told == request) {
            rules.impatient.push(request.clone());
        }
        if let Some(Fault::RetryAfter(_, seconds)) = fault {
            let until = Instant::now() + Duration::from_secs(seconds);
            rules.not_before.push((request.clone(), until));
        }
        (fault, rules.broken.clone(), rules.frozen.clone())
    };
    let mut outgoing = upstream.request(method.as_str(), &path).body(body);
    if let Some(content_type) = headers.get(header::CONTENT_TYPE) {
        outgoing = outgoing.header(header::CONTENT_TYPE, content_type);
    }
    let lose_reply = matches!(fault, Some(Fault::LoseReply));
    match fault {
        Some(Fault::Answer(403)) => return respond(failure(403, &format!("{} is forbidden", uri.path()))),
        Some(Fault::Answer(code)) => return respond(failure(code, "injected by the lab")),
        Some(Fault::RetryAfter(code, seconds)) => {
            let status = StatusCode::from_u16(code).unwrap();
            return (status, [(header::RETRY_AFTER, seconds)], "the lab is busy\n").into_response();
        }
        Some(Fault::LandLater(arrived, released)) => {
            let _ = arrived.send(());
            tokio::spawn(async move {
                if released.await.is_ok() {
                    let _ = outgoing.send().await;
                }
            });
            return respond(failure(504, "delayed by the lab"));
        }
        Some(Fault::Hold(arrived, released)) => {
            let _ = arrived.send(());
            if released.await.is_err() {
                return respond(failure(504, "dropped by the lab"));
            }
        }
        _ => {}
    }
    let Some(reply) = outgoing.send().await.ok().filter(|_| !lose_reply) else {
        return respond(failure(504, "no reply from the API server"));
    };
    let (status, is_watch) = (reply.status(), request.contains("watch="));
    let chunks = stream::unfold((reply, broken, frozen), move |(mut reply, broken, frozen)| async move {
        let chunk = tokio::select! {
            biased;
            () = frozen.cancelled(), if is_watch => std::future::pending().await,
            () = broken.cancelled(), if is_watch => Err(io::Error::other("reset by the lab")),
            chunk = reply.chunk() => chunk.map_err(io::Error::other).transpose()?,
        };
        Some((chunk, (reply, broken, frozen)))
    });
    (
        status,
        [(header::CONTENT_TYPE, "application/json")],
        Body::from_stream(chunks),
    )
        .into_response()
}
