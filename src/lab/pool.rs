//! The reference lab with one pool, in place of its two hand-made groups.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{
    GIB, Lab, Options,
    kube::{Flavour, Object, Write},
    manifests::{CLUSTER, GroupSpec, patched},
    pve::{Guest, Host, Pve},
};

/// The name of the source, and of both its templates.
pub const SOURCE: &str = "workers";
pub const POOL_HOSTS: &str = "pve-autoscaler/pool-hosts";
pub const LAST_NODE: &str = "pve-autoscaler/last-node";
pub const MAX_SKEW: &str = "pve-autoscaler/pool-max-skew";
pub const POOL: &str = "pve-autoscaler/pool";
pub const HOST: &str = "pve-autoscaler/host";
pub const REPLACING: &str = "pve-autoscaler/replacing";
pub const REBALANCE: &str = "pve-autoscaler/rebalance";
pub const DRAINING: &str = "pve-autoscaler/draining";
pub const BOOTSTRAP: &str = "kubeadmconfigtemplates";

/// A MachineDeployment for `pv1-1` with Cluster API's default strategy, and no pool annotation yet.
pub fn source(flavour: Flavour, name: &str, bootstrap_plural: &str) -> GroupSpec {
    let bootstrap = json!({"dataSecretName": null, "configRef": flavour.reference(bootstrap_plural, SOURCE)});
    let spec = patched(
        json!({"template": {"spec": {"bootstrap": bootstrap}}}),
        &flavour.strategy(1, 0),
    );
    GroupSpec {
        deployment: json!({"spec": spec}),
        ..GroupSpec::new(name, "pv1-1", 101, 20)
    }
}

pub fn bootstrap_template(flavour: Flavour, plural: &str, command: &str) -> Value {
    flavour.object(
        plural,
        SOURCE,
        json!({"template": {"spec": {"preKubeadmCommands": [command]}}}),
    )
}

impl Options {
    pub fn with_a_source(flavour: Flavour) -> Self {
        Self {
            flavour,
            groups: vec![source(flavour, SOURCE, BOOTSTRAP)],
            more_objects: vec![bootstrap_template(flavour, BOOTSTRAP, "true")],
            ..Self::default()
        }
    }
}

impl Options {
    /// `lab1` and these neighbours, each with a pool over every host.
    pub fn with_pools(flavour: Flavour, neighbours: &[&str]) -> Self {
        let mut options = Self::with_a_source(flavour);
        options.neighbours = neighbours.iter().map(|name| (*name).to_owned()).collect();
        options.groups[0].deployment["metadata"] = json!({"annotations": {POOL_HOSTS: "*"}});
        options
    }
}

impl Pve {
    /// `pv1-N`, with its own copy of the template.
    pub fn join(&mut self, number: u32) {
        let name = format!("pv1-{number}");
        self.guests.insert(9100 + number, Guest::template(&name));
        self.hosts.insert(name, Host::new(16, 32 * GIB));
    }
}

impl Write {
    pub fn pool_hosts(hosts: Option<&str>) -> Self {
        Self::patch(
            "machinedeployments",
            SOURCE,
            json!({"metadata": {"annotations": {POOL_HOSTS: hosts}}}),
        )
    }

    pub fn pool_max_skew(skew: u32) -> Self {
        let patch = json!({"metadata": {"annotations": {MAX_SKEW: skew.to_string()}}});
        Self::patch("machinedeployments", SOURCE, patch)
    }

    pub fn pool_version(version: &str) -> Self {
        Self::patch(
            "machinedeployments",
            SOURCE,
            json!({"spec": {"template": {"spec": {"version": version}}}}),
        )
    }
}

/// Of a host group, a template of one, or a Machine in one.
pub fn host_of(object: &Value) -> Option<&str> {
    object["metadata"]["labels"][HOST].as_str()
}

impl Lab {
    /// The objects of a kind that belong to a host group.
    pub async fn of_host_groups(&self, plural: &str) -> Vec<Value> {
        let mut objects = self.kube.list(plural).await;
        objects.retain(|object| host_of(object).is_some());
        objects
    }

    /// How many Machines the host groups have, such as `pv1-1: 4 of v1.34.0, pv1-2: 4 of v1.34.0`.
    pub async fn spread(&self) -> String {
        let machines = self.of_host_groups("machines").await;
        let mut counts: BTreeMap<_, u32> = BTreeMap::new();
        for machine in &machines {
            *counts
                .entry((host_of(machine).unwrap(), machine["spec"]["version"].text()))
                .or_default() += 1;
        }
        let parts = counts
            .iter()
            .map(|((host, version), count)| format!("{host}: {count} of {version}"));
        Vec::from_iter(parts).join(", ")
    }

    /// The workers that pods can run on: their Node is ready, and their Machine is not being deleted.
    pub async fn ready_workers(&self) -> usize {
        self.ready_workers_of(CLUSTER).await
    }

    pub async fn ready_workers_of(&self, cluster: &str) -> usize {
        let mut machines = self.kube.list("machines").await;
        machines.retain(|machine| machine["spec"]["clusterName"] == cluster);
        let nodes = self.kube.list("nodes").await;
        let is_ready = |machine: &&Value| {
            let node = nodes.iter().find(|node| node.name() == machine.name());
            node.is_some_and(|node| node["status"]["conditions"][0]["status"] == "True")
        };
        let workers = machines
            .iter()
            .filter(|machine| !machine.name().contains("control-plane"));
        workers
            .filter(|machine| !machine.is_deleting())
            .filter(is_ready)
            .count()
    }
}
