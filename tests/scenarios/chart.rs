//! The Helm chart, against a real API server.

use std::collections::BTreeSet;

use crate::{
    drains::{assert_says, run_with},
    pools::{expect_host_groups, scan_until},
    release::*,
    support::*,
    upgrades::{NEW, expect_upgraded},
};

const ROLE: &str = "/apis/rbac.authorization.k8s.io/v1/namespaces/default/roles/lab-pve-autoscaler";

#[tokio::test]
#[ignore = "needs helm, etcd and kube-apiserver"]
async fn every_mode_lints_and_installs_in_a_restricted_namespace() {
    let lab = lab_on_its_own_server(|_| {}).await;
    let restricted = json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}});
    assert_eq!(
        lab.kube
            .send("PATCH", "/api/v1/namespaces/default", &restricted)
            .await
            .0,
        200
    );
    // The level is enforced on Pods, which nothing here makes from a Deployment.
    let admit = async |spec: &Value| {
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "trial"}, "spec": spec});
        lab.kube
            .send("POST", "/api/v1/namespaces/default/pods?dryRun=All", &pod)
            .await
    };
    until("the level is enforced", async || {
        admit(&json!({"containers": [{"name": "root", "image": "x"}]})).await.0 == 403
    })
    .await;

    tool(
        "helm",
        &[
            "lint",
            "--strict",
            CHART,
            "--values",
            &format!("{CHART}/ci/render-only.yaml"),
        ],
    )
    .await;
    for values in [
        "management",
        "self-managed",
        "separate",
        "plain-container",
        "pools",
        "shared-hosts",
    ] {
        tool(
            "helm",
            &[
                "lint",
                "--strict",
                CHART,
                "--values",
                &format!("{CHART}/ci/{values}-values.yaml"),
            ],
        )
        .await;
        let release = Release::install(&lab, values).await;
        assert_eq!(release.pods.len(), if values == "separate" { 2 } else { 1 });
        for pod in &release.pods {
            let (code, reply) = admit(&pod["spec"]).await;
            assert_eq!(code, 201, "{values}: {}", reply["message"]);
        }
        helm(&lab, &["uninstall", "lab"]).await;
    }
}

#[tokio::test]
#[ignore = "needs helm"]
async fn the_sidecar_follows_the_kubernetes_version_and_contradictions_stop_the_render() {
    let render = |args: &[&str]| {
        let mut command = std::process::Command::new(program("helm"));
        command
            .args([
                "template",
                "lab",
                CHART,
                "--values",
                &format!("{CHART}/ci/management-values.yaml"),
            ])
            .args(args);
        run(command)
    };
    assert!(
        render(&["--kube-version=1.29.0"])
            .await
            .out
            .contains("restartPolicy: Always")
    );
    let old = render(&["--kube-version=1.28.0"]).await.out;
    assert!(old.contains("name: provider") && !old.contains("initContainers"));
    assert!(old.contains("    address: unix-abstract:pve-autoscaler\n    grpc_timeout: 20s\n"));
    assert!(old.contains("--grpc-listen=unix-abstract:pve-autoscaler"));
    let for_1_28 = render(&["--set", "clusterAutoscaler.version=v1.28.7"]).await.out;
    assert!(for_1_28.contains("--ignore-taint=node.cluster") && !for_1_28.contains("--startup-taint"));
    let on_a_port = render(&["--set", "provider.flags.grpc-listen=127.0.0.1:9000"])
        .await
        .out;
    assert!(on_a_port.contains("    address: 127.0.0.1:9000\n"));
    assert!(old.contains("--max-total-unready-percentage=100") && old.matches("-unready-").count() == 1);
    let own_brake = render(&["--set", "clusterAutoscaler.flags.max-total-unready-percentage=60"])
        .await
        .out;
    assert_eq!(
        own_brake.matches("--max-total-unready-percentage=60").count(),
        2,
        "the provider is no stricter"
    );
    for (value, phrase) in [
        ("clusterName=", "clusterName"),
        ("topology=separate", "tls."),
        ("mode=sideways", "mode"),
        ("allNamespaces=true", "sharedNamespace"),
        ("clusterAutoscaler.grpcTimeout=0s", "grpcTimeout"),
    ] {
        let ran = render(&["--set", value]).await;
        assert!(ran.code == Some(1) && ran.err.contains(phrase), "{value}: {}", ran.err);
    }
}

/// Scales up and down, with a decrement that is absorbed, so that every kind of request is made.
async fn exercise(lab: &Lab, provider: &Provider) {
    provider.increase(ONE, 2).await.unwrap();
    let nodes = lab.reach(ONE, 2).await;
    expect_instances(provider, ONE, &["running"; 2]).await;
    lab.controllers().kubelets_stopped = true;
    provider.increase(ONE, 1).await.unwrap();
    expect_provisioned(lab, provider, ONE, 3).await;
    expect_decrease(provider, ONE, -1, Decrease::Applied).await;
    lab.reach(ONE, 2).await;
    lab.controllers().kubelets_stopped = false;

    lab.controllers().deletion_stopped = true;
    lab.kube.write(Write::delete("machines", nodes[0].name())).await;
    provider.delete(ONE, real(&nodes[1])).await.unwrap();
    lab.settle().await;
    lab.controllers().deletion_stopped = false;
    expect_tidy(lab, provider, ONE).await;
    let left = lab.reach(ONE, 1).await;
    until("the last node is removed", async || {
        provider.delete(ONE, real(&left[0])).await.is_ok() && lab.replicas(ONE).await == 0
    })
    .await;
    lab.reach(ONE, 0).await;
    until("there are Events", async || {
        lab.kube
            .list("events")
            .await
            .iter()
            .any(|event| event["reason"] == "ScaledDown")
    })
    .await;
}

#[tokio::test]
#[ignore = "needs helm, etcd and kube-apiserver"]
async fn the_rendered_provider_scales_under_real_rbac_and_needs_every_rule() {
    let lab = lab_on_its_own_server(|_| {}).await;
    let release = Release::install(&lab, "management").await;
    let provider = Provider::start(&lab, &mut release.provider().await).await;
    exercise(&lab, &provider).await;
    assert!(!provider.log().contains("RBAC does not let us"));
    drop(provider);

    let mut rules = lab.kube.send("GET", ROLE, &Value::Null).await.1["rules"]
        .list()
        .to_vec();
    // The control plane is read only for a replacement, which `keeping.rs` covers.
    let of_control_plane = rules.extract_if(.., |rule| rule["apiGroups"][0] == "controlplane.cluster.x-k8s.io");
    assert_eq!(
        Vec::from_iter(of_control_plane.map(|rule| rule["verbs"].clone())),
        [json!(["get"])]
    );
    let pairs = |rule: &Value| {
        let verbs = |resource: &Value| {
            Vec::from_iter(
                rule["verbs"]
                    .list()
                    .iter()
                    .map(|verb| format!("{} {}", verb.text(), resource.text())),
            )
        };
        Vec::from_iter(rule["resources"].list().iter().flat_map(verbs))
    };
    for (index, rule) in rules.iter().enumerate() {
        let others = [&rules[..index], &rules[index + 1..]].concat();
        assert_eq!(lab.kube.send("PATCH", ROLE, &json!({"rules": others})).await.0, 200);
        until("the provider misses the rule", async || {
            let log = lab.path("missing.log");
            let mut child = release
                .provider()
                .await
                .stderr(std::fs::File::create(&log).unwrap())
                .spawn()
                .unwrap();
            let said = eventually("it starts or stops", async || {
                std::fs::read_to_string(&log)
                    .ok()
                    .filter(|said| said.contains(" ready ") || said.contains("error: "))
            })
            .await;
            child.kill().and_then(|()| child.wait()).unwrap();
            said.lines()
                .any(|line| line.contains("RBAC") && line.contains(rule["resources"][0].text()))
        })
        .await;
    }

    // Each single verb is really used, and no other.
    lab.kube.purge("events").await;
    exercise(&lab, &serve(&lab, &[]).await).await;
    let as_rbac = |request: &String| {
        let (method, uri) = request.split_once(' ')?;
        let mut path = uri.split('?').next()?.split_once("/namespaces/default/")?.1.split('/');
        let (resource, named) = (path.next()?, path.next().is_some());
        let verb = match method {
            "GET" if uri.contains("watch=") => "watch",
            "GET" if !named => "list",
            "POST" => "create",
            "NOTE" => "patch",
            other => &other.to_lowercase(),
        };
        // The hosts' states and the claims have values of their own.
        (!["configmaps", "leases"].contains(&resource)).then(|| format!("{verb} {resource}"))
    };
    assert_eq!(
        BTreeSet::from_iter(lab.proxy.rules().requests.iter().filter_map(as_rbac)),
        rules.iter().flat_map(pairs).collect()
    );
}

#[tokio::test]
#[ignore = "needs helm, etcd and kube-apiserver"]
async fn pools_need_their_value_and_then_work_under_real_rbac() {
    let lab = lab_on_its_own_server(|options| {
        *options = Options {
            server: options.server.take(),
            ..Options::with_a_source(Flavour::Current)
        }
    })
    .await;
    lab.kube.write(Write::pool_hosts(Some("*"))).await;
    let release = Release::install(&lab, "management").await;
    let provider = Provider::start(&lab, &mut release.provider().await).await;
    scan_until(&provider, "a problem names the value", async || {
        provider.status().await["problems"]
            .to_string()
            .contains("pools.enabled")
    })
    .await;

    helm(
        &lab,
        &[
            "upgrade",
            "lab",
            CHART,
            "--values",
            &format!("{CHART}/ci/pools-values.yaml"),
        ],
    )
    .await;
    let groups = expect_host_groups(&lab, &provider, &["pv1-1", "pv1-2"]).await;
    populate(&lab, &provider, &groups[0], 1).await;
    let edited = pool::bootstrap_template(Flavour::Current, pool::BOOTSTRAP, "sync");
    lab.kube
        .patch(pool::BOOTSTRAP, SOURCE, json!({"spec": edited["spec"]}))
        .await;
    scan_until(&provider, "the edit has arrived", async || {
        lab.kube
            .get(pool::BOOTSTRAP, &groups[0])
            .await
            .unwrap()
            .to_string()
            .contains("\"sync\"")
    })
    .await;
    lab.kube.write(Write::pool_version(NEW)).await;
    expect_upgraded(&lab, &provider, NEW, 1).await;
}

#[tokio::test]
#[ignore = "needs helm, etcd and kube-apiserver"]
async fn the_values_for_shared_hosts_grant_what_claims_neighbours_and_drains_need() {
    let lab = lab_on_its_own_server(|options| options.neighbours = vec!["team1".into()]).await;
    until("both control planes are up", async || {
        lab.kube.list("nodes").await.len() == 2
    })
    .await;
    let release = Release::install(&lab, "management").await;
    let mut doctor = release.exec().await;
    doctor.args(["doctor", "--shared-namespace=team1"]);
    assert_says(&run(doctor).await, 0, &["sharedNamespace", "drain.enabled"]);
    helm(&lab, &["uninstall", "lab"]).await;

    let release = Release::install(&lab, "shared-hosts").await;
    let provider = Provider::start(&lab, &mut release.provider().await).await;
    lab.controllers().vms_stopped = true;
    lab.leave_room_for("pv1-2", 3);
    set_replicas(&lab, &name_in("team1", TWO), 1).await;
    expect_limit(&provider, TWO, "reservable-memory", 2).await;
    lab.controllers().vms_stopped = false;

    for size in 1..=2 {
        provider.increase(ONE, 1).await.unwrap();
        lab.reach(ONE, size).await;
    }
    let lease = lab.kube.get("leases", "pve-autoscaler-claims").await.unwrap();
    assert_eq!(
        lease["metadata"]["annotations"].as_object().unwrap().len(),
        2,
        "{lease}"
    );

    let drained = run_with(
        &lab,
        &[("lab1", &provider)],
        &["drain", "pv1-1", "--shared-namespace=default"],
    )
    .await;
    assert_says(
        &drained,
        0,
        &["2 of 2 moved", "control plane team1/team1-control-plane"],
    );
}

/// `--reuse-values` keeps the old chart's defaults too, so every value that has come since is missing.
#[tokio::test]
#[ignore = "needs helm, etcd, kube-apiserver and the git history"]
async fn the_released_chart_upgrades_with_its_old_values() {
    let lab = lab_on_its_own_server(|_| {}).await;
    let archive = lab.path("released.tar");
    tool("git", &["archive", "--output", &archive, "b4d4ec3", CHART]).await;
    tool("tar", &["--extract", "--file", &archive, "--directory", &lab.path("")]).await;
    let released = lab.path(CHART);

    for (size, values) in (1..).zip(["management", "self-managed"]) {
        let file = format!("{released}/ci/{values}-values.yaml");
        helm(&lab, &["install", "lab", &released, "--values", &file]).await;
        helm(&lab, &["upgrade", "lab", CHART, "--reuse-values"]).await;
        let provider = Provider::start(&lab, &mut Release::installed(&lab).await.provider().await).await;
        provider.increase(ONE, 1).await.unwrap();
        lab.reach(ONE, size).await;

        let features = "pools.enabled=true,drain.enabled=true,sharedNamespace=default,allNamespaces=true";
        let without_a_lease = "replicas=1,clusterAutoscaler.flags.leader-elect=false";
        for change in [
            features,
            without_a_lease,
            "provider.resources.limits.cpu=null",
            "dryRun=true",
        ] {
            helm(&lab, &["upgrade", "lab", CHART, "--reuse-values", "--set", change]).await;
        }
        let pod = &Release::installed(&lab).await.pods[0];
        assert_eq!(
            pod["spec"]["initContainers"][0]["resources"]["limits"],
            json!({"memory": "256Mi"})
        );
        helm(&lab, &["uninstall", "lab"]).await;
    }
}

#[tokio::test]
#[ignore = "needs kubectl, etcd and kube-apiserver"]
async fn the_examples_are_accepted() {
    let lab = lab_with(|options| options.real = true).await;
    let applied = tool(
        "kubectl",
        &[
            "--kubeconfig",
            &lab.path("admin-kubeconfig"),
            "apply",
            "--dry-run=server",
            "-f",
            "deploy/examples",
        ],
    )
    .await;
    assert_eq!(
        applied.matches("machinedeployment.cluster.x-k8s.io/").count(),
        2,
        "{applied}"
    );
}
