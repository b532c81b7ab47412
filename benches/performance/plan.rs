//! What the `plan` command costs.

use std::{fs, process::Stdio};

use pve_autoscaler::lab::{Lab, kube::Object, until};
use serde_json::json;

use crate::{Binary, pools};

/// Each pool has one worker on each host.
pub async fn run() {
    for (pools, hosts) in [(5, 24), (10, 50)] {
        let workers = pools * hosts as usize;
        let mut lab = Lab::start(pools::options(pools, hosts)).await;
        let provider = crate::serve(&lab, "kubeconfig").await;
        until("every host group exists", async || {
            provider.refresh().await.unwrap();
            provider.groups().await.len() == pools + workers
        })
        .await;
        drop(provider);
        for group in lab.of_host_groups("machinedeployments").await {
            lab.kube
                .patch("machinedeployments", group.name(), json!({"spec": {"replicas": 1}}))
                .await;
        }
        until("the workers have joined", async || lab.ready_workers().await == workers).await;
        lab.settle().await;
        lab.freeze().await;

        for binary in Binary::all() {
            let mut plan = lab.command(&binary.path);
            // The lab's own interval is a fiftieth of the default.
            plan.env_remove("PVE_AUTOSCALER_PVE_POLL_INTERVAL");
            plan.arg("plan").stdout(Stdio::null());
            let before = cpu_seconds_of_children();
            let status = tokio::task::spawn_blocking(move || plan.status())
                .await
                .unwrap()
                .unwrap();
            assert!(status.success());
            let seconds = cpu_seconds_of_children() - before;
            println!(
                "{hosts} hosts, {pools} pools and {workers} workers, with {}: {seconds:.2} s of CPU",
                binary.name
            );
        }
    }
}

/// Of those that have been waited for.
fn cpu_seconds_of_children() -> f64 {
    crate::footprint::seconds_in(&fs::read_to_string("/proc/self/stat").unwrap(), 13)
}
