//! What the provider tells people: metrics, the decision log, Events and HTTP pages.

mod changes;
mod connections;
mod gauges;
pub mod http;
mod journal;
mod metrics;
mod page;

pub use changes::Notice;
pub use journal::Journal;
pub use metrics::Metrics;
