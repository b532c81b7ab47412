//! What the cluster says of itself, and whether it can be attached at all.

use std::{net::Ipv4Addr, ops::RangeInclusive};

use anyhow::{Context, bail, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use secrecy::SecretString;
use serde_json::Value;

use super::{ApiEndpoint, CAPI, CAPMOX, KUBEADM, Request, STUB, STUBS};
use crate::{
    capi::{Api, parse::yaml_documents},
    model::{
        base::{ids::ObjectKey, shell::quoted},
        observed::objects::{ATTACHED_CONTROL_PLANE, CLUSTER_LABEL},
        resolve::links::uuid_in,
    },
};

/// clusterctl gives CAPMOX whatever these variables hold, and ours are those of the token that only reads.
const INIT: &str = "PROXMOX_URL= PROXMOX_TOKEN= PROXMOX_SECRET= clusterctl init --infrastructure proxmox --ipam in-cluster --control-plane -";

const KUBEADM_PROVIDER: &str = "bootstrap-kubeadm";

/// Each controller's label, a kind that it serves, and the first release that serves it so.
const CONTROLLERS: [(&str, &str, &str, &str); 4] = [
    ("cluster-api", CAPI, "clusters", "1.11"),
    ("infrastructure-proxmox", CAPMOX, "proxmoxclusters", "0.8"),
    (
        "ipam-in-cluster",
        "ipam.cluster.x-k8s.io/v1alpha2",
        "inclusterippools",
        "1.0",
    ),
    (KUBEADM_PROVIDER, KUBEADM, "kubeadmconfigtemplates", "1.11"),
];

#[derive(Clone, Copy, Debug, Default, PartialEq, strum::Display)]
pub enum Distribution {
    #[strum(serialize = "kubeadm")]
    Kubeadm,
    #[strum(serialize = "k3s")]
    K3s,
    #[strum(serialize = "RKE2")]
    Rke2,
    Talos,
    #[default]
    #[strum(serialize = "Kubernetes")]
    Other,
}

#[derive(Default)]
pub struct Site {
    pub(super) distribution: Distribution,
    /// The oldest of the control plane's kubelets, since no worker may be newer than an API server.
    pub(super) version: String,
    /// The UID of `kube-system`, which is the cluster's for life.
    pub(super) identity: String,
    /// Each with who has it.
    pub(super) addresses: Vec<(Ipv4Addr, String)>,
    /// The likeliest first.
    pub(super) endpoints: Vec<ApiEndpoint>,
    /// One that the Nodes have, in a form that Cluster API cannot match.
    pub(super) foreign_provider_id: Option<String>,
    /// What `kubeadm join` starts from.
    pub(super) kubelet_config: Option<String>,
    pub(super) ca_certificate: Option<String>,
    /// The ServiceAccount of the kubeadm bootstrap provider, or why it cannot be used.
    pub(super) kubeadm_provider: Option<Result<ObjectKey, String>>,
    /// From an earlier run, so that running again changes nothing.
    pub(super) vmid_range: Option<RangeInclusive<u32>>,
    pub(super) join_secret: Option<String>,
    /// What the join Secret holds, if it exists.
    pub(super) user_data: Option<SecretString>,
    pub(super) has_capmox_secret: bool,
}

impl Site {
    /// `server` is the kubeconfig's.
    pub async fn survey(api: &Api, request: &Request, server: Option<&str>) -> anyhow::Result<Self> {
        let cluster = &request.cluster;
        let namespace = cluster.namespace.as_deref().unwrap_or_default();
        let all = async |api_version, plural, namespace| {
            let found = api.find_all(api_version, plural, namespace).await;
            anyhow::Ok(
                found
                    .with_context(|| format!("cannot list the {plural}"))?
                    .unwrap_or_default(),
            )
        };
        let one = async |api_version, plural: &str, key: &ObjectKey| {
            let found = api.find(api_version, plural, key).await;
            anyhow::Ok(
                found
                    .with_context(|| format!("cannot read {plural} {key}"))?
                    .unwrap_or_default(),
            )
        };

        let mut nodes = all("v1", "nodes", None).await?;
        expect_unmanaged(cluster, &one(CAPI, "clusters", cluster).await?, &nodes)?;
        let deployments = all("apps/v1", "deployments", None).await?;
        let mut controllers = Vec::new();
        for (provider, api_version, plural, release) in CONTROLLERS {
            let is_served = api.find_all(api_version, plural, Some(namespace)).await?.is_some();
            controllers.push(controller(&deployments, provider, is_served, release));
        }
        let kubeadm_provider = controllers.pop();
        let accounts = controllers
            .into_iter()
            .collect::<Result<Vec<_>, _>>()
            .map_err(anyhow::Error::msg)?;
        for account in accounts {
            expect_no_credentials(
                &account,
                &one("v1", "secrets", &account.sibling("capmox-manager-credentials")).await?,
            )?;
        }
        let has_stub_kind = api.find_all(STUB, STUBS, Some(namespace)).await?.is_some();
        let has_namespace = !one("v1", "namespaces", &ObjectKey::cluster_scoped(namespace))
            .await?
            .is_null();
        ensure!(
            has_stub_kind && has_namespace,
            "the chart must come first, as it brings the CRD {STUBS}; install it in namespace {namespace} with \
             --set mode=selfManaged --set clusterName={}",
            cluster.name
        );

        let machines = all(CAPI, "machines", Some(namespace)).await?;
        nodes.retain(|node| !is_a_worker(node, &machines));
        let config_map = async |namespace, name| one("v1", "configmaps", &ObjectKey::namespaced(namespace, name)).await;
        let is_kubeadms = !config_map("kube-system", "kubeadm-config").await?.is_null();
        let mut site = Self::of_nodes(&nodes, is_kubeadms)?;
        site.addresses
            .extend(all("v1", "services", None).await?.iter().flat_map(service_addresses));

        let earlier = one(CAPMOX, "proxmoxclusters", cluster).await?;
        let earlier = &earlier["spec"]["controlPlaneEndpoint"];
        let earlier = earlier["host"]
            .as_str()
            .map(|host| format!("{host}:{}", earlier["port"]));
        let published = published_server(&config_map("kube-public", "cluster-info").await?);
        let told = [earlier.as_deref(), published.as_deref(), server];
        site.endpoints
            .splice(0..0, told.into_iter().flatten().filter_map(|text| text.parse().ok()));

        let templates = all(CAPMOX, "proxmoxmachinetemplates", Some(namespace)).await?;
        let source = one(CAPI, "machinedeployments", &cluster.sibling(&request.pool)).await?;
        ensure!(
            source.is_null() || source["spec"]["clusterName"] == *cluster.name,
            "another cluster has a MachineDeployment {}; choose another --pool",
            request.pool
        );
        let earlier_secret = string(&source["spec"]["template"]["spec"]["bootstrap"]["dataSecretName"]);
        let join_secret = request.join_secret.clone().or(earlier_secret);
        let stored = one(
            "v1",
            "secrets",
            &cluster.sibling(&request.join_secret_or(join_secret.as_deref())),
        )
        .await?;
        Ok(Self {
            identity: string(
                &one("v1", "namespaces", &ObjectKey::cluster_scoped("kube-system")).await?["metadata"]["uid"],
            )
            .unwrap_or_default(),
            kubelet_config: string(&config_map("kube-system", "kubelet-config").await?["data"]["kubelet"]),
            ca_certificate: string(&config_map("kube-system", "kube-root-ca.crt").await?["data"]["ca.crt"]),
            kubeadm_provider,
            vmid_range: templates
                .iter()
                .filter(|found| found["metadata"]["labels"][CLUSTER_LABEL] == *cluster.name)
                .find_map(vmid_range),
            join_secret,
            user_data: secret_value(&stored, "value").map(SecretString::from),
            has_capmox_secret: !one("v1", "secrets", &request.secret("capmox")).await?.is_null(),
            ..site
        })
    }

    /// `nodes` are those that no pool has made.
    pub(super) fn of_nodes(nodes: &[Value], is_kubeadms: bool) -> anyhow::Result<Self> {
        let is_control_plane = |node: &&Value| {
            let labels = &node["metadata"]["labels"];
            ["control-plane", "master"]
                .iter()
                .any(|role| labels[format!("node-role.kubernetes.io/{role}")].is_string())
        };
        let mut leading = Vec::from_iter(nodes.iter().filter(is_control_plane));
        let own_addresses = leading.iter().flat_map(|node| node_addresses(node));
        let endpoints = own_addresses
            .map(|(address, _)| ApiEndpoint {
                host: address.to_string(),
                port: 6443,
            })
            .collect();
        if leading.is_empty() {
            leading.extend(nodes);
        }
        let infos = leading.iter().map(|node| &node["status"]["nodeInfo"]);
        let info = infos.min_by_key(|info| version_numbers(text(&info["kubeletVersion"])));
        let info = info.context("the cluster has no Node, so its distribution and version cannot be told")?;

        let version = text(&info["kubeletVersion"]);
        // It goes into user-data and printed commands.
        let is_plain = version.chars().all(|c| c.is_ascii_alphanumeric() || ".+-".contains(c));
        ensure!(
            is_plain && version.starts_with('v'),
            "a Node reports the version {version:?}, which is no version of Kubernetes"
        );
        let distribution = match version {
            _ if text(&info["osImage"]).starts_with("Talos") => Distribution::Talos,
            _ if version.contains("+k3s") => Distribution::K3s,
            _ if version.contains("+rke2") => Distribution::Rke2,
            _ if is_kubeadms => Distribution::Kubeadm,
            _ => Distribution::Other,
        };
        let mut ids = nodes.iter().filter_map(|node| node["spec"]["providerID"].as_str());
        let foreign = ids.find(|id| uuid_in(id).is_none());
        Ok(Self {
            distribution,
            version: version.to_owned(),
            addresses: nodes.iter().flat_map(node_addresses).collect(),
            endpoints,
            foreign_provider_id: foreign.map(String::from),
            ..Self::default()
        })
    }

    pub(super) fn endpoint(&self) -> anyhow::Result<ApiEndpoint> {
        let found = self.endpoints.iter().find(|endpoint| !endpoint.is_local());
        found
            .cloned()
            .context("cannot tell where workers reach the API server; give --endpoint HOST:PORT")
    }
}

impl Request {
    /// The name of the join Secret, if none has been chosen.
    pub(super) fn join_secret_or(&self, chosen: Option<&str>) -> String {
        chosen.map_or_else(|| format!("{}-join-1", self.pool), String::from)
    }
}

/// A second Cluster for the same Nodes would have two sets of controllers drain and delete them.
pub(super) fn expect_unmanaged(key: &ObjectKey, cluster: &Value, nodes: &[Value]) -> anyhow::Result<()> {
    const WAY_ON: &str = "so it needs no attaching; make a pool of one of its MachineDeployments instead";
    let is_attached = cluster["spec"]["controlPlaneRef"]["kind"] == ATTACHED_CONTROL_PLANE;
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

/// Its ServiceAccount, or what to do about it.
pub(super) fn controller(
    deployments: &[Value],
    provider: &str,
    is_served: bool,
    release: &str,
) -> Result<ObjectKey, String> {
    let found = deployments
        .iter()
        .find(|found| found["metadata"]["labels"]["cluster.x-k8s.io/provider"] == provider);
    let found = found.ok_or_else(|| format!("the controller {provider} is not installed; run `{INIT}`"))?;
    if !is_served {
        return Err(format!(
            "the controller {provider} is older than {release}; run `clusterctl upgrade plan`"
        ));
    }
    let account = found["spec"]["template"]["spec"]["serviceAccountName"].as_str();
    Ok(ObjectKey::namespaced(
        text(&found["metadata"]["namespace"]),
        account.unwrap_or("default"),
    ))
}

/// With a token of its own, CAPMOX never looks at a ProxmoxCluster's.
pub(super) fn expect_no_credentials(beside: &ObjectKey, secret: &Value) -> anyhow::Result<()> {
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

/// Cluster API annotates a Node only once it has matched it, and until then it has its Machine's name.
fn is_a_worker(node: &Value, machines: &[Value]) -> bool {
    let metadata = &node["metadata"];
    metadata["annotations"][CLUSTER_LABEL].is_string()
        || machines
            .iter()
            .any(|machine| machine["metadata"]["name"] == metadata["name"])
}

fn node_addresses(node: &Value) -> impl Iterator<Item = (Ipv4Addr, String)> {
    addresses_of(node, "Node", &node["status"]["addresses"], "address")
}

fn service_addresses(service: &Value) -> impl Iterator<Item = (Ipv4Addr, String)> {
    addresses_of(service, "Service", &service["status"]["loadBalancer"]["ingress"], "ip")
}

fn addresses_of(
    object: &Value,
    kind: &str,
    entries: &Value,
    field: &str,
) -> impl Iterator<Item = (Ipv4Addr, String)> + use<> {
    let owner = format!("{kind} {}", text(&object["metadata"]["name"]));
    let entries = entries.as_array().into_iter().flatten();
    let addresses = Vec::from_iter(entries.filter_map(|entry| text(&entry[field]).parse().ok()));
    addresses.into_iter().map(move |address| (address, owner.clone()))
}

/// kubeadm publishes the address that nodes join at.
fn published_server(cluster_info: &Value) -> Option<String> {
    let documents = yaml_documents(cluster_info["data"]["kubeconfig"].as_str()?)?;
    string(&documents.first()?["clusters"][0]["cluster"]["server"])
}

fn vmid_range(template: &Value) -> Option<RangeInclusive<u32>> {
    let bound = |name| {
        template["spec"]["template"]["spec"]["vmIDRange"][name]
            .as_u64()?
            .try_into()
            .ok()
    };
    Some(bound("start")?..=bound("end")?)
}

fn version_numbers(version: &str) -> Vec<u32> {
    version
        .split(|c: char| !c.is_ascii_digit())
        .filter_map(|number| number.parse().ok())
        .collect()
}

pub(super) fn secret_value(secret: &Value, key: &str) -> Option<String> {
    let bytes = BASE64_STANDARD.decode(secret["data"][key].as_str()?).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn string(value: &Value) -> Option<String> {
    value.as_str().map(String::from)
}
