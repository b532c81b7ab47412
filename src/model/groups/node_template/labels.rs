//! A node template's labels.

use super::{
    Sources,
    topology::{common_to, depends_on_host},
};
use crate::model::{
    base::labels::Labels,
    observed::node::HOSTNAME,
    observed::{annotations::GroupSettings, objects::MachineDeployment, world::World},
};

const INSTANCE_TYPES: [&str; 2] = ["node.kubernetes.io/instance-type", "beta.kubernetes.io/instance-type"];
const LONGEST_VALUE: usize = 63;

/// Each source wins over those before it.
pub fn of(sources: &Sources<'_>, node_name: &str) -> Labels {
    let mut labels = platform(sources);
    labels.insert(HOSTNAME.to_owned(), as_label_value(node_name));
    labels.extend(instance_types(sources));
    labels.extend(learned(sources));
    labels.extend(sources.samples.topology.labels(sources.hosts, sources.world));
    labels.extend(declared(sources.world, sources.deployment, sources.settings));
    labels.extend(common_to(sources.hosts, |host| {
        sources.world.policy.host(host).labels.clone()
    }));
    labels
}

/// Those that the operator has asked for: in the bootstrap template, the Machine template or an annotation.
pub fn declared(world: &World, deployment: &MachineDeployment, settings: &GroupSettings) -> Labels {
    let bootstrap = world.inventory.bootstrap_template(deployment);
    let mut labels = bootstrap.map(|bootstrap| bootstrap.labels.clone()).unwrap_or_default();
    labels.extend(propagated(deployment));
    labels.extend(settings.labels.clone());
    labels
}

fn as_label_value(name: &str) -> String {
    let shortened = String::from_iter(name.chars().take(LONGEST_VALUE));
    shortened.trim_end_matches(['-', '.']).to_owned()
}

fn platform(Sources { world, hosts, .. }: &Sources<'_>) -> Labels {
    let host_arch = hosts
        .first()
        .and_then(|host| world.pve.cluster_host(host)?.arch.as_deref());
    let arch = if host_arch == Some("aarch64") { "arm64" } else { "amd64" };
    let platform = [
        ("kubernetes.io/os", "linux"),
        ("beta.kubernetes.io/os", "linux"),
        ("kubernetes.io/arch", arch),
        ("beta.kubernetes.io/arch", arch),
    ];
    platform.map(|(key, value)| (key.to_owned(), value.to_owned())).into()
}

/// The CCM names a VM's type after its shape.
fn instance_types(sources: &Sources<'_>) -> Labels {
    let sample = sources.samples.of_shape(sources.shape);
    let of_sample = |key: &str| Some((key.to_owned(), sample?.labels.get(key)?.clone()));
    INSTANCE_TYPES.into_iter().filter_map(of_sample).collect()
}

fn learned(sources: &Sources<'_>) -> Labels {
    let Some(nodes) = sources.stand_ins() else {
        return Labels::new();
    };
    let mut labels = nodes.common_labels();
    let next_may_be_on_another_host = sources.hosts.len() != 1;
    if next_may_be_on_another_host {
        labels.retain(|key, _| !depends_on_host(key));
    }
    labels
}

fn propagated(deployment: &MachineDeployment) -> Labels {
    let mut labels = deployment.machine_labels.clone();
    labels.retain(|key, _| reaches_node(key));
    labels
}

/// Whether Cluster API copies a Machine's label to its Node.
fn reaches_node(key: &str) -> bool {
    domain(key) == "node-role.kubernetes.io"
        || is_within(key, "node-restriction.kubernetes.io")
        || is_within(key, "node.cluster.x-k8s.io")
}

/// Whether Kubernetes, the CCM or a distribution sets it without being asked.
pub fn is_automatic(key: &str) -> bool {
    let owners = [
        "kubernetes.io",
        "sinextra.dev",
        "talos.dev",
        "k3s.io",
        "rke2.io",
        "k0smotron.io",
    ];
    owners.iter().any(|owner| is_within(key, owner)) && !reaches_node(key)
}

fn domain(key: &str) -> &str {
    key.split_once('/').map_or(key, |(domain, _)| domain)
}

/// Whether a key is in a domain, or in one of its subdomains.
fn is_within(key: &str, parent: &str) -> bool {
    let subdomain = domain(key).strip_suffix(parent);
    subdomain.is_some_and(|subdomain| subdomain.is_empty() || subdomain.ends_with('.'))
}
