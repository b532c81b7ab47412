//! Host groups: made, kept in step and deleted.

use std::collections::BTreeSet;

use crate::support::*;

const TEMPLATES: &str = "proxmoxmachinetemplates";
const UNKNOWN_KIND: &str = "microk8sconfigtemplates";

/// Plays cluster-autoscaler's scans until something holds.
pub async fn scan_until(provider: &Provider, what: &str, mut holds: impl AsyncFnMut() -> bool) {
    until(what, async || {
        provider.refresh().await.unwrap();
        holds().await
    })
    .await;
}

/// Waits until exactly these hosts have a group that can be scaled, and returns the groups' names.
pub async fn expect_host_groups(lab: &Lab, provider: &Provider, hosts: &[&str]) -> Vec<String> {
    eventually(&format!("the pool has groups on {hosts:?}"), async || {
        provider.refresh().await.unwrap();
        let groups = lab.of_host_groups(DEPLOYMENTS).await;
        for group in &groups {
            let report = provider.report(group.name()).await;
            if report["holds"] != json!([]) || report["role"] != "current" || report["bindingLimit"] == "stale" {
                return None;
            }
        }
        let is_complete = groups.iter().filter_map(pool::host_of).eq(hosts.iter().copied());
        is_complete.then(|| groups.iter().map(|group| group.name().to_owned()).collect())
    })
    .await
}

/// The reference lab as a pool, and the groups of its two hosts.
pub async fn start_pool(options: Options, flags: &[&str]) -> (Lab, Provider, Vec<String>) {
    let lab = Lab::start(options).await;
    lab.kube.write(Write::pool_hosts(Some("*"))).await;
    let provider = serve(&lab, flags).await;
    let groups = expect_host_groups(&lab, &provider, &["pv1-1", "pv1-2"]).await;
    (lab, provider, groups)
}

/// Waits until the pool's templates are those of its groups, and no more.
pub async fn expect_no_leftovers(lab: &Lab, provider: &Provider, bootstrap: &str) {
    let names = async |plural| {
        BTreeSet::from_iter(
            lab.of_host_groups(plural)
                .await
                .iter()
                .map(|object| object.name().to_owned()),
        )
    };
    scan_until(provider, "no template is left over", async || {
        let groups = names(DEPLOYMENTS).await;
        names(TEMPLATES).await == groups && names(bootstrap).await == groups
    })
    .await;
}

fn writes(lab: &Lab) -> usize {
    ["POST", "PATCH", "DELETE"]
        .iter()
        .map(|method| lab.proxy.count(&format!("{method} *cluster.x-k8s.io")))
        .sum()
}

#[tokio::test]
async fn one_annotation_gives_a_group_on_each_host_in_every_flavour() {
    for flavour in [Flavour::Current, Flavour::Legacy, Flavour::Cappx] {
        let (lab, provider, groups) = start_pool(Options::with_a_source(flavour), &[]).await;
        provider.scale_up(4).await.unwrap();
        for (group, host) in groups.iter().zip(["pv1-1", "pv1-2"]) {
            for node in lab.reach(group, 2).await {
                assert!(
                    lab.pve().on(host).any(|(_, guest)| guest.name == node.name()),
                    "{flavour:?}"
                );
            }
        }
        assert_eq!(lab.replicas(SOURCE).await, 0);
        assert_eq!(provider.status().await["problems"], json!([]), "{flavour:?}");
    }
}

#[tokio::test]
async fn a_host_that_joins_is_used_and_one_that_leaves_reads_as_empty() {
    let (lab, provider, _) = start_pool(Options::with_a_source(Flavour::Current), &[]).await;
    lab.pve().join(3);
    let third = expect_host_groups(&lab, &provider, &["pv1-1", "pv1-2", "pv1-3"])
        .await
        .remove(2);

    lab.kube.write(Write::pool_hosts(Some("pv1-1,pv1-2"))).await;
    scan_until(&provider, "its group is gone", async || {
        provider.report(&third).await.is_null()
    })
    .await;
    assert_eq!(
        (provider.target(&third).await, provider.instances(&third).await),
        (0, Vec::new())
    );
    expect_no_leftovers(&lab, &provider, pool::BOOTSTRAP).await;
}

#[tokio::test]
async fn joining_and_leaving_replace_no_node() {
    let lab = Lab::start(Options::with_a_source(Flavour::Current)).await;
    let provider = serve(&lab, &[]).await;
    populate(&lab, &provider, SOURCE, 2).await;

    lab.kube.write(Write::pool_hosts(Some("*"))).await;
    let groups = expect_host_groups(&lab, &provider, &["pv1-1", "pv1-2"]).await;
    expect_sizes(&provider, SOURCE, [0, 2, 2]).await;
    let nodes = populate(&lab, &provider, &groups[1], 1).await;

    lab.kube.write(Write::pool_hosts(None)).await;
    expect_problem(&provider, "pool-abandoned").await;
    scan_until(&provider, "the empty group is gone", async || {
        lab.of_host_groups(DEPLOYMENTS).await.len() == 1
    })
    .await;
    lab.settle().await;
    assert_eq!((lab.ready_workers().await, lab.removed()), (3, Vec::new()));

    provider.delete(&groups[1], real(&nodes[0])).await.unwrap();
    expect_host_groups(&lab, &provider, &[]).await;
    expect_no_leftovers(&lab, &provider, pool::BOOTSTRAP).await;
}

#[tokio::test]
async fn edits_in_place_are_passed_on_and_replace_nothing() {
    let (lab, provider, groups) = start_pool(Options::with_a_source(Flavour::Current), &[]).await;
    populate(&lab, &provider, &groups[0], 1).await;

    let labelled = json!({"spec": {"template": {"metadata": {"labels": {"team": "a"}}}}});
    lab.kube.patch(DEPLOYMENTS, SOURCE, labelled).await;
    let edited = pool::bootstrap_template(Flavour::Current, pool::BOOTSTRAP, "sync");
    lab.kube
        .patch(pool::BOOTSTRAP, SOURCE, json!({"spec": edited["spec"]}))
        .await;
    for name in &groups {
        scan_until(&provider, "the edits have arrived", async || {
            let group = lab.kube.get(DEPLOYMENTS, name).await.unwrap();
            let bootstrap = lab.kube.get(pool::BOOTSTRAP, name).await.unwrap();
            group["spec"]["template"]["metadata"]["labels"]["team"] == "a"
                && bootstrap["spec"].to_string().contains("sync")
        })
        .await;
    }
    assert_eq!(expect_host_groups(&lab, &provider, &["pv1-1", "pv1-2"]).await, groups);
    lab.settle().await;
    assert_eq!(lab.removed(), Vec::<String>::new());
}

#[tokio::test]
async fn a_bootstrap_template_that_may_not_change_is_made_anew_unless_that_is_refused_too() {
    let (lab, provider, groups) = start_pool(Options::with_a_source(Flavour::Current), &[]).await;
    let denied = ["PATCH", "POST"].map(|method| format!("{method} */{}", pool::BOOTSTRAP));
    lab.proxy.rules().denied.extend(denied);
    let edited = pool::bootstrap_template(Flavour::Current, pool::BOOTSTRAP, "sync");
    lab.kube
        .patch(pool::BOOTSTRAP, SOURCE, json!({"spec": edited["spec"]}))
        .await;
    expect_problem(&provider, "pool-write-failed").await;
    let labelled = json!({"spec": {"template": {"metadata": {"labels": {"team": "a"}}}}});
    lab.kube.patch(DEPLOYMENTS, SOURCE, labelled).await;
    scan_until(&provider, "labels are passed on all the same", async || {
        let group = lab.kube.get(DEPLOYMENTS, &groups[1]).await.unwrap();
        group["spec"]["template"]["metadata"]["labels"]["team"] == "a"
    })
    .await;
    assert_eq!(lab.proxy.count("DELETE "), 0);

    lab.proxy.rules().denied.pop();
    scan_until(&provider, "both copies have the edit", async || {
        let copies = json!(lab.of_host_groups(pool::BOOTSTRAP).await).to_string();
        copies.matches(r#"["sync"]"#).count() == 2 && provider.status().await["problems"] == json!([])
    })
    .await;
    assert_eq!(expect_host_groups(&lab, &provider, &["pv1-1", "pv1-2"]).await, groups);
}

#[tokio::test]
async fn a_newer_api_version_is_followed_and_makes_no_new_group() {
    let [old, new] = ["v1alpha1", "v1alpha2"].map(|version| format!("infrastructure.cluster.x-k8s.io/{version}"));
    let lab = Lab::start(Options::with_a_source(Flavour::Current)).await;
    lab.kube.write(Write::pool_hosts(Some("*"))).await;
    lab.proxy.rules().alias = Some((old, new.clone()));
    lab.proxy.always(&new, 404);
    let provider = serve(&lab, &[]).await;
    let groups = expect_host_groups(&lab, &provider, &["pv1-1", "pv1-2"]).await;

    // Both versions are served from here on.
    lab.proxy.rules().always.clear();
    lab.proxy.break_watches();
    scan_until(&provider, "it watches the new version", async || {
        lab.proxy.count(&format!("GET *{new}/*{TEMPLATES}*watch=")) > 0
    })
    .await;
    assert_eq!(expect_host_groups(&lab, &provider, &["pv1-1", "pv1-2"]).await, groups);
}

#[tokio::test]
async fn a_bootstrap_kind_that_we_do_not_know_is_copied_and_deleted() {
    let options = Options {
        groups: vec![pool::source(Flavour::Current, SOURCE, UNKNOWN_KIND)],
        more_objects: vec![pool::bootstrap_template(Flavour::Current, UNKNOWN_KIND, "true")],
        ..Options::default()
    };
    let (lab, provider, groups) = start_pool(options, &[]).await;
    let original = lab.kube.get(UNKNOWN_KIND, SOURCE).await.unwrap();
    assert_eq!(
        lab.kube.get(UNKNOWN_KIND, &groups[0]).await.unwrap()["spec"],
        original["spec"]
    );

    lab.kube.write(Write::pool_hosts(None)).await;
    expect_host_groups(&lab, &provider, &[]).await;
    expect_no_leftovers(&lab, &provider, UNKNOWN_KIND).await;
    assert_eq!(lab.kube.list(UNKNOWN_KIND).await, [original]);
}

#[tokio::test]
async fn without_the_rights_the_source_is_an_ordinary_group() {
    let lab = Lab::start(Options::with_a_source(Flavour::Current)).await;
    lab.kube.write(Write::pool_hosts(Some("*"))).await;
    lab.proxy.always("POST *cluster.x-k8s.io", 403);
    let provider = serve(&lab, &[]).await;
    scan_until(&provider, "a problem names the value", async || {
        provider.status().await["problems"]
            .to_string()
            .contains("pools.enabled")
    })
    .await;
    provider.increase(SOURCE, 2).await.unwrap();
    lab.reach(SOURCE, 2).await;

    lab.proxy.rules().always.clear();
    expect_host_groups(&lab, &provider, &["pv1-1", "pv1-2"]).await;
    scan_until(&provider, "the problem is over", async || {
        provider.metric("problems", &["pool-write-failed"]).await.is_none()
    })
    .await;
}

#[tokio::test]
async fn status_previews_the_groups_and_a_dry_run_makes_none() {
    let lab = Lab::start(Options::with_a_source(Flavour::Current)).await;
    lab.kube.write(Write::pool_hosts(Some("*"))).await;
    let preview = run(command(&lab, &["status"])).await.out;
    let room = "Room, once its groups are made: 11 on pv1-1, 19 on pv1-2";
    assert!(
        preview.starts_with("No problems.") && preview.contains(room),
        "{preview}"
    );
    let preview = run(command(&lab, &["status", SOURCE])).await.out;

    let mut provider = serve(&lab, &["--dry-run"]).await;
    provider.refresh().await.unwrap();
    // It finishes its writes before it exits.
    provider.terminate();
    provider.exit_status().await;
    assert_eq!(writes(&lab), 0);

    let provider = serve(&lab, &[]).await;
    for group in expect_host_groups(&lab, &provider, &["pv1-1", "pv1-2"]).await {
        assert!(preview.contains(&group), "{preview}");
    }
}

#[tokio::test]
async fn a_template_of_somebody_elses_that_has_a_groups_name_is_left_alone() {
    let lab = Lab::start(Options::with_a_source(Flavour::Current)).await;
    lab.kube.write(Write::pool_hosts(Some("*"))).await;
    let provider = serve(&lab, &[]).await;
    let name = provider.status().await["pools"][0]["hosts"][1]["group"].clone();
    let mut theirs = pool::bootstrap_template(Flavour::Current, pool::BOOTSTRAP, "theirs");
    theirs["metadata"]["name"] = name.clone();
    let theirs = lab.kube.create(theirs).await;

    expect_host_groups(&lab, &provider, &["pv1-1"]).await;
    let problem = expect_problem(&provider, "pool-write-failed").await;
    assert!(problem["message"].text().contains("that we did not make"), "{problem}");
    assert_eq!(lab.kube.get(pool::BOOTSTRAP, name.text()).await, Some(theirs));
}

#[tokio::test]
async fn following_doctors_advice_makes_a_pool() {
    let lab = Lab::start(Options::with_a_source(Flavour::Current)).await;
    let advice = run(command(&lab, &["doctor"])).await.out;
    assert!(
        advice.contains("annotate machinedeployment workers pve-autoscaler/pool-hosts='*'"),
        "{advice}"
    );

    lab.kube.annotate(DEPLOYMENTS, SOURCE, POOL_HOSTS, Some("*")).await;
    let afterwards = run(command(&lab, &["doctor"])).await.out;
    assert!(afterwards.contains("has no group yet on pv1-1, pv1-2"), "{afterwards}");
}
