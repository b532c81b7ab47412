//! Kubernetes: discovers API versions, watches objects, turns them into model types, and writes.

mod api;
mod connection;
mod fields;
pub mod parse;
mod resources;
mod watch;

pub use api::{Api, Transport};
pub use connection::Connection;
pub use resources::{Need, needs};
pub use watch::watch;
