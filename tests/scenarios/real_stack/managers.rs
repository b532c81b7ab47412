//! Starts the real controllers, on an API server of their own.

use std::{
    fs,
    path::{Path, PathBuf},
};

use pve_autoscaler::lab::{
    PveAccess,
    certs::Authority,
    kube::Real,
    manifests::{CLUSTER, CLUSTER_LABEL},
    process::{Process, free_port, supplied},
};
use tokio::sync::{Mutex, MutexGuard};

use super::{
    stand_ins::{BOOTSTRAP_SECRET, StandIns},
    webhooks,
};
use crate::support::*;

/// CAPMOX has no flag for its webhook port, so only one test can run it at a time.
pub const CAPMOX_PORT: u16 = 9443;
pub static CAPMOX_PORT_IN_USE: Mutex<()> = Mutex::const_new(());

/// CAPMOX has no flag for its certificate either, and looks here under `TMPDIR`.
pub const CERTIFICATES: &str = "k8s-webhook-server/serving-certs";

/// Keeps the controllers running.
pub struct Managers {
    _stand_ins: StandIns,
    _processes: [Process; 3],
    /// Fields drop in order, so the next test starts only once CAPMOX has ended.
    _port: MutexGuard<'static, ()>,
}

impl Managers {
    /// Returns a lab with no cluster yet, once the webhooks judge every write.
    pub async fn start() -> (Lab, Self) {
        Self::start_on(None, None).await
    }

    /// The same on an outside PVE, with one token for the provider and one for CAPMOX.
    pub async fn start_on(reader: Option<PveAccess>, writer: Option<&PveAccess>) -> (Lab, Self) {
        let port = CAPMOX_PORT_IN_USE.lock().await;
        let server = Real::start(Flavour::Current).await;
        let ip_pools = ["inclusterippools", "globalinclusterippools"];
        server
            .install(definitions(&[
                source_tree("CAPI_CRDS").join("controlplane/kubeadm/config/crd/bases")
            ]))
            .await;
        server
            .install(ip_pools.map(|plural| Real::definition(Flavour::Current, plural)).into())
            .await;
        let lab = lab_with(|options| {
            options.server = Some(server);
            options.controllers.real_managers = true;
            options.outside_pve = reader;
        })
        .await;
        create_secrets(&lab, CLUSTER).await;

        let authority = Authority::new("webhooks");
        let leaf = authority.issue(&["127.0.0.1"]);
        lab.write(&format!("{CERTIFICATES}/tls.crt"), &leaf.cert);
        lab.write(&format!("{CERTIFICATES}/tls.key"), &leaf.key);
        let capi_port = free_port();
        let processes = [
            capi(&lab, capi_port),
            capmox(&lab, writer.unwrap_or(&lab.pve_access)),
            controller_manager(&lab),
        ];

        for (project, crds, port) in [("capi", "CAPI_CRDS", capi_port), ("capmox", "CAPMOX_CRDS", CAPMOX_PORT)] {
            let manifests = supplied(crds).join("../../webhook/manifests.yaml");
            webhooks::register(&lab, project, &manifests, port, &authority).await;
        }
        webhooks::expect_in_force(&lab).await;

        let managers = Self {
            _stand_ins: StandIns::start(lab.kube.clone()),
            _processes: processes,
            _port: port,
        };
        (lab, managers)
    }
}

/// The variable names a project's `config/crd/bases`, which Cluster API has kept under `core` since 1.14.
pub fn source_tree(variable: &str) -> PathBuf {
    let crds = supplied(variable);
    let root = crds.ancestors().find(|folder| folder.join("go.mod").exists());
    root.unwrap().to_owned()
}

/// Those of Cluster API, its bootstrap provider and CAPMOX, and those in `more` folders.
pub fn definitions(more: &[PathBuf]) -> Vec<Value> {
    let folders = [
        supplied("CAPI_CRDS"),
        supplied("CAPMOX_CRDS"),
        source_tree("CAPI_CRDS").join("bootstrap/kubeadm/config/crd/bases"),
    ];
    let files = folders
        .iter()
        .chain(more)
        .flat_map(|folder| fs::read_dir(folder).unwrap());
    files.map(|file| definition(&file.unwrap().path())).collect()
}

/// The storage version alone, since no conversion webhook runs, with the contract label that kustomize would add.
fn definition(file: &Path) -> Value {
    let mut definition: Value = serde_saphyr::from_str(&fs::read_to_string(file).unwrap()).unwrap();
    let versions = definition["spec"]["versions"].as_array_mut().unwrap();
    versions.retain(|version| version["storage"] == true);
    definition["metadata"]["labels"] = json!({"cluster.x-k8s.io/v1beta2": definition["spec"]["versions"][0]["name"]});
    definition
}

/// One API server plays both clusters, so the workload cluster's kubeconfig points back at it.
pub async fn create_secrets(lab: &Lab, cluster: &str) {
    let kubeconfig = fs::read_to_string(lab.path("admin-kubeconfig")).unwrap();
    for (name, value) in [("lab1-kubeconfig", &*kubeconfig), (BOOTSTRAP_SECRET, "#cloud-config\n")] {
        let metadata = json!({"name": name_in(cluster, name), "labels": {CLUSTER_LABEL: cluster}});
        let secret =
            json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"value": value}});
        lab.kube.create(secret).await;
    }
}

fn spawn(lab: &Lab, program: &Path, flags: &[&str], env: &[(&str, &str)]) -> Process {
    let kubeconfig = format!("--kubeconfig={}", lab.path("admin-kubeconfig"));
    Process::spawn(program, [&[&*kubeconfig], flags].concat(), env, lab.dir.path())
}

fn capi(lab: &Lab, webhook_port: u16) -> Process {
    let flags = [
        "--diagnostics-address=0",
        "--health-addr=0",
        "--feature-gates=ClusterTopology=true",
        "--skip-crd-migration-phases=StorageVersionMigration",
        "--skip-crd-migration-phases=CleanupManagedFields",
        &format!("--webhook-port={webhook_port}"),
        &format!("--webhook-cert-dir={}", lab.path(CERTIFICATES)),
    ];
    spawn(lab, &supplied("CAPI_BIN"), &flags, &[])
}

fn capmox(lab: &Lab, pve: &PveAccess) -> Process {
    let flags = [
        "--diagnostics-address=0",
        "--health-probe-bind-address=0",
        "--proxmox-insecure=false",
        &format!("--proxmox-root-cert-file={}", lab.path("pve-ca.pem")),
        "--feature-gates=ClusterTopology=true",
    ];
    let env = [
        ("PROXMOX_URL", &*pve.url),
        ("PROXMOX_TOKEN", &pve.token),
        ("PROXMOX_SECRET", &pve.secret),
        ("TMPDIR", &lab.path("")),
    ];
    spawn(lab, &supplied("CAPMOX_BIN"), &flags, &env)
}

/// Collects garbage, keeps the status of PodDisruptionBudgets, and replaces evicted pods.
fn controller_manager(lab: &Lab) -> Process {
    let flags = [
        "--secure-port=0",
        "--leader-elect=false",
        "--controllers=garbage-collector-controller,disruption-controller,replicaset-controller",
    ];
    spawn(lab, &program("kube-controller-manager"), &flags, &[])
}
