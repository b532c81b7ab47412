//! A ClusterClass's pool that an earlier release made, through our upgrade and a restore.

use std::{collections::BTreeSet, process::Command};

use pve_autoscaler::lab::{
    manifests::{CLUSTER, patched},
    process::supplied,
};

use super::{apply, cluster_class};
use crate::{
    pools::{expect_host_groups, scan_until},
    support::*,
    upgrades::{NEW, expect_upgraded},
    upstream::Stack,
};

const OWNED: &str = "topology.cluster.x-k8s.io/owned";
const PAUSED: &str = "cluster.x-k8s.io/paused";

async fn pause_cluster(lab: &Lab, paused: bool) {
    lab.kube
        .patch("clusters", CLUSTER, json!({"spec": {"paused": paused}}))
        .await;
}

fn has_condition(object: &Value, kind: &str, status: &str) -> bool {
    let conditions = object["status"]["conditions"].list_or_empty();
    conditions
        .iter()
        .any(|condition| condition["type"] == kind && condition["status"] == status)
}

/// As Velero does it: each object is made anew, with no UID, owner or status. The host groups come back paused, so
/// that the source has the first pick of the MachineSets.
async fn restore(lab: &Lab) {
    const RESTORED: [&str; 3] = [DEPLOYMENTS, "machinesets", "machines"];
    pause_cluster(lab, true).await;
    let mut backup = Vec::new();
    for plural in RESTORED {
        for object in lab.kube.list(plural).await {
            // The Machines' controller does not look at them for a pause alone.
            let name = object.name();
            lab.kube.annotate(plural, name, "lab.invalid/backup", Some("1")).await;
            until(&format!("{name} of {plural} is paused"), async || {
                has_condition(&lab.kube.get(plural, name).await.unwrap(), "Paused", "True")
            })
            .await;
        }
        backup.extend(lab.kube.list(plural).await.into_iter().map(|object| (plural, object)));
    }
    for (plural, object) in &backup {
        let name = object.name();
        lab.kube
            .write(Write {
                body: json!({"propagationPolicy": "Orphan"}),
                ..Write::delete(plural, name)
            })
            .await;
        until("its dependents have been let go", async || {
            let object = lab.kube.get(plural, name).await.unwrap_or_default();
            !object["metadata"]["finalizers"]
                .list_or_empty()
                .contains(&json!("orphan"))
        })
        .await;
        if lab.kube.get(plural, name).await.is_some() {
            lab.kube
                .patch(plural, name, json!({"metadata": {"finalizers": null}}))
                .await;
        }
    }
    for (plural, object) in backup {
        let is_a_host_group = plural == DEPLOYMENTS && pool::host_of(&object).is_some();
        let annotations = json!({PAUSED: is_a_host_group.then_some("")});
        let metadata =
            json!({"uid": null, "resourceVersion": null, "ownerReferences": null, "annotations": annotations});
        lab.kube
            .create(patched(object, &json!({"metadata": metadata, "status": null})))
            .await;
    }
    pause_cluster(lab, false).await;

    let source = cluster_class::workers(lab).await;
    until("the source has adopted what it can", async || {
        let sets = lab.kube.list("machinesets").await;
        let has_its_own = sets
            .iter()
            .any(|set| set["metadata"]["ownerReferences"][0]["name"] == source);
        has_its_own && lab.kube.get(DEPLOYMENTS, &source).await.unwrap()["status"]["observedGeneration"].is_number()
    })
    .await;
    for group in lab.of_host_groups(DEPLOYMENTS).await {
        lab.kube.annotate(DEPLOYMENTS, group.name(), PAUSED, None).await;
    }
}

/// With a worker on each of two hosts. The release has stopped by then.
async fn make_a_released_pool(lab: &Lab) {
    let mut release: Command = lab.command(&supplied("RELEASED_BIN"));
    let released = Provider::start(lab, release.arg("serve")).await;
    for group in expect_host_groups(lab, &released, &["pv1-1", "pv1-2"]).await {
        populate(lab, &released, &group, 1).await;
    }
}

async fn workers(lab: &Lab) -> BTreeSet<String> {
    let machines = lab.kube.list("machines").await;
    let living = machines.iter().filter(|machine| !machine.is_deleting());
    living.map(|machine| machine.name().to_owned()).collect()
}

#[tokio::test]
#[ignore = "needs the real stack and RELEASED_BIN"]
async fn a_released_cluster_class_pool_loses_no_worker_to_our_upgrade_and_a_restore() {
    let annotations = json!({MIN_SIZE: "0", MAX_SIZE: "20", POOL_HOSTS: "*"});
    let (lab, _managers) = cluster_class::cluster(annotations.clone()).await;
    let source = cluster_class::workers(&lab).await;
    make_a_released_pool(&lab).await;
    let before = workers(&lab).await;
    let exposed_sets = async || {
        let sets = lab.of_host_groups("machinesets").await;
        let marks = sets
            .iter()
            .map(|set| json!([set["metadata"]["labels"], set["metadata"]["finalizers"]]));
        marks
            .filter(|marks| marks.to_string().contains("topology.cluster.x-k8s.io"))
            .count()
    };
    assert_eq!(exposed_sets().await, 2);

    let stack = Stack::under_its_role(&lab, "pools", &[]).await;
    let provider = &stack.provider;
    scan_until(provider, "no set has the topology's labels or finalizer", async || {
        let machines = lab.of_host_groups("machines").await;
        assert!(
            machines
                .iter()
                .all(|machine| machine["metadata"]["labels"][OWNED] == ""),
            "a Machine lost its label"
        );
        exposed_sets().await == 0
    })
    .await;

    restore(&lab).await;
    expect_host_groups(&lab, provider, &["pv1-1", "pv1-2"]).await;
    until("both workers are ready", async || lab.ready_workers().await == 2).await;
    assert_eq!(
        (workers(&lab).await, lab.of_host_groups("machinesets").await.len()),
        (before, 2)
    );
    cluster_class::expect_health_check_of(&lab, &lab.of_host_groups("machines").await).await;

    // The topology must wait for the pool, so it counts as upgrading for as long as an old Machine is left.
    lab.controllers().kubelets_stopped = true;
    apply(&lab, &cluster_class::manifest(NEW, &annotations)).await;
    scan_until(provider, "the topology waits for the pool's Machines", async || {
        let cluster = lab.kube.get("clusters", CLUSTER).await.unwrap();
        let has_begun = lab.of_host_groups("machines").await.len() == 3;
        has_begun
            && has_condition(&cluster, "TopologyReconciled", "False")
            && cluster["status"].to_string().contains(&source)
    })
    .await;
    lab.controllers().kubelets_stopped = false;
    expect_upgraded(&lab, provider, NEW, 2).await;
    scan_until(provider, "the new Machines have the topology's labels", async || {
        let machines = lab.of_host_groups("machines").await;
        machines
            .iter()
            .all(|machine| machine["metadata"]["labels"][OWNED] == "")
    })
    .await;
    cluster_class::expect_health_check_of(&lab, &lab.of_host_groups("machines").await).await;
    assert_eq!(provider.status().await["problems"], json!([]));
}
