//! Workers that may not go: through the watches, the readings before a write, the Nodes' annotations and the commands.

use pve_autoscaler::lab::manifests::CLUSTER;

use crate::{
    drains::{add_pod_with_a_tied_volume, assert_says, run_with},
    pools::{expect_no_leftovers, scan_until},
    support::*,
    upgrades::{NEW, expect_upgraded, pool_of, upgrade_of},
};

const KEPT: &str = "pve-autoscaler/kept";

async fn annotations_of(lab: &Lab, node: &str) -> Value {
    lab.kube.get("nodes", node).await.unwrap()["metadata"]["annotations"].take()
}

/// Scans until cluster-autoscaler is kept away from a Node for this reason.
pub async fn expect_kept(lab: &Lab, provider: &Provider, node: &str, reason: &str) {
    scan_until(provider, &format!("{node} is kept for {reason}"), async || {
        let annotations = annotations_of(lab, node).await;
        annotations[KEPT].text_or_empty().starts_with(reason) && annotations[SCALE_DOWN_DISABLED] == "true"
    })
    .await;
}

async fn expect_let_go(lab: &Lab, provider: &Provider, node: &str) {
    scan_until(provider, &format!("{node} is let go"), async || {
        let annotations = annotations_of(lab, node).await;
        annotations[KEPT].is_null() && annotations[SCALE_DOWN_DISABLED].is_null()
    })
    .await;
}

fn replace_by_a_stranger(lab: &Lab, worker: &str) -> u32 {
    lab.controllers().keeps_lost_nodes = true;
    let vmid = vmid_of(lab, worker);
    lab.pve().guests.insert(vmid, Guest::running("payroll", "pv1-1", GIB));
    vmid
}

fn migrate(lab: &Lab, worker: &str) {
    let vmid = vmid_of(lab, worker);
    "pv1-2".clone_into(&mut lab.pve().guest(vmid).host);
}

#[tokio::test]
async fn a_guest_that_has_taken_a_lost_workers_vmid_is_not_destroyed() {
    let (lab, provider, nodes) = start_with_workers(2).await;
    let vmid = replace_by_a_stranger(&lab, nodes[0].name());
    until("its Node is unready", async || lab.ready_workers().await == 1).await;

    assert_refused(provider.delete(ONE, real(&nodes[0])).await, "does not bear its name");
    expect_kept(&lab, &provider, nodes[0].name(), "vmid").await;
    assert_eq!(
        (lab.replicas(ONE).await, lab.pve().guests[&vmid].name.as_str()),
        (2, "payroll")
    );
}

#[tokio::test]
async fn a_worker_with_data_shows_everywhere_and_goes_once_the_data_has() {
    let (lab, provider, nodes) = start_with_workers(2).await;
    let [with_data, guarded] = [nodes[0].name(), nodes[1].name()];
    lab.kube
        .annotate("nodes", guarded, SCALE_DOWN_DISABLED, Some("true"))
        .await;
    for node in [with_data, guarded] {
        lab.kube.create(local_volume(node)).await;
    }

    expect_kept(&lab, &provider, with_data, "local-volume").await;
    assert_refused(
        provider.delete(ONE, real(&nodes[0])).await,
        "would be destroyed with it",
    );
    scan_until(&provider, "there is a metric and an Event", async || {
        let events = lab.kube.list("events").await;
        provider.metric("kept_workers", &[r#"reason="local-volume""#]).await == Some(2.0)
            && events
                .iter()
                .any(|event| event["reason"] == "WorkerKept" && event["note"].text().contains(with_data))
    })
    .await;
    let said = [&*format!("Machine {with_data} is kept"), "discard-local-volumes=true"].map(String::from);
    for name in ["status", "doctor"] {
        assert_says(&run(command(&lab, &[name])).await, 0, &[&said[0], &said[1]]);
    }
    assert!(provider.get("/").await.1.contains("is kept, as"));

    for node in [guarded, with_data] {
        delete_volume(&lab, node).await;
    }
    expect_let_go(&lab, &provider, with_data).await;
    provider.delete(ONE, real(&nodes[0])).await.unwrap();
    lab.reach(ONE, 1).await;
    let of_somebody_else = annotations_of(&lab, guarded).await;
    assert_eq!(
        (&of_somebody_else[SCALE_DOWN_DISABLED], &of_somebody_else[KEPT]),
        (&json!("true"), &Value::Null)
    );
}

#[tokio::test]
async fn what_no_cache_shows_yet_is_found_just_before_the_write() {
    let (lab, provider, nodes) = start_with_workers(2).await;
    lab.proxy.freeze_watches();
    lab.kube.create(local_volume(nodes[0].name())).await;
    assert_refused(
        provider.delete(ONE, real(&nodes[0])).await,
        "would be destroyed with it",
    );

    let vmid = vmid_of(&lab, nodes[1].name());
    assert!(
        !lab.pve()
            .requests
            .iter()
            .any(|request| request.contains(&format!("/qemu/{vmid}/")))
    );
    lab.pve().guest(vmid).set("protection", 1);
    assert_refused(provider.delete(ONE, real(&nodes[1])).await, "is protected");
    assert_eq!(lab.replicas(ONE).await, 2);
}

#[tokio::test]
async fn a_vm_that_pve_would_not_destroy_is_kept_as_soon_as_its_node_is_unneeded() {
    let (lab, provider, nodes) = start_with_workers(4).await;
    type Switch = fn(&mut Guest, bool);
    let causes: [(&str, Switch); 4] = [
        ("ha-resource", |guest, on| guest.ha = on),
        ("replicated", |guest, on| guest.replicated = on),
        ("protected", |guest, on| guest.set("protection", u8::from(on))),
        ("vm-paused", |guest, on| guest.paused = on),
    ];
    let taint = |taints: Value| json!({"spec": {"taints": taints}});
    for (node, (reason, set)) in nodes.iter().zip(causes) {
        let vmid = vmid_of(&lab, node.name());
        set(lab.pve().guest(vmid), true);
        let unneeded = json!([{"key": "DeletionCandidateOfClusterAutoscaler", "effect": "PreferNoSchedule"}]);
        lab.kube.patch("nodes", node.name(), taint(unneeded)).await;
        expect_kept(&lab, &provider, node.name(), reason).await;
        lab.kube.patch("nodes", node.name(), taint(Value::Null)).await;
        assert_refused(provider.delete(ONE, real(node)).await, "PVE would refuse to destroy it");
        set(lab.pve().guest(vmid), false);
    }
    for node in &nodes {
        expect_let_go(&lab, &provider, node.name()).await;
    }
}

#[tokio::test]
async fn a_migrated_worker_goes_only_once_capmox_has_found_it() {
    let (lab, provider, nodes) = start_with_workers(1).await;
    lab.settle().await;
    migrate(&lab, nodes[0].name());
    assert_refused(provider.delete(ONE, real(&nodes[0])).await, "has moved to pv1-2");

    scan_until(&provider, "it may go", async || {
        provider.delete(ONE, real(&nodes[0])).await.is_ok()
    })
    .await;
    lab.reach(ONE, 0).await;
    assert!(lab.pve().guests.values().all(|guest| guest.name != nodes[0].name()));
}

#[tokio::test]
async fn a_drain_a_rebalancing_and_an_upgrade_all_leave_a_volume_that_has_no_pod() {
    let (lab, provider, groups) = pool_of([2, 0], Flavour::Current, &[]).await;
    let nodes = lab.nodes(&groups[0]).await;
    for node in &nodes {
        lab.kube.create(local_volume(node.name())).await;
    }
    let providers = [(CLUSTER, &provider)];
    let rebalanced = run_with(&lab, &providers, &["rebalance", SOURCE]).await;
    assert_says(
        &rebalanced,
        0,
        &["would be destroyed with it", "No move that can be made"],
    );
    let drained = run_with(&lab, &providers, &["drain", "pv1-1"]).await;
    assert_says(&drained, 1, &["would be destroyed with it"]);
    assert_says(&run(command(&lab, &["uncordon", "pv1-1"])).await, 0, &[]);
    assert_eq!(lab.removed(), Vec::<String>::new());

    lab.kube
        .annotate(
            "nodes",
            nodes[1].name(),
            "pve-autoscaler/discard-local-volumes",
            Some("true"),
        )
        .await;
    lab.kube.write(Write::pool_version(NEW)).await;
    scan_until(&provider, "only the kept one is left", async || {
        let upgrade = upgrade_of(&provider).await;
        upgrade["waitingFor"] == "kept" && upgrade["outdated"] == 1
    })
    .await;
    assert_eq!(lab.removed(), [nodes[1].name()]);
    delete_volume(&lab, nodes[0].name()).await;
    expect_upgraded(&lab, &provider, NEW, 2).await;
}

#[tokio::test]
async fn an_upgrade_takes_no_worker_off_the_full_host_that_has_its_pods_volume() {
    let (lab, provider, groups) = pool_of([2, 0], Flavour::Current, &[]).await;
    let nodes = lab.nodes(&groups[0]).await;
    add_pod_with_a_tied_volume(&lab, nodes[0].name()).await;
    lab.kube.annotate(DEPLOYMENTS, SOURCE, MAX_SIZE, Some("2")).await;
    // Even with the other worker gone, there is no room for a new one.
    lab.leave_room_for("pv1-1", 0);
    lab.pve()
        .guests
        .insert(700, Guest::stopped("archive", "pv1-1", 2 * GIB));
    lab.kube.write(Write::pool_version(NEW)).await;
    scan_until(&provider, "only the tied one is left", async || {
        let status = provider.status().await;
        let upgrade = &status["pools"][0]["upgrade"];
        status["kept"][0]["reason"] == "tied-pod" && upgrade["outdated"] == 1 && upgrade["waitingFor"] == "room"
    })
    .await;
    assert_eq!(lab.removed(), [nodes[1].name()]);

    lab.pve().guests.remove(&700);
    expect_upgraded(&lab, &provider, NEW, 2).await;
    assert_eq!(lab.spread().await, "pv1-1: 1 of v1.34.1, pv1-2: 1 of v1.34.1");
}

async fn lose_the_control_plane_machine(lab: &Lab) {
    let unlabelled = json!({"metadata": {"labels": {"cluster.x-k8s.io/control-plane": null}}});
    lab.kube.patch("machines", "lab1-control-plane", unlabelled).await;
}

#[tokio::test]
async fn no_worker_is_replaced_until_the_control_plane_makes_cluster_api_drain() {
    const PLURAL: &str = "kamajicontrolplanes";
    let (lab, provider, _) = pool_of([1, 0], Flavour::Current, &[]).await;
    let flavour = lab.kube.flavour;
    lab.kube.create(flavour.object(PLURAL, CLUSTER, json!({}))).await;
    lab.kube
        .patch(
            "clusters",
            CLUSTER,
            json!({"spec": {"controlPlaneRef": flavour.reference(PLURAL, CLUSTER)}}),
        )
        .await;
    lose_the_control_plane_machine(&lab).await;
    expect_problem(&provider, "no-drain").await;
    lab.kube.write(Write::pool_version(NEW)).await;
    scan_until(&provider, "the upgrade waits", async || {
        upgrade_of(&provider).await["waitingFor"] == "kept"
    })
    .await;
    assert_says(
        &run(command(&lab, &["doctor"])).await,
        1,
        &["no-drain", "externalManagedControlPlane"],
    );
    assert_eq!(lab.spread().await, "pv1-1: 1 of v1.34.0");

    lab.kube
        .write(Write::status(
            PLURAL,
            CLUSTER,
            json!({"externalManagedControlPlane": true}),
        ))
        .await;
    lab.controllers().hosted_control_plane = true;
    // A new provider reads the control plane at once, and this one only after a minute.
    expect_no_leftovers(&lab, &provider, pool::BOOTSTRAP).await;
    drop(provider);
    expect_upgraded(&lab, &serve(&lab, &[]).await, NEW, 1).await;
    assert!(lab.controllers().undrained.is_empty());
}

#[tokio::test]
async fn a_drain_gives_up_on_a_deletion_that_keeps_failing_and_says_why() {
    let (lab, provider, nodes) = start_with_workers(1).await;
    let name = nodes[0].name();
    let vmid = vmid_of(&lab, name);
    lab.pve().guest(vmid).ha = true;
    let dry_run = run(command(&lab, &["drain", "pv1-1", "--dry-run"])).await;
    assert_says(&dry_run, 1, &["is an HA resource"]);

    // A deletion counts as failing after a minute, which this command waits out.
    set_replicas(&lab, ONE, 0).await;
    let scanning = scan_until(&provider, "the command ends", async || false);
    let drained = tokio::select! {
        ran = run(command(&lab, &["drain", "pv1-1", "--force"])) => ran,
        () = scanning => unreachable!(),
    };
    assert_says(
        &drained,
        1,
        &["its deletion keeps failing", &format!("ha-manager remove vm:{vmid}")],
    );
}

/// Nothing asks the provider here, so this also shows that the stand-ins do each harm that the other tests rule out.
#[tokio::test]
async fn what_somebody_elses_deletion_leaves_behind_is_reported() {
    let (lab, provider, nodes) = start_with_workers(3).await;
    let [migrated, lost, undrained] = [0, 1, 2].map(|index| nodes[index].name());
    let delete = async |name: &str| {
        lab.kube.write(Write::delete("machines", name)).await;
        until("the Machine is gone", async || {
            lab.kube.get("machines", name).await.is_none()
        })
        .await;
    };
    lab.settle().await;
    migrate(&lab, migrated);
    let leaked = vmid_of(&lab, migrated);
    delete(migrated).await;
    let problem = expect_problem(&provider, "orphaned-vm").await;
    assert!(
        problem["fix"].text().contains(&format!("qm destroy {leaked}")),
        "{problem}"
    );

    replace_by_a_stranger(&lab, lost);
    delete(lost).await;
    assert_eq!(Vec::from_iter(&lab.controllers().destroyed_by_mistake), [lost]);

    lose_the_control_plane_machine(&lab).await;
    delete(undrained).await;
    let problem = expect_problem(&provider, "orphaned-node").await;
    assert!(
        problem["fix"]
            .text()
            .ends_with(&format!("kubectl delete node {undrained}")),
        "{problem}"
    );
    assert_eq!(Vec::from_iter(&lab.controllers().undrained), [undrained]);
    assert!(lab.pve().guests.contains_key(&leaked));
}

#[tokio::test]
async fn without_the_rights_nothing_is_replaced_and_the_problems_name_them() {
    let (lab, provider, groups) = pool_of([2, 0], Flavour::Current, &[]).await;
    drop(provider);
    lab.proxy.always("GET */persistentvolumes", 403);
    lab.proxy.always("PATCH */nodes/", 403);
    let nodes = lab.nodes(&groups[0]).await;
    let vmid = vmid_of(&lab, nodes[0].name());
    lab.pve().guest(vmid).ha = true;
    let provider = serve(&lab, &[]).await;
    let problem = expect_problem(&provider, "volumes-hidden").await;
    assert!(problem["fix"].text().contains("list and watch on persistentvolumes"));
    scan_until(&provider, "the refused annotation is a problem", async || {
        provider
            .metric("problems", &[r#"code="keeping-failed""#])
            .await
            .is_some()
    })
    .await;

    lab.kube.write(Write::pool_version(NEW)).await;
    scan_until(&provider, "the upgrade waits", async || {
        upgrade_of(&provider).await["waitingFor"] == "kept"
    })
    .await;
    provider.delete(&groups[0], real(&nodes[1])).await.unwrap();
    lab.reach(&groups[0], 1).await;
    assert_eq!(lab.spread().await, "pv1-1: 1 of v1.34.0");
}
