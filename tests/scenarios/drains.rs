//! `cordon`, `drain`, `uncordon` and `rebalance`, with providers that act on them.

use std::process::Stdio;

use base64::prelude::{BASE64_STANDARD, Engine};
use pve_autoscaler::lab::{
    kube::{Embedded, Kube},
    manifests::{CLUSTER, volume},
};

use crate::{pools::*, support::*};

pub const CONFIG_MAP: &str = "pve-autoscaler-hosts";

/// Runs a command to its end. Meanwhile each provider is scanned, and no cluster may lose a ready worker.
pub async fn run_with(lab: &Lab, providers: &[(&str, &Provider)], args: &[&str]) -> Ran {
    let mut before = Vec::new();
    for (cluster, _) in providers {
        before.push(lab.ready_workers_of(cluster).await);
    }
    let scanning = until("the command ends", async || {
        for ((cluster, provider), least) in providers.iter().zip(&before) {
            provider.refresh().await.unwrap();
            let ready = lab.ready_workers_of(cluster).await;
            assert!(ready >= *least, "{cluster} has only {ready} ready workers");
        }
        false
    });
    tokio::select! {
        ran = run(command(lab, args)) => ran,
        () = scanning => unreachable!(),
    }
}

#[track_caller]
pub fn assert_says(ran: &Ran, code: i32, phrases: &[&str]) {
    let said = format!("{}{}", ran.out, ran.err);
    assert!(
        ran.code == Some(code) && phrases.iter().all(|phrase| said.contains(phrase)),
        "{:?}: {said}",
        ran.code
    );
}

pub fn workers_on(lab: &Lab, host: &str) -> usize {
    lab.pve()
        .on(host)
        .filter(|(_, guest)| guest.name.contains("workers"))
        .count()
}

async fn states(lab: &Lab) -> Value {
    lab.kube.get("configmaps", CONFIG_MAP).await.unwrap_or_default()["data"].take()
}

#[tokio::test]
async fn one_drain_empties_a_host_of_two_clusters_and_a_rebalance_brings_each_back() {
    let lab = Lab::start(Options::with_pools(Flavour::Current, &["team1"])).await;
    let ours = serve_sharing(&lab, CLUSTER, &[]).await;
    let theirs = serve_sharing(&lab, "team1", &[]).await;
    let providers = [(CLUSTER, &ours), ("team1", &theirs)];
    for (_, provider) in providers {
        scan_until(provider, "it has its host groups", async || {
            provider.groups().await.len() == 3
        })
        .await;
    }
    for group in lab.of_host_groups(DEPLOYMENTS).await {
        let provider = if cluster_of(group.name()) == CLUSTER {
            &ours
        } else {
            &theirs
        };
        populate(&lab, provider, group.name(), 1).await;
    }

    let drained = run_with(&lab, &providers, &["drain", "pv1-2", "--shared-namespace=default"]).await;
    assert_says(
        &drained,
        0,
        &["room for 2 on pv1-1", "2 of 2 moved", "pv1-2 is empty.", "no quorum"],
    );
    assert_eq!([workers_on(&lab, "pv1-1"), workers_on(&lab, "pv1-2")], [4, 0]);
    let draining = [r#"host="pv1-2""#, r#"state="draining""#];
    assert_eq!(ours.metric("host_state", &draining).await, Some(1.0));
    assert_eq!(theirs.metric("host_workers", &[r#"host="pv1-1""#]).await, Some(2.0));

    assert_says(
        &run(command(&lab, &["uncordon", "pv1-2", "--shared-namespace=default"])).await,
        0,
        &["pv1-2 is open"],
    );
    for (_, provider) in providers {
        scan_until(provider, "the drain is wound up", async || {
            provider.status().await["pools"][0]["moves"].is_null()
        })
        .await;
    }
    let preview = run(command(&lab, &["rebalance", SOURCE, "--dry-run"])).await;
    assert_says(&preview, 0, &["goes from pv1-1 to pv1-2"]);
    assert!(lab.kube.get(DEPLOYMENTS, SOURCE).await.unwrap()["metadata"]["annotations"][pool::REBALANCE].is_null());
    for args in [
        &["rebalance", SOURCE][..],
        &[
            "rebalance",
            "team1-workers",
            "--cluster-name=team1",
            "-n=team1",
            "--shared-namespace=default",
        ],
    ] {
        assert_says(&run_with(&lab, &providers, args).await, 0, &["is rebalanced"]);
    }
    assert_eq!([workers_on(&lab, "pv1-1"), workers_on(&lab, "pv1-2")], [2, 2]);
    assert_eq!((lab.removed().len(), lab.refused()), (4, Vec::new()));
}

#[tokio::test]
async fn a_drain_that_does_not_fit_is_refused_and_when_forced_moves_what_does() {
    let (lab, provider, _) = start_with_workers(2).await;
    lab.leave_room_for("pv1-2", 1);
    for args in [&["drain", "pv1-1", "--dry-run"][..], &["drain", "pv1-1"]] {
        let ran = run(command(&lab, args)).await;
        assert_says(&ran, 1, &["Nowhere to go for 1 worker", "reservable-memory", "GiB"]);
    }
    assert_says(
        &run(command(&lab, &["drain", "pv1-2", "--dry-run"])).await,
        0,
        &["0 workers"],
    );
    assert_eq!(states(&lab).await, Value::Null);

    assert_says(
        &run(command(&lab, &["drain", "pv1-1", "--force", "--no-wait"])).await,
        0,
        &["pv1-1 is draining"],
    );
    scan_until(&provider, "it waits for room", async || {
        let notice = &lab.kube.get(DEPLOYMENTS, ONE).await.unwrap()["metadata"]["annotations"][pool::DRAINING];
        workers_on(&lab, "pv1-1") == 1 && notice.text_or_empty().contains("no room")
    })
    .await;
    let followed = run_with(&lab, &[(CLUSTER, &provider)], &["drain", "pv1-1", "--timeout=1s"]).await;
    assert_says(
        &followed,
        1,
        &[
            "Still on pv1-1",
            "has no room, by reservable-memory",
            "The drain goes on",
        ],
    );
    assert_eq!((lab.ready_workers().await, lab.refused()), (2, Vec::new()));
}

/// A pod on that Node, with a volume that only `pv1-1` can reach.
#[tokio::test]
async fn a_dry_run_looks_into_the_workload_cluster_by_whichever_way_there_is() {
    let (lab, _provider, groups) = crate::upgrades::pool_of([2, 0], Flavour::Current, &[]).await;
    add_pod_with_a_tied_volume(&lab, lab.nodes(&groups[0]).await[0].name()).await;
    let dry_run = async |flags: &[&str]| run(command(&lab, &[&["drain", "pv1-1", "--dry-run"], flags].concat())).await;
    assert_says(&dry_run(&[]).await, 1, &["room for 1 on pv1-2", "is tied to pv1-1"]);

    let elsewhere = Embedded::start(Flavour::Current).await;
    let astray = [
        "--workload-kubeconfig",
        &lab.write("elsewhere", &Kube::kubeconfig(&elsewhere.url, "x")),
    ];
    assert_says(
        &dry_run(&astray).await,
        0,
        &["was not checked: cannot read its kubeconfig"],
    );

    let mut kubeconfig: Value =
        serde_json::from_str(&std::fs::read_to_string(lab.path("admin-kubeconfig")).unwrap()).unwrap();
    let data = |kubeconfig: &Value| json!({"value": BASE64_STANDARD.encode(kubeconfig.to_string())});
    let metadata = json!({"name": "lab1-kubeconfig"});
    lab.kube
        .create(json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data(&kubeconfig)}))
        .await;
    assert_says(&dry_run(&astray).await, 1, &["is tied to pv1-1"]);

    kubeconfig["users"][0]["user"] = json!({"tokenFile": lab.path("admin-kubeconfig")});
    lab.kube
        .patch("secrets", "lab1-kubeconfig", json!({"data": data(&kubeconfig)}))
        .await;
    assert_says(&dry_run(&astray).await, 0, &["names a program or a file"]);
}

pub async fn add_pod_with_a_tied_volume(lab: &Lab, node: &str) {
    let driver = json!({"csi": {"driver": "csi.proxmox.sinextra.dev", "volumeHandle": "homelab/pv1-1/local-lvm/data"}});
    lab.kube
        .create(volume("data", "topology.kubernetes.io/zone", "pv1-1", driver))
        .await;
    let spec = json!({
        "nodeName": node,
        "containers": [{"name": "db", "image": "db.invalid"}],
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
    });
    lab.kube
        .create(json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "db"}, "spec": spec}))
        .await;
}

#[tokio::test]
async fn it_ends_by_naming_what_stays() {
    let (lab, provider) = start_with(|options| options.real = false).await;
    let nodes = populate(&lab, &provider, ONE, 2).await;
    lab.pve()
        .guests
        .insert(700, Guest::running("router\u{1b}[2J", "pv1-1", GIB));
    add_pod_with_a_tied_volume(&lab, nodes[0].name()).await;
    lab.controllers().undrainable.insert(nodes[1].name().to_owned());

    let unattended = run(command(&lab, &["drain", "pv1-1", "--force", "--timeout=1s"])).await;
    assert_says(&unattended, 1, &["the provider of cluster default/lab1 is not acting"]);

    scan_until(&provider, "a budget blocks the drain", async || {
        lab.kube
            .get("machines", nodes[1].name())
            .await
            .unwrap()
            .to_string()
            .contains("disruption budget")
    })
    .await;
    let ran = run_with(&lab, &[(CLUSTER, &provider)], &["drain", "pv1-1", "--timeout=1s"]).await;
    let stays = [
        "pod default/db is tied to pv1-1",
        "PodDisruptionBudget",
        "control plane default/lab1-control-plane",
        "guest 700 (router",
    ];
    assert_says(&ran, 1, &stays);
    assert!(
        !ran.out.contains("safe to reboot") && !ran.out.contains('\u{1b}'),
        "{}",
        ran.out
    );
    assert_eq!(lab.removed(), [nodes[1].name()]);
}

#[tokio::test]
async fn ctrl_c_leaves_the_drain_running_and_uncordon_stops_it_cleanly() {
    let (lab, provider, nodes) = start_with_workers(2).await;
    lab.controllers().kubelets_stopped = true;
    let out = lab.path("drain.out");
    let mut drain = command(&lab, &["drain", "pv1-1"]);
    let mut child = drain
        .stdout(std::fs::File::create(&out).unwrap())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let said = || std::fs::read_to_string(&out).unwrap();
    scan_until(&provider, "a replacement is on its way", async || {
        said().contains("on its way")
    })
    .await;

    tool("sh", &["-c", &format!("kill -INT {}", child.id())]).await;
    let status = eventually("the command ends", async || child.try_wait().unwrap()).await;
    assert!(
        status.code() == Some(1) && said().contains("The drain goes on"),
        "{}",
        said()
    );
    assert_eq!(states(&lab).await, json!({"pv1-1": "draining"}));

    assert_says(&run(command(&lab, &["uncordon", "pv1-1"])).await, 0, &[]);
    scan_until(&provider, "nothing of it is left", async || {
        let groups = json!(lab.kube.list(DEPLOYMENTS).await).to_string();
        let has_a_note = groups.replace(pool::LAST_NODE, "").contains("pve-autoscaler/");
        lab.machines(TWO).await.is_empty() && !has_a_note
    })
    .await;
    assert_eq!(lab.nodes(ONE).await, nodes);
}

#[tokio::test]
async fn maintenance_drains_hand_made_groups_and_their_minimum_moves_along() {
    let lab = lab_with(|_| {}).await;
    let provider = serve_configured(&lab, "defaults: {drainOnMaintenance: true}").await;
    lab.kube.annotate(DEPLOYMENTS, ONE, MIN_SIZE, Some("2")).await;
    populate(&lab, &provider, ONE, 2).await;

    lab.pve().host("pv1-1").maintenance = true;
    scan_until(&provider, "the workers have moved", async || {
        assert!(lab.ready_workers().await >= 2);
        workers_on(&lab, "pv1-1") == 0 && provider.sizes(TWO).await == Some([2, 2, 12])
    })
    .await;
}

#[tokio::test]
async fn a_cordon_needs_no_restart_and_an_unknown_host_lists_the_known_ones() {
    let (lab, provider, _) = start_with_workers(1).await;
    for args in [
        &["cordon", "pv9"][..],
        &["drain", "pv9"],
        &["uncordon", "pv9"],
        &["plan", "--without-host=pv9"],
    ] {
        assert_says(&run(command(&lab, args)).await, 1, &["the hosts are: pv1-1, pv1-2"]);
    }
    assert_says(
        &run(command(&lab, &["rebalance", "none"])).await,
        1,
        &["there is no pool none"],
    );

    assert_says(
        &run(command(&lab, &["cordon", "pv1-1"])).await,
        0,
        &["pv1-1 is cordoned"],
    );
    expect_sizes(&provider, ONE, [0, 1, 1]).await;
    assert_fails(
        provider.increase(ONE, 1).await,
        Code::ResourceExhausted,
        "pv1-1 is cordoned",
    );
    assert!(
        run(command(&lab, &["doctor"]))
            .await
            .out
            .contains("pve-autoscaler uncordon pv1-1")
    );

    assert_says(&run(command(&lab, &["uncordon", "pv1-1"])).await, 0, &[]);
    expect_sizes(&provider, ONE, [0, 1, 6]).await;
}

#[tokio::test]
async fn a_removal_in_the_middle_of_a_scan_does_not_take_a_group_below_the_minimum_that_was_listed() {
    let (lab, provider, _) = start_with_workers(2).await;
    lab.controllers().kubelets_stopped = true;
    assert_says(&run(command(&lab, &["drain", "pv1-1", "--no-wait"])).await, 0, &[]);
    scan_until(&provider, "a Machine is added", async || lab.replicas(TWO).await == 1).await;
    let removal = lab.proxy.hold(MARKING);
    lab.controllers().kubelets_stopped = false;
    scan_until(&provider, "the old one is being marked", async || {
        lab.proxy.count(MARKING) > 0
    })
    .await;

    assert_eq!(provider.sizes(ONE).await, Some([2, 2, 2]));
    removal.release();
    until("it is removed", async || provider.report(ONE).await["target"] == 1).await;
    assert_eq!(provider.target(ONE).await, 2);
    provider.refresh().await.unwrap();
    assert!(provider.target(ONE).await < 2);
}
