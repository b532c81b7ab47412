//! A Helm release on a real API server, with its containers run as processes.
//!
//! They get the rendered arguments, environment and files. Only paths and addresses are moved, and a kubeconfig with the
//! ServiceAccount's token stands in for the pod's own mount.

use std::process::Command;

use pve_autoscaler::lab::{
    autoscaler::Autoscaler,
    caller::free_socket,
    certs::Authority,
    kube::{Kube, Real},
};

use crate::support::*;

pub const CHART: &str = "deploy/helm/pve-autoscaler";
const MOUNTS: &str = "/etc/pve-autoscaler";

pub async fn lab_on_its_own_server(change: impl FnOnce(&mut Options)) -> Lab {
    let server = Real::with_lab_crds(Flavour::Current).await;
    lab_with(|options| {
        options.server = Some(server);
        change(options);
    })
    .await
}

pub async fn helm(lab: &Lab, args: &[&str]) -> String {
    tool(
        "helm",
        &[
            args,
            &["--kubeconfig", &lab.path("admin-kubeconfig"), "--namespace=default"],
        ]
        .concat(),
    )
    .await
}

pub struct Release<'a> {
    lab: &'a Lab,
    pub pods: Vec<Value>,
}

/// What each Secret that the chart mounts holds.
fn secret(lab: &Lab, name: &str, authority: &Authority) -> Value {
    let read = |file| std::fs::read_to_string(lab.path(file)).unwrap();
    if name.ends_with("kubeconfig") {
        json!({"value": read("admin-kubeconfig")})
    } else if name.ends_with("tls") {
        let leaf = authority.issue(&["127.0.0.1"]);
        json!({"tls.crt": leaf.cert, "tls.key": leaf.key, "ca.crt": authority.pem})
    } else {
        let pve = &lab.pve_access;
        json!({"url": pve.url, "token": pve.token, "secret": pve.secret, "root_ca": pve.ca_pem})
    }
}

impl<'a> Release<'a> {
    /// `values` names a file in the chart's `ci` folder.
    pub async fn install(lab: &'a Lab, values: &str) -> Self {
        helm(
            lab,
            &[
                "install",
                "lab",
                CHART,
                "--values",
                &format!("{CHART}/ci/{values}-values.yaml"),
            ],
        )
        .await;
        Self::installed(lab).await
    }

    pub async fn installed(lab: &'a Lab) -> Self {
        let (_, deployments) = lab
            .kube
            .send("GET", "/apis/apps/v1/namespaces/default/deployments", &Value::Null)
            .await;
        let release = Self {
            lab,
            pods: deployments["items"]
                .list()
                .iter()
                .map(|deployment| deployment["spec"]["template"].clone())
                .collect(),
        };
        let authority = Authority::new("release");
        for name in ["provider", "cluster-autoscaler"] {
            let (pod, container) = release.container(name);
            for mount in container["volumeMounts"].list() {
                let volume = pod["spec"]["volumes"]
                    .list()
                    .iter()
                    .find(|volume| volume["name"] == mount["name"])
                    .unwrap();
                let (source, data) = match volume.get("configMap") {
                    Some(map) => (
                        map,
                        lab.kube.get("configmaps", map["name"].text()).await.unwrap()["data"].take(),
                    ),
                    None => (
                        &volume["secret"],
                        secret(lab, volume["secret"]["secretName"].text(), &authority),
                    ),
                };
                for (key, contents) in data.as_object().unwrap() {
                    let item = source["items"]
                        .list_or_empty()
                        .iter()
                        .find(|item| item["key"] == **key)
                        .map(|item| item["path"].text());
                    if let Some(file) = item.or(source["items"].is_null().then_some(key)) {
                        lab.write(
                            &format!("{}/{file}", mount["mountPath"].text().replace(MOUNTS, name)),
                            &contents.text().replace(MOUNTS, &lab.path(name)),
                        );
                    }
                }
            }
        }
        release
    }

    fn container(&self, name: &str) -> (&Value, &Value) {
        let containers = self.pods.iter().flat_map(|pod| {
            ["initContainers", "containers"]
                .into_iter()
                .flat_map(move |list| pod["spec"][list].list_or_empty().iter().map(move |c| (pod, c)))
        });
        containers
            .into_iter()
            .find(|(_, container)| container["name"] == name)
            .unwrap()
    }

    fn args(&self, name: &str) -> Vec<String> {
        self.container(name).1["args"]
            .list()
            .iter()
            .map(|arg| arg.text().replace(MOUNTS, &self.lab.path(name)))
            .collect()
    }

    async fn kubeconfig_of(&self, name: &str) -> String {
        let account = self.container(name).0["spec"]["serviceAccountName"].text();
        let request = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": {}});
        let (_, reply) = self
            .lab
            .kube
            .send(
                "POST",
                &format!("/api/v1/namespaces/default/serviceaccounts/{account}/token"),
                &request,
            )
            .await;
        self.lab.write(
            &format!("{name}.kubeconfig"),
            &Kube::kubeconfig(&self.lab.kube.url, reply["status"]["token"].as_str().unwrap()),
        )
    }

    pub async fn provider(&self) -> Command {
        let on_a_free_address = |arg: String| match arg.split_once("-listen=") {
            Some((flag, address)) if address.starts_with("unix-abstract:") => {
                format!("{flag}-listen={}", free_socket())
            }
            Some((flag, _)) => format!("{flag}-listen=127.0.0.1:0"),
            None => arg,
        };
        let mut command = self.exec().await;
        command.args(self.args("provider").into_iter().map(on_a_free_address));
        command
    }

    /// The binary as `kubectl exec` would run it in the provider's container.
    pub async fn exec(&self) -> Command {
        let mut command = Command::new(binary());
        command
            .env_clear()
            .env("KUBECONFIG", self.kubeconfig_of("provider").await);
        command.envs(
            self.container("provider").1["env"]
                .list_or_empty()
                .iter()
                .map(|variable| {
                    (
                        variable["name"].text(),
                        variable["value"].text().replace(MOUNTS, &self.lab.path("provider")),
                    )
                }),
        );
        command.env("RUST_LOG", "info,pve_autoscaler=debug");
        command
    }

    pub async fn autoscaler(&self, provider: &Provider, overrides: &[&str]) -> Autoscaler {
        let file = "cluster-autoscaler/cloud-config/cloud-config.yaml";
        let config = std::fs::read_to_string(self.lab.path(file)).unwrap();
        let moved = config.lines().map(|line| {
            if line.starts_with("address:") {
                format!("address: {}", provider.grpc)
            } else {
                line.to_owned()
            }
        });
        self.lab.write(file, &Vec::from_iter(moved).join("\n"));
        let in_cluster = format!("--kubeconfig={}", self.kubeconfig_of("cluster-autoscaler").await);
        Autoscaler::start(
            self.lab,
            &[vec![in_cluster], self.args("cluster-autoscaler")].concat(),
            overrides,
        )
    }
}
