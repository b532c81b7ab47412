//! Proxmox VE, read only: TLS, failover between endpoints, lenient parsing and polling.

mod access;
mod client;
pub mod parse;
mod poller;
mod tls;
mod values;
mod vm_config;

pub use access::{Access, Endpoint};
pub use client::Client;
pub use poller::Poller;
pub use tls::Fingerprint;
