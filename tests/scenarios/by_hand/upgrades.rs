//! Workers that join from a Secret. Nothing boots: stand-ins register their Nodes as each distribution's kubelet does.

use super::*;
use crate::{attach::add_control_plane, release::Release, upstream::Stack};

const WORKER: &str = "machine: {type: worker, token: hunter2, nodeLabels: {generation: '1'}}\n";

/// `flags` gives those of `attach` for a generation of the Secret.
async fn lives_through_it_all(lab: &Lab, flags: impl Fn(u32) -> Vec<String>) {
    let attach_with =
        async |generation| attach(lab, &Vec::from_iter(flags(generation).iter().map(String::as_str))).await;
    let own_node = lab.kube.get("nodes", "master").await.unwrap();
    let release = Release::install(lab, "attached").await;
    attach_with(1).await;
    let stack = Stack::of(lab, release, &[]).await;
    let _autoscaler = stack.autoscaler(&[]).await;

    // Where each of two pods has a matched Machine to itself, those Machines.
    let busy_workers = async || {
        let (pods, machines) = (pods_of(lab, "work").await, lab.kube.list("machines").await);
        let has_a_pod = |machine: &Value| {
            let node = &machine["status"]["nodeRef"]["name"];
            node.is_string() && pods.iter().any(|pod| pod["spec"]["nodeName"] == *node)
        };
        (machines.len() == 2 && machines.iter().all(has_a_pod)).then_some(machines)
    };
    // The host groups are made one by one, and cluster-autoscaler takes what room there is.
    until("both hosts have room", async || {
        let status = as_admin(lab, &["status"]).await.out;
        status.lines().any(|line| {
            line.contains("Room:") && line.contains("on pv1-1") && line.contains("on pv1-2") && !line.contains("none")
        })
    })
    .await;
    deploy(lab, "work", 2, json!({"cpu": "600m"}), json!({})).await;
    let machines = eventually("both pods have a worker", &busy_workers).await;
    assert_ne!(pool::host_of(&machines[0]), pool::host_of(&machines[1]));
    assert_says(
        &as_admin(lab, &["status"]).await,
        0,
        &["No problems", "2 ready, 2 on v1.34.0"],
    );
    assert_says(&as_admin(lab, &["doctor"]).await, 0, &["errors: 0"]);

    attach_with(2).await;
    let is_new = |machine: &Value| machine["spec"]["bootstrap"]["dataSecretName"] == "join-2";
    until("both are replaced", async || {
        busy_workers().await.is_some_and(|machines| machines.iter().all(is_new))
    })
    .await;

    let drained = as_admin(lab, &["drain", "pv1-2", "--shared-namespace=default"]).await;
    assert_says(&drained, 0, &["pv1-2 is empty"]);
    eventually("both pods have a worker again", &busy_workers).await;

    kubectl(lab, &["delete", "deployment", "work"]).await;
    expect_no_worker(lab).await;
    let node = lab.kube.get("nodes", "master").await.unwrap();
    assert_eq!(
        [&node["spec"], &node["metadata"]["labels"]],
        [&own_node["spec"], &own_node["metadata"]["labels"]]
    );
}

async fn cluster_of(version: &str, os: &str) -> (Lab, Cluster) {
    let (lab, cluster) = Cluster::start(Kubelets::StandIns).await;
    // With no cloud controller manager, only Cluster API takes a Node away.
    lab.controllers().keeps_lost_nodes = true;
    add_control_plane(&lab, version, os).await;
    expect_untainted(&lab, "master").await;
    (lab, cluster)
}

#[tokio::test]
#[ignore = "needs the real stack"]
async fn workers_like_talos_get_their_provider_id_from_us() {
    let (lab, _cluster) = cluster_of(VERSION, "Talos (v1.12.0)").await;
    lab.controllers().ccm = Ccm::Absent;
    lab.controllers().no_startup_taint = true;
    lives_through_it_all(&lab, |generation| {
        let file = lab.write("worker.yaml", &WORKER.replace("'1'", &format!("'{generation}'")));
        vec![
            format!("--join-secret=join-{generation}"),
            format!("--join-file={file}"),
        ]
    })
    .await;
}

#[tokio::test]
#[ignore = "needs the real stack"]
async fn workers_like_k3s_bring_their_provider_id_and_their_taint() {
    let (lab, _cluster) = cluster_of("v1.34.3+k3s1", "Debian").await;
    lab.write("join-token", "hunter2\n");
    lives_through_it_all(&lab, |generation| vec![format!("--join-secret=join-{generation}")]).await;
}
