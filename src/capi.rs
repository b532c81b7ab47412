//! Kubernetes: discovers API versions, watches objects, turns them into model types, and writes.

mod api;
mod clock;
mod connection;
pub mod copies;
mod fields;
mod interner;
pub mod parse;
mod resources;
mod retry;
mod trouble;
mod watch;

#[cfg(all(test, feature = "lab"))]
pub use api::HttpRequest;
pub use api::{Api, GroupWrite, ProviderPod, Scaling, Scope, Transport};
pub use clock::ServerClock;
pub use connection::Connection;
pub use resources::{Need, needs, needs_of, pod_event_needs};
pub use trouble::Trouble;
pub use watch::watch;
