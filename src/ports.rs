//! What the adapters and the scaler have in common.

use std::{sync::Arc, time::Duration};

use futures::future::BoxFuture;
use jiff::Timestamp;

use crate::model::observed::inventory::Change;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ApiError {
    #[error("{0}")]
    NotFound(String),
    /// The object changed since it was read, and nothing was written.
    #[error("{0}")]
    Conflict(String),
    /// RBAC does not allow it.
    #[error("{0}")]
    Forbidden(String),
    #[error("the API server does not accept our credentials")]
    Unauthorized,
    /// The server said no, and nothing was written.
    #[error("{0}")]
    Rejected(String),
    /// The server asks us to come back later. A 429 wrote nothing. With a 5xx, a write may have landed all the same.
    #[error("the API server is busy or still starting ({code})")]
    Busy { code: u16, retry_after: Option<Duration> },
    /// No answer that can be trusted: a write may or may not have landed.
    #[error("{0}")]
    Unknown(String),
}

pub type Reply<'a, T> = BoxFuture<'a, Result<T, ApiError>>;

/// Takes in what the watches see.
pub trait Observer: Send + Sync {
    fn observe(&self, change: Change);
}

pub type Clock = Arc<dyn Fn() -> Timestamp + Send + Sync>;

/// Told the duration and success of each request to Kubernetes or PVE.
pub type RequestHook = Arc<dyn Fn(Duration, bool) + Send + Sync>;
