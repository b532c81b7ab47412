//! Commands that have a kubeconfig and nothing else, and ask the providers that they find.

use std::process::Command;

use pve_autoscaler::lab::{kube::port_forward::start_kubelet, manifests::CLUSTER, provider::MANAGEMENT_NODE};

use crate::{
    drains::{CONFIG_MAP, assert_says, workers_on},
    pools::{expect_host_groups, scan_until},
    spread::{HOSTS, on_three_hosts},
    support::*,
};

/// With no variable of ours or of PVE's.
pub fn bare(lab: &Lab, args: &[&str]) -> Command {
    let mut command = Command::new(binary());
    command.env_clear().env("KUBECONFIG", lab.path("kubeconfig")).args(args);
    command
}

/// A provider that commands can find.
pub async fn serve_in_a_pod(lab: &Lab, pod: &str, cluster: &str, flags: &[&str]) -> Provider {
    let flags = [
        &["--cluster-name", cluster, "--namespace", namespace_of(cluster)],
        flags,
    ]
    .concat();
    let provider = serve(lab, &flags).await;
    lab.add_provider_pod(pod, &provider.http, &flags).await;
    provider
}

/// Without what only a running provider knows, and what changes with the clock.
fn lasting(text: &str) -> Value {
    let Ok(mut answer) = serde_json::from_str::<Value>(text) else {
        return text.into();
    };
    let fields = answer.as_object_mut().unwrap();
    fields.retain(|key, _| !["at", "autoscaler", "decisions"].contains(&key.as_str()));
    for host in fields
        .get_mut("hosts")
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
    {
        host["readingAgeSeconds"].take();
    }
    answer
}

#[tokio::test]
async fn each_command_gives_the_providers_answer_which_is_the_direct_one_with_its_settings() {
    let mut options = on_three_hosts();
    options.pve.join(4);
    options.groups[0].deployment["metadata"]["annotations"][POOL_HOSTS] = HOSTS.join(",").into();
    options.groups.push(Options::default().groups.remove(0));
    let lab = Lab::start(options).await;
    let config = lab.write("config.yaml", "version: 1\nhosts: {pv1-3: {maxMemoryCommit: 10%}}");
    let provider = serve_in_a_pod(&lab, "provider", CLUSTER, &["--config", &config]).await;
    let groups = expect_host_groups(&lab, &provider, &HOSTS).await;
    populate(&lab, &provider, &groups[1], 3).await;
    lab.leave_room_for("pv1-1", 0);
    expect_limit(&provider, &groups[0], "reservable-memory", 0).await;
    lab.add_pod("web", 900, None).await;

    // With each, whether the provider's settings bear on it.
    let from = format!("--from={ONE}");
    for (args, rests_on_settings) in [
        (&["status", "-ojson"][..], true),
        (&["status", SOURCE, "-ojson"], true),
        (&["doctor", "-ojson"], true),
        (&["why", "-ojson"], false),
        (&["why", "web", "-ojson"], true),
        (&["plan", "-ojson"], true),
        (&["plan", "--without-host=pv1-2", "-ojson"], true),
        (&["drain", "pv1-2", "--dry-run", "-ojson"], true),
        (&["rebalance", "--all", "--dry-run"], false),
        (&["generate", &from], false),
        (&["cordon", "pv1-4"], false),
        (&["uncordon", "pv1-4"], false),
    ] {
        let answer = async |command| {
            let ran = run(command).await;
            assert!(!ran.out.is_empty(), "{args:?}: {}", ran.err);
            (
                ran.code,
                lasting(&ran.out),
                ran.err.contains("reads Kubernetes and PVE itself"),
            )
        };
        let asked = answer(bare(&lab, args)).await;
        let read = answer(command(&lab, &[args, &["--config", &config]].concat())).await;
        assert_eq!((asked.2, read.2), (false, true), "{args:?}");
        assert_eq!((asked.0, &asked.1), (read.0, &read.1), "{args:?}");
        if rests_on_settings {
            assert_ne!(
                asked.1,
                answer(command(&lab, &[args, &["--direct"]].concat())).await.1,
                "{args:?}"
            );
        }
    }
    // The host with no group was read for the commands alone, and leaves no reading to go stale.
    assert_eq!(provider.metric("host_reading_age_seconds", &["pv1-4"]).await, None);
}

/// The embedded server cannot hold one name in two namespaces.
#[tokio::test]
#[ignore = "needs etcd and kube-apiserver"]
async fn a_cordon_reaches_each_cluster_where_its_provider_watches_or_names_those_that_it_would_miss() {
    let lab = lab_with(|options| (options.neighbours, options.real) = (vec!["team1".into()], true)).await;
    let cordon = ["cordon", "pv1-2"];
    assert_says(
        &run(command(&lab, &cordon)).await,
        1,
        &["might miss cluster team1/team1", "--shared-namespace"],
    );
    assert_eq!(lab.kube.get("configmaps", CONFIG_MAP).await, None);

    let providers = [
        serve_in_a_pod(&lab, "ours", CLUSTER, &[]).await,
        serve_in_a_pod(&lab, "theirs", "team1", &[]).await,
    ];
    let are_cordoned = async |expected: f64| {
        for provider in &providers {
            if provider.metric("host_state", &["pv1-2", "cordoned"]).await != Some(expected) {
                return false;
            }
        }
        true
    };
    let both = [
        "default/pve-autoscaler-hosts, for cluster default/lab1",
        "team1/pve-autoscaler-hosts, for cluster team1/team1",
    ];
    assert_says(&run(bare(&lab, &cordon)).await, 0, &both);
    assert!(are_cordoned(1.0).await, "it returns only once each provider sees it");
    assert_says(&run(command(&lab, &["uncordon", "pv1-2", "--direct"])).await, 0, &both);
    until("both have it open", async || are_cordoned(0.0).await).await;

    lab.proxy.always("PATCH /api/v1/namespaces/team1/configmaps", 403);
    assert_says(&run(bare(&lab, &cordon)).await, 1, &["misses cluster team1/team1"]);
    lab.proxy.always("GET /api/v1/namespaces/team1/configmaps", 403);
    lab.kube.write(Write::delete("pods", "theirs")).await;
    let _deaf = serve_in_a_pod(&lab, "deaf", "team1", &[]).await;
    until("the cordon is refused", async || {
        let ran = run(bare(&lab, &cordon)).await;
        assert_eq!(ran.code, Some(1));
        ran.err.contains("would miss cluster team1/team1") && ran.err.contains("drain.enabled")
    })
    .await;
}

#[tokio::test]
async fn providers_that_do_not_see_each_other_are_not_both_given_the_same_room() {
    let lab = lab_with(|options| options.neighbours = vec!["team1".into()]).await;
    let mut providers = Vec::new();
    for cluster in [CLUSTER, "team1"] {
        let provider = serve_in_a_pod(&lab, cluster, cluster, &["--shared-namespace=default"]).await;
        populate(&lab, &provider, &name_in(cluster, TWO), 1).await;
        providers.push((cluster, provider));
    }
    let leave_room_for = async |room| {
        lab.pve().guests.retain(|_, guest| guest.name != "old-database");
        lab.leave_room_for("pv1-1", room);
        for (cluster, provider) in &providers {
            expect_limit(provider, &name_in(cluster, ONE), "reservable-memory", room).await;
        }
    };
    leave_room_for(1).await;
    let stranded = ["room for 1 on pv1-1", "Nowhere to go for 1 worker"];
    assert_says(&run(bare(&lab, &["drain", "pv1-2", "--dry-run"])).await, 1, &stranded);
    assert_says(&run(bare(&lab, &["plan"])).await, 0, &stranded);
    assert_says(
        &run(bare(&lab, &["status", "-A"])).await,
        0,
        &["Cluster default/lab1", "Cluster team1/team1"],
    );

    leave_room_for(2).await;
    let scanning = until("the drain ends", async || {
        for (_, provider) in &providers {
            provider.refresh().await.unwrap();
        }
        false
    });
    let drained = tokio::select! {
        ran = run(bare(&lab, &["drain", "pv1-2"])) => ran,
        () = scanning => unreachable!(),
    };
    assert_says(&drained, 0, &["2 of 2 moved", "pv1-2 is empty"]);
    assert!(
        !drained.out.contains("not acting") && workers_on(&lab, "pv1-2") == 0,
        "{}",
        drained.out
    );
}

#[tokio::test]
async fn a_host_of_the_same_name_on_another_pve_is_left_alone() {
    let lab = lab_with(|options| options.neighbours = vec!["team1".into()]).await;
    let elsewhere = lab_with(|options| (options.pve.name, options.real) = ("elsewhere", false)).await;
    let _ours = serve_in_a_pod(&lab, "ours", CLUSTER, &[]).await;
    let (url, ca) = (&elsewhere.endpoints["pv1-1"].url, elsewhere.path("pve-ca.pem"));
    let theirs = serve_in_a_pod(&lab, "theirs", "team1", &["--pve-url", url, "--pve-ca-file", &ca]).await;

    let unsure = run(bare(&lab, &["cordon", "pv1-2", "-n=nowhere"])).await;
    assert_says(&unsure, 2, &["different PVE clusters", "--cluster-name"]);
    let ran = run(bare(&lab, &["cordon", "pv1-2", "--cluster-name", CLUSTER])).await;
    assert_says(&ran, 0, &["for cluster default/lab1."]);
    assert_eq!(theirs.metric("host_state", &["pv1-2", "open"]).await, Some(1.0));
}

#[tokio::test]
async fn the_called_replica_is_asked_and_one_that_cannot_be_gets_one_line_and_a_way_on() {
    let lab = Lab::start(Options::default()).await;
    let expect_one_line = async |phrase: &str| {
        let ran = run(command(&lab, &["status"])).await;
        assert_says(&ran, 1, &[phrase, "--direct"]);
        assert_eq!(ran.err.lines().count(), 1);
        assert_says(&run(command(&lab, &["status", "--direct"])).await, 0, &[ONE]);
    };
    assert_says(
        &run(bare(&lab, &["status"])).await,
        1,
        &["no provider is running", "PROXMOX_TOKEN"],
    );

    // Like the last release, the API server has no such route.
    lab.add_provider_pod("old", &lab.proxy.url, &["--cluster-name", CLUSTER])
        .await;
    expect_one_line("default/old is older than this command").await;
    lab.kube.write(Write::delete("pods", "old")).await;
    drop(serve_in_a_pod(&lab, "dead", CLUSTER, &[]).await);
    expect_one_line("default/dead cannot be reached").await;

    let mut replicas = Vec::new();
    for name in ["a", "b", "c"] {
        replicas.push(serve_in_a_pod(&lab, name, CLUSTER, &[]).await);
    }
    replicas[1].refresh().await.unwrap();
    assert_says(
        &run(bare(&lab, &["status"])).await,
        0,
        &["cluster-autoscaler last called"],
    );
    let by_habit = run(bare(&lab, &["why", "-n", "kube-system", "dns"])).await;
    assert_says(&by_habit, 2, &["name the pod as kube-system/dns"]);
    assert_says(&run(bare(&lab, &["status", "--context=lab"])).await, 0, &[ONE]);
    assert_says(
        &run(bare(&lab, &["status", "--context=prod"])).await,
        1,
        &["no context prod", "are: lab"],
    );

    lab.proxy.always("/portforward", 403);
    expect_one_line("you may not port-forward").await;
}

#[tokio::test]
async fn three_sound_pools_on_five_hosts_fit_a_screen_and_one_full_host_is_no_problem() {
    let mut options = Options::with_pools(Flavour::Current, &[]);
    (3..=5).for_each(|number| options.pve.join(number));
    for name in ["batch", "web"] {
        let mut source = pool::source(Flavour::Current, name, pool::BOOTSTRAP);
        source.deployment["metadata"] = json!({"annotations": {POOL_HOSTS: "*"}});
        options.groups.push(source);
    }
    let lab = Lab::start(options).await;
    let provider = serve_in_a_pod(&lab, "provider", CLUSTER, &[]).await;
    let hosts = ["pv1-1", "pv1-2", "pv1-3", "pv1-4", "pv1-5"];
    for group in expect_host_groups(&lab, &provider, &hosts.repeat(3))
        .await
        .iter()
        .step_by(2)
    {
        populate(&lab, &provider, group, 1).await;
    }
    lab.leave_room_for("pv1-4", 0);
    scan_until(&provider, "it is full", async || {
        provider.metric("group_blocked", &["pv1-4", "reservable-memory"]).await == Some(3.0)
    })
    .await;
    for (name, phrase) in [("status", "No problems.\nNo pod is pending."), ("doctor", "errors: 0")] {
        let ran = run(bare(&lab, &[name])).await;
        assert_says(&ran, 0, &[phrase]);
        assert!(
            ran.out.lines().count() <= 24 && !ran.out.contains("overcommit:"),
            "{}",
            ran.out
        );
    }
    assert_eq!(provider.metric("pool_blocked", &[]).await, Some(0.0));

    hosts.iter().for_each(|host| lab.leave_room_for(host, 0));
    lab.add_pod("waiting", 900, None).await;
    until("no pool can grow", async || {
        provider.metric("pool_blocked", &[]).await == Some(3.0)
    })
    .await;
    let told = [
        "pool web cannot grow",
        "default/waiting: no room in batch (reservable-memory)",
    ];
    assert_says(&run(bare(&lab, &["status"])).await, 0, &told);
    let page = provider.get("/").await.1;
    assert!(
        page.contains("pool web cannot grow") && page.contains("default/waiting"),
        "{page}"
    );
}

#[tokio::test]
#[ignore = "needs etcd and kube-apiserver"]
async fn a_real_api_server_forwards_to_the_provider_and_tells_who_may_not_see_a_cordon() {
    let lab = lab_with(|options| options.real = true).await;
    let (port, _kubelet) = start_kubelet().await;
    let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": MANAGEMENT_NODE}});
    lab.kube.create(node).await;
    let status = json!({
        "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": port}},
    });
    lab.kube.write(Write::status("nodes", MANAGEMENT_NODE, status)).await;
    let _provider = serve_in_a_pod(&lab, "provider", CLUSTER, &[]).await;

    let admin = lab.path("admin-kubeconfig");
    let ran = run(bare(&lab, &["status", "--kubeconfig", &admin])).await;
    assert_says(&ran, 0, &[ONE, "has never called this replica"]);
    // The pod's account has no rights at all.
    let ran = run(command(&lab, &["cordon", "pv1-2", "--direct", "--kubeconfig", &admin])).await;
    assert_says(&ran, 1, &["would miss cluster default/lab1", "drain.enabled"]);
}
