//! Reports each call's method, code and duration.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use http::Response;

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

/// Reports when dropped, so that a call whose caller hung up counts as cancelled.
pub struct Call {
    method: &'static str,
    code: &'static str,
    started: Instant,
    on_call: CallHook,
}

impl Call {
    pub fn begin(path: &str, on_call: CallHook) -> Self {
        let name = path.rsplit('/').next();
        Self {
            method: METHODS.iter().find(|method| Some(**method) == name).unwrap_or(&"other"),
            code: "CANCELLED",
            started: Instant::now(),
            on_call,
        }
    }

    /// A unary call's error comes in the headers. Success comes later, in the trailers.
    pub fn answered<B>(mut self, response: &Response<B>) {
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
