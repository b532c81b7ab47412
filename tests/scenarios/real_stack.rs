//! The real Cluster API and CAPMOX managers, with their admission webhooks and a garbage collector.
//!
//! PVE, IP allocation, the kubelet and the two kubeadm providers are simulated.
//! CONTRIBUTING.md lists the variables that name the programs and their CRDs.

mod advice;
mod cluster_class;
mod drains;
mod keeping;
pub mod managers;
mod pools;
mod restores;
mod spread;
mod stand_ins;
pub mod webhooks;

use self::managers::Managers;
use crate::{support::*, upstream::Stack};

/// The reference lab, with a hand-made group on each host.
async fn reference_cluster() -> (Lab, Managers) {
    cluster_with(Options::default()).await
}

async fn cluster_with(mut options: Options) -> (Lab, Managers) {
    let (lab, managers) = Managers::start().await;

    options.controllers.real_managers = true;
    for neighbour in &options.neighbours {
        lab.add_namespace(neighbour).await;
        managers::create_secrets(&lab, neighbour).await;
    }
    let objects = options.objects();
    *lab.pve() = options.pve;
    lab.controllers().ccm = options.controllers.ccm;
    for object in objects {
        lab.kube.create(object).await;
    }
    expect_control_plane(&lab).await;
    (lab, managers)
}

pub async fn expect_control_plane(lab: &Lab) {
    until("the control plane has joined", async || {
        lab.kube.get("machines", "lab1-control-plane").await.unwrap()["status"]["nodeRef"].is_object()
    })
    .await;
}

pub async fn kubectl(lab: &Lab, args: &[&str]) -> String {
    let (kubeconfig, cache) = (lab.path("admin-kubeconfig"), lab.path("kubectl-cache"));
    tool(
        "kubectl",
        &[&["--kubeconfig", &kubeconfig, "--cache-dir", &cache], args].concat(),
    )
    .await
}

pub async fn apply(lab: &Lab, manifest: &str) {
    kubectl(lab, &["apply", "--filename", &lab.write("manifest.yaml", manifest)]).await;
}

#[tokio::test]
#[ignore = "needs the real stack"]
async fn sixteen_pods_give_four_and_four_and_then_zero() {
    let (lab, _managers) = reference_cluster().await;
    Stack::start(&lab, "management", &[])
        .await
        .sixteen_pods_give([4, 4])
        .await;
    assert_eq!(lab.pve().guests.len(), 3, "the templates and the control plane");
}

#[tokio::test]
#[ignore = "needs the real stack"]
async fn with_room_for_one_they_give_one_and_seven_and_then_zero() {
    let (lab, _managers) = reference_cluster().await;
    lab.leave_room_for("pv1-1", 1);
    let stack = Stack::start(&lab, "management", &[]).await;
    stack.sixteen_pods_give([1, 7]).await;
    assert!(!stack.provider.log().contains("machine-failed"));
}

#[tokio::test]
#[ignore = "needs the real stack"]
async fn a_vm_refused_behind_our_back_has_its_pods_placed_elsewhere() {
    let (lab, _managers) = reference_cluster().await;
    Stack::start(&lab, "management", &[])
        .await
        .recovers_from_a_vm_refused_behind_our_back()
        .await;
}

#[tokio::test]
#[ignore = "needs the real stack"]
async fn a_scale_down_waits_for_a_rolling_update_and_then_takes_the_idle_node() {
    let (lab, _managers) = reference_cluster().await;
    let stack = Stack::start(&lab, "management", &[]).await;
    let old = populate(&lab, &stack.provider, ONE, 2).await;
    lab.controllers().kubelets_stopped = true;
    start_rollout(&lab, ONE).await;
    until("the surge Machine exists", async || lab.machines(ONE).await.len() == 3).await;
    assert_refused(stack.provider.delete(ONE, real(&old[1])).await, "rollout");
    let autoscaler = stack.autoscaler(&[]).await;
    autoscaler.wait_for_loops(15).await;
    assert_eq!((lab.replicas(ONE).await, lab.nodes(ONE).await.len()), (2, 2));

    lab.controllers().kubelets_stopped = false;
    let is_new = |node: &Value| old.iter().all(|old| old.name() != node.name());
    let busy = eventually("a new Node joins", async || {
        lab.nodes(ONE).await.into_iter().find(is_new)
    })
    .await;
    lab.add_pod("busy", 1800, Some(busy.name())).await;
    until("the group has shrunk", async || lab.replicas(ONE).await == 1).await;
    assert_eq!(lab.reach(ONE, 1).await[0].name(), busy.name());
}

#[tokio::test]
#[ignore = "needs the real stack"]
async fn capmox_accepts_the_last_vm_that_we_offer_and_refuses_the_next() {
    let (lab, _managers) = reference_cluster().await;
    // CAPMOX's rounding leaves a host of 29 GiB one byte short of the second VM. The other is an exact fit for one.
    for (host, total, taken, vmid) in [("pv1-1", 29, 21, 500), ("pv1-2", 32, 30, 501)] {
        lab.pve().host(host).memory = total * GIB;
        lab.pve().guests.insert(vmid, Guest::stopped("old", host, taken * GIB));
    }
    let provider = serve(&lab, &[]).await;
    assert_eq!(provider.scale_up(9).await.unwrap(), [(ONE.into(), 1), (TWO.into(), 1)]);
    for group in [ONE, TWO] {
        expect_instances(&provider, group, &["running"]).await;
        set_replicas(&lab, group, 2).await;
        expect_instances(&provider, group, &["running", "InsufficientMemory"]).await;
    }
    assert!(
        provider.status().await["problems"][0]["message"]
            .text()
            .contains("2147483647B available")
    );
}

#[tokio::test]
#[ignore = "needs the real stack"]
async fn parallel_deletes_take_exactly_the_named_machines_and_leave_no_record() {
    let (lab, _managers) = reference_cluster().await;
    let provider = serve(&lab, &[]).await;
    let nodes = populate(&lab, &provider, TWO, 12).await;
    for result in futures::future::join_all(nodes[2..].iter().map(|node| provider.delete(TWO, real(node)))).await {
        result.unwrap();
    }
    let left = lab.reach(TWO, 2).await;
    assert_eq!([left[0].name(), left[1].name()], [nodes[0].name(), nodes[1].name()]);
    expect_tidy(&lab, &provider, TWO).await;
}

#[tokio::test]
#[ignore = "needs the real stack"]
async fn a_topologys_machine_deployment_grows_from_zero_and_shrinks_back() {
    let (lab, _managers) = cluster_class::cluster(json!({MIN_SIZE: "0", MAX_SIZE: "5"})).await;
    let workers = cluster_class::workers(&lab).await;
    let stack = Stack::start(&lab, "management", &[]).await;
    lab.add_pending_pods(4).await;
    let _autoscaler = stack.autoscaler(&[]).await;
    stack.expect_placed(4).await;
    assert_eq!(lab.replicas(&workers).await, 2);
    cluster_class::expect_health_check_of(&lab, &lab.machines(&workers).await).await;

    lab.kube.purge("pods").await;
    lab.reach(&workers, 0).await;
    assert_eq!(lab.replicas(&workers).await, 0);
}
