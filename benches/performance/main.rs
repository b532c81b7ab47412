//! The measurements in docs/performance.md: `cargo bench --profile dist --bench performance [-- NAME...]`.
//!
//! They run the optimised binary against the lab, and read Linux's `/proc`. With `RELEASED_BIN`, those that have a budget
//! measure that binary too.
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
mod plan;
mod pools;
mod scale;
mod slow;
mod soak;
mod waiting;

use std::{env, path::PathBuf};

use pve_autoscaler::lab::{Lab, provider::Provider};

/// A build of the provider.
struct Binary {
    name: &'static str,
    path: PathBuf,
}

impl Binary {
    fn ours() -> Self {
        Self {
            name: "this build",
            path: env!("CARGO_BIN_EXE_pve-autoscaler").into(),
        }
    }

    /// This build, and then the last release if it was given.
    fn all() -> Vec<Self> {
        let released = env::var_os("RELEASED_BIN").map(|path| Self {
            name: "the release",
            path: path.into(),
        });
        [Self::ours()].into_iter().chain(released).collect()
    }
}

/// With every setting at its default, and the environment of the image.
async fn serve(lab: &Lab, kubeconfig: &str) -> Provider {
    serve_with(&Binary::ours(), lab, kubeconfig, &[]).await
}

async fn serve_with(binary: &Binary, lab: &Lab, kubeconfig: &str, flags: &[&str]) -> Provider {
    let mut command = lab.command(&binary.path);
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
        for binary in Binary::all() {
            pools::run(&binary).await;
        }
    }
    if wanted("plan", false) {
        plan::run().await;
    }
    if wanted("waiting", false) {
        waiting::run().await;
    }
    if wanted("clusters", false) {
        futures::future::join_all(Binary::all().iter().map(clusters::run)).await;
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
