//! The tower layer that reports each call's method, code and duration.

use std::{
    sync::Arc,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use futures::future::BoxFuture;
use http::{Request, Response};
use tonic::body::Body;
use tower::Service;

use super::listener::Peer;

pub type CallHook = Arc<dyn Fn(&'static str, &'static str, Duration) + Send + Sync>;

/// Anything else is `other`, so that a caller cannot make up metric labels.
const METHODS: &[&str] = &[
    "NodeGroupForNode",
    "NodeGroupGetOptions",
    "NodeGroupTargetSize",
    "NodeGroups",
    "NodeGroupNodes",
    "Refresh",
    "NodeGroupTemplateNodeInfo",
    "NodeGroupIncreaseSize",
    "NodeGroupDeleteNodes",
    "NodeGroupDecreaseTargetSize",
    "PricingNodePrice",
    "PricingPodPrice",
    "GPULabel",
    "GetAvailableGPUTypes",
    "Cleanup",
];

/// By number.
const CODES: &[&str] = &[
    "OK",
    "CANCELLED",
    "UNKNOWN",
    "INVALID_ARGUMENT",
    "DEADLINE_EXCEEDED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "FAILED_PRECONDITION",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
    "UNAUTHENTICATED",
];

#[derive(Clone)]
pub struct Observed<S> {
    inner: S,
    on_call: CallHook,
}

impl<S> Observed<S> {
    pub fn new(inner: S, on_call: CallHook) -> Self {
        Self { inner, on_call }
    }
}

impl<S> Service<Request<Body>> for Observed<S>
where
    S: Service<Request<Body>, Response = Response<Body>, Future: Send + 'static>,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<S::Response, S::Error>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        if let Some(peer) = request.extensions().get::<Arc<Peer>>() {
            peer.note_call();
        }
        let call = Call::begin(request.uri().path(), self.on_call.clone());
        let response = self.inner.call(request);
        Box::pin(async move { response.await.inspect(|response| call.answered(response)) })
    }
}

/// Reports when dropped, so that a call whose caller hung up, or whose deadline passed, counts as cancelled.
struct Call {
    method: &'static str,
    code: &'static str,
    started: Instant,
    on_call: CallHook,
}

impl Call {
    fn begin(path: &str, on_call: CallHook) -> Self {
        let name = path.rsplit('/').next();
        Self {
            method: METHODS.iter().find(|method| Some(**method) == name).unwrap_or(&"other"),
            code: "CANCELLED",
            started: Instant::now(),
            on_call,
        }
    }

    /// A unary call's error comes in the headers. Success comes later, in the trailers.
    fn answered(mut self, response: &Response<Body>) {
        let number = response
            .headers()
            .get("grpc-status")
            .map_or(Some(0), |value| value.to_str().ok()?.parse().ok());
        self.code = number.and_then(|number: usize| CODES.get(number)).unwrap_or(&"UNKNOWN");
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        (self.on_call)(self.method, self.code, self.started.elapsed());
    }
}
