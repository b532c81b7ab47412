//! Logs, Events, metrics, the dashboard and the status page.

use std::collections::BTreeSet;

use pve_autoscaler::lab::{
    kube::http_client,
    process::{Process, free_port},
};

use crate::{
    pools::{expect_host_groups, scan_until},
    release::CHART,
    support::*,
    upgrades::NEW,
};

/// A scale-up, a refusal and a problem.
async fn make_history(lab: &Lab, provider: &Provider) {
    provider.refresh().await.unwrap();
    lab.leave_room_for("pv1-1", 1);
    provider.increase(ONE, 1).await.unwrap();
    lab.reach(ONE, 1).await;
    for _ in 0..3 {
        assert_fails(
            provider.increase(ONE, 1).await,
            Code::ResourceExhausted,
            "reservable-memory",
        );
    }
    add_failed_machine(lab, TWO, "pv1-2").await;
    expect_problem(provider, "machine-failed").await;
    until("the Node has been timed", async || {
        provider.metric("node_provision_seconds_count", &[ONE]).await == Some(1.0)
    })
    .await;
}

async fn keep_a_worker(lab: &Lab, provider: &Provider) {
    let volume = pve_autoscaler::lab::manifests::local_volume(lab.nodes(ONE).await[0].name());
    lab.kube.create(volume).await;
    until("it is kept", async || {
        provider.metric("kept_workers", &[]).await.is_some()
    })
    .await;
}

async fn add_an_upgrade_that_waits(lab: &Lab, provider: &Provider) {
    lab.kube
        .create(pool::bootstrap_template(Flavour::Current, pool::BOOTSTRAP, "true"))
        .await;
    let source = GroupSpec {
        host: "pv1-2".into(),
        template: 9101,
        ..pool::source(Flavour::Current, SOURCE, pool::BOOTSTRAP)
    };
    for object in Flavour::Current.group(&source) {
        lab.kube.create(object).await;
    }
    lab.kube.write(Write::pool_hosts(Some("pv1-2"))).await;
    let groups = expect_host_groups(lab, provider, &["pv1-2"]).await;
    populate(lab, provider, &groups[0], 1).await;
    lab.controllers().broken_version = Some(NEW.into());
    lab.kube.write(Write::pool_version(NEW)).await;
    scan_until(provider, "it waits", async || {
        provider.metric("pool_upgrade_waiting", &["reason=\"node\""]).await == Some(1.0)
    })
    .await;
}

#[tokio::test]
async fn each_decision_and_change_of_limit_is_logged_counted_and_an_event_without_repeats() {
    let (lab, provider) = start().await;
    make_history(&lab, &provider).await;
    let decisions = provider.logged("decision");
    let said = Vec::from_iter(
        decisions
            .iter()
            .map(|line| ["group", "action", "outcome", "reason"].map(|key| line[key].text())),
    );
    assert_eq!(
        said[..2],
        [
            [ONE, "increase", "applied", "requested"],
            [ONE, "increase", "refused", "reservable-memory"]
        ]
    );
    assert_eq!(
        provider
            .metric("scale_decisions_total", &["refused", "reservable-memory"])
            .await,
        Some(3.0)
    );
    assert_eq!(provider.metric("group_blocked", &[ONE]).await, Some(1.0));

    let events = eventually("the last Event is written", async || {
        provider.refresh().await.unwrap();
        Some(lab.kube.list("events").await).filter(|events| events.iter().any(|event| event["reason"] == "Problem"))
    })
    .await;
    let count = |reason| {
        events
            .iter()
            .filter(|event| event["reason"] == reason && event["regarding"]["name"] == ONE)
            .count()
    };
    assert_eq!(["ScaledUp", "ScaleRefused", "GroupBlocked"].map(count), [1, 1, 1]);
}

/// The tests with a real cluster-autoscaler count its scans by this line.
#[tokio::test]
async fn each_refresh_is_logged_as_one_scan_at_debug_level() {
    let lab = lab_with(|_| {}).await;
    let provider = Provider::start(&lab, command(&lab, &["serve"]).env("RUST_LOG", "pve_autoscaler=debug")).await;
    for scans in 1..=2 {
        provider.refresh().await.unwrap();
        assert_eq!(provider.logged("scan").len(), scans);
    }
}

#[tokio::test]
async fn the_metrics_are_those_documented_and_go_with_their_group_and_host() {
    let (lab, provider) = start().await;
    make_history(&lab, &provider).await;
    add_an_upgrade_that_waits(&lab, &provider).await;
    keep_a_worker(&lab, &provider).await;
    let text = provider.get("/metrics").await.1;
    let exported = BTreeSet::from_iter(
        text.lines()
            .filter_map(|line| line.strip_prefix("# TYPE pve_autoscaler_")?.split(' ').next()),
    );
    let page = std::fs::read_to_string("docs/metrics.md").unwrap();
    assert_eq!(
        exported,
        page.lines()
            .filter_map(|line| line.strip_prefix("| `")?.split('`').next())
            .filter(|name| name.starts_with(char::is_lowercase))
            .collect()
    );

    lab.kube.annotate(DEPLOYMENTS, ONE, MAX_SIZE, None).await;
    until("its series are gone", async || {
        let text = provider.get("/metrics").await.1;
        let is_of_any_host = |line: &str| line.contains("_host_state{") || line.contains("_host_workers{");
        text.lines().filter(|line| line.contains("pv1-1")).all(is_of_any_host)
    })
    .await;
}

#[test]
fn every_alert_links_to_a_section_that_exists() {
    let alerts = std::fs::read_to_string(format!("{CHART}/files/alerts.yaml")).unwrap();
    let page = std::fs::read_to_string("docs/troubleshooting.md")
        .unwrap()
        .to_lowercase();
    let anchors = Vec::from_iter(
        alerts
            .lines()
            .filter_map(|line| line.split_once("troubleshooting.md#"))
            .map(|(_, anchor)| anchor.trim_matches('"')),
    );
    assert_eq!(anchors.len(), alerts.matches("- alert:").count());
    assert_eq!(
        anchors
            .iter()
            .find(|anchor| !page.contains(&format!("\n## {}\n", anchor.replace('-', " ")))),
        None
    );
}

#[tokio::test]
async fn the_page_shows_a_guests_name_as_text_and_only_to_local_callers() {
    let lab = lab_with(|options| drop(options.pve.guests.insert(500, Guest::stopped("<b>x</b>", "pv1-2", GIB)))).await;
    let provider = serve(&lab, &[]).await;
    let (code, page) = provider.get("/?wide").await;
    assert!(
        code == 200 && page.contains("&lt;b&gt;x&lt;/b&gt;") && !page.contains("<b>") && !page.contains("http:"),
        "{page}"
    );

    let from_afar = async |provider: &Provider, path| {
        http_client()
            .get(format!("{}{path}", provider.http))
            .header("host", "pod.example")
            .send()
            .await
            .unwrap()
            .status()
    };
    assert_eq!(
        [
            from_afar(&provider, "/").await,
            from_afar(&provider, "/status.json").await,
            from_afar(&provider, "/metrics").await
        ],
        [403, 403, 200]
    );
    assert_eq!(from_afar(&serve(&lab, &["--public-status"]).await, "/").await, 200);
}

#[tokio::test]
#[ignore = "needs prometheus and promtool"]
async fn prometheus_scrapes_it_and_every_dashboard_query_has_data() {
    let (lab, provider) = start().await;
    let target = json!({"targets": [provider.http.trim_start_matches("http://")], "labels": {"cluster": "lab1"}});
    let config = json!({"global": {"scrape_interval": "1s"}, "scrape_configs": [{"job_name": "provider", "static_configs": [target]}]});
    let address = format!("127.0.0.1:{}", free_port());
    let flags = [
        ("config.file", lab.write("prometheus.yml", &config.to_string())),
        ("storage.tsdb.path", lab.path("tsdb")),
        ("web.listen-address", address.clone()),
    ];
    let _prometheus = Process::spawn(
        &program("prometheus"),
        flags.map(|(flag, value)| format!("--{flag}={value}")),
        &[],
        lab.dir.path(),
    );
    make_history(&lab, &provider).await;
    add_an_upgrade_that_waits(&lab, &provider).await;
    let dashboard: Value =
        serde_json::from_str(&std::fs::read_to_string(format!("{CHART}/files/dashboard.json")).unwrap()).unwrap();
    let queries = Vec::from_iter(
        dashboard["panels"]
            .list()
            .iter()
            .flat_map(|panel| panel["targets"].list())
            .map(|target| target["expr"].text()),
    );
    assert!(queries.len() > 10);
    for query in queries
        .into_iter()
        .chain([r#"pve_autoscaler_scale_decisions_total{outcome="refused"} == 3"#])
    {
        let query = query.replace("$cluster", "lab1").replace("$__rate_interval", "1m");
        until(&format!("{query} has data"), async || {
            provider.refresh().await.unwrap();
            let Ok(reply) = http_client()
                .get(format!("http://{address}/api/v1/query"))
                .query(&[("query", &query)])
                .send()
                .await
            else {
                return false;
            };
            reply.json::<Value>().await.unwrap_or_default()["data"]["result"]
                .list_or_empty()
                .iter()
                .any(|series| series["value"][1] != "NaN")
        })
        .await;
    }

    let mut check = std::process::Command::new(program("promtool"));
    check
        .args(["check", "metrics"])
        .stdin(std::fs::File::open(lab.write("metrics.txt", &provider.get("/metrics").await.1)).unwrap());
    let checked = run(check).await;
    assert_eq!(checked.code, Some(0), "{}", checked.err);
    tool("promtool", &["test", "rules", "deploy/alerts.test.yaml"]).await;
}
