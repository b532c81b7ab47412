//! Only the Machine that was named goes, and once.

use futures::future::join_all;

use crate::support::*;

/// Cluster API would take the first by name, so naming the last shows that the mark decides.
fn last(nodes: &[Value]) -> pb::ExternalGrpcNode {
    real(nodes.last().unwrap())
}

async fn expect_only_last_removed(lab: &Lab, provider: &Provider, nodes: &[Value]) {
    lab.reach(ONE, nodes.len() - 1).await;
    expect_tidy(lab, provider, ONE).await;
    assert_eq!(
        (lab.replicas(ONE).await as usize, lab.removed()),
        (nodes.len() - 1, vec![last(nodes).name])
    );
}

#[tokio::test]
async fn repeated_deletes_of_one_node_lower_replicas_once() {
    let (lab, provider, nodes) = start_with_workers(3).await;
    lab.controllers().deployments_stopped = true;
    for _ in 0..3 {
        provider.delete(ONE, last(&nodes)).await.unwrap();
    }
    lab.controllers().deployments_stopped = false;
    expect_only_last_removed(&lab, &provider, &nodes).await;
    until("a node that is gone is a success", async || {
        provider.delete(ONE, last(&nodes)).await.is_ok()
    })
    .await;
    assert_eq!(lab.replicas(ONE).await, 2);
}

#[tokio::test]
async fn repeated_deletes_of_one_fake_node_cannot_empty_a_group() {
    let (lab, provider, _) = start_with_workers(1).await;
    lab.controllers().creation_stopped = true;
    provider.increase(ONE, 3).await.unwrap();
    lab.settle().await;
    let ids = expect_instances(&provider, ONE, &["running", "creating", "creating", "creating"]).await;
    for _ in 0..3 {
        provider.delete(ONE, fake(&ids[1])).await.unwrap();
        lab.settle().await;
    }
    assert_eq!(lab.replicas(ONE).await, 3);
    assert_eq!(
        expect_instances(&provider, ONE, &["running", "creating", "creating"]).await[1..],
        ids[2..]
    );
}

#[tokio::test]
async fn ten_parallel_deletes_each_count_once() {
    let (lab, provider) = start().await;
    let nodes = populate(&lab, &provider, TWO, 12).await;
    // A call that runs out of time on a slow machine is repeated, as cluster-autoscaler would.
    join_all(nodes[2..].iter().map(|node| {
        until("it is removed", async || {
            provider.refresh().await.unwrap();
            provider.delete(TWO, real(node)).await.is_ok()
        })
    }))
    .await;
    let left = lab.reach(TWO, 2).await;
    assert_eq!(
        (lab.replicas(TWO).await, left[0].name(), left[1].name()),
        (2, nodes[0].name(), nodes[1].name())
    );
}

#[tokio::test]
async fn a_write_conflict_is_retried_within_the_call() {
    let (lab, provider, nodes) = start_with_workers(2).await;
    for pattern in [SCALE, SCALE, MARKING] {
        lab.proxy.once(pattern, Fault::Answer(409));
    }
    provider.delete(ONE, last(&nodes)).await.unwrap();
    expect_only_last_removed(&lab, &provider, &nodes).await;
    lab.proxy.once(SCALE, Fault::Answer(409));
    provider.increase(TWO, 1).await.unwrap();
    assert_eq!(lab.replicas(TWO).await, 1);
}

#[tokio::test]
async fn a_write_is_planned_again_when_somebody_else_changes_replicas_first() {
    let (lab, provider) = start().await;
    let mut held = lab.proxy.hold(SCALE);
    let interfere = async {
        held.arrived().await;
        set_replicas(&lab, ONE, 2).await;
        held.release();
    };
    tokio::join!(provider.increase(ONE, 1), interfere).0.unwrap();
    assert_eq!(lab.replicas(ONE).await, 3);
}

#[tokio::test]
async fn a_write_whose_reply_is_lost_is_looked_up_and_not_repeated() {
    let (lab, provider, nodes) = start_with_workers(3).await;
    lab.proxy.once(SCALE, Fault::LoseReply);
    provider.increase(TWO, 2).await.unwrap();
    assert_eq!(lab.replicas(TWO).await, 2);
    lab.proxy.once(MARKING, Fault::LoseReply);
    lab.proxy.once(SCALE, Fault::LoseReply);
    provider.delete(ONE, last(&nodes)).await.unwrap();
    expect_only_last_removed(&lab, &provider, &nodes).await;
}

#[tokio::test]
async fn a_write_finishes_after_the_caller_has_hung_up() {
    let (lab, provider, nodes) = start_with_workers(2).await;
    let mut held = lab.proxy.hold(MARKING);
    tokio::select! {
        result = provider.delete(ONE, last(&nodes)) => panic!("it ended early: {result:?}"),
        () = held.arrived() => {}
    }
    until("the call is cancelled", async || {
        provider
            .metric("grpc_requests_total", &["DeleteNodes", "CANCELLED"])
            .await
            .is_some()
    })
    .await;
    held.release();
    expect_only_last_removed(&lab, &provider, &nodes).await;
}

#[tokio::test]
async fn sigterm_lets_a_write_under_way_finish() {
    let (lab, mut provider, nodes) = start_with_workers(2).await;
    let mut held = lab.proxy.hold(MARKING);
    let terminate = async {
        held.arrived().await;
        provider.terminate();
        until("it has stopped accepting", async || {
            !provider.logged("shutting down").is_empty()
        })
        .await;
        held.release();
    };
    tokio::join!(provider.delete(ONE, last(&nodes)), terminate).0.unwrap();
    assert!(provider.exit_status().await.success());
    assert_eq!(lab.replicas(ONE).await, 1);
}

#[tokio::test]
async fn a_kill_between_any_two_requests_loses_nothing_and_the_retry_counts_once() {
    for (pattern, lands) in [
        ("GET */machines?*labelSelector", false),
        (MARKING, false),
        (MARKING, true),
        (SCALE, false),
        (SCALE, true),
    ] {
        let (lab, provider, nodes) = start_with_workers(3).await;
        // A Node that outlives its Machine in the cache is refused as a stranger, so the Machine stays for the retry.
        lab.controllers().deployments_stopped = true;
        let (mut held, caller) = (lab.proxy.hold(pattern), (*provider).clone());
        tokio::select! {
            result = caller.delete(ONE, last(&nodes)) => panic!("it ended early: {result:?}"),
            () = held.arrived() => {}
        }
        // Holding the next request keeps the process from getting any further.
        let _next = lab
            .proxy
            .hold(if pattern == MARKING && lands { SCALE } else { "never" });
        if lands {
            held.release();
            until("it has landed", async || {
                let marked = lab
                    .machines(ONE)
                    .await
                    .iter()
                    .any(|machine| machine["metadata"]["annotations"][MARK].is_string());
                lab.replicas(ONE).await == 2 || (marked && pattern == MARKING)
            })
            .await;
        }
        drop(provider);
        lab.proxy.rules().once.clear();
        let successor = serve(&lab, &[]).await;
        successor.delete(ONE, last(&nodes)).await.unwrap();
        lab.controllers().deployments_stopped = false;
        expect_only_last_removed(&lab, &successor, &nodes).await;
    }
}

#[tokio::test]
async fn a_standby_writes_nothing_and_both_replicas_together_count_once() {
    let (lab, active, nodes) = start_with_workers(3).await;
    lab.kube
        .annotate(
            "machines",
            nodes[0].name(),
            MARK,
            Some("pve-autoscaler/2020-01-01T00:00:00Z"),
        )
        .await;
    let standby = serve(&lab, &[]).await;
    expect_hold(&standby, ONE, "leftover-mark").await;
    until("it has had something to say", async || {
        !standby.logged("LimitChanged").is_empty()
    })
    .await;
    assert_eq!((lab.proxy.count("PATCH "), lab.proxy.count("POST */events")), (0, 0));

    expect_tidy(&lab, &active, ONE).await;
    let (first, second) = tokio::join!(active.delete(ONE, last(&nodes)), standby.delete(ONE, last(&nodes)));
    assert!(first.is_ok() || second.is_ok());
    expect_only_last_removed(&lab, &active, &nodes).await;
}

#[tokio::test]
async fn a_machine_that_survives_an_absorbed_decrement_is_deleted() {
    let (lab, provider, nodes) = start_with_workers(3).await;
    lab.controllers().deletion_stopped = true;
    lab.kube.write(Write::delete("machines", nodes[0].name())).await;
    provider.delete(ONE, last(&nodes)).await.unwrap();
    lab.settle().await;
    assert_eq!(lab.removed(), [""; 0], "the remediated Machine took the decrement");
    lab.controllers().deletion_stopped = false;
    expect_tidy(&lab, &provider, ONE).await;
    let left = lab.reach(ONE, 2).await;
    assert!(
        left.iter().any(|node| node.name() == nodes[1].name())
            && left.iter().all(|node| node.name() != nodes[2].name())
    );
}

#[tokio::test]
async fn a_recorded_machine_is_not_deleted_directly_before_cluster_api_has_acted() {
    let (lab, provider, nodes) = start_with_workers(2).await;
    lab.controllers().deployments_stopped = true;
    provider.delete(ONE, last(&nodes)).await.unwrap();
    // A spent entry in the record makes the provider show that it has looked.
    let record = lab.kube.get(DEPLOYMENTS, ONE).await.unwrap()["metadata"]["annotations"][RECORD].clone();
    lab.kube
        .annotate(DEPLOYMENTS, ONE, RECORD, Some(&format!("{},gone", record.text())))
        .await;
    until("it has tidied up", async || {
        provider.refresh().await.unwrap();
        lab.kube.get(DEPLOYMENTS, ONE).await.unwrap()["metadata"]["annotations"][RECORD] == record
    })
    .await;
    assert_eq!(lab.proxy.count("DELETE "), 0);
}

#[tokio::test]
async fn nodes_are_decided_one_by_one_and_the_refused_are_reported() {
    let (lab, provider, nodes) = start_with_workers(3).await;
    lab.kube.annotate(DEPLOYMENTS, ONE, MIN_SIZE, Some("2")).await;
    let others = [
        lab.kube.get("nodes", "lab1-control-plane").await.unwrap(),
        populate(&lab, &provider, TWO, 1).await.remove(0),
    ];
    let named = vec![
        real(&others[0]),
        real(&others[1]),
        fake(&format!("pve-autoscaler://default/{TWO}/replica/1")),
        last(&nodes),
        real(&nodes[0]),
    ];
    let refusal = provider
        .rpc()
        .node_group_delete_nodes(pb::NodeGroupDeleteNodesRequest {
            id: id(ONE),
            nodes: named,
        })
        .await
        .unwrap_err();
    assert_eq!(
        (
            refusal.message().matches("is not a node of").count(),
            refusal.message().matches("min-size 2").count()
        ),
        (3, 1)
    );
    expect_only_last_removed(&lab, &provider, &nodes).await;
}

#[tokio::test]
async fn a_fake_node_is_refused_once_its_machine_has_joined_even_if_the_cache_lags() {
    let lab = lab_with(|_| {}).await;
    let provider = serve(&lab, &["--watch-timeout=1h"]).await;
    lab.controllers().kubelets_stopped = true;
    provider.increase(ONE, 1).await.unwrap();
    let ids = eventually("the Machine is listed", async || {
        Some(expect_instances(&provider, ONE, &["creating"]).await).filter(|ids| ids[0].contains("/machine/"))
    })
    .await;
    lab.proxy.freeze_watches();
    lab.controllers().kubelets_stopped = false;
    let nodes = lab.reach(ONE, 1).await;
    assert_refused(provider.delete(ONE, fake(&ids[0])).await, "has joined");
    expect_decrease(&provider, ONE, -1, Decrease::NothingToDo).await;
    assert_eq!(lab.replicas(ONE).await, 1);
    assert_refused(
        serve(&lab, &[])
            .await
            .delete(ONE, fake(nodes[0]["spec"]["providerID"].text()))
            .await,
        "has joined",
    );
}

#[tokio::test]
async fn decrease_target_size_takes_what_never_joined_and_is_never_refused() {
    let (lab, provider, nodes) = start_with_workers(2).await;
    add_failed_machine(&lab, ONE, "pv1-1").await;
    lab.controllers().creation_stopped = true;
    provider.increase(ONE, 1).await.unwrap();
    lab.settle().await;
    expect_decrease(&provider, ONE, -1, Decrease::Applied).await;
    expect_instances(&provider, ONE, &["running", "running", "InsufficientMemory"]).await;
    expect_decrease(&provider, ONE, -4, Decrease::Applied).await;
    expect_decrease(&provider, ONE, -4, Decrease::NothingToDo).await;
    assert_eq!(
        (lab.reach(ONE, 2).await[0].name(), lab.replicas(ONE).await),
        (nodes[0].name(), 2)
    );
}

/// A Machine with a VM and no Node. Returns its VMID and its instance's id.
async fn unjoined(lab: &Lab, provider: &Provider) -> (u32, String) {
    lab.controllers().kubelets_stopped = true;
    provider.increase(ONE, 1).await.unwrap();
    let machine = eventually("it is provisioned", async || {
        lab.machines(ONE)
            .await
            .pop()
            .filter(|machine| machine["spec"]["providerID"].is_string())
    })
    .await;
    let vmid = lab.kube.get("proxmoxmachines", machine.name()).await.unwrap()["spec"]["virtualMachineID"].number();
    let id = format!("pve-autoscaler://default/{ONE}/machine/{}", machine.name());
    until("it is listed", async || provider.instances(ONE).await[0].id == id).await;
    (vmid as u32, id)
}

#[tokio::test]
async fn a_failed_machine_whose_vmid_is_another_guests_is_left_out_and_stalls_its_group() {
    let (lab, provider) = start().await;
    let (vmid, instance) = unjoined(&lab, &provider).await;
    lab.pve().guests.insert(vmid, Guest::running("payroll", "pv1-1", GIB));
    assert_refused(
        provider.delete(ONE, fake(&instance)).await,
        &format!("VMID {vmid} belongs to a guest"),
    );

    fail(&lab, lab.machines(ONE).await[0].name(), "VMProvisionFailed", "x").await;
    assert!(!expect_limit(&provider, ONE, "stalled", 0).await.contains("payroll"));
    assert_eq!(
        (provider.sizes(ONE).await, provider.instances(ONE).await),
        (Some([0, 0, 0]), Vec::new())
    );
    expect_decrease(&provider, ONE, -1, Decrease::Refused("belongs to a guest")).await;
    assert_eq!(lab.proxy.count(MARKING), 0);
}

#[tokio::test]
async fn a_machine_is_kept_while_its_clone_has_no_name_and_removed_once_it_has() {
    let (lab, provider) = start().await;
    lab.controllers().kubelets_stopped = true;
    lab.pve().stage = std::time::Duration::from_secs(3600);
    provider.increase(ONE, 1).await.unwrap();
    let machine = eventually("there is a Machine", async || lab.machines(ONE).await.pop()).await;
    let vmid = eventually("its clone has begun", async || {
        let vm = lab.kube.get("proxmoxmachines", machine.name()).await?;
        vm["spec"]["virtualMachineID"].as_u64()
    })
    .await;
    expect_no_placeholder(&provider, ONE, 1).await;
    expect_decrease(&provider, ONE, -1, Decrease::Refused("does not bear its name")).await;
    assert_eq!(lab.replicas(ONE).await, 1);

    lab.pve().guest(vmid as u32).finish_clone();
    expect_provisioned(&lab, &provider, ONE, 1).await;
    expect_decrease(&provider, ONE, -1, Decrease::Applied).await;
    lab.reach(ONE, 0).await;
}

#[tokio::test]
async fn a_machine_whose_vmid_pve_cannot_vouch_for_just_now_is_not_removed() {
    let (lab, provider) = start().await;
    let (_, instance) = unjoined(&lab, &provider).await;
    // Until the provider sees the VM finished, the lock of its clone is another reason to keep it.
    expect_a_new_guest_list(&lab).await;
    until("its VM has been read", async || {
        provider.status().await["hosts"][0]["memory"]["workers"] == 2 * GIB
    })
    .await;
    lab.endpoints.values().for_each(|endpoint| endpoint.set(Mode::Dead));
    assert_refused(provider.delete(ONE, fake(&instance)).await, "which guest has VMID");
}

#[tokio::test]
async fn a_hung_pve_vouches_for_a_vmid_only_with_a_recent_reading() {
    let lab = lab_with(|_| {}).await;
    let provider = serve(&lab, &["--pve-poll-interval=1h", "--pve-max-age=2h"]).await;
    let (_, instance) = unjoined(&lab, &provider).await;
    lab.pve().canned.insert("cluster/resources".into(), Canned::Hang);
    until("the reading has aged", async || {
        provider.status().await["hosts"][0]["readingAgeSeconds"].as_f64() > Some(16.0)
    })
    .await;
    assert_refused(provider.delete(ONE, fake(&instance)).await, "did not confirm just now");
}

#[tokio::test]
async fn a_failed_machine_loses_its_error_info_while_its_host_cannot_be_read() {
    let (lab, provider) = start().await;
    unjoined(&lab, &provider).await;
    fail(
        &lab,
        lab.machines(ONE).await[0].name(),
        "VMProvisionFailed",
        "cloud-init failed execution",
    )
    .await;
    expect_instances(&provider, ONE, &["BootstrapFailed"]).await;
    lab.pve()
        .canned
        .insert("pv1-1/qemu".into(), Canned::Fail((595, "Connection refused".into())));
    expect_sizes(&provider, ONE, [0, 0, 0]).await;
    assert_eq!(provider.instances(ONE).await, []);
}

#[tokio::test]
async fn an_empty_replica_is_kept_while_a_ready_node_is_under_pressure() {
    let (lab, provider, nodes) = start_with_workers(1).await;
    lab.controllers().creation_stopped = true;
    provider.increase(ONE, 1).await.unwrap();
    lab.kube
        .write(Write::status(
            "machines",
            nodes[0].name(),
            false_condition("NodeHealthy", "NotHealthy", "DiskPressure"),
        ))
        .await;
    lab.settle().await;
    let ids = expect_instances(&provider, ONE, &["running", "creating"]).await;
    assert_refused(
        provider.delete(ONE, fake(&ids[1])).await,
        "in place of the empty replica",
    );
}

#[tokio::test]
async fn deletes_that_are_waiting_go_in_one_write() {
    let lab = lab_with(|options| options.groups[0].deployment = json!({"spec": {"replicas": 5}})).await;
    let nodes = lab.reach(ONE, 5).await;
    lab.controllers().vms_stopped = true;
    set_replicas(&lab, ONE, 6).await;
    // A change of status would cost the write a conflict and a second try, so the stand-ins finish first.
    lab.settle().await;
    let provider = Provider::start(&lab, command(&lab, &["serve"]).env("RUST_LOG", "pve_autoscaler=debug")).await;
    let unjoined = lab
        .machines(ONE)
        .await
        .into_iter()
        .find(|machine| machine["spec"]["providerID"].is_null());
    let unjoined = format!("pve-autoscaler://default/{ONE}/machine/{}", unjoined.unwrap().name());
    let named = Vec::from_iter(nodes[1..].iter().map(real).chain([fake(&unjoined)]));

    let waiting = || provider.logged("a deletion is in line").len();
    let mut held = lab.proxy.hold("GET */machines?*labelSelector");
    let release_once_all_wait = async {
        held.arrived().await;
        until("every call is waiting", async || waiting() == named.len()).await;
        held.release();
    };
    let calls = join_all(named.iter().map(|node| provider.delete(ONE, node.clone())));
    let (results, ()) = tokio::join!(calls, release_once_all_wait);
    assert!(results.iter().all(Result::is_ok), "{results:?}");
    assert_eq!(lab.reach(ONE, 1).await[0].name(), nodes[0].name());
    assert_eq!(lab.proxy.count(SCALE), 1, "{:?}", provider.logged("decision"));
}

#[tokio::test]
async fn a_placeholder_whose_machine_has_since_been_born_lowers_nothing() {
    let (lab, provider) = start().await;
    lab.controllers().creation_stopped = true;
    provider.increase(ONE, 1).await.unwrap();
    let ids = expect_instances(&provider, ONE, &["creating"]).await;
    lab.controllers().creation_stopped = false;
    lab.reach(ONE, 1).await;
    provider.delete(ONE, fake(&ids[0])).await.unwrap();
    assert_eq!(lab.replicas(ONE).await, 1);
}
