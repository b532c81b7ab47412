//! Three clusters in three namespaces, each with its own provider, on the same hosts.

use std::time::Duration;

use futures::future::join_all;

use crate::support::*;

const CLUSTERS: [&str; 3] = ["lab1", "team1", "team2"];
const PLACES: u64 = 4;
const CLAIMING: &str = "PATCH */leases/";

/// Its group on `pv1-2`.
fn group_of(cluster: &str) -> String {
    name_in(cluster, TWO)
}

/// `LAB_ROUNDS` asks for more.
fn rounds() -> usize {
    std::env::var("LAB_ROUNDS").map_or(6, |rounds| rounds.parse().unwrap())
}

/// Machines get no VM, so PVE never shows what has been asked for.
async fn three_clusters() -> Lab {
    let lab = lab_with(|options| options.neighbours = vec!["team1".into(), "team2".into()]).await;
    until("every control plane is up", async || {
        lab.kube.list("nodes").await.len() == 3
    })
    .await;
    lab.settle().await;
    lab.controllers().vms_stopped = true;
    lab.leave_room_for("pv1-2", PLACES);
    lab
}

async fn serve_all(lab: &Lab) -> Vec<Provider> {
    join_all(CLUSTERS.map(|cluster| serve_sharing(lab, cluster, &[]))).await
}

/// Each provider is asked for every place at the same instant, in calls of this size.
async fn ask_for_every_place(providers: &[Provider], delta: i32) {
    let mut calls = Vec::new();
    for _ in 0..PLACES as i32 / delta {
        calls.extend(providers.iter().zip(CLUSTERS).map(async |(provider, cluster)| {
            let caller = provider.with_timeout(Duration::from_secs(20));
            caller.increase(&group_of(cluster), delta).await
        }));
    }
    for status in join_all(calls).await.into_iter().filter_map(Result::err) {
        assert_eq!(status.code(), Code::ResourceExhausted, "{status:?}");
    }
}

async fn replicas(lab: &Lab) -> u64 {
    let groups = lab.kube.list(DEPLOYMENTS).await;
    groups.iter().map(|group| group["spec"]["replicas"].number()).sum()
}

async fn expect_machines(lab: &Lab, count: u64) {
    assert_eq!(replicas(lab).await, count);
    until(&format!("there are {count} worker Machines"), async || {
        lab.kube.list("machines").await.len() == CLUSTERS.len() + count as usize
    })
    .await;
}

async fn empty_the_host(lab: &Lab, providers: &[Provider]) {
    for cluster in CLUSTERS {
        set_replicas(lab, &group_of(cluster), 0).await;
    }
    expect_machines(lab, 0).await;
    lab.settle().await;
    for (provider, cluster) in providers.iter().zip(CLUSTERS) {
        expect_limit(provider, &group_of(cluster), "reservable-memory", PLACES).await;
    }
}

#[tokio::test]
async fn three_providers_that_race_for_the_last_four_places_make_four_machines() {
    let lab = three_clusters().await;
    let providers = serve_all(&lab).await;
    for round in 0..rounds() {
        lab.proxy.rules().latency = Duration::from_millis(if round == 0 { 500 } else { 0 });
        ask_for_every_place(&providers, [1, 2, 4][round % 3]).await;
        expect_machines(&lab, PLACES).await;
        lab.proxy.rules().latency = Duration::ZERO;
        empty_the_host(&lab, &providers).await;
    }
}

/// Kills the last provider after it has claimed two places. Returns its patch, which has yet to land.
async fn kill_between_claim_and_patch(lab: &Lab, providers: &mut Vec<Provider>) -> Held {
    let victim = providers.pop().unwrap();
    let group = group_of(CLUSTERS[2]);
    let patch = lab.proxy.land_later(&format!("{SCALE}{group}"));
    let mut second_try = lab.proxy.hold(&format!("{SCALE}{group}"));
    let caller = victim.with_timeout(Duration::from_secs(20));
    tokio::select! {
        result = caller.increase(&group, 2) => panic!("the increase has ended: {result:?}"),
        () = second_try.arrived() => drop(victim),
    }
    patch
}

#[tokio::test]
async fn so_they_do_with_one_killed_between_its_claim_and_its_patch() {
    let lab = three_clusters().await;
    let mut providers = serve_all(&lab).await;
    for round in 0..rounds() {
        let patch = kill_between_claim_and_patch(&lab, &mut providers).await;
        ask_for_every_place(&providers, 1).await;
        assert_eq!(replicas(&lab).await, 2, "the claim keeps its room");

        providers.push(serve_sharing(&lab, CLUSTERS[2], &[]).await);
        if round % 2 == 0 {
            patch.release();
            until("the patch has landed", async || replicas(&lab).await == PLACES).await;
        }
        ask_for_every_place(&providers, 2).await;
        expect_machines(&lab, PLACES).await;
        empty_the_host(&lab, &providers).await;
    }
}

#[tokio::test]
async fn the_claim_of_a_provider_that_stays_dead_lapses() {
    let lab = three_clusters().await;
    let mut providers = serve_all(&lab).await;
    drop(kill_between_claim_and_patch(&lab, &mut providers).await);
    expect_limit(&providers[0], TWO, "reservable-memory", 2).await;

    for (provider, cluster) in providers.iter().zip(CLUSTERS) {
        expect_limit(provider, &group_of(cluster), "reservable-memory", PLACES).await;
    }
    ask_for_every_place(&providers, 1).await;
    expect_machines(&lab, PLACES).await;
}

#[tokio::test]
async fn a_claim_costs_one_request_and_a_tenant_learns_nothing_of_its_neighbours() {
    let lab = three_clusters().await;
    set_replicas(&lab, &group_of("team1"), 2).await;
    // Neither a neighbour's bad object nor a bad claim is in anybody's way.
    lab.kube
        .annotate(DEPLOYMENTS, &group_of("team2"), MAX_SIZE, Some("many"))
        .await;
    let metadata = json!({"name": "pve-autoscaler-claims", "annotations": {"claims.pve-autoscaler/x.1": "{"}});
    lab.kube
        .create(json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata}))
        .await;
    lab.settle().await;
    let provider = serve_sharing(&lab, "lab1", &[]).await;

    let requests = || lab.proxy.count("") - lab.proxy.count("watch=") - lab.proxy.count("/events");
    let before = requests();
    provider.increase(TWO, 1).await.unwrap();
    assert_eq!(
        [requests() - before, lab.proxy.count(CLAIMING)],
        [3, 1],
        "a read, the claim and the patch"
    );

    let refusal = provider.increase(TWO, 2).await.unwrap_err();
    let events = eventually("the refusal is an Event", async || {
        provider.refresh().await.unwrap();
        Some(json!(lab.kube.list("events").await).to_string()).filter(|events| events.contains("ScaleRefused"))
    })
    .await;
    for text in [refusal.message(), &events, &format!("{:?}", provider.groups().await)] {
        assert!(!text.contains("team") && !text.contains("old-database"), "{text}");
    }
    assert_eq!(lab.proxy.count("/namespaces/team"), 0);
    let problems = provider.status().await["problems"].take();
    assert!(
        matches!(problems.list(), [only] if only["code"] == "claim-unreadable"),
        "{problems}"
    );
}

async fn claims(lab: &Lab) -> usize {
    let lease = lab
        .kube
        .get("leases", "pve-autoscaler-claims")
        .await
        .unwrap_or_default();
    lease["metadata"]["annotations"]
        .as_object()
        .map_or(0, |claims| claims.len())
}

#[tokio::test]
async fn a_brief_403_skips_no_claim_and_a_refused_patch_leaves_none() {
    let lab = three_clusters().await;
    let provider = serve_sharing(&lab, "lab1", &[]).await;
    lab.proxy.once("POST */leases", Fault::Answer(403));
    provider.increase(TWO, 1).await.unwrap();
    assert_eq!(claims(&lab).await, 1);

    lab.proxy.always(SCALE, 422);
    provider.increase(TWO, 3).await.unwrap_err();
    assert_eq!((lab.proxy.count(CLAIMING), claims(&lab).await), (2, 1));
    expect_limit(
        &serve_sharing(&lab, "team1", &[]).await,
        &group_of("team1"),
        "reservable-memory",
        3,
    )
    .await;
}

#[tokio::test]
async fn without_the_right_to_look_or_to_claim_it_scales_alone() {
    let lab = three_clusters().await;
    lab.proxy.always("GET /apis/cluster.x-k8s.io/v1beta2/machines?", 403);
    lab.proxy.always("/leases", 403);
    let provider = serve_sharing(&lab, "lab1", &[]).await;
    expect_problem(&provider, "neighbours-hidden").await;
    provider.increase(TWO, 4).await.unwrap();
    expect_machines(&lab, PLACES).await;
}

#[tokio::test]
async fn status_and_plan_cover_every_cluster() {
    let lab = three_clusters().await;
    lab.controllers().vms_stopped = false;
    set_replicas(&lab, &group_of("team1"), 1).await;
    lab.reach(&group_of("team1"), 1).await;
    lab.pve().join(3);
    let ask = async |args: &[&str]| {
        let mut command = command(&lab, args);
        command.env_remove("PVE_AUTOSCALER_CLUSTER_NAME");
        let ran = run(command).await;
        assert_eq!(ran.code, Some(0), "{}", ran.err);
        ran.out
    };
    insta::assert_snapshot!("status_of_every_cluster", ask(&["status", "-A"]).await);
    insta::assert_snapshot!("plan", ask(&["plan"]).await);

    let plan: Value = serde_json::from_str(&ask(&["plan", "--memory=3Gi", "-o=json"]).await).unwrap();
    let room = plan["room"].list().iter().find(|room| room["name"] == TWO).unwrap();
    assert_eq!(room["byHost"], json!({"pv1-2": 2}));
    let writes = ["PATCH ", "DELETE ", "POST */namespaces/"].map(|pattern| lab.proxy.count(pattern));
    assert_eq!(writes, [0; 3]);
}
