//! The whole chain, to pods that run in real guests. The provider and cluster-autoscaler run outside them.

use jiff::Timestamp;

use super::*;
use crate::{attach::add_control_plane, release::Release, templates::template, upstream::Stack};

const SIZE: [&str; 2] = ["--cpus=1", "--memory=2Gi"];
/// As in production. Each scan takes CPU from the guests.
const SCANS: [&str; 2] = ["--scan-interval=10s", "--leader-elect=false"];
/// A new worker is idle until the pods that it is to take may be evicted.
const PATIENT: &str = "--scale-down-unneeded-time=1h";

async fn attached(lab: &Lab) -> Stack<'_> {
    add_control_plane(lab, VERSION, "Debian").await;
    let release = Release::install(lab, "attached").await;
    attach(lab, &SIZE).await;
    Stack::of(lab, release, &[]).await
}

/// The Node must have all that was promised, and at most 3% of its VM's memory more.
fn assert_within(promised: &Value, real: &Value) {
    let amount = |quantity: &Value| {
        let text = quantity.text();
        let units = [("Ki", 10), ("Mi", 20), ("Gi", 30), ("", 0)];
        let (number, bits) = units
            .into_iter()
            .find_map(|(unit, bits)| Some((text.strip_suffix(unit)?, bits)))
            .unwrap();
        number.parse::<u64>().unwrap() << bits
    };
    for (resource, quantity) in promised.as_object().unwrap() {
        assert!(amount(quantity) <= amount(&real[resource]), "{resource}");
    }
    assert!(amount(&real["memory"]) - amount(&promised["memory"]) <= 2 * GIB * 3 / 100);
}

/// Prints where the time went, from a pending pod to a running one. With one worker, nothing else competes for the CPU.
async fn first_pod_runs(lab: &Lab, provider: &Provider) {
    let in_calls = async || provider.metric("grpc_request_seconds_sum", &[]).await.unwrap();
    let before = in_calls().await;
    deploy(lab, "work", 1, json!({"cpu": "600m"}), json!({})).await;
    let pending = Timestamp::now();
    let is_an_increase = |line: &Value| line["action"] == "increase";
    let increase = eventually("a worker is ordered", async || {
        provider.logged("decision").into_iter().find(is_an_increase)
    })
    .await;
    let ordered: Timestamp = increase["timestamp"].text().parse().unwrap();
    let started = eventually("its VM starts", async || {
        lab.pve().guests.range(1_000_000..).next()?.1.started
    })
    .await;
    let ours = in_calls().await - before;
    expect_running(lab, "work", 1).await;

    let seconds = |from: Timestamp, to: Timestamp| to.duration_since(from).as_secs_f64();
    println!(
        "Seconds from pending to running: {:.1}. cluster-autoscaler {:.2}, we {ours:.3}, Cluster API and CAPMOX {:.1}, the guest {:.1}.",
        seconds(pending, Timestamp::now()),
        seconds(pending, ordered) - ours,
        seconds(ordered, started),
        seconds(started, Timestamp::now()),
    );
}

/// Waits until the only pod's eviction has been refused, and then allows it. Returns the pod that takes its place.
async fn moves_once_its_budget_allows(lab: &Lab, pod: &Value) -> Value {
    expect_a_budget_to_hold_a_drain(lab).await;
    assert_eq!(expect_running(lab, "work", 1).await[0].name(), pod.name());
    assert_eq!(lab.kube.list("nodes").await.len(), 3, "the new worker came first");

    kubectl(lab, &["delete", "poddisruptionbudget", "work"]).await;
    until("the old worker is gone", async || {
        lab.kube.list("machines").await.len() == 1
    })
    .await;
    let moved = expect_running(lab, "work", 1).await.remove(0);
    assert_ne!(moved["spec"]["nodeName"], pod["spec"]["nodeName"]);
    moved
}

#[tokio::test]
#[ignore = "needs the real stack and GUEST_IMAGE"]
async fn pods_run_on_two_hosts_outlive_an_upgrade_and_a_drain_and_leave_no_guest() {
    let (lab, _cluster) = Cluster::start(Kubelets::Booted(|_| Vec::new())).await;
    let stack = attached(&lab).await;
    let autoscaler = stack.autoscaler(&SCANS).await;
    until("both hosts have a group", async || {
        lab.of_host_groups(DEPLOYMENTS).await.len() == 2
    })
    .await;
    autoscaler.wait_for_loops(2).await;
    let group = lab.of_host_groups(DEPLOYMENTS).await.remove(0);
    let promised = template(&stack.provider, group.name()).await["allocatable"].take();

    first_pod_runs(&lab, &stack.provider).await;
    kubectl(&lab, &["scale", "deployment", "work", "--replicas=2"]).await;
    let pods = expect_running(&lab, "work", 2).await;
    let machines = lab.kube.list("machines").await;
    assert_ne!(pool::host_of(&machines[0]), pool::host_of(&machines[1]));
    for pod in &pods {
        let node = lab.kube.get("nodes", pod["spec"]["nodeName"].text()).await.unwrap();
        let real = &node["status"]["allocatable"];
        println!("Promised {promised}, and the Node has {real}.");
        assert_within(&promised, real);
    }
    assert_says(&as_admin(&lab, &["doctor"]).await, 0, &["errors: 0"]);

    kubectl(&lab, &["scale", "deployment", "work", "--replicas=1"]).await;
    until("one worker is left", async || {
        lab.kube.list("machines").await.len() == 1
    })
    .await;
    drop(autoscaler);
    let autoscaler = stack.autoscaler(&[SCANS[0], SCANS[1], PATIENT]).await;

    let pod = expect_running(&lab, "work", 1).await.remove(0);
    protect(&lab, "work").await;
    attach(&lab, &[SIZE[0], SIZE[1], "--disk=24Gi"]).await;
    let pod = moves_once_its_budget_allows(&lab, &pod).await;

    protect(&lab, "work").await;
    let machine = lab.kube.list("machines").await.remove(0);
    let drain = [
        "drain",
        pool::host_of(&machine).unwrap(),
        "--shared-namespace=default",
        "--timeout=20m",
    ];
    let (drained, _) = tokio::join!(as_admin(&lab, &drain), moves_once_its_budget_allows(&lab, &pod));
    assert_says(&drained, 0, &["1 of 1 moved"]);

    drop(autoscaler);
    let _autoscaler = stack.autoscaler(&SCANS).await;
    kubectl(&lab, &["delete", "deployment", "work"]).await;
    expect_no_worker(&lab).await;
}

#[tokio::test]
#[ignore = "needs the real stack and GUEST_IMAGE"]
async fn a_crash_kernel_and_a_pod_that_does_not_fit_cost_one_vm() {
    let (lab, _cluster) = Cluster::start(Kubelets::Booted(|_| Vec::new())).await;
    for template in [101, 9101] {
        lab.pve().guest(template).set("args", "crashkernel=320M");
    }
    let stack = attached(&lab).await;
    deploy(&lab, "work", 1, json!({"memory": "1700Mi"}), json!({})).await;
    let autoscaler = stack.autoscaler(&SCANS).await;
    until("a worker has joined", async || lab.kube.list("nodes").await.len() == 2).await;
    expect_no_worker(&lab).await;

    // Both forget what they have seen, and cluster-autoscaler then asks again for each host's template.
    drop((autoscaler, stack));
    let stack = Stack::of(&lab, Release::installed(&lab).await, &[]).await;
    stack.autoscaler(&[SCANS[1]]).await.wait_for_loops(10).await;
    assert_says(&as_admin(&lab, &["why"]).await, 0, &["requests 1700Mi of memory"]);
    assert_eq!(
        lab.pve()
            .requests
            .iter()
            .filter(|request| request.ends_with("/clone"))
            .count(),
        1
    );
}
