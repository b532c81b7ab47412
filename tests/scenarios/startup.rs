//! A start that cannot succeed ends with one line that names the cause and the fix.

use crate::support::*;

async fn expect_failure(command: std::process::Command, code: i32, phrases: &[&str]) {
    let ran = run(command).await;
    let errors: Vec<_> = ran
        .err
        .lines()
        .filter(|line| !line.contains("INFO") && !line.contains("WARN"))
        .collect();
    assert_eq!((ran.code, errors.len()), (Some(code), 1), "{}", ran.err);
    assert!(
        phrases.iter().all(|phrase| errors[0].contains(phrase)) && !ran.err.contains("hunter2"),
        "{}",
        ran.err
    );
}

fn serving(lab: &Lab, flags: &[&str]) -> std::process::Command {
    let mut command = command(lab, &["serve"]);
    command
        .args(flags)
        .env("PVE_AUTOSCALER_GRPC_LISTEN", "127.0.0.1:0")
        .env("PVE_AUTOSCALER_HTTP_LISTEN", "127.0.0.1:0");
    command
}

#[tokio::test]
async fn wrong_usage_exits_with_2() {
    let lab = lab_with(|_| {}).await;
    for (flag, phrase) in [
        ("--frobnicate", "--help"),
        ("--memory-reserve=2", "with a unit"),
        ("--pve-max-age=soon", "such as 90s"),
        ("--pve-poll-interval=2m", "--pve-max-age"),
        ("--group-selector=a b", "label selector"),
        ("--pve-url=http://pve.invalid", "https"),
        ("--pve-url=https://root:hunter2@pve.invalid", "PROXMOX_TOKEN"),
        ("--pve-fingerprint=ab:cd", "64 hex digits"),
        ("--grpc-listen=0.0.0.0:0", "--insecure-grpc"),
        ("--grpc-listen=unix:///run/grpc", "unix-abstract:NAME"),
        ("--grpc-listen=unix-abstract:", "unix-abstract:NAME"),
        ("--tls-cert=x", "--tls-client-ca"),
        ("--cluster-name=", "--cluster-name"),
    ] {
        expect_failure(serving(&lab, &[flag]), 2, &[phrase]).await;
    }
}

#[tokio::test]
async fn a_missing_token_file_or_cluster_exits_with_1() {
    let lab = lab_with(|_| {}).await;
    let with = |name, value| {
        let mut command = serving(&lab, &[]);
        command.env(name, value);
        command
    };
    expect_failure(with("PROXMOX_SECRET", ""), 1, &["no PVE token", "PROXMOX_SECRET"]).await;
    expect_failure(with("PROXMOX_TOKEN", "a@pve!b=hunter2"), 1, &["user@realm!name"]).await;
    expect_failure(with("PROXMOX_URL", ""), 1, &["--pve-url"]).await;
    expect_failure(with("KUBECONFIG", "/nonexistent"), 1, &["kubeconfig /nonexistent"]).await;
    expect_failure(
        serving(&lab, &["--cluster-name=lab2"]),
        1,
        &["no Cluster lab2 (it has lab1)", "--namespace"],
    )
    .await;
    expect_failure(
        serving(&lab, &["--config", &lab.write("bad.yaml", "\npve:\n  maxage: 1m\n")]),
        1,
        &["bad.yaml", "maxage", "line 3"],
    )
    .await;
    expect_failure(
        serving(&lab, &["--grpc-listen", lab.proxy.url.trim_start_matches("http://")]),
        1,
        &["--grpc-listen"],
    )
    .await;
}

#[tokio::test]
async fn missing_crds_or_rbac_on_the_infra_templates_is_an_error_and_no_hang() {
    let lab = lab_with(|_| {}).await;
    for (pattern, code, phrases) in [
        (
            "/apis/infrastructure.",
            404,
            ["no CRD proxmoxclusters", "install Cluster API"],
        ),
        (
            "/proxmoxmachinetemplates",
            403,
            ["proxmoxmachinetemplates is forbidden", "RBAC"],
        ),
        ("/machines?*watch", 403, ["machines is forbidden", "RBAC"]),
        (
            "/nodes",
            401,
            ["workload cluster", "credentials in --workload-kubeconfig"],
        ),
    ] {
        lab.proxy.rules().always = vec![(pattern.into(), code)];
        expect_failure(serving(&lab, &[]), 1, &phrases).await;
    }
}

#[tokio::test]
async fn a_server_that_is_busy_or_down_at_the_start_is_waited_for_by_serve_and_not_by_a_command() {
    let lab = lab_with(|_| {}).await;
    lab.proxy.once("GET */machines?", Fault::RetryAfter(429, 1));
    lab.proxy.once("GET */machinesets?*watch", Fault::RetryAfter(429, 1));
    lab.proxy.once("GET */proxmoxmachines?", Fault::Answer(403));
    lab.proxy.always("/nodes", 503);
    let provider = Provider::spawn(&lab, &mut command(&lab, &["serve"])).await;
    until("it says why it is not ready", async || {
        let (code, why) = provider.get("/readyz").await;
        code == 503 && why.contains("workload cluster") && provider.log().contains("still trying")
    })
    .await;
    assert_fails(provider.refresh().await, Code::Unavailable, "starting");
    assert_eq!(lab.proxy.rules().impatient, [""; 0]);
    expect_failure(
        command(&lab, &["status"]),
        1,
        &["workload cluster", "--workload-kubeconfig"],
    )
    .await;

    lab.proxy.rules().always = vec![("selfsubjectaccessreviews".into(), 503)];
    until("its review has failed", async || {
        provider.log().contains("cannot review")
    })
    .await;
    lab.proxy.rules().always.clear();
    until("it has started", async || !provider.logged("ready").is_empty()).await;
    expect_sizes(&provider, ONE, [0, 0, 6]).await;
}

#[tokio::test]
async fn until_the_first_sync_reads_are_unavailable_and_never_empty() {
    let lab = lab_with(|_| {}).await;
    let mut held = lab.proxy.hold("GET */machinedeployments?*limit");
    let provider = Provider::spawn(&lab, &mut command(&lab, &["serve"])).await;
    held.arrived().await;
    assert_fails(provider.refresh().await, Code::Unavailable, "starting");
    assert_fails(
        provider.rpc().node_groups(pb::NodeGroupsRequest {}).await,
        Code::Unavailable,
        "starting",
    );
    assert_eq!(
        [
            provider.get("/healthz").await.0,
            provider.get("/metrics").await.0,
            provider.get("/readyz").await.0
        ],
        [200, 200, 503]
    );
    held.release();
    until("it is ready", async || provider.get("/readyz").await.0 == 200).await;
    provider.rpc().cleanup(pb::CleanupRequest {}).await.unwrap();
    provider.refresh().await.unwrap();
}

#[tokio::test]
async fn version_completions_and_the_demo_need_nothing() {
    let bare = |args: &[&str]| {
        let mut command = std::process::Command::new(binary());
        command.args(args).env_clear();
        run(command)
    };
    assert_eq!(
        bare(&["--version"]).await.out,
        format!("pve-autoscaler {}\n", env!("CARGO_PKG_VERSION"))
    );
    assert!(bare(&["completions", "bash"]).await.out.contains("--pve-ca-file"));
    let demo = bare(&["demo"]).await;
    assert_eq!(demo.code, Some(0), "{}", demo.err);
    for phrase in [
        "gives 4 + 4",
        "gives 1 + 7",
        "The limit is reservable-memory",
        "pv1-3",
        "Never fewer than 8 workers were ready",
        "VMs refused: 0",
        "plays cluster-autoscaler's part",
    ] {
        assert!(demo.out.contains(phrase), "{}", demo.out);
    }
}
