//! Real `etcd` and `kube-apiserver` on loopback.

use std::{
    env, fs,
    path::{Path, PathBuf},
    sync::Mutex,
};

use serde_json::{Value, json};

use super::{ADMIN_TOKEN, Flavour, KINDS, Kube, is_namespaced};
use crate::lab::{
    process::{Process, free_port, program},
    until,
};

/// Starting a server takes seconds, so tests that leave no trace beyond the lab's objects pass theirs on.
static IDLE: Mutex<Vec<Real>> = Mutex::new(Vec::new());
const MOST_IDLE: usize = 4;
/// What a test can leave behind besides the lab's custom resources.
const BUILT_IN: [&str; 7] = [
    "nodes",
    "events",
    "configmaps",
    "leases",
    "pods",
    "persistentvolumes",
    "persistentvolumeclaims",
];

pub struct Real {
    pub url: String,
    flavour: Flavour,
    dir: PathBuf,
    args: Vec<String>,
    api_server: Option<Process>,
    _etcd: Process,
}

impl Real {
    /// With no CRDs yet.
    pub async fn start(flavour: Flavour) -> Self {
        // No controller is there to make ServiceAccounts, or to take a new Node's taint off.
        let flags = ["--disable-admission-plugins=ServiceAccount,TaintNodesByCondition".to_owned()];
        Self::start_with(flavour, free_port(), &flags).await
    }

    /// `flags` come last, and so win.
    pub async fn start_with(flavour: Flavour, port: u16, flags: &[String]) -> Self {
        let dir = tempfile::Builder::new().prefix("lab-kube-").tempdir().unwrap().keep();
        let path = dir.to_str().unwrap();
        let [client, peer] = [(); 2].map(|()| format!("http://127.0.0.1:{}", free_port()));
        let etcd_args = [
            format!("--data-dir={path}/etcd"),
            format!("--listen-client-urls={client}"),
            format!("--advertise-client-urls={client}"),
            format!("--listen-peer-urls={peer}"),
            format!("--initial-advertise-peer-urls={peer}"),
            format!("--initial-cluster=default={peer}"),
            "--unsafe-no-fsync".to_owned(),
        ];
        let etcd = Process::spawn(&program("etcd"), etcd_args, &[("LAB_REMOVE", path)], &dir);

        let signer = crate::lab::certs::Authority::new("lab").issue(&["127.0.0.1"]);
        fs::write(dir.join("tls.key"), signer.key).unwrap();
        fs::write(dir.join("tls.crt"), signer.cert).unwrap();
        fs::write(
            dir.join("tokens.csv"),
            format!("{ADMIN_TOKEN},admin,admin,system:masters\n"),
        )
        .unwrap();
        let args = format!(
            "--etcd-servers={client} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={port} \
             --endpoint-reconciler-type=none --service-cluster-ip-range=10.96.0.0/24 --authorization-mode=RBAC \
             --token-auth-file={path}/tokens.csv --tls-cert-file={path}/tls.crt --tls-private-key-file={path}/tls.key \
             --service-account-issuer=lab --service-account-key-file={path}/tls.crt \
             --service-account-signing-key-file={path}/tls.key --enable-priority-and-fairness=false"
        );
        let args = args.split(' ').map(String::from).chain(flags.iter().cloned()).collect();
        let mut server = Self {
            url: format!("https://127.0.0.1:{port}"),
            flavour,
            dir,
            args,
            api_server: None,
            _etcd: etcd,
        };
        server.restart().await;
        server
    }

    pub async fn restart(&mut self) {
        self.api_server = None;
        self.api_server = Some(Process::spawn(&program("kube-apiserver"), &self.args, &[], &self.dir));
        let kube = Kube::new(&self.url, self.flavour);
        until("kube-apiserver is ready", async || {
            kube.send("GET", "/readyz", &Value::Null).await.0 == 200
        })
        .await;
    }

    pub async fn with_lab_crds(flavour: Flavour) -> Self {
        let server = Self::start(flavour).await;
        server
            .install(
                KINDS
                    .iter()
                    .map(|(plural, ..)| Self::definition(flavour, plural))
                    .collect(),
            )
            .await;
        server
    }

    /// With the lab's CRDs, and none of its objects.
    pub async fn take(flavour: Flavour) -> Self {
        let idle = {
            let mut idle = IDLE.lock().unwrap();
            idle.iter()
                .position(|server| server.flavour == flavour)
                .map(|index| idle.remove(index))
        };
        let Some(server) = idle else {
            return Self::with_lab_crds(flavour).await;
        };
        let kube = Kube::new(&server.url, flavour);
        for plural in KINDS.iter().map(|(plural, ..)| *plural).chain(BUILT_IN) {
            kube.purge(plural).await;
        }
        server
    }

    pub fn pass_on(self) {
        let mut idle = IDLE.lock().unwrap();
        idle.push(self);
        if idle.len() > MOST_IDLE {
            idle.remove(0);
        }
    }

    pub async fn install(&self, definitions: Vec<Value>) {
        let kube = Kube::new(&self.url, self.flavour);
        for definition in &definitions {
            let (code, reply) = kube
                .send(
                    "POST",
                    "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
                    definition,
                )
                .await;
            assert_eq!(code, 201, "{}", reply["message"]);
        }
        for spec in definitions.iter().map(|definition| &definition["spec"]) {
            let version = spec["versions"]
                .as_array()
                .unwrap()
                .iter()
                .find(|version| version["storage"] == true)
                .unwrap();
            let root = format!(
                "/apis/{}/{}",
                spec["group"].as_str().unwrap(),
                version["name"].as_str().unwrap()
            );
            until("the CRD is served", async || {
                let (_, listing) = kube.send("GET", &root, &Value::Null).await;
                listing["resources"]
                    .as_array()
                    .is_some_and(|all| all.iter().any(|served| served["name"] == spec["names"]["plural"]))
            })
            .await;
        }
    }

    /// Upstream's schema if `LAB_CRDS` names a folder of them, and otherwise one that takes anything.
    pub fn definition(flavour: Flavour, plural: &str) -> Value {
        let (_, kind, _) = KINDS.iter().find(|(known, ..)| *known == plural).unwrap();
        let api_version = flavour.api_version(plural);
        let (group, version) = api_version.split_once('/').unwrap();
        // The folder lacks the schemas of these.
        let is_another_bootstrap = group.starts_with("bootstrap.") && plural != "kubeadmconfigtemplates";
        let is_a_rule = matches!(plural, "machinehealthchecks" | "machinedrainrules");
        let is_a_control_plane = group.starts_with("controlplane.");
        if !is_another_bootstrap
            && !is_a_rule
            && !is_a_control_plane
            && let Some(dir) = env::var_os("LAB_CRDS")
        {
            let project = match plural {
                _ if plural.ends_with("ippools") => "ipam",
                _ if !plural.starts_with("proxmox") => "capi",
                _ if flavour == Flavour::Cappx => "cappx",
                _ => "capmox",
            };
            let file = Path::new(&dir).join(format!("{project}-{version}/{plural}.json"));
            return serde_json::from_slice(
                &fs::read(&file).unwrap_or_else(|error| panic!("{}: {error}", file.display())),
            )
            .unwrap();
        }
        let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let mut subresources = json!({"status": {}});
        if matches!(plural, "machinedeployments" | "machinesets") {
            subresources["scale"] =
                json!({"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"});
        }
        json!({
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": format!("{plural}.{group}")},
            "spec": {
                "group": group,
                "names": {"plural": plural, "kind": kind},
                "scope": if is_namespaced(plural) { "Namespaced" } else { "Cluster" },
                "versions": [{"name": version, "served": true, "storage": true, "schema": schema, "subresources": subresources}],
            },
        })
    }
}
