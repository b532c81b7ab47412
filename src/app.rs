//! The one place that wires the adapters to each other, and supervises their tasks.

pub mod attach;
mod pod_events;
pub mod questions;
mod reader;
pub mod server;
mod session;
mod settings;
mod startup;
mod supervisor;
mod workloads;

pub use reader::Reader;
pub use session::Session;
pub use settings::{ServerSettings, Settings};
