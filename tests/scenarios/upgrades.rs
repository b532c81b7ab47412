//! A pool's upgrade, from the edit of its source to the last old Machine.

use crate::{pools::*, support::*};

pub const NEW: &str = "v1.34.1";

pub async fn pool_of(sizes: [usize; 2], flavour: Flavour, flags: &[&str]) -> (Lab, Provider, Vec<String>) {
    let (lab, provider, groups) = start_pool(Options::with_a_source(flavour), flags).await;
    for (group, size) in groups.iter().zip(sizes) {
        populate(&lab, &provider, group, size).await;
    }
    (lab, provider, groups)
}

pub async fn upgrade_of(provider: &Provider) -> Value {
    provider.status().await["pools"][0]["upgrade"].take()
}

/// Scans until every Machine is of this version and the pool is at rest. All along, enough workers must be ready.
pub async fn expect_upgraded(lab: &Lab, provider: &Provider, version: &str, least_ready: usize) {
    let outdated = async || {
        let ready = lab.ready_workers().await;
        assert!(ready >= least_ready, "only {ready} workers are ready");
        let machines = lab.of_host_groups("machines").await;
        machines
            .iter()
            .filter(|machine| machine["spec"]["version"] != version)
            .count()
    };
    // Each Machine has the lab's whole patience, as the real managers take half a minute for one.
    for left in (0..outdated().await).rev() {
        scan_until(provider, "one more Machine is replaced", async || {
            outdated().await <= left
        })
        .await;
    }
    scan_until(provider, "the upgrade is over", async || {
        let groups = lab.of_host_groups(DEPLOYMENTS).await;
        let is_done = |group: &Value| {
            group["spec"]["template"]["spec"]["version"] == version
                && group["metadata"]["annotations"][pool::REPLACING].is_null()
        };
        outdated().await == 0 && groups.iter().all(is_done)
    })
    .await;
    expect_no_leftovers(lab, provider, pool::BOOTSTRAP).await;
}

#[tokio::test]
async fn with_one_host_full_no_capacity_is_lost() {
    for flavour in [Flavour::Current, Flavour::Legacy] {
        let (lab, provider, _) = pool_of([2, 2], flavour, &[]).await;
        lab.leave_room_for("pv1-1", 0);
        lab.kube.write(Write::pool_version(NEW)).await;
        expect_upgraded(&lab, &provider, NEW, 4).await;
        assert_eq!(
            (lab.ready_workers().await, lab.removed().len(), lab.refused()),
            (4, 4, Vec::new())
        );
        scan_until(&provider, "there are Events", async || {
            let events = lab.kube.list("events").await;
            ["UpgradeStarted", "Replacing", "UpgradeFinished"]
                .iter()
                .all(|reason| events.iter().any(|event| event["reason"] == *reason))
        })
        .await;
    }
}

#[tokio::test]
async fn with_no_room_it_waits_until_an_old_machine_may_go_first() {
    let (lab, provider, _) = pool_of([1, 1], Flavour::Current, &[]).await;
    for host in ["pv1-1", "pv1-2"] {
        lab.leave_room_for(host, 0);
    }
    lab.kube.write(Write::pool_version(NEW)).await;
    scan_until(&provider, "it waits for room", async || {
        upgrade_of(&provider).await["waitingFor"] == "room"
    })
    .await;
    assert_eq!(lab.removed(), Vec::<String>::new());

    lab.kube
        .patch(DEPLOYMENTS, SOURCE, json!({"spec": Flavour::Current.strategy(1, 1)}))
        .await;
    expect_upgraded(&lab, &provider, NEW, 1).await;
    assert_eq!(
        (lab.spread().await.as_str(), lab.refused()),
        ("pv1-1: 1 of v1.34.1, pv1-2: 1 of v1.34.1", Vec::new())
    );
}

#[tokio::test]
async fn a_blocked_drain_is_named_and_a_restart_goes_on_from_it() {
    let (lab, provider, groups) = pool_of([2, 0], Flavour::Current, &[]).await;
    let old = lab.machines(&groups[0]).await;
    lab.controllers().undrainable = old.iter().map(|machine| machine.name().to_owned()).collect();
    lab.kube.write(Write::pool_version(NEW)).await;
    scan_until(&provider, "it waits for the budget", async || {
        upgrade_of(&provider).await["waitingFor"] == "disruption-budget"
    })
    .await;
    let status = run(command(&lab, &["status"])).await.out;
    for shown in [status, provider.get("/").await.1] {
        assert!(
            shown.contains("1 up to date and 2 to replace") && shown.contains("guarded"),
            "{shown}"
        );
    }

    let timeout = json!({"spec": {"template": {"spec": {"deletion": {"nodeDrainTimeoutSeconds": 60}}}}});
    lab.kube.patch(DEPLOYMENTS, SOURCE, timeout).await;
    scan_until(&provider, "a drain timeout reaches the outdated group", async || {
        lab.kube.get(DEPLOYMENTS, &groups[0]).await.unwrap()["spec"]
            .to_string()
            .contains("nodeDrainTimeoutSeconds")
    })
    .await;

    drop(provider);
    let provider = serve(&lab, &[]).await;
    lab.controllers().undrainable.clear();
    expect_upgraded(&lab, &provider, NEW, 2).await;
    assert_eq!(lab.spread().await, "pv1-1: 2 of v1.34.1");
}

#[tokio::test]
async fn an_image_that_never_joins_costs_no_old_worker_and_a_revert_leaves_nothing() {
    let (lab, provider, groups) = pool_of([2, 0], Flavour::Current, &["--replacement-timeout=2s"]).await;
    let old = lab.machines(&groups[0]).await;
    lab.controllers().broken_version = Some(NEW.into());
    lab.kube.write(Write::pool_version(NEW)).await;
    scan_until(&provider, "it backs off", async || {
        upgrade_of(&provider).await["waitingFor"] == "retry"
    })
    .await;
    let problem = expect_problem(&provider, "replacement-failed").await;
    assert!(problem["message"].text().contains("no ready Node"), "{problem}");

    lab.kube.write(Write::pool_version("v1.34.0")).await;
    expect_upgraded(&lab, &provider, "v1.34.0", 2).await;
    assert_eq!(lab.of_host_groups("machines").await, old);
    assert_eq!(expect_host_groups(&lab, &provider, &["pv1-1", "pv1-2"]).await, groups);
}

/// A topology or a chart deletes it within seconds of moving on.
#[tokio::test]
async fn an_outdated_group_does_not_need_the_sources_old_bootstrap_template() {
    let (lab, provider, groups) = pool_of([1, 0], Flavour::Current, &[]).await;
    let mut next = pool::bootstrap_template(Flavour::Current, pool::BOOTSTRAP, "sync");
    next["metadata"]["name"] = "next".into();
    lab.kube.create(next).await;
    let moved_on = json!({"spec": {"template": {"spec": {"bootstrap": {"configRef": {"name": "next"}}}}}});
    lab.kube.patch(DEPLOYMENTS, SOURCE, moved_on).await;
    lab.kube.write(Write::delete(pool::BOOTSTRAP, SOURCE)).await;
    set_replicas(&lab, &groups[0], 2).await;
    lab.reach(&groups[0], 2).await;

    scan_until(&provider, "the old group is gone", async || {
        lab.kube.get(DEPLOYMENTS, &groups[0]).await.is_none()
    })
    .await;
    assert_eq!(lab.ready_workers().await, 2);
}
