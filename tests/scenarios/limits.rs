//! For each limit: no VM is refused while it is on, and the lab refuses or fails one when it is ignored.

use std::time::Duration;

use pve_autoscaler::lab::pve::Bridge;

use crate::support::*;

const IGNORE: &str = "pve-autoscaler/ignore-limits";

/// `limit` leaves the second group `room`. With `also` ignored besides it, one more VM meets `refusal`.
async fn check(lab: &Lab, provider: &Provider, limit: &str, also: &str, room: u64, refusal: &str) {
    expect_limit(provider, TWO, limit, room).await;
    assert_fails(
        provider.increase(TWO, room as i32 + 1).await,
        Code::ResourceExhausted,
        limit,
    );
    if room > 0 {
        provider.increase(TWO, room as i32).await.unwrap();
        lab.reach(TWO, room as usize).await;
    }
    assert_eq!(lab.refused(), [""; 0]);
    lab.kube
        .annotate(DEPLOYMENTS, TWO, IGNORE, Some(&format!("{limit},{also}")))
        .await;
    provider.increase(TWO, 1).await.unwrap();
    let refused = eventually("the lab refuses the VM", async || lab.refused().pop()).await;
    assert!(refused.contains(refusal), "{refused}");
}

/// The same for a limit of the second group's own, which must leave the first one open.
async fn check_alone(limit: &str, room: u64, refusal: &str, change: impl FnOnce(&mut Options)) {
    let (lab, provider) = start_with(change).await;
    assert_eq!(provider.sizes(ONE).await, Some([0, 0, 6]));
    check(&lab, &provider, limit, "", room, refusal).await;
}

fn add(options: &mut Options, guest: Guest) {
    options.pve.guests.insert(500, guest);
}

#[tokio::test]
async fn reservable_memory() {
    check_alone("reservable-memory", 2, "cannot reserve", |options| {
        add(options, Guest::stopped("old", "pv1-2", 36 * GIB))
    })
    .await;
}

#[tokio::test]
async fn reservable_memory_on_cappx_counts_running_vms_only() {
    let (lab, provider) = start_with(|options| {
        options.flavour = Flavour::Cappx;
        options.pve.host("pv1-2").own_use = 0;
        add(options, Guest::running("busy", "pv1-2", 36 * GIB));
        options.pve.guests.insert(501, Guest::stopped("old", "pv1-2", 99 * GIB));
        options.groups[1].deployment = json!({"metadata": {"annotations": {IGNORE: "free-memory"}}});
    })
    .await;
    check(
        &lab,
        &provider,
        "reservable-memory",
        "free-memory",
        2,
        "no nodes available",
    )
    .await;
}

#[tokio::test]
async fn free_memory() {
    check_alone("free-memory", 2, "out of memory", |options| {
        options.pve.host("pv1-2").own_use = 35 * GIB
    })
    .await;
}

#[tokio::test]
async fn storage() {
    check_alone("storage", 2, "no space left", |options| {
        options.pve.host("pv1-2").stores.get_mut("local-lvm").unwrap().size = 60 * GIB
    })
    .await;
    check_alone("storage", 0, "does not exist", |options| {
        options.groups[1].machine = json!({"storage": "nvme"})
    })
    .await;
    check_alone("storage", 0, "not online", |options| {
        options.pve.host("pv1-2").stores.get_mut("local-lvm").unwrap().active = false
    })
    .await;
}

#[tokio::test]
async fn ip_pool() {
    let (lab, provider) = start_with(|options| options.addresses = 3).await;
    check(&lab, &provider, "ip-pool", "", 2, "pool is empty").await;
}

#[tokio::test]
async fn vmid_range() {
    check_alone("vmid-range", 2, "No free vmid", |options| {
        options.groups[1].machine = json!({"vmIDRange": {"start": 499, "end": 501}});
        add(options, Guest::stopped("other", "pv1-1", GIB));
    })
    .await;
}

#[tokio::test]
async fn vcpu() {
    check_alone("vcpu", 0, "MAX 12 vcpus", |options| {
        options.groups[1].machine = json!({"numCores": 14})
    })
    .await;
}

#[tokio::test]
async fn vcpu_on_cappx_also_limits_the_sum() {
    check_alone("vcpu", 2, "no nodes available", |options| {
        options.flavour = Flavour::Cappx;
        add(
            options,
            Guest {
                cores: 44,
                ..Guest::running("busy", "pv1-2", GIB)
            },
        );
    })
    .await;
}

#[tokio::test]
async fn devices() {
    let (lab, provider) = start_with(|options| {
        options.pve.add_devices("gpu", "pv1-2", 3);
        options.pve.guest(9101).set("hostpci0", "mapping=gpu,pcie=1");
        add(
            options,
            Guest::stopped("desktop", "pv1-2", GIB).with("hostpci0", "0000:01:00"),
        );
    })
    .await;
    expect_limit(&provider, TWO, "devices", 3).await;
    *lab.pve().guest(500) = Guest::running("desktop", "pv1-2", GIB).with("hostpci0", "0000:01:00");
    check(&lab, &provider, "devices", "", 2, "free device").await;

    assert_eq!(provider.sizes(ONE).await, Some([0, 0, 6]));
    let is_guest_of_pv1_1 = |request: &String| request.contains("pv1-1/qemu/") && !request.contains("/101/");
    assert!(
        !lab.pve().requests.iter().any(is_guest_of_pv1_1),
        "no group there needs a device"
    );
}

#[tokio::test]
async fn provider() {
    check_alone("provider", 0, "cannot list containers", |options| {
        let container = Guest {
            container: true,
            cpulimit: Some("0.5"),
            ..Guest::running("dns", "pv1-2", GIB)
        };
        add(options, container);
    })
    .await;
}

#[tokio::test]
async fn clones_in_flight() {
    let lab = lab_with(|options| options.controllers.clone_lock_limit = Some(2)).await;
    let provider = serve_configured(&lab, "hosts: {pv1-2: {maxClonesInFlight: 2}}").await;
    provider.increase(TWO, 2).await.unwrap();
    lab.reach(TWO, 2).await;
    expect_limit(&provider, TWO, "clones-in-flight", 2).await;
    lab.pve().stage = Duration::from_secs(3600);
    provider.increase(TWO, 2).await.unwrap();
    check(&lab, &provider, "clones-in-flight", "", 0, "can't lock file").await;
}

#[tokio::test]
async fn template() {
    let by_tags =
        |tags: Value| json!({"sourceNode": null, "templateID": null, "templateSelector": {"matchTags": tags}});
    check_alone("template", 0, "does not exist", |options| {
        drop(options.pve.guests.remove(&9101))
    })
    .await;
    check_alone("template", 0, "locked", |options| {
        options.pve.guest(9101).lock = Some("backup")
    })
    .await;
    check_alone("template", 0, "found 0", |options| {
        options.groups[1].machine = by_tags(json!(["debian"]))
    })
    .await;
    check_alone("template", 0, "found 2", |options| {
        options.groups[1].machine = by_tags(json!(["k8s", "ubuntu"]))
    })
    .await;
    check_alone("template", 0, "local storage", |options| {
        options.groups[1].machine = json!({"sourceNode": "pv1-1", "templateID": 101})
    })
    .await;
}

#[tokio::test]
async fn a_template_is_found_by_its_tags() {
    let (_lab, provider) = start_with(|options| {
        options.pve.guest(9101).tags = "two".into();
        options.groups[1].machine =
            json!({"sourceNode": null, "templateID": null, "templateSelector": {"matchTags": ["TWO"]}});
    })
    .await;
    expect_sizes(&provider, TWO, [0, 0, 12]).await;
}

#[tokio::test]
async fn a_source_that_is_no_template_or_whose_disk_cannot_shrink_warns_and_works() {
    let (lab, provider) = start_with(|options| options.pve.guest(9101).disk = 30 * GIB).await;
    lab.pve().guest(101).template = false;
    for group in [ONE, TWO] {
        expect_limit_state(&provider, group, "template", "warning").await;
        provider.increase(group, 1).await.unwrap();
        lab.reach(group, 1).await;
    }
}

#[tokio::test]
async fn network() {
    check_alone("network", 0, "does not exist", |options| {
        options.pve.host("pv1-2").bridges.clear()
    })
    .await;
    let portless = Bridge {
        vlan_aware: false,
        port: None,
        ..Bridge::default()
    };
    check_alone("network", 0, "no physical interface", |options| {
        drop(options.pve.host("pv1-2").bridges.insert("vmbr0".into(), portless))
    })
    .await;
}

#[tokio::test]
async fn a_vlan_tag_on_a_plain_bridge_warns_and_does_not_block() {
    let (lab, provider) =
        start_with(|options| options.pve.host("pv1-2").bridges.get_mut("vmbr0").unwrap().vlan_aware = false).await;
    expect_limit_state(&provider, TWO, "network", "warning").await;
    provider.increase(TWO, 1).await.unwrap();
    lab.reach(TWO, 1).await;
}

#[tokio::test]
async fn host_offline() {
    let (lab, provider) = start_with(|options| options.pve.qdevice = true).await;
    lab.pve().host("pv1-2").online = false;
    check(&lab, &provider, "host-offline", "template,stale", 0, "cannot find node").await;
    assert_eq!(provider.sizes(ONE).await, Some([0, 0, 6]));
}

#[tokio::test]
async fn quorum() {
    let (lab, provider) = start().await;
    lab.pve().host("pv1-1").online = false;
    lab.endpoints["pv1-1"].set(Mode::Dead);
    check(&lab, &provider, "quorum", "", 0, "no quorum").await;
}

#[tokio::test]
async fn maintenance() {
    for version in [7, 9] {
        check_alone("maintenance", 0, "maintenance", |options| {
            options.pve.version = version;
            options.pve.host("pv1-2").maintenance = true;
        })
        .await;
    }
}

#[tokio::test]
async fn stale() {
    let lab = lab_with(|_| {}).await;
    let provider = serve(&lab, &["--pve-max-age=3s"]).await;
    lab.pve()
        .canned
        .insert("pv1-2/qemu".into(), Canned::Fail((596, "Connection timed out".into())));
    lab.leave_room_for("pv1-2", 0);
    check(&lab, &provider, "stale", "", 0, "cannot reserve").await;
}

#[tokio::test]
async fn privileges() {
    let (lab, provider) = start_with(|options| {
        add(options, Guest::stopped("hidden", "pv1-2", 40 * GIB));
        options.pve.denied.push(500);
    })
    .await;
    check(&lab, &provider, "privileges", "", 0, "cannot reserve").await;
}

#[tokio::test]
async fn a_token_that_goes_blind_never_makes_a_host_look_empty() {
    let lab = lab_with(|options| add(options, Guest::stopped("big", "pv1-2", 40 * GIB))).await;
    let provider = serve(&lab, &["--pve-poll-interval=1h", "--pve-max-age=2h"]).await;
    lab.pve().privileges.retain(|privilege| *privilege != "VM.Audit");
    assert_fails(
        provider.increase(TWO, 1).await,
        Code::ResourceExhausted,
        "lacks VM.Audit on /vms",
    );
    lab.pve().privileges.push("VM.Audit");
    for _ in 0..3 {
        assert_fails(provider.increase(TWO, 1).await, Code::ResourceExhausted, "");
    }
    expect_limit(&provider, TWO, "reservable-memory", 0).await;
}

#[tokio::test]
async fn an_optional_check_that_may_not_look_is_skipped_and_blocks_nothing() {
    let lab = lab_with(|options| options.pve.privileges = vec!["Sys.Audit", "VM.Audit"]).await;
    lab.proxy.always("/inclusterippools", 403);
    let provider = serve(&lab, &[]).await;
    for limit in ["storage", "network", "ip-pool"] {
        expect_limit_state(&provider, TWO, limit, "skipped").await;
    }
    assert_eq!(provider.sizes(TWO).await, Some([0, 0, 12]));
}

#[tokio::test]
async fn the_configuration_reaches_each_limit() {
    let lab = lab_with(|options| options.pve.host("pv1-2").own_use = 40 * GIB).await;
    for (config, group, limit, room) in [
        ("hosts: {pv1-1: {memoryKeptBack: 20Gi}}", ONE, "reservable-memory", 2),
        ("hosts: {pv1-1: {maxMemoryCommit: 30%}}", ONE, "memory-commit", 2),
        ("defaults: {maxVcpuCommit: 50}", ONE, "vcpu", 3),
        ("defaults: {memoryReserve: 20Gi}", ONE, "free-memory", 1),
        ("defaults: {storageReserve: 730Gi}", ONE, "storage", 2),
        ("spareAddresses: 16", ONE, "ip-pool", 3),
        ("hosts: {pv1-1: {paused: true}}", ONE, "maintenance", 0),
        ("hosts: {pv1-1: {ignoreLimits: [free-memory]}}", TWO, "free-memory", 0),
        ("hosts: {pv1-2: {ignoreLimits: [free-memory]}}", TWO, "max-size", 12),
    ] {
        expect_limit(&serve_configured(&lab, config).await, group, limit, room).await;
    }
    let provider = serve_configured(&lab, "hosts: {pv1-9: {paused: true}}").await;
    assert!(
        expect_problem(&provider, "unknown-host").await["message"]
            .text()
            .contains("pv1-9")
    );
}

#[tokio::test]
async fn a_host_takes_no_vm_that_could_be_given_an_id_that_is_still_being_destroyed() {
    let (lab, provider, nodes) = start_with_workers(1).await;
    lab.controllers().release_stopped = true;
    provider.delete(ONE, real(&nodes[0])).await.unwrap();
    lab.settle().await;
    assert!(
        expect_limit(&provider, ONE, "vmid-range", 0)
            .await
            .contains("still being destroyed")
    );
    assert_eq!(provider.sizes(TWO).await, Some([0, 0, 12]));
    lab.kube.annotate(DEPLOYMENTS, ONE, IGNORE, Some("vmid-range")).await;
    // The first of these waits for the deleting Machine's slot.
    provider.increase(ONE, 2).await.unwrap();
    until("the new VM is destroyed in its place", async || {
        !lab.controllers().destroyed_by_mistake.is_empty()
    })
    .await;
}
