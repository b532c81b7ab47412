//! Where each kind lives in the Kubernetes API, and the rights that we need on it.

use crate::model::observed::inventory::Kind;
use kube::core::{ApiResource, DynamicObject, GroupVersionKind, Request, Resource as _};

pub struct Resource {
    pub group: &'static str,
    pub plural: &'static str,
    /// The versions that we can read, the preferred one first.
    pub versions: &'static [&'static str],
    pub namespaced: bool,
    /// Beyond `list` and `watch`.
    verbs: &'static [&'static str],
}

const CAPI: &[&str] = &["v1beta2", "v1beta1"];
/// CAPMOX's two, then CAPPX's.
const PROXMOX: &[&str] = &["v1alpha2", "v1alpha1", "v1beta1"];

impl Resource {
    pub fn of(kind: Kind) -> Self {
        let core = "cluster.x-k8s.io";
        let infra = "infrastructure.cluster.x-k8s.io";
        let bootstrap = "bootstrap.cluster.x-k8s.io";
        let ipam = "ipam.cluster.x-k8s.io";
        let (group, plural, versions, verbs): (_, _, &[&str], &[&str]) = match kind {
            Kind::Cluster => (core, "clusters", CAPI, &["get"]),
            Kind::MachineDeployment => (core, "machinedeployments", CAPI, &["get", "patch"]),
            Kind::MachineSet => (core, "machinesets", CAPI, &[]),
            Kind::Machine => (core, "machines", CAPI, &["patch", "delete"]),
            Kind::ProxmoxCluster => (infra, "proxmoxclusters", PROXMOX, &[]),
            Kind::ProxmoxMachineTemplate => (infra, "proxmoxmachinetemplates", PROXMOX, &[]),
            Kind::ProxmoxMachine => (infra, "proxmoxmachines", PROXMOX, &["get"]),
            Kind::Node => ("", "nodes", &["v1"], &["get"]),
            Kind::Volume => ("", "persistentvolumes", &["v1"], &[]),
            Kind::VolumeClaim => ("", "persistentvolumeclaims", &["v1"], &[]),
            Kind::KubeadmTemplate => (bootstrap, "kubeadmconfigtemplates", CAPI, &[]),
            Kind::TalosTemplate => (bootstrap, "talosconfigtemplates", &["v1beta1", "v1alpha3"], &[]),
            Kind::Rke2Template => (bootstrap, "rke2configtemplates", &["v1beta2", "v1beta1"], &[]),
            Kind::K3sTemplate => (bootstrap, "kthreesconfigtemplates", &["v1beta2", "v1beta1"], &[]),
            Kind::K0sTemplate => (bootstrap, "k0sworkerconfigtemplates", &["v1beta2", "v1beta1"], &[]),
            Kind::IpPool => (ipam, "inclusterippools", &["v1alpha2"], &[]),
            Kind::GlobalIpPool => (ipam, "globalinclusterippools", &["v1alpha2"], &[]),
            Kind::IpAddressClaim => (ipam, "ipaddressclaims", CAPI, &[]),
            Kind::HealthCheck => (core, "machinehealthchecks", CAPI, &[]),
            Kind::DrainRule => (core, "machinedrainrules", CAPI, &[]),
            Kind::HostStates => ("", "configmaps", &["v1"], &[]),
            Kind::Claims => ("coordination.k8s.io", "leases", &["v1"], &["get", "create", "patch"]),
        };
        Self {
            group,
            plural,
            versions,
            verbs,
            // The workload cluster's claims are read in all its namespaces.
            namespaced: !kind.is_in_workload_cluster() && kind != Kind::GlobalIpPool,
        }
    }

    /// Builds requests for its objects. The namespace counts only if the kind has namespaces.
    pub fn collection(&self, version: &str, namespace: Option<&str>) -> Request {
        let resource =
            ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(self.group, version, self.plural), self.plural);
        let namespace = if self.namespaced { namespace } else { None };
        Request::new(DynamicObject::url_path(&resource, namespace))
    }
}

/// One verb on one resource.
#[derive(Clone, Copy, Debug)]
pub struct Need {
    pub kind: Kind,
    pub group: &'static str,
    pub plural: &'static str,
    pub verb: &'static str,
    pub namespaced: bool,
    pub optional: bool,
}

impl Need {
    pub fn writes(&self) -> bool {
        !matches!(self.verb, "get" | "list" | "watch")
    }
}

pub fn needs_of(kind: Kind) -> impl Iterator<Item = Need> {
    let Resource {
        group,
        plural,
        verbs,
        namespaced,
        ..
    } = Resource::of(kind);
    let verbs = ["list", "watch"].iter().chain(verbs);
    verbs.map(move |verb| Need {
        kind,
        group,
        plural,
        verb,
        namespaced,
        optional: kind.is_optional(),
    })
}

/// What it takes to tell pending pods of their limits, in every namespace of the workload cluster.
pub fn pod_event_needs() -> Vec<Need> {
    let rights = [
        ("list", "events"),
        ("watch", "events"),
        ("create", "events"),
        ("get", "pods"),
    ];
    rights.map(optional_in_workload_cluster).into()
}

fn optional_in_workload_cluster((verb, plural): (&'static str, &'static str)) -> Need {
    Need {
        kind: Kind::Node,
        group: "",
        plural,
        verb,
        namespaced: false,
        optional: true,
    }
}

/// Kinds that most installations do without. A missing right on one is reported only where it matters.
const RARELY_USED: [Kind; 9] = [
    Kind::HostStates,
    Kind::Claims,
    Kind::HealthCheck,
    Kind::DrainRule,
    Kind::GlobalIpPool,
    Kind::TalosTemplate,
    Kind::Rke2Template,
    Kind::K3sTemplate,
    Kind::K0sTemplate,
];

/// Every right that the provider uses, except on the kinds that are rarely used.
pub fn needs() -> Vec<Need> {
    let events = Need {
        kind: Kind::MachineDeployment,
        group: "events.k8s.io",
        plural: "events",
        verb: "create",
        namespaced: true,
        optional: true,
    };
    Kind::ALL
        .iter()
        .copied()
        .filter(|kind| !RARELY_USED.contains(kind))
        .flat_map(needs_of)
        .chain([events])
        // To keep cluster-autoscaler away from a Node, and to see what a replacement would evict.
        .chain([("patch", "nodes"), ("list", "pods")].map(optional_in_workload_cluster))
        .collect()
}
