//! A pool over three hosts that are drained, reopened and retired.

use std::process::Command;

use super::{apply, cluster_with};
use crate::{
    drains::{add_pod_with_a_tied_volume, assert_says},
    pools::{expect_host_groups, scan_until},
    spread::{HOSTS, on_three_hosts, sizes},
    support::*,
    upstream::Stack,
};

/// Pods that fill a worker each, so that cluster-autoscaler removes none.
fn pods(name: &str, replicas: usize, more: &str) -> String {
    format!(
        "
apiVersion: apps/v1
kind: ReplicaSet
metadata: {{name: {name}}}
spec:
  replicas: {replicas}
  selector: {{matchLabels: {{app: {name}}}}}
  template:
    metadata: {{labels: {{app: {name}}}}}
    spec:
      terminationGracePeriodSeconds: 0
      containers: [{{name: work, image: work.invalid, resources: {{requests: {{cpu: 1800m}}}}}}]
      {more}
"
    )
}

fn with_zones() -> Options {
    let mut options = on_three_hosts();
    options.controllers.ccm = Ccm::Capmox;
    options
}

async fn expect_at_rest(stack: &Stack<'_>, expected: [usize; 3]) {
    until(&format!("the hosts have {expected:?}"), async || {
        sizes(stack.lab) == expected && stack.provider.status().await["pools"][0]["moves"].is_null()
    })
    .await;
}

#[tokio::test]
#[ignore = "needs the real stack"]
async fn three_hosts_are_drained_and_reopened_in_turn_and_the_pool_ends_even() {
    let mut options = with_zones();
    options.groups[0].deployment["metadata"]["annotations"][MIN_SIZE] = "3".into();
    let (lab, _managers) = cluster_with(options).await;
    lab.kube.write(Write::pool_max_skew(1)).await;
    let stack = Stack::under_its_role(&lab, "shared-hosts", &[]).await;
    let _autoscaler = stack.autoscaler(&[]).await;
    until("it has its minimum", async || lab.ready_workers().await == 3).await;
    assert_eq!((sizes(&lab), lab.replicas(SOURCE).await), ([1, 1, 1], 0));
    apply(&lab, &pods("work", 3, "")).await;
    stack.expect_placed(3).await;

    for host in HOSTS {
        assert_says(&run(command(&lab, &["drain", host])).await, 0, &["1 of 1 moved"]);
        assert_says(&run(command(&lab, &["uncordon", host])).await, 0, &[]);
        expect_at_rest(&stack, [1, 1, 1]).await;
    }
    stack.expect_placed(3).await;
    assert_eq!(stack.provider.log().matches("to keep within pool-max-skew").count(), 3);
}

#[tokio::test]
#[ignore = "needs the real stack"]
async fn pods_with_a_zone_spread_or_a_tied_volume_cause_no_loop_of_moves() {
    let (lab, _managers) = cluster_with(with_zones()).await;
    let stack = Stack::under_its_role(&lab, "shared-hosts", &[]).await;
    let groups = expect_host_groups(&lab, &stack.provider, &HOSTS).await;
    let nodes = populate(&lab, &stack.provider, &groups[0], 3).await;
    add_pod_with_a_tied_volume(&lab, nodes[0].name()).await;
    lab.add_pod("beside-the-volume", 1800, Some(nodes[0].name())).await;
    let spread = "topologySpreadConstraints: [{maxSkew: 1, topologyKey: topology.kubernetes.io/zone, \
                  whenUnsatisfiable: DoNotSchedule, nodeTaintsPolicy: Honor, labelSelector: {matchLabels: {app: spread}}}]";
    apply(&lab, &pods("spread", 1, spread)).await;
    apply(&lab, &pods("free", 1, "")).await;
    stack.expect_placed(4).await;

    lab.kube.write(Write::pool_max_skew(1)).await;
    let autoscaler = stack.autoscaler(&[]).await;
    until("the free worker has moved", async || sizes(&lab)[0] == 2).await;
    stack.expect_placed(4).await;
    // One host has two more than another, so it would go on if it could.
    autoscaler.wait_for_loops(60).await;
    let mut at_rest = sizes(&lab);
    at_rest[1..].sort();
    assert_eq!(at_rest, [2, 0, 1]);
    let log = stack.provider.log();
    let moves = log.matches("to keep within pool-max-skew").count();
    assert_eq!((moves, log.matches(r#""action":"increase""#).count()), (1, 0));
}

#[tokio::test]
#[ignore = "needs the real stack"]
async fn the_printed_steps_clear_the_machines_of_a_host_that_was_removed() {
    let (lab, _managers) = cluster_with(on_three_hosts()).await;
    let stack = Stack::under_its_role(&lab, "shared-hosts", &[]).await;
    let groups = expect_host_groups(&lab, &stack.provider, &HOSTS).await;
    let survivor = populate(&lab, &stack.provider, &groups[1], 1).await.remove(0);
    lab.add_pod("busy", 1800, Some(survivor.name())).await;
    let stranded = populate(&lab, &stack.provider, &groups[2], 2).await;
    // A pod that no kubelet will ever end would hold a drain up.
    apply(&lab, &pods("stuck", 1, &format!("nodeName: {}", stranded[0].name()))).await;
    lab.pve().hosts.remove(HOSTS[2]);
    let _autoscaler = stack.autoscaler(&[]).await;

    let steps = eventually("doctor prints the steps", async || {
        let said = run(command(&lab, &["doctor"])).await.out;
        Some(
            said.split_once("If it is off for good, run: ")?
                .1
                .lines()
                .next()?
                .to_owned(),
        )
    })
    .await;
    assert_says(
        &run(command(&lab, &["drain", HOSTS[2]])).await,
        1,
        &["has left the PVE cluster"],
    );
    // Its folder is removed too early, and another guest takes one of its VMIDs.
    let vmid = vmid_of(&lab, stranded[0].name());
    lab.pve().guests.insert(vmid, Guest::running("payroll", HOSTS[0], GIB));

    let mut shell = Command::new("sh");
    shell
        .args(["-c", &steps])
        .env("KUBECONFIG", lab.path("admin-kubeconfig"))
        .env("HOME", lab.path(""));
    assert_says(&run(shell).await, 0, &[]);
    scan_until(&stack.provider, "its Machines, Nodes and group are gone", async || {
        lab.nodes(&groups[2]).await.is_empty() && lab.kube.get(DEPLOYMENTS, &groups[2]).await.is_none()
    })
    .await;
    assert_eq!(lab.spread().await, "pv1-2: 1 of v1.34.0");
    assert!(lab.pve().guests[&vmid].started.is_some());
    until("its metrics are gone", async || {
        stack.provider.metric("host_state", &[HOSTS[2]]).await.is_none()
    })
    .await;
}
