//! Whether the cluster can be attached at all.

use anyhow::{bail, ensure};
use serde_json::Value;

use super::{
    CAPI, CAPMOX, KUBEADM, STUB, STUBS,
    lookup::{Lookup, is_attached, secret_value, text},
};
use crate::model::{
    base::{ids::ObjectKey, shell::quoted},
    observed::objects::CLUSTER_LABEL,
};

/// clusterctl gives CAPMOX whatever these variables hold, and ours are those of the token that only reads.
const INIT: &str = "PROXMOX_URL= PROXMOX_TOKEN= PROXMOX_SECRET= clusterctl init --infrastructure proxmox --ipam in-cluster --control-plane -";

pub struct Controller {
    /// The value of its Deployment's label `cluster.x-k8s.io/provider`.
    name: &'static str,
    /// With `plural`, a kind that it serves.
    api_version: &'static str,
    plural: &'static str,
    /// The first that serves that kind at that version.
    release: &'static str,
}

pub const CORE: Controller = Controller {
    name: "cluster-api",
    api_version: CAPI,
    plural: "clusters",
    release: "1.11",
};

const PROXMOX_PROVIDER: Controller = Controller {
    name: "infrastructure-proxmox",
    api_version: CAPMOX,
    plural: "proxmoxclusters",
    release: "0.8",
};

const IPAM_PROVIDER: Controller = Controller {
    name: "ipam-in-cluster",
    api_version: "ipam.cluster.x-k8s.io/v1alpha2",
    plural: "inclusterippools",
    release: "1.0",
};

/// Only workers that join by kubeadm need it.
pub const KUBEADM_PROVIDER: Controller = Controller {
    name: "bootstrap-kubeadm",
    api_version: KUBEADM,
    plural: "kubeadmconfigtemplates",
    release: "1.11",
};

/// A controller's ServiceAccount, or what to do about the controller.
pub type Account = Result<ObjectKey, String>;

impl Controller {
    pub async fn find(&self, lookup: &Lookup<'_>, deployments: &[Value]) -> anyhow::Result<Account> {
        let is_served = lookup.is_served(self.api_version, self.plural).await?;
        Ok(self.account(deployments, is_served))
    }

    pub fn account(&self, deployments: &[Value], is_served: bool) -> Account {
        let Self { name, release, .. } = *self;
        let found = deployments
            .iter()
            .find(|found| found["metadata"]["labels"]["cluster.x-k8s.io/provider"] == name);
        let found = found.ok_or_else(|| format!("the controller {name} is not installed; run `{INIT}`"))?;
        if !is_served {
            return Err(format!(
                "the controller {name} is older than {release}; run `clusterctl upgrade plan`"
            ));
        }
        let account = found["spec"]["template"]["spec"]["serviceAccountName"].as_str();
        Ok(ObjectKey::namespaced(
            text(&found["metadata"]["namespace"]),
            account.unwrap_or("default"),
        ))
    }
}

/// The checks come in the order in which their faults are to be mended.
pub async fn check(lookup: &Lookup<'_>, nodes: &[Value], deployments: &[Value]) -> anyhow::Result<()> {
    let cluster = lookup.cluster;
    expect_unmanaged(cluster, &lookup.one(CAPI, "clusters", cluster).await?, nodes)?;

    let required =
        async |controller: Controller| controller.find(lookup, deployments).await?.map_err(anyhow::Error::msg);
    required(CORE).await?;
    required(IPAM_PROVIDER).await?;
    let capmox = required(PROXMOX_PROVIDER).await?;
    expect_no_credentials(
        &capmox,
        &lookup.secret(&capmox.sibling("capmox-manager-credentials")).await?,
    )?;

    let namespace = lookup.namespace();
    let has_stub_kind = lookup.is_served(STUB, STUBS).await?;
    let has_namespace = !lookup
        .one("v1", "namespaces", &ObjectKey::cluster_scoped(namespace))
        .await?
        .is_null();
    ensure!(
        has_stub_kind && has_namespace,
        "the chart must come first, as it brings the CRD {STUBS}; install it in namespace {namespace} with \
         --set mode=selfManaged --set clusterName={}",
        cluster.name
    );
    Ok(())
}

/// A second Cluster for the same Nodes would have two sets of controllers drain and delete them.
pub fn expect_unmanaged(key: &ObjectKey, cluster: &Value, nodes: &[Value]) -> anyhow::Result<()> {
    const WAY_ON: &str = "so it needs no attaching; make a pool of one of its MachineDeployments instead";
    let is_attached = is_attached(cluster);
    ensure!(
        cluster.is_null() || is_attached,
        "Cluster API already manages the Cluster {key}, {WAY_ON}"
    );
    for node in nodes {
        let annotations = &node["metadata"]["annotations"];
        let Some(name) = annotations[CLUSTER_LABEL].as_str() else {
            continue;
        };
        let owner = ObjectKey::namespaced(text(&annotations["cluster.x-k8s.io/cluster-namespace"]), name);
        if owner != *key || !is_attached {
            bail!(
                "Cluster API already manages this cluster as {owner}, by Node {}, {WAY_ON}",
                text(&node["metadata"]["name"])
            );
        }
    }
    Ok(())
}

/// With a token of its own, CAPMOX never looks at a ProxmoxCluster's.
pub fn expect_no_credentials(beside: &ObjectKey, secret: &Value) -> anyhow::Result<()> {
    let is_set = |key: &&str| secret_value(secret, key).is_some_and(|value| !value.is_empty());
    let namespace = quoted(beside.namespace.as_deref().unwrap_or_default());
    ensure!(
        !["url", "token", "secret"].iter().all(is_set),
        "CAPMOX was installed with a token, and would use that in place of the confined one; unless it serves other \
         clusters, run `kubectl -n {namespace} patch secret capmox-manager-credentials -p '{{\"stringData\":{{\"token\":\"\"}}}}'` \
         and `kubectl -n {namespace} rollout restart deployment`"
    );
    Ok(())
}
