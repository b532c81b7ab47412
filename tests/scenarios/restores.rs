//! Pools under other tools: restored without owner references, kept by Flux, and ended.

use pve_autoscaler::lab::manifests::{CLUSTER, CLUSTER_LABEL, DEPLOYMENT_LABEL};

use crate::{
    drains::{assert_says, run_with},
    pools::{expect_no_leftovers, scan_until, start_pool},
    support::*,
    upgrades::pool_of,
};

const TEAM: &str = "example.com/team";

/// As a topology's does, its selector names no MachineDeployment.
fn with_a_broad_source() -> Options {
    let mut options = Options::with_a_source(Flavour::Current);
    let spec = &mut options.groups[0].deployment["spec"];
    spec["selector"] = json!({"matchLabels": {CLUSTER_LABEL: CLUSTER, DEPLOYMENT_LABEL: null, TEAM: "shop"}});
    spec["template"]["metadata"] = json!({"labels": {TEAM: "shop"}});
    options
}

async fn drop_the_owners_of_sets(lab: &Lab) {
    for set in lab.kube.list("machinesets").await {
        lab.kube
            .patch(
                "machinesets",
                set.name(),
                json!({"metadata": {"ownerReferences": null}}),
            )
            .await;
    }
}

#[tokio::test]
async fn a_pool_that_a_release_made_is_mended_and_then_survives_a_restore() {
    let (lab, provider, groups) = start_pool(with_a_broad_source(), &[]).await;
    drop(provider);
    let as_released = json!({
        "metadata": {"annotations": {"pve-autoscaler/machine-labels": null}},
        "spec": {"replicas": 1, "selector": {"matchLabels": {DEPLOYMENT_LABEL: null}}, "template": {"metadata": {"labels": {TEAM: "shop"}}}},
    });
    for group in &groups {
        lab.kube.patch(DEPLOYMENTS, group, as_released.clone()).await;
        lab.reach(group, 1).await;
    }
    let labelled = async |plural| {
        let objects = lab.of_host_groups(plural).await;
        objects
            .iter()
            .filter(|object| object["metadata"]["labels"][TEAM] == "shop")
            .count()
    };
    until("the sets can be adopted", async || labelled("machinesets").await == 2).await;

    let provider = serve(&lab, &[]).await;
    scan_until(&provider, "they cannot", async || labelled("machinesets").await == 0).await;
    populate(&lab, &provider, &groups[0], 2).await;
    scan_until(&provider, "a new Machine has the label too", async || {
        labelled("machines").await == 3
    })
    .await;

    drop_the_owners_of_sets(&lab).await;
    lab.settle().await;
    for set in lab.of_host_groups("machinesets").await {
        assert!(
            set.name()
                .starts_with(set["metadata"]["ownerReferences"][0]["name"].text())
        );
        assert_ne!(set["metadata"]["ownerReferences"][0]["name"], SOURCE);
    }
    assert_eq!((lab.ready_workers().await, lab.removed()), (3, Vec::new()));
    assert_eq!(provider.status().await["problems"], json!([]));
}

#[tokio::test]
async fn rebalance_takes_an_ended_pools_workers_back_to_its_source() {
    let (lab, provider, _) = pool_of([1, 2], Flavour::Current, &[]).await;
    lab.kube.write(Write::pool_hosts(None)).await;
    let problem = expect_problem(&provider, "pool-abandoned").await;
    assert!(
        problem["fix"].text().contains("`pve-autoscaler rebalance workers`"),
        "{problem}"
    );

    let ran = run_with(&lab, &[(CLUSTER, &provider)], &["rebalance", SOURCE]).await;
    assert_says(&ran, 0, &["That leaves 3 on pv1-1", "moved back to its source"]);
    scan_until(&provider, "only the source is left, with no note on it", async || {
        let groups = lab.kube.list(DEPLOYMENTS).await;
        let annotations = groups[0]["metadata"]["annotations"].to_string();
        let has_a_note = annotations.replace(pool::LAST_NODE, "").contains("pve-autoscaler/");
        groups.len() == 1 && !has_a_note
    })
    .await;
    expect_no_leftovers(&lab, &provider, pool::BOOTSTRAP).await;
    assert_eq!((lab.replicas(SOURCE).await, lab.ready_workers().await), (3, 3));
}

#[tokio::test]
async fn under_flux_doctor_advises_manifest_lines_and_no_kubectl_annotate() {
    let mut options = Options::with_a_source(Flavour::Current);
    let labels = json!({"kustomize.toolkit.fluxcd.io/name": "clusters"});
    options.groups[0].deployment["metadata"] =
        json!({"labels": labels, "annotations": {MIN_SIZE: null, MAX_SIZE: null}});
    let lab = Lab::start(options).await;
    let ran = run(command(&lab, &["doctor"])).await;
    assert_says(
        &ran,
        1,
        &[
            "In Git, add to the metadata.annotations of workers",
            r#"pve-autoscaler/pool-hosts: "*""#,
        ],
    );
    assert!(!ran.out.contains("annotate machinedeployment"), "{}", ran.out);
}
