//! The reference lab's Kubernetes objects, in each flavour.

use std::net::Ipv4Addr;

use serde_json::{Value, json};

use super::{
    kube::{Flavour, KINDS, store::merge},
    neighbours::cluster_of,
};

pub const CLUSTER: &str = "lab1";
pub const POOL: &str = "lab1-v4-icip";
pub const CLUSTER_LABEL: &str = "cluster.x-k8s.io/cluster-name";
pub const DEPLOYMENT_LABEL: &str = "cluster.x-k8s.io/deployment-name";
pub const POOL_LABEL: &str = "node.cluster.x-k8s.io/pool";
pub const MIN_SIZE: &str = "cluster.x-k8s.io/cluster-api-autoscaler-node-group-min-size";
pub const MAX_SIZE: &str = "cluster.x-k8s.io/cluster-api-autoscaler-node-group-max-size";
pub const MARK: &str = "cluster.x-k8s.io/delete-machine";
pub const RECORD: &str = "pve-autoscaler/removing";

/// A node group, with merge patches for what differs from the reference lab's.
#[derive(Clone)]
pub struct GroupSpec {
    pub name: String,
    pub host: String,
    pub template: u32,
    pub max: u32,
    pub machine: Value,
    pub deployment: Value,
}

impl GroupSpec {
    pub fn new(name: &str, host: &str, template: u32, max: u32) -> Self {
        Self {
            name: name.to_owned(),
            host: host.to_owned(),
            template,
            max,
            machine: json!({}),
            deployment: json!({}),
        }
    }
}

pub fn patched(mut object: Value, patch: &Value) -> Value {
    merge(&mut object, patch);
    object
}

/// A bound PersistentVolume on a Node's own disk. It and its claim have the Node's name.
pub fn local_volume(node: &str) -> Value {
    volume(
        node,
        "kubernetes.io/hostname",
        node,
        json!({"hostPath": {"path": "/data"}}),
    )
}

/// A bound PersistentVolume that only the Nodes with one label can reach. Its claim has its name.
pub fn volume(name: &str, key: &str, value: &str, source: Value) -> Value {
    let requirement = json!({"key": key, "operator": "In", "values": [value]});
    let spec = json!({
        "capacity": {"storage": "1Gi"},
        "accessModes": ["ReadWriteOnce"],
        "claimRef": {"namespace": "default", "name": name},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [requirement]}]}},
    });
    json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": patched(spec, &source)})
}

impl Flavour {
    pub fn object(self, plural: &str, name: &str, spec: Value) -> Value {
        let (_, kind, _) = KINDS.iter().find(|(known, ..)| *known == plural).unwrap();
        json!({"apiVersion": self.api_version(plural), "kind": kind, "metadata": {"name": name, "labels": {CLUSTER_LABEL: cluster_of(name)}}, "spec": spec})
    }

    pub fn reference(self, plural: &str, name: &str) -> Value {
        let (version, kind) = (
            self.api_version(plural),
            &self.object(plural, name, Value::Null)["kind"],
        );
        match self {
            Self::Current => json!({"apiGroup": version.split('/').next(), "kind": kind, "name": name}),
            _ => json!({"apiVersion": version, "kind": kind, "name": name}),
        }
    }

    pub fn cluster(self, name: &str, infra_patch: &Value) -> [Value; 2] {
        let endpoint = json!({"host": "192.0.2.9", "port": 6443});
        let infra = match self {
            Self::Cappx => {
                json!({"controlPlaneEndpoint": endpoint, "serverRef": {"endpoint": "https://pve.invalid", "secretRef": {"name": "pve"}}})
            }
            _ => json!({
                "controlPlaneEndpoint": endpoint,
                "dnsServers": ["192.0.2.1"],
                "ipv4Config": {"addresses": ["192.0.2.10-192.0.2.29"], "prefix": 24, "gateway": "192.0.2.1"},
            }),
        };
        let cluster =
            json!({"infrastructureRef": self.reference("proxmoxclusters", name), "controlPlaneEndpoint": endpoint});
        [
            self.object("proxmoxclusters", name, patched(infra, infra_patch)),
            self.object("clusters", name, cluster),
        ]
    }

    pub fn pool(self, addresses: u32) -> Value {
        let first = Ipv4Addr::new(192, 0, 2, 10);
        let last = Ipv4Addr::from_bits(first.to_bits() + addresses - 1);
        let spec = json!({"addresses": [format!("{first}-{last}")], "prefix": 24, "gateway": "192.0.2.1"});
        self.object("inclusterippools", POOL, spec)
    }

    pub fn machine_spec(self, host: &str, template: u32, mib: u64) -> Value {
        let nic = json!({"bridge": "vmbr0", "vlan": 4});
        let network = match self {
            Self::Cappx => {
                let hardware =
                    json!({"cpu": 2, "memory": mib, "disk": "20G", "networkDevice": {"bridge": "vmbr0", "tag": 4}});
                return json!({"node": host, "storage": "local-lvm", "hardware": hardware, "image": {"url": "https://images.invalid/k8s.img"}});
            }
            Self::Legacy => json!({"default": nic}),
            Self::Current => json!({"networkDevices": [patched(nic, &json!({"name": "net0", "defaultIPv4": true}))]}),
        };
        json!({
            "sourceNode": host,
            "templateID": template,
            "allowedNodes": [host],
            "numSockets": 1,
            "numCores": 2,
            "memoryMiB": mib,
            "disks": {"bootVolume": {"disk": "scsi0", "sizeGb": 20}},
            "network": network,
            "checks": {"skipQemuGuestAgent": true, "skipCloudInitStatus": true},
        })
    }

    fn machine(self, infra_plural: &str, name: &str) -> Value {
        let bootstrap = json!({"dataSecretName": "lab1-bootstrap"});
        json!({"clusterName": CLUSTER, "version": "v1.34.0", "bootstrap": bootstrap, "infrastructureRef": self.reference(infra_plural, name)})
    }

    pub fn control_plane(self) -> [Value; 2] {
        let (name, labels) = (
            "lab1-control-plane",
            json!({"metadata": {"labels": {"cluster.x-k8s.io/control-plane": ""}}}),
        );
        let vm = self.object("proxmoxmachines", name, self.machine_spec("pv1-1", 101, 4096));
        [vm, self.object("machines", name, self.machine("proxmoxmachines", name))]
            .map(|object| patched(object, &labels))
    }

    pub fn group(self, group: &GroupSpec) -> [Value; 2] {
        let name = group.name.as_str();
        let machine = patched(self.machine_spec(&group.host, group.template, 2048), &group.machine);
        let selector = json!({CLUSTER_LABEL: CLUSTER, DEPLOYMENT_LABEL: name});
        let mut spec = json!({
            "clusterName": CLUSTER,
            "replicas": 0,
            "selector": {"matchLabels": selector},
            "template": {
                "metadata": {"labels": patched(selector.clone(), &json!({POOL_LABEL: "workers"}))},
                "spec": self.machine("proxmoxmachinetemplates", name),
            },
        });
        merge(&mut spec, &self.strategy(0, 1));
        let sizes = json!({"metadata": {"annotations": {MIN_SIZE: "0", MAX_SIZE: group.max.to_string()}}});
        let deployment = patched(
            patched(self.object("machinedeployments", name, spec), &sizes),
            &group.deployment,
        );
        [
            self.object("proxmoxmachinetemplates", name, json!({"template": {"spec": machine}})),
            deployment,
        ]
    }

    /// A patch for a MachineDeployment's spec.
    pub fn strategy(self, surge: u32, unavailable: u32) -> Value {
        let strategy = json!({"strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": surge, "maxUnavailable": unavailable}}});
        if self == Self::Current {
            json!({"rollout": strategy})
        } else {
            strategy
        }
    }
}
