//! Writes on a slow, busy or throttling API server, and with a slow PVE. Each test counts outcomes.

use std::time::Duration;

use futures::future::join_all;
use pve_autoscaler::lab::caller::Caller;

use crate::support::*;

/// cluster-autoscaler as the charts start it.
fn patient(provider: &Provider) -> Caller {
    provider.with_timeout(Duration::from_secs(20))
}

fn slow_down(lab: &Lab, millis: u64) {
    lab.proxy.rules().latency = Duration::from_millis(millis);
}

fn enlarge(options: &mut Options) {
    options.addresses = 200;
    options.groups[1].max = 200;
    options.controllers.instant_vms = true;
    *options.pve.host("pv1-2") = Host::new(64, 512 * GIB);
    options.pve.host("pv1-2").store("local-lvm").size = 8000 * GIB;
}

async fn start_with_nodes(size: usize) -> (Lab, Provider, Vec<Value>) {
    let lab = lab_with(enlarge).await;
    set_replicas(&lab, TWO, size).await;
    let nodes = lab.reach(TWO, size).await;
    let provider = serve(&lab, &["--pve-poll-interval=10s"]).await;
    (lab, provider, nodes)
}

/// Deletes them all at once, and expects every call to succeed and exactly those Machines to go.
async fn expect_all_deleted(lab: &Lab, provider: &Provider, nodes: &[Value]) {
    let before = lab.replicas(TWO).await as usize;
    let caller = patient(provider);
    let results = join_all(nodes.iter().map(|node| caller.delete(TWO, real(node)))).await;
    assert!(results.iter().all(Result::is_ok), "{results:?}");
    assert_eq!(lab.replicas(TWO).await as usize, before - nodes.len());
    slow_down(lab, 0);
    lab.reach(TWO, before - nodes.len()).await;
    let mut removed = lab.removed();
    removed.sort();
    removed.dedup();
    assert_eq!(removed, Vec::from_iter(nodes.iter().map(Value::name)));
}

#[tokio::test]
async fn one_429_among_ten_parallel_deletes_costs_none_and_its_retry_after_is_honoured() {
    let (lab, provider, nodes) = start_with_nodes(12).await;
    for pattern in ["GET */machinesets?", MARKING, SCALE] {
        lab.proxy.once(pattern, Fault::RetryAfter(429, 1));
    }
    expect_all_deleted(&lab, &provider, &nodes[2..]).await;
    let rules = lab.proxy.rules();
    assert_eq!((rules.once.len(), &rules.impatient), (0, &Vec::new()));
}

#[tokio::test]
async fn twenty_increases_at_once_at_half_a_second_all_land_and_none_beyond_the_room() {
    let names = Vec::from_iter((0..20).map(|number| format!("group-{number}")));
    let (lab, provider) = start_with(|options| {
        enlarge(options);
        options.addresses = 46;
        options
            .groups
            .extend(names.iter().map(|name| GroupSpec::new(name, "pv1-2", 9101, 9)));
    })
    .await;
    lab.controllers().deployments_stopped = true;
    slow_down(&lab, 500);
    let caller = patient(&provider);
    let landed = async |groups: Vec<&str>| {
        let results = join_all(groups.into_iter().map(|group| caller.increase(group, 1))).await;
        assert!(
            results.iter().all(|result| result
                .as_ref()
                .err()
                .is_none_or(|status| status.code() == Code::ResourceExhausted)),
            "{results:?}"
        );
        results.iter().flatten().count()
    };
    let each_group = || Vec::from_iter(names.iter().map(String::as_str));
    assert_eq!(landed(each_group()).await, 20);
    assert_eq!(landed(vec![TWO; 20]).await, 20);
    assert_eq!(landed(each_group()).await, 5, "the addresses that are left");
    let deployments = lab.kube.list(DEPLOYMENTS).await;
    assert_eq!(
        deployments
            .iter()
            .map(|group| group["spec"]["replicas"].number())
            .sum::<u64>(),
        45
    );
}

#[tokio::test]
async fn fifty_deletes_land_while_their_machines_statuses_keep_changing() {
    let (lab, provider, nodes) = start_with_nodes(52).await;
    slow_down(&lab, 200);
    // Three a second, on the same three Machines.
    let churn = async {
        let mut ticks = tokio::time::interval(Duration::from_millis(333));
        for turn in 0.. {
            ticks.tick().await;
            let status = false_condition("Busy", "Busy", &turn.to_string());
            lab.kube
                .try_write(&Write::status("machines", nodes[2 + turn % 3].name(), status))
                .await;
        }
    };
    tokio::select! {
        () = expect_all_deleted(&lab, &provider, &nodes[2..]) => {}
        () = churn => {}
    }
    assert_eq!(lab.proxy.count(MARKING), 50, "no mark met a conflict");
}

#[tokio::test]
async fn fifty_deletes_at_over_a_second_a_request_all_answer_ok() {
    let (lab, provider, nodes) = start_with_nodes(52).await;
    slow_down(&lab, 1200);
    expect_all_deleted(&lab, &provider, &nodes[2..]).await;
}

#[tokio::test]
async fn deleting_one_of_many_failed_machines_takes_requests_that_do_not_grow_with_the_group() {
    let mut requests = Vec::new();
    for size in [15, 150] {
        let lab = lab_with(|options| options.groups[1].machine = json!({"memoryMiB": 65536})).await;
        set_replicas(&lab, TWO, size).await;
        until("all have failed", async || lab.refused().len() == size).await;
        lab.settle().await;
        let provider = serve(&lab, &["--watch-timeout=1h"]).await;
        let instance = provider.instances(TWO).await.remove(0);
        slow_down(&lab, 200);
        let of_the_write = || {
            ["*/namespaces/default/*machine", "GET /api/v1/nodes"]
                .map(|pattern| lab.proxy.count(pattern))
                .iter()
                .sum::<usize>()
        };
        let before = of_the_write();
        patient(&provider).delete(TWO, fake(&instance.id)).await.unwrap();
        requests.push(of_the_write() - before);
        assert_eq!(lab.replicas(TWO).await as usize, size - 1);
    }
    assert_eq!(requests[0], requests[1]);
}

#[tokio::test]
async fn a_leftover_mark_is_cleared_on_a_slow_server_and_is_in_no_calls_way() {
    let (lab, provider, nodes) = start_with_nodes(2).await;
    lab.kube
        .annotate(
            "machines",
            nodes[0].name(),
            MARK,
            Some("pve-autoscaler/2020-01-01T00:00:00Z"),
        )
        .await;
    expect_hold(&provider, TWO, "leftover-mark").await;
    slow_down(&lab, 1200);

    let mut clearing = lab.proxy.hold(MARKING);
    provider.refresh().await.unwrap();
    clearing.arrived().await;
    patient(&provider).increase(TWO, 1).await.unwrap();
    clearing.release();
    expect_tidy(&lab, &provider, TWO).await;
    assert_eq!((lab.replicas(TWO).await, lab.removed().len()), (3, 0));
}

#[tokio::test]
async fn decrease_target_size_answers_ok_on_a_server_that_is_too_slow_or_down_and_lands_once() {
    let (lab, provider) = start().await;
    lab.controllers().vms_stopped = true;
    provider.increase(ONE, 2).await.unwrap();
    lab.settle().await;
    expect_no_placeholder(&provider, ONE, 2).await;

    // Its three round trips take longer than cluster-autoscaler's own five seconds, so the second call finds it open.
    slow_down(&lab, 2000);
    let mut commit = lab.proxy.hold(SCALE);
    let caller = provider.with_timeout(Duration::from_secs(5));
    for _ in 0..2 {
        caller.decrease(ONE, -1).await.unwrap();
    }
    commit.arrived().await;
    commit.release();
    until("both calls are decided", async || {
        provider.logged("decision").len() == 3
    })
    .await;
    assert_eq!(lab.replicas(ONE).await, 1);

    slow_down(&lab, 0);
    lab.proxy.always("/apis/", 503);
    caller.decrease(ONE, -1).await.unwrap();
}

#[tokio::test]
async fn an_increase_that_may_still_land_keeps_its_room() {
    let (lab, provider) = start_with(|options| options.groups[0] = GroupSpec::new(ONE, "pv1-2", 9101, 6)).await;
    lab.leave_room_for("pv1-2", 1);
    let late = lab.proxy.land_later(SCALE);
    // Once the first patch is on its way, every further one is lost.
    for _ in 0..500 {
        lab.proxy.once(&format!("{SCALE}{ONE}"), Fault::Answer(504));
    }
    assert_fails(provider.increase(ONE, 1).await, Code::Unavailable, "may still land");
    assert_fails(
        provider.increase(TWO, 1).await,
        Code::ResourceExhausted,
        "2 GiB on the way",
    );
    late.release();
    lab.reach(ONE, 1).await;
    assert_eq!((lab.replicas(TWO).await, lab.refused().len()), (0, 0));
}

#[tokio::test]
async fn an_increase_reads_a_slow_pve_again_and_says_so_when_it_cannot() {
    let lab = lab_with(|_| {}).await;
    let provider = serve(&lab, &["--pve-poll-interval=1h", "--pve-max-age=2h"]).await;
    lab.pve().latency.insert(String::new(), Duration::from_secs(1));
    lab.leave_room_for("pv1-2", 0);
    assert_fails(
        patient(&provider).increase(TWO, 6).await,
        Code::ResourceExhausted,
        "reservable-memory",
    );

    lab.pve().canned.insert("pv1-1/qemu".into(), Canned::Hang);
    patient(&provider).increase(ONE, 1).await.unwrap();
    let decision = provider.logged("decision").remove(1);
    assert!(
        decision["detail"].text().ends_with("by its last readings"),
        "{decision}"
    );
}

#[tokio::test]
async fn a_slow_pve_vouches_for_a_failed_machine_whose_last_reading_is_too_old() {
    let lab = lab_with(|_| {}).await;
    lab.controllers().kubelets_stopped = true;
    set_replicas(&lab, ONE, 1).await;
    lab.settle().await;
    let provider = serve(&lab, &["--pve-poll-interval=1h", "--pve-max-age=2h"]).await;
    fail(&lab, lab.machines(ONE).await[0].name(), "VMProvisionFailed", "x").await;
    let ids = expect_instances(&provider, ONE, &["ProvisioningFailed"]).await;
    until("the reading has aged", async || {
        provider.status().await["hosts"][0]["readingAgeSeconds"].as_f64() > Some(16.0)
    })
    .await;
    lab.pve().latency.insert(String::new(), Duration::from_secs(2));
    patient(&provider).delete(ONE, fake(&ids[0])).await.unwrap();
    assert_eq!(lab.replicas(ONE).await, 0);
}

#[tokio::test]
async fn a_write_ends_by_the_callers_own_deadline() {
    let (lab, provider) = start().await;
    let held = lab.proxy.hold("GET */machinedeployments/");
    let caller = provider.with_timeout(Duration::from_millis(300));
    caller.increase(ONE, 1).await.unwrap_err();
    until("it has given up", async || provider.logged("decision").len() == 1).await;
    held.release();
}

#[tokio::test]
async fn a_write_lasts_as_long_as_a_patient_caller_waits() {
    let (lab, provider) = start().await;
    // This one is still open after a call with the usual five seconds, made later, has given up.
    let mut held = lab.proxy.hold(&format!("GET */machinedeployments/{ONE}"));
    let _never = lab.proxy.hold(&format!("GET */machinedeployments/{TWO}"));
    let outlast = async {
        held.arrived().await;
        assert_fails(provider.increase(TWO, 1).await, Code::Unavailable, "no answer in time");
        held.release();
    };
    let caller = patient(&provider);
    tokio::join!(caller.increase(ONE, 1), outlast).0.unwrap();
    assert_eq!(lab.replicas(ONE).await, 1);
}
