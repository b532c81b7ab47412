//! A cluster that Cluster API did not make, with the real controllers inside it, each under its own role.
//!
//! Its control plane is processes that `kubeadm`'s phases set up, and its PVE is simulated. The tests of `booted` have
//! real guests too. They all make a bridge and listen on it, so they need a network namespace of their own.

mod booted;
mod controllers;
mod images;
mod manual;
mod network;
mod upgrades;

use std::fs;

use base64::{Engine, prelude::BASE64_STANDARD};
use pve_autoscaler::lab::{
    kube::{ADMIN_TOKEN, Real},
    process::{Process, supplied},
    pve::Hypervisor,
};
use tempfile::TempDir;
use tokio::sync::MutexGuard;

use self::network::{API_SERVER, Network};
use crate::{
    attach::{FLAGS, as_admin, paste},
    drains::assert_says,
    real_stack::{apply, kubectl, managers},
    support::*,
};

const VERSION: &str = "v1.34.3";

/// What plays the workers' kubelets.
enum Kubelets {
    StandIns,
    /// Of guests that have these container images, beside the pods' own.
    Booted(fn(&Lab) -> Vec<std::path::PathBuf>),
}

/// Keeps the control plane and the controllers running.
struct Cluster {
    _processes: Vec<Process>,
    _network: Network,
    _pki: TempDir,
    /// Fields drop in order, so the next test starts only once CAPMOX has ended.
    _port: MutexGuard<'static, ()>,
}

impl Cluster {
    async fn start(kubelets: Kubelets) -> (Lab, Self) {
        let port = managers::CAPMOX_PORT_IN_USE.lock().await;
        let mut network = Network::create().await;
        let pki = tempfile::tempdir().unwrap();
        let path = pki.path().to_str().unwrap();
        kubeadm_phase(path, &["certs", "all"], json!({"certificatesDir": path})).await;

        let server = Real::start_with(Flavour::Current, 6443, &api_server_flags(path)).await;
        server.install(managers::definitions(&[supplied("IPAM_CRDS")])).await;
        let mut lab = lab_with(|options| {
            options.server = Some(server);
            options.controllers.real_managers = true;
            options.controllers.real_ipam = true;
        })
        .await;
        network.forward(&lab).await;
        let ca = fs::read_to_string(format!("{path}/ca.crt")).unwrap();
        let kubeconfig = lab.write("admin-kubeconfig", &admin_kubeconfig(&ca));

        let is_booted = matches!(kubelets, Kubelets::Booted(_));
        let mut processes = vec![controller_manager(&lab, path, is_booted)];
        if let Kubelets::Booted(more_images) = kubelets {
            let kubeconfig = format!("--kubeconfig={kubeconfig}");
            kubeadm_phase(path, &["upload-config", "all", &kubeconfig], json!({})).await;
            kubeadm_phase(path, &["bootstrap-token", &kubeconfig], json!({})).await;
            let for_logs = [
                "--clusterrole=system:kubelet-api-admin",
                "--user=kube-apiserver-kubelet-client",
            ];
            kubectl(
                &lab,
                &[&["create", "clusterrolebinding", "kubelet-api"], &for_logs[..]].concat(),
            )
            .await;
            let hypervisor = Hypervisor {
                image: supplied("GUEST_IMAGE"),
                archives: [vec![images::idle(&lab)], more_images(&lab)].concat(),
                dir: lab.dir.path().to_owned(),
            };
            lab.boot_guests(hypervisor).await;
        }
        processes.extend(controllers::start(&lab, &ca).await);
        (
            lab,
            Self {
                _processes: processes,
                _network: network,
                _pki: pki,
                _port: port,
            },
        )
    }
}

async fn kubeadm_phase(pki: &str, phase: &[&str], mut cluster: Value) {
    let api_version = "kubeadm.k8s.io/v1beta4";
    let node = json!({"name": "master", "criSocket": "unix:///run/containerd/containerd.sock"});
    let init = json!({"apiVersion": api_version, "kind": "InitConfiguration", "localAPIEndpoint": {"advertiseAddress": API_SERVER}, "nodeRegistration": node});
    cluster["apiVersion"] = api_version.into();
    cluster["kind"] = "ClusterConfiguration".into();
    cluster["kubernetesVersion"] = VERSION.into();
    cluster["controlPlaneEndpoint"] = format!("{API_SERVER}:6443").into();
    let config = format!("{pki}/kubeadm.yaml");
    fs::write(&config, format!("{init}\n---\n{cluster}\n")).unwrap();
    tool("kubeadm", &[&["init", "phase"], phase, &["--config", &config]].concat()).await;
}

fn api_server_flags(pki: &str) -> Vec<String> {
    let flags = format!(
        "--bind-address=0.0.0.0 --advertise-address={API_SERVER} --authorization-mode=Node --enable-bootstrap-token-auth \
         --enable-admission-plugins=NodeRestriction --client-ca-file={pki}/ca.crt --tls-cert-file={pki}/apiserver.crt \
         --tls-private-key-file={pki}/apiserver.key --kubelet-client-certificate={pki}/apiserver-kubelet-client.crt \
         --kubelet-client-key={pki}/apiserver-kubelet-client.key --kubelet-preferred-address-types=InternalIP"
    );
    flags.split_whitespace().map(String::from).collect()
}

/// kubeadm publishes this server and this CA for nodes to join by.
fn admin_kubeconfig(ca: &str) -> String {
    let cluster = json!({"server": format!("https://{API_SERVER}:6443"), "certificate-authority-data": BASE64_STANDARD.encode(ca)});
    let mut config: Value =
        serde_json::from_str(&pve_autoscaler::lab::kube::Kube::kubeconfig("", ADMIN_TOKEN)).unwrap();
    config["clusters"][0]["cluster"] = cluster;
    config.to_string()
}

/// A Node with no kubelet sends no heartbeat, and an emulated one is often late with it. So none is ever given up.
fn controller_manager(lab: &Lab, pki: &str, is_booted: bool) -> Process {
    let for_guests = if is_booted { ",bootstrapsigner" } else { "" };
    let flags = format!(
        "--kubeconfig={} --secure-port=0 --leader-elect=false --controllers=*{for_guests} --node-monitor-grace-period=1h \
         --node-startup-grace-period=1h --root-ca-file={pki}/ca.crt --cluster-signing-cert-file={pki}/ca.crt \
         --cluster-signing-key-file={pki}/ca.key",
        lab.path("admin-kubeconfig")
    );
    Process::spawn(
        &program("kube-controller-manager"),
        flags.split_whitespace(),
        &[],
        lab.dir.path(),
    )
}

/// Applies what `attach` prints, and runs the commands that it names.
async fn attach(lab: &Lab, more: &[&str]) {
    let printed = as_admin(lab, &[&FLAGS[..], more].concat()).await;
    assert_says(&printed, 0, &[]);
    paste(lab, &printed.err).await;
    apply(lab, &printed.out).await;
}

/// Pods of one container that does nothing.
async fn deploy(lab: &Lab, name: &str, replicas: u32, requests: Value, more: Value) {
    let container = json!({"name": "idle", "image": images::IDLE, "resources": {"requests": requests}});
    let pod = json!({"containers": [container], "terminationGracePeriodSeconds": 0});
    let template =
        json!({"metadata": {"labels": {"app": name}}, "spec": pve_autoscaler::lab::manifests::patched(pod, &more)});
    let spec = json!({"replicas": replicas, "selector": {"matchLabels": {"app": name}}, "template": template});
    apply(
        lab,
        &json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec}).to_string(),
    )
    .await;
}

async fn pods_of(lab: &Lab, name: &str) -> Vec<Value> {
    let mut pods = lab.kube.list("pods").await;
    pods.retain(|pod| pod["metadata"]["labels"]["app"] == name && !pod.is_deleting());
    pods
}

/// Waits until exactly this many run, and returns them.
async fn expect_running(lab: &Lab, name: &str, count: usize) -> Vec<Value> {
    eventually(&format!("{count} pods of {name} run"), async || {
        let pods = pods_of(lab, name).await;
        (pods.len() == count && pods.iter().all(|pod| pod["status"]["phase"] == "Running")).then_some(pods)
    })
    .await
}

/// Lets none of them be evicted.
async fn protect(lab: &Lab, name: &str) {
    kubectl(
        lab,
        &[
            "create",
            "poddisruptionbudget",
            name,
            &format!("--selector=app={name}"),
            "--max-unavailable=0",
        ],
    )
    .await;
}

async fn expect_a_budget_to_hold_a_drain(lab: &Lab) {
    until("a budget holds a drain", async || {
        let machines = lab.kube.list("machines").await;
        machines
            .iter()
            .any(|machine| machine["status"].to_string().contains("disruption budget"))
    })
    .await;
}

/// No Machine, no VM of one, and no Node but the cluster's own.
async fn expect_no_worker(lab: &Lab) {
    until("no worker is left", async || {
        let has_a_vm = lab.pve().guests.keys().any(|vmid| *vmid >= 1_000_000);
        !has_a_vm && lab.kube.list("machines").await.is_empty() && lab.kube.list("nodes").await.len() == 1
    })
    .await;
}

/// Until then, Kubernetes itself is still changing the Node.
async fn expect_untainted(lab: &Lab, name: &str) {
    until(&format!("Node {name} is ready"), async || {
        let node = lab.kube.get("nodes", name).await;
        node.is_some_and(|node| !node["spec"].to_string().contains("not-ready"))
    })
    .await;
}
