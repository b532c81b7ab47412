//! The same cluster-autoscaler with its built-in `clusterapi` provider and with ours, on a real API server.

use std::time::{Duration, Instant};

use pve_autoscaler::lab::{
    Lab, Options,
    autoscaler::Autoscaler,
    kube::{Flavour, Real},
    provider::Provider,
};
use serde_json::json;
use tokio::time;

use crate::fleet;

const UNTHROTTLED: [&str; 2] = ["--kube-client-qps=10000", "--kube-client-burst=10000"];

async fn on_its_own_server() -> Options {
    Options { server: Some(Real::with_lab_crds(Flavour::Current).await), ..Options::default() }
}

fn autoscaler(lab: &Lab, ours: Option<&Provider>, flags: &[&str]) -> Autoscaler {
    let provider = match ours {
        Some(ours) => format!(
            "--cloud-provider=externalgrpc --cloud-config={}",
            lab.write("cloud-config", &format!("address: {}", ours.grpc))
        ),
        None => "--cloud-provider=clusterapi --node-group-auto-discovery=clusterapi:clusterName=lab1,namespace=default"
            .to_owned(),
    };
    let common = format!(
        "{provider} --kubeconfig={} --leader-elect=false --balance-similar-node-groups \
         --balancing-label=node.cluster.x-k8s.io/pool --startup-taint=node.cluster.x-k8s.io/uninitialized",
        lab.path("admin-kubeconfig")
    );
    Autoscaler::start(lab, &Vec::from_iter(common.split(' ').map(String::from)), flags)
}

/// Requests for Cluster API's and the providers' kinds, by the server's own count. Watches are left out.
async fn management_requests(lab: &Lab) -> f64 {
    let text = lab.kube.request("GET", "/metrics").send().await.unwrap().text().await.unwrap();
    let counted = |line: &&str| {
        line.starts_with("apiserver_request_total{") && line.contains("cluster.x-k8s.io") && !line.contains("WATCH")
    };
    text.lines().filter(counted).map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
}

async fn wait(mut done: impl AsyncFnMut() -> bool) {
    let started = Instant::now();
    while !done().await {
        assert!(started.elapsed() < Duration::from_secs(2400), "gave up after 40 minutes");
        time::sleep(Duration::from_millis(250)).await;
    }
}

/// 20 groups and 200 busy nodes, with nothing to do.
pub async fn idle_loop() {
    let fleet = fleet::build(on_its_own_server().await, 20, 200).await;
    let lab = &fleet.lab;
    for node in &fleet.nodes {
        let name = node["metadata"]["name"].as_str().unwrap();
        lab.add_pod(name, 1800, Some(name)).await;
    }
    let provider = crate::serve(lab, "admin-kubeconfig").await;
    for (name, ours, flags, loops) in [
        ("ours", Some(&provider), &[][..], 20.0),
        ("built-in, unthrottled", None, &UNTHROTTLED, 20.0),
        ("built-in", None, &[], 2.0),
    ] {
        let autoscaler = autoscaler(lab, ours, flags);
        // The first loop fills caches.
        wait(async || autoscaler.loops().await.0 >= 1.0).await;
        let (before, requests) = (autoscaler.loops().await, management_requests(lab).await);
        wait(async || autoscaler.loops().await.0 >= before.0 + loops).await;
        let (after, requests) = (autoscaler.loops().await, management_requests(lab).await - requests);
        let count = after.0 - before.0;
        println!(
            "{name}: {:.3} s and {:.0} management requests a loop, over {count} loops",
            (after.1 - before.1) / count,
            requests / count
        );
    }
}

/// 16 pods, room for one worker on pv1-1, instant VMs, and cluster-autoscaler's default ten-second scan.
pub async fn full_host() {
    for name in ["ours", "built-in"] {
        let mut options = on_its_own_server().await;
        if name != "ours" {
            options.groups.iter_mut().for_each(|group| {
                group.deployment = json!({"metadata": {"annotations": fleet::capacity_annotations()}})
            });
        }
        let lab = Lab::start(options).await;
        lab.leave_room_for("pv1-1", 1);
        let (_scheduler, provider) = (lab.start_scheduler(), crate::serve(&lab, "admin-kubeconfig").await);
        lab.add_pending_pods(16).await;
        let (started, autoscaler) =
            (Instant::now(), autoscaler(&lab, (name == "ours").then_some(&provider), &["--scan-interval=10s"]));
        wait(async || lab.placed_pods().await == 16).await;
        println!(
            "{name}: all placed {:.0?} after its start, by loop {}; {} doomed Machines",
            started.elapsed(),
            autoscaler.loops().await.0,
            lab.refused().len()
        );
    }
}
