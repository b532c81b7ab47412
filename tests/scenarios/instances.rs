//! How Machines are reported, whatever state they are in.

use crate::support::*;

#[tokio::test]
async fn a_joined_machine_is_reported_under_its_nodes_exact_provider_id_whatever_that_is() {
    for (ccm, fix) in [
        (Ccm::RegionAndVmid, "config.features.provider: capmox"),
        (Ccm::Talos, "providerIDInjection"),
    ] {
        let (lab, provider) = start_with(|options| options.controllers.ccm = ccm).await;
        let node = &populate(&lab, &provider, ONE, 1).await[0];
        assert_eq!(
            expect_instances(&provider, ONE, &["running"]).await,
            [node["spec"]["providerID"].text()]
        );
        assert_eq!(provider.group_for(real(node)).await, id(ONE));

        assert!(
            expect_problem(&provider, "provider-id-mismatch").await["fix"]
                .text()
                .contains(fix)
        );
        assert_eq!(
            provider.metric("problems", &[ONE, "provider-id-mismatch"]).await,
            Some(1.0)
        );
        until("the problem is logged and an Event", async || {
            provider.refresh().await.unwrap();
            lab.kube
                .list("events")
                .await
                .iter()
                .any(|event| event["regarding"]["name"] == ONE && event["note"].text().contains(fix))
        })
        .await;
        assert!(
            provider
                .logged("Problem")
                .iter()
                .any(|line| line["detail"].text().contains(fix))
        );

        provider.delete(ONE, real(node)).await.unwrap();
        lab.reach(ONE, 0).await;
    }
}

#[tokio::test]
async fn a_node_with_no_provider_id_is_left_out_but_keeps_its_group_and_can_be_removed() {
    let lab = lab_with(|options| options.controllers.ccm = Ccm::Absent).await;
    let provider = serve(&lab, &["--set-provider-id=false"]).await;
    let nodes = populate(&lab, &provider, ONE, 2).await;
    assert_eq!(provider.instances(ONE).await, []);
    assert_eq!(provider.group_for(real(&nodes[1])).await, id(ONE));
    expect_problem(&provider, "provider-id-missing").await;
    provider.delete(ONE, real(&nodes[1])).await.unwrap();
    assert_eq!(lab.reach(ONE, 1).await[0].name(), nodes[0].name());
}

#[tokio::test]
async fn an_empty_provider_id_is_filled_in_for_a_worker_and_for_no_other_node() {
    let (lab, provider) = start_with(|options| options.controllers.ccm = Ccm::Absent).await;
    provider.increase(ONE, 1).await.unwrap();
    let machine = eventually("Cluster API has matched the Node", async || {
        provider.refresh().await.unwrap();
        lab.machines(ONE)
            .await
            .pop()
            .filter(|machine| machine["status"]["nodeRef"].is_object())
    })
    .await;
    assert_eq!(
        lab.nodes(ONE).await[0]["spec"]["providerID"],
        machine["spec"]["providerID"]
    );
    assert_eq!(lab.proxy.count("PATCH /api/v1/nodes/lab1-control-plane"), 0);
}

#[tokio::test]
async fn a_node_that_keeps_the_uninitialized_taint_stalls_its_group_alone() {
    let (lab, provider) = start_with(|options| options.controllers.ccm = Ccm::RegionAndVmid).await;
    populate(&lab, &provider, ONE, 1).await;
    expect_limit(&provider, ONE, "stalled", 0).await;
    assert_eq!(
        [provider.sizes(ONE).await, provider.sizes(TWO).await],
        [Some([0, 1, 1]), Some([0, 0, 12])]
    );
}

#[tokio::test]
async fn a_node_is_matched_by_its_uuid_and_never_by_name_against_it() {
    let (lab, provider) = start_with(|_| {}).await;
    lab.controllers().kubelets_stopped = true;
    provider.increase(ONE, 1).await.unwrap();
    let (vmid, guest) = eventually("the VM runs", async || {
        lab.pve()
            .guests
            .iter()
            .find(|(_, guest)| guest.name.starts_with(ONE) && guest.started.is_some())
            .map(|(vmid, guest)| (*vmid, guest.clone()))
    })
    .await;
    let node = |guest| pve_autoscaler::lab::controllers::node(vmid, &guest, Ccm::Talos);
    let mut leftover = node(Guest {
        uuid: "deadbeef-0000-4000-8000-000000000000".into(),
        ..guest.clone()
    });
    leftover["spec"]["providerID"] = "talos://nocloud/192.0.2.250".into();
    let leftover = lab.kube.create(leftover).await;
    let renamed = lab
        .kube
        .create(node(Guest {
            name: "talos-x7k-2ld".into(),
            ..guest
        }))
        .await;
    assert_eq!(
        expect_instances(&provider, ONE, &["running"]).await,
        [renamed["spec"]["providerID"].text()]
    );
    assert_eq!(provider.group_for(real(&leftover)).await, "");

    lab.kube.write(Write::delete("nodes", renamed.name())).await;
    expect_instances(&provider, ONE, &["creating"]).await;
}

#[tokio::test]
async fn replicas_with_no_machine_have_stable_placeholders_that_resolve_to_their_group() {
    let (lab, provider) = start().await;
    lab.controllers().creation_stopped = true;
    provider.increase(ONE, 2).await.unwrap();
    let ids = expect_instances(&provider, ONE, &["creating"; 2]).await;
    provider.increase(ONE, 1).await.unwrap();
    assert_eq!(expect_instances(&provider, ONE, &["creating"; 3]).await[..2], ids);
    assert_eq!(provider.group_for(fake(&ids[1])).await, id(ONE));
}

#[tokio::test]
async fn a_provisioned_machine_with_a_provider_id_that_never_joins_stays_creating_and_can_be_removed() {
    let (lab, provider) = start().await;
    lab.controllers().kubelets_stopped = true;
    provider.increase(ONE, 2).await.unwrap();
    expect_provisioned(&lab, &provider, ONE, 2).await;
    let ids = expect_instances(&provider, ONE, &["creating"; 2]).await;
    provider.delete(ONE, fake(&ids[0])).await.unwrap();
    expect_decrease(&provider, ONE, -1, Decrease::Applied).await;
    lab.reach(ONE, 0).await;
}

#[tokio::test]
async fn a_failed_machine_carries_error_info_and_may_be_removed_below_min() {
    for flavour in [Flavour::Current, Flavour::Legacy] {
        let (lab, provider) = start_with(|options| options.flavour = flavour).await;
        lab.kube.annotate(DEPLOYMENTS, ONE, MIN_SIZE, Some("1")).await;
        add_failed_machine(&lab, ONE, "pv1-1").await;
        let ids = expect_instances(&provider, ONE, &["InsufficientMemory"]).await;
        let status = provider.instances(ONE).await.remove(0).status.unwrap();
        assert_eq!(
            (status.instance_state, status.error_info.unwrap().instance_error_class),
            (2, 1)
        );
        provider.delete(ONE, fake(&ids[0])).await.unwrap();
        lab.reach(ONE, 0).await;
    }
}

#[tokio::test]
async fn each_cause_of_failure_has_its_code_and_class() {
    let (lab, provider) = start().await;
    lab.controllers().vms_stopped = true;
    provider.increase(ONE, 1).await.unwrap();
    let machine = eventually("there is a Machine", async || lab.machines(ONE).await.pop()).await;
    for (reason, message, code, class) in [
        ("VMProvisionFailed", "No free vmid found in vmIDRange", "NoFreeVMID", 1),
        (
            "VMProvisionFailed",
            "VM template not found: found 2 VM templates",
            "TemplateNotFound",
            99,
        ),
        (
            "VMProvisionFailed",
            "cloud-init failed execution",
            "BootstrapFailed",
            99,
        ),
        (
            "VMProvisionFailed",
            "expected VM name to match \"a\" but it was \"payroll\"",
            "VMIDConflict",
            99,
        ),
        ("TaskFailed", "qmclone: clone failed", "ProvisioningFailed", 99),
    ] {
        fail(&lab, machine.name(), reason, message).await;
        expect_instances(&provider, ONE, &[code]).await;
        let error = provider
            .instances(ONE)
            .await
            .remove(0)
            .status
            .unwrap()
            .error_info
            .unwrap();
        assert!(
            error.instance_error_class == class && !error.error_message.contains("payroll"),
            "{error:?}"
        );
    }
}

#[tokio::test]
async fn a_machine_that_will_never_come_is_failed_after_two_minutes_and_stalls_its_group() {
    // Only the embedded server lets an object be made older.
    let (lab, provider) = start_with(|options| options.real = false).await;
    lab.pve().guest(101).lock = Some("backup");
    set_replicas(&lab, ONE, 1).await;
    until("the clone is rejected", async || !lab.refused().is_empty()).await;
    lab.settle().await;
    expect_instances(&provider, ONE, &["creating"]).await;
    let old = json!({"metadata": {"creationTimestamp": "2020-01-01T00:00:00Z"}});
    lab.kube
        .patch("proxmoxmachines", lab.machines(ONE).await[0].name(), old)
        .await;
    expect_instances(&provider, ONE, &["VMNotCreated"]).await;
    assert!(
        expect_limit(&provider, ONE, "stalled", 0)
            .await
            .contains("no VM after two minutes")
    );
}

#[tokio::test]
async fn a_failed_machine_that_is_stuck_in_deletion_loses_its_error_info() {
    let (lab, provider) = start().await;
    lab.controllers().deletion_stopped = true;
    add_failed_machine(&lab, ONE, "pv1-1").await;
    let ids = expect_instances(&provider, ONE, &["InsufficientMemory"]).await;
    provider.delete(ONE, fake(&ids[0])).await.unwrap();
    assert_eq!(
        provider.instances(ONE).await[0].status,
        Some(pb::InstanceStatus {
            instance_state: 3,
            error_info: None
        })
    );
}
