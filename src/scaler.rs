//! Publishes the snapshot, and runs each write as plan, apply, record.

mod cache;
mod commit;
mod live;
mod queue;
mod writer;

#[cfg(test)]
#[cfg(feature = "lab")]
mod simulation;

pub use cache::Cache;
pub use writer::{WriteError, Writer};
