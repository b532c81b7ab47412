//! Memory and requests with many pools on many hosts.

use std::time::{Duration, Instant};

use pve_autoscaler::lab::{
    Lab, Options, caller,
    kube::{Flavour, Object},
    manifests::patched,
    pool::{self, POOL_HOSTS},
    until,
};
use serde_json::json;
use tokio::time;

use crate::{Binary, footprint};

const POOLS: usize = 20;
const HOSTS: u32 = 20;
const WORKERS: usize = 100;
const SCANS: usize = 12;

/// Each pool has every host, and its VMs are made at once.
pub fn options(pools: usize, hosts: u32) -> Options {
    let mut options = Options {
        real: false,
        addresses: 2000,
        ..Options::with_a_source(Flavour::Current)
    };
    (3..=hosts).for_each(|number| options.pve.join(number));
    options.controllers.instant_vms = true;
    options.groups = Vec::from_iter((0..pools).map(|number| {
        let mut source = pool::source(Flavour::Current, &format!("pool-{number:02}"), pool::BOOTSTRAP);
        source.deployment = patched(
            source.deployment,
            &json!({"metadata": {"annotations": {POOL_HOSTS: "*"}}}),
        );
        source
    }));
    options
}

pub async fn run(binary: &Binary) {
    let mut lab = Lab::start(options(POOLS, HOSTS)).await;
    let provider = crate::serve_with(binary, &lab, "kubeconfig", &[]).await;

    let started = Instant::now();
    until("every host group exists", async || {
        provider.refresh().await.unwrap();
        provider.groups().await.len() == POOLS * (HOSTS as usize + 1)
    })
    .await;
    println!(
        "{POOLS} pools on {HOSTS} hosts, with {}: their groups are made in {:.1?}",
        binary.name,
        started.elapsed()
    );

    lab.settle().await;
    let groups = lab.of_host_groups("machinedeployments").await;
    for group in groups.iter().cycle().step_by(3).take(WORKERS) {
        until("the group grows", async || {
            provider.increase(group.name(), 1).await.is_ok()
        })
        .await;
    }
    until("the workers have joined", async || lab.ready_workers().await == WORKERS).await;
    lab.settle().await;
    lab.freeze().await;

    let nodes = lab.kube.list("nodes").await;
    let requests = || lab.proxy.count("") - lab.proxy.count("watch=") - lab.proxy.count("/events");
    let (before, mut reads) = (requests(), 0);
    for _ in 0..SCANS {
        provider.refresh().await.unwrap();
        for group in &groups {
            provider.target(group.name()).await;
            provider.instances(group.name()).await;
            provider.template(group.name()).await.unwrap();
        }
        for node in &nodes {
            provider.group_for(caller::real(node)).await;
        }
        reads += 3 * groups.len() + nodes.len();
        provider.get("/metrics").await;
        time::sleep(Duration::from_secs(2)).await;
    }
    println!(
        "  with {WORKERS} workers, {SCANS} scans and {reads} reads make {} requests to Kubernetes",
        requests() - before
    );
    println!("  peak memory {:.1} MiB", footprint::memory(&provider, "VmHWM"));
}
