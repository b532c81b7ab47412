//! PVE misbehaves, and only what depends on it suffers.

use pve_autoscaler::lab::{
    certs::Authority,
    pve::{TOKEN_ID, TOKEN_SECRET},
};

use crate::support::*;

pub const THREE: &str = "lab1-workers-pv1-3";

pub fn add_third_host(options: &mut Options) {
    options.pve.hosts.insert("pv1-3".into(), Host::new(8, 16 * GIB));
    options.pve.guests.insert(9102, Guest::template("pv1-3"));
}

async fn three_hosts() -> Lab {
    lab_with(|options| {
        add_third_host(options);
        options.groups.push(GroupSpec::new(THREE, "pv1-3", 9102, 3));
    })
    .await
}

async fn host_error(provider: &Provider, host: usize, phrase: &str) {
    until(phrase, async || {
        provider.status().await["hosts"][host]["error"]
            .text_or_empty()
            .contains(phrase)
    })
    .await;
}

#[tokio::test]
async fn with_the_first_of_three_endpoints_dead_hung_or_broken_the_other_hosts_keep_scaling() {
    for mode in [Mode::Dead, Mode::Hung, Mode::Broken] {
        let lab = three_hosts().await;
        let provider = serve(&lab, &[]).await;
        lab.pve().host("pv1-1").online = false;
        lab.endpoints["pv1-1"].set(mode);
        expect_limit(&provider, ONE, "host-offline", 0).await;
        assert_eq!(
            provider.scale_up(4).await.unwrap(),
            [(ONE.into(), 0), (TWO.into(), 2), (THREE.into(), 2)]
        );
        lab.reach(TWO, 2).await;
        lab.reach(THREE, 2).await;
    }
}

#[tokio::test]
async fn an_endpoint_that_is_cut_off_from_its_cluster_is_not_believed() {
    let lab = three_hosts().await;
    lab.pve().host("pv1-1").isolated = true;
    let provider = serve(&lab, &[]).await;
    expect_sizes(&provider, TWO, [0, 0, 12]).await;
    expect_limit(&provider, ONE, "host-offline", 0).await;
}

#[tokio::test]
async fn with_all_of_pve_down_growth_stops_removal_goes_on_and_it_all_comes_back() {
    let lab = lab_with(|_| {}).await;
    let provider = serve(&lab, &["--pve-max-age=3s"]).await;
    let allowing = serve_configured(&lab, "pve: {maxAge: 3s, onStale: allow}").await;
    let nodes = populate(&lab, &provider, ONE, 2).await;
    lab.endpoints.values().for_each(|endpoint| endpoint.set(Mode::Dead));
    expect_limit(&provider, ONE, "stale", 0).await;
    assert_fails(provider.increase(ONE, 1).await, Code::ResourceExhausted, "stale");
    assert_eq!(
        [provider.get("/healthz").await.0, provider.get("/readyz").await.0],
        [200, 200]
    );
    assert_eq!(provider.metric("host_up", &[]).await, Some(0.0));
    provider.delete(ONE, real(&nodes[1])).await.unwrap();
    lab.reach(ONE, 1).await;

    expect_limit_state(&allowing, TWO, "stale", "warning").await;
    allowing.increase(TWO, 1).await.unwrap();
    lab.endpoints.values().for_each(|endpoint| endpoint.set(Mode::Up));
    expect_sizes(&provider, ONE, [0, 1, 6]).await;
}

#[tokio::test]
async fn a_ready_node_goes_though_pve_was_last_read_during_its_clone() {
    let lab = lab_with(|_| {}).await;
    let provider = serve(&lab, &["--pve-max-age=3s"]).await;
    lab.pve().stage = std::time::Duration::from_secs(3600);
    set_replicas(&lab, ONE, 1).await;
    let vmid = eventually("its clone has begun", async || {
        let pve = lab.pve();
        let mut guests = pve.guests.iter();
        guests
            .find(|(_, guest)| guest.lock == Some("clone"))
            .map(|(vmid, _)| *vmid)
    })
    .await;
    expect_a_new_guest_list(&lab).await;
    lab.endpoints.values().for_each(|endpoint| endpoint.set(Mode::Dead));
    expect_limit(&provider, ONE, "stale", 0).await;

    lab.pve().guest(vmid).finish_clone();
    let nodes = populate(&lab, &provider, ONE, 1).await;
    provider.delete(ONE, real(&nodes[0])).await.unwrap();
    lab.reach(ONE, 0).await;
}

#[tokio::test]
async fn a_provider_that_starts_while_pve_is_down_becomes_ready_and_offers_nothing() {
    let lab = lab_with(|_| {}).await;
    lab.endpoints.values().for_each(|endpoint| endpoint.set(Mode::Dead));
    let provider = serve(&lab, &[]).await;
    assert_eq!(provider.sizes(ONE).await, Some([0, 0, 0]));
    lab.endpoints["pv1-2"].set(Mode::Up);
    expect_sizes(&provider, ONE, [0, 0, 6]).await;
    expect_limit_state(&provider, ONE, "network", "ok").await;
}

#[tokio::test]
async fn a_hung_host_costs_only_itself_and_the_clusters_figures_stand_in_for_a_hung_store() {
    let lab = lab_with(|options| {
        options.pve.host("pv1-2").store("local-lvm").size = 140 * GIB;
        for path in ["pv1-1/qemu", "pv1-2/storage"] {
            options.pve.canned.insert(path.into(), Canned::Hang);
        }
    })
    .await;
    let provider = serve(&lab, &[]).await;
    expect_limit(&provider, ONE, "stale", 0).await;
    let detail = expect_limit(&provider, TWO, "storage", 6).await;
    assert!(detail.contains("these figures are the cluster's"), "{detail}");
    provider.increase(TWO, 1).await.unwrap();
    lab.leave_room_for("pv1-2", 2);
    until("memory is still read", async || {
        provider.report(TWO).await["bindingLimit"] == "reservable-memory"
    })
    .await;
}

#[tokio::test]
async fn each_bad_reply_says_why_and_leaves_the_last_reading_standing() {
    let lab = lab_with(|_| {}).await;
    lab.leave_room_for("pv1-1", 3);
    let provider = serve(&lab, &["--pve-max-age=1h"]).await;
    let elsewhere = format!("{}/api2/json/nodes/pv1-2/qemu", lab.endpoints["pv1-2"].url);
    for (reply, phrase) in [
        (
            Canned::Fail((595, "Network is unreachable".into())),
            "595 Network is unreachable",
        ),
        (Canned::Redirect(elsewhere), "redirects are not followed"),
        (
            Canned::Body(r#"{"data":[{"vmid":100,"maxmem":"plenty"}]}"#.into()),
            "`maxmem`",
        ),
        (Canned::Garbled, "not the JSON expected"),
        (Canned::Body(" ".repeat(33 << 20)), "larger than 32 MiB"),
        (
            Canned::Fail((403, "Permission check failed (/nodes/pv1-1, Sys.Audit)".into())),
            "Sys.Audit",
        ),
    ] {
        lab.pve().canned.insert("pv1-1/qemu".into(), reply);
        host_error(&provider, 0, phrase).await;
        assert_eq!(provider.sizes(ONE).await, Some([0, 0, 3]), "{phrase}");
        assert_eq!(provider.sizes(TWO).await, Some([0, 0, 12]), "{phrase}");
    }
}

/// No worker's disk fits on `pv1-2`.
fn fill_the_store(options: &mut Options) {
    options.pve.host("pv1-2").store("local-lvm").size = 20 * GIB;
}

/// The store stays closed over several failed readings, and opens once a good one shows room.
async fn expect_a_closed_store(lab: &Lab, provider: &Provider) {
    lab.pve().requests.clear();
    until("the stores have been asked for again and again", async || {
        assert_fails(provider.increase(TWO, 1).await, Code::ResourceExhausted, "storage");
        assert_eq!(provider.sizes(TWO).await, Some([0, 0, 0]));
        count_ending(&lab.pve().requests, "/pv1-2/storage") >= 5
    })
    .await;
    assert!(provider.log().contains("cannot read PVE"));
    lab.pve().canned.clear();
    lab.pve().host("pv1-2").store("local-lvm").size = 60 * GIB;
    expect_limit(provider, TWO, "storage", 2).await;
    expect_limit_state(provider, TWO, "storage", "ok").await;
}

#[tokio::test]
async fn a_garbled_list_of_stores_does_not_open_a_full_one() {
    let (lab, provider) = start_with(fill_the_store).await;
    lab.pve().canned.insert("pv1-2/storage".into(), Canned::Garbled);
    expect_a_closed_store(&lab, &provider).await;
}

#[tokio::test]
async fn nor_does_a_list_that_fails_from_the_start() {
    let lab = lab_with(fill_the_store).await;
    let failure = Canned::Fail((500, "got timeout".into()));
    lab.pve().canned.insert("pv1-2/storage".into(), failure);
    let provider = serve(&lab, &[]).await;
    expect_a_closed_store(&lab, &provider).await;
}

#[tokio::test]
async fn versions_7_8_and_9_give_the_same_room() {
    for version in [7, 8, 9] {
        let (_lab, provider) = start_with(|options| {
            options.pve.version = version;
            options.pve.guests.insert(
                500,
                Guest {
                    container: true,
                    ..Guest::running("dns", "pv1-2", 30 * GIB)
                },
            );
        })
        .await;
        expect_limit(&provider, TWO, "free-memory", 4).await;
    }
}

#[tokio::test]
async fn a_host_name_is_escaped_in_urls() {
    let lab = lab_with(|options| options.groups[1].machine = json!({"allowedNodes": ["a/../b?c#d"]})).await;
    lab.pve().hosts.insert("a/../b?c#d".into(), Host::new(4, 8 * GIB));
    let _provider = serve(&lab, &[]).await;
    assert!(
        lab.pve()
            .requests
            .contains(&"GET /nodes/a%2F..%2Fb%3Fc%23d/qemu".to_owned())
    );
}

const POLLS_PER_SLOW_ROUND: usize = 15;
const SLOW_ROUNDS: usize = 4;

/// The requests of the next whole slow rounds. Each begins with a reading of the privileges.
async fn requests_at_rest(lab: &Lab) -> Vec<String> {
    lab.pve().requests.clear();
    eventually("the slow rounds have passed", async || {
        let requests = lab.pve().requests.clone();
        let starts = Vec::from_iter((0..requests.len()).filter(|at| requests[*at].ends_with("/access/acl")));
        Some(requests[*starts.first()?..*starts.get(SLOW_ROUNDS)?].to_vec())
    })
    .await
}

/// What one host costs in one poll. On a busy machine the loops run at different speeds, so each is its own clock: a
/// host's polls for its guests and memory, and the cluster's for all the rest.
fn cost_per_poll(requests: &[String], hosts: usize) -> f64 {
    let host_polls = count_ending(requests, "/qemu");
    let host_statuses = count_ending(requests, "/status") - count_ending(requests, "/cluster/status");
    let in_host_polls = host_polls + count_ending(requests, "/lxc") + host_statuses;
    let others = requests.len() - in_host_polls;
    in_host_polls as f64 / host_polls as f64 + others as f64 / (SLOW_ROUNDS * POLLS_PER_SLOW_ROUND * hosts) as f64
}

#[tokio::test]
async fn polling_is_gentle() {
    for groups in [1, 2] {
        let lab = lab_with(|options| {
            add_third_host(options);
            options.groups.truncate(groups);
        })
        .await;
        let _provider = serve(&lab, &["--pve-poll-interval=50ms"]).await;
        // A first list of guests may have its two requests for the privileges sent together.
        lab.pve().most_concurrent = 0;
        let requests = requests_at_rest(&lab).await;
        assert!(cost_per_poll(&requests, groups) <= 4.0, "{requests:#?}");
        assert!(
            requests
                .iter()
                .all(|request| request.starts_with("GET ") && !request.contains("pv1-3"))
        );
        assert_eq!(lab.pve().most_concurrent, 1);
    }
}

#[tokio::test]
async fn a_host_with_300_guests_and_a_group_that_needs_a_device_costs_at_most_four_requests_a_poll() {
    let lab = lab_with(|options| {
        options.groups.remove(0);
        let pve = &mut options.pve;
        pve.add_devices("gpu", "pv1-2", 3);
        pve.guest(9101).set("hostpci0", "mapping=gpu");
        for vmid in 2000..2300 {
            let guest = Guest {
                disk: GIB,
                ..Guest::running("small", "pv1-2", GIB / 32)
            };
            pve.guests.insert(vmid, guest);
        }
        pve.guest(2299).set("hostpci0", "mapping=gpu");
    })
    .await;
    let provider = serve(&lab, &["--pve-poll-interval=100ms"]).await;
    expect_limit(&provider, TWO, "devices", 2).await;
    let requests = requests_at_rest(&lab).await;
    assert!(cost_per_poll(&requests, 1) <= 4.0, "{requests:#?}");
    assert_eq!(
        count_ending(&requests, "/config"),
        count_ending(&requests, "/9101/config"),
        "only the template is read again"
    );
}

#[tokio::test]
async fn the_certificate_is_verified_by_ca_fingerprint_or_name() {
    let lab = lab_with(|_| {}).await;
    let (ca, wrong_ca) = (
        lab.path("pve-ca.pem"),
        lab.write("wrong-ca.pem", &Authority::new("other").pem),
    );
    let pin = lab.endpoints["pv1-1"].certificate.fingerprint();
    let (bare_pin, wrong_pin) = (pin.replace(':', "").to_lowercase(), "0".repeat(64));
    let cases: [(&[&str], _); 8] = [
        (&[], Some("--pve-ca-file")),
        (&["--pve-ca-file", &wrong_ca], Some("--pve-ca-file")),
        (&["--pve-fingerprint", &wrong_pin], Some("--pve-fingerprint")),
        (
            &["--pve-ca-file", &ca, "--pve-server-name", "pv1-9"],
            Some("--pve-server-name"),
        ),
        (&["--pve-ca-file", &ca, "--pve-server-name", "pv1-1"], None),
        (&["--pve-fingerprint", &pin], None),
        (&["--pve-fingerprint", &format!("{wrong_pin},{bare_pin}")], None),
        (&["--pve-insecure"], None),
    ];
    for (flags, advice) in cases {
        let provider = Provider::start(
            &lab,
            command(&lab, &["serve"])
                .args(flags)
                .env_remove("PVE_AUTOSCALER_PVE_CA_FILE"),
        )
        .await;
        let host = &provider.status().await["hosts"][0];
        assert_eq!(host["up"], advice.is_none(), "{flags:?}");
        assert!(
            host["error"].text_or_empty().contains(advice.unwrap_or_default()),
            "{host}"
        );
    }
}

#[tokio::test]
async fn mounted_credentials_are_read_again_and_never_shown() {
    let lab = lab_with(|_| {}).await;
    let ca = std::fs::read_to_string(lab.path("pve-ca.pem")).unwrap();
    for (key, value) in [
        ("url", &*lab.endpoints["pv1-1"].url),
        ("token", TOKEN_ID),
        ("secret", TOKEN_SECRET),
        ("root_ca", &Authority::new("old").pem),
    ] {
        lab.write(&format!("secret/{key}"), &format!("{value}\n"));
    }
    let mut command = command(&lab, &["serve", "--pve-credentials-dir", &lab.path("secret")]);
    [
        "PROXMOX_URL",
        "PROXMOX_TOKEN",
        "PROXMOX_SECRET",
        "PVE_AUTOSCALER_PVE_CA_FILE",
    ]
    .iter()
    .for_each(|name| _ = command.env_remove(name));
    let provider = Provider::start(&lab, command.env("RUST_LOG", "debug")).await;
    host_error(&provider, 0, "certificate").await;
    lab.write("secret/root_ca", &ca);
    expect_sizes(&provider, ONE, [0, 0, 6]).await;

    lab.pve().secret = "n3w-s3cr3t".into();
    host_error(&provider, 0, "401 Authentication failed!").await;
    lab.write("secret/secret", "n3w-s3cr3t\r\n");
    until("it is let in again", async || {
        provider.metric("host_up", &[]).await == Some(2.0)
    })
    .await;
    lab.pve()
        .canned
        .insert("pv1-1/qemu".into(), Canned::Fail((500, "bad header n3w-s3cr3t".into())));
    host_error(&provider, 0, "bad header").await;
    let shown = [
        provider.log(),
        provider.get("/").await.1,
        provider.get("/status.json").await.1,
        provider.get("/metrics").await.1,
    ]
    .concat();
    assert!(
        [TOKEN_SECRET, TOKEN_ID, "n3w-s3cr3t"]
            .iter()
            .all(|secret| !shown.contains(secret))
    );
}
