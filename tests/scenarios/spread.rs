//! A pool over three hosts: kept even, and growing whichever host goes.

use pve_autoscaler::lab::{manifests::CLUSTER, pve::Store};

use crate::{
    drains::{CONFIG_MAP, assert_says, run_with, workers_on},
    pools::{expect_host_groups, scan_until},
    support::*,
    upgrades::NEW,
};

pub const HOSTS: [&str; 3] = ["pv1-1", "pv1-2", "pv1-3"];

pub fn on_three_hosts() -> Options {
    let mut options = Options::with_pools(Flavour::Current, &[]);
    options.pve.join(3);
    options
}

pub fn sizes(lab: &Lab) -> [usize; 3] {
    HOSTS.map(|host| workers_on(lab, host))
}

#[tokio::test]
async fn a_pile_is_a_problem_until_pool_max_skew_has_spread_it() {
    let lab = Lab::start(on_three_hosts()).await;
    let provider = serve(&lab, &[]).await;
    let groups = expect_host_groups(&lab, &provider, &HOSTS).await;
    populate(&lab, &provider, &groups[1], 3).await;
    expect_problem(&provider, "pool-concentrated").await;
    assert_eq!(provider.metric("pool_host_machines", &["pv1-2"]).await, Some(3.0));
    assert_says(
        &run(command(&lab, &["plan"])).await,
        0,
        &["3 of 3 (100%) from pool workers"],
    );

    lab.kube.write(Write::pool_max_skew(1)).await;
    scan_until(&provider, "it is even", async || {
        assert!(lab.ready_workers().await >= 3);
        sizes(&lab) == [1, 1, 1] && provider.status().await["pools"][0]["moves"].is_null()
    })
    .await;
    assert_eq!(
        (lab.removed().len(), provider.status().await["problems"].take()),
        (2, json!([]))
    );
}

#[tokio::test]
async fn every_pool_is_rebalanced_at_once_after_a_drain() {
    let mut options = Options::with_pools(Flavour::Current, &[]);
    let mut second = pool::source(Flavour::Current, "more-workers", pool::BOOTSTRAP);
    second.deployment["metadata"] = json!({"annotations": {POOL_HOSTS: "*"}});
    options.groups.push(second);
    let lab = Lab::start(options).await;
    let provider = serve(&lab, &[]).await;
    for group in expect_host_groups(&lab, &provider, &["pv1-1", "pv1-2"].repeat(2)).await {
        populate(&lab, &provider, &group, 1).await;
    }
    let providers = [(CLUSTER, &provider)];
    for (args, phrase) in [
        (&["drain", "pv1-2"][..], "2 of 2 moved"),
        (&["uncordon", "pv1-2"], "is open"),
        (&["rebalance", "--all"], "Pool more-workers is rebalanced"),
    ] {
        assert_says(&run_with(&lab, &providers, args).await, 0, &[phrase]);
    }
    assert_eq!(sizes(&lab), [2, 2, 0]);
    let labels = &lab.kube.get("configmaps", CONFIG_MAP).await.unwrap()["metadata"]["labels"];
    assert_eq!(labels["clusterctl.cluster.x-k8s.io/move"], "");
}

#[tokio::test]
async fn with_the_templates_host_down_a_restart_and_a_new_version_the_pool_grows_from_a_copy() {
    let mut options = on_three_hosts();
    options.pve.add_shared_store("ceph", &Store::ceph(500 * GIB));
    options.pve.guest(101).store = "ceph".into();
    options.pve.guests.remove(&9103);
    let lab = Lab::start(options).await;
    let provider = serve(&lab, &[]).await;
    let before = expect_host_groups(&lab, &provider, &HOSTS).await;
    let warning = "pool workers cannot grow on pv1-3 while pv1-1 is down";
    for args in [&["doctor"][..], &["plan"], &["drain", "pv1-1", "--dry-run"]] {
        assert_says(&run(command(&lab, args)).await, 0, &[warning]);
    }

    drop(provider);
    lab.pve().host("pv1-1").online = false;
    lab.endpoints["pv1-1"].set(Mode::Dead);
    lab.kube.write(Write::pool_version(NEW)).await;
    let provider = serve(&lab, &[]).await;
    let group = eventually("pv1-2 has a new group with room", async || {
        provider.refresh().await.unwrap();
        let status = provider.status().await;
        let mut hosts = status["pools"][0]["hosts"].list().iter();
        let host = hosts.find(|host| host["name"] == "pv1-2")?;
        (host["planned"] == false && host["headroom"].number() > 0).then(|| host["group"].text().to_owned())
    })
    .await;
    provider.increase(&group, 1).await.unwrap();
    lab.reach(&group, 1).await;
    assert_eq!(lab.spread().await, "pv1-2: 1 of v1.34.1");
    assert!(
        lab.kube.get(DEPLOYMENTS, &before[2]).await.is_some(),
        "it has no successor"
    );
}
