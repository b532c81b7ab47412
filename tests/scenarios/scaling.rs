//! Growing and shrinking when nothing is wrong.

use crate::support::*;

async fn up_and_down(flavour: Flavour) {
    let (lab, provider) = start_with(|options| options.flavour = flavour).await;
    assert_eq!(provider.scale_up(8).await.unwrap(), [(ONE.into(), 4), (TWO.into(), 4)]);
    assert_eq!(provider.target(ONE).await, 4, "a write shows in the very next read");
    for group in [ONE, TWO] {
        let nodes = lab.reach(group, 4).await;
        expect_instances(&provider, group, &["running"; 4]).await;
        for node in &nodes {
            assert_eq!(provider.group_for(real(node)).await, id(group));
            provider.delete(group, real(node)).await.unwrap();
        }
        assert_eq!(provider.target(group).await, 0);
        lab.reach(group, 0).await;
        expect_tidy(&lab, &provider, group).await;
        assert_eq!(
            lab.kube.get(DEPLOYMENTS, group).await.unwrap()["spec"]["replicas"],
            0,
            "zero is written, not left out"
        );
    }
    assert_eq!((lab.refused().len(), lab.removed().len()), (0, 8));
}

#[tokio::test]
async fn scales_to_four_and_four_and_back_to_an_explicit_zero() {
    up_and_down(Flavour::Current).await;
}

#[tokio::test]
async fn scales_up_and_down_on_v1beta1_and_v1alpha1() {
    up_and_down(Flavour::Legacy).await;
}

#[tokio::test]
async fn scales_up_and_down_on_cappx() {
    up_and_down(Flavour::Cappx).await;
}

#[tokio::test]
async fn a_host_with_room_for_one_lowers_max_size_and_gives_one_and_seven_in_one_scan() {
    let (lab, provider) = start().await;
    lab.leave_room_for("pv1-1", 1);
    expect_sizes(&provider, ONE, [0, 0, 1]).await;
    assert_eq!(provider.scale_up(8).await.unwrap(), [(ONE.into(), 1), (TWO.into(), 7)]);
    lab.reach(ONE, 1).await;
    lab.reach(TWO, 7).await;
    assert_eq!(lab.refused(), [""; 0]);
}

#[tokio::test]
async fn an_increase_reads_the_host_again_and_is_all_or_nothing() {
    let lab = lab_with(|_| {}).await;
    let provider = serve(&lab, &["--pve-poll-interval=1h", "--pve-max-age=2h"]).await;
    lab.leave_room_for("pv1-1", 1);
    let refusal = provider.increase(ONE, 2).await;
    assert!(
        !format!("{refusal:?}").contains("old-database"),
        "no other guest is named"
    );
    assert_fails(
        refusal,
        Code::ResourceExhausted,
        "reservable-memory: pv1-1: 29.2 GiB x 100% - 26 GiB",
    );
    assert_eq!(lab.replicas(ONE).await, 0);
}

#[tokio::test]
async fn increases_that_race_for_one_host_cannot_spend_its_memory_twice() {
    let (lab, provider) = start_with(|options| options.groups[1] = GroupSpec::new(TWO, "pv1-1", 101, 12)).await;
    lab.leave_room_for("pv1-1", 3);
    // The first write stays in the air for a few polls, in which the second is checked unless it has to wait.
    let mut held = lab.proxy.hold(SCALE);
    let linger = async {
        held.arrived().await;
        let polls = || {
            lab.pve()
                .requests
                .iter()
                .filter(|request| request.ends_with("/qemu"))
                .count()
        };
        let before = polls();
        until("the host has been polled", async || polls() > before + 2).await;
        held.release();
    };
    let (first, second, ()) = tokio::join!(provider.increase(ONE, 2), provider.increase(TWO, 2), linger);
    assert_ne!(first.is_ok(), second.is_ok());
    assert_fails(first.and(second), Code::ResourceExhausted, "reservable-memory");
    assert_eq!(lab.replicas(ONE).await + lab.replicas(TWO).await, 2);
}

#[tokio::test]
async fn a_group_on_several_hosts_fills_both_and_is_blocked_by_either() {
    let (lab, provider) = start_with(|options| {
        let ceph = pve_autoscaler::lab::pve::Store::ceph(900 * GIB);
        options.pve.add_shared_store("ceph", &ceph);
        options.pve.guests.insert(
            102,
            Guest {
                store: "ceph".into(),
                ..Guest::template("pv1-1")
            },
        );
        options.pve.qdevice = true;
        options.infra_cluster = json!({"allowedNodes": ["pv1-1", "pv1-2"]});
        options.groups = vec![GroupSpec {
            machine: json!({"allowedNodes": null}),
            ..GroupSpec::new(ONE, "pv1-1", 102, 12)
        }];
    })
    .await;
    lab.leave_room_for("pv1-1", 2);
    lab.leave_room_for("pv1-2", 3);
    expect_sizes(&provider, ONE, [0, 0, 5]).await;
    provider.increase(ONE, 5).await.unwrap();
    lab.reach(ONE, 5).await;
    assert_eq!(lab.refused(), [""; 0]);
    lab.pve().host("pv1-2").online = false;
    assert!(
        expect_limit(&provider, ONE, "host-offline", 0)
            .await
            .contains("pv1-2 is offline")
    );
}

#[tokio::test]
async fn only_annotated_and_selected_deployments_of_the_named_cluster_are_groups() {
    let lab = lab_with(|options| {
        let variants = [
            ("unannotated", json!({"metadata": {"annotations": {MAX_SIZE: null}}})),
            ("unselected", json!({"metadata": {"labels": {"scaled": "no"}}})),
            ("elsewhere", json!({"spec": {"clusterName": "lab2"}})),
        ];
        options.groups.extend(variants.map(|(name, deployment)| GroupSpec {
            deployment,
            ..GroupSpec::new(name, "pv1-1", 101, 3)
        }));
    })
    .await;
    let provider = serve(&lab, &["--group-selector=scaled!=no"]).await;
    assert_eq!(
        Vec::from_iter(provider.groups().await.into_iter().map(|group| group.id)),
        [id(ONE), id(TWO)]
    );
}

#[tokio::test]
async fn bad_input_is_refused_and_changes_nothing() {
    let (lab, provider, nodes) = start_with_workers(1).await;
    assert_fails(provider.increase("nobody", 1).await, Code::NotFound, "no node group");
    assert_fails(provider.decrease("nobody", -1).await, Code::NotFound, "no node group");
    assert_fails(
        provider.delete("nobody", real(&nodes[0])).await,
        Code::NotFound,
        "no node group",
    );
    assert_fails(provider.template("nobody").await, Code::NotFound, "no node group");
    for delta in [0, -1, i32::MAX, i32::MIN] {
        assert_fails(provider.increase(ONE, delta).await, Code::InvalidArgument, "delta");
    }
    for delta in [0, 1, i32::MIN] {
        assert_fails(provider.decrease(ONE, delta).await, Code::InvalidArgument, "delta");
    }
    assert_fails(
        provider.delete(ONE, pb::ExternalGrpcNode::default()).await,
        Code::InvalidArgument,
        "name",
    );
    for stranger in [
        "",
        "template-node-for-x-1",
        "pve-autoscaler://default/nobody/replica/1",
        "lab1-control-plane",
    ] {
        assert_eq!(provider.group_for(fake(stranger)).await, "");
    }
    assert_eq!(lab.proxy.count("PATCH "), 0);
}

#[tokio::test]
async fn a_thousand_reads_make_no_request_to_kubernetes_or_pve() {
    let lab = lab_with(|options| options.groups[0].deployment = json!({"spec": {"replicas": 2}})).await;
    let nodes = lab.reach(ONE, 2).await;
    let provider = serve(
        &lab,
        &["--pve-poll-interval=1h", "--pve-max-age=2h", "--watch-timeout=1h"],
    )
    .await;
    // The first scan is when each group's binding limit becomes an Event.
    until("both Events are written", async || {
        provider.refresh().await.is_ok() && lab.kube.list("events").await.len() == 2
    })
    .await;
    // That is a chore of its own, which can come after both.
    until("its Node has been noted on the group", async || {
        let group = lab.kube.get(DEPLOYMENTS, ONE).await.unwrap();
        group["metadata"]["annotations"][pool::LAST_NODE].is_string()
    })
    .await;
    let requests = || (lab.proxy.count(""), lab.pve().requests.len());
    let before = requests();
    for _ in 0..125 {
        provider.refresh().await.unwrap();
        assert_eq!(provider.sizes(ONE).await, Some([0, 2, 6]));
        assert_eq!(provider.group_for(real(&nodes[0])).await, id(ONE));
        assert_eq!(provider.instances(ONE).await.len(), 2);
        provider.template(TWO).await.unwrap();
        provider
            .rpc()
            .node_group_get_options(pb::NodeGroupAutoscalingOptionsRequest {
                id: id(ONE),
                defaults: None,
            })
            .await
            .unwrap();
        provider.rpc().gpu_label(pb::GpuLabelRequest {}).await.unwrap();
    }
    assert_eq!(requests(), before);
    assert!(before.0 > 0 && before.1 > 0);
}

#[tokio::test]
async fn the_price_prefers_the_lighter_weight_and_then_the_roomier_host() {
    let lab = lab_with(|_| {}).await;
    let prices = async |provider: &Provider| {
        let time = |seconds| Some(prost_types::Timestamp { seconds, nanos: 0 });
        let mut prices = Vec::new();
        for group in [ONE, TWO] {
            let node = Some(pb::ExternalGrpcNode {
                name: format!("template-node-for-{}-5577", id(group)),
                ..Default::default()
            });
            let old = pb::PricingNodePriceRequest {
                node: node.clone(),
                start_time: time(0),
                end_time: time(7200),
                ..Default::default()
            };
            let new = pb::PricingNodePriceRequest {
                node,
                start_timestamp: time(0),
                end_timestamp: time(3600),
                ..Default::default()
            };
            let hour = provider.rpc().pricing_node_price(new).await.unwrap().get_ref().price;
            assert_eq!(
                provider.rpc().pricing_node_price(old).await.unwrap().get_ref().price,
                2.0 * hour
            );
            prices.push(hour);
        }
        assert!(
            provider
                .rpc()
                .pricing_pod_price(pb::PricingPodPriceRequest::default())
                .await
                .unwrap()
                .get_ref()
                .price
                > 0.0
        );
        (prices[0], prices[1])
    };
    let (one, two) = prices(&serve(&lab, &[]).await).await;
    assert!(two < one);
    let (one, two) = prices(&serve_configured(&lab, "hosts: {pv1-1: {priceWeight: 0.9}}").await).await;
    assert!(one < two);
}
