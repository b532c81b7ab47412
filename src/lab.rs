//! A simulated PVE, stand-in controllers and an API server, for the demo and the tests.
//!
//! The lab is the judge, so it shares no capacity or parsing code with the provider.
#![allow(
    clippy::unwrap_used,
    clippy::panic,
    reason = "a harness that is broken should stop the test, loudly"
)]

pub mod autoscaler;
pub mod caller;
pub mod certs;
pub mod controllers;
mod harness;
pub mod kube;
pub mod manifests;
pub mod neighbours;
#[cfg(test)]
pub mod offline;
pub mod pool;
pub mod process;
pub mod provider;
pub mod pve;
#[cfg(test)]
pub mod refusals;

pub use harness::{Lab, Options, PveAccess};

pub use crate::grpc::proto;

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

/// The reference lab's groups.
pub const ONE: &str = "lab1-workers-pv1-1";
pub const TWO: &str = "lab1-workers-pv1-2";

/// How long a test waits for any one thing.
fn patience() -> std::time::Duration {
    let seconds = std::env::var("LAB_PATIENCE_SECONDS").ok();
    std::time::Duration::from_secs(seconds.and_then(|seconds| seconds.parse().ok()).unwrap_or(120))
}

/// Waits for a condition, and panics with `what` if it does not come about in two minutes.
pub async fn eventually<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let began = std::time::Instant::now();
    loop {
        if let Some(found) = probe().await {
            return found;
        }
        assert!(began.elapsed() < patience(), "gave up waiting until {what}");
        tokio::time::sleep((began.elapsed() / 10).clamp(
            std::time::Duration::from_millis(10),
            std::time::Duration::from_millis(250),
        ))
        .await;
    }
}

pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    eventually(what, async || holds().await.then_some(())).await;
}
