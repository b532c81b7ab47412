//! When the provider works unasked, and what it says when that fails.

use pve_autoscaler::lab::caller::Caller;

use crate::{pools::*, support::*, upgrades::*};

async fn is_upgraded(lab: &Lab, workers: usize) -> bool {
    let machines = lab.of_host_groups("machines").await;
    machines.len() == workers && machines.iter().all(|machine| machine["spec"]["version"] == NEW)
}

#[tokio::test]
async fn an_upgrade_needs_no_further_scan() {
    let (lab, _provider, _) = pool_of([2, 2], Flavour::Current, &[]).await;
    lab.kube.write(Write::pool_version(NEW)).await;
    until("every worker is replaced", async || is_upgraded(&lab, 4).await).await;
}

#[tokio::test]
async fn nothing_is_written_once_cluster_autoscaler_has_hung_up() {
    let (lab, provider, _) = pool_of([1, 0], Flavour::Current, &[]).await;
    let open_files = async || provider.metric("process_open_fds", &[]).await.unwrap();
    let leader = Caller::new(&provider.grpc, None);
    leader.refresh().await.unwrap();
    let while_connected = open_files().await;
    drop(leader);
    until("its connection has closed", async || {
        open_files().await < while_connected
    })
    .await;

    let writes = || lab.proxy.count("PATCH ") + lab.proxy.count("POST */machinedeployments");
    let before = writes();
    lab.kube.write(Write::pool_version(NEW)).await;
    until("it has seen the upgrade", async || {
        !upgrade_of(&provider).await.is_null()
    })
    .await;
    let snapshots = async || provider.metric("snapshot_build_seconds_count", &[]).await.unwrap();
    let seen_at = snapshots().await;
    until("it has had many chances", async || snapshots().await > seen_at + 10.0).await;
    assert_eq!(writes(), before);

    provider.refresh().await.unwrap();
    until("the next leader's scan has set it going", async || {
        is_upgraded(&lab, 1).await
    })
    .await;
}

#[tokio::test]
async fn an_upgrade_whose_patches_are_refused_says_so_and_goes_on_once_they_are_not() {
    let (lab, provider, _) = pool_of([1, 0], Flavour::Current, &[]).await;
    lab.proxy.always(SCALE, 403);
    lab.kube.write(Write::pool_version(NEW)).await;
    expect_problem(&provider, "write-failed").await;
    assert_eq!(upgrade_of(&provider).await["waitingFor"], "write");
    until("an Event says why", async || {
        json!(lab.kube.list("events").await)
            .to_string()
            .contains("cannot write to Kubernetes")
    })
    .await;

    lab.proxy.rules().always.clear();
    scan_until(&provider, "it is over", async || {
        is_upgraded(&lab, 1).await && provider.status().await["problems"] == json!([])
    })
    .await;
}

#[tokio::test]
async fn an_event_that_fails_costs_no_other() {
    let (lab, provider) = start().await;
    // The Events of the next two increases wait behind this one, and so make one batch.
    let mut first = lab.proxy.hold("POST */events");
    provider.increase(ONE, 1).await.unwrap();
    first.arrived().await;
    provider.increase(ONE, 1).await.unwrap();
    provider.increase(TWO, 1).await.unwrap();
    lab.proxy.once("POST */events", Fault::Answer(422));
    first.release();
    until("the last is recorded", async || {
        lab.kube
            .list("events")
            .await
            .iter()
            .any(|event| event["regarding"]["name"] == TWO)
    })
    .await;
}

#[tokio::test]
async fn a_policy_that_guards_one_node_leaves_no_other_open_to_eviction() {
    let (lab, provider, nodes) = start_with_workers(2).await;
    let [guarded, other] = [nodes[0].name(), nodes[1].name()];
    lab.proxy.rules().denied.push(format!("PATCH */nodes/{guarded}"));
    lab.kube.create(local_volume(guarded)).await;
    scan_until(&provider, "the refusal is a problem", async || {
        provider.metric("problems", &["keeping-failed"]).await.is_some()
    })
    .await;
    lab.kube.create(local_volume(other)).await;
    crate::keeping::expect_kept(&lab, &provider, other, "local-volume").await;
}
