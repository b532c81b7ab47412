//! Proxmox VE, read only: TLS, failover between endpoints, lenient parsing and polling.

mod access;
mod api;
mod client;
pub mod parse;
mod poller;
mod tls;
mod values;

pub use access::{Access, Endpoint};
pub use api::{Api, Reply};
pub use client::Client;
#[cfg(test)]
pub use client::classify;
pub use poller::Poller;
pub use tls::Fingerprint;
