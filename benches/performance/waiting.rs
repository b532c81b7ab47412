//! How long an upgrade and a drain wait for us. VMs are made and destroyed at once, so nearly all of the time is ours.

use std::time::{Duration, Instant};

use futures::future::join_all;
use pve_autoscaler::lab::{
    Lab,
    kube::{Object, Write},
    pool::host_of,
    until,
};
use serde_json::{Value, json};
use tokio::time;

use crate::{Binary, pools};

const WORKERS: usize = 8;
const SCAN_INTERVAL: Duration = Duration::from_secs(60);
const NEW: &str = "v1.34.1";

#[derive(Clone, Copy, Debug)]
enum Work {
    Upgrade,
    Drain,
}

/// They mostly wait, so they run side by side.
pub async fn run() {
    let binaries = Binary::all();
    let runs = binaries
        .iter()
        .flat_map(|binary| [Work::Upgrade, Work::Drain].map(|work| measure(binary, work)));
    join_all(runs).await;
}

async fn measure(binary: &Binary, work: Work) {
    let lab = Lab::start(pools::options(1, 2)).await;
    let provider = crate::serve_with(binary, &lab, "kubeconfig", &["--shared-namespace=default"]).await;
    until("both host groups exist", async || {
        provider.refresh().await.unwrap();
        provider.groups().await.len() == 3
    })
    .await;
    let groups = lab.of_host_groups("machinedeployments").await;
    lab.kube
        .patch(
            "machinedeployments",
            groups[0].name(),
            json!({"spec": {"replicas": WORKERS}}),
        )
        .await;
    until("the workers have joined", async || lab.ready_workers().await == WORKERS).await;
    lab.settle().await;

    let write = match work {
        Work::Upgrade => Write::patch(
            "machinedeployments",
            "pool-00",
            json!({"spec": {"template": {"spec": {"version": NEW}}}}),
        ),
        Work::Drain => {
            let metadata = json!({"name": "pve-autoscaler-hosts"});
            Write::create(
                json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"pv1-1": "draining"}}),
            )
        }
    };
    let is_done = |machine: &Value| match work {
        Work::Upgrade => machine["spec"]["version"] == NEW,
        Work::Drain => host_of(machine) != Some("pv1-1"),
    };
    let started = Instant::now();
    lab.kube.write(write).await;
    let mut scans = 0;
    while !lab.of_host_groups("machines").await.iter().all(is_done) {
        if started.elapsed() >= SCAN_INTERVAL * scans {
            provider.refresh().await.unwrap();
            scans += 1;
        }
        time::sleep(Duration::from_millis(100)).await;
    }
    let each = started.elapsed() / WORKERS as u32;
    println!(
        "{work:?} of {WORKERS} workers, with {}: {each:.2?} a worker, and {scans} scans in all",
        binary.name
    );
}
