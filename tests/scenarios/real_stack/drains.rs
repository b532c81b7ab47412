//! A drain of two clusters, each with its own provider and its own real cluster-autoscaler.

use pve_autoscaler::lab::autoscaler::Autoscaler;

use super::cluster_with;
use crate::{
    drains::{assert_says, workers_on},
    pools::scan_until,
    support::*,
    upstream::Stack,
};

const CLUSTERS: [&str; 2] = ["lab1", "team1"];
/// Each cluster's minimum. Its workers are idle, so cluster-autoscaler takes any that it is allowed to.
const WORKERS: usize = 4;

/// The chart's one release is `lab1`'s. Both see the same API server, so this one keeps off that one's lease and status.
fn autoscaler_of_neighbour(lab: &Lab, provider: &Provider) -> Autoscaler {
    let config = lab.write(
        "team1-cloud-config.yaml",
        &format!("address: {}\ngrpc_timeout: 20s\n", provider.grpc),
    );
    let flags = [
        format!("--cloud-config={config}"),
        format!("--kubeconfig={}", lab.path("admin-kubeconfig")),
    ];
    let overrides = [
        "--cloud-provider=externalgrpc",
        "--leader-elect=false",
        "--write-status-configmap=false",
        "--enforce-node-group-min-size",
        "--startup-taint=node.cluster.x-k8s.io/uninitialized",
    ];
    Autoscaler::start(lab, &flags, &overrides)
}

async fn run_and_lose_no_worker(lab: &Lab, args: &[&str]) -> Ran {
    let watching = until("the command ends", async || {
        for cluster in CLUSTERS {
            let ready = lab.ready_workers_of(cluster).await;
            assert!(ready >= WORKERS, "{cluster} has only {ready} ready workers");
        }
        false
    });
    tokio::select! {
        ran = run(command(lab, args)) => ran,
        () = watching => unreachable!(),
    }
}

#[tokio::test]
#[ignore = "needs the real stack"]
async fn one_drain_empties_a_host_of_two_clusters_and_a_rebalance_brings_each_back() {
    let mut options = Options::with_pools(Flavour::Current, &["team1"]);
    options.groups[0].deployment["metadata"]["annotations"][MIN_SIZE] = WORKERS.to_string().into();
    let (lab, _managers) = cluster_with(options).await;
    let stack = Stack::under_its_role(&lab, "shared-hosts", &[]).await;
    let theirs = serve_sharing(&lab, "team1", &[]).await;
    let providers = [&stack.provider, &theirs];
    for provider in providers {
        scan_until(provider, "it has its host groups", async || {
            provider.groups().await.len() == 3
        })
        .await;
    }
    let _autoscalers = [stack.autoscaler(&[]).await, autoscaler_of_neighbour(&lab, &theirs)];
    for cluster in CLUSTERS {
        until("it has its minimum", async || {
            lab.ready_workers_of(cluster).await == WORKERS
        })
        .await;
    }
    let spread = || [workers_on(&lab, "pv1-1"), workers_on(&lab, "pv1-2")];
    assert_eq!(spread(), [4, 4]);

    assert_says(
        &run_and_lose_no_worker(&lab, &["drain", "pv1-2", "--shared-namespace=default"]).await,
        0,
        &["4 of 4 moved", "pv1-2 is empty"],
    );
    assert_eq!(spread(), [8, 0]);

    assert_says(
        &run_and_lose_no_worker(&lab, &["uncordon", "pv1-2", "--shared-namespace=default"]).await,
        0,
        &[],
    );
    for provider in providers {
        until("the drain is wound up", async || {
            provider.status().await["pools"][0]["moves"].is_null()
        })
        .await;
    }
    for args in [
        &["rebalance", SOURCE][..],
        &[
            "rebalance",
            "team1-workers",
            "--cluster-name=team1",
            "-n=team1",
            "--shared-namespace=default",
        ],
    ] {
        assert_says(&run_and_lose_no_worker(&lab, args).await, 0, &["is rebalanced"]);
    }
    assert_eq!(spread(), [4, 4]);
    for log in providers.map(Provider::log) {
        let asked_for = |action: &str| log.matches(&format!(r#""action":"{action}""#)).count();
        assert_eq!(
            [asked_for("increase"), asked_for("delete")],
            [2, 0],
            "only the minimum was asked for"
        );
        assert!(!log.contains("machine-failed"));
    }
}
