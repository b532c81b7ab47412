//! Memory, and the load on PVE, with many clusters on the same hosts.

use std::time::{Duration, Instant};

use futures::future::join_all;
use pve_autoscaler::lab::{Options, manifests::CLUSTER, neighbours::namespace_of};
use tokio::time;

use crate::{Binary, fleet, footprint};

const CLUSTERS: usize = 20;
const HOSTS: usize = 5;
const NODES: usize = 1000;
/// Ten seconds apart. That covers the slowest round of readings.
const SCANS: usize = 30;

pub async fn run(binary: &Binary) {
    let neighbours = Vec::from_iter((1..CLUSTERS).map(|number| format!("team{number}")));
    let options = Options {
        real: false,
        neighbours: neighbours.clone(),
        ..Options::default()
    };
    let lab = fleet::build(options, 2 * HOSTS, NODES / CLUSTERS).await.lab;
    let mut providers = Vec::new();
    for cluster in neighbours.iter().map(String::as_str).chain([CLUSTER]) {
        let flags = [
            "-A",
            "--shared-namespace=default",
            "--cluster-name",
            cluster,
            "-n",
            namespace_of(cluster),
        ];
        providers.push(crate::serve_with(binary, &lab, "admin-kubeconfig", &flags).await);
    }

    lab.pve().requests.clear();
    let started = Instant::now();
    for _ in 0..SCANS {
        join_all(providers.iter().map(async |provider| {
            provider.scale_up(0).await.unwrap();
            provider.get("/metrics").await;
            let groups = provider.groups().await;
            assert!(
                groups.iter().all(|group| group.max_size > 5),
                "a group has lost its room: {groups:?}"
            );
        }))
        .await;
        time::sleep(Duration::from_secs(10)).await;
    }

    let requests = lab.pve().requests.clone();
    let rate = |is_counted: &dyn Fn(&str) -> bool| {
        requests.iter().filter(|request| is_counted(request)).count() as f64 / started.elapsed().as_secs_f64()
    };
    let of_host = |number| rate(&|request| request.contains(&format!("nodes/pv1-{number}/")));
    let peaks = providers.iter().map(|provider| footprint::memory(provider, "VmHWM"));
    println!(
        "{CLUSTERS} clusters with {NODES} nodes on {HOSTS} hosts, with {}",
        binary.name
    );
    println!("  the largest provider peaks at {:.1} MiB", peaks.fold(0.0, f64::max));
    println!(
        "  the busiest host gets {:.2} requests a second",
        (1..=HOSTS).map(of_host).fold(0.0, f64::max)
    );
    println!(
        "  the endpoint gets {:.2} more about the whole cluster",
        rate(&|request| !request.contains("nodes/"))
    );
}
