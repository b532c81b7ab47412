//! When cluster-autoscaler must leave a group alone.

use crate::support::*;

#[tokio::test]
async fn a_paused_group_reports_min_max_and_target_alike_and_loses_no_node() {
    let (lab, provider, nodes) = start_with_workers(2).await;
    let annotation = |on: bool| json!({"metadata": {"annotations": {"cluster.x-k8s.io/paused": on.then_some("")}}});
    let field = |on: bool| json!({"spec": {"paused": on}});
    let ways: [(_, _, &dyn Fn(bool) -> Value); 4] = [
        (DEPLOYMENTS, ONE, &annotation),
        (DEPLOYMENTS, ONE, &field),
        ("clusters", "lab1", &field),
        ("clusters", "lab1", &annotation),
    ];
    for (plural, name, pause) in ways {
        lab.kube.patch(plural, name, pause(true)).await;
        assert_refused(provider.delete(ONE, real(&nodes[0])).await, "paused");
        expect_sizes(&provider, ONE, [2, 2, 2]).await;
        assert_fails(provider.increase(ONE, 1).await, Code::ResourceExhausted, "held");
        lab.kube.patch(plural, name, pause(false)).await;
        expect_sizes(&provider, ONE, [0, 2, 6]).await;
    }
}

#[tokio::test]
async fn a_rollout_raises_min_size_before_any_pod_is_evicted_and_refuses_scale_down() {
    let (lab, provider, nodes) = start_with_workers(2).await;
    lab.controllers().deployments_stopped = true;
    start_rollout(&lab, ONE).await;
    assert_refused(provider.delete(ONE, real(&nodes[1])).await, "rollout");
    expect_sizes(&provider, ONE, [2, 2, 6]).await;

    lab.controllers().kubelets_stopped = true;
    lab.controllers().deployments_stopped = false;
    until("the surge Machine exists", async || lab.machines(ONE).await.len() == 3).await;
    assert_refused(provider.delete(ONE, real(&nodes[1])).await, "rollout");
    lab.controllers().kubelets_stopped = false;
    until("the old Machines are gone", async || lab.removed().len() == 2).await;
    expect_sizes(&provider, ONE, [0, 2, 6]).await;
}

#[tokio::test]
async fn a_failed_surge_machine_costs_no_healthy_node_while_two_machine_sets_exist() {
    let (lab, provider, _) = start_with_workers(2).await;
    lab.leave_room_for("pv1-1", 0);
    start_rollout(&lab, ONE).await;
    let failed = eventually("the surge VM is refused", async || {
        lab.controllers().refused.keys().next().cloned()
    })
    .await;
    expect_problem(&provider, "machine-failed").await;
    expect_instances(&provider, ONE, &["running", "running"]).await;
    assert_eq!(provider.sizes(ONE).await, Some([2, 2, 2]));
    assert_refused(
        provider
            .delete(ONE, fake(&format!("pve-autoscaler://default/{ONE}/machine/{failed}")))
            .await,
        "rollout",
    );
    expect_decrease(&provider, ONE, -1, Decrease::Refused("rollout")).await;
    assert_eq!(lab.replicas(ONE).await, 2);
}

#[tokio::test]
async fn somebody_elses_mark_holds_scale_down_and_is_never_cleared() {
    let (lab, provider, nodes) = start_with_workers(2).await;
    lab.kube.annotate("machines", nodes[0].name(), MARK, Some("yes")).await;
    assert_refused(
        provider.delete(ONE, real(&nodes[1])).await,
        "somebody else's delete-machine mark",
    );
    expect_sizes(&provider, ONE, [2, 2, 6]).await;
    provider.refresh().await.unwrap();
    provider.increase(ONE, 1).await.unwrap();
    assert_eq!(lab.proxy.count(MARKING), 0);
}

#[tokio::test]
async fn a_dry_run_holds_scale_down_writes_nothing_and_says_so() {
    let lab = lab_with(|_| {}).await;
    let provider = serve(&lab, &["--dry-run"]).await;
    let nodes = populate(&lab, &provider, ONE, 2).await;
    lab.kube
        .annotate(
            "machines",
            nodes[1].name(),
            MARK,
            Some("pve-autoscaler/2020-01-01T00:00:00Z"),
        )
        .await;
    expect_hold(&provider, ONE, "leftover-mark").await;
    provider.refresh().await.unwrap();
    assert_eq!(provider.sizes(ONE).await, Some([2, 2, 6]));
    assert_refused(provider.increase(ONE, 1).await, "dry run");
    assert_refused(provider.delete(ONE, real(&nodes[0])).await, "dry run");
    assert_eq!(
        provider.metric("scale_decisions_total", &["outcome=\"dry_run\""]).await,
        Some(2.0)
    );
    assert_eq!((lab.proxy.count("PATCH "), lab.proxy.count("POST */events")), (0, 0));
}

#[tokio::test]
async fn an_object_that_cannot_be_read_holds_its_own_group_alone() {
    // A real server's schema would not let the second fault in.
    let (lab, provider) = start_with(|options| options.real = false).await;
    let template = |memory: Value| json!({"spec": {"template": {"spec": {"memoryMiB": memory}}}});
    for (plural, broken, mended, complaint) in [
        (
            DEPLOYMENTS,
            json!({"metadata": {"annotations": {MAX_SIZE: "six"}}}),
            json!({"metadata": {"annotations": {MAX_SIZE: "6"}}}),
            "\"six\"",
        ),
        (
            "proxmoxmachinetemplates",
            template(json!("2Gi")),
            template(json!(2048)),
            "memoryMiB",
        ),
    ] {
        lab.kube.patch(plural, ONE, broken).await;
        expect_sizes(&provider, ONE, [0, 0, 0]).await;
        assert!(
            expect_problem(&provider, "unreadable").await["message"]
                .text()
                .contains(complaint)
        );
        assert_eq!(provider.sizes(TWO).await, Some([0, 0, 12]));
        lab.kube.patch(plural, ONE, mended).await;
        expect_sizes(&provider, ONE, [0, 0, 6]).await;
    }
}

#[tokio::test]
async fn replicas_that_a_topology_fixes_are_held() {
    let label = json!({"metadata": {"labels": {"topology.cluster.x-k8s.io/deployment-name": "small"}}});
    let (lab, provider) = start_with(|options| options.groups[0].deployment = label).await;
    let workers = json!({"machineDeployments": [{"name": "small", "class": "worker", "replicas": 0}]});
    lab.kube
        .patch(
            "clusters",
            "lab1",
            json!({"spec": {"topology": {"classRef": {"name": "c"}, "version": "v1.34.0", "workers": workers}}}),
        )
        .await;
    expect_sizes(&provider, ONE, [0, 0, 0]).await;
    expect_problem(&provider, "replicas-contested").await;
    assert_eq!(provider.sizes(TWO).await, Some([0, 0, 12]));
}

#[tokio::test]
async fn machines_of_a_cluster_whose_nodes_we_cannot_see_are_never_deleted() {
    let lab = lab_with(|options| options.groups[0].deployment = json!({"spec": {"replicas": 2}})).await;
    lab.reach(ONE, 2).await;
    let elsewhere = pve_autoscaler::lab::kube::Embedded::start(Flavour::Current).await;
    let kubeconfig = lab.write(
        "elsewhere",
        &pve_autoscaler::lab::kube::Kube::kubeconfig(&elsewhere.url, "x"),
    );
    let provider = serve(&lab, &["--workload-kubeconfig", &kubeconfig]).await;
    assert_eq!(provider.sizes(ONE).await, Some([2, 2, 2]));
    let ids = expect_instances(&provider, ONE, &["creating"; 2]).await;
    assert_refused(provider.delete(ONE, fake(&ids[0])).await, "--workload-kubeconfig");
}

#[tokio::test]
async fn a_field_manager_that_keeps_resetting_replicas_is_named() {
    let (lab, provider) = start().await;
    lab.controllers().creation_stopped = true;
    for round in 0..2 {
        provider.increase(ONE, 1).await.unwrap();
        assert_eq!(provider.status().await["problems"], json!([]), "in round {round}");
        lab.kube
            .patch(
                DEPLOYMENTS,
                &format!("{ONE}?fieldManager=kustomize-controller"),
                json!({"spec": {"replicas": 0}}),
            )
            .await;
        expect_sizes(&provider, ONE, [0, 0, 6]).await;
    }
    assert!(
        expect_problem(&provider, "replicas-contested").await["message"]
            .text()
            .contains("kustomize-controller")
    );
}
