//! Publishes the snapshot, and runs each write as plan, apply, record.

mod cache;
mod commit;
mod live;
mod writer;

#[cfg(all(test, feature = "lab"))]
mod simulation;

pub use cache::Cache;
pub use writer::{WriteError, Writer};
