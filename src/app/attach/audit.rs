//! `doctor`'s checks of an attached cluster: each way in which its objects can be wrong, with no error from Cluster API.
//!
//! The command makes them with its own credentials, since a provider may not read Secrets.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use tokio::time;

use super::{
    CAPI, CAPMOX, RBAC, ROLE, STUB, STUBS,
    lookup::{is_attached, secret_value, text},
};
use crate::{
    app::questions::doctor::{Findings, Level},
    capi::{Api, Trouble},
    model::{
        base::ids::ObjectKey,
        observed::{
            objects::{ATTACHED_CONTROL_PLANE, CLUSTER_LABEL},
            pool::MADE_AS,
        },
    },
    ports::ApiError,
};

const APPLY_AGAIN: &str = "Apply the output of `pve-autoscaler attach` again.";

/// An object that does not exist is null.
#[derive(Clone, Default)]
pub(super) struct Objects {
    pub cluster: Value,
    pub stub: Value,
    pub proxmox_cluster: Value,
    /// Without the host groups, whose templates follow their source's.
    pub deployments: Vec<Value>,
    pub proxmox_machines: Vec<Value>,
    /// `None` without the right to read it.
    pub role: Option<Value>,
    /// By name. The same.
    pub secrets: Option<BTreeMap<String, Value>>,
}

/// A fault, and its fix.
type Fault = (String, &'static str);

/// It finds nothing in a cluster that is not attached.
pub async fn check(findings: &mut Findings, api: &Api, cluster: &ObjectKey) {
    let objects = match Objects::read(api, cluster).await {
        Ok(Some(objects)) => objects,
        Ok(None) => return,
        Err(error) => {
            let (level, fix) = match error {
                ApiError::Forbidden(_) => (Level::Warning, "Run `doctor` with an administrator's kubeconfig."),
                _ => (Level::Error, "Run `doctor` again once the API server answers."),
            };
            findings.about("attached cluster");
            let message = format!("cannot read the objects that an attached cluster would need: {error}");
            return findings.add(level, "attach", message, fix);
        }
    };
    findings.about("attached cluster");
    let faults = objects.faults();
    if faults.is_empty() {
        findings.ok("attach", "Cluster API can make and drain its workers");
    }
    for (message, fix) in faults {
        findings.add(Level::Error, "attach", message, fix);
    }
    if objects.secrets.is_none() {
        let message = "these credentials may not read Secrets, so those of the cluster were not checked";
        findings.add(
            Level::Warning,
            "attach",
            message,
            "Run `doctor` outside the pod, with your own kubeconfig.",
        );
    }
}

impl Objects {
    /// `None` unless the cluster is attached.
    async fn read(api: &Api, key: &ObjectKey) -> Result<Option<Self>, ApiError> {
        let Some(cluster) = read_cluster(api, key).await?.filter(is_attached) else {
            return Ok(None);
        };
        let all = async |api_version, plural| {
            let found = api.find_all(api_version, plural, key.namespace.as_deref()).await?;
            Ok::<_, ApiError>(found.unwrap_or_default())
        };
        let spec = &cluster["spec"];
        let stub = api
            .find(STUB, STUBS, &key.sibling(text(&spec["controlPlaneRef"]["name"])))
            .await?;
        // A provider may list these, and not get one.
        let mut proxmox_clusters = all(CAPMOX, "proxmoxclusters").await?.into_iter();
        let proxmox_cluster =
            proxmox_clusters.find(|found| found["metadata"]["name"] == spec["infrastructureRef"]["name"]);
        let mut deployments = all(CAPI, "machinedeployments").await?;
        deployments.retain(|found| {
            found["spec"]["clusterName"] == *key.name && found["metadata"]["annotations"][MADE_AS].is_null()
        });
        let mut proxmox_machines = all(CAPMOX, "proxmoxmachines").await?;
        proxmox_machines.retain(|found| found["metadata"]["labels"][CLUSTER_LABEL] == *key.name);
        let role = unless_forbidden(api.find(RBAC, "clusterroles", &ObjectKey::cluster_scoped(ROLE)).await)?;

        let mut objects = Self {
            stub: stub.unwrap_or_default(),
            proxmox_cluster: proxmox_cluster.unwrap_or_default(),
            role: role.map(Option::unwrap_or_default),
            secrets: None,
            cluster,
            deployments,
            proxmox_machines,
        };
        let secrets = async {
            let mut secrets = BTreeMap::new();
            for name in objects.secret_names() {
                let secret = api.find("v1", "secrets", &key.sibling(&name)).await?;
                secrets.insert(name, secret.unwrap_or_default());
            }
            Ok(secrets)
        };
        objects.secrets = unless_forbidden(secrets.await)?;
        Ok(Some(objects))
    }

    fn own_secret(&self, suffix: &str) -> String {
        format!("{}-{suffix}", text(&self.cluster["metadata"]["name"]))
    }

    fn machine_specs(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.deployments
            .iter()
            .map(|found| (text(&found["metadata"]["name"]), &found["spec"]["template"]["spec"]))
    }

    fn join_secrets(&self) -> BTreeSet<&str> {
        self.machine_specs()
            .filter_map(|(_, spec)| spec["bootstrap"]["dataSecretName"].as_str())
            .collect()
    }

    fn kubeadm_specs(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.machine_specs()
            .filter(|(_, spec)| spec["bootstrap"]["configRef"]["kind"] == "KubeadmConfigTemplate")
    }

    /// One in another namespace is not of `attach`'s making, and CAPMOX's own complaint will have to do.
    fn capmox_secret(&self) -> Option<&str> {
        let reference = &self.proxmox_cluster["spec"]["credentialsRef"];
        let namespace = &reference["namespace"];
        reference["name"]
            .as_str()
            .filter(|_| namespace.is_null() || *namespace == self.cluster["metadata"]["namespace"])
    }

    fn secret_names(&self) -> Vec<String> {
        let named = self
            .join_secrets()
            .into_iter()
            .chain(self.capmox_secret())
            .map(String::from);
        named
            .chain(["kubeconfig", "ca"].map(|suffix| self.own_secret(suffix)))
            .collect()
    }

    pub(super) fn faults(&self) -> Vec<Fault> {
        let mut faults = Vec::from_iter(self.of_stub().into_iter().chain(self.of_reach()));
        if !self.cluster["metadata"]["deletionTimestamp"].is_null() {
            faults.push((
                "the Cluster is being deleted, so its workers are destroyed without a drain".to_owned(),
                "Drain the workers that are left with kubectl, now. Attach the cluster again once the Cluster is gone.",
            ));
        }
        if self.proxmox_cluster.is_null() {
            faults.push(("the ProxmoxCluster is missing".to_owned(), APPLY_AGAIN));
        } else if !self.proxmox_cluster["metadata"]["annotations"]["cluster.x-k8s.io/managed-by"].is_null() {
            faults.push((
                "the ProxmoxCluster has the annotation cluster.x-k8s.io/managed-by, so Machines stay Pending"
                    .to_owned(),
                "Remove that annotation.",
            ));
        }
        for (name, _) in self.kubeadm_specs().filter(|(_, spec)| spec["version"].is_null()) {
            faults.push((
                format!("{name} has no version, without which kubeadm's provider writes no user-data"),
                APPLY_AGAIN,
            ));
        }
        match &self.secrets {
            Some(secrets) => faults.extend(self.of_secrets(secrets)),
            None => faults.extend(self.of_waiting_machines()),
        }
        faults
    }

    fn of_stub(&self) -> Option<Fault> {
        let status = &self.stub["status"];
        let what = if self.cluster["spec"]["controlPlaneRef"]["apiGroup"].as_str() != STUB.split('/').next() {
            "is in an API group that Cluster API has no right to, so no Machine is made"
        } else if self.stub.is_null() {
            "is missing, so no Machine is made, and a removal would not drain its Node"
        } else if status["externalManagedControlPlane"] != true {
            "lacks status.externalManagedControlPlane, so a removal would not drain its Node"
        } else if status["initialization"]["controlPlaneInitialized"] != true {
            "lacks status.initialization.controlPlaneInitialized, so no Machine is made"
        } else if self.stub["spec"]["version"] != status["version"] {
            return Some((
                format!("the {ATTACHED_CONTROL_PLANE} names a version, so Cluster API waits for an upgrade to it"),
                "Take its spec.version and status.version out.",
            ));
        } else {
            return None;
        };
        Some((format!("the {ATTACHED_CONTROL_PLANE} {what}"), APPLY_AGAIN))
    }

    fn of_reach(&self) -> Option<Fault> {
        let may_get_the_root = |role: &Value| {
            let mut rules = role["rules"].as_array().into_iter().flatten();
            rules.any(|rule| {
                rule["nonResourceURLs"]
                    .as_array()
                    .is_some_and(|urls| urls.contains(&"/".into()))
            })
        };
        let mut conditions = self.cluster["status"]["conditions"].as_array().into_iter().flatten();
        let is_cut_off = conditions.any(|found| found["type"] == "RemoteConnectionProbe" && found["status"] == "False");
        if self.role.as_ref().is_some_and(|role| !may_get_the_root(role)) {
            Some((
                format!("no ClusterRole {ROLE} lets Cluster API get /, so it takes the cluster for unreachable"),
                APPLY_AGAIN,
            ))
        } else {
            is_cut_off.then(|| {
                (
                    "Cluster API cannot reach the cluster, so it matches and drains no Node".to_owned(),
                    "If it was attached a moment ago, wait. Otherwise apply the output of `pve-autoscaler attach` again, \
                     which has its kubeconfig and its rights.",
                )
            })
        }
    }

    fn of_secrets(&self, secrets: &BTreeMap<String, Value>) -> Vec<Fault> {
        const STORE_IT: &str = "Run the command that `pve-autoscaler attach` prints for it.";
        let secret = |name: &str| secrets.get(name).unwrap_or(&Value::Null);
        let lacks = |name: &str, key| secret_value(secret(name), key).is_none_or(|value| value.is_empty());
        let is_unlabelled =
            |name: &str| secret(name)["metadata"]["labels"][CLUSTER_LABEL] != self.cluster["metadata"]["name"];
        let mut faults = Vec::new();

        let kubeconfig = self.own_secret("kubeconfig");
        if lacks(&kubeconfig, "value") || is_unlabelled(&kubeconfig) {
            faults.push((
                format!(
                    "Secret {kubeconfig} is missing or lacks the label {CLUSTER_LABEL}, so Cluster API does not find it"
                ),
                APPLY_AGAIN,
            ));
        }
        let ca = self.own_secret("ca");
        if self.kubeadm_specs().next().is_some() && (lacks(&ca, "tls.crt") || lacks(&ca, "tls.key")) {
            faults.push((
                format!("Secret {ca} lacks tls.crt or tls.key, so kubeadm's provider writes no user-data"),
                APPLY_AGAIN,
            ));
        }
        if let Some(name) = self
            .capmox_secret()
            .filter(|name| ["url", "token", "secret"].iter().any(|key| lacks(name, key)))
        {
            faults.push((
                format!("Secret {name} is missing or lacks url, token or secret, so CAPMOX cannot reach PVE"),
                STORE_IT,
            ));
        }
        for name in self.join_secrets() {
            let format = secret_value(secret(name), "format");
            if lacks(name, "value") {
                faults.push((
                    format!("the join Secret {name} is missing or has no value, so no worker starts"),
                    STORE_IT,
                ));
            } else if format.is_some_and(|format| !["cloud-config", "ignition"].contains(&format.as_str())) {
                faults.push((
                    format!(
                        "the join Secret {name} has a format that CAPMOX does not know, so VMs start with no user-data"
                    ),
                    "Take its key `format` out.",
                ));
            }
        }
        faults
    }

    /// Without the Secrets in sight, a missing one shows once CAPMOX has wanted it.
    fn of_waiting_machines(&self) -> Option<Fault> {
        let lacks_its_data = |machine: &&Value| {
            let mut conditions = machine["status"]["conditions"].as_array().into_iter().flatten();
            conditions.any(|condition| text(&condition["message"]).contains("bootstrap data"))
        };
        let name = text(&self.proxmox_machines.iter().find(lacks_its_data)?["metadata"]["name"]);
        Some((
            format!("CAPMOX cannot read the join Secret of Machine {name}"),
            "Run the command that `pve-autoscaler attach` prints for it, and delete that Machine.",
        ))
    }
}

/// Whoever may not read the Cluster has been given its provider's findings, and can have no more. That skips the checks
/// without a word, so the refusal must last.
async fn read_cluster(api: &Api, key: &ObjectKey) -> Result<Option<Value>, ApiError> {
    let mut trouble = Trouble::default();
    loop {
        let refusal = match api.find(CAPI, "clusters", key).await {
            Err(refusal @ ApiError::Forbidden(_)) => refusal,
            reply => return reply,
        };
        if trouble.failed(&refusal, false).may_not_look() {
            return Ok(None);
        }
        time::sleep(trouble.pause(false)).await;
    }
}

fn unless_forbidden<T>(result: Result<T, ApiError>) -> Result<Option<T>, ApiError> {
    match result {
        Err(ApiError::Forbidden(_)) => Ok(None),
        other => other.map(Some),
    }
}
