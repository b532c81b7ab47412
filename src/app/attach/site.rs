//! What the cluster says of itself.

use std::net::Ipv4Addr;

use anyhow::{Context, ensure};
use secrecy::SecretString;
use serde_json::Value;

use super::{
    ApiEndpoint, CAPI, Request,
    earlier::Earlier,
    lookup::{Lookup, secret_value, string, text},
    prerequisites::{self, Account, KUBEADM_PROVIDER},
};
use crate::{
    capi::{Api, parse::yaml_documents},
    model::{base::ids::ObjectKey, observed::objects::CLUSTER_LABEL, resolve::links::uuid_in},
};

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
    pub(super) kubeadm_provider: Option<Account>,
    pub(super) earlier: Earlier,
    /// What the join Secret holds, if it exists.
    pub(super) user_data: Option<SecretString>,
    pub(super) has_capmox_secret: bool,
}

impl Site {
    /// `server` is the kubeconfig's.
    pub async fn survey(api: &Api, request: &Request, server: Option<&str>) -> anyhow::Result<Self> {
        let cluster = &request.cluster;
        let lookup = Lookup { api, cluster };
        let mut nodes = lookup.everywhere("v1", "nodes").await?;
        let deployments = lookup.everywhere("apps/v1", "deployments").await?;
        prerequisites::check(&lookup, &nodes, &deployments).await?;
        let earlier = Earlier::read(&lookup, &request.pool).await?;

        let machines = lookup.beside_the_cluster(CAPI, "machines").await?;
        nodes.retain(|node| !is_a_worker(node, &machines));
        let is_kubeadms = !lookup.config_data("kube-system", "kubeadm-config").await?.is_null();
        let mut site = Self::of_nodes(&nodes, is_kubeadms)?;

        let services = lookup.everywhere("v1", "services").await?;
        site.addresses.extend(services.iter().flat_map(service_addresses));

        let published = published_server(&lookup.config_data("kube-public", "cluster-info").await?);
        let told = [earlier.endpoint.as_deref(), published.as_deref(), server];
        site.endpoints
            .splice(0..0, told.into_iter().flatten().filter_map(|text| text.parse().ok()));

        let stored = lookup
            .secret(&cluster.sibling(&request.join_secret_name(&earlier)))
            .await?;
        let kube_system = lookup
            .one("v1", "namespaces", &ObjectKey::cluster_scoped("kube-system"))
            .await?;
        Ok(Self {
            identity: text(&kube_system["metadata"]["uid"]).to_owned(),
            kubelet_config: string(&lookup.config_data("kube-system", "kubelet-config").await?["kubelet"]),
            ca_certificate: string(&lookup.config_data("kube-system", "kube-root-ca.crt").await?["ca.crt"]),
            kubeadm_provider: Some(KUBEADM_PROVIDER.find(&lookup, &deployments).await?),
            earlier,
            user_data: secret_value(&stored, "value").map(SecretString::from),
            has_capmox_secret: !lookup.secret(&request.secret("capmox")).await?.is_null(),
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

    /// A worker's kubelet comes with its PVE template. A new version with the old template would replace every worker
    /// and upgrade none, so a pool keeps its version for as long as it keeps its template.
    pub(super) fn version_of_workers(&self, template: u32) -> &str {
        let keeps_its_template = self.earlier.template == Some(template);
        let kept = self.earlier.version.as_deref().filter(|_| keeps_its_template);
        kept.unwrap_or(&self.version)
    }

    pub(super) fn endpoint(&self) -> anyhow::Result<ApiEndpoint> {
        let found = self.endpoints.iter().find(|endpoint| !endpoint.is_local());
        found
            .cloned()
            .context("cannot tell where workers reach the API server; give --endpoint HOST:PORT")
    }
}

impl Request {
    /// The join Secret that is asked for, or else the one that the pool has.
    pub(super) fn chosen_join_secret<'a>(&'a self, earlier: &'a Earlier) -> Option<&'a str> {
        self.join_secret.as_deref().or(earlier.join_secret.as_deref())
    }

    pub(super) fn join_secret_name(&self, earlier: &Earlier) -> String {
        self.chosen_join_secret(earlier)
            .map_or_else(|| format!("{}-join-1", self.pool), String::from)
    }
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
    let documents = yaml_documents(cluster_info["kubeconfig"].as_str()?)?;
    string(&documents.first()?["clusters"][0]["cluster"]["server"])
}

fn version_numbers(version: &str) -> Vec<u32> {
    version
        .split(|c: char| !c.is_ascii_digit())
        .filter_map(|number| number.parse().ok())
        .collect()
}
