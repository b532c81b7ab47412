//! The same cluster-autoscaler with its built-in `clusterapi` provider and with ours, on a real API server.

use std::time::{Duration, Instant};

use pve_autoscaler::lab::{
    Lab, Options,
    autoscaler::Autoscaler,
    caller::free_socket,
    kube::{Flavour, Real},
    provider::Provider,
};
use serde_json::json;
use tokio::time;

use crate::{Binary, fleet, floor::Floor, footprint};

/// cluster-autoscaler waits fifteen minutes for a Machine, and this lets it do so twice.
const PATIENCE: Duration = Duration::from_secs(33 * 60);
const ROUNDS: usize = 9;
const LOOPS_IN_A_ROUND: f64 = 7.0;
const UNTHROTTLED: [&str; 2] = ["--kube-client-qps=10000", "--kube-client-burst=10000"];

pub async fn on_its_own_server() -> Options {
    Options {
        server: Some(Real::with_lab_crds(Flavour::Current).await),
        ..Options::default()
    }
}

/// With the `externalgrpc` provider at that address, or else with the built-in one.
pub fn autoscaler(lab: &Lab, address: Option<&str>, flags: &[&str]) -> Autoscaler {
    let provider = match address {
        Some(address) => format!(
            "--cloud-provider=externalgrpc --cloud-config={}",
            lab.write("cloud-config", &format!("address: {address}\ngrpc_timeout: 20s"))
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
    let text = lab
        .kube
        .request("GET", "/metrics")
        .send()
        .await
        .unwrap()
        .text()
        .await
        .unwrap();
    let counted = |line: &&str| {
        line.starts_with("apiserver_request_total{") && line.contains("cluster.x-k8s.io") && !line.contains("WATCH")
    };
    text.lines()
        .filter(counted)
        .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
        .sum()
}

/// Gives up after `PATIENCE`, and says whether it came about.
async fn wait(mut done: impl AsyncFnMut() -> bool) -> bool {
    let poll = async {
        while !done().await {
            time::sleep(Duration::from_millis(250)).await;
        }
    };
    time::timeout(PATIENCE, poll).await.is_ok()
}

/// 20 groups and 200 busy nodes, with nothing to do.
pub async fn idle_loop() {
    let fleet = fleet::build(on_its_own_server().await, 20, 200).await;
    let lab = &fleet.lab;
    for node in &fleet.nodes {
        let name = node["metadata"]["name"].as_str().unwrap();
        lab.add_pod(name, 1800, Some(name)).await;
    }
    let mut sidecars = Vec::new();
    for binary in Binary::all() {
        let provider = crate::serve_with(&binary, lab, "admin-kubeconfig", &["--grpc-listen", &free_socket()]).await;
        sidecars.push((binary.name, provider));
    }
    let ours = &sidecars[0].1;
    let on_a_port = crate::serve(lab, "admin-kubeconfig").await;
    let floor = Floor::start(&on_a_port).await;
    let mut peers: Vec<(&str, Option<&str>, &[&str], &Provider)> = vec![("the floor", Some(&floor.unix), &[], ours)];
    for (name, provider) in &sidecars {
        peers.push((name, Some(&provider.grpc), &[], provider));
    }
    peers.extend([
        ("this build on a port", Some(&*on_a_port.grpc), &[][..], &on_a_port),
        ("the floor on a port", Some(&floor.tcp), &[], &on_a_port),
        ("built-in, unthrottled", None, &UNTHROTTLED, ours),
    ]);
    // They take turns and are compared within each round, so that a slow spell of the machine's falls on all.
    let mut rounds: [Vec<f64>; ROUNDS] = std::array::from_fn(|_| vec![0.0; peers.len()]);
    for round in &mut rounds {
        for ((name, address, flags, provider), time) in peers.iter().zip(round) {
            *time = time_loops(name, autoscaler(lab, *address, flags), lab, provider, LOOPS_IN_A_ROUND).await;
        }
    }
    time_loops("built-in", autoscaler(lab, None, &[]), lab, ours, 2.0).await;
    let median = |mut values: [f64; ROUNDS]| {
        values.sort_by(f64::total_cmp);
        values[ROUNDS / 2]
    };
    for (index, (name, ..)) in peers.iter().enumerate() {
        println!(
            "median of {name}: {:.3} s, {:.2} times the floor's, {:.2} times ours",
            median(rounds.each_ref().map(|round| round[index])),
            median(rounds.each_ref().map(|round| round[index] / round[0])),
            median(rounds.each_ref().map(|round| round[index] / round[1])),
        );
    }
}

/// Prints what a loop costs, and returns its mean length in seconds.
async fn time_loops(name: &str, autoscaler: Autoscaler, lab: &Lab, ours: &Provider, loops: f64) -> f64 {
    let totals_after = async |loops: f64| {
        assert!(
            wait(async || autoscaler.loops().await.0 >= loops).await,
            "cluster-autoscaler does not loop"
        );
        let ((count, seconds), requests) = (autoscaler.loops().await, management_requests(lab).await);
        let calls = ours.metric("grpc_requests_total", &[]).await.unwrap_or_default();
        (count, [seconds, requests, calls, footprint::cpu_seconds(ours)])
    };
    // The first loop fills caches.
    let (first, before) = totals_after(1.0).await;
    let (last, after) = totals_after(first + loops).await;
    let [seconds, requests, calls, cpu] = std::array::from_fn(|index| (after[index] - before[index]) / (last - first));
    println!(
        "{name}: {seconds:.3} s a loop, {requests:.0} management requests, {calls:.0} calls to us, {cpu:.3} s of our CPU"
    );
    seconds
}

/// 16 pods, room for one worker on pv1-1, instant VMs, and cluster-autoscaler's default ten-second scan.
pub async fn full_host() {
    for name in ["ours", "built-in"] {
        let mut options = on_its_own_server().await;
        options.controllers.instant_vms = true;
        if name != "ours" {
            options.groups.iter_mut().for_each(|group| {
                group.deployment = json!({"metadata": {"annotations": fleet::capacity_annotations()}})
            });
        }
        let lab = Lab::start(options).await;
        lab.leave_room_for("pv1-1", 1);
        let (_scheduler, provider) = (lab.start_scheduler(), crate::serve(&lab, "admin-kubeconfig").await);
        lab.add_pending_pods(16).await;
        let (started, autoscaler) = (
            Instant::now(),
            autoscaler(
                &lab,
                (name == "ours").then_some(&provider.grpc),
                &["--scan-interval=10s"],
            ),
        );
        wait(async || autoscaler.scale_ups().await > 0.0 && lab.placed_pods().await == 16).await;
        let (placed, took) = (lab.placed_pods().await, started.elapsed());
        // A scale-up is counted when it ends, which can be after its pods are placed.
        autoscaler.wait_for_loops(1).await;
        println!(
            "{name}: {placed} of 16 pods placed after {took:.0?}; scans that scaled up: {}; doomed Machines: {}",
            autoscaler.scale_ups().await,
            lab.refused().len()
        );
    }
}
