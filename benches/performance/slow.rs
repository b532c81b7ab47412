//! Increases and deletes through a slow management API server, with our provider and with the built-in one.

use std::time::{Duration, Instant};

use pve_autoscaler::lab::{Lab, ONE, TWO, kube::Object, until};
use serde_json::json;
use tokio::time;

use crate::{fleet, peers};

const PODS: usize = 16;
const WORKERS: u64 = 8;
const PATIENCE: Duration = Duration::from_secs(300);

pub async fn run() {
    for millis in [200, 500, 1000] {
        // Both spend their time waiting for replies, so they can share the machine.
        let (ours, built_in) = tokio::join!(up_and_down(true, millis), up_and_down(false, millis));
        println!("{millis} ms a request\n  ours: {ours}\n  built-in: {built_in}");
    }
}

/// Both clocks start when the pods come or go, with cluster-autoscaler already scanning.
async fn up_and_down(is_ours: bool, millis: u64) -> String {
    let mut options = peers::on_its_own_server().await;
    options.controllers.instant_vms = true;
    if !is_ours {
        for group in &mut options.groups {
            group.deployment = json!({"metadata": {"annotations": fleet::capacity_annotations()}});
        }
    }
    let lab = Lab::start(options).await;
    number_the_revisions(&lab).await;
    let _scheduler = lab.start_scheduler();
    let provider = if is_ours {
        Some(crate::serve(&lab, "kubeconfig").await)
    } else {
        None
    };
    // The built-in provider takes its cloud configuration for the management cluster's kubeconfig.
    let through_the_proxy = format!("--cloud-config={}", lab.path("kubeconfig"));
    let flags = Vec::from_iter((!is_ours).then_some(&*through_the_proxy));
    let autoscaler = peers::autoscaler(&lab, provider.as_ref().map(|provider| &*provider.grpc), &flags);
    autoscaler.wait_for_loops(2).await;

    lab.proxy.rules().latency = Duration::from_millis(millis);
    let requests_before = lab.proxy.count("") - lab.proxy.count("watch=");
    lab.add_pending_pods(PODS).await;

    let up = time_until(&lab, |replicas| replicas >= WORKERS).await;
    until("the pods are placed", async || lab.placed_pods().await == PODS).await;
    lab.kube.purge("pods").await;
    let down = time_until(&lab, |replicas| replicas == 0).await;
    let requests = lab.proxy.count("") - lab.proxy.count("watch=") - requests_before;
    format!("8 replicas after {up}, none after {down}, {requests} requests")
}

/// The stand-in controllers do not. The built-in provider would take that for a rollout, and never scale down.
async fn number_the_revisions(lab: &Lab) {
    until("each group has its MachineSet", async || {
        lab.kube.list("machinesets").await.len() == 2
    })
    .await;
    for set in lab.kube.list("machinesets").await {
        lab.kube
            .annotate(
                "machinesets",
                set.name(),
                "machinedeployment.clusters.x-k8s.io/revision",
                Some("1"),
            )
            .await;
    }
}

async fn time_until(lab: &Lab, is_reached: impl Fn(u64) -> bool) -> String {
    let started = Instant::now();
    loop {
        let replicas = lab.replicas(ONE).await + lab.replicas(TWO).await;
        if is_reached(replicas) {
            return format!("{:.1?}", started.elapsed());
        }
        if started.elapsed() > PATIENCE {
            return format!("more than {PATIENCE:?} (at {replicas})");
        }
        time::sleep(Duration::from_millis(100)).await;
    }
}
