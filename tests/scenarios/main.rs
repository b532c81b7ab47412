//! The real binary against the lab, over gRPC, HTTP and TLS.
//!
//! They run on the embedded API server, or with `LAB_API=real` on `etcd` and `kube-apiserver`.
//! Ignored tests need a program that `scripts/test` or the caller supplies, and say which.
#![cfg(feature = "lab")]
#![allow(clippy::unwrap_used, clippy::panic, reason = "the helpers of tests are tests too")]

mod acceptance;
mod asking;
mod attach;
mod by_hand;
mod chart;
mod chores;
mod commands;
mod controllers;
mod drains;
mod faults;
mod holds;
mod instances;
mod keeping;
mod limits;
mod monitoring;
mod pending_pods;
mod pools;
mod proxies;
mod proxmox;
mod real_stack;
mod reboots;
mod release;
mod removal;
mod restores;
mod scaling;
mod sharing;
mod slow;
mod spread;
mod startup;
mod support;
mod templates;
mod transport;
mod upgrades;
mod upstream;
