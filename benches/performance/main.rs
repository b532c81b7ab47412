//! The measurements in docs/performance.md: `cargo bench --profile dist --bench performance [-- NAME...]`.
//!
//! They run the optimised binary against the lab, and read Linux's `/proc`.
#![allow(
    clippy::unwrap_used,
    clippy::panic,
    reason = "a measurement that cannot be taken should stop the run"
)]

mod clusters;
mod fleet;
mod floor;
mod footprint;
mod peers;
mod pools;
mod scale;
mod slow;
mod soak;

use std::{env, path::Path};

use pve_autoscaler::lab::{Lab, provider::Provider};

/// With every setting at its default, and the environment of the image.
async fn serve(lab: &Lab, kubeconfig: &str) -> Provider {
    serve_with(lab, kubeconfig, &[]).await
}

async fn serve_with(lab: &Lab, kubeconfig: &str, flags: &[&str]) -> Provider {
    let mut command = lab.command(Path::new(env!("CARGO_BIN_EXE_pve-autoscaler")));
    command
        .arg("serve")
        .args(flags)
        .env("MALLOC_ARENA_MAX", "1")
        .env_remove("PVE_AUTOSCALER_PVE_POLL_INTERVAL")
        .env("KUBECONFIG", lab.path(kubeconfig));
    Provider::start(lab, &mut command).await
}

#[tokio::main]
async fn main() {
    let named: Vec<String> = env::args().skip(1).filter(|arg| !arg.starts_with('-')).collect();
    let wanted = |name: &str, needs_autoscaler: bool| {
        let wanted = named.iter().any(|given| given == name) || (named.is_empty() && name != "soak");
        let skipped = needs_autoscaler && env::var_os("CLUSTER_AUTOSCALER_BIN").is_none();
        if wanted {
            println!(
                "\n== {name}{}",
                if skipped {
                    ": skipped, as CLUSTER_AUTOSCALER_BIN is not set"
                } else {
                    ""
                }
            );
        }
        wanted && !skipped
    };
    if wanted("idle", false) {
        footprint::idle().await;
    }
    if wanted("scale", false) {
        scale::run().await;
    }
    if wanted("pools", false) {
        pools::run().await;
    }
    if wanted("clusters", false) {
        clusters::run().await;
    }
    if wanted("loop", true) {
        peers::idle_loop().await;
    }
    if wanted("full-host", true) {
        peers::full_host().await;
    }
    if wanted("slow", true) {
        slow::run().await;
    }
    if wanted("soak", false) {
        soak::run().await;
    }
}
