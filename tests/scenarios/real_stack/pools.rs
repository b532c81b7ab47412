//! Pools, with a real cluster-autoscaler scanning and the provider under the chart's own Role.

use super::{apply, cluster_class, cluster_with, managers::Managers};
use crate::{
    pools::{expect_host_groups, expect_no_leftovers},
    support::*,
    upgrades::{NEW, expect_upgraded, upgrade_of},
    upstream::Stack,
};

const HOSTS: [&str; 2] = ["pv1-1", "pv1-2"];

/// Eight pods that fill a worker each, and a budget that lets none of them be evicted.
const GUARDED_PODS: &str = r#"
apiVersion: apps/v1
kind: ReplicaSet
metadata: {name: guarded}
spec:
  replicas: 8
  selector: {matchLabels: {app: guarded}}
  template:
    metadata: {labels: {app: guarded}}
    spec:
      terminationGracePeriodSeconds: 0
      containers: [{name: work, image: work.invalid, resources: {requests: {cpu: 1800m}}}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: guarded}
spec:
  minAvailable: 8
  selector: {matchLabels: {app: guarded}}
"#;

async fn cluster_with_a_pool() -> (Lab, Managers) {
    let (lab, managers) = cluster_with(Options::with_a_source(Flavour::Current)).await;
    lab.kube.write(Write::pool_hosts(Some("*"))).await;
    (lab, managers)
}

#[tokio::test]
#[ignore = "needs the real stack"]
async fn one_annotation_gives_four_and_four_then_one_and_seven_and_uses_a_new_host() {
    let (lab, _managers) = cluster_with_a_pool().await;
    let stack = Stack::under_its_role(&lab, "pools", &[]).await;
    let sixteen_pods_give = async |spread: &str| {
        // The pods are all pending before it starts, so that one scan sees them together.
        lab.add_pending_pods(16).await;
        let _autoscaler = stack.autoscaler(&[]).await;
        stack.expect_placed(16).await;
        assert_eq!(lab.spread().await, spread);
        lab.kube.purge("pods").await;
        until("the pool is empty", async || lab.spread().await.is_empty()).await;
    };

    let groups = expect_host_groups(&lab, &stack.provider, &HOSTS).await;
    sixteen_pods_give("pv1-1: 4 of v1.34.0, pv1-2: 4 of v1.34.0").await;

    lab.leave_room_for("pv1-1", 1);
    expect_limit(&stack.provider, &groups[0], "reservable-memory", 1).await;
    sixteen_pods_give("pv1-1: 1 of v1.34.0, pv1-2: 7 of v1.34.0").await;

    lab.leave_room_for("pv1-2", 0);
    lab.pve().join(3);
    expect_limit(&stack.provider, &groups[1], "reservable-memory", 0).await;
    expect_host_groups(&lab, &stack.provider, &["pv1-1", "pv1-2", "pv1-3"]).await;
    sixteen_pods_give("pv1-1: 1 of v1.34.0, pv1-3: 7 of v1.34.0").await;
    assert!(!stack.provider.log().contains("machine-failed"));
}

/// Grows a pool to eight busy workers, fills a host, and sees the upgrade that `edit` begins through to its end.
async fn upgrade_eight_workers(stack: &Stack<'_>, edit: impl Future<Output = ()>) {
    let Stack { lab, provider, .. } = stack;
    expect_host_groups(lab, provider, &HOSTS).await;
    apply(lab, GUARDED_PODS).await;
    let _autoscaler = stack.autoscaler(&[]).await;
    stack.expect_placed(8).await;
    until("the workers are ready", async || lab.ready_workers().await == 8).await;
    lab.leave_room_for("pv1-1", 0);
    let pod_names = async || Vec::from_iter(lab.kube.list("pods").await.iter().map(|pod| pod.name().to_owned()));
    let pods = pod_names().await;

    edit.await;
    let upgrade = eventually("the upgrade waits for the budget", async || {
        assert!(lab.ready_workers().await >= 8);
        Some(upgrade_of(provider).await).filter(|upgrade| upgrade["waitingFor"] == "disruption-budget")
    })
    .await;
    assert!(upgrade["detail"].text().contains("default/guarded-"), "{upgrade}");
    assert_eq!(pod_names().await, pods);

    apply(lab, &GUARDED_PODS.replace("minAvailable: 8", "minAvailable: 7")).await;
    expect_upgraded(lab, provider, NEW, 8).await;
    stack.expect_placed(8).await;
    assert!(!provider.log().contains("machine-failed"));
}

#[tokio::test]
#[ignore = "needs the real stack"]
async fn an_upgrade_with_one_host_full_keeps_eight_ready_and_honours_a_budget() {
    let (lab, _managers) = cluster_with_a_pool().await;
    let stack = Stack::under_its_role(&lab, "pools", &[]).await;
    upgrade_eight_workers(&stack, async {
        lab.kube.write(Write::pool_version(NEW)).await;
    })
    .await;
}

#[tokio::test]
#[ignore = "needs the real stack"]
async fn the_same_upgrade_works_from_a_cluster_class_whose_health_check_covers_the_pool() {
    let annotations = json!({MIN_SIZE: "0", MAX_SIZE: "20", POOL_HOSTS: "*"});
    let (lab, _managers) = cluster_class::cluster(annotations.clone()).await;
    let source = cluster_class::workers(&lab).await;
    let stack = Stack::under_its_role(&lab, "pools", &[]).await;
    upgrade_eight_workers(&stack, apply(&lab, &cluster_class::manifest(NEW, &annotations))).await;
    cluster_class::expect_health_check_of(&lab, &lab.of_host_groups("machines").await).await;
    assert_eq!(lab.replicas(&source).await, 0);
    // The full host has sent workers to the other, which may leave that one with most of them.
    let mut problems = stack.provider.status().await["problems"].list().to_vec();
    problems.retain(|problem| problem["code"] != "pool-concentrated");
    assert_eq!(problems, [] as [Value; 0]);
}

#[tokio::test]
#[ignore = "needs the real stack"]
async fn an_image_that_never_joins_costs_no_old_worker_and_a_revert_leaves_nothing() {
    let (lab, _managers) = cluster_with_a_pool().await;
    lab.kube.annotate(DEPLOYMENTS, SOURCE, MIN_SIZE, Some("2")).await;
    let stack = Stack::under_its_role(&lab, "pools", &["--replacement-timeout=30s"]).await;
    let provider = &stack.provider;
    // Until then the source is an ordinary group, and would be given the minimum.
    expect_host_groups(&lab, provider, &HOSTS).await;
    let _autoscaler = stack.autoscaler(&[]).await;
    until("the pool has its minimum", async || lab.ready_workers().await == 2).await;
    let everything = async || {
        let mut names = Vec::new();
        for plural in [
            DEPLOYMENTS,
            "machines",
            "proxmoxmachines",
            "proxmoxmachinetemplates",
            "nodes",
        ] {
            names.extend(
                lab.kube
                    .list(plural)
                    .await
                    .iter()
                    .map(|object| object.name().to_owned()),
            );
        }
        (
            names,
            lab.of_host_groups("machinesets").await.len(),
            lab.pve().guests.len(),
        )
    };
    let before = everything().await;

    lab.controllers().broken_version = Some(NEW.into());
    lab.kube.write(Write::pool_version(NEW)).await;
    expect_problem(provider, "replacement-failed").await;
    lab.kube.write(Write::pool_version("v1.34.0")).await;
    expect_upgraded(&lab, provider, "v1.34.0", 2).await;
    expect_no_leftovers(&lab, provider, pool::BOOTSTRAP).await;
    until("all is as it was", async || everything().await == before).await;
}
